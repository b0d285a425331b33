"""Health probes for `ovl doctor`: one small real call for each kind of backend.

A probe returns a phrase that says what worked, or raises an error that names the cause and the fix.
"""

from __future__ import annotations

import secrets
from contextlib import suppress

import numpy as np
from PIL import Image as PIL
from PIL import ImageDraw, ImageFont

from openvlharness.backends import protocols
from openvlharness.backends.coder import CodeWriter
from openvlharness.backends.web import types as web
from openvlharness.base.errors import UnavailableError
from openvlharness.base.text import one_line
from openvlharness.context import Context
from openvlharness.media.decode import decode_image
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import as_boxes
from openvlharness.media.image import Image, save_to_bytes
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.sound import SAMPLE_RATE, SoundTrack, encode_wav
from openvlharness.media.video import ObjectPrompt, Video

SAMPLE_WORD = "EVIDENCE"
WORD_BOX = 50, 70, 400, 150  # where the sample image shows the word
SAMPLE_URL = "https://example.com/"
# The default detector has one model for common objects, and another for the rest.
SAMPLE_PHRASES = "cup", "lantern"


def sample_image(colour: str = "white", word: str = SAMPLE_WORD) -> Image:
    """Create a small test image that shows one printed word."""
    pixels = PIL.new("RGB", (448, 224), colour)
    ImageDraw.Draw(pixels).text((60, 80), word, "black", ImageFont.load_default(56))
    return _make_unique(pixels)


def _make_unique(pixels: PIL.Image) -> Image:
    """Add a few random pixels to a test image, so that no server can answer from its cache."""
    pixels.paste(PIL.frombytes("RGB", (4, 1), secrets.token_bytes(12)))
    return decode_image(save_to_bytes(pixels, "PNG"), "sample.png", PixelCache())


async def probe_detector(detector: protocols.Detector, context: Context) -> str:
    models = []
    for phrase in SAMPLE_PHRASES:
        with suppress(protocols.UnknownPhraseError):
            models.append((await detector.detect(sample_image(), phrase, context)).model)
    return f"searched an image with {' and '.join(dict.fromkeys(models)) or 'its detector'}"


async def probe_segmenter(segmenter: protocols.Segmenter, context: Context) -> str:
    found = Detections(sample_image(), SAMPLE_WORD, as_boxes(WORD_BOX), np.ones(1), (SAMPLE_WORD,))
    await segmenter.segment(found, context)
    return "made a mask"


async def probe_counter(counter: protocols.ObjectCounter, context: Context) -> str:
    await counter.count(sample_image(), [WORD_BOX], context)
    return "counted by an example"


async def probe_ocr(reader: protocols.TextReader, context: Context) -> str:
    text = (await reader.read(sample_image(), context)).text
    if SAMPLE_WORD not in text.upper():
        raise UnavailableError(
            f"it read '{one_line(text, 60)}' for {SAMPLE_WORD}; check which model it is"
        )
    return "read a word correctly"


async def probe_transcriber(transcriber: protocols.Transcriber, context: Context) -> str:
    """Have bursts of noise heard, since silence would never reach the model."""
    envelope = np.sin(np.linspace(0, 4 * np.pi, SAMPLE_RATE)) ** 2
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, SAMPLE_RATE) * envelope
    data = encode_wav(noise.astype(np.float32))
    transcript = await transcriber.transcribe(SoundTrack(data, "a sample", "sample"), context)
    return f"{transcript.model} listened to a sample"


async def probe_depth(estimator: protocols.DepthEstimator, context: Context) -> str:
    return f"gave a depth map ({(await estimator.estimate(sample_image(), context)).units})"


def _sample_views() -> list[Image]:
    """Create two textured views from one position, which any working pose estimator registers."""
    noise = PIL.fromarray(np.random.default_rng(0).integers(256, size=(42, 56), dtype=np.uint8))
    texture = noise.resize((448, 336), PIL.Resampling.BICUBIC)
    return [_make_unique(texture.convert("RGB")) for _ in range(2)]


async def probe_poses(estimator: protocols.PoseEstimator, context: Context) -> str:
    if (await estimator.locate(_sample_views(), context)).unregistered:
        raise UnavailableError("it could not place two views of one image; check its model and log")
    return "placed two views"


async def probe_reconstructor(reconstructor: protocols.Reconstructor, context: Context) -> str:
    scene = await reconstructor.reconstruct(_sample_views(), context)
    return f"reconstructed two views with {scene.model or 'its model'}"


async def probe_tracker(tracker: protocols.Tracker, context: Context) -> str:
    video = Video.from_frames("sample", [sample_image(), sample_image()])
    targets = SAMPLE_PHRASES[0], ObjectPrompt(SAMPLE_WORD, 0, WORD_BOX)
    tracks = await tracker.track(video, [0, 1], targets, context)
    return f"tracked through two frames with {tracks.model or 'its model'}"


async def probe_text_search(searcher: web.TextSearcher, context: Context) -> str:
    found = await searcher.search(f"Eiffel Tower {secrets.randbelow(10**4)}", "search", context)
    _check_web_result(found, context)
    return "ran a search"


async def probe_image_search(searcher: web.ImageSearcher, context: Context) -> str:
    found = await searcher.match(sample_image(), context)
    _check_web_result(found, context)
    return "searched by an image"


async def probe_web_visit(visitor: web.PageVisitor, context: Context) -> str:
    url = f"{SAMPLE_URL}?{secrets.token_hex(4)}"
    visit = await visitor.visit([url], "What is it for?", context)
    _check_web_result(visit, context)
    return f"read {SAMPLE_URL}"


def _check_web_result(result: web.SearchResult | web.VisitResult, context: Context) -> None:
    """Raise if a web backend's call failed, and otherwise record its degradations."""
    if result.failed:
        raise UnavailableError("; ".join(each.text for each in result.degradations) or result.text)
    for degradation in result.degradations:
        context.degrade(degradation.kind, degradation.text)


async def probe_code_writer(coder: CodeWriter, context: Context) -> str:
    await coder.write("Print 6 times 7.", "There are no variables.", context)
    return "wrote a script"
