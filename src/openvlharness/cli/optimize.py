"""The prompt commands: `ovl optimize run`, `ovl optimize aggregate` and `ovl draft-prompts`."""

from __future__ import annotations

import argparse
import json
import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from openvlharness.base.errors import InputError, OvlError
from openvlharness.base.files import check_writable, read_text, write_atomically
from openvlharness.base.text import Json, one_line, pluralize, to_json
from openvlharness.cli.options import (
    COUNT,
    FLAG,
    KEY_VALUE,
    SEED,
    TOPOLOGIES,
    add_shared_options,
    add_solver_options,
    config_from_args,
    evaluation_settings,
    overrides_from_args,
)
from openvlharness.optimizers.methods import METHODS

if TYPE_CHECKING:
    from openvlharness.config.schema import Config
    from openvlharness.optimizers.spec import JobSpec, ReflectionModelOptions

LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
AGGREGATE_COLUMNS = (
    *("method", "task", "runtime", "model", "seeds", "base", "deployed", "delta_pp", "std_pp"),
    *("ci95_pp", "fallbacks", "min_p_holm"),
)
MIN_RESAMPLES, MAX_RESAMPLES = 100, 10_000_000
RETRY_HINT = "run the same command again"


def add_optimize_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ovl optimize run --method NAME --dataset NAME_OR_FILE --out DIR [options]"
    parser.epilog = (
        "--prompts sets the prompts that the search starts from.\n\n"
        "examples:\n  ovl optimize run --method gepa --dataset questions.csv --out jobs/first\n"
        "  ovl optimize run --method maspo --dataset hotpotqa --topology sequential --seed 1 "
        "--out jobs/maspo-1"
    )
    parser.add_argument("-q", "--quiet", **FLAG, help="show no progress")
    _add_log_level(parser, "WARNING or above is the same as --quiet")
    _add_job_options(parser)
    _add_data_options(parser)
    _add_reflection_options(parser)
    _add_run_options(parser)
    add_solver_options(parser)


def _add_log_level(parser: argparse.ArgumentParser, effect: str) -> None:
    parser.add_argument(
        "--log-level",
        type=str.upper,
        choices=LOG_LEVELS,
        default="INFO",
        metavar="LEVEL",
        help=f"{effect} (default: INFO)",
    )


def _add_job_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("job").add_argument
    add("--method", required=True, metavar="NAME", help=f"the optimizer: {', '.join(METHODS)}")
    add("--method-set", **KEY_VALUE, help="a setting of the method; see ovl list optimizers")
    add("--out", required=True, type=Path, metavar="DIR", help="a new job, or one to resume")
    add("--seed", **SEED, help="the optimizer's seed; it does not change the splits (default: 0)")
    add("--budget", **COUNT, default=600, help="the search's limit of rollouts (default: 600)")
    add(
        "--phase",
        choices=("all", "optimize", "validate", "test"),
        default="all",
        help="run only the search, the choice between the seed prompts and the best candidate, "
        "or the test (default: all)",
    )
    add("--framework", metavar="NAME", help="run the team like this MAS-PromptBench framework")
    add("--allow-any-cell", **FLAG, help="MAS-PromptBench's flag; has no effect, as any job runs")


def _add_data_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("data")
    add = group.add_argument
    add(
        "--dataset",
        required=True,
        metavar="NAME_OR_FILE",
        help="a benchmark, or a table of your own with answers",
    )
    add_shared_options(group, "--question", "--schema", "--fields", "--set")
    add_shared_options(group, "--scorer", "--judge-config", "--allow-code")
    add("--split-seed", **SEED, help="the seed for splits that the data does not give (default: 0)")
    add(
        "--split-sizes",
        type=_parse_split_sizes,
        metavar="TRAIN,VALIDATION,TEST",
        help="the maximum rows of each split (default, for splits that are drawn: 150,50,100)",
    )


