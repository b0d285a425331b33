"""Measures questions in a new `ovl ask` process, against another checkout in the same run.

    python perf/cold_start.py OTHER_CHECKOUT RECEIPT PDF [--runs 3] [--only PATTERN]

OTHER_CHECKOUT is the source of a release, as `git archive` gives it. Both run with this
interpreter, their default models, compiled modules, the weights on disk and the result cache off.
"""

import argparse
import compileall
import re
import statistics
import sys
import tempfile
from pathlib import Path

from PIL import Image as PIL
from processes import Cost, measure_command

ROOT = Path(__file__).parent.parent
PHOTO = ROOT / "examples" / "coffee.png"


def ask(checkout: Path, file: Path, question: str) -> Cost:
    command = [sys.executable, "-m", "openvlharness", "ask", str(file), question]
    return measure_command(command, {"PYTHONPATH": str(checkout / "src"), "OVL_CACHE": "off"})


def median(costs: list[Cost]) -> Cost:
    values = zip(*((cost.cpu, cost.wall, cost.megabytes) for cost in costs), strict=True)
    return Cost(*map(statistics.median, values), costs[0].output[:60])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("other", "receipt", "pdf"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", default="")
    args = parser.parse_args()
    for checkout in (ROOT, args.other):  # as an install does, even with PYTHONDONTWRITEBYTECODE
        compileall.compile_dir(checkout / "src", quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        PIL.open(PHOTO).resize((4242, 2828)).save(large := Path(folder) / "large.jpg")
        cases = {
            "count": (PHOTO, "How many cups are there?"),
            "receipt": (args.receipt, "What is the total?"),
            "pdf": (args.pdf, "Who is the author?"),
            "open": (PHOTO, "What is on the table?"),
            "12 megapixels": (large, "How many cups are there?"),
        }
        for name, case in cases.items():
            if re.search(args.only, name):
                runs = [(ask(ROOT, *case), ask(args.other, *case)) for _ in range(args.runs)]
                ours, theirs = (median(list(each)) for each in zip(*runs, strict=True))
                print(
                    f"{name}: wall {ours.wall / theirs.wall:.3f}, CPU {ours.cpu / theirs.cpu:.3f}"
                )
                print(f"  this:  {ours}: {ours.output!r}")
                print(f"  other: {theirs}: {theirs.output!r}", flush=True)


if __name__ == "__main__":
    main()
