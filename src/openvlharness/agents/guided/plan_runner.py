"""Running a photo plan: finding and filtering its objects with tools, then computing the answer."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from openvlharness.agents.guided.plan import (
    ConditionPlan,
    CountComparisonPlan,
    CountPlan,
    PhotoPlan,
    PositionPlan,
    PresumptionPlan,
    SizePlan,
    ThresholdPlan,
)
from openvlharness.agents.guided.query import OPPOSITE_SIDE, word_set
from openvlharness.agents.guided.selection import ObjectSelection, name_by_position
from openvlharness.agents.guided.session import ToolSession
from openvlharness.backends.crop_check import SURE_PROBABILITY, CropChecker
from openvlharness.backends.detection.detr import classes_for_phrase, coco_class_names
from openvlharness.base.text import singularize, with_article
from openvlharness.documents.print_detection import looks_printed
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import Boxes, as_boxes, box_areas
from openvlharness.models.types import ImagePart
from openvlharness.tools.base import Evidence
from openvlharness.tools.grounding import detections_layer
from openvlharness.trajectory.sources import DerivedAnswer, Source

FILTER_TOOL = "Filter_By_Position"
SURE_SCORE = 0.98  # such an object is there, even if the count as a whole is in doubt
MAX_ABSENT_SCORE = 0.1  # of the best candidate, if a search that found nothing is to be trusted
MIN_CLEAR_OFFSET = 0.25  # between two centers, as a fraction of the smaller box's side
MIN_CLEAR_SIZE_RATIO = 1.2  # of lengths
MAX_SUBJECT_CANDIDATES = 4  # among more, "the man" is not one object that crops could single out


class _Unsettled(Exception):
    """The tools have nothing better to offer than the model's own look at the image."""


class _Absent(Exception):
    """An object that the question presumes is not in the image."""


@dataclass(frozen=True)
class SelectedObjects:
    """The objects that a selection matched, in each of the question's images."""

    found: tuple[Detections, ...]
    doubt: str = ""
    """Why they may not be exactly the objects that the selection means."""

    def __len__(self) -> int:
        return sum(map(len, self.found))

    @property
    def count_range(self) -> tuple[float, float]:
        """The least and the greatest number of such objects that there can be."""
        if not self.doubt:
            return len(self), len(self)
        return sum(int((each.scores >= SURE_SCORE).sum()) for each in self.found), math.inf

    @property
    def sources(self) -> tuple[Source, ...]:
        boxes = [Source.in_image(each.image, one.box) for each in self.found for one in each]
        return tuple(boxes or (Source.in_image(each.image) for each in self.found))


async def run_plan(
    session: ToolSession, plan: PhotoPlan, images: Sequence[ImagePart]
) -> DerivedAnswer | None:
    """Compute a plan's answer, which is `unchecked` if the evidence is in doubt.

    Returns None if the model alone should answer. An answer with no text only says where to look.
    """
    runner = _PlanRunner(session, images)
    if len(images) > 1 and not isinstance(plan, CountPlan | ThresholdPlan | CountComparisonPlan):
        return None
    try:
        match plan:
            case CountPlan():
                return await runner.count(plan)
            case ThresholdPlan():
                return await runner.test_threshold(plan)
            case CountComparisonPlan():
                return await runner.compare_counts(plan)
            case ConditionPlan():
                return await runner.test_condition(plan)
            case PositionPlan():
                return await runner.find_side(plan)
            case SizePlan():
                return await runner.compare_sizes(plan)
            case PresumptionPlan():
                presumed = await runner.presumed(ObjectSelection(text="", name=plan.subject.name))
                return DerivedAnswer("", "unchecked", presumed.sources)
    except _Unsettled:
        return None
    except _Absent as absent:
        places = tuple(Source.in_image(part.image) for part in images)
        return DerivedAnswer("", "not_found", places, f"No {absent} was found in the image")


