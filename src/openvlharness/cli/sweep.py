"""`ovl sweep`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from openvlharness.base.errors import InputError, MissingExtraError, OvlError
from openvlharness.cli.eval_options import add_eval_options
from openvlharness.cli.evaluate import assignment_of
from openvlharness.cli.solver_options import TOPOLOGIES, add_solver_options
from openvlharness.cli.tables import table

if TYPE_CHECKING:
    from openvlharness.evaluation.sweep_results import Point

AGAIN = "run the same command again to go on"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ovl sweep --data NAME_OR_FILE ... [options]"
    parser.epilog = (
        "Every combination is run, and a sweep always continues what its folder has. That is\n"
        "--run-dir, or else WORK_DIR/sweep_TAG. With no --topology, all five are run.\n\n"
        "example:\n  ovl sweep --config promptbench --data math bfcl --team-size 2 4 8 "
        "--communication freeform structured_soft"
    )
    add_eval_options(parser)
    add_solver_options(parser, several_teams=True)


def run(args: argparse.Namespace) -> int:
    from openvlharness.cli.progress import ProgressBar
    from openvlharness.evaluation.allowance import Allowance
    from openvlharness.evaluation.conduct import conduct
    from openvlharness.evaluation.runs import safe_name
    from openvlharness.evaluation.sweep import Grid, plan
    from openvlharness.evaluation.sweep_results import Point
    from openvlharness.runtime import Runtime

    if args.mode != "all":
        raise InputError(f"a sweep asks and scores; leave out --mode {args.mode}")
    topologies = [*["direct"] * args.baseline, *(args.topology or TOPOLOGIES)]
    grid = Grid(topologies, args.team_size or (), args.communication or ())
    # Each cell has its own team. So the others are read with none.
    rest = {"topology": "none", "team_size": None, "communication": None, "resume": True}
    points: list[Point] = []
    errors: list[str] = []
    with Runtime() as runtime:
        base = assignment_of(argparse.Namespace(**vars(args) | rest), runtime)
        settings = base.config.evaluation
        usual = Path(settings.work_dir).expanduser() / f"sweep_{safe_name(settings.run_tag)}"
        folder, allowance = base.run_dir or usual, Allowance.of(settings)
        cells = plan(base, grid, folder, runtime)
        try:
            with ProgressBar(quiet=args.quiet) as bar:
                for number, (cell, assignment) in enumerate(cells.items(), 1):
                    bar.notice(f"{number} of {len(cells)}: {cell.task}, {cell.name}")
                    (summary,) = runtime.run(conduct(assignment, runtime, bar, allowance))
                    if summary.stopped:
                        where = f"{cell.task}, {cell.name} ({number} of {len(cells)})"
                        raise OvlError(f"stopped at {where}: {summary.stopped}; then {AGAIN}")
                    points.append(Point.of(cell, summary))
                    if summary.error:
                        errors.append(f"{cell.task}, {cell.name}: {summary.error}")
        except KeyboardInterrupt:
            print(f"The finished rows are kept; {AGAIN}.", file=sys.stderr)
            raise
        finally:
            if points:
                _report(points, folder, as_json=args.json)
    if errors:
        raise OvlError(f"no score for {len(errors)} of {len(cells)} cells; {errors[0]}")
    return 0


def _report(points: list[Point], folder: Path, *, as_json: bool) -> None:
    from openvlharness.base.json_text import to_json
    from openvlharness.evaluation.sweep_results import write_plot
    from openvlharness.evaluation.views.exports import write_sheet

    records = [point.as_json() for point in points]
    if as_json:
        print(to_json({"cells": records}, indent=True).decode())
    else:
        print(table([_row(point) for point in points]), flush=True)
    write_sheet(folder / "sweep.csv", records)
    print(f"Table: {folder / 'sweep.csv'}", file=sys.stderr)
    try:
        write_plot(points, folder / "sweep.png")
        print(f"Plot: {folder / 'sweep.png'}", file=sys.stderr)
    except MissingExtraError as error:
        print(f"! {error}, and run this again", file=sys.stderr)


def _row(point: Point) -> dict[str, str]:
    return {
        "task": point.cell.task,
        "topology": point.cell.topology,
        "size": str(point.cell.size),
        "format": point.cell.communication or "-",
        "score": "-" if point.score is None else f"{point.score:.1f}",
        "95%": "-" if point.low is None else f"{point.low:.0f} to {point.high:.0f}",
        "tokens/row": f"{point.tokens:,.0f}",
        "calls/row": f"{point.calls:.1f}",
        "parsed": "-" if point.parse_rate is None else f"{point.parse_rate:.0f}%",
        "failed": f"{point.failed:,} of {point.rows:,}",
    }
