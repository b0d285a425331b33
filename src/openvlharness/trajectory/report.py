"""Self-contained HTML reports of a trajectory, and saving and restoring their images."""

from __future__ import annotations

import base64
import hashlib
import logging
import math
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path

import jinja2
import orjson
from PIL import Image as PIL

from openvlharness.base.text import one_line
from openvlharness.media.clip import encode_clip
from openvlharness.media.decode import decode_image
from openvlharness.media.draw import PALETTE
from openvlharness.media.geometry import fit_size
from openvlharness.media.image import (
    MIME_SUFFIXES,
    EncodedImage,
    Image,
    ImageLimits,
    save_to_bytes,
    sniff_mime_type,
)
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.media.video import sample_evenly
from openvlharness.trajectory.events import (
    CodeExecuted,
    ImageAdded,
    QuestionAnswered,
    QuestionAsked,
    ToolCalled,
    ToolReturned,
    Trajectory,
    TrajectoryEvent,
    events_of_type,
)

# Their only global is `ovlReport` (see turn.js).
REPORT_SCRIPTS = (
    "dom",
    "format",
    "markdown",
    "trajectory",
    "image",
    "viewer",
    "steps",
    "team",
    "sources",
    "turn",
)
REPORT_STYLES = ("base", "image", "steps")

MAX_REPORT_IMAGE_SIDE = 1600
MAX_REPORT_CROP_SIDE = 1000
MIN_IMAGE_SCALE = 0.4  # of the two limits above, however many images there are
MAX_FULL_SIZE_IMAGES = 12  # more images are scaled down to the same total area
OVERVIEW_IMAGES = 4  # of a long series, shown even if no step used them
OVERVIEW_FRAMES = 8
WEBP_QUALITY = 82
MAX_REPORT_CLIPS = 6


def render_report(trajectory: Trajectory) -> str:
    """Render a trajectory as an HTML page. It encodes images, so call it off the event loop."""
    events = list(trajectory)
    outermost = min((len(e.member) for e in events), default=0)  # to skip team members' events
    fallback_text = [
        body.text if isinstance(body, QuestionAsked) else body.error or body.text
        for event in events
        if len(event.member) == outermost
        and isinstance(body := event.body, QuestionAsked | QuestionAnswered)
    ]
    image_urls = _data_urls(report_images(events, dict(trajectory.images)))
    for id in _cited_clip_ids(events):
        if clip := render_clip(trajectory, id):
            image_urls[id] = f"data:video/mp4;base64,{base64.b64encode(clip).decode()}"
    return render_standalone_page(
        one_line(fallback_text[0], 80) if fallback_text else "",
        {"trajectory": trajectory.to_json(), "pictures": orjson.dumps(image_urls)},
        bundle_scripts(REPORT_SCRIPTS) + read_page_asset("saved.js"),
        bundle_styles(REPORT_STYLES),
        fallback_text,
    )


def render_standalone_page(
    title: str,
    data: Mapping[str, bytes],
    script: str,
    style: str,
    fallback_text: Sequence[str] = (),
) -> str:
    """Render a single-file HTML page with inline data, script and style, under a strict CSP.

    `data` maps element ids to JSON. `fallback_text` is a heading followed by paragraphs, shown when
    JavaScript is off.
    """
    template = jinja2.Environment(autoescape=True).from_string(read_page_asset("saved.html"))
    return template.render(
        title=title,
        plain=fallback_text,
        # With no `<`, nothing in the JSON can end or confuse its script element.
        data={id: json.decode().replace("<", r"\u003c") for id, json in data.items()},
        script=script,
        script_hash=_csp_hash(script),
        style=style,
        style_hash=_csp_hash(style),
    )


def bundle_scripts(names: Sequence[str], extra_code: str = "") -> str:
    """Concatenate the named page scripts and `extra_code` inside one function scope."""
    palette = f"const PALETTE = {orjson.dumps(PALETTE).decode()};"
    files = [read_page_asset(f"{name}.js") for name in names]
    return "\n".join(['(() => {\n"use strict";', palette, *files, extra_code, "})();\n"])


def bundle_styles(names: Sequence[str]) -> str:
    return "\n".join(read_page_asset(f"{name}.css") for name in names)


def read_page_asset(name: str) -> str:
    return (resources.files("openvlharness.trajectory") / "page" / name).read_text("utf-8")


def _csp_hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


def report_images(events: Sequence[TrajectoryEvent], images: Mapping[str, Image]) -> list[Image]:
    """Select the images to embed in a report. The page redraws overlays, so they are left out."""
    questions = events_of_type(events, QuestionAsked)
    inputs = {image for asked in questions for image in asked.images}
    image_ids = list(_referenced_image_ids(events, inputs))
    for asked in questions:
        image_ids += _overview_image_ids([images[id] for id in asked.images if id in images])
    selected: dict[str, Image] = {}
    for image in map(images.get, image_ids):
        while image is not None:
            if image.origin.kind != "overlay":
                selected[image.id] = image
                if image.id in inputs:
                    break  # an input's own parent is not part of the question
            image = image.parent
    return list(selected.values())


def _overview_image_ids(inputs: Sequence[Image]) -> list[str]:
    """Choose input images for a report: all of a few, the first of many, or spaced video frames."""
    if len(inputs) <= MAX_FULL_SIZE_IMAGES:
        return [image.id for image in inputs]
    if inputs[0].origin.kind == "frame":
        return [inputs[index].id for index in sample_evenly(range(len(inputs)), OVERVIEW_FRAMES)]
    return [image.id for image in inputs[:OVERVIEW_IMAGES]]


