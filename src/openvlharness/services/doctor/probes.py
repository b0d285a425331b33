"""Running one health check, and a small real call for each kind of backend."""

from __future__ import annotations

import asyncio
import logging
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from PIL import Image as PIL
from PIL import ImageDraw, ImageFont

from openvlharness.backends import protocols
from openvlharness.backends.cache import CachedBackend
from openvlharness.backends.coder import CodeWriter
from openvlharness.backends.protocols import LimitedTracker
from openvlharness.backends.remote.workers import WorkerConnection
from openvlharness.backends.web import types as web
from openvlharness.base.errors import OvlError, UnavailableError
from openvlharness.base.settings import ConfigSection
from openvlharness.base.text import one_line
from openvlharness.bootstrap.context import BuildContext
from openvlharness.bootstrap.models import ConfiguredModels
from openvlharness.bootstrap.spatial import build_spatial_backends, resolve_reconstructor
from openvlharness.bootstrap.tools import enabled_tools, resolve_backend
from openvlharness.config.load import backend_names_for
from openvlharness.config.schema import Config
from openvlharness.context import Context
from openvlharness.media.decode import decode_image
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import as_boxes
from openvlharness.media.image import Image, PixelCache, save_to_bytes
from openvlharness.media.video import ObjectPrompt, Video
from openvlharness.runtime import Runtime
from openvlharness.trajectory.events import EventListener, find_degradations

Probe = Callable[[Context], Awaitable[str]]
"""Says what worked, or raises an error that names the cause and the fix."""

PROBE_TIMEOUT_SECONDS = 60.0

# A server's error begins with its address, and its own want of weights is not ours.
_OFFLINE_ERROR = re.compile(r"(?!.*https?://).*cannot download (\S+): offline mode is on")


class ProbeWarning(OvlError):
    """Raised by a probe for what works, but worse than it could."""


@asynccontextmanager
async def probe_timeout(server: str | None) -> AsyncIterator[None]:
    """Around a call to a `server`. None has no limit, since weights in this process load slowly."""
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_SECONDS if server else None) as limit:
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        raise UnavailableError(
            f"{server} gave no result within {PROBE_TIMEOUT_SECONDS:g} s; "
            "read its log, and try again if it is loading weights or busy"
        ) from None


@dataclass(frozen=True)
class CheckResult:
    subject: str
    status: Literal["ok", "warning", "failed"]
    text: str


@dataclass(frozen=True)
class CheckRunner:
    """`listener` follows the probes' events. `withholds` says that we switched downloads off."""

    parts: BuildContext
    listener: EventListener
    downloads_disabled: bool = False

    @classmethod
    def from_config(
        cls,
        config: Config,
        runtime: Runtime,
        listener: EventListener,
        downloads_disabled: bool = False,
    ) -> CheckRunner:
        """The cache is off, since a stored result proves nothing."""
        config = config.without_cache()
        return cls(
            BuildContext(config, runtime, ConfiguredModels(config, runtime), {}),
            listener,
            downloads_disabled,
        )

    def without_router(self) -> CheckRunner:
        config = self.parts.config.without_router()
        return replace(self, parts=replace(self.parts, config=config))

    def check(self, subject: str, probe: Probe, *, optional: bool = False) -> CheckResult:
        """A set-up works without what is `optional`, so its failure is only a warning."""
        context = Context()
        context.trajectory.follow(self.listener)

        async def run() -> str:
            return await probe(context)

        try:
            text = self.parts.runtime.run(run())
        except Exception as error:
            logging.getLogger(__name__).debug("%s failed", subject, exc_info=True)
            cause = str(error) if isinstance(error, OvlError) else one_line(repr(error))
            mild = (
                optional or isinstance(error, ProbeWarning) or self._not_downloaded_message(cause)
            )
            return CheckResult(
                subject,
                "warning" if mild else "failed",
                self._not_downloaded_message(cause) or cause,
            )
        notes = [note.text for note in find_degradations(context.trajectory)]
        shortfalls = dict.fromkeys(self._not_downloaded_message(note) or note for note in notes)
        return CheckResult(subject, "warning" if notes else "ok", ". ".join([text, *shortfalls]))

    def _not_downloaded_message(self, cause: str) -> str | None:
        match = _OFFLINE_ERROR.match(cause) if self.downloads_disabled else None
        return f"{match[1]} is not downloaded yet; run ovl fetch" if match else None


