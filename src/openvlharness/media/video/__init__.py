"""Videos: any frame on demand, from a file or from ready-made frames."""