@dataclass(frozen=True)
class _PlanRunner:
    session: ToolSession
    images: Sequence[ImagePart]

    async def count(self, plan: CountPlan) -> DerivedAnswer:
        groups = [await self.select(term) for term in plan.terms]
        total = _union(groups)
        return _answer(str(len(total)), _describe_counts(groups), groups, total.doubt)

    async def test_threshold(self, plan: ThresholdPlan) -> DerivedAnswer:
        groups = [await self.select(term) for term in plan.terms]
        tested = groups if plan.each else [_union(groups)]
        holds, doubt = all(plan.minimum <= len(g) <= plan.maximum for g in tested), ""
        for group in tested:
            least, most = group.count_range
            if most < plan.minimum or least > plan.maximum:
                return _answer("No", _describe_counts(groups), groups)
            if least < plan.minimum or most > plan.maximum:
                doubt = group.doubt
        return _answer(_yes_or_no(holds), _describe_counts(groups), groups, doubt)

    async def compare_counts(self, plan: CountComparisonPlan) -> DerivedAnswer:
        groups = first, second = await self.select(plan.first), await self.select(plan.second)
        difference, doubt = len(first) - len(second), first.doubt or second.doubt
        margin = plan.sign * difference
        if plan.asks == "difference":
            text = str(abs(difference))
        elif plan.asks == "by how many":
            text = str(margin) if margin >= 0 else f"0: it is the other way round, by {-margin}"
        elif plan.asks == "whether":
            text = _yes_or_no(margin > 0 if plan.sign else not difference)
        else:
            text = (plan.first if margin > 0 else plan.second).text if margin else "neither"
        larger, smaller = groups if difference > 0 else groups[::-1]
        if plan.asks in ("whether", "which") and larger.count_range[0] > smaller.count_range[1]:
            doubt = ""
        return _answer(text, _describe_counts(groups), groups, doubt)

    async def test_condition(self, plan: ConditionPlan) -> DerivedAnswer:
        subject = plan.subject
        if subject.is_specific:
            candidates = await self.presumed(ObjectSelection(text="", name=subject.name))
            if len(candidates) > MAX_SUBJECT_CANDIDATES:
                raise _Unsettled
        objects = await self.presumed(subject)
        conditions = (*subject.conditions, plan.condition)
        passed = await self.select(replace(subject, conditions=conditions, pick=""))
        count = len(set(objects.sources) & set(passed.sources))
        doubt = objects.doubt or passed.doubt
        # About one object, the model is as good with the whole image as with a doubtful crop.
        if subject.is_specific and (len(objects) > 1 or (doubt and not subject.pick)):
            raise _Unsettled
        explanation = f"{count} of {len(objects)} found ({subject.name}): {plan.condition}"
        return _answer(_yes_or_no(count == len(objects)), explanation, [objects], doubt)

    async def find_side(self, plan: PositionPlan) -> DerivedAnswer:
        groups = [await self.presumed(plan.subject)]
        groups += [await self.presumed(plan.reference)] if plan.reference else []
        boxes = [_by_score(group) for group in groups]
        others = boxes[1] if plan.reference else as_boxes((0, 0, *self.images[0].image.size))
        offsets = _offsets(boxes[0], others, plan.side)
        holds, doubt = bool(offsets[0, 0] > 0), ""
        side = plan.side if holds else OPPOSITE_SIDE[plan.side]
        # An object that the detector may have missed is not "the" object of the question.
        if any(group.doubt and not group.count_range[0] for group in groups):
            doubt = next(group.doubt for group in groups if group.doubt)
        elif (offsets * (1 if holds else -1)).min() < MIN_CLEAR_OFFSET:
            doubt = "the objects are nearly in line, or there are several"
        reference = plan.reference.text if plan.reference else "the middle of the image"
        texts = {"whether": _yes_or_no(holds), "side": side}
        text = texts.get(plan.asks) or (plan.subject.text if holds else reference)
        relation = side if side in ("above", "below") else f"to the {side} of"
        return _answer(text, f"{plan.subject.text} is {relation} {reference}", groups, doubt)

    async def compare_sizes(self, plan: SizePlan) -> DerivedAnswer:
        groups = [await self.presumed(term) for term in plan.terms]
        doubt = next((g.doubt for g in groups if g.doubt), "")
        if len(groups) == 1:
            boxes = groups[0].found[0].boxes
            boxes = boxes[np.argsort(boxes[:, 0] + boxes[:, 2])]
            names = [name_by_position(index, len(boxes)) for index in range(len(boxes))]
        else:
            boxes, names = as_boxes([_by_score(g)[0] for g in groups]), [t.text for t in plan.terms]
            doubt = doubt or ("there are several" if max(map(len, groups)) > 1 else "")
        if len(boxes) < 2:
            raise _Unsettled
        is_height = plan.comparative.startswith("tall")
        sizes = boxes[:, 3] - boxes[:, 1] if is_height else np.sqrt(box_areas(boxes))
        order = np.argsort(sizes if plan.comparative.startswith("small") else -sizes)
        small, large = sorted(order[:2], key=lambda index: sizes[index])
        ratio = sizes[large] / max(sizes[small], 1)
        # What stands lower in a photo is nearer. Between kinds, the real size is what is meant.
        is_nearer = boxes[large, 3] - boxes[small, 3] > boxes[small, 3] - boxes[small, 1]
        if len({term.name for term in plan.terms}) > 1 and is_nearer:
            doubt = "the larger one may only be nearer"
        elif ratio < MIN_CLEAR_SIZE_RATIO:
            doubt = "they are of nearly the same size"
        elif min(boxes[small, :2].min(), (self.images[0].image.size - boxes[small, 2:]).min()) < 2:
            doubt = "the smaller one is cut off by the edge"
        text = _yes_or_no(order[0] == 0) if plan.asks == "whether" else names[order[0]]
        measure = f"{ratio:.1f} times the height" if is_height else f"{ratio**2:.1f} times the area"
        explanation = f"in the image, {names[large]} has {measure} of {names[small]}"
        return _answer(text, explanation, groups, doubt)

    async def presumed(self, selection: ObjectSelection) -> SelectedObjects:
        """Select objects that the question presumes, so that a weak candidate is better than none.

        They are absent only if the detector and the model agree on that.
        """
        part = self.images[0]
        if len(found := await self._detect(selection.name, (), part)):
            if len(selected := await self.select(selection)):
                return selected
        elif not (_is_easily_missed(selection.name) or await self._absence_doubt(found)):
            name, state = singularize(selection.name), self.session.state
            question = f"Is there {with_article(name)} in this image?"
            whole = (0, 0, *part.image.size)
            seen = await CropChecker(state.model).check(part.image, whole, question, state.context)
            if seen <= 1 - SURE_PROBABILITY:
                raise _Absent(name)
        elif not selection.conditions and (guess := self.session.best_detection(found)):
            return SelectedObjects((guess,), f"the detector is unsure of '{selection.name}'")
        raise _Unsettled

    async def select(self, selection: ObjectSelection) -> SelectedObjects:
        """Find a selection's objects in every image, and apply its filters."""
        # The counter only works where like objects lie on one surface, which is then the place.
        is_on_surface = not word_set("surfaces").isdisjoint(selection.place.split())
        if selection.place and not (selection.is_coco_class or is_on_surface):
            raise _Unsettled
        conditions = () if selection.place else selection.conditions
        groups = []
        for part in self.images:
            found = await self._detect(selection.name, conditions, part)
            doubt = found.unreliable
            if found.query == selection.name and not len(found):  # there was nothing to check
                # "Computer screens" are looked for as TVs, and one may be part of a laptop.
                is_synonym = " " in selection.name and not _is_class_name(selection.name)
                if (is_synonym and selection.is_coco_class) or await self._absence_doubt(found):
                    raise _Unsettled
            elif not len(found) and _is_kind_of_thing(selection):
                raise _Unsettled  # its class was found, and the model may only call it otherwise
            elif found.unchecked or (
                selection.place and (selection.is_coco_class or selection.conditions)
            ):
                raise _Unsettled
            elif selection.place:
                found = replace(found, scores=np.minimum(found.scores, SURE_PROBABILITY))
                doubt = f"'{selection.place}' was not checked"
            elif len(found) and (selection.side or selection.pick):
                found, unclear = await self._filter_by_position(found, selection, part)
                doubt = doubt or unclear
            groups.append(SelectedObjects((found,), doubt))
        return _union(groups)

    async def _detect(self, name: str, conditions: Sequence[str], part: ImagePart) -> Detections:
        if (searches := await self.session.detect([name], part, conditions)) is None:
            raise _Unsettled
        return searches[0]

    async def _absence_doubt(self, found: Detections) -> bool:
        """Whether a search that found nothing may have missed something."""
        if found.unreliable or found.best_guess is None:
            return bool(found.unreliable)
        if found.best_guess.scores[0] > MAX_ABSENT_SCORE:
            return True
        # Detectors are trained on photos, and overlook what is drawn.
        return await asyncio.to_thread(lambda: looks_printed(found.image.pixels()))

    async def _filter_by_position(
        self, found: Detections, selection: ObjectSelection, part: ImagePart
    ) -> tuple[Detections, str]:
        """Keep the objects on the selection's side, or the one that it picks, with any doubt."""
        doubt, others = "", as_boxes((0, 0, *part.image.size))
        if selection.reference:
            reference = await replace(self, images=[part]).presumed(selection.reference)
            others, doubt = _by_score(reference), reference.doubt
        if selection.side:
            offsets = _offsets(found.boxes, others, selection.side)
            keep, verdict = offsets[:, 0] > 0, f"not {selection.side}"
            is_clear = (offsets * np.sign(offsets[:, :1]) >= MIN_CLEAR_OFFSET).all(axis=1)
        else:
            across, areas = found.boxes[:, 0] + found.boxes[:, 2], box_areas(found.boxes)
            keys = {"left": -across, "right": across, "largest": areas, "smallest": -areas}
            keep = np.arange(len(found)) == keys[selection.pick].argmax()
            verdict, is_clear = f"not the {selection.pick} one", np.ones(len(found), bool)
        rejected = replace(found, labels=(verdict,) * len(found))[~keep]
        evidence = Evidence(
            f"{keep.sum()} of {len(found)} kept", layers=[detections_layer(rejected, "rejected")]
        )
        if len(rejected):
            await self.session.record(FILTER_TOOL, selection.side or selection.pick, evidence)
        found = replace(found, scores=np.where(is_clear & (not doubt), found.scores, 0.5))
        return found[keep], doubt or ("" if is_clear.all() else "an object is on neither side")


