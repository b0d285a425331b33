"""A detection row's image: where it belongs, its classes, and boxes in its pixels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from openvlharness.base.errors import InputError
from openvlharness.benchmarks.rows import Row, required, unusable
from openvlharness.benchmarks.tables.cells import list_cell
from openvlharness.benchmarks.visual.detection import replies
from openvlharness.benchmarks.visual.detection.matching import Found, Rectangle, Truth
from openvlharness.benchmarks.visual.readings import said
from openvlharness.media.geometry import GRID

# The cell in which a row carries its true boxes in COCO's own form, if they are known.
ANNOTATIONS = "coco_annotations"
LARGEST_SHARE, LARGEST_ON_GRID = 1.5, 1024


@dataclass(frozen=True)
class Picture:
    """`classes` has ids by lower-cased name. Unless `labelled`, there is one, and no domain."""

    labelled: bool
    domain: str
    id: int
    size: tuple[float, float]
    classes: dict[str, int]

    @classmethod
    def of(cls, row: Row, labelled: bool) -> Self:
        with _cell(row, "image_width or image_height", "a number"):
            size = float(row.text("image_width")), float(row.text("image_height"))
        if not labelled:
            with _cell(row, "index", "like val_<image id>_<category id>"):
                _, image, category = row.id.rsplit("_", 2)
                category = row.text("category_id") or category
                return cls(False, "", int(image), size, {"": int(float(category))})
        with _cell(row, "dataset_classes", "a list of {id, name}"):
            required(row, "dataset_classes")
            listed = list_cell(row.cell("dataset_classes"))
            classes = {each["name"].strip().lower(): int(each["id"]) for each in listed}
        with _cell(row, "index", "like <domain>_<split>_<image id>"):
            domain, _, image = row.id.rsplit("_", 2)
            return cls(True, row.text("domain") or domain, int(image), size, classes)

    def read(self, reply: str) -> list[Found]:
        """In the reply's own order, which settles ties in confidence."""
        scale: float | None = GRID
        if self.labelled:
            listed = replies.labelled(said(reply))
        else:
            listed = [(box, ()) for box in replies.unlabelled(said(reply))]
            largest = max((abs(value) for box, _ in listed for value in box), default=0)
            scale = 1 if largest <= LARGEST_SHARE else GRID if largest <= LARGEST_ON_GRID else None
        pairs = ((self._class(labels), self._in_pixels(box, scale)) for box, labels in listed)
        return [Found(category, box) for category, box in pairs if category is not None and box]

    def truths(self, row: Row) -> list[Truth]:
        if row.cell(ANNOTATIONS) is not None:
            with _cell(row, ANNOTATIONS, "a list of COCO annotations"):
                return [
                    Truth(note["category_id"], note["bbox"], note["area"], bool(note["iscrowd"]))
                    for note in list_cell(row.cell(ANNOTATIONS))
                ]
        required(row, "answer")
        truths, listed = [], list_cell(row.cell("answer"))
        with _cell(row, "answer", "a list of boxes"):
            if not self.labelled:
                areas = dict(enumerate(list_cell(row.cell("areas"))))
                listed = [
                    {"category_id": self.classes[""], "bbox_norm1k": box, "area": areas.get(at)}
                    for at, box in enumerate(listed)
                ]
            for note in listed:
                if box := self._in_pixels(tuple(map(float, note["bbox_norm1k"])), GRID):
                    area = float(note.get("area") or box[2] * box[3])
                    truths.append(Truth(int(note["category_id"]), box, area))
        return truths

    def _class(self, labels: tuple[str, ...]) -> int | None:
        if not labels and len(self.classes) == 1:
            return next(iter(self.classes.values()))
        names = (label.strip().lower() for label in labels)
        return next((self.classes[name] for name in names if name in self.classes), None)

    def _in_pixels(self, corners: replies.Corners, scale: float | None) -> Rectangle | None:
        """None if nothing of it lies in the image. With no `scale`, it is in pixels already."""
        x1, y1, x2, y2 = (
            min(max(value * side / scale if scale else value, 0), side)
            for value, side in zip(corners, self.size * 2, strict=True)
        )
        width, height = abs(x2 - x1), abs(y2 - y1)
        return [min(x1, x2), min(y1, y2), width, height] if width and height else None


@contextmanager
def _cell(row: Row, column: str, expected: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
        raise unusable(row, column, expected) from None
