"""`ovl compat promptbench`: translates MAS-PromptBench's flags and environment variables into `ovl
eval` or `ovl optimize run`, and writes its JSON Lines records.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from openvlharness.base.errors import ConfigError, InputError, config_errors_naming
from openvlharness.base.files import atomic_file, check_writable, write_atomically
from openvlharness.base.text import Json, json_hash, to_json
from openvlharness.cli.options import COUNT, FLAG, TOPOLOGIES, add_shared_options
from openvlharness.compat import add_print_option, run_native
from openvlharness.config.documents import dump_document, list_presets, read_document
from openvlharness.config.load import load_config, set_dotted_keys
from openvlharness.config.team import TASK_ROLE_SETS
from openvlharness.config.validation import KEY_VARIABLE
from openvlharness.config.variables import is_from_dotenv, key_for
from openvlharness.evaluation.store import ResultStore, RowResult, RowVerdict, total_usage
from openvlharness.optimizers.protocol import (
    FRAMEWORKS,
    MAIN_MODEL_PATH,
    PUBLISHED_TASK_MODELS,
    framework_settings,
)

PRESET = "promptbench"
BENCHMARK_SETTINGS_PATH = "evaluation.settings"

# The configuration key that each variable sets. Of two variables for one key, the later one wins.
COMMON_VARIABLES = {
    "TASK_MODEL_TEMPERATURE": f"{MAIN_MODEL_PATH}.temperature",
    "TASK_MODEL_TOP_P": f"{MAIN_MODEL_PATH}.top_p",
    "TASK_MODEL_MAX_TOKENS": f"{MAIN_MODEL_PATH}.max_tokens",
    "REQUEST_SEED": "agent.seed",
}
TOPOLOGY_VARIABLES = {
    "independent": {"N_AGENTS": "team.size", "INDEPENDENT_N_AGENTS": "team.size"},
    "decentralized": {
        "N_AGENTS": "team.size",
        "DECENTRALIZED_N_AGENTS": "team.size",
        "N_ROUNDS": "team.rounds",
        "DECENTRALIZED_N_ROUNDS": "team.rounds",
    },
}
# The setting of a task, or of an optimizer method, that each variable sets.
TASK_VARIABLES = {
    "toolhop": {
        "TOOLHOP_MAX_TURNS": "max_turns",
        "TOOLHOP_TOOL_RESULT_CHAR_BUDGET": "tool_result_chars",
    },
    "lcb": {
        "LCB_TOOL_TIMEOUT_S": "tool_timeout_s",
        "LCB_TOOL_OUTPUT_CHAR_BUDGET": "tool_output_chars",
    },
    "apps": {
        "APPS_TOOL_TIMEOUT_S": "tool_timeout_s",
        "APPS_TOOL_OUTPUT_CHAR_BUDGET": "tool_output_chars",
        "APPS_TEST_TIMEOUT_S": "test_timeout_s",
    },
    "apibank": {"APIBANK_LEVEL": "level", "APIBANK_TOOLSEARCHER_SCORER": "toolsearcher_scorer"},
    "bfcl": {"BFCL_CATEGORY": "category"},
    "swe": {
        "SWE_SIF_DIR": "sif_dir",
        "SWE_WORK_ROOT": "work_root",
        "SWE_PROBLEM_CHAR_BUDGET": "problem_chars",
        "SWE_HINTS_CHAR_BUDGET": "hints_chars",
    },
}
METHOD_VARIABLES = {
    "mapro": {
        "MAPRO_INIT_MAX_TOKENS": "init_max_tokens",
        "MAPRO_MUTATE_MAX_TOKENS": "mutate_max_tokens",
    },
    "tavo": {"TAVO_CREDIT": "credit"},
}

# Flags that are passed to `ovl optimize run` unchanged.
PASSTHROUGH_FLAGS = ("--seed", "--budget", "--phase", "--evaluation-cache", "--log-level")
# The variable that gives each flag, and MAS-PromptBench's default.
REFLECTION_FLAGS = {
    "--reflection-model": ("REFLECTION_MODEL_ID", "Qwen/Qwen3.5-122B-A10B-FP8"),
    "--reflection-base-url": ("REFLECTION_MODEL_BASE_URL", "http://localhost:8200/v1"),
}
# The task that takes each flag, and the setting that the flag sets.
TASK_FLAGS = {
    "--shuffle-seed": ("gpqa", "shuffle_seed"),
    "--max-tests-per-row": ("apps", "max_tests"),
    "--level": ("apibank", "level"),
    "--toolsearcher-scorer": ("apibank", "toolsearcher_scorer"),
}


def add_compat_promptbench_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "example:\n  MODEL_ID=Qwen/Qwen3.5-9B N_AGENTS=8 ovl compat promptbench "
        "--dataset math --topology independent --batch --limit 20"
    )
    runner = parser.add_argument_group("runner")
    add = runner.add_argument
    add("--dataset", required=True, choices=TASK_ROLE_SETS, help="the task to run")
    add("--topology", required=True, choices=TOPOLOGIES, help="the team's topology")
    add(
        "--framework",
        default="langgraph",
        choices=FRAMEWORKS,
        help="the agent framework whose behaviour to reproduce (default: langgraph)",
    )
    add_shared_options(runner, "--team-size", "--communication")
    add("--model", metavar="NAME", help="a served name, qwen or llama (default: MODEL_ID)")
    add = parser.add_argument_group("run").add_argument
    add("--batch", **FLAG, help="run the evaluation rows; without it, only the first")
    add("--limit", **COUNT, help="only the first N rows (--num-examples)")
    add("--offset", type=int, metavar="N", help="skip the first N rows")
    add("--only", nargs="+", metavar="ID", help="exactly these rows (--ids)")
    add("--out-dir", type=Path, metavar="DIR", help="the directory for runs (default: outputs)")
    add(
        "--out",
        type=Path,
        metavar="PATH",
        help="write MAS-PromptBench's JSON lines here, with reply added; or a job's directory",
    )
    for flag, (task, key) in TASK_FLAGS.items():
        add(flag, metavar="VALUE", help=f"for {task}: its setting {key}")
    add(
        "--eval",
        choices=("singularity", "local", "none"),
        help="for swe: run the tests in a container, or not at all; local is refused",
    )
    add("--quiet", **FLAG, help="show no progress")

    add = parser.add_argument_group("optimizer job").add_argument
    add("--method", metavar="NAME", help="optimize the prompts, in the directory that --out names")
    for flag in PASSTHROUGH_FLAGS:
        add(flag, metavar="VALUE", help="as for ovl optimize run")
    add(
        "--task-endpoints",
        metavar="A,B",
        help="the task model's servers (default: TASK_ENDPOINTS, or VLLM_BASE_URL)",
    )
    add("--allow-any-cell", **FLAG, help="has no effect, as any job runs")
    add_shared_options(parser, "--allow-code", "--set")
    add_print_option(parser)


def compat_promptbench_command(args: argparse.Namespace) -> int:
    argv = [*_solver_argv(args), *["--allow-code"] * args.allow_code]
    argv += _job_argv(args) if args.method else _row_argv(args)
    settings = _preset_overrides(args)
    stamp = f"{datetime.now():%Y%m%d_%H%M%S}_{json_hash([argv, settings])[:6]}"
    folder = (args.out_dir or Path("outputs")) / f"{args.dataset}_{args.topology}_{stamp}"
    if args.out and not args.method:
        check_writable(args.out)
    server = _server_variable(args)
    if is_from_dotenv(server):
        os.environ[KEY_VARIABLE] = key_for(server, KEY_VARIABLE)
    if key := key_for(server, "OPENAI_API_KEY"):
        os.environ[KEY_VARIABLE] = key
        if args.print_only and key != "EMPTY":
            _print_notice(
                f"The command below reads its key from {KEY_VARIABLE}, not from OPENAI_API_KEY"
            )
    if args.method:
        # The name has no timestamp, so that a resumed job finds the same file.
        file = folder.with_name(f"promptbench_{json_hash(settings)[:12]}.yaml")
        config = _config_argument(settings, file)
        return run_native(["optimize", "run", "--config", config, *argv], args)
    config = _config_argument(settings, folder.with_suffix(".yaml"))
    status = run_native(["eval", "--config", config, *argv, "--run-dir", str(folder)], args)
    if args.out and (folder / args.dataset).is_dir():
        _write_records(folder / args.dataset, args.out)
    return status


def _server_variable(args: argparse.Namespace) -> str:
    """The environment variable that names the task model's server, or '' if a flag does."""
    if args.method and args.task_endpoints:
        return ""
    return "TASK_ENDPOINTS" if args.method and os.environ.get("TASK_ENDPOINTS") else "VLLM_BASE_URL"


