"""What an answer rests on: its basis, and the places in the input that support it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from openvlharness.base.dates import DateOrder
from openvlharness.base.text import Json
from openvlharness.media.geometry import Box, as_boxes
from openvlharness.media.image import Image

Basis = Literal["measured", "quoted", "not_found", "unchecked"]
"""`measured`: a tool or code computed the answer, and checked every condition of the question.
`quoted`: it is printed or spoken at a place that the evidence ties to the question.
`not_found`: all the input was searched, and what the question presumes is not there.
`unchecked`: the model said so."""

BASES: tuple[Basis, ...] = ("measured", "quoted", "not_found", "unchecked")
"""Every basis, from the strongest to the weakest."""


@dataclass(frozen=True)
class Source:
    """A place in the input that supports an answer. What does not apply is None."""

    file: str
    """The input file, as the user named it."""
    _: KW_ONLY
    page: int | None = None
    """The page of a document, from 1."""
    time: float | None = None
    """The moment in a video or recording, in seconds."""
    box: Box | None = None
    """Left, top, right and bottom, in the pixels of the upright image or the rendered page."""
    quote: str | None = None
    """The words that are printed or spoken there."""
    image: str | None = field(default=None, repr=False, compare=False)
    """The id of the image, page or frame in the trajectory."""

    @classmethod
    def in_image(cls, image: Image, box: Box | None = None, quote: str | None = None) -> Source:
        """Return the source for a box in an image. A box in a crop is mapped to its original."""
        original = image.original
        if box is None and image.size != original.size:
            box = (0, 0, *image.size)
        if box is not None:
            (mapped,) = image.to_original(as_boxes([box])).round(1).tolist()
            box = (mapped[0], mapped[1], mapped[2], mapped[3])
        page, time = original.origin.page, original.origin.seconds
        return cls(original.file, page=page, time=time, box=box, quote=quote, image=original.id)

    @property
    def place(self) -> str:
        """The file with its page or time, such as "lease.pdf, page 37"."""
        page = "" if self.page is None else f", page {self.page}"
        return self.file + page + ("" if self.time is None else f" at {self.time:.1f} s")

    def as_json(self) -> Json:
        """The source as a dictionary of `file`, `page`, `time`, `box` and `quote`."""
        place = {"file": self.file, "page": self.page, "time": self.time}
        return place | {"box": self.box and list(self.box), "quote": self.quote}


@dataclass(frozen=True)
class DerivedAnswer:
    """An answer that code worked out from evidence, with its basis and sources."""

    text: str
    """The bare answer. Empty if it was not found, or if code found only where to look."""
    basis: Basis
    sources: tuple[Source, ...] = ()
    """The supporting places, best first."""
    explanation: str = ""
    """How the answer follows from the evidence, or for `not_found`, what was looked for."""
    _: KW_ONLY
    ambiguous: bool = False
    """Whether it is a date that is unchecked only because either number may be the month."""
    usual_date_order: DateOrder | None = None
    """For a date, the order of day and month that is usual with its document's currency or tax."""


def weakest_basis(bases: Iterable[Basis]) -> Basis:
    """Return the weakest of some bases, or `unchecked` if there are none."""
    return max(bases, key=BASES.index, default="unchecked")
