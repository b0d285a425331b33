"""Evaluation: running a solver over benchmarks, storing and grading each row, comparing runs.

Start at `run.py`. It prepares the datasets and finds the run to continue (`resume.py`), then hands
each dataset to `dataset_runner.py`, which runs inference (`inference.py`), stores the results
(`store.py`) and grades them (`grading.py`).
"""
