"""Command-line options that several commands share, and their conversion to configuration."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from openvlharness.base.text import Json

if TYPE_CHECKING:
    from openvlharness.config.load import ConfigOverrides
    from openvlharness.config.schema import Config

TOPOLOGIES = ("single", "independent", "sequential", "centralized", "decentralized")


def positive_number(kind: Callable[[str], float]) -> Callable[[str], float]:
    """Make an argparse type that accepts a finite int or float above zero."""

    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError("must be above 0")
        return value

    return number


def parse_key_value(text: str) -> tuple[str, Any]:
    """Parse a `KEY=VALUE` argument.

    `null`, lists and objects are read as JSON. Any other value stays a string, which the
    setting's own type converts.
    """
    key, equals, value = text.partition("=")
    if not (key.strip() and equals):
        raise argparse.ArgumentTypeError("expected KEY=VALUE")
    try:
        is_json = value == "null" or value.startswith(("[", "{"))
        return key.strip().replace("-", "_"), json.loads(value) if is_json else value
    except ValueError:
        raise argparse.ArgumentTypeError(f"the value of {key} is not valid JSON") from None


def parse_prices(text: str) -> dict[str, float]:
    """Parse `IN,OUT[,CACHED]` into the `prices` section of a model's configuration."""
    try:
        if len(prices := [float(price) for price in text.split(",")]) in (2, 3):
            return dict(zip(("input", "output", "cached_input"), prices, strict=False))
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("expected two numbers, as in 0.25,2")


def parse_box(text: str) -> tuple[float, ...]:
    try:
        left, top, right, bottom = map(float, text.strip("[]() ").replace(",", " ").split())
    except ValueError:
        raise argparse.ArgumentTypeError("expected four numbers, as in 120,80,175,135") from None
    return left, top, right, bottom


def _parse_seed(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and int(text) < 10**9):
        raise argparse.ArgumentTypeError("expected a whole number from 0 to 999,999,999")
    return int(text)


# Keyword arguments of `add_argument` for the common kinds of option.
FLAG: Json = {"action": "store_true"}
COUNT: Json = {"metavar": "N", "type": positive_number(int)}
SEED: Json = {"metavar": "N", "type": _parse_seed, "default": 0}
MULTIPLE: Json = {"nargs": "+", "action": "extend"}
KEY_VALUE: Json = {
    "metavar": "KEY=VALUE",
    "type": parse_key_value,
    "action": "append",
    "default": [],
}

SHARED_OPTIONS: dict[str, tuple[Json, str]] = {
    "--config": (
        {"metavar": "FILE"},
        "a YAML or JSON configuration, or a preset's name; the other options override it",
    ),
    "--cache": (
        {"choices": ("on", "off", "replay")},
        "reuse cached tool results, bypass the cache, or use only the cache (default: on)",
    ),
    "--language": (
        {"metavar": "CODE"},
        "the Tesseract language of scans in another alphabet, such as rus or ara "
        "(default: the installed ones are tried)",
    ),
    "--unconfined-code": (FLAG, "run model-written code with no sandbox, with all your rights"),
    "--max-seconds": (
        {"metavar": "N", "type": positive_number(float)},
        "answer a question within about N seconds",
    ),
    "--max-total-tokens": (COUNT, "spend at most about N tokens on a question"),
    "--team-size": (COUNT, "the number of members, from 1 to 100 (default: 4)"),
    "--communication": (
        {"choices": ("freeform", "semi_structured", "structured_soft")},
        "how members report: in plain text, tagged sections or JSON (default: freeform)",
    ),
    "--question": (
        {"metavar": "TEXT"},
        "the question for each file of a directory, or for rows that have none",
    ),
    "--schema": ({"metavar": "FILE"}, "answer with JSON that is valid under this JSON Schema"),
    "--fields": (
        {"metavar": "A,B:TYPE"},
        "the fields to extract, each with an optional type: text, date, money, number, integer, "
        "bool, or choices such as Free|Team",
    ),
    "--set": (KEY_VALUE, "a setting of the benchmark, such as tolerance=0.05; may be repeated"),
    "--scorer": (
        {"metavar": "NAME"},
        "one scorer for all rows of your own data (default: chosen by each row's answer)",
    ),
    "--judge-config": (
        {"metavar": "FILE"},
        "a judge's YAML file, or the preset judge or judge_no_judge "
        "(default: JUDGE_MODEL and JUDGE_API_BASE)",
    ),
    "--allow-code": (FLAG, "let scoring run a prediction's or a dataset's code, in the sandbox"),
    "--num-proc": (COUNT, "the number of rows to run concurrently (default: 4)"),
    "--workers": (COUNT, "start N Dask workers on this machine"),
    "--prices": (
        {"metavar": "IN,OUT", "type": parse_prices},
        "the model's prices per million input and output tokens; a third is for cached input",
    ),
}
"""The `add_argument` keywords and the help text of each flag that several commands have."""