SAMPLE_WORD = "EVIDENCE"
SAMPLE_URL = "https://example.com/"
SAMPLE_PHRASES = (
    "cup",
    "lantern",
)  # the default detector has one model for common things, one for others


def sample_image(colour: str = "white", word: str = SAMPLE_WORD) -> Image:
    picture = PIL.new("RGB", (448, 224), colour)
    ImageDraw.Draw(picture).text((60, 80), word, "black", ImageFont.load_default(56))
    return _make_unique(picture)


def _make_unique(picture: PIL.Image) -> Image:
    """No two are alike, so that no server answers from its cache."""
    picture.paste(PIL.frombytes("RGB", (4, 1), secrets.token_bytes(12)))
    return decode_image(save_to_bytes(picture, "PNG"), "sample.png", PixelCache())


async def _probe_detector(detector: protocols.Detector, context: Context) -> str:
    models = []
    for phrase in SAMPLE_PHRASES:
        with suppress(protocols.UnknownPhraseError):
            models.append((await detector.detect(sample_image(), phrase, context)).model)
    return f"searched a picture with {' and '.join(dict.fromkeys(models)) or 'its detector'}"


async def _probe_segmenter(segmenter: protocols.Segmenter, context: Context) -> str:
    found = Detections(
        sample_image(), SAMPLE_WORD, as_boxes([(50, 70, 400, 150)]), np.ones(1), (SAMPLE_WORD,), ""
    )
    await segmenter.segment(found, context)
    return "made a mask"


async def _probe_ocr(reader: protocols.TextReader, context: Context) -> str:
    text = (await reader.read(sample_image(), context)).text
    if SAMPLE_WORD not in text.upper():
        raise UnavailableError(
            f"it read '{one_line(text, 60)}' for {SAMPLE_WORD}; check which model it is"
        )
    return "read a word correctly"


async def _probe_depth(estimator: protocols.DepthEstimator, context: Context) -> str:
    return f"gave a depth map ({(await estimator.estimate(sample_image(), context)).units})"


def _sample_views() -> list[Image]:
    """Two views of a rich texture from one spot, which anything that works can place."""
    noise = PIL.fromarray(np.random.default_rng(0).integers(256, size=(42, 56), dtype=np.uint8))
    texture = noise.resize((448, 336), PIL.Resampling.BICUBIC)
    return [_make_unique(texture.convert("RGB")) for _ in range(2)]


async def _probe_pose(estimator: protocols.PoseEstimator, context: Context) -> str:
    if (await estimator.locate(_sample_views(), context)).unregistered:
        raise UnavailableError(
            "it could not place two views of one picture; check its model and log"
        )
    return "placed two views"


async def _probe_reconstructor(reconstructor: protocols.Reconstructor, context: Context) -> str:
    scene = await reconstructor.reconstruct(_sample_views(), context)
    return f"reconstructed two views with {scene.model or 'its model'}"


async def _probe_tracker(tracker: protocols.Tracker, context: Context) -> str:
    video = Video.from_frames("sample", [sample_image(), sample_image()])
    targets = SAMPLE_PHRASES[0], ObjectPrompt(SAMPLE_WORD, 0, (50, 70, 400, 150))
    tracks = await tracker.track(video, [0, 1], targets, context)
    return f"tracked through two frames with {tracks.model or 'its model'}"


async def _probe_text_search(searcher: web.TextSearcher, context: Context) -> str:
    found = await searcher.search(f"Eiffel Tower {secrets.randbelow(10**4)}", "search", context)
    _check_web_result(found.failed, found.degradations, found.text, context)
    return "ran a search"


