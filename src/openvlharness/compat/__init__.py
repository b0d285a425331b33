"""`ovl compat`: runs SpatialClaw's and MAS-PromptBench's command lines as native commands."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from collections.abc import Mapping, Sequence

from openvlharness.cli import main


def add_print_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--print-only", action="store_true", help="print the native command, and do not run it"
    )


def run_native(
    argv: Sequence[str], args: argparse.Namespace, variables: Mapping[str, str] | None = None
) -> int:
    """Print the native command `ovl ARGV`, and run it unless `--print-only` was given.

    `variables` are set for the command. They and `argv` are printed, so they must hold no key.
    """
    assignments = [f"{name}={shlex.quote(value)}" for name, value in (variables or {}).items()]
    command = " ".join([*assignments, shlex.join(["ovl", *argv])])
    if args.print_only:
        print(command)
        return 0
    print(f"Running: {command}", file=sys.stderr, flush=True)
    os.environ.update(variables or {})
    return main.run(argv)
