"""A question about videos: answered from tracks where it can be, or else put to a few frames."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Sequence
from dataclasses import replace

from openvlharness.agents.guided import space
from openvlharness.agents.guided.bench import CONCLUSION, Bench, Finding
from openvlharness.agents.guided.video import counts, events, motion
from openvlharness.agents.guided.video.asking import Asking
from openvlharness.agents.guided.video.moments import CLIP, Timing
from openvlharness.agents.guided.video.watch import Watch
from openvlharness.base.numbers import ORDINALS
from openvlharness.base.text import counted
from openvlharness.capabilities.camera import TraceCamera
from openvlharness.media.video.clip import Video, spread
from openvlharness.models.messages import Picture

FRAMES_FOR_A_TINY_MODEL = 3  # each takes it seconds
FRAMES_FOR_A_MODEL = 8
MOST_MOMENTS = 32
NAMED = re.compile(
    rf"\b(?:the )?(?:{CLIP} (\d{{1,3}})\b(?! ?(?:s\b|sec|min|[:.]\d))"
    rf"|({'|'.join(ORDINALS)}|last) {CLIP}\b)",
    re.IGNORECASE,
)


class Screening:
    """Leaves a few frames and a question without times on the bench, for the routes of pictures."""

    def __init__(self, bench: Bench, videos: Sequence[Video], question: str) -> None:
        self._bench = bench
        key_frames = {frame for video in videos for frame in video.frames}
        self._stills = [picture for picture in bench.given if picture.image not in key_frames]
        named = {_position(match, len(videos)) for match in NAMED.finditer(question)}
        question = NAMED.sub("the video", question)
        self._watches = []
        for at, video in enumerate(videos):
            if at in named or not named & set(range(len(videos))):
                name = f"video {at + 1}" if len(videos) > 1 else "the video"
                timing = Timing.of(question, video)
                timing = replace(timing, moments=timing.moments[:MOST_MOMENTS])
                self._watches.append(Watch(bench, video, name, timing, Asking.of(timing.rest)))
        bench.wording = self._watches[0].asking.wording

    @property
    def announcement(self) -> str:
        clips = (
            f"{counted(watch.video.total_frames, 'frame')}"
            + (f", {watch.video.duration:.1f} s" if watch.video.duration else "")
            for watch in self._watches
        )
        return f"Using the guided strategy over sampled frames of the video ({'; '.join(clips)})"

    def for_a_tiny_model(self, *, with_frames: bool) -> str:
        """It does sums with a question's times, and babbles if pictures are called a video."""
        question = self._watches[0].timing.rest
        if not with_frames:
            return question
        return re.sub(rf"(?i)\b(the|this) {CLIP}\b", r"\1 image", question)

    async def choose_frames(self) -> None:
        """Those at the moments named, or else a few from all over."""
        profile, watches = self._bench.dialogue.profile, self._watches
        most = FRAMES_FOR_A_TINY_MODEL if profile.brief else FRAMES_FOR_A_MODEL
        each = max(1, min(most, profile.max_images - len(self._stills)) // len(watches))
        pictures: list[Picture] = []
        for watch in watches:
            frames = [watch.index_at(moment) for moment in watch.timing.moments]
            # The first and last frames are often blank, so each is the middle of its share.
            frames = frames or spread(watch.span, 2 * each + 1)[1::2] or list(watch.span)
            await asyncio.to_thread(watch.video.pick(frames)[0].pixels)
            pictures += watch.pictures(frames)
        self._bench.pictures = list(dict.fromkeys([*self._stills, *pictures]))

    async def gather(self) -> list[Finding] | None:
        """None leaves the question to the routes of pictures."""
        found = [await self._finding(watch) for watch in self._watches]
        findings = [finding for finding in found if finding]
        if len(self._watches) > 1 or self._stills:  # no one of them has the whole answer
            findings = [
                Finding(
                    f"In {watch.name}: {finding.facts}",
                    finding.settles and len(findings) == len(found) and not self._stills,
                )
                for watch, finding in zip(self._watches, found, strict=True)
                if finding
            ]
        # Counted as pictures, several frames would add one thing up several times.
        is_ours = self._watches[0].asking.kind != "other" and len(self._bench.pictures) > 1
        return findings if findings or is_ours else None

    async def _finding(self, watch: Watch) -> Finding | None:
        asking, timing = watch.asking, watch.timing
        earliest = timing.window[0] if timing.window else max(timing.moments, default=0)
        if asking.kind == "length" or earliest > watch.end + 0.5:
            return _length(watch, earliest)
        if asking.kind == "motion":
            return await motion.direction(watch)
        if asking.kind == "camera" and TraceCamera.name in self._bench.dialogue.toolbox:
            return await _camera(watch)
        if not asking.things:
            return None
        if asking.kind in ("when", "which"):
            return await events.happening(watch)
        if asking.kind not in ("count", "exists"):
            return None
        is_about_a_stretch = not timing.moments or (timing.window and asking.change)
        if is_about_a_stretch:
            return await (counts.count if asking.kind == "count" else counts.exists)(watch)
        is_one_picture = len(self._bench.pictures) == len(timing.moments) == 1
        return None if is_one_picture else await counts.at_moments(watch)


def _length(watch: Watch, asked: float) -> Finding | None:
    if watch.video.duration is None:
        return None
    length = watch.said(watch.end)
    if watch.asking.kind == "length":
        return Finding(f"The length of {watch.name} is {length}. {CONCLUSION.format(length)}", True)
    problem = f"There is no frame at {watch.said(asked)}: {watch.name} ends at {length}"
    watch.bench.dialogue.context.degrade("past_the_end", problem)
    return Finding(f"{problem}. {CONCLUSION.format(f'the video ends at {length}')}", True)


async def _camera(watch: Watch) -> Finding | None:
    bench, shown = watch.bench, watch.bench.pictures
    bench.pictures = watch.pictures(spread(watch.span, FRAMES_FOR_A_MODEL))
    try:
        return await space.camera(bench, ()) if len(bench.pictures) > 1 else None
    finally:
        bench.pictures = shown


def _position(match: re.Match[str], videos: int) -> int:
    if match[1]:
        return int(match[1]) - 1
    return videos - 1 if match[2].lower() == "last" else ORDINALS.index(match[2].lower())
