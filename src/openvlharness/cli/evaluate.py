"""The evaluation commands: `ovl eval`, `ovl compare`, `ovl score` and `ovl sweep`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from openvlharness.base.errors import InputError, MissingExtraError, OvlError
from openvlharness.base.files import check_writable, write_atomically
from openvlharness.base.text import one_line, pluralize
from openvlharness.cli.options import (
    FLAG,
    TOPOLOGIES,
    add_eval_options,
    add_shared_options,
    add_solver_options,
    evaluation_settings,
    overrides_from_args,
)
from openvlharness.cli.output import format_table, print_json

if TYPE_CHECKING:
    from openvlharness.evaluation.spec import EvalSpec
    from openvlharness.evaluation.summary import Summary
    from openvlharness.evaluation.sweep import SweepPoint
    from openvlharness.runtime import Runtime


def add_eval_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ovl eval --data NAME_OR_FILE ... [options]"
    parser.epilog = (
        "Most options are also keys of the configuration's evaluation section.\n\n"
        "examples:\n  ovl eval --data questions.csv --baseline\n"
        "  ovl eval --data CountQA --num-examples 50 --model openai/gpt-5-mini\n"
        '  ovl eval --data scans/ --question "What is the total?" --schema total.json'
    )
    add_eval_options(parser)
    add_solver_options(parser)


def eval_command(args: argparse.Namespace) -> int:
    from openvlharness.cli.reporting import EvalProgressBar
    from openvlharness.evaluation.dataset_runner import SpendLimit
    from openvlharness.evaluation.run import run_eval
    from openvlharness.runtime import Runtime

    bar, runs = EvalProgressBar(quiet=args.quiet), list[list["Summary"]]()
    try:
        with Runtime() as runtime, bar:
            spec = _eval_spec_from_args(args, runtime)
            spend_limit = SpendLimit.from_settings(spec.config.evaluation)
            for each in [spec, spec.baseline()] if args.baseline else [spec]:
                runs.append(runtime.run(run_eval(each, runtime, bar, spend_limit)))
                if any(summary.stopped for summary in runs[-1]):
                    break
                if args.baseline and all(summary.score is None for summary in runs[0]):
                    break  # there is nothing to compare
    except KeyboardInterrupt:
        if bar.last_summary:
            print(f"The finished rows are kept; {_resume_hint(args)}.", file=sys.stderr)
        raise
    finally:
        _print_summaries(runs, args)
    for summary in (summary for summaries in runs for summary in summaries):
        if summary.stopped:
            done = f"{summary.done:,} of {summary.rows:,} rows"
            hint = "" if args.mode == "eval" else f"; then {_resume_hint(args)}"
            raise OvlError(f"{summary.benchmark} stopped after {done}: {summary.stopped}{hint}")
        if summary.error or summary.metric:
            _check_scored(summary, summary.benchmark)
    return 0


def _check_scored(summary: Summary, name: object) -> None:
    """Raise an error that names the cause if a dataset or file has no score."""
    if summary.error:
        raise OvlError(f"{name}: {summary.error}")
    if summary.score is None:
        cause = f" ({summary.unjudged.example})" if summary.unjudged else ""
        raise OvlError(f"{name} yields no score{cause}")


def _eval_spec_from_args(args: argparse.Namespace, runtime: Runtime) -> EvalSpec:
    from openvlharness.builders.solver import build_solver
    from openvlharness.config.documents import preset_path
    from openvlharness.config.load import load_config
    from openvlharness.evaluation.run_folder import enclosing_run
    from openvlharness.evaluation.spec import EvalSpec

    has_solver = args.config or args.model or args.base_url or os.environ.get("OVL_CONFIG")
    source = args.config if has_solver or args.mode == "eval" else args.default_config
    options = overrides_from_args(args, prices=args.prices, evaluation=evaluation_settings(args))
    config = load_config(source, options)
    if not (config.evaluation.data or (args.mode == "eval" and args.run_dir)):
        raise InputError("name a benchmark or a file with --data; see ovl list benchmarks")
    if args.ignore_failed and not (args.run_dir or args.resume):
        raise InputError("--ignore-failed redoes an earlier run's rows; add --resume or --run-dir")
    preset = preset_path(source) if source and not (args.model or args.tools) else None
    return EvalSpec(
        config=config,
        sources=config.evaluation.data,
        solver_factory=partial(build_solver, shared_runtime=runtime),
        mode=args.mode,
        resume="yes" if args.resume else "no",
        run_dir=args.run_dir and enclosing_run(args.run_dir.expanduser()),
        redo_failed=args.ignore_failed,
        config_paths={"agent": source, "judge": config.evaluation.judge_config},
        preset=preset.stem if preset else None,
    )


def _resume_hint(args: argparse.Namespace) -> str:
    return "run the same command again" + ("" if args.run_dir or args.resume else " with --resume")


def _print_summaries(runs: Sequence[Sequence[Summary]], args: argparse.Namespace) -> None:
    """Print each dataset's summary, and with `--baseline` the comparison of the two runs."""
    from openvlharness.cli.reporting import format_comparison, format_summary, wrong_row_lines
    from openvlharness.evaluation.compare import compare_runs

    summaries = [summary for summaries in runs for summary in summaries]
    pairs = zip(*runs, strict=False) if len(runs) == 2 else ()
    comparisons = [
        comparison
        for with_tools, direct in pairs
        if with_tools.score is not None and direct.score is not None and not direct.stopped
        for comparison in compare_runs([Path(str(direct.folder)), Path(str(with_tools.folder))])
    ]
    if args.json and summaries:
        listed = [summary.as_json() | {"folder": str(summary.folder)} for summary in summaries]
        print_json({"summaries": listed, "comparisons": comparisons})
    elif summaries:
        # A comparison with a warning comes before the scores that it casts doubt on.
        first = [format_comparison(each) for each in comparisons if each.warning]
        last = [format_comparison(each) for each in comparisons if not each.warning]
        print("\n\n".join([*first, *map(format_summary, summaries), *last]))
        if not args.quiet:
            for summary in runs[0]:
                print(*wrong_row_lines(summary), sep="", end="", file=sys.stderr)


