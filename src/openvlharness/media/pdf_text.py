"""Reading the text layer of a PDF page."""

from __future__ import annotations

import re
import unicodedata
from contextlib import closing
from dataclasses import dataclass

from openvlharness.media.detections import TextRegion
from openvlharness.media.document import PageText
from openvlharness.media.image import Image

MAX_GARBLED_FRACTION = 0.1
MAX_WORD_GAP = 0.65


@dataclass(frozen=True)
class TextLayer:
    regions: tuple[TextRegion, ...]


def skim_text_layer(image: Image) -> PageText | None:
    assert image.pdf
    with image.pdf.load() as page, closing(page.get_textpage()) as layer:
        text = layer.get_text_bounded()
    text = unicodedata.normalize("NFKC", re.sub("[\x02\ufffe\r]", "", text)).strip()
    garbled = sum(unicodedata.category(c) in ("Cc", "Co") and not c.isspace() for c in text)
    return PageText(text) if text and garbled < MAX_GARBLED_FRACTION * len(text) else None


def read_text_layer(image: Image) -> TextLayer | None:
    import pypdfium2

    if skim_text_layer(image) is None:
        return None
    assert image.pdf
    words: list[TextRegion] = []
    with image.pdf.load() as page, closing(page.get_textpage()) as layer:
        to_pixels = pypdfium2.PdfPosConv(page, (0, 0, *image.size, 0)).to_bitmap
        codes = (pypdfium2.raw.FPDFText_GetUnicode(layer, i) for i in range(layer.count_chars()))
        for match in re.finditer(r"[^\s\x02]+\x02?", "".join(map(chr, codes))):
            boxes = [layer.get_charbox(i, loose=True) for i in (match.start(), match.end() - 1)]
            xs, ys = zip(*(to_pixels(*b[i : i + 2]) for b in boxes for i in (0, 2)), strict=True)
            box = min(xs), min(ys), max(xs), max(ys)
            words.append(TextRegion(match[0].replace("\x02", "-"), box, 1.0))
    runs: list[list[TextRegion]] = []
    for word in words:
        if runs:
            _, top, right, bottom = runs[-1][-1].box
            gap = (word.box[0] - right) / max(1, bottom - top)
            if -0.3 < gap < MAX_WORD_GAP and top < (word.box[1] + word.box[3]) / 2 < bottom:
                runs[-1].append(word)
                continue
        runs.append([word])
    return TextLayer(tuple(map(TextRegion.from_words, runs)))
