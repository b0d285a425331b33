"""Measures how soon each long-running command exits after Ctrl-C, at start-up and mid-task.

    python perf/interrupts.py [NAME...]

SIGINT goes to the process group, as it does from a terminal. A mock model server, which also acts
as the hub, accepts every connection and never replies; the `local` cases run the real models. Exits
with 1 if a command takes over two seconds, prints a traceback or leaves a process running.
"""

from __future__ import annotations

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
MOST_SECONDS = 2
SERVED = "--model m --base-url {url} --tools zoom"
DATA = "--data examples/questions.csv"
# Each command, and the seconds after its start at which it is interrupted.
COMMANDS = {
    "ask": (f"ask examples/coffee.png Which? {SERVED} --report r.html", 0.3, 3),
    "ask local": ("ask examples/coffee.png 'Describe it at length.' --strategy direct", 2, 5, 9),
    "ask local tools": ("ask examples/coffee.png 'How many cups are there?' --cache off", 3, 5),
    "ask code": ("ask examples/coffee.png Which? --model m --base-url {url} --strategy code", 4),
    "eval": (f"eval {DATA} {SERVED}", 0.3, 3),
    "eval local": (f"eval {DATA} --cache off", 12),
    "eval workers": (f"eval {DATA} {SERVED} --workers 2", 2, 4, 12),
    "score": ("score lcb looping.jsonl --allow-code", 4),
    "sweep": (f"sweep {DATA} {SERVED}", 4),
    "optimize": (
        f"optimize run --method gepa --dataset examples/questions.csv --out j {SERVED}",
        4,
    ),
    "draft-prompts": ("draft-prompts Count --out p.yaml --model m --base-url {url}", 3),
    "doctor": (f"doctor {SERVED}", 3),
    "fetch": ("fetch --model nobody/nothing --tools zoom", 4),
    "ui": (f"ui --port 0 --no-browser {SERVED}", 0.3, 3),
    "serve api": (f"serve api --port 0 {SERVED}", 3),
    "serve router": ("serve router --port 0 --tools ocr", 4),
    "serve worker": ("serve worker ocr --port 0", 2, 6),
    "serve image-host": ("serve image-host --port 0 --dir .", 3),
    "serve mcp": ("serve mcp --tools zoom", 4),
    "serve model": ("serve model m 'sh -c \"sleep 60 # {{port}}\"' --host 127.0.0.1", 3),
}


def measure_interrupt(
    words: list[str], after: float, folder: str, environment: dict
) -> tuple[float, str]:
    """The seconds from the signal to the end, and what went wrong."""
    with tempfile.TemporaryFile("w+") as said:
        process = subprocess.Popen(
            [sys.executable, "-m", "openvlharness", *words],
            cwd=folder,
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=said,
            stderr=said,
            start_new_session=True,
        )
        time.sleep(after)
        if process.poll() is not None:
            said.seek(0)
            return 0, f"it ended by itself: {said.read()[-200:]}"
        children, started = psutil.Process(process.pid).children(True), time.monotonic()
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        took = time.monotonic() - started
        process.kill()
        psutil.wait_procs(children, MOST_SECONDS)
        left = [c for c in children if c.is_running() and c.status() != psutil.STATUS_ZOMBIE]
        for child in left:
            child.kill()
        said.seek(0)
        text = said.read()
    faults = {
        "too slow": took > MOST_SECONDS,
        f"left {len(left)} processes": left,
        text[text.find("Traceback") :][-600:]: "Traceback" in text,
    }
    return took, "; ".join(fault for fault, occurred in faults.items() if occurred)


def main() -> int:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    faults = 0
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        (Path(folder) / "examples").symlink_to(ROOT / "examples")
        row = json.loads((ROOT / "tests/vectors/lcb.jsonl").read_text().partition("\n")[0])
        row["prediction"] = "```python\nwhile True: pass\n```"
        (Path(folder) / "looping.jsonl").write_text(json.dumps(row))
        for name in sys.argv[1:] or COMMANDS:
            command, *moments = COMMANDS[name]
            environment = {"HF_ENDPOINT": url} if name == "fetch" else {}
            for after in moments:
                words = shlex.split(command.format(url=url))
                took, fault = measure_interrupt(words, after, folder, environment)
                print(f"{name:17} after {after:4} s: {took:5.2f} s {fault}", flush=True)
                faults += bool(fault)
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
