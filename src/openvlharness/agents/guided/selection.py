"""Parsing a description such as "people in red shirts" into the objects that it selects."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from openvlharness.agents.guided.query import (
    SIDE_WORDS,
    STOP_WORDS,
    Sentence,
    word_pattern,
    word_set,
)
from openvlharness.backends.detection.detr import classes_for_phrase
from openvlharness.base.numerals import ORDINALS
from openvlharness.base.text import singularize, with_article

MAX_CONDITIONS = 3
PICKS = SIDE_WORDS | dict.fromkeys(("biggest", "bigger", "larger"), "largest")
PICKS["smaller"] = "smallest"


def _any_of(*names: str) -> str:
    return f"(?:{'|'.join(sorted(word_set(*names), key=len, reverse=True))})"


COLOR = rf"(?:(?:dark|light) )?{_any_of('colors')}"
STATE = rf"(?:{COLOR}(?: and {COLOR})?|{word_pattern('state')})"
THING_WORD = rf"(?!(?:{'|'.join(sorted(STOP_WORDS))}|{word_pattern('state')})\b)[a-z][a-z-]*"
THING_DETERMINER = r"(?:(?:an?|any|some|his|her|their) )?"
GARMENT = rf"{THING_DETERMINER}(?:{COLOR} )?(?:[a-z]+ )??{_any_of('garments')}(?:e?s)?"
POSSESSION = rf"{THING_DETERMINER}(?:{COLOR} |long |short )?{_any_of('possessions')}s?"
THING = rf"{THING_DETERMINER}{THING_WORD}(?: {THING_WORD}){{0,2}}"
HAVING = r"(?:with|have|has|having)"
# Each way to word a condition after the noun, with the verb that the crop is asked about.
CONDITION_FORMS = {
    rf"(?:wear(?:s|ing)?|dressed in) (?P<thing>{GARMENT}|{THING})": "wearing",
    rf"(?:in|{HAVING}) (?P<thing>{GARMENT})(?: on$)?": "wearing",
    rf"in (?P<thing>{COLOR})": "wearing",
    rf"{HAVING} (?P<thing>{POSSESSION})": "with",
    rf"(?:hold(?:s|ing)?) (?P<thing>{THING})": "holding",
    rf"(?:carry(?:ing)?|carries) (?P<thing>{THING})": "carrying",
    rf"(?:rides?|riding) (?P<thing>{THING})": "riding",
    rf"(?:(?<=is )|(?<=are )|(?<=not ))(?P<thing>{THING_DETERMINER}{_any_of('person_kinds')})": "",
    rf"(?P<state>{STATE})": "",
}
CONDITIONS = {
    re.compile(rf"(?P<not>not )?{form}(?![\w'-])"): verb for form, verb in CONDITION_FORMS.items()
}
DETERMINER = re.compile(
    r"(?:(?:all |both )?(?:of )?(?P<the>the|this|that|these|those)|an?|any|all|some) "
)
PREMODIFIER = re.compile(rf"(?:(?P<state>{STATE})|(?P<pick>{_any_of('picks')})) (?=[a-z])")
FILLER = re.compile(rf"{word_pattern('filler')}(?= |$)")
SIDE = re.compile(
    r"(?:(?:on|in|at) the (?P<half>left|right)(?:[ -]hand)?(?: side| half)?"
    r"(?! of| side| half| hand)\b"
    r"|(?:(?:(?:to|on) the )?(?P<side>left|right)(?: side)? of|(?P<level>above|below))"
    r" (?P<reference>the .+))"
)
PLACE = re.compile(
    rf"(?:\w+(?:ing|ed) )?{word_pattern('place_preposition')}"
    rf" (?:the|this|that)(?: {THING_WORD}){{1,3}}"
)


@dataclass(frozen=True, kw_only=True)
class ObjectSelection:
    """The objects that a description means: those of one name that pass some filters."""

    text: str
    """The description up to the end of its noun, such as "the red cups"."""
    name: str
    """What the detector is asked for."""
    conditions: tuple[str, ...] = ()
    """What each object's crop has to show, such as "red" or "not wearing a helmet"."""
    side: str = ""
    """The side of `reference`, or else of the image's center, on which the objects lie."""
    reference: ObjectSelection | None = None
    pick: str = ""
    """Keeps only the extreme object: "left", "right", "largest" or "smallest"."""
    place: str = ""
    """Words such as "on the table", which no tool checks."""
    is_specific: bool = False
    """Whether it presumes one particular object, as "the dog" does."""

    @classmethod
    def parse(cls, text: str) -> ObjectSelection | None:
        """Parse a description. Returns None unless every word is accounted for."""
        text = rest = " ".join(text.lower().split())
        if determiner := DETERMINER.match(rest):
            rest = rest[determiner.end() :]
        conditions, pick = list[str](), ""
        # "Orange" in "orange is there" is the noun, and "black bear" may be either.
        while (word := PREMODIFIER.match(rest)) and _leading_name(rest[word.end() :]):
            conditions += filter(None, [word["state"]])
            pick, rest = PICKS.get(word["pick"], word["pick"]) or pick, rest[word.end() :]
        if not (name := _leading_name(rest)):
            return None
        rest = rest.removeprefix(name)
        noun, kind = _split_kind(name)
        selection = cls(
            text=text.removesuffix(rest),
            name=noun,
            conditions=(*kind, *conditions),
            pick=pick,
            is_specific=bool(determiner and determiner["the"]) and singularize(name) == name,
        )
        return _with_postmodifiers(selection, _plain_conditions(rest.strip()))

    @property
    def is_coco_class(self) -> bool:
        """Whether finding none of a closed-set detector's classes proves that there is none."""
        classes = classes_for_phrase(self.name)
        return bool(classes and classes.exhaustive)


