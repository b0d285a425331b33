"""`ovl compat promptbench`: MAS-PromptBench's flags and variables, as `ovl eval`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from openvlharness.base.errors import ConfigError, InputError
from openvlharness.base.files import check_writable, write_atomically
from openvlharness.base.json_text import json_hash
from openvlharness.base.text import Json
from openvlharness.cli.compat.native import add_print_option, run_native
from openvlharness.cli.compat.promptbench_jobs import (
    add_job_options,
    job_words,
    refuse_job_options,
)
from openvlharness.cli.settings import assignment
from openvlharness.cli.solver_options import COMMUNICATIONS, TOPOLOGIES, positive
from openvlharness.config import promptbench
from openvlharness.config.documents import read_document
from openvlharness.config.keys import KEY_VARIABLE
from openvlharness.config.load import load_config
from openvlharness.config.presets import presets
from openvlharness.config.prompts import written_document
from openvlharness.config.roles import TASKS
from openvlharness.config.variables import is_from_dotenv, key_for

# The task that has each flag, and the setting that it is.
TASK_FLAGS = {
    "--shuffle-seed": ("gpqa", "shuffle_seed"),
    "--max-tests-per-row": ("apps", "max_tests"),
    "--level": ("apibank", "level"),
    "--toolsearcher-scorer": ("apibank", "toolsearcher_scorer"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "example:\n  MODEL_ID=Qwen/Qwen3.5-9B N_AGENTS=8 ovl compat promptbench "
        "--dataset math --topology independent --batch --limit 20"
    )
    add = parser.add_argument_group("which runner").add_argument
    add("--dataset", required=True, choices=TASKS)
    add("--topology", required=True, choices=TOPOLOGIES)
    add("--framework", default="langgraph", choices=promptbench.FRAMEWORKS)
    add("--team-size", type=positive(int), metavar="N")
    add("--communication", choices=COMMUNICATIONS)
    add("--model", metavar="NAME", help="qwen, llama or a served name (default: MODEL_ID)")
    add = parser.add_argument_group("its flags").add_argument
    add("--batch", action="store_true", help="run the evaluation ids; without it, only the first")
    add("--limit", type=positive(int), metavar="N")
    add("--offset", type=int, metavar="N")
    add("--only", nargs="+", metavar="ID", help="exactly these rows")
    add("--out-dir", type=Path, metavar="DIR", help="where runs are kept (default: outputs)")
    add("--out", type=Path, metavar="PATH", help="a file for its JSON lines; a job's folder")
    for flag, (task, _) in TASK_FLAGS.items():
        add(flag, metavar="VALUE", help=f"for {task}")
    add("--eval", choices=("singularity", "local", "none"), help="for swe: where tests run")
    add("--quiet", action="store_true")
    add_job_options(parser)
    add = parser.add_argument_group("ours").add_argument
    add("--allow-code", action="store_true", help="let scoring run code, in the sandbox")
    add("--set", type=assignment, action="append", default=[], metavar="KEY=VALUE")
    add_print_option(parser)


def run(args: argparse.Namespace) -> int:
    words = [*_solver_words(args), *["--allow-code"] * args.allow_code]
    words += job_words(args) if args.method else _row_words(args)
    settings = _settings(args)
    stamp = f"{datetime.now():%Y%m%d_%H%M%S}_{json_hash([words, settings])[:6]}"
    folder = (args.out_dir or Path("outputs")) / f"{args.dataset}_{args.topology}_{stamp}"
    if args.out and not args.method:
        check_writable(args.out)
    server = _server_variable(args)
    if is_from_dotenv(server):
        os.environ[KEY_VARIABLE] = key_for(server, KEY_VARIABLE)
    if key := key_for(server, "OPENAI_API_KEY"):
        os.environ[KEY_VARIABLE] = key
        if args.print_only and key != "EMPTY":
            _say(f"The command below reads its key from {KEY_VARIABLE}, not from OPENAI_API_KEY")
    if args.method:
        # The same job must find the same file again, to go on from where it was.
        file = folder.with_name(f"promptbench_{json_hash(settings)[:12]}.yaml")
        return run_native(["optimize", "run", "--config", _config(settings, file), *words], args)
    config = _config(settings, folder.with_suffix(".yaml"))
    status = run_native(["eval", "--config", config, *words, "--run-dir", str(folder)], args)
    if args.out and (folder / args.dataset).is_dir():
        from openvlharness.evaluation.views.promptbench_records import write_records

        write_records(folder / args.dataset, args.out)
    return status


def _server_variable(args: argparse.Namespace) -> str:
    """The variable that names the task model's server. Empty if a flag does."""
    if args.method and args.task_endpoints:
        return ""
    return "TASK_ENDPOINTS" if args.method and os.environ.get("TASK_ENDPOINTS") else "VLLM_BASE_URL"


