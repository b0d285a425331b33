"""`ovl compat spatialclaw`: SpatialClaw's flags as `ovl eval`, with its run folder and
predictions file.
"""

from __future__ import annotations

import argparse
import os
import sys
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from openvlharness.base.errors import InputError
from openvlharness.base.files import atomic_file
from openvlharness.base.text import Json, did_you_mean, one_line, to_json
from openvlharness.cli.options import COUNT, FLAG
from openvlharness.compat import add_print_option, run_native
from openvlharness.evaluation.run_folder import is_run, safe_filename
from openvlharness.evaluation.store import ResultStore, total_usage

if TYPE_CHECKING:
    from openvlharness.benchmarks.spatial.catalogue import SpatialBenchmark
    from openvlharness.compat.spatialclaw_config import SpatialClawSettings


def spatialclaw_run_folder(work_dir: Path, name: str, resume: bool) -> Path:
    """An earlier run is never replaced: the next is `name_2`. `resume` takes the last of them."""
    last = None
    for number in count(1):
        folder = work_dir / (safe_filename(name) + (f"_{number}" if number > 1 else ""))
        if is_run(folder):
            last = folder
        elif not (folder / "config.json").exists():  # which would make it SpatialClaw's own
            break
    return last if resume and last else folder


def write_predictions(folder: Path, benchmark: str) -> None:
    """Of the rows that are done, if the run began. `result` is a row's score, from 0 to 1."""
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


FLAGS_BY_COMMAND = {
    "run": ("max_steps", "executor_type", "enable_reflection"),
    "cot_baseline": ("max_frames", "system_prompt"),
}
BASELINE_FRAMES = 32
DATA_FOLDER = Path("data")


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
    from openvlharness.compat.spatialclaw_config import NO_KEY
    from openvlharness.config.validation import KEY_VARIABLE, TOKEN_VARIABLE
    from openvlharness.config.variables import is_from_dotenv, key_for

    fields, benchmark = _settings_from_args(args)
    baseline = (args.system_prompt or "cot") if args.command == "cot_baseline" else None
    name = f"{baseline or 'spatial'}_{fields.benchmark}_{fields.llm_model or 'default'}"
    folder = spatialclaw_run_folder(Path(fields.work_dir).expanduser(), name, args.resume)
    if fields.llm_api_key:
        os.environ[KEY_VARIABLE] = fields.llm_api_key
        if args.print_only and fields.llm_api_key != NO_KEY:
            _warn(f"the command below reads llm_api_key from {KEY_VARIABLE}; set that for it")
    if is_from_dotenv(router := "SPATIAL_AGENT_GPU_SERVER"):
        os.environ[TOKEN_VARIABLE] = key_for(router, TOKEN_VARIABLE)
    words = ["eval", "--config", str(_write_config(fields, baseline, folder))]
    words += ["--data", benchmark.name, *_row_argv(fields, args)]
    words += ["--num-proc", str(fields.concurrency), "--run-dir", str(folder)]
    has_own_data = not os.environ.get("LMUData") and (DATA_FOLDER / benchmark.entry.folder).is_dir()  # noqa: SIM112
    status = run_native(words, args, {"LMUData": str(DATA_FOLDER)} if has_own_data else {})
    if not args.print_only:
        write_predictions(folder, benchmark.name)
    return status


def _settings_from_args(args: argparse.Namespace) -> tuple[SpatialClawSettings, SpatialBenchmark]:
    from openvlharness.benchmarks.spatial.catalogue import benchmarks
    from openvlharness.compat.spatialclaw_config import SpatialClawSettings, resolve_settings

    for command, names in FLAGS_BY_COMMAND.items():
        for name in names:
            if command != args.command and getattr(args, name):
                raise InputError(f"--{name} is for {command}, and not for {args.command}")
    flags = {
        name: value
        for name, value in vars(args).items()
        if name in SpatialClawSettings.model_fields
    }
    flags["limit"] = args.subsample or args.limit
    if args.command == "cot_baseline":
        flags["num_key_frames"] = args.max_frames or BASELINE_FRAMES
    known = benchmarks()
    known["erqa"] = known["erqa_spatial"]
    presets = {name: _dataset_preset(name, benchmark) for name, benchmark in known.items()}
    fields = resolve_settings(flags, args.model, args.dataset, presets, _warn)
    if fields.benchmark not in known:
        hint = did_you_mean(fields.benchmark, known)
        raise InputError(f"there is no benchmark '{one_line(fields.benchmark, 60)}'; {hint}")
    return fields, known[fields.benchmark]


def _dataset_preset(name: str, benchmark: SpatialBenchmark) -> Json:
    theirs = {"max_fps": "video_max_fps", "key_frames": "num_key_frames"}
    return {"benchmark": name} | {
        theirs[key]: value for key, value in benchmark.entry.video.items()
    }


def _write_config(fields: SpatialClawSettings, baseline: str | None, folder: Path) -> Path:
    """A file beside the run's folder, so that the printed command can be run as it is."""
    from openvlharness.base.files import write_atomically
    from openvlharness.compat.spatialclaw_config import to_native_config
    from openvlharness.config.documents import dump_document
    from openvlharness.config.load import load_config

    data, path = to_native_config(fields, baseline, _warn), folder.with_name(f"{folder.name}.yaml")
    load_config(data)  # nothing is written for a mistake, such as a password in an address
    write_atomically(path, dump_document(data, path))
    return path


def _row_argv(fields: SpatialClawSettings, args: argparse.Namespace) -> list[str]:
    if fields.sample_ids:
        return ["--ids", *fields.sample_ids]
    words = ["--category", *fields.question_type] if fields.question_type else []
    words += ["--num-examples", str(fields.limit)] if fields.limit else []
    return words + (["--shuffle"] if fields.limit and (args.shuffle or args.subsample) else [])


def _warn(message: str) -> None:
    print(f"Warning: {one_line(message, 400)}", file=sys.stderr)
