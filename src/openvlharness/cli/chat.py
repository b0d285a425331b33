"""`ovl chat`: a conversation in the terminal, kept with the web UI's chats."""

from __future__ import annotations

import argparse
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from openvlharness.base.errors import InputError
from openvlharness.base.files import open_input_file
from openvlharness.base.text import one_line, strip_control_characters
from openvlharness.cli.options import (
    FLAG,
    add_solver_options,
    config_from_args,
)

if TYPE_CHECKING:
    from openvlharness.api.reasoner import Reasoner
    from openvlharness.cli.steps import StepPrinter
    from openvlharness.services.chats.store import HistoryStore, StoredFile
    from openvlharness.services.chats.stored_chat import StoredChat
    from openvlharness.trajectory.events import TrajectoryEvent

HELP = "Ask a question. /add FILE adds a file, Ctrl-C stops a question, and Ctrl-D or /quit ends."


def add_chat_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ovl chat [MEDIA ...] [options]"
    parser.epilog = f"{HELP}\n\nexample:\n  ovl chat examples/lease.pdf"
    add = parser.add_argument
    add("media", nargs="*", metavar="MEDIA", help="images, PDFs, videos, sound files or folders")
    add("-c", "--continue", dest="resume", **FLAG, help="go on with the latest chat")
    add("--id", help="go on with this chat; its id is in the web page's address")
    add("-q", "--quiet", **FLAG, help="show warnings and errors, but not the steps")
    add_solver_options(parser)


def chat_command(args: argparse.Namespace) -> int:
    from openvlharness.builders.solver import build_solver
    from openvlharness.services.chats.store import HistoryStore
    from openvlharness.services.chats.stored_chat import list_chats

    with build_solver(config_from_args(args)) as agent, closing(HistoryStore()) as store:
        chat = TerminalChat(agent, store, args.quiet)
        if args.resume and not (args.id or (latest := list_chats(store, "", 1))):
            raise InputError("there is no chat to continue")
        if args.id or args.resume:
            chat.open(args.id or latest[0]["id"])
        chat.add_files(args.media)
        try:
            return chat.run()
        finally:
            if chat.stored:
                agent.runtime.run(chat.stored.close())


@dataclass
class TerminalChat:
    """The loop that reads questions from a terminal or a pipe, and prints their answers."""

    agent: Reasoner
    store: HistoryStore
    quiet: bool
    stored: StoredChat | None = None
    _files: list[StoredFile] = field(default_factory=list)
    """The files that go with the next question."""
    _steps: StepPrinter | None = None

    def open(self, id: str) -> None:
        from openvlharness.services.chats.stored_chat import StoredChat

        self.stored = StoredChat(self.store, id, self.agent.runtime.pixel_cache)
        self.stored.trajectories[0].follow(self._print_step)

    def add_files(self, names: Sequence[str]) -> None:
        from openvlharness.media.folders import expand_folder

        notices: list[str] = []
        for source in [each for name in names for each in expand_folder(name, notices)]:
            path = Path(str(source)).expanduser()
            with open_input_file(path) as original, self.store.new_file(path.name) as file:
                with file.path.open("wb") as copy:
                    shutil.copyfileobj(original, copy)
                self._files.append(self.store.keep_file(file, self.agent.runtime.pixel_cache))
            self._say(f"Added {file.name} ({self._files[-1].detail})")
        for notice in notices:
            print(notice, file=sys.stderr)

    def run(self) -> int:
        """Answer each line. From a pipe, bad input or Ctrl-C ends it, and a failure gives 1."""
        failed, is_terminal = False, sys.stdin.isatty()
        for line in map(str.strip, self._typed_lines() if is_terminal else sys.stdin):
            command, _, rest = (line := line.removeprefix("\ufeff")).partition(" ")
            try:
                if command in ("/quit", "/exit"):
                    break
                if command == "/add":
                    self.add_files(_split_paths(rest))
                elif command == "/help":
                    print(HELP, file=sys.stderr)
                elif line:
                    failed |= not self._ask(line)
            except (InputError, KeyboardInterrupt) as error:
                if not is_terminal:
                    raise
                print(str(error) or "Stopped. Its files were left out.", file=sys.stderr)
        return int(failed and not is_terminal)

    def _typed_lines(self) -> Iterator[str]:
        turns = self.stored.turns() if self.stored else []
        with suppress(ImportError):  # Windows has none, and its console edits lines itself
            import readline

            for turn in turns:
                readline.add_history(one_line(turn.text, 1000))
        for turn in turns[-3:]:
            self._say(f"> {one_line(turn.text)}\n{one_line(turn.reply or '(no answer)', 400)}")
        self._say(HELP)
        while True:
            try:
                yield input("> ")
            except KeyboardInterrupt:
                print(file=sys.stderr)
            except EOFError:
                print(file=sys.stderr)
                return

    def _ask(self, text: str) -> bool:
        """Print a question's answer, and return whether there was one."""
        from openvlharness.cli.steps import StepPrinter
        from openvlharness.services.chats.stored_chat import StoredChat

        if self.stored is None:
            self.open(StoredChat.create(self.store, text, 1, self.agent.runtime.pixel_cache).id)
        elif self.stored.is_stale:
            self.agent.runtime.run(self.stored.close())
            self.open(self.stored.id)
        assert self.stored is not None
        if len(self.stored.trajectories) > 1:
            raise InputError("this chat compares two solvers; continue it on the web page")
        files, self._files = self._files, []
        try:
            with self.stored.lock(), StepPrinter(quiet=self.quiet) as self._steps:
                self.stored.add_turn(text, files)
                answer = self.agent.runtime.run(self.stored.answer(0, self.agent))
        finally:
            self._steps = None
        if answer.status in ("unavailable", "rejected"):
            self._files = files  # for asking again
        if answer.text or answer.basis == "not_found":
            print(strip_control_characters(answer.text or answer.error or ""), flush=True)
            return True
        print(f"ovl: {answer.error}", file=sys.stderr)
        return False

    def _print_step(self, event: TrajectoryEvent) -> None:
        if self._steps:
            self._steps.on_event(event)

    def _say(self, text: str) -> None:
        if not self.quiet:
            print(strip_control_characters(text), file=sys.stderr)


def _split_paths(text: str) -> list[str]:
    """Read one path as it is typed, or several as a shell or a dropped file gives them."""
    if not (text := text.strip()):
        raise InputError("name a file after /add")
    with suppress(ValueError, OSError):
        if not Path(text).expanduser().exists():
            return shlex.split(text) if sys.platform != "win32" else [text.strip('"')]
    return [text]