def _add_reflection_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reflection").add_argument
    add(
        "--reflection-model",
        metavar="NAME",
        help="the model that writes new prompts: a name on the task model's server, PROVIDER/NAME "
        "or a key of services.models (default: REFLECTION_MODEL_ID, else the entry called "
        "reflection, else the task model)",
    )
    add(
        "--reflection-base-url",
        metavar="URL",
        help="the reflection model's own server (default: REFLECTION_MODEL_BASE_URL); its key is "
        "REFLECTION_MODEL_API_KEY, never the task model's",
    )
    add(
        "--reflection-context-limit",
        **COUNT,
        help="the reflection model's context window in tokens "
        "(default: REFLECTION_CONTEXT_LIMIT, else what its server reports)",
    )


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("run")
    add = group.add_argument
    add_shared_options(group, "--num-proc", "--prices")
    add("--task-endpoints", metavar="URL,URL", help="MAS-PromptBench's name for --base-url")
    add(
        "--evaluation-cache",
        type=Path,
        metavar="DIR",
        help="share the seed prompts' evaluations between jobs with one solver, dataset and seed",
    )
    add(
        "--accept-unusable",
        **FLAG,
        help="if validation rows keep failing, keep the seed prompts and go on to the test",
    )


def _parse_split_sizes(text: str) -> list[int]:
    sizes = [size.strip() for size in text.split(",")]
    if len(sizes) != 3 or not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError("expected three numbers above 0, as in 150,50,100")
    return [int(size) for size in sizes]


def optimize_run_command(args: argparse.Namespace) -> int:
    from openvlharness.cli.reporting import JobProgressBar
    from openvlharness.optimizers.job import run_job
    from openvlharness.optimizers.report import job_report, result_line
    from openvlharness.runtime import Runtime

    logging.getLogger("openvlharness").setLevel(args.log_level)
    spec = _job_spec_from_args(args)
    quiet = args.quiet or args.log_level not in ("DEBUG", "INFO")
    try:
        with Runtime() as runtime, JobProgressBar(quiet=quiet) as progress:
            run_job(spec, runtime, progress, progress.on_status)
    except (KeyboardInterrupt, OvlError) as error:
        if progress.status and not isinstance(error, InputError):
            print(f"Finished work is kept; {RETRY_HINT} to resume.", file=sys.stderr)
        raise
    report = job_report(spec.out, running=False)
    if not quiet:
        print(_format_job_summary(report, spec.out), file=sys.stderr)
    print(json.dumps(result := result_line(spec.out)))
    if result["status"] == "incomplete":
        raise OvlError(f"some test rows could not be scored ({report['error']}); {RETRY_HINT}")
    if result["status"] == "failed":
        raise OvlError(f"the search ended on {report['search']['error']}; {RETRY_HINT}")
    return 0


def _job_spec_from_args(args: argparse.Namespace) -> JobSpec:
    from openvlharness.config.flags import solver_flags
    from openvlharness.config.load import load_config
    from openvlharness.optimizers.spec import JobSpec, SplitSizes

    if args.task_endpoints and args.base_url:
        raise InputError("--task-endpoints is another name for --base-url; give one of them")
    # Here --seed is the optimizer's, and not the seed that draws an evaluation's rows.
    settings = {k: v for k, v in evaluation_settings(args).items() if k != "seed"}
    base_url = args.task_endpoints or args.base_url
    options = overrides_from_args(args, base_url=base_url, prices=args.prices, evaluation=settings)
    config = load_config(args.config, options)
    return JobSpec(
        method=args.method,
        dataset=args.dataset,
        out=args.out.expanduser(),
        config=config,
        seed=args.seed,
        budget=args.budget,
        method_settings=dict(args.method_set),
        reflection=_reflection_options(args, config),
        framework=args.framework,
        split_seed=args.split_seed,
        split_sizes=args.split_sizes and SplitSizes(*args.split_sizes),
        phase=args.phase,
        evaluation_cache=args.evaluation_cache and args.evaluation_cache.expanduser(),
        accept_unusable=args.accept_unusable,
        solver_flags=solver_flags(args.config, replace(options, prompts=None)),
    )


def _reflection_options(args: argparse.Namespace, config: Config) -> ReflectionModelOptions:
    """The reflection model's name, server, key and context limit, from flags and variables."""
    from openvlharness.config.models import find_provider
    from openvlharness.config.variables import dotenv_chose, dotenv_values
    from openvlharness.optimizers.spec import ReflectionModelOptions

    def variable(name: str) -> str | None:
        return os.environ.get(name, "").strip() or None

    if (limit := variable("REFLECTION_CONTEXT_LIMIT")) and not (limit.isdecimal() and int(limit)):
        raise InputError("REFLECTION_CONTEXT_LIMIT must be a whole number of tokens, above 0")
    server = None if find_provider(args.reflection_model) else variable("REFLECTION_MODEL_BASE_URL")
    server, key = args.reflection_base_url or server, variable("REFLECTION_MODEL_API_KEY")
    # With no server of its own, the reflection model uses the task model's. A server that
    # .env chose gets only the key in .env.
    main = config.services.models[config.main_model]
    if dotenv_chose(server or main.base or (main.discovery and main.discovery.file) or ""):
        key = dotenv_values().get("REFLECTION_MODEL_API_KEY", "").strip() or None
    return ReflectionModelOptions(
        args.reflection_model or variable("REFLECTION_MODEL_ID"),
        server,
        key,
        args.reflection_context_limit or (int(limit) if limit else None),
    )


