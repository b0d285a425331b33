"""`ovl compare`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from openvlharness.base.files import check_writable, write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  ovl compare runs/direct runs/tools --html comparison.html"
    add = parser.add_argument
    add(
        "runs",
        nargs="+",
        metavar="RUN",
        type=Path,
        help="folders of runs, or of their data sets; the others are set against the first",
    )
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--html", metavar="FILE", type=Path, help="also write a page with a plot")


def run(args: argparse.Namespace) -> int:
    from openvlharness.base.json_text import to_json
    from openvlharness.cli.comparisons import comparison_text
    from openvlharness.evaluation.comparison import compare

    if args.html:
        check_writable(args.html)
    comparisons = compare([folder.expanduser() for folder in args.runs])
    if args.json:
        print(to_json({"comparisons": comparisons}, indent=True).decode())
    else:
        print("\n\n".join(map(comparison_text, comparisons)))
    if args.html:
        from openvlharness.evaluation.views.comparison_page import comparison_page

        write_atomically(args.html, comparison_page(comparisons).encode())
        print(f"Page: {args.html}", file=sys.stderr)
    return 0
