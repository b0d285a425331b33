"""The `ovl` entry point: dispatches to a subcommand, and turns its errors into one line and an exit
status.
"""

from __future__ import annotations

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import NoReturn

from openvlharness.base.errors import InputError, OvlError
from openvlharness.base.files import describe_os_error
from openvlharness.base.text import did_you_mean
from openvlharness.base.version import __version__
from openvlharness.cli.output import print_error

# Command name -> (module, description). The module is imported only when the command is used. For
# `serve api` it defines `add_serve_api_arguments(parser)` and `serve_api_command(args) -> int`.
COMMANDS = {
    "ask": ("cli.ask", "Answer a question about images, documents or videos, with evidence."),
    "chat": ("cli.chat", "Hold a conversation about some files, one question a line."),
    "read": ("cli.read", "Print the text of images, documents or speech, with no language model."),
    "extract": ("cli.extract", "Extract the same fields from many files into a table."),
    "find": ("cli.find", "Find and count objects or printed words, by name or by example."),
    "track": ("cli.track", "List the individuals in a video, with when each came and went."),
    "ui": ("cli.serve", "Open a web page to ask, watch the evidence arrive, and explore runs."),
    "eval": ("cli.evaluate", "Run and score benchmarks or your own files."),
    "compare": ("cli.evaluate", "Compare runs on the same rows: differences, intervals and cost."),
    "score": ("cli.evaluate", "Score a file of predictions that were made elsewhere."),
    "sweep": ("cli.evaluate", "Run a grid of datasets and teams, and plot score against tokens."),
    "optimize run": ("cli.optimize", "Improve a solver's prompts, and test whether that worked."),
    "optimize aggregate": ("cli.optimize", "Aggregate optimizer jobs over their seeds."),
    "draft-prompts": ("cli.optimize", "Have a model write a team's role prompts for a new task."),
    "list": ("cli.listing", "List the models, tools, presets, benchmarks and optimizers."),
    "doctor": ("cli.doctor", "Check everything that a setup uses, and say how to fix what fails."),
    "fetch": ("cli.doctor", "Download what a setup needs, for a machine that will be offline."),
    "serve api": ("cli.serve", "Serve an agent as an OpenAI-compatible chat endpoint."),
    "serve mcp": ("cli.serve", "Serve the tools and their memory over MCP."),
    "serve router": ("cli.serve", "Serve the tools' backends to agents on other machines."),
    "serve worker": ("cli.serve", "Serve one vision model over HTTP."),
    "serve model": ("cli.serve", "Run a model's server, and list it in a serve.json."),
    "serve image-host": ("cli.serve", "Serve the images that image search publishes."),
    "compat promptbench": ("compat.promptbench", "Run with MAS-PromptBench's flags and variables."),
    "compat spatialclaw": ("compat.spatialclaw", "Run with SpatialClaw's flags and files."),
}
EXIT_INTERRUPTED = 130


class CommandParser(argparse.ArgumentParser):
    """An argument parser that raises `InputError` for wrong usage and suggests the nearest flag.

    Abbreviated flags are disabled, because adding a flag would change what an abbreviation means.
    """

    def __init__(self, prog: str, description: str) -> None:
        super().__init__(
            prog,
            description=description,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: --"):
            flag = message.split()[2].partition("=")[0]
            hint = did_you_mean(flag, self._option_string_actions)
            raise InputError(f"there is no option {flag}; {hint}")
        raise InputError(f"{message}; see {self.prog} --help")


def main(*command: str) -> NoReturn:
    """Run the command line and exit. `command` is put before the process's own arguments."""
    # Importing torch and transformers creates a million objects, which the garbage collector would
    # scan repeatedly. And a model's thread waits for the GIL after every tensor operation.
    gc.set_threshold(100_000)
    sys.setswitchinterval(0.0005)
    status = run([*command, *sys.argv[1:]])
    gc.freeze()
    # A thread that is loading weights cannot be stopped, so do not wait for it.
    if status == EXIT_INTERRUPTED:
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def published_eval() -> NoReturn:
    """Entry point of `openvlharness-eval`: `ovl eval` with a paper preset as default solver."""
    main("eval", "--default-config", "qwen3_8b_paper")


def run(argv: Sequence[str]) -> int:
    """Run one command and return its exit status. Expected errors are printed, not raised."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows knows only its code page
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(argv)
        sys.stdout.flush()
        return status
    except OvlError as error:
        print_error(str(error))
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print_error("stopped")
        return EXIT_INTERRUPTED
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        print_error(describe_os_error(error))
        return 1


def command_parser(name: str) -> CommandParser:
    """Build the parser of a command in `COMMANDS`. Its `run` default is the command's function."""
    module, description = COMMANDS[name]
    parser = CommandParser(f"ovl {name}", description)
    command = import_module(f"openvlharness.{module}")
    stem = name.replace(" ", "_").replace("-", "_")
    getattr(command, f"add_{stem}_arguments")(parser)
    parser.set_defaults(run=getattr(command, f"{stem}_command"))
    return parser


def _dispatch(argv: Sequence[str], group: str = "") -> int:
    """Run the command in `argv`, or print help. `group` is the prefix read so far, as "serve "."""
    commands = {n.removeprefix(group): t for n, (_, t) in COMMANDS.items() if n.startswith(group)}
    if argv and argv[0] in commands:
        return _run_command(group + argv[0], argv[1:])
    if argv and any(name.startswith(f"{argv[0]} ") for name in commands):
        return _dispatch(argv[1:], f"{group}{argv[0]} ")
    if argv and not argv[0].startswith("-"):
        hint = did_you_mean(group + argv[0], [group + name for name in commands])
        raise InputError(f"there is no command '{group}{argv[0]}'; {hint}")
    parser = CommandParser(
        "ovl", "Turn any multimodal model into a visual reasoner that shows its work."
    )
    parser.usage = f"ovl {group}COMMAND [options]"
    width = max(map(len, commands)) + 2
    lines = (f"  {name:{width}}{text}" for name, text in commands.items())
    parser.epilog = "\n".join(["commands:", *lines])
    parser.add_argument("--version", action="version", version=f"ovl {__version__}")
    parser.parse_args(argv)
    parser.print_help(sys.stderr)
    return 2


def _run_command(name: str, argv: Sequence[str]) -> int:
    """Parse a command's arguments, and run it with the allowed variables of `.env` set."""
    args = command_parser(name).parse_intermixed_args(argv)
    # Imported after parsing, so that --help does not wait for pydantic.
    from openvlharness.config.dotenv import dotenv_loaded
    from openvlharness.config.validation import KEY_VARIABLE, SERVER_KEY_VARIABLES, TOKEN_VARIABLE

    server_tokens = [TOKEN_VARIABLE] if name.startswith(("serve ", "ui")) else []
    if name == "serve model":
        server_tokens += [KEY_VARIABLE, *SERVER_KEY_VARIABLES]
    with dotenv_loaded(partial(print_error, max_chars=4000), own_tokens=server_tokens):
        return int(args.run(args))
