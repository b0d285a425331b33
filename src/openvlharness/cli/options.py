"""Command-line options shared by several commands: solver, team, evaluation and KEY=VALUE
settings.
"""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from openvlharness.base.text import Json

if TYPE_CHECKING:
    from openvlharness.config.load import ConfigOverrides


def parse_key_value(text: str) -> tuple[str, Any]:
    """An argument type. Unless it is null or a list, the value is left to its setting to read."""
    key, equals, value = text.partition("=")
    if not (key.strip() and equals):
        raise argparse.ArgumentTypeError("expected KEY=VALUE")
    try:
        is_json = value == "null" or value.startswith(("[", "{"))
        return key.strip().replace("-", "_"), json.loads(value) if is_json else value
    except ValueError:
        raise argparse.ArgumentTypeError(f"the value of {key} is not valid JSON") from None


KEY_VALUE_OPTION: dict[str, Any] = {
    "metavar": "KEY=VALUE",
    "type": parse_key_value,
    "action": "append",
    "default": [],
}
"""The keywords of `add_argument` for such a flag."""


TOPOLOGIES = ("single", "independent", "sequential", "centralized", "decentralized")
COMMUNICATION_FORMATS = ("freeform", "semi_structured", "structured_soft")


def add_solver_options(parser: argparse.ArgumentParser, *, several_teams: bool = False) -> None:
    add = parser.add_argument_group("solver").add_argument
    add("--config", metavar="FILE", help="a YAML configuration; the other options override it")
    add(
        "--model",
        metavar="NAME",
        help="a served name (with --base-url), PROVIDER/NAME, a hub model or a folder",
    )
    add(
        "--base-url",
        metavar="URL",
        help="an OpenAI-compatible server, several with commas between them, or a serve.json "
        "that lists them; the key is MODEL_API_KEY",
    )
    add(
        "--strategy",
        choices=("tools", "guided", "code", "direct"),
        help="who picks the tools: the model, the harness or nobody (default: by the model)",
    )
    add("--tools", metavar="A,B", help="the tools to offer, or none (default: the installed ones)")
    add_cache_option(add)
    add(
        "--unconfined-code",
        action="store_true",
        help="run model-written code with no sandbox, with all your rights",
    )
    team = parser.add_argument_group("team")
    add = (
        partial(team.add_argument, nargs="+", action="extend")
        if several_teams
        else team.add_argument
    )
    add(
        "--topology",
        choices=(*TOPOLOGIES, "none"),
        help="answer as a team: by a vote, in stages, under a manager or in a debate",
    )
    add("--team-size", type=positive_number(int), metavar="N", help="how many members (default: 4)")
    add(
        "--communication",
        choices=COMMUNICATION_FORMATS,
        help="how members report: in plain text, tagged sections or JSON (default: freeform)",
    )
    team.add_argument(
        "--prompts", metavar="FILE", help="prompts by role, or a folder of ROLE.txt files"
    )


def add_cache_option(add: Callable[..., object]) -> None:
    add(
        "--cache",
        choices=("on", "off", "replay"),
        help="reuse tools' earlier results, ignore them, or use nothing else (default: on)",
    )


def overrides_from_args(args: argparse.Namespace) -> ConfigOverrides:
    from openvlharness.config.load import ConfigOverrides, parse_tool_names

    return ConfigOverrides(
        model=args.model,
        base_url=args.base_url,
        strategy=args.strategy,
        tools=None if args.tools is None else parse_tool_names(args.tools),
        unconfined_code=args.unconfined_code,
        cache=args.cache,
        topology=args.topology,
        team_size=args.team_size,
        communication=args.communication,
        prompts=args.prompts,
    )


def positive_number(kind: Callable[[str], float]) -> Callable[[str], float]:
    """An argument type: an int or float above zero."""

    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError("must be above 0")
        return value

    return number


def add_eval_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the summaries as JSON")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    parser.add_argument("--default-config", help=argparse.SUPPRESS)
    for add_group in (
        _add_data_options,
        _add_row_options,
        _add_scoring_options,
        _add_run_options,
        _add_output_options,
    ):
        add_group(parser)


