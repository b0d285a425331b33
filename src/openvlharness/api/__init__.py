"""The Python API: the object that `build_agent` returns, with its inputs and results."""