def add_shared_options(group: argparse._ActionsContainer, *flags: str, **extra: Any) -> None:
    """Add flags from `SHARED_OPTIONS` to a parser or group, with `extra` keywords for each."""
    for flag in flags:
        keywords, text = SHARED_OPTIONS[flag]
        group.add_argument(flag, **keywords, **extra, help=text)


def add_solver_options(parser: argparse.ArgumentParser, *, several_teams: bool = False) -> None:
    """Add the options that choose the model, strategy, tools and team.

    With `several_teams`, each team option takes a list, for a sweep over the values.
    """
    solver = parser.add_argument_group("solver")
    add_shared_options(solver, "--config")
    add = solver.add_argument
    add(
        "--model",
        metavar="NAME",
        help="a served name (with --base-url), PROVIDER/NAME, a Hugging Face model or a directory",
    )
    add(
        "--base-url",
        metavar="URL",
        help="an OpenAI-compatible server, a comma-separated list of servers, or a serve.json "
        "that lists them; the key is MODEL_API_KEY",
    )
    add(
        "--strategy",
        choices=("tools", "guided", "code", "direct"),
        help="how tools are used: the model calls them, the harness picks them, the model writes "
        "Python, or not at all (default: chosen for the model)",
    )
    add(
        "--tools",
        metavar="A,B",
        help="the tools to offer, or none (default: the installed tools that stay on this machine)",
    )
    add("--checked-only", **FLAG, help="give no answer in place of one that no tool has checked")
    add_shared_options(solver, "--language", "--cache", "--unconfined-code")
    team, values = parser.add_argument_group("team"), MULTIPLE if several_teams else {}
    team.add_argument(
        "--topology",
        **values,
        choices=(*TOPOLOGIES, "none"),
        help="answer as a team: one agent, a vote, a pipeline, a manager with workers or a debate; "
        "none overrides a configured team",
    )
    add_shared_options(team, "--team-size", "--communication", **values)
    team.add_argument(
        "--prompts",
        metavar="FILE",
        help="a YAML or JSON file of prompts by role, or a directory of ROLE.txt files",
    )


def overrides_from_args(args: argparse.Namespace, **extra: Any) -> ConfigOverrides:
    """Convert the solver options that a command has to overrides, updated with `extra`."""
    from openvlharness.config.flags import SOLVER_OPTIONS
    from openvlharness.config.load import ConfigOverrides, parse_tool_names

    given = {name: getattr(args, name, None) for name in (*SOLVER_OPTIONS, "cache")}
    values: Json = {name: value for name, value in given.items() if value not in (None, False)}
    if "tools" in values:
        values["tools"] = parse_tool_names(values["tools"])
    return ConfigOverrides(**values | extra)


def config_from_args(args: argparse.Namespace, **extra: Any) -> Config:
    """Load `--config` with the overrides of `overrides_from_args`."""
    from openvlharness.config.load import load_config

    return load_config(args.config, overrides_from_args(args, **extra))


