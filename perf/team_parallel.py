"""Measures a team's wall time against one agent's, and how often its replicas run the detector.

    python perf/team_parallel.py [--latency 0.5] [--sizes 1 4 10] [--runs 5]

The model is a loopback server with fixed latency. The detector is the real DETR. Exits with 1 if
ten replicas take 1.3 times as long as one, or if four replicas run the detector more than once.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

from aiohttp import web

from openvlharness import Runtime, build_agent
from openvlharness.backends.detection.detr import DetrDetector
from openvlharness.services.access import ListenAddress
from openvlharness.services.serving import listen
from openvlharness.trajectory.events import ToolCalled, events_of_type

PHOTO = Path(__file__).parent.parent / "examples" / "coffee.png"
TOPOLOGIES = ("independent", "decentralized", "sequential")
SLOWEST = 1.3


def model_server(latency):
    """It looks for cups once if it is offered a tool, and then answers."""

    async def complete(request):
        body = await request.json()
        await asyncio.sleep(latency)
        message = {"role": "assistant", "content": "<answer>1</answer>"}
        if body.get("tools") and all(each["role"] != "tool" for each in body["messages"]):
            function = {"name": "Visual_Grounding_Tool", "arguments": json.dumps({"query": "cup"})}
            calls = [{"id": "call_1", "type": "function", "function": function}]
            message = {"role": "assistant", "content": None, "tool_calls": calls}
        return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}]})

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/v1/chat/completions", complete)
    return app


async def time_team(team, runs):
    times = []
    for _ in range(runs + 1):
        started = time.perf_counter()
        answer = await team.aask(PHOTO, "How many cups are there?")
        times.append(time.perf_counter() - started)
        assert answer.text == "1", answer.error
    return median(times[1:])  # the first opens the connections


async def count_detector_calls(team):
    """How many searches the members asked for, and how many reached DETR."""
    with patch.object(
        DetrDetector, "detect", autospec=True, side_effect=DetrDetector.detect
    ) as detect:
        answer = await team.aask(PHOTO, "How many cups are there?")
    return len(events_of_type(answer.events, ToolCalled)), detect.call_count


async def measure(args, runtime, folder):
    passed = True
    async with listen(model_server(args.latency), ListenAddress()) as url:
        served = {"model": "fixed", "base_url": url, "runtime": runtime}
        print("topology       members  seconds  times one")
        for topology in TOPOLOGIES:
            alone = None
            for size in args.sizes:
                team = build_agent(topology=topology, team_size=size, tools=[], **served)
                took = await time_team(team, args.runs)
                alone = alone or took
                print(f"{topology:14} {size:7} {took:8.2f} {took / alone:10.2f}", flush=True)
                passed &= topology != "independent" or size > 10 or took / alone < SLOWEST
        for mode in ("off", "on"):
            config = {
                "cache": {"mode": mode, "folder": folder},
                "capabilities": {"tools": {"grounding": {"backend": "detr", "tiling": "never"}}},
            }
            asked, ran = await count_detector_calls(
                build_agent(config, topology="independent", **served)
            )
            print(f"cache {mode}: {asked} searches by four replicas, {ran} by the detector")
            passed &= (asked, ran) == (4, 1)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--latency", type=float, default=0.5, help="seconds for each reply")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 4, 10])
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    with Runtime() as runtime, tempfile.TemporaryDirectory() as folder:
        return 0 if asyncio.run(measure(args, runtime, folder)) else 1


if __name__ == "__main__":
    sys.exit(main())
