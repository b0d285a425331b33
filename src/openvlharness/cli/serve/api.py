"""`ovl serve api`."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace

from openvlharness.base.errors import UnavailableError
from openvlharness.cli.solver_options import add_solver_options, positive, solver_options
from openvlharness.services.serving import Address, add_server_options, run_server

PORT = 8121


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--max-seconds", metavar="N", type=positive(float), help="answer within about N seconds")
    add("--max-total-tokens", metavar="N", type=positive(int), help="about N tokens a question")
    add(
        "--concurrency",
        metavar="N",
        type=positive(int),
        default=16,
        help="questions to work on at once; more wait in line (default: 16)",
    )
    add_solver_options(parser)
    add_server_options(parser, PORT)


def run(args: argparse.Namespace) -> int:
    from openvlharness.bootstrap.solver import wire_solver
    from openvlharness.cli.steps import Steps
    from openvlharness.config.load import load_config
    from openvlharness.services.api.server import chat_application

    address = Address.from_args(args)
    caps = {"max_seconds": args.max_seconds, "max_total_tokens": args.max_total_tokens}
    agent = wire_solver(load_config(args.config, replace(solver_options(args), **caps)))
    for reason in agent.tools_off.values():
        print(f"Off: {reason}", file=sys.stderr)
    for warning in agent.warnings:
        print(warning, file=sys.stderr)

    async def prepare() -> None:
        """A mistake in the set-up shows now. An outage may be over by the first request."""
        context = agent.new_context()
        with Steps() as steps:
            context.trajectory.follow(steps.show)
            try:
                await agent.layout(context)
            except UnavailableError as error:
                context.degrade("model_unavailable", str(error))

    app = chat_application(agent, agent.new_context, args.concurrency)
    return run_server(app, address, "api", agent.runtime, prepare)