def _solver_argv(args: argparse.Namespace) -> Iterator[str]:
    """The native arguments that choose the model, the team and the prompts."""
    if model := args.model or os.environ.get("MODEL_ID"):
        yield from ("--model", PUBLISHED_TASK_MODELS.get(model, model))
    variable = _server_variable(args)
    servers = os.environ.get(variable) if variable else args.task_endpoints
    # Always give a URL, or a model such as openai/gpt-oss-20b would be taken for a hosted one.
    url = servers or "http://localhost:8000/v1"
    yield from ("--base-url", url, "--topology", args.topology)
    if args.team_size and args.topology != "single":
        yield from ("--team-size", str(args.team_size))
    if args.communication:
        yield from ("--communication", args.communication)
    if (prompts := Path("configs/prompts", args.topology, args.dataset)).is_dir():
        yield from ("--prompts", str(prompts))
    if (spec := Path(f"configs/teams/{args.dataset}.yaml")).is_file():
        _print_notice(
            f"{spec} is not read: the published team is built in, and team.roles changes it"
        )


def _row_argv(args: argparse.Namespace) -> Iterator[str]:
    """The native arguments of `ovl eval` that choose the task and its rows."""
    for flag in _given_flags(args, *PASSTHROUGH_FLAGS, "--task-endpoints", "--allow-any-cell"):
        raise InputError(f"{flag} is for an optimizer's job; give --method too")
    yield from ("--data", args.dataset)
    if args.only:
        yield from ("--ids", *args.only)
    elif not args.batch:
        _print_notice("Without --batch, only the first row is run")
        yield from ("--num-examples", "1")
    else:
        for flag, value in (("--offset", args.offset), ("--num-examples", args.limit)):
            yield from (flag, str(value)) if value else ()
    if args.quiet or os.environ.get("LOG_LEVEL", "").upper() in ("WARNING", "ERROR", "CRITICAL"):
        yield "--quiet"