def _format_job_summary(report: Json, out: Path) -> str:
    """Format a job's report for the terminal: warnings, verdict, cost and output files."""
    from openvlharness.optimizers.folder import JobFolder

    folder, total, budget = JobFolder(out), report["usage"]["total"], report["budget"]
    cost = "" if total["cost"] is None else f", cost {total['cost']:.4g}"
    if cost and any(line["calls"] and line["cost"] is None for line in report["usage"].values()):
        cost += " for the models that have prices"
    tokens = total["input_tokens"] + total["output_tokens"]
    lines = [f"! {warning}" for warning in report["warnings"]]
    if report["state"] == "finished":
        lines.append("{label}: {headline}. {detail}".format(**report["verdict"]))
    lines.append(
        f"Spent {budget['charged']:,} of {budget['maximum']:,} rollouts on the search; "
        f"{total['calls']:,} model calls and {tokens:,} tokens in all{cost}."
    )
    if report["selection"] and report["selection"]["selected_candidate"]:
        lines.append(f"Use the prompts with: {report['command']}")
    return "\n".join(one_line(line, 800) for line in [*lines, f"Report: {folder.report_file}"])


def add_optimize_aggregate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  ovl optimize aggregate jobs/ --include-nonconformant"
    add = parser.add_argument
    add("roots", nargs="+", type=Path, metavar="ROOT", help="directories to search for result.json")
    add("--out", type=Path, metavar="FILE", help="also write the full summary as JSON")
    add(
        "--bootstrap",
        type=int,
        default=10_000,
        metavar="N",
        help="the number of bootstrap resamples for the interval (default: 10000)",
    )
    add(
        "--family",
        choices=("task", "method", "none"),
        default="task",
        help="the cells whose p-values get Holm's correction together: those of one task and "
        "model (the default), of one method and model, or each cell alone",
    )
    add(
        "--include-nonconformant",
        **FLAG,
        help="also count jobs that depart from the published protocol, as those on your data do",
    )
    _add_log_level(parser, "ERROR or above hides warnings")


def optimize_aggregate_command(args: argparse.Namespace) -> int:
    from openvlharness.optimizers.aggregate import aggregate_jobs, read_results

    def warn(text: str) -> None:
        if args.log_level not in ("ERROR", "CRITICAL"):
            print(f"! {one_line(text, 800)}", file=sys.stderr)

    if not MIN_RESAMPLES <= args.bootstrap <= MAX_RESAMPLES:
        raise InputError(f"--bootstrap must be from {MIN_RESAMPLES} to {MAX_RESAMPLES:,}")
    if out := args.out and args.out.expanduser():
        check_writable(out)
        if out.name == "result.json" or out.with_name("job.json").exists():
            raise InputError(f"{out}: this path belongs to a job; write the summary elsewhere")
    roots = [root.expanduser() for root in args.roots]
    if not (results := read_results(roots, args.include_nonconformant, warn)):
        hint = "" if args.include_nonconformant else "; --include-nonconformant counts any job"
        raise OvlError(f"there is no finished job to count{hint}")
    summary = aggregate_jobs(results, args.bootstrap, args.family)
    if out:
        write_atomically(out, to_json(summary, indent=True) + b"\n")
    print("\t".join(AGGREGATE_COLUMNS))
    for cell in summary["cells"]:
        print("\n".join(_cell_lines(cell)))
        if cell["problems"]:
            grid = cell["grid_cell"]
            warn(f"{grid['method']} on {grid['task']} is incomplete: {'; '.join(cell['problems'])}")
    return 0


