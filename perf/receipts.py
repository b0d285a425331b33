"""Accuracy and cost of `extract` on labelled receipts.

    python perf/receipts.py LABELS.jsonl [--half A|B] [--out FILE]

Each line of the labels has `id`, `image`, `merchant`, an ISO `date` and `total`. Half A is rows 0,
2, 4 and so on. Set `OVL_CACHE=off` to include OCR in the time.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from openvlharness import build_agent
from openvlharness.benchmarks.custom.fields import score_value

FIELDS = ("merchant", "date", "total")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("--half", choices=("A", "B"))
    parser.add_argument("--out", type=Path, help="append each row's values and marks to this file")
    args = parser.parse_args()
    labels = [json.loads(line) for line in args.labels.read_text().splitlines()]
    labels = labels["AB".index(args.half) :: 2] if args.half else labels
    with build_agent() as agent:
        rows = agent.extract(
            *(args.labels.parent / each["image"] for each in labels), fields=FIELDS
        )
    seconds, marks = time.process_time() / len(rows), []
    for label, row in zip(labels, rows, strict=True):
        values = json.loads(json.dumps(row.values, default=str))
        right = {name: score_value(values[name], label[name]) == 1 for name in FIELDS}
        silent = [n for n in FIELDS if not (right[n] or n in row.doubts or row.error)]
        marks.append(
            {"id": label["id"], **values, "check": row.check, "right": right, "silent": silent}
        )
    for name in FIELDS:
        right_count = sum(mark["right"][name] for mark in marks)
        silent_count = sum(name in mark["silent"] for mark in marks)
        print(f"{name}: {right_count}/{len(marks)} right, {silent_count} wrong without a check")
    checks = sum(bool(mark["check"]) for mark in marks)
    print(f"{checks} rows to check, {seconds:.1f} CPU s each, torch: {'torch' in sys.modules}")
    if args.out:
        with args.out.open("a") as file:
            file.writelines(json.dumps(mark) + "\n" for mark in marks)


if __name__ == "__main__":
    main()
