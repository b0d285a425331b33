"""A trajectory as one HTML page that needs nothing else. The script in `page/` draws it."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import orjson

from openvlharness.base.text import one_line
from openvlharness.media.encode import Encoded, file_bytes
from openvlharness.media.geometry import within
from openvlharness.media.image import Image
from openvlharness.media.video.clip import spread
from openvlharness.trajectory.events import (
    Answered,
    Asked,
    CodeRan,
    Event,
    ImageAdded,
    ToolCalled,
    ToolReturned,
)
from openvlharness.trajectory.record import Trajectory, bodies
from openvlharness.trajectory.saved import bundle, saved_page, source, styles

SCRIPTS = ("dom", "format", "trajectory", "image", "viewer", "steps", "team", "turn")
STYLES = ("base", "image", "steps")

LONGEST_SIDE = 1600
LONGEST_CROP_SIDE = 1000
SMALLEST_SHARE = 0.4  # of those sides, however many pictures there are
FULL_SIZE_PICTURES = 12  # any more share the pixels of this many
FIRST_INPUTS = 4  # of a longer series, shown even if no step looked at them
SPREAD_FRAMES = 8
QUALITY = 82


def render(trajectory: Trajectory) -> str:
    """The page. It decodes and encodes pictures, so call it off the event loop."""
    events = list(trajectory)
    outermost = min((len(event.member) for event in events), default=0)  # not a team's members
    plain = [
        body.text if isinstance(body, Asked) else body.error or body.text
        for event in events
        if len(event.member) == outermost and isinstance(body := event.body, Asked | Answered)
    ]
    pictures = _data_urls(shown_images(events, dict(trajectory.images)))
    return saved_page(
        one_line(plain[0], 80) if plain else "",
        {"trajectory": trajectory.to_json(), "pictures": orjson.dumps(pictures)},
        script() + source("saved.js"),
        stylesheet(),
        plain,
    )


def script() -> str:
    """The renderer. It defines only `ovlReport` (see turn.js)."""
    return bundle(SCRIPTS)


def stylesheet() -> str:
    return styles(STYLES)


def shown_images(events: Sequence[Event], images: Mapping[str, Image]) -> list[Image]:
    """The pictures to embed. An overlay is never one: the page draws its layer on its parent."""
    questions = bodies(events, Asked)
    inputs = {image for asked in questions for image in asked.images}
    wanted = list(_touched(events, inputs))
    for asked in questions:
        wanted += _overview([images[id] for id in asked.images if id in images])
    shown: dict[str, Image] = {}
    for image in map(images.get, wanted):
        while image is not None:
            if image.origin.kind != "overlay":
                shown[image.id] = image
                if image.id in inputs:
                    break  # what an input was cut from is not part of the question
            image = image.parent
    return list(shown.values())


def _overview(inputs: Sequence[Image]) -> list[str]:
    """All of a few, the start of a long series, and of a video some frames from end to end."""
    if len(inputs) <= FULL_SIZE_PICTURES:
        return [image.id for image in inputs]
    if inputs[0].origin.kind == "frame":
        return [inputs[at].id for at in spread(range(len(inputs)), SPREAD_FRAMES)]
    return [image.id for image in inputs[:FIRST_INPUTS]]


def _touched(events: Sequence[Event], inputs: set[str]) -> Iterator[str]:
    """The images that a step made, drew on, or named in its arguments or code."""
    written = [str(called.call.arguments) for called in bodies(events, ToolCalled)]
    written += [ran.code for ran in bodies(events, CodeRan)]
    words = set(re.findall(r"\w+", " ".join(written)))
    for added in bodies(events, ImageAdded):
        if added.handle and (added.handle in words or added.image not in inputs):
            yield added.image
    for returned in bodies(events, ToolReturned):
        yield from returned.images.values()
        yield from (layer.image for layer in returned.layers)


def _data_urls(images: Sequence[Image]) -> dict[str, str]:
    share = math.sqrt(FULL_SIZE_PICTURES / max(len(images), FULL_SIZE_PICTURES))
    urls = {}
    for image in images:
        side = LONGEST_CROP_SIDE if image.origin.kind == "crop" else LONGEST_SIDE
        try:
            urls[image.id] = _data_url(image, side * max(share, SMALLEST_SHARE))
        except Exception as error:  # the page says so in its place, and still draws the evidence
            logging.getLogger(__name__).warning("the report leaves out %s: %s", image.name, error)
    return urls


def _data_url(image: Image, side: float) -> str:
    return Encoded.of(as_webp(image, side), "image/webp", image.size).data_url


def as_webp(image: Image, side: float) -> bytes:
    """Always encoded anew: a report gets shared, and a photo's own bytes say where it was taken."""
    return file_bytes(image.pixels(), "WEBP", within(image.size, side), quality=QUALITY, method=2)
