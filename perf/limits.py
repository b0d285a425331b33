"""Measures the CPU time and memory to reject over-limit inputs, and to answer very large ones.

    python perf/limits.py

The large inputs are ten times the usual size. Each case runs in a separate process, capped at 4 GB
of address space and 60 CPU seconds, against a scripted model that zooms once. Exits with 1 unless
every rejection is an `InputError` that takes at most three times the CPU time and memory of an
ordinary question.
"""

from __future__ import annotations

import io
import json
import resource
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from peers.peer_bench import SIZES, make_photo
from PIL import Image
from processes import ANSWER, measure_command, scripted_server

from openvlharness import InputError, build_agent

MOST_RATIO = 3
ORDINARY = "one 12-megapixel photo"


def ask(case: dict, url: str) -> str:
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60,) * 2)
    media = case.get("media", []) * case.get("copies", 1)
    question = "How many discs are red? " * case.get("sentences", 1)
    try:
        with build_agent(case.get("config"), model="m", base_url=url, tools=["zoom"]) as agent:
            answer = agent.ask(*media, question)
    except InputError as error:
        return f"refused: {error}"
    return answer.text or f"{answer.status}: {answer.error}"


def cases(folder: Path, web: str) -> tuple[dict, dict]:
    """Those below the limits, and those past them."""

    def written(name: str, data: bytes, size: int | None = None) -> str:
        with (folder / name).open("wb") as file:
            file.write(data)
            file.truncate(size)
        return str(folder / name)

    def saved(name: str, picture: Image.Image, **options: object) -> str:
        picture.save(folder / name, **options)
        return str(folder / name)

    def pdf(pages: int, size: tuple[int, int]) -> str:
        page = Image.open(photo).resize(size)
        more = {"save_all": True, "append_images": [page] * (pages - 1), "resolution": 200}
        return saved(f"{pages}.pdf", page, **more)

    make_photo(photo := folder / "photo.jpg", SIZES["12mp"], 0)
    data, one = photo.read_bytes(), {"media": [str(photo)]}
    Image.open(photo).resize((12_650, 9_490)).save(large := io.BytesIO(), "JPEG")
    aliases = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    below = {
        ORDINARY: one,
        "a 120-megapixel photo": {"media": [written("large.jpg", large.getvalue())]},
        "207 megapixels with alpha": {
            "media": [saved("clear.png", Image.new("RGBA", (14_400, 14_400), (9, 9, 200, 128)))]
        },
        "40 12-megapixel photos": {
            "media": [written(f"{n}.jpg", data + bytes([n])) for n in range(40)]
        },
        "a PDF of 200 pages": {"media": [pdf(200, (1700, 2200))]},
        "a million characters": one | {"sentences": 42_000},
    }
    written("download.jpg", data, 2**30)
    past = {
        "file size": {"media": [written("padded.jpg", data, 2**33)]},
        "pixels": {"media": [saved("vast.png", Image.new("1", (30_000, 30_000)))]},
        "pictures": one | {"copies": 2_001},
        "pages": {"media": [pdf(2_001, (20, 20))]},
        "text": one | {"sentences": 420_000},
        "video size": {"media": [written("long.mp4", b"\0\0\0\x18ftypisom" + bytes(64), 2**37)]},
        "download": {"media": [f"{web}/download.jpg"]},
        "configuration size": {"config": written("big.yaml", b"# a\n", 2**31)},
        "nesting": {"config": written("deep.yaml", b"a: " + b"[" * 100_000)},
        "aliases": {"config": written("aliases.yaml", f"a0: &a0 [1]\n{aliases}".encode())},
    }
    return below, past


@contextmanager
def web_server(folder: Path) -> Iterator[str]:
    class Quiet(SimpleHTTPRequestHandler):
        def handle(self) -> None:
            with suppress(ConnectionError):  # the client hangs up on what is too large
                super().handle()

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"


def main() -> int:
    if sys.argv[1:2] == ["--ask"]:
        print(ask(json.loads(sys.argv[2]), sys.argv[3]))
        return 0
    if sys.argv[1:2] == ["--write"]:  # apart, since a child's peak memory starts at its parent's
        print(json.dumps(cases(Path(sys.argv[2]), sys.argv[3])))
        return 0
    own, passed, costs = [sys.executable, __file__], True, {}
    with tempfile.TemporaryDirectory() as folder, web_server(Path(folder)) as web:
        below, past = json.loads(measure_command([*own, "--write", folder, web]).output)
        with scripted_server(zooms=1) as url:
            for name, case in (below | past).items():
                costs[name] = cost = measure_command([*own, "--ask", json.dumps(case), url])
                print(f"{name:24} {cost}: {cost.output.replace(folder, '')}", flush=True)
                usual = costs[ORDINARY]
                ratio = max(cost.cpu / usual.cpu, cost.megabytes / usual.megabytes)
                is_refused = cost.output.startswith("refused") and ratio <= MOST_RATIO
                passed &= cost.output == ANSWER if name in below else is_refused
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
