"""Rule-based answer matching for counts and for numbers with units."""

from __future__ import annotations

import re
from dataclasses import replace
from decimal import Decimal

from openvlharness.base.numeric_answer import (
    ASKS_FOR_YEAR,
    extract_quantity,
    requested_scale,
    requested_unit,
)
from openvlharness.base.quantities import Quantity, parse_quantity
from openvlharness.base.units import CENTS, PENCE
from openvlharness.benchmarks.custom.rules import MatchRule
from openvlharness.benchmarks.replies import extract_final_reply

MIN_DECIMALS = 2
# A number with a leading zero or very many digits is an identifier, and is compared as text.
IDENTIFIER = re.compile(r"\D*(?<![.,])(?:0\d|\d{13})")
ASKS_FOR_AMOUNT = re.compile(
    r"\bhow \w+|\bnumber of\b|\b(?:count|total|sum|amount|price|cost|weight|height|length|width"
    r"|distance|area|volume|population|revenue|sales|average|balance)\b",
    re.IGNORECASE,
)

# A whole number in words or in digits. A spreadsheet may have added ".0".
WHOLE_NUMBER = re.compile(r"[A-Za-z -]+|\d+(?:[, \u00a0\u202f']\d{2,3})*(?:[.,]0)?")


class NumberRule(MatchRule):
    """Matches numeric answers, allowing for rounding, unit conversion and a relative tolerance."""

    name = "number"
    answer_noun = "number"

    def parse_gold(self, answer: str) -> str | None:
        quantity = None if IDENTIFIER.match(answer) else parse_quantity(answer)
        if quantity is None or quantity.relation in ("range", "unclear"):
            return None
        # "The One" may be a name. "1980s", "1080p" and the seat "5A" have no unit.
        is_name = re.fullmatch(r"\d*0s|\d{3,4}p|\d+[ABCF]", answer)
        is_figure = re.search(r"\d|[¼-¾]", answer) and not is_name
        return _format_quantity(quantity) if is_figure else None

    def extract(self, text: str) -> str | None:
        stated = extract_quantity(extract_final_reply(text), self.context.question)
        return _format_quantity(stated) if stated else None

    def same(self, a: str | None, b: str | None) -> bool:
        """Whether two numbers agree. `a` may have more decimals than `b`, or a convertible unit."""
        return self._matches(parse_quantity(a or ""), parse_quantity(b or ""))

    def is_correct(self, reply: str, gold: str) -> bool:
        given = extract_quantity(extract_final_reply(reply), self.context.question)
        return self._matches(given, parse_quantity(gold))

    def margin(self, target: Decimal) -> Decimal:
        """The largest difference from `target` that rounding alone explains."""
        decimals = max(MIN_DECIMALS, -int(target.as_tuple().exponent))
        return Decimal("0.4999").scaleb(-decimals)

    def _matches(self, given: Quantity | None, expected: Quantity | None) -> bool:
        if not given or not expected or given.relation != expected.relation:
            return False
        tolerance = Decimal(0 if self._is_year(expected) else str(self.context.tolerance))
        margin = max(tolerance * abs(expected.value), self.margin(expected.value))
        values = self._candidate_values(given, expected)
        return any(abs(value - expected.value) <= margin for value in values)

    def _candidate_values(self, given: Quantity, expected: Quantity) -> list[Decimal]:
        """The values that a reply's quantity could mean in the gold answer's unit and scale."""
        unit = expected.unit or requested_unit(self.context.question)
        other = replace(given, value=given.alternative or given.value)
        values = [value for each in (given, other) if (value := each.to(unit)) is not None]
        is_percent = [bool(each and each.name == "%") for each in (given.unit, expected.unit)]
        if not expected.unit and (is_percent[0] or (given.unit in (CENTS, PENCE) and not unit)):
            values.append(given.value / 100)  # 25% is written as 25 or as 0.25
        if not given.unit and is_percent[1]:
            values.append(given.value * 100)
        if given.scale > 1:
            values += [value / requested_scale(self.context.question) for value in values]
        return values

    def _is_year(self, expected: Quantity) -> bool:
        """Whether the gold answer is a year, to which no tolerance applies."""
        if expected.unit or expected.value != expected.value.to_integral_value():
            return False
        question = self.context.question
        if ASKS_FOR_YEAR.search(question):
            return True
        earliest = 1000 if re.search(r"(?i)\b(?:year|date|when)\b", question) else 1800
        return earliest <= expected.value <= 2100 and not ASKS_FOR_AMOUNT.search(question)


def _format_quantity(quantity: Quantity) -> str:
    """Format a quantity so that it parses back to itself, to at most 15 significant digits."""
    value = quantity.value
    is_whole = value == value.to_integral_value()
    return str(quantity if is_whole else replace(quantity, value=Decimal(f"{value:.15g}")))


class CountRule(NumberRule):
    """Matches non-negative whole numbers, in digits or in words, with no margin for rounding."""

    name = "count"
    answer_noun = "count"

    def parse_gold(self, answer: str) -> str | None:
        is_plain = WHOLE_NUMBER.fullmatch(answer) and not IDENTIFIER.match(answer)
        quantity = parse_quantity(answer) if is_plain else None
        if quantity is None or quantity.unit or quantity.exact is None or quantity.value < 0:
            return None
        is_whole = quantity.value == quantity.value.to_integral_value()
        return str(quantity) if is_whole and not re.search(r",\d\d$", answer) else None

    def margin(self, target: Decimal) -> Decimal:
        return Decimal(0)