async def _probe_image_search(searcher: web.ImageSearcher, context: Context) -> str:
    found = await searcher.match(sample_image(), context)
    _check_web_result(found.failed, found.degradations, found.text, context)
    return "searched by a picture"


async def _probe_web_visit(visitor: web.PageVisitor, context: Context) -> str:
    visit = await visitor.visit(
        [f"{SAMPLE_URL}?{secrets.token_hex(4)}"], "What is it for?", context
    )
    _check_web_result(visit.failed, visit.degradations, visit.text, context)
    return f"read {SAMPLE_URL}"


def _check_web_result(
    failed: bool, shortfalls: Sequence[web.Degradation], text: str, context: Context
) -> None:
    if failed:
        raise UnavailableError("; ".join(shortfall.text for shortfall in shortfalls) or text)
    for shortfall in shortfalls:
        context.degrade(shortfall.kind, shortfall.text)


async def _probe_coder(coder: CodeWriter, context: Context) -> str:
    await coder.write("Print 6 times 7.", "There are no variables.", context)
    return "wrote a script"


# Zoom has no backend.
BACKEND_PROBES: dict[str, Callable[[Any, Context], Awaitable[str]]] = {
    "grounding": _probe_detector,
    "masks": _probe_segmenter,
    "ocr": _probe_ocr,
    "depth": _probe_depth,
    "camera_pose": _probe_pose,
    "reconstruct": _probe_reconstructor,
    "tracking": _probe_tracker,
    "text_search": _probe_text_search,
    "image_search": _probe_image_search,
    "web_visit": _probe_web_visit,
    "coding": _probe_coder,
}


@dataclass(frozen=True)
class ConfiguredBackend:
    """A backend that a set-up asks for. It is `optional` if the user did not name it."""

    key: str
    settings: ConfigSection | None
    optional: bool

    def build(self, parts: BuildContext) -> Any:
        if self.key == "reconstruct":
            return resolve_reconstructor(parts)
        if self.key == "tracking":
            return build_spatial_backends(parts, optional=True).tracker
        return resolve_backend(self.key, self.settings, parts)


def configured_backends(parts: BuildContext) -> Iterator[ConfiguredBackend]:
    named = parts.config.capabilities.tools
    if named is None and parts.config.agent.strategy == "direct":
        return
    tools = enabled_tools(parts)
    for key, settings in tools:
        if settings is not None:
            yield ConfiguredBackend(
                key, settings, named is None and not _is_user_configured(key, parts)
            )
        if settings is not None and key == "grounding" and settings.backend != "sam3_segment":
            if settings.masks == "always":
                yield ConfiguredBackend("masks", None, False)
            elif settings.masks == "on_demand" and tools.coding:  # only code asks for them
                yield ConfiguredBackend("masks", None, parts.backends.sam.model is None)
    # The usual ones are made of backends that have had their trials.
    reconstruct, code = parts.backends.reconstruct, parts.config.agent.strategy == "code"
    is_usual = reconstruct.engine == "stereo" and not reconstruct.server_url
    if (tools.depth or tools.camera_pose) and (code or not is_usual):
        yield ConfiguredBackend("reconstruct", None, named is None and is_usual)
    if code and tools.grounding and tools.grounding.backend == "sam3_segment":
        yield ConfiguredBackend("tracking", None, False)


def _is_user_configured(key: str, parts: BuildContext) -> bool:
    """Whether the user chose a model or a worker for a tool that is on by default."""
    entries = (entry for name, entry in parts.backends if name in backend_names_for(key, {}))
    return any(entry.model_fields_set & {"model", "server_url"} for entry in entries)


def backend_worker_url(backend: object) -> str | None:
    while isinstance(backend, CachedBackend | LimitedTracker):
        backend = backend.backend
    connection = getattr(backend, "connection", None)
    return connection.endpoint.url if isinstance(connection, WorkerConnection) else None