def _cell_lines(cell: Json) -> Iterator[str]:
    """Tab-separated lines for a cell (jobs that differ only in seed): its mean, then each seed."""
    grid, seeds = cell["grid_cell"], cell["per_seed"]
    runtime = "{topology}/{framework}/{communication}/{team_size}".format(**grid)
    names = [one_line(text) for text in (grid["method"], grid["task"], runtime, grid["task_model"])]
    interval, adjusted = cell["confidence_interval_delta_pp"], cell["per_seed_mcnemar_p_holm"]
    values = [
        ",".join(str(seed["seed"]) for seed in seeds),
        *(_format_number(cell[key], ".4f") for key in ("macro_baseline", "macro_deployed")),
        _format_number(cell["mean_delta_pp"], "+.2f"),
        _format_number(cell["std_delta_pp"], ".2f"),
        "[{:+.2f}, {:+.2f}]".format(*interval) if interval else "-",
        str(cell["fallbacks"]),
        _format_number(adjusted and min(adjusted), ".4g"),
    ]
    yield "\t".join(names + values)
    for index, seed in enumerate(seeds):
        values = [
            f"seed {seed['seed']}",
            *(_format_number(seed[key], ".4f") for key in ("baseline_mean", "deployed_mean")),
            _format_number(seed["delta_pp"], "+.2f"),
            *("-", "-", one_line(seed["fallback_reason"] or "-")),
            _format_number(adjusted and adjusted[index], ".4g"),
        ]
        yield "\t".join([""] * len(names) + values)


def _format_number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def add_draft_prompts_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("task", metavar="TASK", help="what the team will be asked, in words or as a text file")
    add("--out", type=Path, required=True, metavar="FILE", help="a new file, to use with --prompts")
    add("--config", metavar="FILE", help="a configuration with the team, the model or both")
    add("--topology", choices=TOPOLOGIES, help="the team to write for (default: single)")
    add_shared_options(parser, "--team-size")
    add(
        "--model",
        metavar="NAME",
        help="the model that writes (default: PROMPT_GEN_MODEL, else the configuration's)",
    )
    add("--base-url", metavar="URL", help="that model's server (default: PROMPT_GEN_BASE_URL)")


def draft_prompts_command(args: argparse.Namespace) -> int:
    from openvlharness.builders.models import ConfiguredModels
    from openvlharness.config.documents import write_prompts
    from openvlharness.config.load import load_config
    from openvlharness.config.team import resolve_team
    from openvlharness.context import Context
    from openvlharness.runtime import Runtime
    from openvlharness.teams.member import draft_prompts

    task = _read_task(args.task)
    if args.out.exists():
        raise InputError(f"{args.out}: this exists already; name a new file")
    check_writable(args.out)
    config = config_from_args(args)
    team = config.team.model_copy(update={"topology": config.team.topology or "single"})
    resolved = resolve_team(team)
    generic = {role: resolved.resolved_roles[role].prompt for role in resolved.members.values()}
    if writer := _drafting_model_entry(args):
        config = load_config({"services": {"models": {"writer": writer}}})
    with Runtime() as runtime:
        model = ConfiguredModels(config, runtime).get()
        print(f"Asking {model.name} for {pluralize(len(generic), 'prompt')}", file=sys.stderr)
        prompts = runtime.run(draft_prompts(model, task, str(team.topology), generic, Context()))
    write_prompts(args.out, prompts, {"task": task, "drafted_by": model.name})
    print(args.out)
    return 0


def _read_task(task: str) -> str:
    """The task's description: the argument itself, or the content of the file that it names."""
    if os.path.isfile(task) or (" " not in task and Path(task).suffix):  # noqa: PTH113
        task = read_text(Path(task))
    if not task.strip():
        raise InputError("the task is empty; say what the team will be asked")
    return task.strip()


def _drafting_model_entry(args: argparse.Namespace) -> Json:
    """A `services.models` entry from the PROMPT_GEN_* variables, or {} if they do not apply.

    PROMPT_GEN_API_KEY is sent only to the server that those variables name.
    """
    from openvlharness.config.models import find_provider
    from openvlharness.config.variables import key_for

    name, base = os.environ.get("PROMPT_GEN_MODEL"), os.environ.get("PROMPT_GEN_BASE_URL")
    address_variable = "PROMPT_GEN_BASE_URL" if base else "PROMPT_GEN_MODEL"
    key = key_for(address_variable, "PROMPT_GEN_API_KEY") or None
    if not (name or base) or (args.model and find_provider(args.model) and not args.base_url):
        return {}
    if args.base_url and args.base_url != base:
        base, key = args.base_url, None
    elif base:
        key = key or ""  # never MODEL_API_KEY, which is for another server
    entry = {"name": args.model or name, "base": base, "key": key}
    return {field: value for field, value in entry.items() if value is not None}
