"""The flags of `ovl eval`. Most are keys of the configuration's `evaluation` section."""

from __future__ import annotations

import argparse
from pathlib import Path

from openvlharness.base.text import Json
from openvlharness.cli.settings import SETTING
from openvlharness.cli.solver_options import positive


def add_eval_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the summaries as JSON")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    parser.add_argument("--default-config", help=argparse.SUPPRESS)
    for add_group in (_data, _rows, _scoring, _running, _files):
        add_group(parser)


def evaluation_settings(args: argparse.Namespace) -> Json:
    """Those that were given, so that the others come from the configuration."""
    from openvlharness.config.evaluation import EvaluationSection

    keys = (field.alias or name for name, field in EvaluationSection.model_fields.items())
    given = {key: getattr(args, key, None) for key in keys} | {"settings": dict(args.set) or None}
    return {key: value for key, value in given.items() if value is not None and value is not False}


def _data(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    many: Json = {"nargs": "+", "action": "extend"}
    add("--data", **many, metavar="NAME", help="benchmarks, tables of your own, or a folder")
    add("--question", metavar="TEXT", help="what to ask of each file in the folder")
    add("--schema", metavar="FILE", help="answer as JSON that fits this JSON Schema")
    add("--set", **SETTING, help="a setting of the benchmark, such as tolerance=0.05")


def _rows(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("rows").add_argument
    many: Json = {"nargs": "+", "action": "extend"}
    add("--num-examples", metavar="N", type=positive(int), help="only the first N rows")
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
    add("--repeats", metavar="N", type=positive(int), help="ask each row N times")


def _scoring(parser: argparse.ArgumentParser) -> None:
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


def _running(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running").add_argument
    add("--num-proc", metavar="N", type=positive(int), help="rows at once (default: 4)")
    add("--resume", action="store_true", help="continue the newest run with these settings")
    add("--run-dir", metavar="DIR", type=Path, help="continue this run, or start one here")
    add("--ignore-failed", action="store_true", help="when continuing, ask failed rows again")
    add("--max-total-tokens", metavar="N", type=positive(int), help="stop after N tokens")
    add("--max-cost", metavar="X", type=positive(float), help="stop at this cost")
    add(
        "--prices",
        metavar="IN,OUT",
        type=prices,
        help="the model's, for a million tokens; a third is that of cached input",
    )
    add("--workers", metavar="N", type=positive(int), help="start N Dask workers here")
    add("--scheduler", metavar="ADDRESS", help="run the rows on this Dask cluster")


def _files(parser: argparse.ArgumentParser) -> None:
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


def prices(text: str) -> dict[str, float]:
    try:
        if len(given := [float(price) for price in text.split(",")]) in (2, 3):
            return dict(zip(("input", "output", "cached_input"), given, strict=False))
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("expected two numbers, as in 0.25,2")
