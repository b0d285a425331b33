"""Detections as sentences that even a tiny model reads correctly."""

from __future__ import annotations

import re

from openvlharness.agents.guided.bench import CONCLUSION, Bench, Finding
from openvlharness.agents.guided.wording import Wording
from openvlharness.capabilities.grounding import GUESS_WORTH_CHECKING
from openvlharness.capabilities.zoom import Zoom
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import as_boxes

SIDES = {
    **dict.fromkeys(("left", "leftmost"), "left"),
    **dict.fromkeys(("right", "rightmost"), "right"),
    **dict.fromkeys(("above", "over", "higher", "top"), "above"),
    **dict.fromkeys(("below", "under", "beneath", "underneath", "lower", "bottom"), "below"),
}
OPPOSITE = {"left": "right", "right": "left", "above": "below", "below": "above"}
REFERENCE_LEADS = frozenset({"of", "to", "than", "from", "with", "against", *SIDES})
ANY_ONE = re.compile(r"\b(a|an|any|some|which|every|all|each) object")
COMPARISONS = {"more": 1, "fewer": -1, "less": -1}


async def count(bench: Bench, phrases: tuple[str, ...]) -> Finding | None:
    if (searches := await _searches(bench, phrases)) is None:
        return None
    if len(searches) == 1 and not len(searches[0][1]):  # "how many" presumes that there are some
        place, found = searches[0]
        searches = [(place, bench.likeliest(found, GUESS_WORTH_CHECKING) or found)]
    counts, wording = [len(found) for _, found in searches], bench.wording
    sentences = [
        f"The number of {_name(found)} in {place} is {len(found)}." for place, found in searches
    ]
    settles = _settles(wording, phrases, searches)
    signs = [COMPARISONS[word] for word in wording.words if word in COMPARISONS]
    if signs and settles and len(counts) == len(phrases) == 2:
        lead = signs[0] * (counts[0] - counts[1])
        winner = phrases[0] if lead > 0 else phrases[1] if lead < 0 else "neither"
        polar = "yes" if lead > 0 else "no"
        answer = abs(lead) if "many" in wording.words else polar if wording.is_polar else winner
        sentences += [CONCLUSION.format(answer)] if lead >= 0 or "many" not in wording.words else []
    elif len(counts) > 1 and not signs and not {"each", "which"} & set(wording.words):
        sentences.append(f"The number in all is {sum(counts)}.")
        if settles and len(phrases) == 1 and not bench.places:  # frames show the same things
            sentences.append(CONCLUSION.format(sum(counts)))
    elif len(counts) == 1 and settles and not signs:
        sentences.append(CONCLUSION.format(counts[0]))
    return Finding(" ".join(sentences), settles)


async def exists(bench: Bench, phrases: tuple[str, ...]) -> Finding | None:
    if (searches := await _searches(bench, phrases)) is None:
        return None
    settles = _settles(bench.wording, phrases, searches)
    if not settles and not bench.dialogue.profile.evidence_with_image:
        return None  # a tiny model would take "there is a car" for "there is a red car"
    sentences = [
        f"{place} shows {_name(found)}." if len(found) else f"{place} shows no {found.query}."
        for place, found in searches
    ]
    present = {found.query for _, found in searches if len(found)}
    holds = bool(present) if "or" in bench.wording.words else len(present) == len(phrases)
    if settles:
        sentences[0] = f"{'Yes' if holds else 'No'}, {sentences[0]}"
    return Finding(" ".join(s[0].upper() + s[1:] for s in sentences), settles)


async def locate(bench: Bench, phrases: tuple[str, ...]) -> Finding | None:
    """Where the first phrase is: from the second, or else within the picture."""
    picture, wording = bench.pictures[0], bench.wording
    # "Is it looking to the left?" and "which cup is on the left?" are not about where "the" is.
    is_plain = wording.asks_only_about(phrases, {*SIDES, "one"}) and not ANY_ONE.search(
        wording.outline
    )
    if bench.dialogue.profile.routing == "embeddings" and not is_plain:
        return None
    if (found := await bench.boxes(phrases[:2])) is None:
        return None
    boxes = as_boxes([*found, (0, 0, *picture.image.size)])
    (x, y), (other_x, other_y) = ((boxes[:2, :2] + boxes[:2, 2:]) / 2).tolist()
    across, down = "left" if x < other_x else "right", "above" if y < other_y else "below"
    asked = {SIDES[word] for word in wording.words if word in SIDES}
    sides = [side for side in (across, down) if {side, OPPOSITE[side]} & asked]
    if not sides:
        sides = [across if "side" in wording.words or abs(x - other_x) > abs(y - other_y) else down]
    text = " ".join(_relation(phrases, side) for side in sides)
    if not is_plain:
        return Finding(text)
    holds, is_choice = asked == set(sides), wording.phrases[1:] and wording.phrases[1].lead == "or"
    if len(asked) == 1 and wording.is_polar:
        return Finding(f"{'Yes' if holds else 'No'}. {text}", settles=True)
    names_a_thing = len(asked) == 1 and is_choice and len(phrases) > 1
    answer = f"the {phrases[0 if holds else 1]}" if names_a_thing else " and ".join(sides)
    return Finding(f"{text} {CONCLUSION.format(answer)}", settles=True)


async def inspect(bench: Bench, phrases: tuple[str, ...]) -> Finding | None:
    """A close-up of the first phrase."""
    picture = bench.pictures[0]
    if (boxes := await bench.boxes(phrases[:1])) is None:
        return None
    coords = bench.dialogue.context.box_format.from_pixels(boxes[0], picture.image.size)
    (result,) = await bench.call(Zoom.name, [{"image_id": picture.handle, "coords": coords}])
    if result.error:
        return None
    return Finding(
        f"A close-up of the {phrases[0]} follows.", False, tuple(result.message.pictures)
    )


def subject_then_reference(wording: Wording) -> tuple[str, ...]:
    """In "left of the cup" and "compared with the cup" the cup is the reference, even if first."""
    phrases = sorted(wording.phrases[:2], key=lambda phrase: phrase.lead in REFERENCE_LEADS)
    return tuple(phrase.text for phrase in phrases)


async def _searches(bench: Bench, phrases: tuple[str, ...]) -> list[tuple[str, Detections]] | None:
    searches = []
    for picture in bench.targets():
        if (found := await bench.find(phrases, picture)) is None:
            return None
        searches += [(bench.place(picture), detections) for detections in found]
    return searches


def _settles(
    wording: Wording, phrases: tuple[str, ...], searches: list[tuple[str, Detections]]
) -> bool:
    """Finding none settles any narrower question too, unless that is a negative one."""
    if not any(len(found) for _, found in searches):
        return not wording.is_negative
    return wording.asks_only_about(phrases) and not any(found.unchecked for _, found in searches)


def _name(found: Detections) -> str:
    """Only what was checked is claimed."""
    if not (found.unchecked and len(found)):
        return found.query
    return f"{' or '.join(dict.fromkeys(found.labels))} (of any kind)"


def _relation(phrases: tuple[str, ...], side: str) -> str:
    if len(phrases) == 1:
        half = {"above": "at the top", "below": "at the bottom"}.get(side, f"on the {side}")
        return f"The {phrases[0]} is {half}."
    relation = side if side in ("above", "below") else f"to the {side} of"
    return f"The {phrases[0]} is {relation} the {phrases[1]}."
