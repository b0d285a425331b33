"""Many reviews as one short list of edits and suggestions. It holds no time and no set's order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from openvlharness.base.json_text import json_values
from openvlharness.base.text import clipped
from openvlharness.optimizers.advice import Ask
from openvlharness.optimizers.methods.tavo.credit import Review
from openvlharness.optimizers.search import Search
from openvlharness.optimizers.wording import excerpt, filled, listed

EDITS = {"add": 5, "remove": 3, "restructure": 3}  # how many of each are kept
SUGGESTIONS = ("result", "effectiveness", "quality", "collaboration")
SUGGESTIONS_KEPT = 5
LONGEST = 4000


def digest(search: Search, reviews: Sequence[Review], temperature: float) -> str:
    """Empty if the reviews ask for nothing."""
    sections = {
        f"To {kind}": edits for kind, edits in _merged_edits(search, reviews, temperature).items()
    }
    for kind in SUGGESTIONS:
        distinct = dict.fromkeys(_pooled(reviews, "suggestions", kind))
        sections[f"Suggestions on {kind}"] = list(distinct)[:SUGGESTIONS_KEPT]
    if not any(sections.values()):
        return ""
    sections["Mean scores, from 1 to 10"] = _mean_scores(reviews)
    text = "\n\n".join(f"{title}:\n{listed(items)}" for title, items in sections.items() if items)
    return clipped(text, LONGEST)


def _merged_edits(
    search: Search, reviews: Sequence[Review], temperature: float
) -> dict[str, list[str]]:
    """If a merge cannot be read, the edits that were asked for more than once stand in for it."""
    pooled = {kind: edits for kind in EDITS if (edits := _pooled(reviews, "edits", kind))}
    asks = []
    for kind, edits in pooled.items():
        shown = excerpt("Proposals", listed(edits), 12000)
        parts = filled("tavo_merge", kind=kind, edits=shown, count=EDITS[kind])
        asks.append(Ask("merge", parts, temperature))
    merged = {}
    for (kind, edits), reply in zip(pooled.items(), search.reflect_all(asks), strict=True):
        read = [texts for value in json_values(reply) if (texts := _texts(value))]
        repeated = [edit for edit, times in Counter(edits).most_common() if times > 1]
        merged[kind] = (read[-1] if read else repeated)[: EDITS[kind]]
    return merged


def _pooled(reviews: Iterable[Review], group: str, kind: str) -> list[str]:
    """Models put the kinds under their group, as they are asked to, or beside it."""
    found = []
    for review in reviews:
        grouped = review.said.get(group)
        found += _texts((grouped if isinstance(grouped, dict) else review.said).get(kind))
    return found


def _texts(value: object) -> list[str]:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _texts(item)]
    return [value.strip()] if isinstance(value, str) and value.strip() else []


def _mean_scores(reviews: Sequence[Review]) -> list[str]:
    scores: dict[str, list[float]] = {}
    for review in reviews:
        if isinstance(score := review.said.get("score"), int | float) and 1 <= score <= 10:
            scores.setdefault(review.role, []).append(score)
    return [f"{role}: {fmean(given):.1f}" for role, given in scores.items()]
