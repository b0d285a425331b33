"""`sbatch`, `squeue` and `scancel` over a JSON file. Nothing starts until a test says so.

Like the real ones, they refuse unknown options and dependencies that are malformed or unknown.
"""

import argparse
import json
import os
import re
import sys
from pathlib import Path

QUEUE = Path(os.environ.get("FAKE_SLURM_QUEUE", ""))
CONDITION = r"(?:after:(\d+)(?:\+\d+)?|afterany:(\d+))"


def sbatch(parser, jobs):
    for option in "job-name dependency time nodes cpus-per-task mem output gpus partition".split():
        parser.add_argument(f"--{option}")
    parser.add_argument("--parsable", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    script = Path(parser.parse_args(sys.argv[2:]).command[0]).read_text()
    header = re.match(r"#!.*\n(?:\s*#.*\n)*", script)[0]  # it stops at the first command
    args = parser.parse_args([*re.findall(r"^#SBATCH (\S+)", header, re.M), *sys.argv[2:]])
    for condition in args.dependency.split("?") if args.dependency else ():
        found = re.fullmatch(CONDITION, condition)
        if not found or (found[1] or found[2]) not in jobs:
            sys.exit("sbatch: error: Batch job submission failed: Job dependency problem")
    job = str(101 + len(jobs))
    jobs[job] = vars(args) | {"state": "PENDING", "chain": os.environ.get("OVL_CHAIN", "")}
    print(f"{job};cluster" if args.parsable else f"Submitted batch job {job}")


def matching_job_ids(parser, jobs):
    for option in ("name", "user", "state", "format"):
        parser.add_argument(f"--{option}")
    parser.add_argument("--noheader", action="store_true")
    args = parser.parse_args(sys.argv[2:])
    states = [args.state] if args.state else ["PENDING", "RUNNING"]
    return [
        id for id, job in jobs.items() if job["job_name"] == args.name and job["state"] in states
    ]


def main():
    jobs, parser = json.loads(QUEUE.read_text()), argparse.ArgumentParser(allow_abbrev=False)
    if sys.argv[1] == "sbatch":
        sbatch(parser, jobs)
    for job in matching_job_ids(parser, jobs) if sys.argv[1] != "sbatch" else ():
        if sys.argv[1] == "squeue":
            print(job)
        else:
            jobs[job]["state"] = "CANCELLED"
    QUEUE.write_text(json.dumps(jobs))


if __name__ == "__main__":
    main()