def add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  ovl compare runs/direct runs/tools --html comparison.html"
    add = parser.add_argument
    add(
        "runs",
        nargs="+",
        metavar="RUN",
        type=Path,
        help="directories of runs, or of their datasets; each is compared with the first",
    )
    add("--json", **FLAG, help="print JSON in place of the table")
    add("--html", metavar="FILE", type=Path, help="also write an HTML page with a plot")


def compare_command(args: argparse.Namespace) -> int:
    from openvlharness.cli.reporting import format_comparison
    from openvlharness.evaluation.compare import compare_runs, render_comparison_page

    if args.html:
        check_writable(args.html)
    comparisons = compare_runs([folder.expanduser() for folder in args.runs])
    if args.json:
        print_json({"comparisons": comparisons})
    else:
        print("\n\n".join(map(format_comparison, comparisons)))
    if args.html:
        write_atomically(args.html, render_comparison_page(comparisons).encode())
        print(f"Page: {args.html}", file=sys.stderr)
    return 0


def add_score_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "examples:\n  ovl score FSC147_val replies.jsonl\n  ovl score auto mine.csv"
    add = parser.add_argument
    add("benchmark", metavar="BENCHMARK", help="a benchmark's name, or auto for your own data")
    add("file", metavar="FILE", type=Path, help="a table with its columns and a prediction column")
    add(
        "--json",
        **FLAG,
        help="print JSON: benchmark, metric, score (0 to 100), metrics, and rows in file order, "
        "each with its id and score (0 to 1, or null if it has none of its own)",
    )
    add_shared_options(parser, "--scorer", "--set", "--judge-config")
    add_shared_options(parser, "--allow-code", "--unconfined-code")


def score_command(args: argparse.Namespace) -> int:
    from openvlharness.benchmarks.benchmark import BenchmarkResources
    from openvlharness.builders.context import open_cache_store
    from openvlharness.cli.reporting import format_summary
    from openvlharness.config.load import load_config
    from openvlharness.evaluation.judge import build_judge, load_judge_config
    from openvlharness.evaluation.rescore import benchmark_for_predictions, score_file
    from openvlharness.evaluation.spec import configure_benchmarks
    from openvlharness.runtime import Runtime

    path, judge_config = args.file.expanduser(), load_judge_config(args.judge_config)
    (benchmark,) = configure_benchmarks(
        [benchmark_for_predictions(args.benchmark, path, args.scorer)], dict(args.set), judge_config
    )
    with Runtime() as runtime:
        resources = BenchmarkResources(
            runtime,
            allow_code=args.allow_code or args.unconfined_code,
            unconfined_code=args.unconfined_code,
        )
        judge = build_judge(judge_config, runtime)
        cache = open_cache_store(load_config(None).cache) if judge else None
        scored = runtime.run(score_file(benchmark, path, resources, judge, cache))
    for notice in benchmark.notices:
        print(one_line(notice, 600), file=sys.stderr)
    summary = scored.summary
    if args.json:
        print_json(scored.as_json())
    else:
        print(format_summary(summary))
    _check_scored(summary, path)
    if args.json and summary.unjudged:
        rows, example = pluralize(summary.unjudged.rows, "row"), summary.unjudged.example
        print(f"Unjudged: {rows}, counted as wrong ({one_line(example)})", file=sys.stderr)
    return 0


