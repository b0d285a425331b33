"""`ovl compat spatialclaw`."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from openvlharness.base.errors import InputError
from openvlharness.base.text import Json, nearest, one_line
from openvlharness.cli.compat.native import add_print_option, run_native
from openvlharness.cli.solver_options import positive

if TYPE_CHECKING:
    from openvlharness.benchmarks.spatial.benchmark import SpatialBenchmark
    from openvlharness.config.spatialclaw.fields import Fields

ONLY_FOR = {
    "run": ("max_steps", "executor_type", "enable_reflection"),
    "cot_baseline": ("max_frames", "system_prompt"),
}
BASELINE_FRAMES = 32
DATA_FOLDER = Path("data")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ovl compat spatialclaw [run | cot_baseline] --dataset FILE [options]"
    parser.epilog = (
        "A setting comes from a flag, else the model's file, else the data set's, else "
        "SPATIAL_AGENT_<SETTING>.\nexample:\n"
        "  ovl compat spatialclaw --dataset vsibench_unbiased --model gemma-4-31b --subsample 1000"
    )
    add = parser.add_argument
    count: Json = {"metavar": "N", "type": positive(int)}
    add("command", nargs="?", choices=ONLY_FOR, default="run", help="the agent, or no tools")
    add("--dataset", metavar="FILE", required=True, help="a data set's JSON file, or its name")
    add("--model", metavar="FILE", help="a model's JSON file, or the name of one of the six")
    add("--llm_model", metavar="NAME", help="the served name")
    add("--llm_base_url", metavar="URL", help="the server, or vllm to find them in serve.json")
    add("--serve_json", metavar="FILE", help="where serve.json is")
    add("--concurrency", **count, help="rows at once (default: 8)")
    add("--work_dir", metavar="DIR", help="where runs are kept (default: work_dir)")
    add("--resume", action="store_true", help="continue the last run, if there is one")
    add("--limit", **count, help="only the first N rows")
    add("--question_type", nargs="+", metavar="TYPE", help="only rows of these types")
    add("--sample_ids", nargs="+", metavar="ID", help="exactly these rows")
    add("--shuffle", action="store_true", help="shuffle with seed 42 before --limit")
    add("--subsample", **count, help="--shuffle --limit N")
    add_print_option(parser)
    add = parser.add_argument_group("run").add_argument
    add("--max_steps", **count, help="for each question (default: 30)")
    add("--executor_type", choices=("code", "react", "single_pass"), help="what a step is")
    add("--enable_reflection", action="store_true", default=None, help="review steps and answers")
    add = parser.add_argument_group("cot_baseline").add_argument
    add("--max_frames", **count, help=f"of each video (default: {BASELINE_FRAMES})")
    add("--system_prompt", choices=("cot", "direct"), help="reason first (the default), or not")


def run(args: argparse.Namespace) -> int:
    from openvlharness.config.keys import KEY_VARIABLE, TOKEN_VARIABLE
    from openvlharness.config.spatialclaw.fields import NO_KEY
    from openvlharness.config.variables import is_from_dotenv, key_for
    from openvlharness.evaluation.views.spatialclaw import run_folder, write_predictions

    fields, benchmark = _settings(args)
    baseline = (args.system_prompt or "cot") if args.command == "cot_baseline" else None
    name = f"{baseline or 'spatial'}_{fields.benchmark}_{fields.llm_model or 'default'}"
    folder = run_folder(Path(fields.work_dir).expanduser(), name, args.resume)
    if fields.llm_api_key:
        os.environ[KEY_VARIABLE] = fields.llm_api_key
        if args.print_only and fields.llm_api_key != NO_KEY:
            _warn(f"the command below reads llm_api_key from {KEY_VARIABLE}; set that for it")
    if is_from_dotenv(router := "SPATIAL_AGENT_GPU_SERVER"):
        os.environ[TOKEN_VARIABLE] = key_for(router, TOKEN_VARIABLE)
    words = ["eval", "--config", str(_configuration(fields, baseline, folder))]
    words += ["--data", benchmark.name, *_rows(fields, args)]
    words += ["--num-proc", str(fields.concurrency), "--run-dir", str(folder)]
    has_own_data = not os.environ.get("LMUData") and (DATA_FOLDER / benchmark.entry.folder).is_dir()  # noqa: SIM112
    status = run_native(words, args, {"LMUData": str(DATA_FOLDER)} if has_own_data else {})
    if not args.print_only:
        write_predictions(folder, benchmark.name)
    return status


def _settings(args: argparse.Namespace) -> tuple[Fields, SpatialBenchmark]:
    from openvlharness.benchmarks.spatial.catalogue import benchmarks
    from openvlharness.config.spatialclaw.fields import Fields
    from openvlharness.config.spatialclaw.layers import resolved

    for command, names in ONLY_FOR.items():
        for name in names:
            if command != args.command and getattr(args, name):
                raise InputError(f"--{name} is for {command}, and not for {args.command}")
    flags = {name: value for name, value in vars(args).items() if name in Fields.model_fields}
    flags["limit"] = args.subsample or args.limit
    if args.command == "cot_baseline":
        flags["num_key_frames"] = args.max_frames or BASELINE_FRAMES
    known = benchmarks()
    known["erqa"] = known["erqa_spatial"]
    presets = {name: _preset(name, benchmark) for name, benchmark in known.items()}
    fields = resolved(flags, args.model, args.dataset, presets, _warn)
    if fields.benchmark not in known:
        hint = nearest(fields.benchmark, known)
        raise InputError(f"there is no benchmark '{one_line(fields.benchmark, 60)}'; {hint}")
    return fields, known[fields.benchmark]


def _preset(name: str, benchmark: SpatialBenchmark) -> Json:
    theirs = {"max_fps": "video_max_fps", "key_frames": "num_key_frames"}
    return {"benchmark": name} | {
        theirs[key]: value for key, value in benchmark.entry.video.items()
    }


def _configuration(fields: Fields, baseline: str | None, folder: Path) -> Path:
    """A file beside the run's folder, so that the printed command can be run as it is."""
    from openvlharness.base.files import write_atomically
    from openvlharness.config.load import load_config
    from openvlharness.config.prompts import written_document
    from openvlharness.config.spatialclaw.translation import translated

    data, path = translated(fields, baseline, _warn), folder.with_name(f"{folder.name}.yaml")
    load_config(data)  # nothing is written for a mistake, such as a password in an address
    write_atomically(path, written_document(data, path))
    return path


def _rows(fields: Fields, args: argparse.Namespace) -> list[str]:
    if fields.sample_ids:
        return ["--ids", *fields.sample_ids]
    words = ["--category", *fields.question_type] if fields.question_type else []
    words += ["--num-examples", str(fields.limit)] if fields.limit else []
    return words + (["--shuffle"] if fields.limit and (args.shuffle or args.subsample) else [])


def _warn(message: str) -> None:
    print(f"Warning: {one_line(message, 400)}", file=sys.stderr)
