"""Measures the default local agent's accuracy on photo questions, against the model alone.

    python perf/photos.py ../shared/data/photos.jsonl [--arms default one-tile split] [--misses]

Each row has `image` (relative to the file), `question`, `answer` and `kind`.
"""

import argparse
import json
import os
import re
import time
from collections import Counter
from pathlib import Path

from openvlharness import Runtime, build_agent

KINDS = ("count", "exists", "left_right", "read_text")
ARMS = ("default", "one-tile", "split")
NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve".split()


def is_right(kind, reply, gold):
    words = re.findall(r"[a-z]+|\d+", reply.lower())
    if kind == "count":
        numbers = (
            int(w) if w.isdigit() else NUMBERS.index(w)
            for w in words
            if w.isdigit() or w in NUMBERS
        )
        return next(numbers, None) == int(gold)
    if kind == "exists":
        return next((word for word in words if word in ("yes", "no")), None) == gold
    if kind == "left_right":
        return {"left", "right"} & set(words) == {gold}
    said, wanted = (re.sub(r"[^a-z0-9]", "", text.lower()) for text in (reply, gold))
    return wanted in said and len(said) <= len(wanted) + 60


def agent_for(arm, kind, runtime):
    if arm == "default":
        return build_agent({}, runtime=runtime)
    profile = {}
    if arm == "split":  # the best setting for each kind: receipts need the larger size
        profile = {"image_splitting": True, "max_side": 2048 if kind == "read_text" else 1024}
    config = {"services": {"models": {"main": {"profile": profile}}}}
    return build_agent(config, strategy="direct", runtime=runtime)


def main():
    os.environ["OVL_CACHE"] = "off"  # the times must be those of the tools
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--misses", action="store_true", help="print each wrong reply")
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.questions.read_text().splitlines()]
    asked = Counter(row["kind"] for row in rows)
    print(
        "| arm |",
        " | ".join(f"{k} /{asked[k]}" for k in KINDS),
        f"| all /{len(rows)} | CPU s each |",
    )
    with Runtime() as runtime:
        for arm in args.arms:
            agents = {kind: agent_for(arm, kind, runtime) for kind in KINDS}
            right, started = Counter(), time.process_time()
            for row in rows:
                answer = agents[row["kind"]].ask(
                    args.questions.parent / row["image"], row["question"]
                )
                if answer.status == "unavailable":
                    raise SystemExit(answer.error)
                hit = is_right(row["kind"], answer.text, row["answer"])
                right[row["kind"]] += hit
                if args.misses and not hit:
                    print(f"  {row['question']} {answer.text!r}, not {row['answer']!r}", flush=True)
            each = (time.process_time() - started) / len(rows)
            cells = " | ".join(str(right[kind]) for kind in KINDS)
            print(f"| {arm} | {cells} | {right.total()} | {each:.1f} |", flush=True)


if __name__ == "__main__":
    main()
