"""Measures how often the default local model judges a condition on an object's crop rightly.

    python perf/crop_conditions.py ../shared/data/coco/images [--half A] [--misses]

`crop_conditions.csv` has boxes from COCO 2017's validation labels. Its conditions were written and
labelled by a model that looked at each crop, before any run. Half A is rows 0, 2, 4 and so on.
"""

import argparse
import csv
import time
from pathlib import Path

from openvlharness import Context, Detections, Runtime
from openvlharness.backends.crop_check import CropChecker, is_sure
from openvlharness.media.decode import decode_image
from openvlharness.models.local import LocalModel


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--half", choices=("A", "B"))
    parser.add_argument("--misses", action="store_true", help="print each wrong verdict")
    args = parser.parse_args()
    rows = list(csv.DictReader(Path(__file__).with_suffix(".csv").read_text().splitlines()))
    rows = rows["AB".index(args.half) :: 2] if args.half else rows
    right, sure, started = [], [], time.process_time()
    with Runtime() as runtime:
        checker = CropChecker(LocalModel(runtime.weights))
        for row in rows:
            path = args.images / row["image"]
            image = decode_image(path.read_bytes(), path.name, runtime.pixel_cache)
            box = [float(row[side]) for side in ("left", "top", "right", "bottom")]
            found = Detections(image, row["object"], [box], [1.0], [row["object"]])
            (verdict,) = runtime.run(checker.judge_all(found, [row["condition"]], Context()))
            right.append(verdict.passed == (row["holds"] == "yes"))
            if is_sure(verdict.probability):
                sure.append(right[-1])
            if args.misses and not right[-1]:
                print(f"  {row['image']} {row['object']}: {verdict}", flush=True)
    each = (time.process_time() - started) / len(rows)
    print(f"{sum(right)}/{len(rows)} right, {sum(sure)}/{len(sure)} of the sure, {each:.1f} CPU s")


if __name__ == "__main__":
    main()
