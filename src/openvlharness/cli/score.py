"""`ovl score`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from openvlharness.base.errors import OvlError
from openvlharness.base.text import counted, one_line
from openvlharness.cli.settings import SETTING

if TYPE_CHECKING:
    from openvlharness.backends.cache.store import Store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "examples:\n  ovl score FSC147_val replies.jsonl\n  ovl score auto mine.csv"
    add = parser.add_argument
    add("benchmark", metavar="BENCHMARK", help="a benchmark's name, or auto for your own data")
    add("file", metavar="FILE", type=Path, help="a table of its columns and a prediction column")
    add("--json", action="store_true", help="print the headline and each row's score as JSON")
    add("--scorer", metavar="NAME", help="with auto: one scorer for all rows")
    add(
        "--set",
        **SETTING,
        help="a setting of the benchmark, such as score_mode=constant or tolerance=0.05",
    )
    add(
        "--judge-config",
        metavar="FILE",
        help="a judge's YAML file or preset (default: JUDGE_MODEL and JUDGE_API_BASE)",
    )
    add("--allow-code", action="store_true", help="run the predictions' code, in the sandbox")
    add(
        "--unconfined-code",
        action="store_true",
        help="run that code with no sandbox, with all your rights",
    )


def run(args: argparse.Namespace) -> int:
    from openvlharness.base.json_text import to_json
    from openvlharness.benchmarks.resources import Resources
    from openvlharness.cli.summaries import summary_text
    from openvlharness.config.judge import load_judge_config
    from openvlharness.evaluation.judge import judge_model
    from openvlharness.evaluation.predictions import benchmark_for, score_file
    from openvlharness.evaluation.sources import configured
    from openvlharness.runtime import Runtime

    path, judging = args.file.expanduser(), load_judge_config(args.judge_config)
    (benchmark,) = configured(
        [benchmark_for(args.benchmark, path, args.scorer)], dict(args.set), judging
    )
    with Runtime() as runtime:
        resources = Resources(
            runtime,
            allow_code=args.allow_code or args.unconfined_code,
            unconfined_code=args.unconfined_code,
        )
        judge = judge_model(judging, runtime)
        cache = _cache() if judge else None
        scored = runtime.run(score_file(benchmark, path, resources, judge, cache))
    for notice in benchmark.notices:
        print(one_line(notice, 600), file=sys.stderr)
    summary = scored.summary
    if args.json:
        sys.stdout.flush()
        sys.stdout.buffer.write(to_json(scored.as_json(), indent=True) + b"\n")
    else:
        print(summary_text(summary))
    if summary.error:
        raise OvlError(f"{path}: {summary.error}")
    if summary.score is None:
        cause = f" ({summary.unjudged.example})" if summary.unjudged else ""
        raise OvlError(f"{path}: its rows yield no score{cause}")
    if args.json and summary.unjudged:
        rows, example = counted(summary.unjudged.rows, "row"), summary.unjudged.example
        print(f"Unjudged: {rows}, counted as wrong ({one_line(example)})", file=sys.stderr)
    return 0


def _cache() -> Store | None:
    from openvlharness.bootstrap.parts import cache_store
    from openvlharness.config.load import load_config

    return cache_store(load_config(None).cache)
