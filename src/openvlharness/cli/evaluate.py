"""`ovl eval`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from openvlharness.base.errors import InputError, OvlError
from openvlharness.cli.eval_options import add_eval_options, evaluation_settings
from openvlharness.cli.solver_options import add_solver_options, solver_options

if TYPE_CHECKING:
    from openvlharness.evaluation.assignment import Assignment
    from openvlharness.evaluation.summary import Summary
    from openvlharness.runtime import Runtime


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ovl eval --data NAME_OR_FILE ... [options]"
    parser.epilog = (
        "examples:\n  ovl eval --data questions.csv --baseline\n"
        "  ovl eval --data CountQA --num-examples 50 --model openai/gpt-5-mini\n"
        '  ovl eval --data scans/ --question "What is the total?" --schema total.json'
    )
    add_eval_options(parser)
    add_solver_options(parser)


def run(args: argparse.Namespace) -> int:
    from openvlharness.cli.progress import ProgressBar
    from openvlharness.evaluation.allowance import Allowance
    from openvlharness.evaluation.conduct import conduct
    from openvlharness.runtime import Runtime

    bar, runs = ProgressBar(quiet=args.quiet), list[list["Summary"]]()
    try:
        with Runtime() as runtime, bar:
            assignment = assignment_of(args, runtime)
            allowance = Allowance.of(assignment.config.evaluation)
            for each in [assignment, assignment.baseline()] if args.baseline else [assignment]:
                runs.append(runtime.run(conduct(each, runtime, bar, allowance)))
                if any(summary.stopped for summary in runs[-1]):
                    break
                if args.baseline and all(summary.score is None for summary in runs[0]):
                    break  # there is nothing to compare
    except KeyboardInterrupt:
        if bar.last:
            print(f"The finished rows are kept; {_how_to_resume(args)}.", file=sys.stderr)
        raise
    finally:
        _print(runs, args)
    for summary in (summary for summaries in runs for summary in summaries):
        if summary.stopped:
            done = f"{summary.done:,} of {summary.rows:,} rows"
            then = "" if args.mode == "eval" else f"; then {_how_to_resume(args)}"
            raise OvlError(f"{summary.benchmark} stopped after {done}: {summary.stopped}{then}")
        if summary.error:
            raise OvlError(f"{summary.benchmark}: {summary.error}")
        if summary.metric and summary.score is None:
            cause = f" ({summary.unjudged.example})" if summary.unjudged else ""
            raise OvlError(f"{summary.benchmark} yields no score{cause}")
    return 0


def assignment_of(args: argparse.Namespace, runtime: Runtime) -> Assignment:
    from openvlharness.bootstrap.solver import wire_solver
    from openvlharness.config.load import load_config
    from openvlharness.config.presets import preset_path
    from openvlharness.evaluation.assignment import Assignment
    from openvlharness.evaluation.runs import run_holding

    has_solver = args.config or args.model or args.base_url or os.environ.get("OVL_CONFIG")
    source = args.config if has_solver or args.mode == "eval" else args.default_config
    options = replace(
        solver_options(args), prices=args.prices, evaluation=evaluation_settings(args)
    )
    config = load_config(source, options)
    if not (config.evaluation.data or (args.mode == "eval" and args.run_dir)):
        raise InputError("name a benchmark or a file with --data; see ovl list benchmarks")
    if args.ignore_failed and not (args.run_dir or args.resume):
        raise InputError("--ignore-failed redoes an earlier run's rows; add --resume or --run-dir")
    preset = preset_path(source) if source and not (args.model or args.tools) else None
    return Assignment(
        config,
        config.evaluation.data,
        partial(wire_solver, lent_runtime=runtime),
        args.mode,
        "yes" if args.resume else "no",
        args.run_dir and run_holding(args.run_dir.expanduser()),
        args.ignore_failed,
        paths={"agent": source, "judge": config.evaluation.judge_config},
        preset=preset.stem if preset else None,
    )


def _how_to_resume(args: argparse.Namespace) -> str:
    return "run the same command again" + ("" if args.run_dir or args.resume else " with --resume")


def _print(runs: Sequence[Sequence[Summary]], args: argparse.Namespace) -> None:
    from openvlharness.base.json_text import to_json
    from openvlharness.cli.comparisons import comparison_text
    from openvlharness.cli.summaries import summary_text
    from openvlharness.evaluation.comparison import compare

    summaries = [summary for summaries in runs for summary in summaries]
    pairs = zip(*runs, strict=False) if len(runs) == 2 else ()
    comparisons = [
        comparison
        for ours, direct in pairs
        if ours.score is not None and direct.score is not None and not direct.stopped
        for comparison in compare([Path(str(direct.folder)), Path(str(ours.folder))])
    ]
    if args.json and summaries:
        listed = [summary.as_json() | {"folder": str(summary.folder)} for summary in summaries]
        result = {"summaries": listed, "comparisons": comparisons}
        print(to_json(result, indent=True).decode())
    elif summaries:
        # A comparison with a warning comes before the scores that it casts doubt on.
        first = [comparison_text(each) for each in comparisons if each.warning]
        last = [comparison_text(each) for each in comparisons if not each.warning]
        print("\n\n".join([*first, *map(summary_text, summaries), *last]))
