"""Measures resource leaks and wrong answers over thousands of questions in one process.

    python perf/soak.py [--questions 5000]

The run includes server faults, cancellations and sandbox crashes. After each tenth of the questions
it waits until idle, then counts memory, connections, threads, child processes and files. Exits with
1 if an answer is wrong, a resource leaks, or memory keeps growing.
"""

from __future__ import annotations

import argparse
import asyncio
import gc
import io
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil
from aiohttp import web
from PIL import Image

from openvlharness import Runtime, build_agent
from openvlharness.base.http import HttpClient
from openvlharness.services.access import ListenAddress
from openvlharness.services.serving import listen
from openvlharness.trajectory.events import CodeExecuted, events_of_type

PHOTO = Path(__file__).parent.parent / "examples" / "coffee.png"
AT_ONCE = 16
FAULTS = CANCELLED = 0.1
MOST_GROWTH = 1.1  # of memory, from the third count to the last
KINDS = {"zoom": 76, "team": 10, "script": 10, "kernel": 4}
PROGRAMS = (
    "print(6 * 7)",
    "raise ValueError('no')",
    "import os; os._exit(3)",
    "import ctypes; ctypes.string_at(0)",
    "held = bytearray(2**40)",
    "import time; time.sleep(60)",
)


def reply_to(body: dict) -> dict:
    """Each question names its kind and its number, and the number is its answer."""
    said = json.dumps([m for m in body["messages"] if m["role"] != "system"])
    kind, number = re.search(r"Case (\w+) (\d+)", said).groups()
    turns = sum(message["role"] == "assistant" for message in body["messages"])
    program = PROGRAMS[int(number) % len(PROGRAMS)]
    if kind == "kernel":
        cell = f"```python\n{f'ReturnAnswer({number})' if turns else program}\n```"
        return {"content": f"**Purpose**: a\n**Reasoning**: b\n**Next Goal**: c\n**Code**:\n{cell}"}
    if kind == "program":
        return {"content": f"```python\n{program}\n```"}
    if turns:
        return {"content": f"<answer>{number}</answer>"}
    name, arguments = "Zoom_In_Tool", {"coords": [200, 200, 700, 700]}
    if kind == "script":
        name, arguments = "Python_Coding_Agent_Tool", {"objective": f"Case program {number}"}
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"content": None, "tool_calls": [{"id": "a", "type": "function", "function": function}]}


async def serve() -> None:
    chance = random.Random(0)

    async def complete(request: web.Request) -> web.Response:
        try:
            body = await request.json()
        except ConnectionError:  # its question was cancelled
            return web.Response(status=400)
        await asyncio.sleep(chance.random() / 20)
        if chance.random() >= FAULTS:
            message = {"role": "assistant", **reply_to(body)}
            return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}]})
        if (status := chance.choice((0, 200, 429, 500, 503))) == 0 and request.transport:
            request.transport.abort()
        return web.Response(status=status or 500, text='{"choices": [{"mess')

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/v1/chat/completions", complete)
    async with listen(app, ListenAddress()) as url:
        print(url, flush=True)
        await asyncio.Event().wait()


class ResourceCounts(NamedTuple):
    """Connections are apart from the other descriptors, since idle ones are kept for a while."""

    megabytes: int
    descriptors: int
    connections: int
    threads: int
    processes: int
    files: int

    @classmethod
    def now(cls, scratch: Path, server: int) -> ResourceCounts:
        gc.collect()
        own = psutil.Process()
        children = [child for child in own.children(recursive=True) if child.pid != server]
        megabytes = sum(each.memory_info().rss for each in (own, *children)) // 10**6
        connections, files = len(own.net_connections("tcp")), len(list(scratch.rglob("*")))
        others = own.num_fds() - connections
        return cls(megabytes, others, connections, threading.active_count(), len(children), files)


def solvers(url: str, runtime: Runtime) -> dict:
    config = {
        "services": {"tools": {"python_executor_local": {"timeout_seconds": 1}}},
        "code": {"planning": False, "cell_seconds": 1},
    }
    shared = {"model": "m", "base_url": url, "runtime": runtime}
    return {
        "zoom": build_agent(tools=["zoom"], **shared),
        "team": build_agent(tools=["zoom"], topology="independent", team_size=2, **shared),
        "script": build_agent(config, tools=["coding"], **shared),
        "kernel": build_agent(config, tools=[], strategy="code", **shared),
    }


async def ask_all(agents: dict, numbers: range, outcomes: Counter) -> None:
    Image.open(PHOTO).convert("RGB").save(photo := io.BytesIO(), "JPEG")
    waiting = iter(numbers)

    async def lane() -> None:
        for number in waiting:
            chance = random.Random(number)
            [kind] = chance.choices(list(KINDS), list(KINDS.values()))
            own_photo = photo.getvalue() + str(number).encode()
            try:
                async with asyncio.timeout(
                    chance.random() / 4 if chance.random() < CANCELLED else None
                ):
                    answer = await agents[kind].aask(own_photo, f"Case {kind} {number}")
            except TimeoutError:
                outcomes["cancelled"] += 1
                continue
            outcomes["right" if answer.text == str(number) else f"wrong: {answer.error}"] += 1
            ran = events_of_type(answer.events, CodeExecuted)
            outcomes["programs that failed"] += sum(bool(each.error) for each in ran)

    await asyncio.gather(*(lane() for _ in range(AT_ONCE)))
    await asyncio.sleep(2)  # for what the last cancellations set off


def soak(questions: int, url: str, scratch: Path, server: int) -> bool:
    before, outcomes, counts = ResourceCounts.now(scratch, server), Counter(), []
    print(f"{'':>9}", *(f"{name:>12}" for name in ResourceCounts._fields))

    def count(when: object) -> ResourceCounts:
        held = ResourceCounts.now(scratch, server)
        print(f"{when:>9}", *(f"{value:12}" for value in held), flush=True)
        return held

    with Runtime() as runtime:
        runtime.shared(HttpClient, lambda: HttpClient(initial_backoff=0.02))
        agents, tenth = solvers(url, runtime), questions // 10
        for start in range(0, questions, tenth):
            asyncio.run(ask_all(agents, range(start, start + tenth), outcomes))
            counts.append(count(start + tenth))
    closed, warm, last = count("closed"), counts[2], counts[-1]
    print(dict(outcomes), f"memory: {last.megabytes / warm.megabytes:.2f} times the third count")
    return (
        outcomes["right"] + outcomes["cancelled"] == questions
        and last.megabytes <= MOST_GROWTH * warm.megabytes
        and last.descriptors <= warm.descriptors
        and last.processes <= warm.processes
        and last.files <= warm.files
        and closed.descriptors <= before.descriptors
        and (closed.connections, closed.processes, closed.files) == (0, 0, 0)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--questions", type=int, default=5000)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        asyncio.run(serve())
    command = [sys.executable, __file__, "--serve"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        tempfile.TemporaryDirectory() as scratch,
    ):
        os.environ["TMPDIR"] = tempfile.tempdir = scratch
        try:
            url = server.stdout.readline().strip()
            return 0 if soak(args.questions, url, Path(scratch), server.pid) else 1
        finally:
            server.terminate()


if __name__ == "__main__":
    sys.exit(main())
