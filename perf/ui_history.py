"""Measures how long the web page takes to open with many chats, or a table of many files.

    python perf/ui_history.py [--rounds 7]

Times are from navigation until the first rows show, in Chromium, as medians.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from openvlharness.base.text import to_json
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.services.chats.store import HistoryStore
from openvlharness.services.chats.stored_chat import StoredChat
from openvlharness.services.chats.stored_table import StoredTable

RECEIPT = Path(__file__).parent.parent / "examples" / "receipts" / "bakery.png"


def fill_store(folder: Path, chats: int, rows: int) -> str:
    """Store some chats and one finished table, a fifth of it in doubt. Return the table's id."""
    store, cache, files = HistoryStore(folder / "history"), PixelCache(), []
    for _ in range(max(chats, rows)):
        with store.new_file(RECEIPT.name) as file:
            shutil.copy(RECEIPT, file.path)
            files.append(store.keep_file(file, cache))
    for number, file in enumerate(files[:chats]):
        text = f"What is the total of receipt {number}?"
        StoredChat.create(store, text, 1, cache).add_turn(text, [file])
    table = StoredTable.create(store, "total:money", files[:rows], {})
    for remainder in range(5):
        cell = {"value": 19.55, "doubt": None if remainder else "It is faint", "source": None}
        update = "UPDATE extracted SET result = ?, needs_check = ? WHERE number % 5 = ?"
        store.execute(update, to_json({"total": cell}), not remainder, remainder)
    store.close()
    return table.id


def measure(chats: int, rows: int, rounds: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        table = fill_store(Path(folder), chats, rows)
        command = [sys.executable, "-m", "openvlharness", "ui", "--port", "0", "--no-browser"]
        options = {"env": os.environ | {"OVL_DATA_DIR": folder}, "cwd": folder, "text": True}
        with subprocess.Popen(command, stderr=subprocess.PIPE, **options) as server:
            url = server.stderr.readline().split()[-1]
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

            def time_to(route: str, selector: str) -> float:
                with browser.new_page() as page:
                    started = time.monotonic()
                    page.goto(f"{url}#/{route}", wait_until="commit")
                    page.wait_for_function(f"() => document.querySelector('{selector}')")
                    return time.monotonic() - started

            try:
                views = ("ask", ".chats li"), (f"table?id={table}", ".cells input")
                return [statistics.median(time_to(*view) for _ in range(rounds)) for view in views]
            finally:
                server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    few, many = measure(10, 10, rounds), measure(1000, 500, rounds)
    for name, before, after in zip(("1,000 chats", "500 files"), few, many, strict=True):
        print(f"{name}: {1000 * after:.0f} ms, {after / before:.2f} times that of ten")


if __name__ == "__main__":
    main()
