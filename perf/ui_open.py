"""Measures how long the web UI takes to show a run of 10,000 rows, against one of 100.

    python perf/ui_open.py [--rounds N]

The server's and the browser's caches are cold each time. Two times are taken from navigation: until
the first rows and their thumbnails are visible, and until the counts over all rows are. It needs
Playwright, and Chromium on PATH.
"""

from __future__ import annotations

import argparse
import io
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from PIL import Image as PIL
from playwright.sync_api import Browser, sync_playwright

from openvlharness.base.text import to_json
from openvlharness.benchmarks.benchmark import Grade
from openvlharness.evaluation.store import ResultStore, RowResult, RowVerdict
from openvlharness.evaluation.summary import Summary
from openvlharness.trajectory.events import ModelUsage

SIZES = (100, 10_000)
MOST_RATIO = 2.0
PHOTO = Path(__file__).parent.parent / "examples" / "coffee.png"
PHOTOS = 100
WATCH = """window.timed = (async () => {
  const until = async (test) => {
    while (!test()) await new Promise(requestAnimationFrame);
    return performance.now();
  };
  const covers = () => [...document.querySelectorAll(".item img")].slice(0, 4);
  return Promise.all([
    until(() => covers().length && covers().every((img) => img.naturalWidth)),
    until(() => document.querySelector(".rows[aria-busy=false]")),
  ]);
})()"""


def write_run(folder: Path, size: int) -> None:
    """Its rows are as long as those of a real counting run, about 1 kB."""
    about = {"benchmark": "cups", "model": "m", "solver": "tools", "repeats": 1, "published": None}
    store = ResultStore.create(folder, about, [f"row-{number}" for number in range(size)])
    PIL.open(PHOTO).convert("RGB").save(photo := io.BytesIO(), "JPEG")
    store.image_folder.mkdir()
    for number in range(PHOTOS):  # the last byte makes each a picture of its own
        (store.image_folder / f"{number:024x}.jpg").write_bytes(photo.getvalue() + bytes([number]))
    found = [{"label": "cup", "bbox": [172.3, 17.9, 410.2, 287.4], "score": 0.998}] * 6
    row = RowResult(
        id="",
        repeat=0,
        digest="0" * 24,
        status="answered",
        prediction="6",
        gold="6",
        detections=found,
    )
    row = replace(
        row,
        usage={"m": {"solver": ModelUsage(calls=2, input_tokens=900, output_tokens=40)}},
        tools={"OCR_Tool": 1},
    )
    with store:
        for number, id in enumerate(store.ids()):
            question = f"How many cups are on table {number}? Answer with a number."
            own = {
                "labels": {"kind": f"kind {number % 8}"},
                "pictures": [f"{number % PHOTOS:024x}"],
            }
            store.rows.append(to_json(replace(row, id=id, question=question, **own)), durable=False)
            store.add_verdict(
                RowVerdict(
                    id=id,
                    repeat=0,
                    fingerprint="0" * 24,
                    grade=Grade(float(number % 3 > 0), "Read '6'."),
                )
            )
    Summary("cups", rows=size, done=size, score=66.7, folder=folder).write()


def time_page_load(browser: Browser, address: str, size: int) -> tuple[float, float]:
    with browser.new_page() as page:
        page.add_init_script(WATCH)
        page.goto(address, wait_until="commit")
        shown, counted = page.evaluate("window.timed")
        assert page.locator(".segmented-control button").first.inner_text() == f"All {size:,}"
    return shown, max(shown, counted)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        work = Path(name)
        for size in SIZES:
            write_run(work / f"{size}-0", size)
            for copy in range(1, rounds + 1):
                shutil.copytree(work / f"{size}-0", work / f"{size}-{copy}")
        command = [sys.executable, "-m", "openvlharness", "ui", "--port", "0", "--no-browser"]
        server = subprocess.Popen([*command, "--work-dir", work], stderr=subprocess.PIPE, text=True)
        try:
            url = server.stderr.readline().split()[-1]
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            times: dict[int, list[tuple[float, float]]] = {size: [] for size in SIZES}
            for copy in range(rounds + 1):
                for size in SIZES:
                    times[size].append(
                        time_page_load(browser, f"{url}#/run?at={size}-{copy}", size)
                    )
        finally:
            server.terminate()

    ratios = []
    for part, what in enumerate(("rows on the screen", "all rows counted")):
        # The first round only warms up the browser and the server's imports.
        small, large = (statistics.median(t[part] for t in times[size][1:]) for size in SIZES)
        ratios.append(large / small)
        print(f"{what}: {small:.0f} ms for 100 rows, {large:.0f} ms for 10,000; {ratios[-1]:.2f}×")
    return int(ratios[0] > MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
