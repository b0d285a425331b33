"""`ovl ask`."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from openvlharness.base.errors import InputError, OvlError
from openvlharness.base.files import check_writable, write_atomically
from openvlharness.base.text import Json, strip_control_characters
from openvlharness.cli.options import add_solver_options, overrides_from_args, positive_number

if TYPE_CHECKING:
    from openvlharness.agents.types import Answer


def add_ask_arguments(parser: argparse.ArgumentParser) -> None:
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
    add(
        "--max-seconds",
        metavar="N",
        type=positive_number(float),
        help="answer within about N seconds",
    )
    add(
        "--max-total-tokens",
        metavar="N",
        type=positive_number(int),
        help="spend about N tokens at most",
    )
    add_solver_options(parser)


def ask_command(args: argparse.Namespace) -> int:
    from openvlharness.api.reasoner import parse_ask_arguments
    from openvlharness.bootstrap.solver import build_solver
    from openvlharness.cli.steps import StepPrinter
    from openvlharness.config.load import load_config
    from openvlharness.trajectory.events import Trajectory

    parse_ask_arguments(args.words)
    _check_quoted(args.words)
    schema = _load_schema(args.schema) if args.schema else None
    if args.report:
        _check_report_path(args.report)
    caps = {"max_seconds": args.max_seconds, "max_total_tokens": args.max_total_tokens}
    config = load_config(args.config, replace(overrides_from_args(args), **caps))
    trajectory = Trajectory()
    try:
        with (
            build_solver(config) as agent,
            StepPrinter(quiet=args.quiet, off=agent.tools_off) as steps,
        ):
            trajectory.follow(steps.on_event)
            answer = agent.ask(*args.words, output=schema, pages=args.pages, trajectory=trajectory)
        _print_answer(answer, args)
    finally:
        if args.report and len(trajectory):  # also of a question that failed or was stopped
            from openvlharness.trajectory.report import render_report

            write_atomically(args.report, render_report(trajectory).encode())
            if not args.quiet:
                print(f"Report: {args.report}", file=sys.stderr)
    if answer.status != "answered":
        raise OvlError(answer.error)
    return 0


def _print_answer(answer: Answer, args: argparse.Namespace) -> None:
    if args.json:
        from openvlharness.api.generation import to_generate_result
        from openvlharness.api.reasoner import parse_ask_arguments
        from openvlharness.base.text import to_json

        result = to_generate_result(answer, parse_ask_arguments(args.words))
        sys.stdout.buffer.write(to_json(result, indent=True) + b"\n")
    elif answer.status == "answered":
        print(strip_control_characters(answer.text))
    sys.stdout.flush()


def _check_quoted(words: list[str]) -> None:
    bare = [word for word in words[:-1] if word.isalpha() and not Path(word).exists()]
    if len(bare) > 1:
        raise InputError(
            f"{bare[0]}: no such file; if it is part of the question, put that in quotes"
        )


def _check_report_path(path: Path) -> None:
    from openvlharness.media.sources import looks_like_media

    is_other_file = path.is_file() and path.suffix.lower() not in (".html", ".htm")
    # As in `--report photo.jpg "..."`, with the page's name forgotten.
    if looks_like_media(path.name) or is_other_file:
        raise InputError(
            f"{path}: --report writes an HTML page; give it a name such as report.html"
        )
    check_writable(path)


def _load_schema(path: Path) -> Json:
    from openvlharness.agents.output import JsonFormat
    from openvlharness.config.documents import read_document

    document = read_document(path)
    try:
        return JsonFormat(document).schema
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