def _is_kind_of_thing(selection: ObjectSelection) -> bool:
    """Whether a selection narrows a class of things by a noun, as "monitor" does "tv"."""
    is_person = singularize(selection.name) == "person"
    return not is_person and any(each.startswith(("a ", "an ")) for each in selection.conditions)


def _is_class_name(name: str) -> bool:
    return not {name, singularize(name)}.isdisjoint(coco_class_names())


def _answer(
    text: str, explanation: str, groups: Sequence[SelectedObjects], doubt: str = ""
) -> DerivedAnswer:
    explanation = explanation[0].upper() + explanation[1:] + (f"; but {doubt}" if doubt else "")
    return DerivedAnswer(
        text, "unchecked" if doubt else "measured", _union(groups).sources, explanation
    )


def _union(groups: Sequence[SelectedObjects]) -> SelectedObjects:
    """Join groups, counting once an object that is in two, as in "people and children"."""
    seen: set[object] = set()
    found = []
    for each in (each for group in groups for each in group.found):
        keys = [(each.image.id, one.box) for one in each]
        found.append(each[np.array([key not in seen for key in keys], bool)])
        seen.update(keys)
    return SelectedObjects(tuple(found), next((g.doubt for g in groups if g.doubt), ""))


def _describe_counts(groups: Sequence[SelectedObjects]) -> str:
    sums = (" + ".join(str(len(each)) for each in group.found) for group in groups)
    names = (max((each.query for each in group.found), key=len) for group in groups)
    return ", ".join(f"{count} found for '{name}'" for count, name in zip(sums, names, strict=True))


def _by_score(group: SelectedObjects) -> Boxes:
    (found,) = group.found
    return found.boxes[np.argsort(-found.scores, kind="stable")]


def _offsets(boxes: Boxes, others: Boxes, side: str) -> NDArray[np.float64]:
    """Return how far each box's center is to one side of each other's, in the smaller's extent."""
    axis = 0 if side in ("left", "right") else 1
    first, second = boxes[:, None, axis::2], others[None, :, axis::2]
    extents = np.minimum(np.ptp(first, axis=2), np.ptp(second, axis=2))
    shifts = np.asarray((first.mean(axis=2) - second.mean(axis=2)) / np.maximum(extents, 1))
    return shifts if side in ("right", "below") else -shifts


def _is_easily_missed(name: str) -> bool:
    """Whether the name is of a COCO class that is often small, half hidden or taken for another."""
    if (parsed := classes_for_phrase(name)) is None:
        return False
    return not word_set("conspicuous_classes").issuperset(chain(*parsed.class_groups))


def _yes_or_no(holds: object) -> str:
    return "Yes" if holds else "No"