def split_description(phrase: str) -> tuple[str, tuple[str, ...]]:
    """Split "red cups" into a name and its conditions. A phrase with a position is left whole."""
    selection = ObjectSelection.parse(phrase)
    if selection and not (selection.place or selection.side or selection.pick):
        return selection.name, selection.conditions
    return phrase, ()


def split_conditions(question: str) -> tuple[str, tuple[str, ...]]:
    """Take the conditions out of a question about one kind of object.

    "When does the man in the grey shirt appear?" gives "when does the person appear?", with "a man"
    and "wearing a grey shirt". A question that names several objects is returned as it is.
    """
    text = _plain_conditions(question.lower())
    conditions = []
    for pattern, verb in CONDITIONS.items():
        worded = re.compile(rf" (?:(?:that|who) (?:is|are) )?{pattern.pattern}")
        if verb and (match := worded.search(text)):
            conditions.append(_condition(match, verb))
            text = text.replace(match[0], "", 1)
    colors = re.findall(rf"\b{COLOR}\b(?= {THING_WORD})", text)
    if len(colors) == len(re.findall(rf"\b{COLOR}\b", text)) == 1:
        conditions += colors
        text = text.replace(f"{colors[0]} ", "", 1)
    if kind := re.search(rf"\b{_any_of('person_kinds')}\b", text):
        noun, described = _split_kind(kind[0])
        conditions, text = [*described, *conditions], text.replace(kind[0], noun, 1)
    if not conditions or len(Sentence.parse(text).subjects) > 1:
        return question, ()
    return text, tuple(conditions)


def name_by_position(index: int, count: int, noun: str = "one") -> str:
    """Describe one of `count` objects in a row, by its index from the left."""
    if index in (0, count - 1):
        return f"the {'right' if index else 'left'} {noun}"
    return f"the middle {noun}" if count == 3 else f"the {ordinal(index)} {noun} from the left"


def ordinal(index: int) -> str:
    return ORDINALS[index] if index < len(ORDINALS) else f"no. {index + 1}"


def _plain_conditions(text: str) -> str:
    """Word every negation with "not", and "in the hat" as "in a hat"."""
    text = re.sub(rf"\b(in|with|wearing) the (?={GARMENT}\b)", r"\1 a ", text)
    text = re.sub(r"\b(?:do|does)(?: not|n't)\b", "not", text.replace("without ", "not with "))
    text = re.sub(r"\b(is|are)n't\b", r"\1 not", text)
    return re.sub(rf"\b({HAVING}|wear(?:s|ing)?|holding|carrying) no ", r"not \1 ", text)


def _leading_name(text: str) -> str:
    """Return the noun phrase at the start of a text, or "" if it is not a whole, countable one."""
    phrases = Sentence.parse(text).phrases
    if not phrases or phrases[0].start or phrases[0].truncated:
        return ""
    name = re.sub(
        rf"(?<!\bof) (?:{STATE}|{_any_of('person_kinds')}|wears?|holds?)\b.*", "", phrases[0].text
    )
    is_color = re.fullmatch(COLOR, name) and name != "orange"
    is_abstract = not word_set("uncountable").isdisjoint(map(singularize, name.split()))
    return "" if is_color or " can " in name or is_abstract or not text.startswith(name) else name


def _split_kind(name: str) -> tuple[str, tuple[str, ...]]:
    """Split a name such as "women" or "taxi" into its class, and the condition that sets it apart.

    A role such as "tourist" is left whole, because a crop does not show it.
    """
    classes = classes_for_phrase(name)
    if not (classes and classes.exhaustive and classes.unchecked == (name,)):
        return name, ()
    ((noun,),), kind = classes.class_groups, singularize(name)
    if noun == "person" and kind not in word_set("person_kinds"):
        return name, ()
    return "people" if noun == "person" and kind != name else noun, (with_article(kind),)


def _with_postmodifiers(selection: ObjectSelection, rest: str) -> ObjectSelection | None:
    """Add what follows the noun: conditions, a side and a place. None if anything else does."""
    position = 0
    while position < len(rest):
        if match := FILLER.match(rest, position):
            pass
        elif (match := SIDE.match(rest, position)) and not (selection.side or selection.pick):
            if match["half"] and selection.is_specific:
                selection = replace(selection, pick=match["half"])
            elif match["half"]:
                selection = replace(selection, side=match["half"])
            elif reference := ObjectSelection.parse(match["reference"]):
                side = match["side"] or match["level"]
                selection = replace(selection, side=side, reference=reference)
            else:
                return None
        elif match := PLACE.match(rest, position):
            selection = replace(selection, place=f"{selection.place} {match[0]}".strip())
        else:
            matches = ((form.match(rest, position), verb) for form, verb in CONDITIONS.items())
            match, verb = next((pair for pair in matches if pair[0]), (None, ""))
            # In "not sitting on the sofa", the negation covers the place too.
            if not match or (match["not"] and PLACE.match(rest, match.end() + 1)):
                return None
            conditions = (*selection.conditions, _condition(match, verb))
            selection = replace(selection, conditions=conditions)
        position = match.end() + 1
    return selection if len(selection.conditions) <= MAX_CONDITIONS else None


def _condition(match: re.Match[str], verb: str) -> str:
    """Word a matched condition for one object: "wearing hats" becomes "wearing a hat"."""
    groups = match.groupdict()
    if thing := groups.get("thing"):
        bare = re.sub(f"^{THING_DETERMINER}", "", thing)
        if bare.split()[-1] in word_set("pairs"):
            thing = bare
        elif bare != thing or singularize(bare) != bare:
            thing = with_article(singularize(bare))
    return " ".join(filter(None, ("not" if groups["not"] else "", verb, thing or groups["state"])))
