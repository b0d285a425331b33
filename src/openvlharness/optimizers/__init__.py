"""Prompt optimization: searching for better prompts for a solver, and testing whether they are.

Start at `job.py`, which runs a job's three phases. Each search algorithm is a `Method` in
`methods/`, and works through the `Search` interface in `search.py`.

A *rollout* is one run of the whole solver on one row. A *bundle* is one prompt for each role. The
*seed* is the bundle that a job starts from, and the *incumbent* is the best bundle found so far.
"""
