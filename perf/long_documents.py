"""Time the first question on text PDFs of 100 and 1,000 pages, and on a scan of 70 sparse pages.

    python perf/long_documents.py [--scan]

The answer is on the last page. Times are CPU seconds, with the models already loaded.
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image, ImageDraw

from openvlharness import Reasoner, build_agent

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.documents import CONTRACT, LETTER, MANUAL, STATEMENT, write_pdf

QUESTION, SENTENCE = "How much is the security deposit?", "The security deposit is 2,450 euros."
WORDS = " ".join([*CONTRACT, *LETTER, *MANUAL, *STATEMENT, "security deposit"]).replace("#", "")


def write_text_pdf(folder: Path, page_count: int) -> Path:
    """Write pages of 450 words in random order, a third of which have a word of the question."""
    words, rng = WORDS.split(), random.Random(page_count)
    pages = [
        "\n".join(" ".join(rng.choices(words, k=90)) for _ in range(5))
        for _ in range(page_count - 1)
    ]
    return write_pdf(folder / f"text{page_count}.pdf", [*pages, SENTENCE])


def write_scan(folder: Path, page_count: int) -> Path:
    pages = []
    for text in [*(f"Section {n} is reserved." for n in range(1, page_count)), SENTENCE]:
        pages.append(page := Image.new("L", (800, 400), "white"))
        ImageDraw.Draw(page).text((60, 80), text, font_size=28)
    pages[0].save(
        path := folder / "scan.pdf", save_all=True, append_images=pages[1:], dpi=(200, 200)
    )
    return path


def ask(agent: Reasoner, path: Path) -> float:
    start = time.process_time()
    answer = agent.ask(path, QUESTION)
    seconds, pages = time.process_time() - start, [source.page for source in answer.sources]
    print(f"{path.name}: {answer.text!r}, {answer.basis}, pages {pages}, {seconds:.1f} CPU s")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scan", action="store_true", help="also time the scan, which needs OCR")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, build_agent() as agent:
        folder = Path(name)
        ask(agent, write_text_pdf(folder, 10))  # loads the models
        short, long = (ask(agent, write_text_pdf(folder, count)) for count in (100, 1000))
        print(f"1,000 pages cost {long / short:.1f} times as much as 100")
        if args.scan:
            ask(agent, write_scan(folder, 70))


if __name__ == "__main__":
    main()
