"""Choosing the mask proposals that are objects of one kind, and judging whether the count holds.

The thresholds were tuned on pictures of coins, cards, pills and screws (`perf/counting.py`).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from openvlharness.backends.counting.proposals import (
    FEATURE_SPREAD,
    Floats,
    MaskProposal,
    MaskProposer,
    dilate,
    normalize,
)
from openvlharness.backends.embedding import PatchFeatures

MAX_SALIENT_PROMPTS, MAX_SIMILAR_PROMPTS = 32, 96
MIN_PROMPT_SIMILARITY = 0.35  # of the examples' similarity to themselves

MIN_QUALITY = 0.7
MIN_SIMILARITY = 0.5  # the cosine between an object and the examples
MIN_MEAN_SIMILARITY = 0.65  # between an object and its group's mean
MAX_AREA_RATIO = 6
MAX_OVERLAP = 0.4  # of the smaller mask
WHOLE_BONUS = 0.2  # favours masks of twice the example's area, so that wholes beat their parts

MIN_SALIENT_SIMILARITY = 0.4
MAX_ATTENTION = 6  # times the mean, since a few background patches draw far more
MAX_SMALL_FRACTION = 0.03  # of the image; a larger mask may cover several objects
MAX_PART_SIMILARITY = 0.72  # a mask more like its surroundings is a part, such as a card's pip
SINGLE_OBJECT_WEIGHT = 0.65  # one mask is often several objects that overlap
MIN_ATTENTION_SHARE = 0.12

PLAIN_SCENE_COMPONENTS, MAX_RESIDUAL_VARIANCE = 4, 0.31
TRIAL_THRESHOLDS = (0.55, 0.6), (0.7, 0.8)  # looser and stricter: similarity, then quality
MIN_NEAR_MISS_SIMILARITY = 0.45
MIN_MISSED_SIMILARITY = 0.7  # of the objects' own similarity
MAX_MISSED_AREA = 0.5  # of an object


@dataclass(frozen=True)
class ObjectPrototype:
    """What the objects of one kind look like, and their area in cells of the mask grid."""

    feature: Floats
    area: float

    @classmethod
    def of(cls, members: Sequence[MaskProposal]) -> ObjectPrototype:
        feature = normalize(np.mean([member.feature for member in members], axis=0))
        return cls(feature, float(np.median([member.area for member in members])))


@dataclass(frozen=True)
class ObjectGroup:
    """The objects of one kind in one image or tile."""

    members: list[MaskProposal]
    complete: bool
    """Whether SAM was prompted at every place that looks like the objects."""
    doubt: str
    """Why their number may be wrong; else empty."""


def is_cluttered(patches: PatchFeatures) -> bool:
    """Whether an image shows more than a surface and a few kinds of thing on it.

    In such a scene, much of the features' variance lies beyond their first principal components.
    """
    tokens = normalize(patches.tokens).reshape(-1, patches.tokens.shape[-1])
    tokens = tokens - tokens.mean(axis=0)
    variances = np.linalg.eigvalsh(tokens @ tokens.T) / len(tokens)
    return bool(variances[:-PLAIN_SCENE_COMPONENTS].sum() > MAX_RESIDUAL_VARIANCE)


def find_similar(
    proposer: MaskProposer, prototype: ObjectPrototype, level: float, fixed: Sequence[MaskProposal]
) -> ObjectGroup:
    """Find the objects that look like a prototype, which include the `fixed` ones.

    `level` is the similarity that an example's own cells have to the prototype.
    """
    priority = proposer.similarity_map(prototype.feature) - MIN_PROMPT_SIMILARITY * level

    def first_pass() -> list[MaskProposal]:
        return select(proposer, prototype, MIN_SIMILARITY, fixed)

    complete = proposer.prompt(priority, MAX_SIMILAR_PROMPTS, lambda: proposer.union(first_pass()))
    if members := first_pass():
        prototype = ObjectPrototype(ObjectPrototype.of(members).feature, prototype.area)
        members = select(proposer, prototype, MIN_MEAN_SIMILARITY, fixed) or members
    doubt = _find_doubt(proposer, members, prototype, fixed) if members else ""
    return ObjectGroup(members, complete, doubt)


def similarity_level(proposer: MaskProposer, examples: Sequence[MaskProposal]) -> float:
    similarity = proposer.similarity_map(ObjectPrototype.of(examples).feature)
    return float(similarity[proposer.union(examples)].mean())


def find_salient_example(proposer: MaskProposer) -> MaskProposal | None:
    """Find the object whose look-alikes draw most of DINOv2's attention, if any draw enough."""

    def small_objects() -> list[MaskProposal]:
        limit = MAX_SMALL_FRACTION * math.prod(proposer.shape)
        return [p for p in proposer.proposals if p.quality >= MIN_QUALITY and p.area < limit]

    excess = np.minimum(proposer.attention, MAX_ATTENTION) - 1
    proposer.prompt(
        proposer.attention - 1, MAX_SALIENT_PROMPTS, lambda: proposer.union(small_objects())
    )
    weights = {p: float(excess[p.mask].sum()) * p.quality**2 for p in proposer.proposals}
    best, best_score = None, MIN_ATTENTION_SHARE * float(np.maximum(excess, 0).sum())
    for example, weight in weights.items():
        if weight <= 0 or example.quality < MIN_QUALITY or _is_part(proposer, example):
            continue
        group = select(proposer, ObjectPrototype.of([example]), MIN_SALIENT_SIMILARITY, [example])
        score = sum(weights[p] * float(p.feature @ example.feature) for p in group)
        if (score := score * (SINGLE_OBJECT_WEIGHT if len(group) == 1 else 1)) > best_score:
            best, best_score = example, score
    return best


