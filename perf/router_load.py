"""Measures a router's responses and peak memory under request bursts that exceed its capacity.

    python perf/router_load.py [--callers 100 200 200 800] [--megapixels 1]

Each caller requests OCR of a photo. The worker is a mock that takes 50 ms. Linux only.
"""

import argparse
import asyncio
import base64
import io
import json
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import numpy as np
from aiohttp import web
from PIL import Image

from openvlharness.services.access import ListenAddress
from openvlharness.services.serving import listen


async def read_slowly(request):
    await request.content.read()
    await asyncio.sleep(0.05)
    return web.json_response({"choices": [{"message": {"content": "STOP"}}]})


def request_body(megapixels):
    """Noise, smoothed until it compresses as a photo does."""
    height = round((megapixels * 1e6 * 3 / 4) ** 0.5)
    noise = np.random.default_rng(0).integers(0, 256, (height // 4, height // 3, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise).resize((height * 4 // 3, height)).save(file, "JPEG", quality=85)
    args = {"image_base64": base64.b64encode(file.getvalue()).decode()}
    return json.dumps({"tool_name": "OCR_Tool", "tool_call_id": "c", "args": args}).encode()


def megabytes(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1024


async def send_burst(url, body, callers):
    async def call(session):
        try:
            async with session.post(f"{url}/execute", data=io.BytesIO(body)) as reply:
                await reply.read()
                return reply.status if reply.status == 200 or "Retry-After" in reply.headers else 0
        except aiohttp.ClientError:
            return 0

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return Counter(await asyncio.gather(*(call(session) for _ in range(callers))))


async def measure(args, config):
    body, worker = request_body(args.megapixels), web.Application()
    worker.router.add_post("/v1/chat/completions", read_slowly)
    async with listen(worker, ListenAddress()) as worker_url:
        config.write_text(json.dumps({"services": {"tools": {"ocr": {"server_url": worker_url}}}}))
        options = "--config", config, "--tools", "ocr", "--port", "0", "--cache", "off"
        router = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "openvlharness", "serve", "router", *options),
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            url = (await router.stderr.readline()).decode().split()[-1]
            print(
                f"Requests of {len(body) / 2**20:.1f} MB; idle, {megabytes(router.pid, 'VmRSS')} MB"
            )
            print("| callers | results | 503 | other | peak MB | against the first | seconds |")
            first = None
            for callers in args.callers:
                started, seen = time.monotonic(), await send_burst(url, body, callers)
                peak = megabytes(router.pid, "VmHWM")
                first = first or peak
                print(
                    f"| {callers} | {seen[200]} | {seen[503]} | {seen[0]} | {peak} "
                    f"| {peak / first:.2f} | {time.monotonic() - started:.1f} |",
                    flush=True,
                )
        finally:
            router.terminate()
            await router.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--callers", nargs="+", type=int, default=[100, 200, 200, 800])
    parser.add_argument("--megapixels", type=float, default=1)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(parser.parse_args(), Path(folder) / "router.yaml"))


if __name__ == "__main__":
    main()
