"""`ovl compat spatialclaw`: translates SpatialClaw's flags into `ovl eval`, and writes its run
directory and predictions file.
"""

from __future__ import annotations

import argparse
import os
import sys
from itertools import count
from pathlib import Path

from openvlharness.base.errors import InputError
from openvlharness.base.files import atomic_file, write_atomically
from openvlharness.base.text import did_you_mean, one_line, to_json
from openvlharness.benchmarks.spatial.catalogue import SpatialBenchmark, benchmarks
from openvlharness.cli.options import COUNT, FLAG
from openvlharness.compat import add_print_option, run_native
from openvlharness.compat.spatialclaw_config import (
    NO_KEY,
    SpatialClawSettings,
    resolve_settings,
    to_native_config,
)
from openvlharness.config.documents import dump_document
from openvlharness.config.load import load_config
from openvlharness.config.validation import KEY_VARIABLE, TOKEN_VARIABLE
from openvlharness.config.variables import is_from_dotenv, key_for
from openvlharness.evaluation.run_folder import is_run, safe_filename
from openvlharness.evaluation.store import ResultStore, total_usage

FLAGS_BY_COMMAND = {
    "run": ("max_steps", "executor_type", "enable_reflection"),
    "cot_baseline": ("max_frames", "system_prompt"),
}
BASELINE_FRAMES = 32
VIDEO_SETTINGS = {"max_fps": "video_max_fps", "key_frames": "num_key_frames"}  # by the native name
DATA_FOLDER = Path("data")  # where a SpatialClaw checkout keeps its datasets
DATA_VARIABLE = "LMUData"


def add_compat_spatialclaw_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ovl compat spatialclaw [run | cot_baseline] --dataset FILE [options]"
    parser.epilog = (
        "A setting comes from a flag, else the model's file, else the dataset's, else "
        "SPATIAL_AGENT_<SETTING>.\n\nexample:\n"
        "  ovl compat spatialclaw --dataset vsibench_unbiased --model gemma-4-31b --subsample 1000"
    )
    add = parser.add_argument
    add(
        "command",
        nargs="?",
        choices=FLAGS_BY_COMMAND,
        default="run",
        help="the code agent (the default), or one model call with no tools",
    )
    add("--dataset", metavar="FILE", required=True, help="a dataset's JSON file, or its name")
    add("--model", metavar="FILE", help="a model's JSON file, or one of the paper's six models")
    add("--llm_model", metavar="NAME", help="the name that the model is served under")
    add("--llm_base_url", metavar="URL", help="the model's server, or vllm for those in serve.json")
    add(
        "--serve_json",
        metavar="FILE",
        help="the list of model servers (default: SERVE_JSON, else spatial_agent/logs/serve.json "
        "in a SpatialClaw checkout, else serve.json)",
    )
    add("--concurrency", **COUNT, help="the number of rows to run concurrently (default: 8)")
    add("--work_dir", metavar="DIR", help="the directory for runs (default: work_dir)")
    add("--resume", **FLAG, help="resume the last run, if there is one")
    add("--limit", **COUNT, help="only the first N rows (--num-examples)")
    add("--question_type", nargs="+", metavar="TYPE", help="only rows of these types (--category)")
    add("--sample_ids", nargs="+", metavar="ID", help="exactly these rows (--ids)")
    add("--shuffle", **FLAG, help="shuffle as SpatialClaw does, with seed 42, before --limit")
    add("--subsample", **COUNT, help="the same as --shuffle --limit N")
    add_print_option(parser)
    add = parser.add_argument_group("run").add_argument
    add("--max_steps", **COUNT, help="the limit of steps for each question (default: 30)")
    add(
        "--executor_type",
        choices=("code", "react", "single_pass"),
        help="a step is a Python cell, one JSON tool call, or the only cell (default: code)",
    )
    add("--enable_reflection", **FLAG, default=None, help="have the model review steps and answers")
    add = parser.add_argument_group("baseline").add_argument
    add("--max_frames", **COUNT, help=f"the frames shown of a video (default: {BASELINE_FRAMES})")
    add(
        "--system_prompt",
        choices=("cot", "direct"),
        help="reason before answering (the default), or answer at once",
    )


