"""Extracting the numeric answer from a model's free-text reply, which may hold several numbers."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

from openvlharness.base.dates import find_dates
from openvlharness.base.numerals import SCALE_WORDS
from openvlharness.base.parsing import UNSURE, answer_passages, content_stems
from openvlharness.base.quantities import CONTEXT_CHARS, Quantity, Relation, find_quantities
from openvlharness.base.units import CENTS, PENCE, Unit, unit_at

MAX_REPLY_CHARACTERS = 20_001
COUNTING_QUESTION = re.compile(r"\bhow many\b|\bcount\b|\bnumber of\b", re.IGNORECASE)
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
_TOTAL_PREFIX = re.compile(
    r"(?:=|\b(?:total(?:ing|s)?|altogether|in all|overall|so|therefore|thus|mak(?:es|ing)|gives"
    r"|leav(?:es|ing)|final count)\b)[^\d.\n]{0,40}$",
    re.IGNORECASE,
)
_TOTAL_SUFFIX = re.compile(r"(?: [a-z]+){0,2}? (?:in total|total\b(?!:)|altogether|in all)\b")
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
class QuantityMention:
    """A quantity in a reply, with the text before and after it."""

    quantity: Quantity
    text: str
    before: str
    after: str

    @property
    def noun(self) -> set[str]:
        """The stems of up to three words after the number, which name the thing counted."""
        stop = "and|or|in|on|at|total|for|with|after|including|by|from|because|but|which"
        phrase = re.match(rf"(?: (?!(?:{stop})\b)[^\W\d]+){{0,3}}", self.after)
        return content_stems(phrase[0] if phrase else "")

    @property
    def subject(self) -> set[str]:
        """The stems of the clause before the number, which label it."""
        return content_stems(re.split(r"[,;.\n\d]|\band\b", self.before)[-1])

    @property
    def is_incidental(self) -> bool:
        """Whether the number only qualifies another, like the 3 in "$45 for 3 items"."""
        is_bound = self.quantity.relation in ("<", ">") and re.search(
            r"\b(?!(?:is|are|was|were|see|has|have)\b)[a-z]+ $", self.before
        )
        return bool(is_bound or _INCIDENTAL.search(self.before))


Mentions = Sequence[QuantityMention]


def extract_quantity(reply: str, question: str = "") -> Quantity | None:
    """Extract the quantity that a reply gives as its answer to `question`. It may be a bound.

    Returns None if the reply gives no quantity, a range, or several equally plausible ones.
    """
    if re.fullmatch(r"[0-9]{1,9}", reply):  # the commonest reply needs none of the rules below
        return find_quantities(reply)[0]
    if len(reply) > MAX_REPLY_CHARACTERS:
        reply = f"{reply[: MAX_REPLY_CHARACTERS // 2]}\n{reply[-MAX_REPLY_CHARACTERS // 2 :]}"
    reply = reply.replace("’", "'")
    bold_parts = re.findall(r"\*\*(.{1,200}?)\*\*", reply)
    bold = {q.value.copy_abs() for part in bold_parts for q in find_quantities(part)}
    for passage in answer_passages(reply):
        if ASKS_FOR_YEAR.search(question) or re.search(r"(?i)\byear\W*$", question):
            years = {day.year for printed in find_dates(passage) for day in printed.readings}
            years |= set(map(int, re.findall(r"(?<=[a-z] )[12]\d{3}\b", passage)))
            if len(years) == 1 and not find_quantities(passage):
                return Quantity(Decimal(years.pop()))
        declines = UNSURE.search(passage) or NOT_SHOWN.search(passage)
        if mentions := _candidates(passage, question, bool(declines)):
            if _denies_counted_object(passage, question, mentions):
                return Quantity(Decimal(0))
            chosen = _choose_mention(mentions, question, bold)
            if not chosen or chosen.quantity.relation in ("range", "unclear"):
                return None
            return _reinterpret_for_question(chosen, question, reply)
        if _says_zero(passage, question) and not declines:
            return Quantity(Decimal(0))
    return None


def extract_number(reply: str, question: str = "") -> Decimal | None:
    """Extract a reply's exact numeric answer, in the unit and scale that the question asks for."""
    quantity = extract_quantity(reply, question)
    return None if quantity is None else to_requested_unit(quantity, question)


