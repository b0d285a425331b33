"""Generates a development set for `photos.py`, so that nothing is tuned on the test questions.

    python perf/more_questions.py ../shared/data more.jsonl [--seed 0]

The questions are about the COCO photos and receipt fields that `photos.jsonl` does not use. The
wording is model-written, and the answers are computed from the datasets' labels.
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path

EACH_KIND = 30
WORDING = {
    "count": [
        "how many {many} do you spot",
        "Could you tell me the number of {many}?",
        "In this shot, how many {many} appear?",
        "Please give a count of the {many}.",
        "What's the total count of {many} shown?",
        "How many {many} are present? Answer with a number.",
    ],
    "exists": [
        "Is a {one} shown here?",
        "Do any {many} appear in the scene?",
        "Does this picture include a {one}?",
        "Can you spot a {one}?",
        "I wonder whether there is a {one} in this image.",
        "Any {many} in here?",
    ],
    "left_right": [
        "Is the {a} located on the left or right of the {b}?",
        "With respect to the {b}, does the {a} sit to the left or the right?",
        "Which side of the {b} is the {a} on: left or right?",
        "From the viewer's perspective, is the {a} to the right or to the left of the {b}?",
    ],
    "date": [
        "When was this receipt issued?",
        "What date does it show?",
        "Give me the transaction date.",
    ],
    "total": ["What is the grand total?", "How much did the customer have to pay in total?"],
    "company": ["Which shop is this from?", "Who is the seller?", "What's the store's name?"],
}
PLURALS = {"person": "people", "sheep": "sheep", "knife": "knives", "mouse": "mice", "skis": "skis"}


def plural(name):
    return PLURALS.get(name, name + ("es" if name.endswith(("s", "ch", "sh")) else "s"))


def photo_questions(data, used, rng):
    coco = json.loads((data / "coco/instances.json").read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    labels = defaultdict(lambda: defaultdict(list))
    for label in coco["annotations"]:
        labels[label["image_id"]][names[label["category_id"]]].append(label)
    for image in coco["images"]:
        if (path := f"coco/images/{image['file_name']}") in used:
            continue
        least, present = 0.003 * image["width"] * image["height"], labels[image["id"]]
        clear = {
            name: [label["bbox"] for label in found]
            for name, found in present.items()
            if len(found) <= 6 and all(x["area"] >= least and not x["iscrowd"] for x in found)
        }
        for name, boxes in clear.items():
            yield path, "count", {"many": plural(name)}, str(len(boxes))
            absent = rng.choice(sorted(set(names.values()) - set(present)))
            asked, answer = rng.choice([(name, "yes"), (absent, "no")])
            yield path, "exists", {"one": asked, "many": plural(asked)}, answer
        middles = {name: b[0][0] + b[0][2] / 2 for name, b in clear.items() if len(b) == 1}
        for a, b in ((a, b) for a in middles for b in middles):
            if abs(middles[a] - middles[b]) > 0.15 * image["width"]:
                yield (
                    path,
                    "left_right",
                    {"a": a, "b": b},
                    "left" if middles[a] < middles[b] else "right",
                )


def receipt_questions(data, used):
    for line in (data / "text_images/labels.jsonl").read_text().splitlines():
        receipt = json.loads(line)
        path = f"text_images/{receipt['image']}"
        for field in ("date", "total", "company"):
            if receipt["fields"][field] not in used.get(path, ()):
                yield (
                    path,
                    field,
                    {},
                    receipt["fields"][field].lstrip("RM$ " if field == "total" else ""),
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, used, by_kind = random.Random(args.seed), {}, defaultdict(list)
    for row in map(json.loads, (args.data / "photos.jsonl").read_text().splitlines()):
        used.setdefault(row["image"], []).append(row["answer"])
    for path, form, words, answer in (
        *photo_questions(args.data, used, rng),
        *receipt_questions(args.data, used),
    ):
        kind = form if words else "read_text"
        question = rng.choice(WORDING[form]).format(**words)
        image = str((args.data / path).resolve())
        by_kind[kind].append({"image": image, "question": question, "answer": answer, "kind": kind})
    chosen = [
        row for rows in by_kind.values() for row in rng.sample(rows, min(EACH_KIND, len(rows)))
    ]
    args.out.write_text(
        "".join(json.dumps(row) + "\n" for row in sorted(chosen, key=lambda r: r["image"]))
    )


if __name__ == "__main__":
    main()
