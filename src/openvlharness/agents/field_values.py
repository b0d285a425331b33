"""Reading one field's value out of a plain reply."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from openvlharness.agents.conform import (
    TIME_FORMATS,
    Position,
    is_decimal_string,
    options_of,
    read_moment,
    with_floats,
)
from openvlharness.agents.question import FormatError
from openvlharness.base.dates import find_dates
from openvlharness.base.english import UNSURE, denied
from openvlharness.base.numbers import parse_digits
from openvlharness.base.quantities import find_quantities, parse_quantity
from openvlharness.base.schemas import SchemaChecker, kind_of
from openvlharness.base.stated import COUNTING, NOT_SHOWN, number_for, stated_number
from openvlharness.base.text import Json, one_line

NUMERIC = ("integer", "number")
ABSENT = re.compile(
    r"\W*(?:none|null|nil|nothing|n/?a|unknown|not (?:applicable|available)|)\W*$"
    r"|there (?:is|are) (?:no|none)\b|no [a-z ]{1,40} (?:is|are|was|shown|visible|listed)\b",
    re.IGNORECASE,
)


class FieldReader:
    """Reads replies to one question as values of one field."""

    def __init__(self, checker: SchemaChecker, question: str, at: Position) -> None:
        self._checker = checker
        self._question = question
        self._at = at

    def value(self, reply: str, variants: Sequence[Json], *, optional: bool) -> Any:
        """The reply's value, or None if the field is `optional` and the reply says there is none.

        Raises `FormatError` if no value of the field's type can be read with confidence.
        """
        reply = reply.strip()
        options = [option for variant in variants for option in options_of(variant)]
        if exact := [o for o in options if o is not None and str(o) == reply.removesuffix(".")]:
            return exact[0]
        is_count = COUNTING.search(self._question) and any(kind_of(v) in NUMERIC for v in variants)
        may_be_option = any(str(option).lower() == reply.lower() for option in options if option)
        is_answer = is_count or may_be_option or any(kind_of(v) == "boolean" for v in variants)
        if optional and ABSENT.match(reply) and not is_answer:
            return None
        declines = optional and says_absent(reply)
        for value in self._readings(reply, variants, options):
            is_plain_text = value == reply and not options
            if self._fits(value, variants) and not (declines and is_plain_text):
                return value
        if declines:
            return None
        raise FormatError(self._at.problem(f"no value could be read in {one_line(reply, 80)!r}"))

    def values(self, reply: str, variants: Sequence[Json]) -> list[Any]:
        """The items of a list."""
        options = [option for variant in variants for option in options_of(variant)]
        if ABSENT.match(reply.strip()) and not _named(options, reply):
            return []
        pieces = re.split(r",\s|[;\n]|\band\b", reply)
        if options and all(isinstance(option, str) for option in options):
            pieces = _named(options, reply) or [reply]
        elif all(variant.get("format") == "date" for variant in variants):
            pieces = [reply[d.start : d.end] for d in find_dates(reply) if d.exact] or [reply]
        elif all(kind_of(v) in NUMERIC or is_decimal_string(v) for v in variants):
            pieces = _listed_numbers(reply)
        elif says_absent(reply):
            pieces = [""]
        items = (re.sub(r"^\s*(?:[-*•]|\d\d?[.)]) ", "", piece).strip() for piece in pieces)
        found = [self.value(item, variants, optional=False) for item in items if item]
        if not found:
            raise FormatError(self._at.problem(f"no list could be read in {one_line(reply, 80)!r}"))
        return found

    def _readings(self, reply: str, variants: Sequence[Json], options: list[Any]) -> Iterator[Any]:
        """Possible values, the most specific first."""
        kinds = {kind_of(variant) for variant in variants if not options_of(variant)}
        is_text = any(kind_of(v) == "string" and not is_decimal_string(v) for v in variants)
        if len(named := _named([o for o in options if isinstance(o, str)], reply)) == 1:
            yield named[0]
        if "boolean" in kinds or any(isinstance(option, bool) for option in options):
            words = _named(["yes", "true", "no", "false"], reply)
            is_bare = len(reply.split()) == 1 or kinds == {"boolean"} or not kinds
            if words and is_bare and not UNSURE.search(reply) and " or " not in reply[:10]:
                yield words[0] in ("yes", "true")
        if kinds & set(NUMERIC) or any(type(option) in (int, float) for option in options):
            is_sentence = re.search(r"\b(?:is|are|was|were)\b", reply)
            yield from self._number(reply, whole_text=is_text and not is_sentence)
        elif any(map(is_decimal_string, variants)):
            yield from (format(Decimal(n), "f") for n in self._number(reply, whole_text=False))
        for variant in variants:
            is_moment = variant.get("format") in TIME_FORMATS
            if is_moment and (moment := read_moment(reply, variant, self._at.order, self._at)):
                yield moment
        if not reply or not kinds & {"string", None}:
            return
        yield reply
        tokens = {token.strip(".,;:!?\"'()<>*`") for token in reply.split()} - {""}
        fitting = [token for token in tokens if self._fits(token, variants)]
        if len(fitting) == 1 and any("format" in v or "pattern" in v for v in variants):
            yield fitting[0]

    def _number(self, reply: str, whole_text: bool) -> Iterator[int | Decimal]:
        """Where text is allowed too, a phrase that only has a number in it is text."""
        if whole_text:
            quantity = None if re.match(r"0\d", reply) else parse_quantity(reply)
            number = number_for(quantity, self._question) if quantity else None
        else:
            is_nothing = ABSENT.match(reply) and not re.search(r"(?i)\bhow m", self._question)
            number = None if is_nothing else stated_number(reply, self._question)
            if number is None and re.fullmatch(r"(?i)none\W*", reply):
                number = Decimal(0) if COUNTING.search(self._question) else None
        if number is not None:
            yield int(number) if number == number.to_integral_value() else number

    def _fits(self, value: Any, variants: Sequence[Json]) -> bool:
        return any(self._checker.accepts(variant, with_floats(value)) for variant in variants)


def says_absent(reply: str) -> bool:
    """Whether the reply says that there is no such thing, or that it cannot be read."""
    return bool(ABSENT.match(reply.strip()) or UNSURE.search(reply) or NOT_SHOWN.search(reply))


def _listed_numbers(reply: str) -> list[str]:
    reply = reply.strip("[] ")
    if re.fullmatch(r"-?[\d.]+(?:,-?[\d.]+)+", reply) and not parse_digits(reply.lstrip("-")):
        return reply.split(",")
    if re.fullmatch(r"\([^()]*, [^()]*\)", reply):
        reply = reply[1:-1]
    pieces = re.split(r",\s|[;\n]" if "between" in reply else r",\s|[;\n]| and ", reply)
    return [piece[q.start : q.end] for piece in pieces for q in find_quantities(piece)]


def _named(options: Sequence[Any], reply: str) -> list[Any]:
    """The options that the reply names and does not deny, in its order.

    Case counts only for single letters: "a" is no option A.
    """
    places = []
    for index, text in enumerate(map(str, options)):
        pattern = "[ _-]".join(map(re.escape, re.split(r"(?<=\w)[ _-](?=\w)", text)))
        for match in re.finditer(rf"(?<!\w){pattern}(?![\w+])", reply, re.I if text[1:] else 0):
            places.append((match.start(), -match.end(), index))
    named, reached = [], 0
    for start, negative_end, index in sorted(places):
        if start >= reached:  # not the "card" of "gift card"
            reached = -negative_end
            if not denied(reply[max(0, start - 60) : start], reply[reached : reached + 20]):
                named.append(index)
    return [options[index] for index in dict.fromkeys(named)]