def to_requested_unit(quantity: Quantity, question: str) -> Decimal | None:
    """Convert a quantity to the question's unit and scale. None if inexact or incompatible."""
    if quantity.exact is None:
        return None
    unit = requested_unit(question)
    if not unit and quantity.unit in (CENTS, PENCE):
        return quantity.value / 100
    value = quantity.to(unit)
    scale = requested_scale(question) if quantity.scale > 1 else 1
    return value if value is None or scale == 1 else value / scale


def requested_unit(question: str) -> Unit | None:
    """Return the unit that a question asks for, as in "How many grams?" or "Weight (kg)"."""
    units = set()
    for lead in re.finditer(r"\bin |\bhow many |\(|(?<= )(?=\w\w\w?\?$)", question, re.IGNORECASE):
        parsed = unit_at(question, lead.end())
        if parsed and (
            lead[0].lower() == "how many " or re.match(r"[?.,:)]|$", question[parsed[1] :])
        ):
            units.add(parsed[0])
    return units.pop() if len(units) == 1 else None


def requested_scale(question: str) -> int:
    """Return the scale that a question asks for: 1000 for "in thousands", and 1 by default."""
    scales = "|".join(SCALE_WORDS)
    named = re.search(rf"\b(?:in|how many) (?:\S+ )?({scales})s?\b", question.lower())
    return SCALE_WORDS[named[1]] if named else 1


