"""The tools, one file each: typed arguments, a backend call, evidence."""
