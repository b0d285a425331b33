"""`ovl ask`: answer one question, with the answer on stdout and the steps on stderr."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from openvlharness.base.errors import InputError, OvlError
from openvlharness.base.files import check_writable, write_atomically
from openvlharness.base.text import Json, strip_control_characters
from openvlharness.cli.options import (
    FLAG,
    add_shared_options,
    add_solver_options,
    config_from_args,
)
from openvlharness.cli.output import print_json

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
        help="images, PDFs, videos, sound files, folders or URLs, and last the question in quotes",
    )
    add("--pages", metavar="1-3,7,10-", help="the pages to use of each PDF or TIFF (default: all)")
    add_shared_options(parser, "--schema", type=Path)
    add(
        "--report",
        metavar="FILE",
        type=Path,
        help="write the evidence as one self-contained HTML page, even if the question fails",
    )
    add("--json", **FLAG, help="print the whole generate() dictionary, with its images inline")
    add("-q", "--quiet", **FLAG, help="show warnings and errors, but not the steps")
    add_shared_options(parser, "--max-seconds", "--max-total-tokens")
    add_solver_options(parser)


def ask_command(args: argparse.Namespace) -> int:
    from openvlharness.api.reasoner import parse_ask_arguments
    from openvlharness.builders.solver import build_solver
    from openvlharness.cli.steps import StepPrinter

    parse_ask_arguments(args.words)  # reject wrong usage before anything is loaded
    _check_quoted(args.words)
    schema = load_schema(args.schema) if args.schema else None
    if args.report:
        _check_report_path(args.report)
    limits = {"max_seconds": args.max_seconds, "max_total_tokens": args.max_total_tokens}
    agent = build_solver(config_from_args(args, **limits))
    steps = StepPrinter(quiet=args.quiet, disabled_tools=agent.disabled_tools)
    trajectory = steps.trajectory
    try:
        with agent, steps:
            answer = agent.ask(*args.words, output=schema, pages=args.pages, trajectory=trajectory)
        _print_answer(answer, args)
    finally:
        if args.report and len(trajectory):  # even if the question failed or was interrupted
            from openvlharness.trajectory.report import render_report

            write_atomically(args.report, render_report(trajectory).encode())
            if not args.quiet:
                print(f"Report: {args.report}", file=sys.stderr)
    if answer.status != "answered":
        raise OvlError(
            f"Not found. {answer.error}" if answer.basis == "not_found" else answer.error
        )
    return 0


def _print_answer(answer: Answer, args: argparse.Namespace) -> None:
    if args.json:
        from openvlharness.api.generation import to_generate_result
        from openvlharness.api.reasoner import parse_ask_arguments

        print_json(to_generate_result(answer, parse_ask_arguments(args.words)))
    elif answer.status == "answered":
        print(strip_control_characters(answer.text), flush=True)


def _check_quoted(words: list[str]) -> None:
    """Reject an unquoted question, whose words the shell passed as if they were file names."""
    bare = [word for word in words[:-1] if word.isalpha() and not Path(word).exists()]
    if len(bare) > 1:
        raise InputError(
            f"{bare[0]}: no such file; if it is part of the question, put that in quotes"
        )


def _check_report_path(path: Path) -> None:
    """Reject a `--report` path that would overwrite an input or another kind of file."""
    from openvlharness.media.sources import looks_like_media

    is_other_file = path.is_file() and path.suffix.lower() not in (".html", ".htm")
    # As in `--report photo.jpg "..."`, where the report's name was forgotten.
    if looks_like_media(path.name) or is_other_file:
        raise InputError(
            f"{path}: --report writes an HTML page; give it a name such as report.html"
        )
    check_writable(path)


def load_schema(path: Path) -> Json:
    from openvlharness.agents.output import JsonFormat
    from openvlharness.config.documents import read_document

    document = read_document(path)
    try:
        return JsonFormat(document).schema
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
