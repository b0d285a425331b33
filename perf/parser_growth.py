"""Measures whether any text parser takes superlinear time on a reply that repeats one fragment.

    python perf/parser_growth.py

A model that is stuck in a loop writes such replies. Each parser and scorer gets each fragment
repeated to 2,000 characters, and its slowest ones to 20,000. Exits with 1 if the longer input takes
over 30 times as long, and over 0.1 seconds.
"""

import asyncio
import gc
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from openvlharness import Runtime
from openvlharness.benchmarks.benchmark import BenchmarkResources

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.parser_inputs import FRAGMENTS, READERS, REFUSALS, grade_text, scored_rows

SHORT, LONG = 2_000, 20_000
SLOWEST = 4
MOST_RATIO, NOTICEABLE_SECONDS = 30, 0.1
AFTER = ("answer", "Answer: 1", "<answer>", "```", "How many ")  # which a long blank may follow


def repetitive_replies(length):
    for piece in FRAGMENTS:
        yield piece, piece * (length // len(piece)) + "~"
    for start in AFTER:
        for blank in " \n*":
            yield f"{start}{blank}…", start + blank * length + "~"


def time_parser(read, text):
    started = time.process_time()
    with suppress(*REFUSALS):
        read(text)
    return time.process_time() - started


def main():
    gc.disable()  # a collection would be charged to whichever reader set it off
    slow, long = 0, dict(repetitive_replies(LONG))
    with Runtime() as runtime, asyncio.Runner() as loop:
        scorers = {type(scorer): (n, scorer, rows) for n, (scorer, rows) in scored_rows().items()}
        own = [(n, *entry) for n, entry in scored_rows().items() if n.startswith("own_")]
        readers = READERS | {
            name: partial(
                grade_text, scorer, rows[0], resources=BenchmarkResources(runtime), runner=loop
            )
            for name, scorer, rows in (*scorers.values(), *own)
        }
        for name, read in readers.items():
            time_parser(read, "1")  # for what it imports
            times = {piece: time_parser(read, text) for piece, text in repetitive_replies(SHORT)}
            for piece in sorted(times, key=times.get)[-SLOWEST:]:
                first, then = times[piece], time_parser(read, long[piece])
                if then > max(MOST_RATIO * first, NOTICEABLE_SECONDS):
                    print(f"{name} on {piece[:30]!r}: {first:.3f} s, then {then:.1f} s", flush=True)
                    slow += 1
                    break
    print(f"{len(readers)} readers; {slow} grow faster than their input")
    return int(slow > 0)


if __name__ == "__main__":
    sys.exit(main())
