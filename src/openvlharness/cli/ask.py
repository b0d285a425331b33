"""`ovl ask`."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from openvlharness.base.errors import InputError, OvlError
from openvlharness.base.files import check_writable, write_atomically
from openvlharness.base.text import Json, printable
from openvlharness.cli.solver_options import add_solver_options, positive, solver_options

if TYPE_CHECKING:
    from openvlharness.agents.answer import Answer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ovl ask [MEDIA ...] QUESTION [options]"
    parser.epilog = 'example:\n  ovl ask examples/coffee.png "How many cups are there?"'
    add = parser.add_argument
    add(
        "words",
        nargs="*",
        metavar="MEDIA ... QUESTION",
        help="pictures, PDFs, videos or their URLs, and last the question in quotes",
    )
    add("--pages", metavar="1-3,7", help="the pages of a PDF or TIFF to use (default: all)")
    add("--schema", metavar="FILE", type=Path, help="answer as JSON that fits this JSON Schema")
    add("--report", metavar="FILE", type=Path, help="write the evidence as one HTML page")
    add("--json", action="store_true", help="print the whole result, not only the answer")
    add("-q", "--quiet", action="store_true", help="show warnings and errors, but not the steps")
    add("--max-seconds", metavar="N", type=positive(float), help="answer within about N seconds")
    add("--max-total-tokens", metavar="N", type=positive(int), help="spend about N tokens at most")
    add_solver_options(parser)


def run(args: argparse.Namespace) -> int:
    from openvlharness.api.inputs import asked_items
    from openvlharness.bootstrap.solver import wire_solver
    from openvlharness.cli.steps import Steps
    from openvlharness.config.load import load_config
    from openvlharness.trajectory.record import Trajectory

    asked_items(args.words)
    _check_quoted(args.words)
    schema = _schema(args.schema) if args.schema else None
    if args.report:
        _check_report(args.report)
    caps = {"max_seconds": args.max_seconds, "max_total_tokens": args.max_total_tokens}
    config = load_config(args.config, replace(solver_options(args), **caps))
    trajectory = Trajectory()
    try:
        with wire_solver(config) as agent, Steps(quiet=args.quiet, off=agent.tools_off) as steps:
            trajectory.follow(steps.show)
            answer = agent.ask(*args.words, output=schema, pages=args.pages, trajectory=trajectory)
        _print(answer, args)
    finally:
        if args.report and len(trajectory):  # also of a question that failed or was stopped
            from openvlharness.trajectory.report import render

            write_atomically(args.report, render(trajectory).encode())
            if not args.quiet:
                print(f"Report: {args.report}", file=sys.stderr)
    if answer.status != "answered":
        raise OvlError(answer.error)
    return 0


def _print(answer: Answer, args: argparse.Namespace) -> None:
    if args.json:
        from openvlharness.api.generation import generation
        from openvlharness.api.inputs import asked_items
        from openvlharness.base.json_text import to_json

        result = generation(answer, asked_items(args.words))
        sys.stdout.buffer.write(to_json(result, indent=True) + b"\n")
    elif answer.status == "answered":
        print(printable(answer.text))
    sys.stdout.flush()


def _check_quoted(words: list[str]) -> None:
    bare = [word for word in words[:-1] if word.isalpha() and not Path(word).exists()]
    if len(bare) > 1:
        raise InputError(
            f"{bare[0]}: no such file; if it is part of the question, put that in quotes"
        )


def _check_report(path: Path) -> None:
    from openvlharness.media.sources import names_media

    is_other_file = path.is_file() and path.suffix.lower() not in (".html", ".htm")
    # As in `--report photo.jpg "..."`, with the page's name forgotten.
    if names_media(path.name) or is_other_file:
        raise InputError(
            f"{path}: --report writes an HTML page; give it a name such as report.html"
        )
    check_writable(path)


def _schema(path: Path) -> Json:
    from openvlharness.agents.typed import JsonFormat
    from openvlharness.config.documents import read_document

    document = read_document(path)
    try:
        return JsonFormat(document).schema
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