def _candidates(text: str, question: str, declines: bool) -> Mentions:
    """List the quantities in a reply that could be its answer, dropping labels such as "page 2"."""
    topic, counting = content_stems(question), bool(COUNTING_QUESTION.search(question))
    given = {(q.value, q.relation) for q in find_quantities(question[:2000])}
    values, labels = list[QuantityMention](), list[QuantityMention]()
    for quantity in find_quantities(text):
        start, end = quantity.start, quantity.end
        before = text[max(0, start - CONTEXT_CHARS) : start]
        after = text[end : end + CONTEXT_CHARS // 2]
        mention = QuantityMention(quantity, text[start:end], before, after)
        label = _LABEL.search(before) if mention.text.isdigit() else None
        if quantity.relation == "!=" or re.search(r"\b(?:out of|of the) $", before):
            continue
        last = values[-1].quantity if values else None
        if quantity.relation in ("<", ">") and last and last.unit and last.end == start - 1:
            continue  # "12% over 5 years"
        if declines and not counting and (label or mention.is_incidental or mention.noun - topic):
            continue  # "I cannot read the total, but there are 3 items"
        if label or re.match(r"(?:st|nd|rd|th|[dD])\b", after):
            name = (
                content_stems(label[1] or "") if label else mention.noun | content_stems(after[2:])
            )
            is_whole_reply = len(text.split()) <= 2 and not _says_zero(text, question)
            if is_whole_reply or (name <= topic and not counting):
                labels.append(mention)
        else:
            values.append(mention)
    return _discard(values or labels, lambda m: _is_context(m, given, question))


def _is_context(
    mention: QuantityMention, given: set[tuple[Decimal, Relation]], question: str
) -> bool:
    """Return whether a number is only context: a year, or a number repeated from the question."""
    quantity = mention.quantity
    is_year = re.fullmatch(r"(?:19|20)\d\d", mention.text) and not ASKS_FOR_YEAR.search(question)
    is_given = (quantity.value, quantity.relation) in given
    dated = re.search(r"(?i)\b(?:the|in|for|of|since|from|by|year) $|\($", mention.before)
    return bool((is_year and (dated or is_given)) or (is_given and mention.is_incidental))


def _choose_mention(
    mentions: Mentions, question: str, bold: set[Decimal]
) -> QuantityMention | None:
    """Choose the answer among several numbers: a bold one, a total, one on topic, or the first."""
    emphasized = [m for m in mentions if m.quantity.value.copy_abs() in bold]
    if len(bold) == 1 and emphasized:
        return emphasized[0]
    topic = content_stems(question) - {"number", "count"}
    counting = bool(COUNTING_QUESTION.search(question))
    if counting:
        mentions = _discard(mentions, lambda m: m.quantity.is_money)
        if not requested_unit(question):  # "three 2-litre bottles"
            mentions = _discard(mentions, lambda m: m.quantity.unit and m.noun & topic)
        counted = [m for m in mentions if m.noun & topic]
    else:
        if not re.search(r"(?i)%|percent|rate|share|margin|change|growth", question):
            mentions = _discard(mentions, lambda m: m.text.endswith("%"))
        amounts = [
            m for m in mentions if m.quantity.is_money or m.quantity.value.as_tuple().exponent
        ]
        if amounts:  # "$45 for 3 items"
            mentions = _discard(mentions, lambda m: m.noun and m.text.isalnum() and m.is_incidental)
        counted = [m for m in mentions if m.noun & topic and not (amounts and m.text.isalnum())]
    topical = counted or _best_labelled(mentions, topic)
    totals = [
        m
        for m in mentions
        if (_TOTAL_PREFIX.search(m.before) or _TOTAL_SUFFIX.match(m.after))
        and (not topical or m in topical or (counted and not m.noun) or m.before.endswith("= "))
    ]
    if totals:
        return _discard(totals, lambda m: m.is_incidental)[-1]
    if len({m.quantity.value for m in topical}) == 1:
        return topical[0]
    # A number that is half of the sum of all is the total of the others.
    whole = sum(m.quantity.value for m in mentions)
    if sums := [m for m in mentions if len(mentions) > 2 and 2 * m.quantity.value == whole]:
        return sums[0]
    return _first_if_unrivalled(topical or mentions, counting)


def _discard(mentions: Mentions, predicate: Callable[[QuantityMention], object]) -> Mentions:
    """Filter out the mentions that match `predicate`, unless that would leave none."""
    return [mention for mention in mentions if not predicate(mention)] or mentions


def _best_labelled(mentions: Mentions, topic: set[str]) -> Mentions:
    """Return the mentions whose preceding label shares the most words with the question."""
    main = _discard(mentions, lambda m: m.is_incidental)
    overlaps = [(len(m.subject & topic), m) for m in main if not m.noun or m.quantity.unit]
    best_overlap = max((count for count, _ in overlaps), default=0)
    best = [m for count, m in overlaps if count == best_overlap > 0]
    return _discard(best, lambda m: m.subject - topic)  # prefer "total" to "total tax"


def _first_if_unrivalled(mentions: Mentions, counting: bool) -> QuantityMention | None:
    """Return a reply's first number if later numbers only explain it, or None if they compete."""
    main = _discard(mentions, lambda m: m.is_incidental)
    if not counting:
        main = _discard(main, lambda m: not m.quantity.is_money)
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


def _reinterpret_for_question(mention: QuantityMention, question: str, reply: str) -> Quantity:
    """Undo an accounting sign or a bound that the question shows to be ordinary wording."""
    quantity = mention.quantity
    is_prose = COUNTING_QUESTION.search(question) or f"answer is {mention.text}" in reply
    if is_prose and re.fullmatch(r"\([\d,.]+\)", mention.text):
        return replace(quantity, value=quantity.value.copy_abs())
    place = re.search(r"\b(over|under|above|below)\W*$", question)
    if place and mention.before.strip() and mention.text.startswith(place[1]):
        return replace(quantity, relation="=")  # "How many rugs is it under?" "It is under 2."
    asks_for_limit = re.search(r"\b(?:max|min|limit|most|least|capacity)", question, re.IGNORECASE)
    if asks_for_limit and quantity.relation in ("<=", ">="):
        return replace(quantity, relation="=")  # "What is the limit?" "Up to 30 kg."
    return quantity


def _denies_counted_object(text: str, question: str, mentions: Mentions) -> bool:
    """Return whether a reply says the counted thing is absent: "I see no people, only 2 dogs"."""
    topic = content_stems(question)
    absent = content_stems(" ".join(re.findall(r"\bno ([a-z]+)", text)))
    counts_others = all(mention.noun and not mention.noun & topic for mention in mentions)
    return bool(COUNTING_QUESTION.search(question) and absent & topic and counts_others)


def _says_zero(text: str, question: str) -> bool:
    """Return whether a reply means zero: "There are no cups" does, "There is no total" does not."""
    if re.fullmatch(r"(?:none|nothing|nil)\W*", text, re.IGNORECASE):
        return True
    is_amount = COUNTING_QUESTION.search(question) or re.search(_MAY_BE_ZERO, question)
    about_input = re.search(r"(?i)\bno (?:way|image|picture|information|answer|number)\b", text)
    return bool(is_amount and _NOTHING.search(text) and not about_input)