def _job_argv(args: argparse.Namespace) -> Iterator[str]:
    """The native arguments of `ovl optimize run` that describe the job."""
    if not args.out:
        raise InputError("--method needs a directory for its job; give --out")
    for flag in _given_flags(args, "--batch", "--limit", "--offset", "--only"):
        raise InputError(f"{flag} chooses rows, and a job has its fixed splits; leave it out")
    yield from ("--method", args.method, "--dataset", args.dataset, "--out", str(args.out))
    yield from ("--framework", args.framework)
    for flag, value in _given_flags(args, *PASSTHROUGH_FLAGS).items():
        yield from (flag, value)
    yield from _given_flags(args, "--allow-any-cell", "--quiet")
    for flag, (variable, default) in REFLECTION_FLAGS.items():
        yield from (flag, os.environ.get(variable) or default)
    for variable, key in METHOD_VARIABLES.get(args.method, {}).items():
        if setting := os.environ.get(variable, "").strip():
            yield from ("--method-set", f"{key}={setting}")


def _given_flags(args: argparse.Namespace, *flags: str) -> dict[str, str]:
    values = {flag: getattr(args, flag[2:].replace("-", "_")) for flag in flags}
    return {flag: str(value) for flag, value in values.items() if value}


def _preset_overrides(args: argparse.Namespace) -> Json:
    """The settings, by dotted key, that flags and variables change from the preset."""
    settings = framework_settings(args.framework, args.topology, args.dataset)
    if args.framework == "crewai":
        _print_notice("crewai runs as the sequential topology: only its own wording differs")
    keys = COMMON_VARIABLES | TOPOLOGY_VARIABLES.get(args.topology, {})
    for variable, name in TASK_VARIABLES.get(args.dataset, {}).items():
        keys[variable] = f"{BENCHMARK_SETTINGS_PATH}.{name}"
    for variable, key in keys.items():
        if value := os.environ.get(variable, "").strip():
            with config_errors_naming(f"{variable} is '{value}'"):
                _validate_settings({key: value}, args)
            settings[key] = value
    task = dict(_task_settings(args)) | dict(args.set)
    return settings | {f"{BENCHMARK_SETTINGS_PATH}.{key}": value for key, value in task.items()}


def _task_settings(args: argparse.Namespace) -> Iterator[tuple[str, object]]:
    """The benchmark settings that task-specific flags give."""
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


def _preset_with(settings: Json) -> Json:
    data = read_document(list_presets()[PRESET])
    set_dotted_keys(data, settings)
    return data


def _validate_settings(settings: Json, args: argparse.Namespace) -> None:
    from openvlharness.benchmarks.text.catalogue import benchmarks

    config = load_config(_preset_with(settings | {"team.topology": args.topology}))
    benchmarks()[args.dataset].with_settings(config.evaluation.settings)


def _config_argument(settings: Json, file: Path) -> str:
    """The value for `--config`: the preset, or `file`, written with `settings` applied to it."""
    if not settings:
        return PRESET
    write_atomically(file, dump_document(_preset_with(settings), file))
    return str(file)


def _write_records(folder: Path, path: Path) -> None:
    """Write the results in a dataset's run directory as MAS-PromptBench's JSON Lines."""
    with ResultStore(folder) as store, atomic_file(path) as file:
        for result, verdict in store.refresh().results():
            file.write(to_json(_promptbench_record(result, verdict)) + b"\n")


def _promptbench_record(result: RowResult, verdict: RowVerdict | None) -> Json:
    usage, grade = total_usage(result.usage), verdict.grade if verdict else None
    return {
        "id": result.id,
        "question": result.question,
        "gold": result.gold,
        "prediction": grade.read if grade else None,
        "reply": result.prediction,
        "score": grade.score if grade else None,
        **(grade.details if grade else {}),
        "latency_s": result.seconds,
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.tokens,
        "n_llm_calls": usage.calls,
        "n_tool_calls": sum(result.tools.values()),
        "error": f"{result.status}: {result.error}" if result.failed else None,
        **result.team,
    }


def _print_notice(text: str) -> None:
    print(f"· {text}", file=sys.stderr)
