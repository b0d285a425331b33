"""`ovl serve mcp`."""

from __future__ import annotations

import argparse
import asyncio
import importlib.util
import signal
import sys
from dataclasses import replace
from pathlib import Path

from openvlharness.base.errors import InputError, MissingExtraError
from openvlharness.cli.solver_options import add_solver_options, solver_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It speaks on stdin and stdout. A model is needed only to code and to summarise."
    )
    parser.add_argument(
        "--folder",
        metavar="DIR",
        type=Path,
        action="append",
        default=[],
        help="a folder whose pictures the client may load; may be repeated (default: none)",
    )
    add_solver_options(parser)


def run(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("mcp") is None:
        raise MissingExtraError("ovl serve mcp", "mcp")
    from openvlharness.bootstrap.agent import fresh_context
    from openvlharness.bootstrap.agentless import wire_tools_alone
    from openvlharness.config.load import load_config
    from openvlharness.runtime import Runtime
    from openvlharness.services.mcp.server import Session

    if args.strategy:
        raise InputError("the MCP client picks the tools; leave --strategy out")
    for option in ("topology", "team_size", "communication", "prompts"):
        if getattr(args, option) not in (None, "none"):
            raise InputError(
                "the MCP client is the agent, so this server has no team or prompts; "
                f"leave --{option.replace('_', '-')} out, or use ovl serve api"
            )
    folders = [folder.expanduser() for folder in args.folder]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise InputError(f"{missing[0]}: no such folder")
    config = load_config(args.config, replace(solver_options(args), strategy="tools"))
    if config.team.topology:
        print("Off: the configuration's team, since the MCP client is the agent", file=sys.stderr)
    with Runtime() as runtime:
        tools, off = wire_tools_alone(config, runtime)
        for reason in off.values():
            print(f"Off: {reason}", file=sys.stderr)
        session = Session(tools, fresh_context(config, runtime.pixels).memory, runtime, folders)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        # After a signal, `asyncio.run` would wait for the thread that is blocked on stdin.
        loop = asyncio.new_event_loop()
        loop.run_until_complete(session.serve_stdio())
        loop.close()
    return 0
