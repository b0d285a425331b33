"""`ovl serve model`."""

from __future__ import annotations

import argparse
import os
import shlex
from pathlib import Path

from openvlharness.base.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "example:\n  ovl serve model gemma-4-31b "
        "'vllm serve google/gemma-4-31B-it --served-model-name {name} --host {host} --port {port}'"
    )
    add = parser.add_argument
    add("name", metavar="NAME", help="the name that the model is served under")
    add(
        "command", metavar="COMMAND", help="what starts it; {name}, {host} and {port} are filled in"
    )
    add("--list", metavar="FILE", default="serve.json", help="the list (default: serve.json)")
    add("--host", default="127.0.0.1", help="its address, as clients reach it (default: 127.0.0.1)")
    add("--port", metavar="N", type=int, default=0, help="its port (default: a free one)")
    add(
        "--no-token",
        action="store_true",
        help="add no key and no proxy, for a shared server",
    )


def run(args: argparse.Namespace) -> int:
    from openvlharness.services.listed_model import ListedModel, free_port

    try:
        command = shlex.split(args.command, posix=os.name != "nt")
    except ValueError as error:
        raise InputError(f"the command cannot be read: {str(error).lower()}") from None
    if not command or not (args.port or "{port}" in args.command):
        raise InputError("put {port} in the command, or say with --port which one it listens on")
    if args.host in ("", "0.0.0.0", "::"):
        raise InputError("--host is what clients are told; give this machine's name or address")
    port = free_port(args.host, args.port)
    return ListedModel(args.name, Path(args.list), args.host, port, args.no_token).run(command)