def _referenced_image_ids(events: Sequence[TrajectoryEvent], inputs: set[str]) -> Iterator[str]:
    """Yield the ids of images that a step created, drew on or named, or that an answer cites."""
    texts = [str(called.call.arguments) for called in events_of_type(events, ToolCalled)]
    texts += [run.code for run in events_of_type(events, CodeExecuted)]
    words = set(re.findall(r"\w+", " ".join(texts)))
    for added in events_of_type(events, ImageAdded):
        if added.handle and (added.handle in words or added.image not in inputs):
            yield added.image
    for returned in events_of_type(events, ToolReturned):
        yield from returned.images.values()
        yield from (layer.image for layer in returned.layers)
    for answered in events_of_type(events, QuestionAnswered):
        yield from (source.image for source in answered.sources if source.image)


def _cited_clip_ids(events: Sequence[TrajectoryEvent]) -> list[str]:
    """Return the ids, as sources.js writes them, of the clips of each answer's first source."""
    answers = events_of_type((event for event in events if not event.member), QuestionAnswered)
    cited = (source for answer in answers for source in answer.sources[:1])
    ids = (f"clip {round(1000 * s.time)} {s.file}" for s in cited if s.time is not None)
    return list(dict.fromkeys(ids))[-MAX_REPORT_CLIPS:]


def render_clip(trajectory: Trajectory, id: str) -> bytes | None:
    """Return the MP4 for an id such as `clip 2500 talk.mp4`, in which 2500 is in milliseconds."""
    match = re.fullmatch(r"clip (\d{1,9}) (.*)", id, re.DOTALL)
    if not (match and (video := trajectory.recordings.get(match[2])) and video.duration):
        return None
    try:
        return encode_clip(video, int(match[1]) / 1000)
    except Exception as error:  # the citation still has its time and its frame
        logging.getLogger(__name__).warning("cannot play %s: %s", video.name, error)
        return None


def _data_urls(images: Sequence[Image]) -> dict[str, str]:
    scale = math.sqrt(MAX_FULL_SIZE_IMAGES / max(len(images), MAX_FULL_SIZE_IMAGES))
    urls = {}
    for image in images:
        side = MAX_REPORT_CROP_SIDE if image.origin.kind == "crop" else MAX_REPORT_IMAGE_SIDE
        try:
            data = encode_webp(image, side * max(scale, MIN_IMAGE_SCALE))
            urls[image.id] = EncodedImage.from_bytes(data, "image/webp", image.size).data_url
        except Exception as error:  # the page shows a placeholder, and still draws the evidence
            logging.getLogger(__name__).warning("the report leaves out %s: %s", image.name, error)
    return urls


def encode_webp(image: Image, side: float) -> bytes:
    """Encode an image as WebP within `side` pixels. Re-encoding drops metadata such as GPS."""
    size = fit_size(image.size, side)
    return save_to_bytes(image.pixels(), "WEBP", size, quality=WEBP_QUALITY, method=2)


def export_images(trajectory: Trajectory, skip: Container[str] = ()) -> dict[str, bytes]:
    """Return a trajectory's images as files to store, by name. Crops are recreated on loading."""
    selected = report_images(list(trajectory), trajectory.images)
    files = {}
    for image in selected:
        if image.id in skip or (image.origin.kind == "crop" and image.parent in selected):
            continue
        try:
            data = image.source or base64.b64decode(image.encoded(ImageLimits()).base64)
        except Exception as error:  # a failed image must not fail the row
            logging.getLogger(__name__).warning("cannot keep %s: %s", image.name, error)
        else:
            files[image.id + MIME_SUFFIXES[sniff_mime_type(data)]] = data
    return files


def find_image_file(folder: Path, image_id: str) -> Path | None:
    """Return the file in `folder` that holds an exported image, or None."""
    names = [image_id + suffix for suffix in MIME_SUFFIXES.values()] if image_id.isalnum() else []
    files = (folder / name for name in names)  # a symlink in a shared run could point anywhere
    return next((file for file in files if file.is_file() and not file.is_symlink()), None)


def restore_images(trajectory: Trajectory, folder: Path, cache: PixelCache) -> None:
    """Attach the exported images in `folder` to a loaded trajectory. They are decoded lazily."""
    images = trajectory.images
    for added in events_of_type(trajectory, ImageAdded):
        parent, file = images.get(added.parent or ""), find_image_file(folder, added.image)
        if added.image not in images and (file or parent):
            images[added.image] = _restore_image(added, file, parent, cache)


def _restore_image(
    added: ImageAdded, file: Path | None, parent: Image | None, cache: PixelCache
) -> Image:
    size = added.width, added.height

    def render() -> PIL.Image:
        if file is not None:
            pixels = decode_image(file.read_bytes(), file.name, PixelCache()).pixels()
        else:
            assert parent is not None
            pixels = parent.pixels().crop(added.origin.region)
        return pixels if pixels.size == size else pixels.resize(size, PIL.Resampling.BICUBIC)

    return Image(
        added.image,
        *size,
        added.name,
        render=render,
        cache=cache,
        origin=added.origin,
        parent=parent,
        lossy=True,
    )
