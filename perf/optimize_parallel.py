"""Measures a 600-rollout `gepa` job's wall time against the serial time of its model calls.

    python perf/optimize_parallel.py [--latency 0.5] [--num-proc 32]

The model is a loopback server with fixed latency, and every second candidate prompt is an
improvement. The job is the real command in a subprocess, timed from start to exit. Exits with 1 if
it takes a fifth of the serial time or more.
"""

import argparse
import asyncio
import json
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from aiohttp import web

from openvlharness.services.access import ListenAddress
from openvlharness.services.serving import listen

TRAIN, VALIDATION, TEST = 150, 50, 100
SLOWEST = 1 / 5


def model_server(latency, calls):
    """A prompt knows the training items that it lists, and four more held-out ones a lesson."""

    async def complete(request):
        body = await request.json()
        calls[body["model"]] += 1
        text = json.dumps(body["messages"])
        await asyncio.sleep(latency)
        lessons = re.findall(r"Know [\d ]+\.", text)
        items = re.findall(r"Name item (\d+)", text)
        if body["model"] == "coach":
            learnt = f"Know {' '.join(items)}." if calls["coach"] % 2 == 0 else "Try harder."
            reply = f"```\n{' '.join([*lessons, learnt])}\n```"
        else:
            [item] = items
            is_listed = item in re.findall(r"\d+", " ".join(lessons))
            knows = is_listed if int(item) < TRAIN else int(item) % 50 < 4 * len(lessons)
            reply = f"<answer>{f'word{item}x' if knows else 'no'}</answer>"
        message = {"role": "assistant", "content": reply}
        return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    return app


async def measure(args, folder):
    splits = ["train"] * TRAIN + ["validation"] * VALIDATION + ["test"] * TEST
    lines = (f"Name item {n}.,word{n}x,{split}" for n, split in enumerate(splits))
    (folder / "items.csv").write_text("\n".join(["question,answer,split", *lines]))
    calls = Counter()
    async with listen(model_server(args.latency, calls), ListenAddress()) as url:
        started = time.perf_counter()
        job = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "openvlharness", "optimize", "run", "--method", "gepa"),
            *("--dataset", "items.csv", "--out", "job", "--quiet", "--strategy", "direct"),
            *("--model", "pupil", "--base-url", url, "--reflection-model", "coach"),
            *("--num-proc", str(args.num_proc)),
            cwd=folder,
        )
        assert await job.wait() == 0
        took = time.perf_counter() - started
    search = json.loads((folder / "job/optimization.json").read_text())
    kept = len(json.loads((folder / "job/optimization/optimizer_result.json").read_text())["steps"])
    searching = search["budget"]["charged"] + calls["coach"]
    print(f"{search['budget']['charged']} rollouts; {kept - 1} of {calls['coach']} children kept")
    print("part     calls  serial s  wall s  ratio")
    ratios = []
    for part, count, wall in (
        ("search", searching, search["elapsed_seconds"]),
        ("job", calls.total(), took),
    ):
        ratios.append(wall / (count * args.latency))
        print(f"{part:7} {count:6} {count * args.latency:9.1f} {wall:7.1f} {ratios[-1]:6.3f}")
    return search["budget"]["charged"] == 600 and max(ratios) < SLOWEST


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--latency", type=float, default=0.5)
    parser.add_argument("--num-proc", type=int, default=32)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        return 0 if asyncio.run(measure(args, Path(folder))) else 1


if __name__ == "__main__":
    sys.exit(main())
