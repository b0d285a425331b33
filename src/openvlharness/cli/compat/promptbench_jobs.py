"""The part of `ovl compat promptbench` that is an optimizer's job, as `ovl optimize run`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator

from openvlharness.base.errors import InputError

# These mean the same to the native command.
VALUES = ("--seed", "--budget", "--phase", "--evaluation-cache", "--log-level")
REFLECTION = {
    "--reflection-model": ("REFLECTION_MODEL_ID", "Qwen/Qwen3.5-122B-A10B-FP8"),
    "--reflection-base-url": ("REFLECTION_MODEL_BASE_URL", "http://localhost:8200/v1"),
}
METHOD_VARIABLES = {
    "mapro": {
        "MAPRO_INIT_MAX_TOKENS": "init_max_tokens",
        "MAPRO_MUTATE_MAX_TOKENS": "mutate_max_tokens",
    },
    "tavo": {"TAVO_CREDIT": "credit"},
}


def add_job_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("an optimizer's job; see ovl optimize run").add_argument
    add("--method", metavar="NAME", help="optimize the prompts, in the folder that --out names")
    for flag in VALUES:
        add(flag, metavar="VALUE")
    add("--task-endpoints", metavar="A,B", help="default: TASK_ENDPOINTS, or VLLM_BASE_URL")
    add("--allow-any-cell", action="store_true")


def job_words(args: argparse.Namespace) -> Iterator[str]:
    if not args.out:
        raise InputError("--method needs a folder for its job; give --out")
    for flag in _given(args, "--batch", "--limit", "--offset", "--only"):
        raise InputError(f"{flag} chooses rows, and a job has its fixed splits; leave it out")
    yield from ("--method", args.method, "--dataset", args.dataset, "--out", str(args.out))
    yield from ("--framework", args.framework)
    for flag, value in _given(args, *VALUES).items():
        yield from (flag, value)
    yield from _given(args, "--allow-any-cell", "--quiet")
    for flag, (variable, default) in REFLECTION.items():
        yield from (flag, os.environ.get(variable) or default)
    for variable, key in METHOD_VARIABLES.get(args.method, {}).items():
        if setting := os.environ.get(variable, "").strip():
            yield from ("--method-set", f"{key}={setting}")


def refuse_job_options(args: argparse.Namespace) -> None:
    for flag in _given(args, *VALUES, "--task-endpoints", "--allow-any-cell"):
        raise InputError(f"{flag} is for an optimizer's job; give --method too")


def _given(args: argparse.Namespace, *flags: str) -> dict[str, str]:
    values = {flag: getattr(args, flag[2:].replace("-", "_")) for flag in flags}
    return {flag: str(value) for flag, value in values.items() if value}
