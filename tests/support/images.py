"""Generated test images, and colour-based detection and segmentation backends for them."""

import base64
import io
from dataclasses import replace

import numpy as np
from PIL import ExifTags, Image, ImageColor, ImageDraw, ImageFont

from openvlharness.backends.protocols import UnknownPhraseError
from openvlharness.media.decode import decode_image
from openvlharness.media.detections import Detections, RleMask
from openvlharness.media.image import ImageLimits
from openvlharness.media.pixel_cache import PixelCache

RED, GREEN, BLUE, WHITE, BLACK = (255, 0, 0), (0, 128, 0), (0, 0, 255), (255,) * 3, (0,) * 3


def file_bytes(picture, kind="PNG", orientation=None, **options):
    """Encode a PIL image as a file of format `kind`, with an optional EXIF orientation."""
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def as_image(picture, name="picture.png"):
    return decode_image(file_bytes(picture), name, PixelCache())


def image_as_sent(image, **limits):
    """Return the PIL image that a model would receive under the given `ImageLimits`."""
    encoded = image.encoded(ImageLimits(**limits))
    picture = Image.open(io.BytesIO(base64.b64decode(encoded.base64)))
    assert (encoded.mime, encoded.size) == (Image.MIME[picture.format], picture.size)
    return picture


def draw_squares(size=(1000, 500), **boxes):
    """A white picture with rectangles, given as colour=[(left, top, right, bottom), ...]."""
    picture = Image.new("RGB", size, "white")
    for colour, regions in boxes.items():
        for region in regions:
            picture.paste(colour, region)
    return picture


def draw_red_blue_halves(size=(200, 100)):
    """Red on the left, blue on the right."""
    width, height = size
    return draw_squares(
        size, red=[(0, 0, width // 2, height)], blue=[(width // 2, 0, width, height)]
    )


def draw_text(*rows, size=(900, 300)):
    """Return a white picture with the given lines of black text."""
    picture = Image.new("RGB", size, "white")
    text, font = "\n".join(rows), ImageFont.load_default(48)
    ImageDraw.Draw(picture).multiline_text((40, 30), text, "black", font, spacing=30)
    return picture


def pdf_bytes(pictures):
    return file_bytes(pictures[0], "PDF", save_all=True, append_images=pictures[1:], resolution=200)


def is_near_colour(pixel, colour):
    return all(abs(a - b) <= 24 for a, b in zip(pixel, colour, strict=True))


def _colour_mask(image, colour):
    difference = np.abs(np.asarray(image.pixels()).astype(int) - ImageColor.getrgb(colour))
    return difference.max(axis=2) < 60


class SquareFinder:
    """Finds "red squares" and the like: patches of that colour that share no column.

    Plain "squares" are those of any of its colours.
    """

    async def detect(self, image, phrase, context):
        colour = phrase.split()[0]
        if phrase in ("square", "squares"):
            found = [await self.detect(image, each, context) for each in ("red", "green", "blue")]
            boxes = [box for each in found for box in each.boxes]
            count = len(boxes)
            return Detections(image, phrase, boxes, [0.9] * count, [phrase] * count, "squares")
        if colour not in ("red", "green", "blue"):
            raise UnknownPhraseError(phrase, "SquareFinder")
        hits = _colour_mask(image, colour)
        edges = np.flatnonzero(np.diff(hits.any(axis=0), prepend=False, append=False))
        boxes = []
        for left, right in edges.reshape(-1, 2):
            rows = np.flatnonzero(hits[:, left:right].any(axis=1))
            boxes.append((left, rows[0], right, rows[-1] + 1))
        return Detections(
            image, phrase, boxes, [0.9] * len(boxes), [phrase] * len(boxes), model="squares"
        )


class SquareMasker:
    """A segmenter that masks the pixels of the queried colour, and counts its calls."""

    def __init__(self):
        self.calls = 0

    async def segment(self, found, context):
        self.calls += 1
        hits, masks = _colour_mask(found.image, found.query.split()[0]), []
        for left, _, right, _ in found.boxes.astype(int):
            inside = (np.arange(hits.shape[1]) >= left) & (np.arange(hits.shape[1]) < right)
            masks.append(RleMask.from_array(hits & inside))
        return replace(found, masks=tuple(masks))