def compat_spatialclaw_command(args: argparse.Namespace) -> int:
    settings, benchmark = _settings_from_args(args)
    baseline = (args.system_prompt or "cot") if args.command == "cot_baseline" else None
    name = f"{baseline or 'spatial'}_{settings.benchmark}_{settings.llm_model or 'default'}"
    folder = _run_folder(Path(settings.work_dir).expanduser(), name, args.resume)
    if settings.llm_api_key:
        os.environ[KEY_VARIABLE] = settings.llm_api_key
        if args.print_only and settings.llm_api_key != NO_KEY:
            _warn(f"the command below reads llm_api_key from {KEY_VARIABLE}; set that for it")
    if is_from_dotenv(router := "SPATIAL_AGENT_GPU_SERVER"):
        os.environ[TOKEN_VARIABLE] = key_for(router, TOKEN_VARIABLE)
    argv = ["eval", "--config", str(_write_config(settings, baseline, folder))]
    argv += ["--data", benchmark.name, *_row_argv(settings, args)]
    argv += ["--num-proc", str(settings.concurrency), "--run-dir", str(folder)]
    variables = {}
    if not os.environ.get(DATA_VARIABLE) and (DATA_FOLDER / benchmark.entry.folder).is_dir():
        variables[DATA_VARIABLE] = str(DATA_FOLDER)
    status = run_native(argv, args, variables)
    if not args.print_only:
        write_predictions(folder, benchmark.name)
    return status


def _settings_from_args(args: argparse.Namespace) -> tuple[SpatialClawSettings, SpatialBenchmark]:
    """Resolve SpatialClaw's settings from flags, files and variables, and find the benchmark."""
    for command, names in FLAGS_BY_COMMAND.items():
        for name in names:
            if command != args.command and getattr(args, name):
                raise InputError(f"--{name} is for {command}, and not for {args.command}")
    flags = {k: v for k, v in vars(args).items() if k in SpatialClawSettings.model_fields}
    flags["limit"] = args.subsample or args.limit
    if args.command == "cot_baseline":
        flags["num_key_frames"] = args.max_frames or BASELINE_FRAMES
    known = benchmarks()
    known["erqa"] = known["erqa_spatial"]
    presets = {
        name: {"benchmark": name, **{VIDEO_SETTINGS[k]: v for k, v in each.entry.video.items()}}
        for name, each in known.items()
    }
    settings = resolve_settings(flags, args.model, args.dataset, presets, _warn)
    if settings.benchmark not in known:
        hint = did_you_mean(settings.benchmark, known)
        raise InputError(f"there is no benchmark '{one_line(settings.benchmark, 60)}'; {hint}")
    return settings, known[settings.benchmark]


def _write_config(settings: SpatialClawSettings, baseline: str | None, folder: Path) -> Path:
    """Write the native configuration beside the run, so that the printed command runs as is."""
    data = to_native_config(settings, baseline, _warn)
    path = folder.with_name(f"{folder.name}.yaml")
    load_config(data)  # validate first, so that a password in a URL is never written
    write_atomically(path, dump_document(data, path))
    return path


def _row_argv(settings: SpatialClawSettings, args: argparse.Namespace) -> list[str]:
    if settings.sample_ids:
        return ["--ids", *settings.sample_ids]
    argv = ["--category", *settings.question_type] if settings.question_type else []
    argv += ["--num-examples", str(settings.limit)] if settings.limit else []
    return argv + (["--shuffle"] if settings.limit and (args.shuffle or args.subsample) else [])


def _run_folder(work_dir: Path, name: str, resume: bool) -> Path:
    """The first free directory of `name`, `name_2`, ..., or with `resume` the last run's."""
    last = None
    for number in count(1):
        folder = work_dir / (safe_filename(name) + (f"_{number}" if number > 1 else ""))
        if is_run(folder):
            last = folder
        elif not (folder / "config.json").exists():  # a run of SpatialClaw itself has one
            break
    return last if resume and last else folder


def write_predictions(folder: Path, benchmark: str) -> None:
    """Write the finished rows as SpatialClaw's `predictions.jsonl`, if the run started."""
    if not ResultStore.exists_in(folder / benchmark):
        return
    with (
        ResultStore(folder / benchmark) as store,
        atomic_file(folder / "predictions.jsonl") as file,
    ):
        for result, verdict in store.refresh().results():
            if result.status != "unavailable":
                line = {
                    "sample_id": result.id,
                    "content": result.prediction,
                    "ground_truth": result.gold,
                    "result": verdict and verdict.grade.score,
                    "usage": total_usage(result.usage),
                }
                file.write(to_json(line) + b"\n")


def _warn(message: str) -> None:
    print(f"Warning: {one_line(message, 400)}", file=sys.stderr)
