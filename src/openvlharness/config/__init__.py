"""The configuration: its schema, and loading it from files, presets, flags and variables."""
