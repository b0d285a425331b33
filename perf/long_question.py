"""Measures the harness's CPU time per turn, in questions with 5 and with 50 zoom calls.

python perf/long_question.py
"""

from __future__ import annotations

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from peers.peer_bench import SIZES, make_photo
from processes import ANSWER, scripted_server

from openvlharness import build_agent

AT_ONCE = 4
TURNS_IN_ALL = 600


def milliseconds_per_turn(photo: Path, zooms: int) -> float:
    config = {"agent": {"max_iterations": zooms + 2}}
    with (
        scripted_server(zooms) as url,
        build_agent(config, model="m", base_url=url, tools=["zoom"]) as agent,
    ):

        async def lane(questions: int) -> None:
            for _ in range(questions):
                answer = await agent.aask(photo, "How many discs are red?")
                assert (answer.text, answer.usage["solver"].calls) == (ANSWER, zooms + 1)

        async def measure() -> float:
            await lane(1)
            each, started = TURNS_IN_ALL // AT_ONCE // zooms, time.process_time()
            await asyncio.gather(*(lane(each) for _ in range(AT_ONCE)))
            return 1000 * (time.process_time() - started) / (AT_ONCE * each * (zooms + 1))

        return asyncio.run(measure())


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        make_photo(photo := Path(scratch) / "photo.jpg", SIZES["1mp"], 0)
        runs = [[milliseconds_per_turn(photo, zooms) for zooms in (5, 50)] for _ in range(3)]
    short, long = map(statistics.median, zip(*runs, strict=True))
    print(f"5 zooms: {short:.1f} ms a turn; 50 zooms: {long:.1f} ms, or {long / short:.2f} times")


if __name__ == "__main__":
    main()
