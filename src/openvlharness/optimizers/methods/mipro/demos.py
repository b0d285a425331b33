"""Demonstrations, from rollouts of the seed that went well."""

from __future__ import annotations

import json
import random
from collections.abc import Sequence

from openvlharness.base.text import Json, clipped
from openvlharness.optimizers.methods import evidence
from openvlharness.optimizers.records import Record
from openvlharness.optimizers.search import Search

LONGEST_TEXT = 1400
HEADING = (
    "Here are runs that went well. Take them as guidance on the way of working, and do not copy "
    "their answers."
)
Demos = Sequence[Json]


def demo_sets(
    search: Search, sets: int, most: int, spare: int, generator: random.Random
) -> dict[str, list[Demos]]:
    """For each role: no demos, some from shuffled rows, and last the first that succeed.

    It spends at most `spare` rollouts, so that the trials can still be paid for.
    """
    train, found = search.scope.train, list[list[Record]]([[]])
    for number in range(1, sets):
        is_last = number == sets - 1
        rows = train if is_last else generator.sample(train, len(train))
        wanted = most if is_last else generator.randint(1, most)
        found.append(_successes(search, rows, wanted, (spare - search.spent) // (sets - number)))
    search.note("demos", rows=[[record.example_id for record in each] for each in found])
    return {
        role: [[_demo(search, r, role) for r in each if r.said_by(role)] for each in found]
        for role in search.scope.roles
    }


def with_demos(instruction: str, demos: Demos) -> str:
    return "\n\n".join([instruction, HEADING, shown(demos)]) if demos else instruction


def shown(demos: Demos) -> str:
    blocks = (json.dumps(demo, ensure_ascii=False, indent=1) for demo in demos)
    return "\n\n".join(f"Example {number}:\n{block}" for number, block in enumerate(blocks, 1))


def _successes(search: Search, rows: Sequence[str], wanted: int, most_rows: int) -> list[Record]:
    """No more rows are run at once than could still be needed."""
    rows, found = rows[: max(0, most_rows)], list[Record]()
    while rows and (missing := wanted - len(found)):
        records, rows = search.run(search.scope.seed_bundle, rows[:missing]), rows[missing:]
        found += [record for record in records if record.score > 0]
    return found


def _demo(search: Search, record: Record, role: str) -> Json:
    question = search.question(record.example_id)
    calls = [f"{c.name}({c.arguments})" for c in record.tool_events if c.source == role]
    demo = {
        "task": question.text + ("\n(It came with images.)" if question.images else ""),
        "tool_calls": "\n".join(calls),
        "role_trace": evidence.output_of(record, role),
        "answer": record.final_output,
    }
    return {key: clipped(text, LONGEST_TEXT) for key, text in demo.items() if text}
