"""Benchmarks: datasets, the questions built from their rows, and the scorers that grade answers."""
