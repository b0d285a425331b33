"""`ovl extract`: the same fields from many files, as a table with one row for each."""

from __future__ import annotations

import argparse
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from openvlharness.base.errors import OvlError
from openvlharness.base.files import atomic_file
from openvlharness.base.text import pluralize
from openvlharness.cli.options import (
    FLAG,
    add_shared_options,
    add_solver_options,
    config_from_args,
)
from openvlharness.cli.output import check_output_path

if TYPE_CHECKING:
    from openvlharness.api.extracted_row import ExtractedRow

RESUME_HINT = "run the same command again to resume"


def add_extract_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ovl extract PATH ... (--fields A,B:TYPE | --schema FILE) [--out FILE] [options]"
    parser.epilog = (
        "The columns are file, the fields, and check, which names each value that needs a look.\n\n"
        "example:\n"
        "  ovl extract examples/receipts --fields merchant,date:date,total:money --out costs.xlsx"
    )
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="images, PDFs, or directories of them")
    add_shared_options(parser, "--fields")
    add(
        "--schema",
        metavar="FILE",
        type=Path,
        help="the fields as a JSON Schema, which may have lists",
    )
    add(
        "-o",
        "--out",
        metavar="FILE",
        type=Path,
        help="the table to write: .csv, .xlsx or .jsonl (default: CSV on stdout)",
    )
    add(
        "--date-order",
        choices=("day-first", "month-first"),
        help="how to read a date such as 03/04/2024 (default: as the other dates show)",
    )
    add("--sources", **FLAG, help="add each value's page, box and quote")
    add("-q", "--quiet", **FLAG, help="show warnings and errors, but no progress")
    run = parser.add_argument_group("run")
    add_shared_options(run, "--num-proc", "--workers")
    run.add_argument("--scheduler", metavar="ADDRESS", help="read the files on this Dask cluster")
    run.add_argument(
        "--work-dir",
        metavar="DIR",
        help="where finished rows wait until all are done; a cluster must be able to read it "
        "(default: the cache directory)",
    )
    add_solver_options(parser)


def extract_command(args: argparse.Namespace) -> int:
    from openvlharness.builders.solver import build_solver
    from openvlharness.cli.ask import load_schema
    from openvlharness.cli.reporting import ExtractionProgressBar
    from openvlharness.evaluation.extracted_rows import TABLE_SUFFIXES
    from openvlharness.evaluation.extraction import ExtractionJob, extraction_schema, list_files

    check_output_path(args.out, TABLE_SUFFIXES)
    schema = extraction_schema(args.fields, args.schema and load_schema(args.schema))
    notices: list[str] = []
    date_order = args.date_order and args.date_order.replace("-", "_")
    job = ExtractionJob(list_files(args.paths, notices), schema, date_order)
    names = "num_proc", "workers", "scheduler", "work_dir"
    settings = {name: value for name in names if (value := getattr(args, name))}
    config = config_from_args(args, evaluation=settings)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with build_solver(config) as agent, ExtractionProgressBar(quiet=args.quiet) as bar:
            for notice in notices:
                bar.on_notice(notice)
            agent.runtime.run(job.run(agent, bar))
    except KeyboardInterrupt:
        print(f"The finished rows are kept; {RESUME_HINT}.", file=sys.stderr)
        raise
    except OvlError as error:
        if job.rows:
            raise OvlError(f"{error}; then {RESUME_HINT}") from None
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
        if rows := job.rows:
            _write_table(rows, args)
    if all(row.error for row in rows):
        raise OvlError(f"no file could be read: {rows[0].error}")
    return 0


def _write_table(rows: list[ExtractedRow], args: argparse.Namespace) -> None:
    from openvlharness.evaluation.extracted_rows import write_rows

    if args.out:
        with atomic_file(args.out) as file:
            write_rows(file, args.out.suffix.lower(), rows, sources=args.sources)
    else:
        write_rows(sys.stdout.buffer, ".csv", rows, sources=args.sources)
        sys.stdout.flush()
    if not args.quiet:
        doubtful, failed = sum(bool(r.doubts) for r in rows), sum(bool(r.error) for r in rows)
        counts = f"{pluralize(len(rows), 'row')}, {doubtful:,} to check"
        counts += f", {failed:,} failed" if failed else ""
        print(f"{args.out}: {counts}" if args.out else counts, file=sys.stderr)
