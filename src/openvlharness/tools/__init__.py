"""The tools that a model can call. Each has typed arguments, calls a backend, returns evidence."""
