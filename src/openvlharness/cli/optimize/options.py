"""The flags of `ovl optimize`."""

from __future__ import annotations

import argparse
from pathlib import Path

from openvlharness.cli.eval_options import prices
from openvlharness.cli.settings import SETTING
from openvlharness.cli.solver_options import positive
from openvlharness.optimizers.methods import METHODS

LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


def add_job_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    add_log_level(parser)
    for add_group in (_job, _data, _reflection, _running):
        add_group(parser)


def add_log_level(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--log-level",
        type=str.upper,
        choices=LOG_LEVELS,
        default="INFO",
        metavar="LEVEL",
        help="WARNING or above says less (default: INFO)",
    )


def _job(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("job").add_argument
    add("--method", required=True, metavar="NAME", help=", ".join(METHODS))
    add("--method-set", **SETTING, help="a setting of the method; see ovl list optimizers")
    add("--out", required=True, type=Path, metavar="DIR", help="a new job, or one to go on with")
    add("--seed", type=_whole, default=0, metavar="N", help="the optimizer's (default: 0)")
    add(
        "--budget",
        type=positive(int),
        default=600,
        metavar="N",
        help="the most rollouts that the search may spend (default: 600)",
    )
    add(
        "--phase",
        choices=("all", "optimize", "validate", "test"),
        default="all",
        help="only the search, the choice between seed and candidate, or the test",
    )
    add("--framework", metavar="NAME", help="run the team as that framework would")
    add("--allow-any-cell", action="store_true", help="has no effect: any cell runs")


def _data(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--dataset", required=True, metavar="NAME_OR_FILE", help="a benchmark, or your own table")
    add("--question", metavar="TEXT", help="what to ask of rows that have no question")
    add("--schema", metavar="FILE", help="answer as JSON that fits this JSON Schema")
    add("--scorer", metavar="NAME", help="for your own data (default: by each row's answer)")
    add("--set", **SETTING, help="a setting of the benchmark, such as tolerance=0.05")
    add("--judge-config", metavar="FILE", help="a judge's YAML file or preset")
    add("--allow-code", action="store_true", help="let scoring run code, in the sandbox")
    add("--split-seed", type=_whole, default=0, metavar="N", help="for splits that are drawn")
    add(
        "--split-sizes",
        type=_sizes,
        metavar="TRAIN,VALIDATION,TEST",
        help="the most rows of each (default, where they are drawn: 150,50,100)",
    )


def _reflection(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reflection").add_argument
    add(
        "--reflection-model",
        metavar="NAME",
        help="writes the new prompts (default: REFLECTION_MODEL_ID, or the task model)",
    )
    add(
        "--reflection-base-url",
        metavar="URL",
        help="its server (default: REFLECTION_MODEL_BASE_URL); the key is REFLECTION_MODEL_API_KEY",
    )
    add(
        "--reflection-context-limit",
        type=positive(int),
        metavar="N",
        help="its window in tokens (default: REFLECTION_CONTEXT_LIMIT, or what its server says)",
    )


def _running(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running").add_argument
    add("--num-proc", metavar="N", type=positive(int), help="rollouts at once (default: 4)")
    add("--task-endpoints", metavar="URL,URL", help="another name for --base-url")
    add("--prices", metavar="IN,OUT", type=prices, help="the task model's, for a million tokens")
    add("--evaluation-cache", type=Path, metavar="DIR", help="share baselines between jobs")
    add(
        "--accept-unusable",
        action="store_true",
        help="if validation rows keep failing, keep the seed and go on to the test",
    )


def _whole(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and int(text) < 10**9):
        raise argparse.ArgumentTypeError("expected a whole number from 0 to 999,999,999")
    return int(text)


def _sizes(text: str) -> list[int]:
    sizes = [size.strip() for size in text.split(",")]
    if len(sizes) != 3 or not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError("expected three numbers above 0, as in 150,50,100")
    return [int(size) for size in sizes]
