"""Measures the CPU time and memory of `ovl eval` as a dataset grows.

    python perf/eval_scale.py [--rows 1000] [--zooms 1]

The baseline asks the same questions through the Python API. Each row embeds a distinct photo, and
the scripted model zooms and then answers. Each measurement runs in a separate process. The model
server's time is not counted.
"""

from __future__ import annotations

import argparse
import asyncio
import base64
import csv
import io
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from PIL import Image
from processes import ANSWER, measure_command, scripted_server

PHOTO = Path(__file__).parent.parent / "examples" / "coffee.png"
AT_ONCE = 8


def row_cells(count: int) -> Iterator[str]:
    buffer = io.BytesIO()
    Image.open(PHOTO).convert("RGB").save(buffer, "JPEG", quality=85)
    for number in range(count):  # bytes after the end make each image distinct
        yield base64.b64encode(buffer.getvalue() + b"%d" % number).decode()


def write_table(path: Path, count: int) -> Path:
    with path.open("w", newline="") as file:
        table = csv.writer(file, delimiter="\t")
        table.writerow(["index", "image", "question", "answer"])
        table.writerows(
            [n, cell, "How many cups?", ANSWER] for n, cell in enumerate(row_cells(count))
        )
    return path


async def run_through_api(url: str, path: Path) -> None:
    from openvlharness import build_agent

    csv.field_size_limit(2**30)
    with build_agent(model="m", base_url=url, tools=["zoom"]) as agent, path.open() as file:
        rows = csv.DictReader(file, delimiter="\t")

        async def lane() -> None:
            for row in rows:
                message = [f"data:image/jpeg;base64,{row['image']}", row["question"]]
                assert (await agent.agenerate(message))["prediction"] == ANSWER

        await asyncio.gather(*(lane() for _ in range(AT_ONCE)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--zooms", type=int, default=1)
    parser.add_argument("--no-large", action="store_true", help="leave out the tenfold file")
    parser.add_argument("--bare", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.bare:
        return asyncio.run(run_through_api(options.bare[0], Path(options.bare[1])))

    with tempfile.TemporaryDirectory() as scratch, scripted_server(options.zooms) as url:

        def evaluated(count: int) -> tuple[float, float]:
            table = write_table(Path(scratch) / f"{count}.tsv", count)
            flags = f"--model m --base-url {url} --tools zoom --num-proc {AT_ONCE} --json -q"
            command = [sys.executable, "-m", "openvlharness", "eval", *flags.split()]
            cost = measure_command([*command, "--data", str(table), "--work-dir", scratch])
            assert json.loads(cost.output)["summaries"][0]["score"] == 100
            size = table.stat().st_size / 1e6
            print(f"ovl eval, {count:,} rows ({size:,.0f} MB): {cost}")
            return cost.cpu, cost.megabytes

        cpu, memory = evaluated(options.rows)
        api = measure_command(
            [sys.executable, __file__, "--bare", url, f"{scratch}/{options.rows}.tsv"]
        )
        print(f"bare API, {options.rows:,} rows: {api}; the runner takes {cpu / api.cpu:.2f} times")
        if not options.no_large:
            more_cpu, more_memory = evaluated(10 * options.rows)
            print(f"tenfold: CPU x {more_cpu / cpu:.1f}, memory x {more_memory / memory:.2f}")
    return None


if __name__ == "__main__":
    main()
