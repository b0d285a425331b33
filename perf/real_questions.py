"""Measures the default agent on questions that people wrote, and gives the score by basis.

    python perf/real_questions.py SET.jsonl... [--strategy direct] [--model NAME] [--out FILE]

Each row has an `id`, an `image` beside the file, a `question` and its `answers`. Nothing is added
to a question, and no page is named. A reply is right if it is short and contains the answer, so
"It is red." and "red" both pass, and a reply that lists everything does not. That is not any
dataset's official score. Half A is rows 0, 2, 4 and so on, and half B is the rest. `--out` keeps
the replies, and a later call resumes from them.

`--reword` asks for a form's quoted label in other, model-written ways. `--like` counts by the first
of a row's `boxes`, with no words. `--draw N` takes a seeded sample of all the files' rows.
"""

from __future__ import annotations

import argparse
import ast
import difflib
import json
import random
import re
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

from openvlharness import build_agent
from openvlharness.api.reasoner import Reasoner
from openvlharness.trajectory.sources import BASES

Row = dict[str, Any]

REWORDINGS = (
    "What is the {}?",
    "whats the {} on this form",
    "Can you tell me the {}, please?",
    "What did they put under {}?",
    "I need the value of the {} field.",
)

NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()
NUMBER = re.compile(r"-?[\d,]*\.?\d+%?")
ABSENT = re.compile(
    r"not answerable|not found|could not find|does not (say|mention|contain|state)"
    r"|cannot (tell|be)|no answer",
    re.IGNORECASE,
)
MAX_EXTRA_WORDS = 12
CHART_TOLERANCE = 0.05


def split_words(text: str) -> list[str]:
    """Split text into lower-case words and numbers, without articles."""
    text = re.sub(r"(?<=\d),(?=\d{3})", "", text.lower())
    words = (w for w in re.findall(r"\d+(?:\.\d+)?|[^\W\d_]+", text) if w not in ("a", "an", "the"))
    return [str(NUMBER_WORDS.index(word)) if word in NUMBER_WORDS else word for word in words]


def contains(reply: str, answer: str, max_extra: int = MAX_EXTRA_WORDS) -> bool:
    """Return whether a reply has the answer's words in a row, and not many more."""
    said, wanted = ([w.removesuffix("s") or w for w in split_words(t)] for t in (reply, answer))
    inside = any(said[at : at + len(wanted)] == wanted for at in range(len(said)))
    return bool(wanted) and inside and len(said) <= len(wanted) + max_extra


def is_right(row: Row, reply: str) -> bool:
    said, answers = split_words(reply), row["answers"]
    if len(answers) > 1:  # ten people answered: the commonest counts, and any that three gave
        first, *others = Counter(answers).most_common()
        answers = [first[0], *(a for a, votes in others if votes >= 3 and a not in ("yes", "no"))]
    gold = answers[0].strip()
    if gold == "Not answerable":
        return not said or bool(ABSENT.search(reply))
    if gold.lower() in ("yes", "no"):
        return [word for word in said if word in ("yes", "no")][:1] == [gold.lower()]
    if "answer_box" in row:  # the forms' transcripts have slips and stray spaces
        ours, theirs = ("".join(re.findall(r"[^\W_]", text.lower())) for text in (reply, gold))
        is_close = difflib.SequenceMatcher(None, ours, theirs).ratio() >= 0.85
        return is_close or (theirs in ours and len(ours) <= len(theirs) + 30)
    if gold.startswith("["):
        try:
            items = list(map(str, ast.literal_eval(gold)))
        except (ValueError, SyntaxError):
            items = gold.strip("[]").split(",")
        max_extra = MAX_EXTRA_WORDS + len(split_words(gold))
        return all(contains(reply, item, max_extra) for item in items)
    if NUMBER.fullmatch(gold):
        return _has_number(row, said, answers)
    return any(contains(reply, answer) for answer in answers)


def _has_number(row: Row, said: Sequence[str], answers: Sequence[str]) -> bool:
    """Return whether the reply's first number that is not from the question is an answer."""
    asked = set(split_words(row["question"]))
    numbers = [word for word in said if word[0].isdigit()]
    first = ([number for number in numbers if number not in asked] or numbers)[:1]
    wanted = [abs(float(a.replace(",", "").rstrip("%"))) for a in answers if NUMBER.fullmatch(a)]
    is_year = re.fullmatch(r"(19|20)\d\d", answers[0].strip())
    tolerance = CHART_TOLERANCE if row["id"].startswith("chartqa") and not is_year else 0
    return any(abs(float(n) - w) <= tolerance * w for n in first for w in wanted)


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text("utf-8").split("\n") if line]


