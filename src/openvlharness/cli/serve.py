"""The server commands: `ovl ui` and `ovl serve ...`."""

from __future__ import annotations

import argparse
import asyncio
import importlib.util
import os
import shlex
import signal
import sys
import tempfile
import threading
import webbrowser
from pathlib import Path

from openvlharness.backends.web.publishers import UPLOAD_DIR_ENV_VAR, UploadFolder
from openvlharness.base.errors import InputError, MissingExtraError, UnavailableError
from openvlharness.cli.options import (
    COUNT,
    FLAG,
    add_shared_options,
    add_solver_options,
    config_from_args,
    overrides_from_args,
)
from openvlharness.config.validation import TOKEN_VARIABLE
from openvlharness.context import Context
from openvlharness.runtime import Runtime
from openvlharness.services.access import LOOPBACK, ListenAddress, can_identify_peers, new_token
from openvlharness.services.image_host import IMAGE_HOST_PORT, create_image_host_app
from openvlharness.services.serving import limit_malloc_arenas, run_server
from openvlharness.services.worker import (
    WORKER_KINDS,
    build_worker,
    create_worker_app,
    resolve_worker_name,
)
from openvlharness.trajectory.events import TrajectoryEvent

UI_PORT = 8131
API_PORT = 8121
WORKER_OPTIONS = ("model", "device", "threshold", "postprocessing", "local_files_only")


def add_server_options(parser: argparse.ArgumentParser, port: int | str) -> None:
    """Add `--host`, `--port`, `--token` and `--no-token`. `port` is or describes the default."""
    add_exclusive = _add_address_options(parser, port).add_mutually_exclusive_group().add_argument
    add_exclusive(
        "--token",
        help=f"the bearer token that callers must send (default: {TOKEN_VARIABLE}, which is "
        "safer, since other accounts can read a command line)",
    )
    add_exclusive("--no-token", **FLAG, help="let anyone in, even from other machines")


def _add_address_options(
    parser: argparse.ArgumentParser, port: int | str
) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("server")
    group.add_argument("--host", help=f"the address to listen on (default: {LOOPBACK})")
    _add_port_option(group, port)
    return group


def _add_port_option(group: argparse._ActionsContainer, default: int | str) -> None:
    group.add_argument(
        "--port",
        metavar="N",
        type=_parse_port,
        default=default if isinstance(default, int) else None,
        help=f"the port to listen on; 0 picks a free one (default: {default})",
    )


def _parse_port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) <= 65535):
        raise argparse.ArgumentTypeError("expected a number from 0 to 65535")
    return int(text)


def listen_address(args: argparse.Namespace, host: str = LOOPBACK, port: int = 0) -> ListenAddress:
    """Read the options of `add_server_options`. `host` and `port` are the defaults."""
    token = "" if args.no_token else args.token or os.environ.get(TOKEN_VARIABLE, "")
    port = port if args.port is None else args.port
    return ListenAddress(args.host or host, port, token.strip(), args.no_token)


def add_ui_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The solver and team options are the page's initial settings.\n\n"
        "example:\n  ovl ui --model openai/gpt-5.5"
    )
    add = parser.add_argument
    _add_address_options(parser, UI_PORT)
    add("--no-browser", **FLAG, help="print the address, but do not open it")
    add(
        "--work-dir",
        metavar="DIR",
        type=Path,
        help="the directory of runs and optimizer jobs (default: evaluation.work_dir, or outputs)",
    )
    add_solver_options(parser)


def ui_command(args: argparse.Namespace) -> int:
    from openvlharness.services.ui.app import create_ui_app
    from openvlharness.services.ui.solvers import SolverFactory

    if args.work_dir and not args.work_dir.expanduser().is_dir():
        raise InputError(f"{args.work_dir}: no such directory; --work-dir is where the runs are")
    runtime = Runtime()
    solvers = SolverFactory(args.config, overrides_from_args(args), runtime)
    app = create_ui_app(solvers, args.work_dir or Path(solvers.config.evaluation.work_dir))
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or new_token()
    address = ListenAddress(args.host or LOOPBACK, args.port, token, for_browser=True)
    with tempfile.TemporaryDirectory(prefix="ovl-ui-") as folder:

        def ready(url: str) -> None:
            if not args.no_browser:  # in a thread: some browsers return only when they are closed
                launch_url = _launch_url(url, address, Path(folder))
                threading.Thread(target=webbrowser.open, args=(launch_url,), daemon=True).start()

        return run_server(app, address, "ui", runtime, on_ready=ready)


