"""Extracting the stated number from a reply, and the matching rules for counts and quantities."""

from __future__ import annotations

import re
from dataclasses import replace
from decimal import Decimal

from openvlharness.base.quantities import Quantity, parse_quantity
from openvlharness.base.stated import ASKS_FOR_YEAR, asked_scale, asked_unit, stated_quantity
from openvlharness.base.units import CENTS, PENCE
from openvlharness.benchmarks.custom.rules import MatchRule
from openvlharness.benchmarks.replies import extract_final_reply

MIN_DECIMALS = 2
# With a zero in front or a great many digits, an answer is a code, and is compared as text.
CODE = re.compile(r"\D*(?<![.,])(?:0\d|\d{13})")
ASKS_FOR_AMOUNT = re.compile(
    r"\bhow \w+|\bnumber of\b|\b(?:count|total|sum|amount|price|cost|weight|height|length|width"
    r"|distance|area|volume|population|revenue|sales|average|balance)\b",
    re.IGNORECASE,
)


class NumberRule(MatchRule):
    name = "number"
    answer_noun = "number"

    def parse_gold(self, answer: str) -> str | None:
        quantity = None if CODE.match(answer) else parse_quantity(answer)
        if quantity is None or quantity.relation in ("range", "unclear"):
            return None
        # "The One" may be a name. "1980s", "1080p" and the seat "5A" have no unit.
        is_name = re.fullmatch(r"\d*0s|\d{3,4}p|\d+[ABCF]", answer)
        is_figure = re.search(r"\d|[¼-¾]", answer) and not is_name
        return _format_quantity(quantity) if is_figure else None

    def extract(self, text: str) -> str | None:
        stated = stated_quantity(extract_final_reply(text), self.context.question)
        return _format_quantity(stated) if stated else None

    def same(self, a: str | None, b: str | None) -> bool:
        """`a` may have more decimals than `b`, or another unit of the same kind."""
        given, wanted = (parse_quantity(each or "") for each in (a, b))
        return bool(given and wanted and self._matches(given, wanted))

    def is_correct(self, reply: str, gold: str) -> bool:
        given = stated_quantity(extract_final_reply(reply), self.context.question)
        wanted = parse_quantity(gold)
        return bool(given and wanted and self._matches(given, wanted))

    def margin(self, target: Decimal) -> Decimal:
        """How far a reply may be from `target` through rounding alone."""
        decimals = max(MIN_DECIMALS, -int(target.as_tuple().exponent))
        return Decimal("0.4999").scaleb(-decimals)

    def _matches(self, given: Quantity, wanted: Quantity) -> bool:
        if given.relation != wanted.relation:
            return False
        share = Decimal(0 if self._is_year(wanted) else str(self.context.tolerance))
        margin = max(share * abs(wanted.value), self.margin(wanted.value))
        return any(abs(value - wanted.value) <= margin for value in self._readings(given, wanted))

    def _readings(self, given: Quantity, wanted: Quantity) -> list[Decimal]:
        """What `given` can be in the terms of `wanted`."""
        unit = wanted.unit or asked_unit(self.context.question)
        other = replace(given, value=given.alternative or given.value)
        values = [value for each in (given, other) if (value := each.to(unit)) is not None]
        is_percent = [bool(each and each.name == "%") for each in (given.unit, wanted.unit)]
        if not wanted.unit and (is_percent[0] or (given.unit in (CENTS, PENCE) and not unit)):
            values.append(given.value / 100)  # 25% is written as 25 or as 0.25
        if not given.unit and is_percent[1]:
            values.append(given.value * 100)
        if given.scale > 1:
            values += [value / asked_scale(self.context.question) for value in values]
        return values

    def _is_year(self, wanted: Quantity) -> bool:
        if wanted.unit or wanted.value != wanted.value.to_integral_value():
            return False
        question = self.context.question
        if ASKS_FOR_YEAR.search(question):
            return True
        earliest = 1000 if re.search(r"(?i)\b(?:year|date|when)\b", question) else 1800
        return earliest <= wanted.value <= 2100 and not ASKS_FOR_AMOUNT.search(question)


def _format_quantity(quantity: Quantity) -> str:
    """A text that reads back as the same quantity. A fraction is cut to 15 digits."""
    value = quantity.value
    is_whole = value == value.to_integral_value()
    return str(quantity if is_whole else replace(quantity, value=Decimal(f"{value:.15g}")))


# In words, or in digits, to which a spreadsheet may add ".0".
WHOLE_NUMBER = re.compile(r"[A-Za-z -]+|\d+(?:[, \u00a0\u202f']\d{2,3})*(?:[.,]0)?")


class CountRule(NumberRule):
    name = "count"
    answer_noun = "count"

    def parse_gold(self, answer: str) -> str | None:
        is_plain = WHOLE_NUMBER.fullmatch(answer) and not CODE.match(answer)
        quantity = parse_quantity(answer) if is_plain else None
        if quantity is None or quantity.unit or quantity.exact is None or quantity.value < 0:
            return None
        is_whole = quantity.value == quantity.value.to_integral_value()
        return str(quantity) if is_whole and not re.search(r",\d\d$", answer) else None

    def margin(self, target: Decimal) -> Decimal:
        return Decimal(0)
