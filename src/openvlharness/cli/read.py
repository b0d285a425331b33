"""`ovl read`: print the text of images, documents or speech, with no language model."""

from __future__ import annotations

import argparse
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from openvlharness.base.errors import InputError
from openvlharness.base.files import check_writable, write_atomically
from openvlharness.base.text import strip_control_characters, to_json
from openvlharness.cli.options import FLAG, add_shared_options, config_from_args
from openvlharness.cli.output import print_error

if TYPE_CHECKING:
    from openvlharness.api.reading import FileReader
    from openvlharness.context import Context
    from openvlharness.media.document import DocumentPage
    from openvlharness.media.sound import SpeechTranscript


def add_read_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ovl read FILE... [options]"
    parser.epilog = (
        "examples:\n  ovl read examples/lease.pdf --pages 4\n"
        "  ovl read scans/ --json --out scans.json\n  ovl read talk.mp4 --out talk.srt"
    )
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="images, PDFs, recordings, their URLs, or folders")
    add("--pages", metavar="1-3,7,10-", help="the pages to read of each PDF or TIFF (default: all)")
    add(
        "--json",
        **FLAG,
        help="print the pages' blocks, tables and fields with boxes, and speech with times",
    )
    add(
        "-o",
        "--out",
        metavar="FILE",
        type=Path,
        help="write to this file; .srt and .vtt give subtitles",
    )
    add("-q", "--quiet", **FLAG, help="show warnings and errors, but no progress")
    add_shared_options(parser, "--language", "--config", "--cache")


def read_command(args: argparse.Namespace) -> int:
    from openvlharness.api.reading import FileReader
    from openvlharness.builders.context import BuildContext
    from openvlharness.builders.models import ConfiguredModels
    from openvlharness.builders.tools import build_page_reader, build_speech_backend
    from openvlharness.cli.steps import StepPrinter
    from openvlharness.context import Context
    from openvlharness.runtime import Runtime

    if args.out:
        _check_output_path(args.out)
    config, job = config_from_args(args), _ReadJob(args)
    with Runtime() as runtime, StepPrinter(quiet=args.quiet) as steps:
        build = BuildContext(config, runtime, ConfiguredModels(config, runtime), {})
        reader = FileReader(partial(build_page_reader, build), partial(build_speech_backend, build))
        try:
            runtime.run(job.run(reader, Context(trajectory=steps.trajectory)))
        finally:  # the finished pages are kept, even if the command was stopped
            job.finish()
    return job.status


@dataclass
class _ReadJob:
    """One run of the command. Plain text for stdout is printed as each page is read."""

    args: argparse.Namespace
    status: int = 0
    _chunks: list[bytes] = field(default_factory=list)

    async def run(self, reader: FileReader, context: Context) -> None:
        from openvlharness.api.reading import list_sources

        sources = await list_sources(self.args.files, context)
        if self._subtitle_kind and len(sources) > 1:
            raise InputError(f"{self.args.out}: subtitles are of one recording")
        for source in sources:
            try:
                pages = reader.read(source, self.args.pages, context)
                await self._add_file(pages, context, is_only_file=len(sources) == 1)
            except InputError as error:  # a bad file does not stop the others
                print_error(str(error))
                self.status = 2

    async def _add_file(
        self,
        pages: AsyncIterator[DocumentPage | SpeechTranscript],
        context: Context,
        *,
        is_only_file: bool,
    ) -> None:
        from openvlharness.media.sound import SpeechTranscript

        has_text = has_unreadable = False
        async for page in pages:
            if isinstance(page, SpeechTranscript):
                if not page.segments:
                    context.degrade("no_text", f"{page.file}: no speech was heard")
                if self._subtitle_kind:
                    self._chunks.append(page.subtitles(self._subtitle_kind).encode())
                else:
                    self._add_page(page, "" if is_only_file else page.file)
                return
            if self._subtitle_kind:
                raise InputError(f"{page.image.file}: only a recording has subtitles")
            has_text |= bool(page.text)
            has_unreadable |= bool(page.unreadable)
            image = page.image.original
            is_only_page = image.pdf.file.page_count == 1 if image.pdf else not image.origin.page
            self._add_page(page, "" if is_only_file and is_only_page else image.name)
            if not self.args.quiet and (self.args.out or self.args.json or not sys.stdout.isatty()):
                context.note("read", f"Read {image.name} ({page.model})")
        if has_unreadable and not has_text:
            print_error(f"{image.file}: none of its text could be read")
            self.status = self.status or 1
        elif not has_text:
            context.degrade("no_text", f"{image.file}: no text was found")

    @property
    def _subtitle_kind(self) -> Literal["srt", "vtt"] | None:
        suffix = self.args.out.suffix.lower() if self.args.out else ""
        return "srt" if suffix == ".srt" else "vtt" if suffix == ".vtt" else None

    def _add_page(self, page: DocumentPage | SpeechTranscript, title: str) -> None:
        if self.args.json:
            self._chunks.append(to_json(page.to_dict()))
            return
        lines = filter(None, [title and f"==> {title} <==", page.text])
        text = strip_control_characters("".join(f"{line}\n" for line in lines))
        self._chunks.append((("\n" if self._chunks else "") + text).encode(errors="replace"))
        if not self.args.out:
            sys.stdout.write(self._chunks[-1].decode())
            sys.stdout.flush()

    def finish(self) -> None:
        if not (chunks := list(self._chunks)):
            return
        data = b"[\n" + b",\n".join(chunks) + b"\n]\n" if self.args.json else b"".join(chunks)
        if self.args.out:
            write_atomically(self.args.out, data)
        elif self.args.json:
            sys.stdout.buffer.write(data)


def _check_output_path(path: Path) -> None:
    """Reject an `--out` that would overwrite an input, as when its own name was forgotten."""
    from openvlharness.media.folders import MEDIA_SIGNATURES, MEDIA_SUFFIXES
    from openvlharness.media.sources import read_head

    check_writable(path)
    if path.suffix.lower() in MEDIA_SUFFIXES or MEDIA_SIGNATURES.match(read_head(path)):
        raise InputError(f"{path}: --out writes text; give it a name such as text.md or pages.json")
