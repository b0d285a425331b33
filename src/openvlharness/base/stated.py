"""Which of the quantities in a reply answers the question."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

from openvlharness.base.dates import find_dates
from openvlharness.base.numbers import SCALE_WORDS
from openvlharness.base.parsing import UNSURE, answer_passages, topic
from openvlharness.base.quantities import CONTEXT_CHARS, Quantity, Relation, find_quantities
from openvlharness.base.units import CENTS, PENCE, Unit, unit_at

MAX_REPLY_CHARACTERS = 20_001
COUNTING = re.compile(r"\bhow many\b|\bcount\b|\bnumber of\b", re.IGNORECASE)
ASKS_FOR_YEAR = re.compile(
    r"\b(?:what|which)(?: \w+)? year\b|^when\b|\b(?:is|was|give|state) the (?:\w+ )?year\b|^year\b",
    re.IGNORECASE,
)
NOT_SHOWN = re.compile(
    r"(?:\bnot|n't|\bunable to) (?:be |clearly )?(?:read|see|seen|find|found|make out|visible"
    r"|shown?|legible|printed|listed|given|stated|provided|available|specified|mentioned)\b"
    r"|\bcannot (?:be )?(?:read|see|seen|find|found|make out)\b"
    r"|\b(?:illegible|unreadable|is unknown)\b",
    re.IGNORECASE,
)
_LABEL = re.compile(
    r"(?:\b(image|picture|photo|figure|frame|page|step|row|option|line|table|column|section"
    r"|invoice|receipt|order|room|aisle)(?: no\.?| number)? ?#?|#|\bno\. ?)$",
    re.IGNORECASE,
)
_SUMS_UP = re.compile(
    r"(?:=|\b(?:total(?:ing|s)?|altogether|in all|overall|so|therefore|thus|mak(?:es|ing)|gives"
    r"|leav(?:es|ing)|final count)\b)[^\d.\n]{0,40}$",
    re.IGNORECASE,
)
_SUMMED_UP = re.compile(r"(?: [a-z]+){0,2}? (?:in total|total\b(?!:)|altogether|in all)\b")
_INCIDENTAL = re.compile(
    r"(?:\([^()]*|\b(?:on|in|at|for|with|from|across|per|by|after|before|since|including|includes?"
    r"|excluding|which|because|out of"
    r"|(?:of|under|over|above|below|behind|beside|near|next to|inside|among) the)"
    r"(?: (?:the|an?|all|these|your|is|about))? )$",
    re.IGNORECASE,
)
_MAY_BE_ZERO = r"(?i)\b(?:how much|tax|vat|tip|discount|fee|charge|change)\b|^$"
_NOTHING = re.compile(
    r"^(?:no|none|nothing|nobody)\b|\b(?:are|is|see|has|have|contains?|shows?|found) "
    r"(?:no|none|nothing|nobody)\b|(?:n't|not) (?:\w+ )?any\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Mention:
    """A quantity with the words around it."""

    quantity: Quantity
    text: str
    before: str
    after: str

    @property
    def noun(self) -> set[str]:
        """What is counted, in the two or three words that follow."""
        stop = "and|or|in|on|at|total|for|with|after|including|by|from|because|but|which"
        phrase = re.match(rf"(?: (?!(?:{stop})\b)[^\W\d]+){{0,3}}", self.after)
        return topic(phrase[0] if phrase else "")

    @property
    def subject(self) -> set[str]:
        return topic(re.split(r"[,;.\n\d]|\band\b", self.before)[-1])

    @property
    def is_incidental(self) -> bool:
        """Whether it only qualifies another number, as in "$45 for 3 items"."""
        is_bound = self.quantity.relation in ("<", ">") and re.search(
            r"\b(?!(?:is|are|was|were|see|has|have)\b)[a-z]+ $", self.before
        )
        return bool(is_bound or _INCIDENTAL.search(self.before))


def stated_quantity(reply: str, question: str = "") -> Quantity | None:
    """The quantity that `reply` gives as its answer, which may be a bound.

    None if it gives none, only a range, or several with nothing to choose between them.
    """
    if len(reply) > MAX_REPLY_CHARACTERS:
        reply = f"{reply[: MAX_REPLY_CHARACTERS // 2]}\n{reply[-MAX_REPLY_CHARACTERS // 2 :]}"
    reply = reply.replace("’", "'")
    bold = {
        q.value.copy_abs()
        for part in re.findall(r"\*\*(.{1,200}?)\*\*", reply)
        for q in find_quantities(part)
    }
    for passage in answer_passages(reply):
        if ASKS_FOR_YEAR.search(question) or re.search(r"(?i)\byear\W*$", question):
            years = {day.year for printed in find_dates(passage) for day in printed.readings}
            years |= set(map(int, re.findall(r"(?<=[a-z] )[12]\d{3}\b", passage)))
            if len(years) == 1 and not find_quantities(passage):
                return Quantity(Decimal(years.pop()))
        declines = UNSURE.search(passage) or NOT_SHOWN.search(passage)
        if found := _candidates(passage, question, bool(declines)):
            if _none_of_what_was_asked(passage, question, found):
                return Quantity(Decimal(0))
            chosen = _chosen(found, question, bold)
            if not chosen or chosen.quantity.relation in ("range", "unclear"):
                return None
            return _in_context(chosen, question, reply)
        if _says_zero(passage, question) and not declines:
            return Quantity(Decimal(0))
    return None


def stated_number(reply: str, question: str = "") -> Decimal | None:
    """The exact number that `reply` gives, in the unit and scale that the question names."""
    quantity = stated_quantity(reply, question)
    return None if quantity is None else number_for(quantity, question)


def number_for(quantity: Quantity, question: str) -> Decimal | None:
    """A quantity as a bare number. None if it is inexact, or not of the question's unit."""
    if quantity.exact is None:
        return None
    unit = asked_unit(question)
    if not unit and quantity.unit in (CENTS, PENCE):
        return quantity.value / 100
    value = quantity.to(unit)
    scale = asked_scale(question) if quantity.scale > 1 else 1
    return value if value is None or scale == 1 else value / scale


