"""Counts: a whole number, which must be exact unless the user set a tolerance."""

from __future__ import annotations

import re
from decimal import Decimal

from openvlharness.base.quantities import parse_quantity
from openvlharness.benchmarks.own.scorers.number import CODE, Number

# In words, or in digits, to which a spreadsheet may add ".0".
WHOLE = re.compile(r"[A-Za-z -]+|\d+(?:[, \u00a0\u202f']\d{2,3})*(?:[.,]0)?")


class Count(Number):
    name = "count"
    wanted = "count"

    def gold(self, answer: str) -> str | None:
        is_plain = WHOLE.fullmatch(answer) and not CODE.match(answer)
        quantity = parse_quantity(answer) if is_plain else None
        if quantity is None or quantity.unit or quantity.exact is None or quantity.value < 0:
            return None
        is_whole = quantity.value == quantity.value.to_integral_value()
        return str(quantity) if is_whole and not re.search(r",\d\d$", answer) else None

    def margin(self, target: Decimal) -> Decimal:
        return Decimal(0)