def add_eval_options(parser: argparse.ArgumentParser) -> None:
    """Add the options of an evaluation run, which `ovl eval` and `ovl sweep` both take."""
    output = parser.add_argument_group("output").add_argument
    output("--json", **FLAG, help="print JSON: summaries and comparisons, or a sweep's cells")
    output("-q", "--quiet", **FLAG, help="show no progress")
    output("--default-config", help=argparse.SUPPRESS)

    data = parser.add_argument_group("data")
    data.add_argument(
        "--data",
        **MULTIPLE,
        metavar="NAME",
        help="benchmarks, tables of your own or a directory of files, run in order",
    )
    add_shared_options(data, "--question", "--schema", "--fields", "--set")
    _add_row_options(parser)

    scoring = parser.add_argument_group("scoring")
    scoring.add_argument(
        "--baseline", **FLAG, help="also run the model with no tools (direct), and compare"
    )
    add_shared_options(scoring, "--scorer", "--judge-config", "--allow-code")
    scoring.add_argument(
        "--mode",
        choices=("all", "infer", "eval"),
        default="all",
        help="run inference and score, only run inference, or only score a stored run "
        "(default: all)",
    )
    _add_run_options(parser)
    _add_file_options(parser)


def _add_row_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("row").add_argument
    add("--ids", **MULTIPLE, metavar="ID", help="exactly these rows; overrides every other choice")
    add("--split", metavar="NAME", help="only this split: train, validation, test or all")
    add("--category", **MULTIPLE, metavar="NAME", help="only rows of these categories")
    add("--offset", metavar="N", type=int, help="skip the first N rows")
    add("--num-examples", **COUNT, help="only the first N of the remaining rows")
    add("--shuffle", **FLAG, help="draw those N at random")
    add("--seed", metavar="N", type=int, help="the random seed of --shuffle (default: 42)")
    add(
        "--draw",
        choices=("sample", "shuffle"),
        help="draw as OpenVLHarness does (sample, the default) or as SpatialClaw does",
    )
    add(
        "--sample-filter",
        choices=("all", "image_only", "text_only"),
        help="of the chosen rows, keep only those with images, or only those without",
    )
    add("--repeats", **COUNT, help="run each row N times; report the mean and standard deviation")


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("run")
    add = group.add_argument
    add_shared_options(group, "--num-proc")
    add("--resume", **FLAG, help="resume the newest run with these settings")
    add("--run-dir", metavar="DIR", type=Path, help="resume the run in DIR, or start one there")
    add("--ignore-failed", **FLAG, help="when resuming, run the failed rows again")
    add("--max-total-tokens", **COUNT, help="stop the run after N tokens; rows in flight finish")
    add(
        "--max-cost",
        metavar="X",
        type=positive_number(float),
        help="stop the run at this cost; needs the model's prices",
    )
    add_shared_options(group, "--prices", "--workers")
    add("--scheduler", metavar="ADDRESS", help="run the rows on this Dask cluster")


def _add_file_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("file").add_argument
    add("--work-dir", metavar="DIR", help="the directory for runs (default: outputs)")
    add("--run-tag", metavar="TAG", help="the suffix of a new run's name")
    add("--save-html", metavar="N|all", help="write an HTML report for each of the first N rows")
    add(
        "--save-images",
        choices=("files", "base64", "none"),
        help="how saved trajectories hold their images (default: files)",
    )
    add(
        "--save-raw-trace",
        **FLAG,
        help="write the last exchange as decoded from vLLM's token ids (qwen3-vl-8b-instruct only)",
    )
    add("--incremental-json", **FLAG, help="append a JSON line as each row finishes")
    add("--keep-file-db", **FLAG, help="has no effect: the row store is always kept")


def evaluation_settings(args: argparse.Namespace) -> Json:
    """The `evaluation` keys that flags set. The other keys keep their configured values."""
    from openvlharness.config.schema import EvaluationSection

    keys = (field.alias or name for name, field in EvaluationSection.model_fields.items())
    values = {key: getattr(args, key, None) for key in keys} | {"settings": dict(args.set) or None}
    return {key: value for key, value in values.items() if value is not None and value is not False}