def _launch_url(url: str, address: ListenAddress, private_folder: Path) -> str:
    """The URL to pass to the browser, without the token: every account can read a command line.

    Where the server cannot identify the caller's account, it is a private file that redirects to
    the URL with the token.
    """
    if can_identify_peers():
        return url
    redirect = f'<meta http-equiv="refresh" content="0;url={address.with_token_in(url)}">'
    (page := private_folder / "open.html").write_text(f"<!doctype html>{redirect}", "utf-8")
    return page.as_uri()


def add_serve_api_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_options(parser, "--max-seconds", "--max-total-tokens")
    parser.add_argument(
        "--concurrency",
        **COUNT,
        default=16,
        help="the number of questions to work on concurrently; 64 more may queue (default: 16)",
    )
    add_solver_options(parser)
    add_server_options(parser, API_PORT)


def serve_api_command(args: argparse.Namespace) -> int:
    from openvlharness.builders.solver import build_solver
    from openvlharness.cli.steps import StepPrinter
    from openvlharness.services.chat_api import create_chat_app

    address = listen_address(args)
    limits = {"max_seconds": args.max_seconds, "max_total_tokens": args.max_total_tokens}
    agent = build_solver(config_from_args(args, **limits))
    for reason in agent.disabled_tools.values():
        print(f"Off: {reason}", file=sys.stderr)
    for warning in agent.warnings:
        print(warning, file=sys.stderr)

    async def prepare() -> None:
        """Fail at start-up on a configuration error, but not on an outage, which may pass."""
        context = agent.new_context()
        with StepPrinter() as steps:
            context.trajectory.follow(steps.on_event)
            try:
                await agent.layout(context)
            except UnavailableError as error:
                context.degrade("model_unavailable", str(error))

    app = create_chat_app(agent, agent.new_context, args.concurrency)
    return run_server(app, address, "api", agent.runtime, prepare)


def add_serve_mcp_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It uses stdin and stdout. A model is needed only to code and to summarise."
    parser.add_argument(
        "--folder",
        metavar="DIR",
        type=Path,
        action="append",
        default=[],
        help="a directory whose files the client may load; may be repeated (default: none)",
    )
    add_solver_options(parser)