def _solver_words(args: argparse.Namespace) -> Iterator[str]:
    if model := args.model or os.environ.get("MODEL_ID"):
        yield from ("--model", promptbench.MODELS.get(model, model))
    variable = _server_variable(args)
    servers = os.environ.get(variable) if variable else args.task_endpoints
    # Named in any case, or a model such as openai/gpt-oss-20b would be taken for a hosted one.
    url = servers or "http://localhost:8000/v1"
    yield from ("--base-url", url, "--topology", args.topology)
    if args.team_size and args.topology != "single":
        yield from ("--team-size", str(args.team_size))
    if args.communication:
        yield from ("--communication", args.communication)
    if (prompts := Path("configs/prompts", args.topology, args.dataset)).is_dir():
        yield from ("--prompts", str(prompts))
    if (spec := Path(f"configs/teams/{args.dataset}.yaml")).is_file():
        _say(f"{spec} is not read: the published team is built in, and team.roles changes it")


def _row_words(args: argparse.Namespace) -> Iterator[str]:
    refuse_job_options(args)
    yield from ("--data", args.dataset)
    if args.only:
        yield from ("--ids", *args.only)
    elif not args.batch:
        _say("Without --batch, only the first row is run")
        yield from ("--num-examples", "1")
    else:
        for flag, value in (("--offset", args.offset), ("--num-examples", args.limit)):
            yield from (flag, str(value)) if value else ()
    if args.quiet or os.environ.get("LOG_LEVEL", "").upper() in ("WARNING", "ERROR", "CRITICAL"):
        yield "--quiet"


def _settings(args: argparse.Namespace) -> Json:
    """What differs from the preset, by dotted key."""
    settings = promptbench.framework_settings(args.framework, args.topology, args.dataset)
    if args.framework == "crewai":
        _say("crewai runs as the sequential topology: only its own wording differs")
    for variable, value in promptbench.variables_for(
        args.dataset, args.topology, os.environ
    ).items():
        try:
            _check({variable.key: value}, args)
        except ConfigError as error:
            raise ConfigError(f"{variable.name} is '{value}': {error}") from None
        settings[variable.key] = value
    own = dict(_task_settings(args)) | dict(args.set)
    return settings | {f"{promptbench.SETTINGS}.{key}": value for key, value in own.items()}


def _task_settings(args: argparse.Namespace) -> Iterator[tuple[str, object]]:
    for flag, (task, key) in (TASK_FLAGS | {"--eval": ("swe", "containers")}).items():
        if (value := getattr(args, flag[2:].replace("-", "_"))) is None:
            continue
        if task != args.dataset:
            raise InputError(f"{flag} is for {task}, not for {args.dataset}")
        yield ("run_tests", False) if (flag, value) == ("--eval", "none") else (key, value)
    on_host = args.eval == "local" or os.environ.get("SWE_SHELL_SANDBOX") == "0"
    if args.dataset == "swe" and on_host:
        raise ConfigError(
            "a repository's code runs only in a container here; "
            "leave out --eval local and SWE_SHELL_SANDBOX=0"
        )


def _data(settings: Json) -> Json:
    data = read_document(presets()[promptbench.PRESET])
    promptbench.put(data, settings)
    return data


def _check(settings: Json, args: argparse.Namespace) -> None:
    from openvlharness.benchmarks.text.catalogue import benchmarks

    config = load_config(_data(settings | {"team.topology": args.topology}))
    benchmarks()[args.dataset].configured(config.evaluation.settings)


def _config(settings: Json, file: Path) -> str:
    """The preset's name, or that of `file` once it holds the preset with `settings`."""
    if not settings:
        return promptbench.PRESET
    write_atomically(file, written_document(_data(settings), file))
    return str(file)


def _say(text: str) -> None:
    print(f"· {text}", file=sys.stderr)
