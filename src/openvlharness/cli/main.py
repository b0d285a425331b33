"""Finding the subcommand, and turning its failures into one line and an exit status."""

from __future__ import annotations

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from openvlharness.base.errors import InputError, OvlError
from openvlharness.base.files import describe_os_error
from openvlharness.base.text import did_you_mean, one_line
from openvlharness.base.version import __version__
from openvlharness.config.dotenv import dotenv_loaded
from openvlharness.config.validation import KEY_VARIABLE, SERVER_KEY_VARIABLES, TOKEN_VARIABLE

# Command name -> (module, description). The module is imported only when the command is used. For
# `serve api` it defines `add_serve_api_arguments(parser)` and `serve_api_command(args) -> int`.
COMMANDS = {
    "ask": ("cli.ask", "Answer a question about pictures or documents, and show the evidence."),
    "ui": ("cli.serve", "Open a web page to ask, watch the evidence arrive, and explore runs."),
    "eval": ("cli.evaluate", "Run and score benchmarks or your own files."),
    "compare": ("cli.evaluate", "Compare runs on the same rows: differences, intervals and cost."),
    "score": ("cli.evaluate", "Score a file of predictions that were made anywhere."),
    "sweep": ("cli.evaluate", "Run a grid of data sets and teams, and plot score against tokens."),
    "optimize run": ("cli.optimize", "Improve a solver's prompts, and test whether that worked."),
    "optimize aggregate": ("cli.optimize", "Sum up optimizer jobs over their seeds."),
    "draft-prompts": ("cli.optimize", "Have a model write a team's role prompts for a new task."),
    "list": ("cli.listing", "List the models, tools, presets, benchmarks and optimizers."),
    "doctor": (
        "cli.doctor",
        "Probe everything that a set-up uses, and say how to mend what fails.",
    ),
    "fetch": ("cli.doctor", "Download what a set-up needs, for a machine that will be offline."),
    "compat promptbench": ("compat.promptbench", "Take MAS-PromptBench's flags and variables."),
    "serve router": ("cli.serve", "Serve the tools' backends to agents on other machines."),
    "serve worker": ("cli.serve", "Serve one vision model under its worker contract."),
    "serve image-host": ("cli.serve", "Serve the pictures that image search publishes."),
    "serve api": ("cli.serve", "Serve an agent as an OpenAI-compatible chat endpoint."),
    "serve mcp": ("cli.serve", "Serve the tools and their memory over MCP."),
    "serve model": ("cli.serve", "Run a model's server, and list it in a serve.json."),
    "compat spatialclaw": ("compat.spatialclaw", "Run with SpatialClaw's flags and files."),
}
EXIT_INTERRUPTED = 130


class CommandParser(argparse.ArgumentParser):
    """Abbreviated flags are off: a later flag would change what one means."""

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
            raise InputError(
                f"there is no option {flag}; {did_you_mean(flag, self._option_string_actions)}"
            )
        raise InputError(f"{message}; see {self.prog} --help")


def main(*command: str) -> NoReturn:
    """`command` goes before the process's arguments, for the `python -m` forms of servers."""
    # Importing torch and transformers makes a million objects, which the collector would go
    # through again and again. And a model's thread waits for the interpreter at every operation.
    gc.set_threshold(100_000)
    sys.setswitchinterval(0.0005)
    status = run([*command, *sys.argv[1:]])
    gc.freeze()
    if (
        status == EXIT_INTERRUPTED
    ):  # a thread that is loading weights cannot be stopped, so do not wait
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def published_eval() -> NoReturn:
    """`openvlharness-eval`, whose default solver is a paper preset."""
    main("eval", "--default-config", "qwen3_8b_paper")


def run(argv: Sequence[str]) -> int:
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


def print_error(message: str) -> None:
    print(f"ovl: {one_line(message, 1000)}", file=sys.stderr)


def _own_tokens(command: str) -> tuple[str, ...]:
    """The variables whose values let a caller into the server that `command` starts."""
    if command == "serve model":
        return TOKEN_VARIABLE, KEY_VARIABLE, *SERVER_KEY_VARIABLES
    return (TOKEN_VARIABLE,) if command.startswith(("serve ", "ui")) else ()


def _notify(message: str) -> None:
    print(f"ovl: {one_line(message, 4000)}", file=sys.stderr)


def command_parser(name: str) -> CommandParser:
    module, description = COMMANDS[name]
    parser = CommandParser(f"ovl {name}", description)
    command = import_module(f"openvlharness.{module}")
    stem = name.replace(" ", "_").replace("-", "_")
    getattr(command, f"add_{stem}_arguments")(parser)
    parser.set_defaults(run=getattr(command, f"{stem}_command"))
    return parser


def _dispatch(argv: Sequence[str], group: str = "") -> int:
    """`group` is the words read so far, as in "serve "."""
    inside = {n.removeprefix(group): t for n, (_, t) in COMMANDS.items() if n.startswith(group)}
    if argv and argv[0] in inside:
        command = group + argv[0]
        args = command_parser(command).parse_intermixed_args(argv[1:])
        with dotenv_loaded(_notify, own_tokens=_own_tokens(command)):
            return int(args.run(args))
    if argv and any(name.startswith(f"{argv[0]} ") for name in inside):
        return _dispatch(argv[1:], f"{group}{argv[0]} ")
    if argv and not argv[0].startswith("-"):
        known = [group + name for name in inside]
        raise InputError(
            f"there is no command '{group}{argv[0]}'; {did_you_mean(group + argv[0], known)}"
        )
    parser = CommandParser(
        "ovl", "Turn any multimodal model into a visual reasoner that shows its work."
    )
    parser.usage = f"ovl {group}COMMAND [options]"
    width = max(map(len, inside)) + 2
    parser.epilog = "commands:\n" + "\n".join(f"  {n:{width}}{text}" for n, text in inside.items())
    parser.add_argument("--version", action="version", version=f"ovl {__version__}")
    parser.parse_args(argv)
    parser.print_help(sys.stderr)
    return 2