def select(
    proposer: MaskProposer,
    prototype: ObjectPrototype,
    min_similarity: float,
    fixed: Sequence[MaskProposal] = (),
    min_quality: float = MIN_QUALITY,
) -> list[MaskProposal]:
    """Choose proposals that fit a prototype and do not overlap: the `fixed` ones, then the best."""
    ranks = {}
    for proposal in proposer.proposals:
        similarity = float(proposal.feature @ prototype.feature)
        ratio = max(proposal.area, 1) / prototype.area
        fits = similarity >= min_similarity and 1 / MAX_AREA_RATIO <= ratio <= MAX_AREA_RATIO
        if fits and proposal.quality >= min_quality:
            ranks[proposal] = similarity + proposal.quality - WHOLE_BONUS * abs(math.log(ratio / 2))
    kept: list[MaskProposal] = []
    for proposal in (*fixed, *sorted(ranks, key=lambda proposal: -ranks[proposal])):
        if all(proposer.overlap(proposal, other) <= MAX_OVERLAP for other in kept):
            kept.append(proposal)
    return kept


def _find_doubt(
    proposer: MaskProposer,
    members: Sequence[MaskProposal],
    prototype: ObjectPrototype,
    fixed: Sequence[MaskProposal],
) -> str:
    """Say why the number of members may be wrong, or return an empty string."""
    for similarity, quality in TRIAL_THRESHOLDS:
        if len(select(proposer, prototype, similarity, fixed, quality)) != len(members):
            return "some objects are unclear, or are hard to tell apart"
    typical = ObjectPrototype.of(members)
    near_misses = select(proposer, typical, MIN_NEAR_MISS_SIMILARITY, members)[len(members) :]
    covered, similarities = proposer.union(members), proposer.similarity_map(typical.feature)
    looks_alike = similarities > MIN_MISSED_SIMILARITY * similarities[covered].mean()
    missed_area = np.count_nonzero(looks_alike & ~dilate(covered, FEATURE_SPREAD))
    has_near_miss = not all(_is_part(proposer, each) for each in near_misses)
    if has_near_miss or missed_area > MAX_MISSED_AREA * typical.area:
        return "something similar was not counted"
    return ""


def _is_part(proposer: MaskProposer, proposal: MaskProposal) -> bool:
    return float(proposer.surroundings(proposal) @ proposal.feature) > MAX_PART_SIMILARITY
