"""`ovl serve router`."""

from __future__ import annotations

import argparse
import sys

from openvlharness.cli.solver_options import add_cache_option
from openvlharness.services.intake import share_one_heap
from openvlharness.services.serving import Address, add_server_options, run_server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", help="the agent's YAML configuration, or a preset's name")
    add("--tools", metavar="A,B", help="the tools to serve (default: the configuration's)")
    add("--model", metavar="NAME", help="the model that writes code and summarises")
    add("--base-url", metavar="URL", help="that model's server; its key is MODEL_API_KEY")
    add_cache_option(add)
    add_server_options(parser)


def run(args: argparse.Namespace) -> int:
    from openvlharness.config.load import load_config
    from openvlharness.config.options import Options, tool_names
    from openvlharness.runtime import Runtime
    from openvlharness.services.router.app import router_app
    from openvlharness.services.router.stations import wire_stations

    share_one_heap()
    tools = None if args.tools is None else tool_names(args.tools)
    options = Options(args.model, args.base_url, tools=tools, cache=args.cache)
    config, runtime = load_config(args.config, options), Runtime()
    address = Address.from_args(args, config.services.server.host, config.services.server.port)
    stations, off = wire_stations(config, runtime)
    for key, reason in off.items():
        print(f"{key} is off: {reason}", file=sys.stderr)
    return run_server(router_app(config, stations), address, "router", runtime)
