"""The user's own tables and folders, as benchmarks."""