def asked_unit(question: str) -> Unit | None:
    """The unit in "How far is it in metres?", "How many grams?" or "Weight (kg)"."""
    units = set()
    for lead in re.finditer(r"\bin |\bhow many |\(|(?<= )(?=\w\w\w?\?$)", question, re.IGNORECASE):
        found = unit_at(question, lead.end())
        if found and (
            lead[0].lower() == "how many " or re.match(r"[?.,:)]|$", question[found[1] :])
        ):
            units.add(found[0])
    return units.pop() if len(units) == 1 else None


def asked_scale(question: str) -> int:
    """1000 for a question that asks for a figure "in thousands"."""
    named = re.search(
        rf"\b(?:in|how many) (?:\S+ )?({'|'.join(SCALE_WORDS)})s?\b", question.lower()
    )
    return SCALE_WORDS[named[1]] if named else 1


def _candidates(text: str, question: str, declines: bool) -> list[Mention]:
    """The mentions that could be an answer at all."""
    asked, counting = topic(question), bool(COUNTING.search(question))
    given = {(q.value, q.relation) for q in find_quantities(question[:2000])}
    plain, labels = list[Mention](), list[Mention]()
    for quantity in find_quantities(text):
        start, end = quantity.start, quantity.end
        before, after = (
            text[max(0, start - CONTEXT_CHARS) : start],
            text[end : end + CONTEXT_CHARS // 2],
        )
        mention = Mention(quantity, text[start:end], before, after)
        label = _LABEL.search(before) if mention.text.isdigit() else None
        if quantity.relation == "!=" or re.search(r"\b(?:out of|of the) $", before):
            continue
        last = plain[-1].quantity if plain else None
        if quantity.relation in ("<", ">") and last and last.unit and last.end == start - 1:
            continue  # "12% over 5 years"
        if declines and not counting and (label or mention.is_incidental or mention.noun - asked):
            continue  # "I cannot read the total, but there are 3 items"
        if label or re.match(r"(?:st|nd|rd|th|[dD])\b", after):
            name = topic(label[1] or "") if label else mention.noun | topic(after[2:])
            is_all = len(text.split()) <= 2 and not _says_zero(text, question)
            labels += [mention] if is_all or (name <= asked and not counting) else []
        else:
            plain.append(mention)
    found = plain or labels
    new = [m for m in found if not _is_context(m, given, question)]
    return new or found


def _is_context(mention: Mention, given: set[tuple[Decimal, Relation]], question: str) -> bool:
    """A year that dates the answer, or a number that is only repeated from the question."""
    quantity = mention.quantity
    is_year = re.fullmatch(r"(?:19|20)\d\d", mention.text) and not ASKS_FOR_YEAR.search(question)
    is_given = (quantity.value, quantity.relation) in given
    dated = re.search(
        r"\b(?:the|in|for|of|since|from|by|year) $|\($", mention.before, re.IGNORECASE
    )
    return bool((is_year and (dated or is_given)) or (is_given and mention.is_incidental))


def _chosen(found: Sequence[Mention], question: str, bold: set[Decimal]) -> Mention | None:
    """The one that is stressed, sums up or is about what was asked, or else the leading one."""
    if len(bold) == 1 and (stressed := [m for m in found if m.quantity.value.copy_abs() in bold]):
        return stressed[0]
    asked = topic(question) - {"number", "count"}
    if COUNTING.search(question):
        found = [m for m in found if not m.quantity.is_money] or found
        if not asked_unit(question):  # "three 2-litre bottles"
            found = [m for m in found if not (m.quantity.unit and m.noun & asked)] or found
        counted = [m for m in found if m.noun & asked]
    else:
        if not re.search(r"(?i)%|percent|rate|share|margin|change|growth", question):
            found = [m for m in found if not m.text.endswith("%")] or found
        is_amount = any(m.quantity.is_money or m.quantity.value.as_tuple().exponent for m in found)
        found = [
            m for m in found if not (is_amount and m.noun and m.text.isalnum() and m.is_incidental)
        ] or found
        counted = [m for m in found if m.noun & asked and not (is_amount and m.text.isalnum())]
    topical = counted or _best_labelled(found, asked)
    totals = [
        m
        for m in found
        if (_SUMS_UP.search(m.before) or _SUMMED_UP.match(m.after))
        and (not topical or m in topical or (counted and not m.noun) or m.before.endswith("= "))
    ]
    if totals:
        return ([m for m in totals if not m.is_incidental] or totals)[-1]
    if len({m.quantity.value for m in topical}) == 1:
        return topical[0]
    whole = sum(m.quantity.value for m in found)
    if sums := [m for m in found if len(found) > 2 and 2 * m.quantity.value == whole]:
        return sums[0]
    return _leading(topical or found, counting=bool(COUNTING.search(question)))


def _best_labelled(found: Sequence[Mention], asked: set[str]) -> list[Mention]:
    """Those whose label shares the most words with the question."""
    main = [m for m in found if not m.is_incidental] or found
    shared = [(len(m.subject & asked), m) for m in main if not m.noun or m.quantity.unit]
    most = max((count for count, _ in shared), default=0)
    best = [m for count, m in shared if count == most > 0]
    return [m for m in best if m.subject <= asked] or best  # "total" rather than "total tax"


def _leading(found: Sequence[Mention], counting: bool) -> Mention | None:
    """The first, if what follows it only explains it."""
    main = [m for m in found if not m.is_incidental] or found
    if not counting:
        main = [m for m in main if m.quantity.is_money] or main
    first, *others = main
    rivals = [m for m in others if m.quantity.to(first.quantity.unit) != first.quantity.value]
    if not rivals:
        return first
    gap = rivals[0].quantity.start - first.quantity.end
    stands_alone = not first.before.strip() and re.match(r"\n\D|\. | [-–—] \D", first.after)
    ends_clause = re.search(r"[.!:]\s|\n\n|\(|\b(?:which|because|since)\b", first.after[:gap])
    both_labelled = all(m.subject and not m.noun for m in (first, rivals[0]))
    apart = ends_clause or gap > len(first.after)
    return first if stands_alone or (apart and not both_labelled) else None


def _in_context(mention: Mention, question: str, reply: str) -> Quantity:
    quantity = mention.quantity
    is_prose = COUNTING.search(question) or f"answer is {mention.text}" in reply
    if is_prose and re.fullmatch(r"\([\d,.]+\)", mention.text):
        return replace(quantity, value=quantity.value.copy_abs())
    place = re.search(r"\b(over|under|above|below)\W*$", question)
    if place and mention.before.strip() and mention.text.startswith(place[1]):
        return replace(quantity, relation="=")  # "How many rugs is it under?" "It is under 2."
    asks_for_limit = re.search(r"\b(?:max|min|limit|most|least|capacity)", question, re.IGNORECASE)
    if asks_for_limit and quantity.relation in ("<=", ">="):
        return replace(quantity, relation="=")  # "What is the limit?" "Up to 30 kg."
    return quantity


def _none_of_what_was_asked(text: str, question: str, found: Sequence[Mention]) -> bool:
    """As in "I see no people, only 2 dogs"."""
    asked = topic(question)
    absent = topic(" ".join(re.findall(r"\bno ([a-z]+)", text)))
    counts_others = all(mention.noun and not mention.noun & asked for mention in found)
    return bool(COUNTING.search(question) and absent & asked and counts_others)


def _says_zero(text: str, question: str) -> bool:
    """ "There are no cups" is 0 cups, but "There is no total" is no amount."""
    if re.fullmatch(r"(?:none|nothing|nil)\W*", text, re.IGNORECASE):
        return True
    is_amount = COUNTING.search(question) or re.search(_MAY_BE_ZERO, question)
    about_input = re.search(r"(?i)\bno (?:way|image|picture|information|answer|number)\b", text)
    return bool(is_amount and _NOTHING.search(text) and not about_input)
