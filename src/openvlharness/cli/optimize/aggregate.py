"""`ovl optimize aggregate`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from openvlharness.base.errors import InputError, OvlError
from openvlharness.base.files import check_writable, write_atomically
from openvlharness.base.text import Json, one_line
from openvlharness.cli.optimize.options import add_log_level

COLUMNS = (
    *("method", "task", "runtime", "model", "seeds", "base", "deployed", "delta_pp", "std_pp"),
    *("ci95_pp", "fallbacks", "min_p_holm"),
)
DRAWS = range(100, 10_000_001)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  ovl optimize aggregate jobs/ --include-nonconformant"
    add = parser.add_argument
    add("roots", nargs="+", type=Path, metavar="ROOT", help="folders to search for result.json")
    add("--out", type=Path, metavar="FILE", help="also write everything as JSON")
    add("--bootstrap", type=int, default=10_000, metavar="N", help="draws (default: 10000)")
    add(
        "--family",
        choices=("task", "method", "none"),
        default="task",
        help="the cells whose p-values are adjusted together (default: one task and model)",
    )
    add(
        "--include-nonconformant",
        action="store_true",
        help="also count jobs off the published protocol, such as those on your own data",
    )
    add_log_level(parser)


def run(args: argparse.Namespace) -> int:
    from openvlharness.base.json_text import to_json
    from openvlharness.optimizers.aggregate import aggregate, read_results

    def warn(text: str) -> None:
        if args.log_level not in ("ERROR", "CRITICAL"):
            print(f"! {one_line(text, 800)}", file=sys.stderr)

    if args.bootstrap not in DRAWS:
        raise InputError(f"--bootstrap must be from {DRAWS[0]} to {DRAWS[-1]:,}")
    if out := args.out and args.out.expanduser():
        check_writable(out)
        if out.name == "result.json" or out.with_name("job.json").exists():
            raise InputError(f"{out}: this is a job's place; write the summary elsewhere")
    roots = [root.expanduser() for root in args.roots]
    if not (results := read_results(roots, args.include_nonconformant, warn)):
        hint = "" if args.include_nonconformant else "; --include-nonconformant takes in any job"
        raise OvlError(f"there is no finished job to count{hint}")
    summary = aggregate(results, args.bootstrap, args.family)
    if out:
        write_atomically(out, to_json(summary, indent=True) + b"\n")
    print("\t".join(COLUMNS))
    for cell in summary["cells"]:
        print("\n".join(_lines(cell)))
        if cell["problems"]:
            grid = cell["grid_cell"]
            warn(f"{grid['method']} on {grid['task']} is incomplete: {'; '.join(cell['problems'])}")
    return 0


def _lines(cell: Json) -> Iterator[str]:
    """The cell's line, and then one for each seed in the same columns."""
    grid, seeds = cell["grid_cell"], cell["per_seed"]
    runtime = "{topology}/{framework}/{communication}/{team_size}".format(**grid)
    names = [one_line(text) for text in (grid["method"], grid["task"], runtime, grid["task_model"])]
    interval, adjusted = cell["confidence_interval_delta_pp"], cell["per_seed_mcnemar_p_holm"]
    figures = [
        ",".join(str(seed["seed"]) for seed in seeds),
        *(_figure(cell[key], ".4f") for key in ("macro_baseline", "macro_deployed")),
        _figure(cell["mean_delta_pp"], "+.2f"),
        _figure(cell["std_delta_pp"], ".2f"),
        "[{:+.2f}, {:+.2f}]".format(*interval) if interval else "-",
        str(cell["fallbacks"]),
        _figure(adjusted and min(adjusted), ".4g"),
    ]
    yield "\t".join(names + figures)
    for index, seed in enumerate(seeds):
        figures = [
            f"seed {seed['seed']}",
            *(_figure(seed[key], ".4f") for key in ("baseline_mean", "deployed_mean")),
            _figure(seed["delta_pp"], "+.2f"),
            *("-", "-", one_line(seed["fallback_reason"] or "-")),
            _figure(adjusted and adjusted[index], ".4g"),
        ]
        yield "\t".join([""] * len(names) + figures)


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
