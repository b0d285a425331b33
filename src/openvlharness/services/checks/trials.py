"""One small real call for each kind of backend, and which of them a set-up has."""

from __future__ import annotations

import secrets
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image as PIL
from PIL import ImageDraw, ImageFont

from openvlharness.backends import protocols
from openvlharness.backends.cache.vision import Cached
from openvlharness.backends.coder import Coder
from openvlharness.backends.limited import LimitedTracker
from openvlharness.backends.web import protocols as web
from openvlharness.backends.workers.connection import Connection
from openvlharness.base.errors import UnavailableError
from openvlharness.base.text import one_line
from openvlharness.bootstrap.parts import Parts
from openvlharness.bootstrap.spatial import reconstructor_of, wire_spatial
from openvlharness.bootstrap.tools import backend_of, chosen_tools
from openvlharness.config.load import backends_of
from openvlharness.config.section import Section
from openvlharness.context import Context
from openvlharness.media.decode import decode
from openvlharness.media.detections import Detections
from openvlharness.media.encode import file_bytes
from openvlharness.media.geometry import as_boxes
from openvlharness.media.image import Image
from openvlharness.media.pixels import PixelCache
from openvlharness.media.tracks import Seed
from openvlharness.media.video.clip import Video

WORD = "EVIDENCE"
PAGE = "https://example.com/"
PHRASES = "cup", "lantern"  # the default detector has one model for common things, one for others


def sample(colour: str = "white", word: str = WORD) -> Image:
    picture = PIL.new("RGB", (448, 224), colour)
    ImageDraw.Draw(picture).text((60, 80), word, "black", ImageFont.load_default(56))
    return _unique(picture)


def _unique(picture: PIL.Image) -> Image:
    """No two are alike, so that no server answers from its cache."""
    picture.paste(PIL.frombytes("RGB", (4, 1), secrets.token_bytes(12)))
    return decode(file_bytes(picture, "PNG"), "sample.png", PixelCache())


async def _find(detector: protocols.Detector, context: Context) -> str:
    models = []
    for phrase in PHRASES:
        with suppress(protocols.UnknownPhraseError):
            models.append((await detector.detect(sample(), phrase, context)).model)
    return f"searched a picture with {' and '.join(dict.fromkeys(models)) or 'its detector'}"


async def _mask(segmenter: protocols.Segmenter, context: Context) -> str:
    found = Detections(sample(), WORD, as_boxes([(50, 70, 400, 150)]), np.ones(1), (WORD,), "")
    await segmenter.segment(found, context)
    return "made a mask"


async def _read(reader: protocols.TextReader, context: Context) -> str:
    text = (await reader.read(sample(), context)).text
    if WORD not in text.upper():
        raise UnavailableError(
            f"it read '{one_line(text, 60)}' for {WORD}; check which model it is"
        )
    return "read a word correctly"


async def _measure(estimator: protocols.DepthEstimator, context: Context) -> str:
    return f"gave a depth map ({(await estimator.estimate(sample(), context)).units})"


def _twin_views() -> list[Image]:
    """Two views of a rich texture from one spot, which anything that works can place."""
    noise = PIL.fromarray(np.random.default_rng(0).integers(256, size=(42, 56), dtype=np.uint8))
    texture = noise.resize((448, 336), PIL.Resampling.BICUBIC)
    return [_unique(texture.convert("RGB")) for _ in range(2)]


async def _locate(estimator: protocols.PoseEstimator, context: Context) -> str:
    if (await estimator.locate(_twin_views(), context)).unplaced:
        raise UnavailableError(
            "it could not place two views of one picture; check its model and log"
        )
    return "placed two views"


async def _reconstruct(reconstructor: protocols.Reconstructor, context: Context) -> str:
    scene = await reconstructor.reconstruct(_twin_views(), context)
    return f"reconstructed two views with {scene.model or 'its model'}"