def reword(question: str, number: int) -> str:
    label = question.split('"')[1].lower().rstrip(":")
    return REWORDINGS[number % len(REWORDINGS)].format(label)


def ask(row: Row, agent: Reasoner, by_example: bool) -> Row:
    if by_example:
        found = agent.find(row["image"], like=row["boxes"][0])
        return {"reply": str(len(found)), "basis": "unchecked" if found.unreliable else "measured"}
    answer = agent.ask(row["image"], row["question"])
    return {
        "reply": answer.text or answer.error,
        "basis": answer.basis,
        "pages": [source.page for source in answer.sources],
        "tokens": sum(usage.input_tokens for usage in answer.usage.values()),
    }


def ask_rows(rows: Sequence[Row], agent: Reasoner, args: argparse.Namespace) -> list[Row]:
    """Return each row with its reply, basis and CPU seconds, and whether it is right."""
    out = args.out
    kept = {result["id"]: result for result in read_rows(out)} if out and out.exists() else {}

    def answer(row: Row) -> Row:
        if not (result := kept.get(row["id"])):
            start = time.process_time()
            result = {"id": row["id"], **ask(row, agent, args.like)}
            result["cpu"] = round(time.process_time() - start, 2)
            if out:
                with out.open("a", encoding="utf-8") as file:
                    print(json.dumps(result), file=file)
        reply = "" if result["basis"] == "not_found" else result["reply"]
        return row | result | {"right": is_right(row, reply)}

    with ThreadPoolExecutor(args.concurrency) as pool:
        return list(pool.map(answer, rows))


def summarize(rows: Sequence[Row]) -> str:
    groups = {"all": rows, "half A": rows[::2], "half B": rows[1::2]}
    groups |= {basis: [row for row in rows if row["basis"] == basis] for basis in BASES}
    scores = [f"{k} {sum(r['right'] for r in g)}/{len(g)}" for k, g in groups.items() if g]
    if answerable := [row for row in rows if _is_answerable_from_pages(row)]:
        hits = sum(
            bool(set(list(dict.fromkeys(row["pages"]))[:3]) & set(row["evidence_pages"]))
            for row in answerable
        )
        scores.append(f"an evidence page in the first three {hits}/{len(answerable)}")
    if counts := [row for row in rows if "boxes" in row]:
        given = (next(filter(str.isdigit, split_words(row["reply"])), 0) for row in counts)
        errors = [abs(int(n) - len(row["boxes"])) for n, row in zip(given, counts, strict=True)]
        scores.append(f"mean count error {sum(errors) / len(errors):.2f}")
    scores.append(f"{sum(row.get('tokens', 0) for row in rows) / len(rows):,.0f} tokens in")
    return f"{', '.join(scores)}; {sum(row['cpu'] for row in rows) / len(rows):.1f} CPU s each"


def _is_answerable_from_pages(row: Row) -> bool:
    return "evidence_pages" in row and row["answers"] != ["Not answerable"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--reword", action="store_true")
    parser.add_argument("--like", action="store_true")
    parser.add_argument("--draw", type=int, metavar="N")
    parser.add_argument("--seed", type=int, default=0, help="of the draw")
    parser.add_argument("--concurrency", type=int, default=1, help="above 1, CPU times overlap")
    for option in ("--model", "--base-url", "--strategy"):
        parser.add_argument(option)
    args = parser.parse_args()
    options = {k: v for k in ("model", "base_url", "strategy") if (v := getattr(args, k))}
    sets = {
        path.parent.name: [row | {"image": path.parent / row["image"]} for row in read_rows(path)]
        for path in args.files
    }
    if args.draw:
        sets = {"drawn": random.Random(args.seed).sample([*chain(*sets.values())], args.draw)}
    with build_agent(**options) as agent:
        for name, rows in sets.items():
            for number, row in enumerate(rows if args.reword else ()):
                row["question"] = reword(row["question"], number)
            print(f"{name}: {summarize(ask_rows(rows, agent, args))}", flush=True)


if __name__ == "__main__":
    main()
