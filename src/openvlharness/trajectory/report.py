"""Self-contained HTML reports of a trajectory, and saving and restoring the images that they
show.
"""

from __future__ import annotations

import base64
import hashlib
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path

import jinja2
import orjson
from PIL import Image as PIL

from openvlharness.base.text import one_line
from openvlharness.media.decode import decode_image
from openvlharness.media.draw import PALETTE
from openvlharness.media.geometry import fit_size
from openvlharness.media.image import (
    MIME_SUFFIXES,
    EncodedImage,
    Image,
    ImageLimits,
    PixelCache,
    save_to_bytes,
    sniff_mime_type,
)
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


def render_standalone_page(
    title: str,
    data: Mapping[str, bytes],
    script: str,
    style: str,
    fallback_text: Sequence[str] = (),
) -> str:
    """`data` is JSON by element id. `plain` is a heading and paragraphs, shown with no script."""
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
    """These scripts, and the code in `then`, in one scope of their own."""
    palette = f"const PALETTE = {orjson.dumps(PALETTE).decode()};"
    files = [read_page_asset(f"{name}.js") for name in names]
    return "\n".join(['(() => {\n"use strict";', palette, *files, extra_code, "})();\n"])


def bundle_styles(names: Sequence[str]) -> str:
    return "\n".join(read_page_asset(f"{name}.css") for name in names)


def read_page_asset(name: str) -> str:
    return (resources.files("openvlharness.trajectory") / "page" / name).read_text("utf-8")


def _csp_hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


REPORT_SCRIPTS = ("dom", "format", "trajectory", "image", "viewer", "steps", "team", "turn")
REPORT_STYLES = ("base", "image", "steps")

MAX_REPORT_IMAGE_SIDE = 1600
MAX_REPORT_CROP_SIDE = 1000
MIN_IMAGE_SCALE = 0.4  # of those sides, however many pictures there are
MAX_FULL_SIZE_IMAGES = 12  # any more share the pixels of this many
OVERVIEW_IMAGES = 4  # of a longer series, shown even if no step looked at them
OVERVIEW_FRAMES = 8
WEBP_QUALITY = 82


def render_report(trajectory: Trajectory) -> str:
    """The page. It decodes and encodes pictures, so call it off the event loop."""
    events = list(trajectory)
    outermost = min((len(event.member) for event in events), default=0)  # not a team's members
    plain = [
        body.text if isinstance(body, QuestionAsked) else body.error or body.text
        for event in events
        if len(event.member) == outermost
        and isinstance(body := event.body, QuestionAsked | QuestionAnswered)
    ]
    pictures = _data_urls(report_images(events, dict(trajectory.images)))
    return render_standalone_page(
        one_line(plain[0], 80) if plain else "",
        {"trajectory": trajectory.to_json(), "pictures": orjson.dumps(pictures)},
        report_script() + read_page_asset("saved.js"),
        report_stylesheet(),
        plain,
    )


def report_script() -> str:
    """The renderer. It defines only `ovlReport` (see turn.js)."""
    return bundle_scripts(REPORT_SCRIPTS)


def report_stylesheet() -> str:
    return bundle_styles(REPORT_STYLES)


def report_images(events: Sequence[TrajectoryEvent], images: Mapping[str, Image]) -> list[Image]:
    """The pictures to embed. An overlay is never one: the page draws its layer on its parent."""
    questions = events_of_type(events, QuestionAsked)
    inputs = {image for asked in questions for image in asked.images}
    wanted = list(_referenced_image_ids(events, inputs))
    for asked in questions:
        wanted += _overview_image_ids([images[id] for id in asked.images if id in images])
    shown: dict[str, Image] = {}
    for image in map(images.get, wanted):
        while image is not None:
            if image.origin.kind != "overlay":
                shown[image.id] = image
                if image.id in inputs:
                    break  # what an input was cut from is not part of the question
            image = image.parent
    return list(shown.values())


def _overview_image_ids(inputs: Sequence[Image]) -> list[str]:
    """All of a few, the start of a long series, and of a video some frames from end to end."""
    if len(inputs) <= MAX_FULL_SIZE_IMAGES:
        return [image.id for image in inputs]
    if inputs[0].origin.kind == "frame":
        return [inputs[at].id for at in sample_evenly(range(len(inputs)), OVERVIEW_FRAMES)]
    return [image.id for image in inputs[:OVERVIEW_IMAGES]]


def _referenced_image_ids(events: Sequence[TrajectoryEvent], inputs: set[str]) -> Iterator[str]:
    """The images that a step made, drew on, or named in its arguments or code."""
    written = [str(called.call.arguments) for called in events_of_type(events, ToolCalled)]
    written += [ran.code for ran in events_of_type(events, CodeExecuted)]
    words = set(re.findall(r"\w+", " ".join(written)))
    for added in events_of_type(events, ImageAdded):
        if added.handle and (added.handle in words or added.image not in inputs):
            yield added.image
    for returned in events_of_type(events, ToolReturned):
        yield from returned.images.values()
        yield from (layer.image for layer in returned.layers)


def _data_urls(images: Sequence[Image]) -> dict[str, str]:
    share = math.sqrt(MAX_FULL_SIZE_IMAGES / max(len(images), MAX_FULL_SIZE_IMAGES))
    urls = {}
    for image in images:
        side = MAX_REPORT_CROP_SIDE if image.origin.kind == "crop" else MAX_REPORT_IMAGE_SIDE
        try:
            urls[image.id] = _data_url(image, side * max(share, MIN_IMAGE_SCALE))
        except Exception as error:  # the page says so in its place, and still draws the evidence
            logging.getLogger(__name__).warning("the report leaves out %s: %s", image.name, error)
    return urls


def _data_url(image: Image, side: float) -> str:
    return EncodedImage.from_bytes(encode_webp(image, side), "image/webp", image.size).data_url


def encode_webp(image: Image, side: float) -> bytes:
    """Always encoded anew: a report gets shared, and a photo's own bytes say where it was taken."""
    return save_to_bytes(
        image.pixels(), "WEBP", fit_size(image.size, side), quality=WEBP_QUALITY, method=2
    )


def export_images(trajectory: Trajectory) -> dict[str, bytes]:
    """Those that a page shows, by file name. A crop is left out: it can be cut again."""
    shown = report_images(list(trajectory), trajectory.images)
    files = {}
    for image in shown:
        if image.origin.kind == "crop" and image.parent in shown:
            continue
        try:
            data = image.source or base64.b64decode(image.encoded(ImageLimits()).base64)
        except Exception as error:  # a picture is not worth the row
            logging.getLogger(__name__).warning("cannot keep %s: %s", image.name, error)
        else:
            files[image.id + MIME_SUFFIXES[sniff_mime_type(data)]] = data
    return files


def find_image_file(folder: Path, image_id: str) -> Path | None:
    names = [image_id + suffix for suffix in MIME_SUFFIXES.values()] if image_id.isalnum() else []
    files = (folder / name for name in names)  # a link in someone else's run could lead anywhere
    return next((file for file in files if file.is_file() and not file.is_symlink()), None)


def restore_images(trajectory: Trajectory, folder: Path, cache: PixelCache) -> None:
    """Give a stored trajectory its images again, as far as `folder` has them. None is read yet."""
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

    return Image(added.image, *size, added.name, render, cache, added.origin, parent, lossy=True)