def serve_mcp_command(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("mcp") is None:
        raise MissingExtraError("ovl serve mcp", "mcp")
    from openvlharness.builders.solver import create_context
    from openvlharness.builders.tools import build_standalone_tools
    from openvlharness.services.mcp_server import McpSession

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
        raise InputError(f"{missing[0]}: no such directory")
    config = config_from_args(args, strategy="tools")
    if config.team.topology:
        print("Off: the configuration's team, since the MCP client is the agent", file=sys.stderr)
    with Runtime() as runtime:
        tools, disabled_tools = build_standalone_tools(config, runtime)
        for reason in disabled_tools.values():
            print(f"Off: {reason}", file=sys.stderr)
        memory = create_context(config, runtime.pixel_cache).memory
        session = McpSession(tools, memory, runtime, folders)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        # After a signal, `asyncio.run` would wait for the thread that is blocked on stdin.
        loop = asyncio.new_event_loop()
        loop.run_until_complete(session.serve_stdio())
        loop.close()
    return 0


def add_serve_router_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", help="the agent's YAML configuration, or a preset's name")
    add("--tools", metavar="A,B", help="the tools to serve (default: the configuration's)")
    add("--model", metavar="NAME", help="the model that writes code and summarises")
    add("--base-url", metavar="URL", help="that model's server; its key is MODEL_API_KEY")
    add_shared_options(parser, "--cache")
    add_server_options(parser, "services.server.port, or 8101")


def serve_router_command(args: argparse.Namespace) -> int:
    from openvlharness.services.router import create_router_app
    from openvlharness.services.router_tools import build_served_tools

    limit_malloc_arenas()
    config, runtime = config_from_args(args), Runtime()
    address = listen_address(args, config.services.server.host, config.services.server.port)
    served_tools, disabled_tools = build_served_tools(config, runtime)
    for key, reason in disabled_tools.items():
        print(f"{key} is off: {reason}", file=sys.stderr)
    return run_server(create_router_app(config, served_tools), address, "router", runtime)


def add_serve_worker_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", help=f"the worker to run: {', '.join(WORKER_KINDS)}")
    add("--model", metavar="NAME", help="a Hugging Face model or a directory of other weights")
    add("--device", help="where the model runs: cpu, mps, cuda or cuda:N (default: the fastest)")
    add("--threshold", metavar="X", type=float, help="the minimum confidence score of a detection")
    add(
        "--postprocessing",
        choices=("paper", "standard"),
        help="for sam3: score masks as OpenVLHarness does (the default), or as SAM 3 does",
    )
    add(
        "--local-files-only",
        action="store_const",
        const=True,
        help="for pi3 and mapanything: download nothing",
    )
    add_server_options(parser, "8084 to 8088, by worker")


def serve_worker_command(args: argparse.Namespace) -> int:

    name, runtime = resolve_worker_name(args.name), Runtime()
    address = listen_address(args, port=WORKER_KINDS[name].port)
    options = {key: value for key in WORKER_OPTIONS if (value := getattr(args, key)) is not None}
    worker, context = build_worker(name, options, runtime), Context()
    announced: set[str] = set()

    def announce(event: TrajectoryEvent) -> None:
        """Print each download or loading task once."""
        if event.body.type == "progress" and event.body.task not in announced:
            announced.add(event.body.task)
            print(event.body.task, file=sys.stderr, flush=True)

    context.trajectory.follow(announce)
    app = create_worker_app(worker)
    return run_server(app, address, f"{name} worker", runtime, lambda: worker.warm_up(context))


def add_serve_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "example:\n  ovl serve model gemma-4-31b "
        "'vllm serve google/gemma-4-31B-it --served-model-name {name} --host {host} --port {port}'"
    )
    add = parser.add_argument
    add("name", metavar="NAME", help="the name that the model is served under")
    add(
        "command",
        metavar="COMMAND",
        help="the server's command, run without a shell; {name}, {host} and {port} are filled in",
    )
    add(
        "--list",
        metavar="FILE",
        default="serve.json",
        help="the server list, which many servers can share (default: serve.json)",
    )
    add("--host", default=LOOPBACK, help="the address that clients are given (default: 127.0.0.1)")
    add("--port", metavar="N", type=int, default=0, help="the server's port (default: a free one)")
    add("--no-token", **FLAG, help="add no key and no proxy, for a shared server")


def serve_model_command(args: argparse.Namespace) -> int:
    from openvlharness.services.model_process import ModelServerProcess, free_port

    try:
        command = shlex.split(args.command, posix=os.name != "nt")
    except ValueError as error:
        raise InputError(f"the command cannot be read: {str(error).lower()}") from None
    if not command or not (args.port or "{port}" in args.command):
        raise InputError("put {port} in the command, or say with --port which one it listens on")
    if args.host in ("", "0.0.0.0", "::"):
        raise InputError("--host is what clients are told; give this machine's name or address")
    port = free_port(args.host, args.port)
    server = ModelServerProcess(args.name, Path(args.list), args.host, port, args.no_token)
    return server.run(command)


def add_serve_image_host_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dir",
        metavar="DIR",
        help=f"the directory of published images "
        f"(default: {UPLOAD_DIR_ENV_VAR}, or a temporary directory)",
    )
    _add_address_options(parser, IMAGE_HOST_PORT)
    parser.set_defaults(token=None, no_token=True)  # a search engine cannot send a token


def serve_image_host_command(args: argparse.Namespace) -> int:
    app = create_image_host_app(UploadFolder(args.dir))
    return run_server(app, listen_address(args), "image host")
