"""The speech tool, which transcribes and searches what is said in a video or a sound file."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath

import numpy as np
from pydantic import Field

from openvlharness.backends.protocols import Transcriber
from openvlharness.base.errors import ToolError
from openvlharness.base.text import pluralize
from openvlharness.context import Context
from openvlharness.documents.passages import bm25_scores, query_terms, search_terms
from openvlharness.media.sound import SpokenSegment
from openvlharness.memory import WorkingMemory
from openvlharness.tools.base import Arguments, Capability, Evidence

MAX_LISTED_CHARACTERS = 8000
MAX_MATCHES = 8


class SpeechTool(Capability):
    """Hear what is said in a video or a sound file, with times in seconds. Of a long recording it
    gives the parts that match your query, or one stretch."""

    name = "Speech_Tool"

    class Args(Arguments):
        query: str | None = Field(None, max_length=1000)
        """The words to look for."""
        start: float = Field(0, ge=0)
        end: float | None = None
        file: str | None = None
        """The file's name, if there are several."""

    def __init__(self, transcriber: Transcriber) -> None:
        self.transcriber = transcriber

    def applies_to(self, memory: WorkingMemory) -> bool:
        return any(recording.sound for recording in memory.recordings)

    async def run(self, args: Args, context: Context) -> Evidence:
        recording = context.memory.recording(args.file)
        if recording.sound is None:
            raise ToolError(f"{PurePath(recording.name).name} has no sound")
        transcript = await self.transcriber.transcribe(recording.sound, context)
        end = np.inf if args.end is None else args.end
        inside = [s for s in transcript.segments if s.end > args.start and s.start < end]
        shown = _choose(inside, args.query)
        lines = [f"[{each.start:.1f} to {each.end:.1f} s] {each.text}" for each in shown]
        if len(shown) < len(inside):
            lines.append(
                f"That is {len(shown)} of {len(inside)} lines, which end at {inside[-1].end:.0f} "
                f"s. "
                "For others, give a query, or a start and an end."
            )
        return Evidence(
            "\n".join(lines) or "No speech was heard.",
            values={"speech_result": transcript},
            summary=f"{pluralize(len(inside), 'line')} of speech" if inside else "no speech",
            data={
                "language": transcript.language,
                "model_id": transcript.model,
                "segments": [vars(each) for each in shown],
            },
        )


def _choose(segments: Sequence[SpokenSegment], query: str | None) -> Sequence[SpokenSegment]:
    """Return all of a short transcript; of a long one, the matches in context, or its start."""
    lengths = np.cumsum([len(each.text) + 20 for each in segments])
    fitting = int(np.searchsorted(lengths, MAX_LISTED_CHARACTERS))
    if fitting == len(segments) or not query:
        return segments[:fitting]
    scores = bm25_scores(query_terms(query), [search_terms(each.text) for each in segments])
    best = [index for index in np.argsort(np.negative(scores))[:MAX_MATCHES] if scores[index]]
    near = {index + step for index in best for step in (-1, 0, 1)}
    return [each for index, each in enumerate(segments) if index in near] or segments[:fitting]