async def _follow(tracker: protocols.Tracker, context: Context) -> str:
    video = Video.from_frames("sample", [sample(), sample()])
    targets = PHRASES[0], Seed(WORD, 0, (50, 70, 400, 150))
    tracks = await tracker.track(video, [0, 1], targets, context)
    return f"tracked through two frames with {tracks.model or 'its model'}"


async def _search(searcher: web.TextSearcher, context: Context) -> str:
    found = await searcher.search(f"Eiffel Tower {secrets.randbelow(10**4)}", "search", context)
    _judge(found.failed, found.shortfalls, found.text, context)
    return "ran a search"


async def _match(searcher: web.ImageSearcher, context: Context) -> str:
    found = await searcher.match(sample(), context)
    _judge(found.failed, found.shortfalls, found.text, context)
    return "searched by a picture"


async def _visit(visitor: web.PageVisitor, context: Context) -> str:
    visit = await visitor.visit([f"{PAGE}?{secrets.token_hex(4)}"], "What is it for?", context)
    _judge(visit.failed, visit.shortfalls, visit.text, context)
    return f"read {PAGE}"


def _judge(failed: bool, shortfalls: Sequence[web.Shortfall], text: str, context: Context) -> None:
    if failed:
        raise UnavailableError("; ".join(shortfall.text for shortfall in shortfalls) or text)
    for shortfall in shortfalls:
        context.degrade(shortfall.kind, shortfall.text)


async def _write(coder: Coder, context: Context) -> str:
    await coder.write("Print 6 times 7.", "There are no variables.", context)
    return "wrote a script"


# Zoom has no backend.
TRIALS: dict[str, Callable[[Any, Context], Awaitable[str]]] = {
    "grounding": _find,
    "masks": _mask,
    "ocr": _read,
    "depth": _measure,
    "camera_pose": _locate,
    "reconstruct": _reconstruct,
    "tracking": _follow,
    "text_search": _search,
    "image_search": _match,
    "web_visit": _visit,
    "coding": _write,
}


@dataclass(frozen=True)
class Slot:
    """A backend that a set-up asks for. It is `optional` if the user did not name it."""

    key: str
    settings: Section | None
    optional: bool

    def backend(self, parts: Parts) -> Any:
        if self.key == "reconstruct":
            return reconstructor_of(parts)
        if self.key == "tracking":
            return wire_spatial(parts, optional=True).tracker
        return backend_of(self.key, self.settings, parts)


def slots(parts: Parts) -> Iterator[Slot]:
    named = parts.config.capabilities.tools
    if named is None and parts.config.agent.strategy == "direct":
        return
    tools = chosen_tools(parts)
    for key, settings in tools:
        if settings is not None:
            yield Slot(key, settings, named is None and not _is_named(key, parts))
        if settings is not None and key == "grounding" and settings.backend != "sam3_segment":
            if settings.masks == "always":
                yield Slot("masks", None, False)
            elif settings.masks == "on_demand" and tools.coding:  # only code asks for them
                yield Slot("masks", None, parts.backends.sam.model is None)
    # The usual ones are made of backends that have had their trials.
    reconstruct, code = parts.backends.reconstruct, parts.config.agent.strategy == "code"
    is_usual = reconstruct.engine == "stereo" and not reconstruct.server_url
    if (tools.depth or tools.camera_pose) and (code or not is_usual):
        yield Slot("reconstruct", None, named is None and is_usual)
    if code and tools.grounding and tools.grounding.backend == "sam3_segment":
        yield Slot("tracking", None, False)


def _is_named(key: str, parts: Parts) -> bool:
    """Whether the user chose a model or a worker for a tool that is on by default."""
    entries = (entry for name, entry in parts.backends if name in backends_of(key, {}))
    return any(entry.model_fields_set & {"model", "server_url"} for entry in entries)


def worker_url(backend: object) -> str | None:
    while isinstance(backend, Cached | LimitedTracker):
        backend = backend.backend
    connection = getattr(backend, "connection", None)
    return connection.endpoint.url if isinstance(connection, Connection) else None