def add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ovl sweep --data NAME_OR_FILE ... [options]"
    parser.epilog = (
        "Every combination is run, and a sweep always resumes what is in its directory, which is\n"
        "--run-dir or else WORK_DIR/sweep_TAG. With no --topology, all five are run. The limits\n"
        "on cost and tokens apply to the whole sweep.\n\n"
        "example:\n  ovl sweep --config promptbench --data math bfcl --team-size 2 4 8 "
        "--communication freeform structured_soft"
    )
    add_eval_options(parser)
    add_solver_options(parser, several_teams=True)


def sweep_command(args: argparse.Namespace) -> int:
    from openvlharness.cli.reporting import EvalProgressBar
    from openvlharness.evaluation.dataset_runner import SpendLimit
    from openvlharness.evaluation.run import run_eval
    from openvlharness.evaluation.run_folder import safe_filename
    from openvlharness.evaluation.sweep import SweepGrid, SweepPoint, plan_sweep
    from openvlharness.runtime import Runtime

    if args.mode != "all":
        raise InputError(f"a sweep runs inference and scores; leave out --mode {args.mode}")
    topologies = [*["direct"] * args.baseline, *(args.topology or TOPOLOGIES)]
    grid = SweepGrid(topologies, args.team_size or (), args.communication or ())
    # Each cell of the grid sets its own team, so the shared settings are read without one.
    without_team = {"topology": "none", "team_size": None, "communication": None, "resume": True}
    points: list[SweepPoint] = []
    errors: list[str] = []
    resume = "run the same command again to resume"
    with Runtime() as runtime:
        base = _eval_spec_from_args(argparse.Namespace(**vars(args) | without_team), runtime)
        settings = base.config.evaluation
        name = f"sweep_{safe_filename(settings.run_tag)}"
        folder = base.run_dir or Path(settings.work_dir).expanduser() / name
        spend_limit = SpendLimit.from_settings(settings)
        cells = plan_sweep(base, grid, folder, runtime)
        try:
            with EvalProgressBar(quiet=args.quiet) as bar:
                for number, (cell, spec) in enumerate(cells.items(), 1):
                    bar.on_notice(f"{number} of {len(cells)}: {cell.task}, {cell.name}")
                    (summary,) = runtime.run(run_eval(spec, runtime, bar, spend_limit))
                    if summary.stopped:
                        where = f"{cell.task}, {cell.name} ({number} of {len(cells)})"
                        raise OvlError(f"stopped at {where}: {summary.stopped}; then {resume}")
                    points.append(SweepPoint.from_summary(cell, summary))
                    if summary.error:
                        errors.append(f"{cell.task}, {cell.name}: {summary.error}")
        except KeyboardInterrupt:
            print(f"The finished rows are kept; {resume}.", file=sys.stderr)
            raise
        finally:
            if points:
                _report_sweep(points, folder, as_json=args.json)
    if errors:
        raise OvlError(f"no score for {len(errors)} of {len(cells)} cells; {errors[0]}")
    return 0


def _report_sweep(points: list[SweepPoint], folder: Path, *, as_json: bool) -> None:
    """Print the sweep's results, and write them as `sweep.csv` and `sweep.png`."""
    from openvlharness.evaluation.export import write_csv
    from openvlharness.evaluation.sweep import write_plot

    records = [point.as_json() for point in points]
    if as_json:
        print_json({"cells": records})
    else:
        print(format_table([_sweep_table_row(point) for point in points]), flush=True)
    write_csv(folder / "sweep.csv", records)
    print(f"Table: {folder / 'sweep.csv'}", file=sys.stderr)
    try:
        write_plot(points, folder / "sweep.png")
        print(f"Plot: {folder / 'sweep.png'}", file=sys.stderr)
    except MissingExtraError as error:
        print(f"! {error}, and run this again", file=sys.stderr)


def _sweep_table_row(point: SweepPoint) -> dict[str, str]:
    no_score = "no answer" if point.error else "-"
    return {
        "task": point.cell.task,
        "topology": point.cell.topology,
        "size": str(point.cell.size),
        "format": point.cell.communication or "-",
        "score": no_score if point.score is None else f"{point.score:.1f}",
        "95%": "-" if point.low is None else f"{point.low:.0f} to {point.high:.0f}",
        "tokens/row": f"{point.tokens:,.0f}",
        "calls/row": f"{point.calls:.1f}",
        "parsed": "-" if point.parse_rate is None else f"{point.parse_rate:.0f}%",
        "failed": f"{point.failed:,} of {point.rows:,}",
    }
