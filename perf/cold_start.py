"""Measures the CPU time and memory of one counting question in a new `ovl ask` process.

    python perf/cold_start.py [--runs 3]

The baseline is `bare_recipe.py`, which runs the same models with plain transformers. Exits with 1
if `ovl ask` needs over 1.2 times the baseline's CPU time, or over 1.5 GB.
"""

import argparse
import statistics
import sys
from pathlib import Path

from processes import measure_command

HERE = Path(__file__).parent
QUESTION = [str(HERE.parent / "examples" / "coffee.png"), "How many cups are there?"]
COMMANDS = {
    "ovl ask": [sys.executable, "-m", "openvlharness", "ask", *QUESTION],
    "bare script": [sys.executable, str(HERE / "bare_recipe.py"), *QUESTION],
}
# Both get the thread policy that ovl sets for itself, and ovl gets no cached detections.
ENVIRONMENT = {"OMP_WAIT_POLICY": "PASSIVE", "OVL_CACHE": "off"}


def measure(command):
    """CPU seconds, wall seconds and peak gigabytes."""
    cost = measure_command(command, ENVIRONMENT)
    if cost.output.rstrip(".") != "1":
        raise SystemExit(f"{' '.join(command)} answered {cost.output!r}")
    return cost.cpu, cost.wall, cost.megabytes / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    measure(COMMANDS["ovl ask"])  # puts the weights on disk
    samples = [{name: measure(command) for name, command in COMMANDS.items()} for _ in range(runs)]
    medians = {
        name: [*map(statistics.median, zip(*(s[name] for s in samples), strict=True))]
        for name in COMMANDS
    }
    for name, (cpu, wall, peak) in medians.items():
        print(f"{name:12} {cpu:5.1f} CPU s {wall:5.1f} s {peak:5.2f} GB")
    ratio = medians["ovl ask"][0] / medians["bare script"][0]
    print(f"CPU time: {ratio:.2f} times the bare script's")
    sys.exit(ratio > 1.2 or medians["ovl ask"][2] >= 1.5)


if __name__ == "__main__":
    main()