def evaluation_settings(args: argparse.Namespace) -> Json:
    """Those that were given, so that the others come from the configuration."""
    from openvlharness.config.schema import EvaluationSection

    keys = (field.alias or name for name, field in EvaluationSection.model_fields.items())
    given = {key: getattr(args, key, None) for key in keys} | {"settings": dict(args.set) or None}
    return {key: value for key, value in given.items() if value is not None and value is not False}


def _add_data_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    many: Json = {"nargs": "+", "action": "extend"}
    add("--data", **many, metavar="NAME", help="benchmarks, tables of your own, or a folder")
    add("--question", metavar="TEXT", help="what to ask of each file in the folder")
    add("--schema", metavar="FILE", help="answer as JSON that fits this JSON Schema")
    add("--set", **KEY_VALUE_OPTION, help="a setting of the benchmark, such as tolerance=0.05")


def _add_row_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("rows").add_argument
    many: Json = {"nargs": "+", "action": "extend"}
    add("--num-examples", metavar="N", type=positive_number(int), help="only the first N rows")
    add("--shuffle", action="store_true", help="draw those N at random")
    add("--seed", metavar="N", type=int, help="for --shuffle (default: 42)")
    add(
        "--draw",
        choices=("sample", "shuffle"),
        help="draw as OpenVLHarness does (the default), or as SpatialClaw does",
    )
    add("--offset", metavar="N", type=int, help="pass over the first N rows")
    add("--ids", **many, metavar="ID", help="exactly these rows")
    add("--split", metavar="NAME", help="train, validation, test or all")
    add("--category", **many, metavar="NAME", help="only rows of these categories")
    add(
        "--sample-filter",
        choices=("all", "image_only", "text_only"),
        help="of the chosen rows, only those with pictures, or without",
    )
    add("--repeats", metavar="N", type=positive_number(int), help="ask each row N times")


def _add_scoring_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("scoring").add_argument
    add("--baseline", action="store_true", help="also run the model with no tools, and compare")
    add("--scorer", metavar="NAME", help="for your own data (default: by each row's answer)")
    add(
        "--judge-config",
        metavar="FILE",
        help="a judge's YAML file or preset (default: JUDGE_MODEL and JUDGE_API_BASE)",
    )
    add("--allow-code", action="store_true", help="let scoring run code, in the sandbox")
    add(
        "--mode",
        choices=("all", "infer", "eval"),
        default="all",
        help="ask and score, only ask, or only score a stored run",
    )


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running").add_argument
    add("--num-proc", metavar="N", type=positive_number(int), help="rows at once (default: 4)")
    add("--resume", action="store_true", help="continue the newest run with these settings")
    add("--run-dir", metavar="DIR", type=Path, help="continue this run, or start one here")
    add("--ignore-failed", action="store_true", help="when continuing, ask failed rows again")
    add("--max-total-tokens", metavar="N", type=positive_number(int), help="stop after N tokens")
    add("--max-cost", metavar="X", type=positive_number(float), help="stop at this cost")
    add(
        "--prices",
        metavar="IN,OUT",
        type=parse_prices,
        help="the model's, for a million tokens; a third is that of cached input",
    )
    add("--workers", metavar="N", type=positive_number(int), help="start N Dask workers here")
    add("--scheduler", metavar="ADDRESS", help="run the rows on this Dask cluster")


def _add_output_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("files").add_argument
    add("--work-dir", metavar="DIR", help="where runs are kept (default: outputs)")
    add("--run-tag", metavar="TAG", help="the end of a new run's name")
    add("--save-html", metavar="N|all", help="write a report for the first N rows")
    add(
        "--save-images",
        choices=("files", "base64", "none"),
        help="how trajectories hold their pictures (default: files)",
    )
    add("--save-raw-trace", action="store_true", help="export the model's own tokens as text")
    add("--incremental-json", action="store_true", help="append a line as each row finishes")
    add("--keep-file-db", action="store_true", help="has no effect: the row store is always kept")


def parse_prices(text: str) -> dict[str, float]:
    try:
        if len(given := [float(price) for price in text.split(",")]) in (2, 3):
            return dict(zip(("input", "output", "cached_input"), given, strict=False))
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("expected two numbers, as in 0.25,2")
