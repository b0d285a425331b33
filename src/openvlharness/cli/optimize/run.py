"""`ovl optimize run`."""

from __future__ import annotations

import argparse
import json
import logging
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from openvlharness.base.errors import InputError, OvlError
from openvlharness.base.text import Json, one_line
from openvlharness.cli.eval_options import evaluation_settings
from openvlharness.cli.optimize.options import add_job_options
from openvlharness.cli.solver_options import add_solver_options, solver_options

if TYPE_CHECKING:
    from openvlharness.config.schema import Config
    from openvlharness.optimizers.order import Order, Reflection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ovl optimize run --method NAME --dataset NAME_OR_FILE --out DIR [options]"
    parser.epilog = (
        "examples:\n  ovl optimize run --method gepa --dataset questions.csv --out jobs/first\n"
        "  ovl optimize run --method maspo --dataset hotpotqa --topology sequential --seed 1 "
        "--out jobs/maspo-1"
    )
    add_job_options(parser)
    add_solver_options(parser)


def run(args: argparse.Namespace) -> int:
    from openvlharness.cli.optimize.progress import JobProgress
    from openvlharness.optimizers.job import run_job
    from openvlharness.optimizers.view import job_view
    from openvlharness.runtime import Runtime

    logging.getLogger("openvlharness").setLevel(args.log_level)
    order = _order(args)
    quiet = args.quiet or args.log_level not in ("DEBUG", "INFO")
    try:
        with Runtime() as runtime, JobProgress(quiet=quiet) as progress:
            run_job(order, runtime, progress, progress.watch)
    except (KeyboardInterrupt, OvlError) as error:
        if progress.status and not isinstance(error, InputError):
            print("What is finished is kept; the same command goes on from here.", file=sys.stderr)
        raise
    view = job_view(order.out, running=False)
    if not quiet:
        print(_summary(view, order.out), file=sys.stderr)
    print(json.dumps(line := _published_line(order.out)))
    if line["status"] == "incomplete":
        raise OvlError(
            f"some test rows could not be scored ({view['error']}); run the same command again"
        )
    if line["status"] == "failed":
        raise OvlError(f"the search ended on {view['search']['error']}; run the same command again")
    return 0


def _order(args: argparse.Namespace) -> Order:
    from openvlharness.config.load import load_config
    from openvlharness.optimizers.order import Order
    from openvlharness.optimizers.splits import Sizes

    if args.task_endpoints and args.base_url:
        raise InputError("--task-endpoints is another name for --base-url; give one of them")
    settings = {k: v for k, v in evaluation_settings(args).items() if k != "seed"}
    options = replace(
        solver_options(args),
        base_url=args.task_endpoints or args.base_url,
        prices=args.prices,
        evaluation=settings,
    )
    config = load_config(args.config, options)
    return Order(
        args.method,
        args.dataset,
        args.out.expanduser(),
        config,
        args.seed,
        args.budget,
        dict(args.method_set),
        _reflection(args, config),
        args.framework,
        args.split_seed,
        args.split_sizes and Sizes(*args.split_sizes),
        args.phase,
        args.evaluation_cache and args.evaluation_cache.expanduser(),
        args.accept_unusable,
    )


def _reflection(args: argparse.Namespace, config: Config) -> Reflection:
    from openvlharness.config.models import provider_of
    from openvlharness.config.variables import dotenv_chose, dotenv_values
    from openvlharness.optimizers.order import Reflection

    def variable(name: str) -> str | None:
        return os.environ.get(f"REFLECTION_{name}", "").strip() or None

    if (limit := variable("CONTEXT_LIMIT")) and not (limit.isdecimal() and int(limit)):
        raise InputError("REFLECTION_CONTEXT_LIMIT must be a whole number of tokens, above 0")
    server = None if provider_of(args.reflection_model) else variable("MODEL_BASE_URL")
    server, key = args.reflection_base_url or server, variable("MODEL_API_KEY")
    # With no server of its own, the reflection model is on the task model's.
    main = config.services.models[config.main_model]
    if dotenv_chose(server or main.base or (main.discovery and main.discovery.file) or ""):
        key = dotenv_values().get("REFLECTION_MODEL_API_KEY", "").strip() or None
    return Reflection(
        args.reflection_model or variable("MODEL_ID"),
        server,
        key,
        args.reflection_context_limit or (int(limit) if limit else None),
    )


def _published_line(out: Path) -> Json:
    from openvlharness.optimizers.folder import SEALED, JobFolder

    job, search, selection, test, result = (JobFolder(out).read(kind) or {} for kind in SEALED)
    so_far = "selected" if selection else "failed" if search["failure_kind"] else "optimized"
    return {
        "status": result.get("status", so_far),
        "cell_id": job["cell_id"],
        **{key: test.get(key) for key in ("baseline_mean", "deployed_mean", "delta_pp")},
        "valid_for_aggregation": test.get("valid_for_aggregation", False),
        "fallback_reason": selection.get("fallback_reason"),
    }


def _summary(view: Json, out: Path) -> str:
    from openvlharness.optimizers.folder import JobFolder

    folder, total, budget = JobFolder(out), view["usage"]["total"], view["budget"]
    cost = "" if total["cost"] is None else f", cost {total['cost']:.4g}"
    if cost and any(line["calls"] and line["cost"] is None for line in view["usage"].values()):
        cost += " for the models that have prices"
    tokens = total["input_tokens"] + total["output_tokens"]
    lines = [f"! {warning}" for warning in view["warnings"]]
    if view["state"] == "finished":
        lines.append("{label}: {headline}. {detail}".format(**view["verdict"]))
    lines.append(
        f"Spent {budget['charged']:,} of {budget['maximum']:,} rollouts on the search; "
        f"{total['calls']:,} model calls and {tokens:,} tokens in all{cost}."
    )
    if view["selection"] and view["selection"]["selected_candidate"]:
        lines.append(f"Use the prompts with: --prompts {folder.prompts}")
    return "\n".join(one_line(line, 800) for line in [*lines, f"Report: {folder.page}"])
