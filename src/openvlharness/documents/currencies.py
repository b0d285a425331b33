"""The currency of a receipt or invoice, as an ISO 4217 code wherever the page shows which it is."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from openvlharness.base.units import MONEY, Unit, unit_at
from openvlharness.documents.printed_values import COLUMN_BREAK, PrintedLine, doubt, find_amounts
from openvlharness.documents.receipt_terms import find_term, local_currencies
from openvlharness.documents.receipt_totals import TOTAL_WEIGHTS, labelled_amounts
from openvlharness.trajectory.sources import DerivedAnswer

MAX_LETTERHEAD_LINES = 8
# A code that a word follows is not a currency: "Total CAD services".
NEXT_WORD = re.compile(r" [^\W\d]")


@dataclass(frozen=True)
class CurrencyHints:
    """The ISO codes that a page suggests for a symbol such as "$", by kind of evidence."""

    stated: dict[str, PrintedLine]
    """Given for all amounts or for the total, each with its line."""
    named: list[str]
    """Spelled out anywhere."""
    by_country: dict[str, PrintedLine]
    """Implied by an address or a tax, each with its first line."""

    @classmethod
    def find(cls, symbol: Unit, lines: Sequence[PrintedLine]) -> Self:
        named = [code for line in lines for code in _named_codes(line.text, symbol)]
        return cls(_stated_codes(symbol, lines), named, _country_codes(symbol, lines))

    @property
    def codes(self) -> frozenset[str]:
        """The stated codes, or if there are none, all the others."""
        return frozenset(self.stated or (*self.named, *self.by_country))


def find_currency(lines: Sequence[PrintedLine]) -> DerivedAnswer | None:
    """Return the ISO code of the commonest currency.

    A symbol that several countries use, such as "$", is resolved by a code that is given for the
    whole page or its total, or else by the issuer's country. With neither, it is unchecked.
    """
    printed = [(unit, line) for line in lines for unit in _currencies_in(line)]
    if not (counts := Counter(unit for unit, _ in printed)):
        return None
    commonest = counts.most_common(1)[0][0]
    unit = max((u for u in counts if u.codes >= commonest.codes), key=lambda u: len(u.codes))
    source = next(line for each, line in reversed(printed) if each == unit).source()
    codes = unit.codes
    if "EGP" in codes and not any("EGP" in _named_codes(line.text, unit) for line in lines):
        codes = codes - {"EGP"} or codes  # Egypt's pound is rarely written "£"
    name = min(codes) if len(codes) == 1 else unit.name
    answer = DerivedAnswer(name, "quoted", (source,), "The amounts are in it.")
    if len(codes) > 1:
        answer = _resolve_symbol(answer, unit, lines)
    if others := [each for each in counts if not each.codes & unit.codes]:
        return doubt(answer, f"{others[0].name} is printed too")
    return answer


def possible_codes(symbol: Unit, lines: Sequence[PrintedLine]) -> frozenset[str]:
    """Return the codes that a page suggests for a symbol such as "$". Empty if it has no hint."""
    return symbol.codes if len(symbol.codes) == 1 else CurrencyHints.find(symbol, lines).codes


def matching_currency(currency: str, options: Sequence[str]) -> str:
    """Return the one option that a currency may be written as, "€" for "EUR", or else itself."""

    def codes(text: str) -> frozenset[str]:
        parsed = unit_at(text, 0)
        return parsed[0].codes if parsed and parsed[1] == len(text) else frozenset()

    matches = [option for option in options if codes(option) & codes(currency)]
    return matches[0] if len(matches) == 1 else currency


def _currencies_in(line: PrintedLine) -> list[Unit]:
    """Return the currencies of a line's amounts, or the one that it states for all amounts."""
    units = [amount.currency for amount in find_amounts(line.text.replace(COLUMN_BREAK, " "))]
    units.append(_stated_currency(line))
    return list(dict.fromkeys(u for u in units if u and u.dimension == MONEY and u.size == 1))


def _stated_currency(line: PrintedLine) -> Unit | None:
    """Return the currency of a line such as "Prices in CAD", or a heading such as "Amount USD"."""
    text = line.text.replace(COLUMN_BREAK, " ")
    statement = find_term("currency_statement", text)
    lead = statement or find_term("currency_heading", text)
    if not lead or _has_price(line) or find_term("currency_alternative", text):
        return None
    if not (parsed := unit_at(text, lead.end())):
        return None
    return parsed[0] if statement or not NEXT_WORD.match(line.text, parsed[1]) else None


def _resolve_symbol(
    answer: DerivedAnswer, symbol: Unit, lines: Sequence[PrintedLine]
) -> DerivedAnswer:
    """Choose among a symbol's currencies by the page's codes, addresses and kinds of tax."""
    hints = CurrencyHints.find(symbol, lines)
    if len(codes := hints.codes) > 1:
        return doubt(answer, f"{symbol.name} may be {' or '.join(sorted(codes))}")
    if not (code := min(codes, default="")):
        return doubt(answer, f"Several currencies are written {symbol.name}, and none is named")
    if line := hints.stated.get(code):
        return DerivedAnswer(code, "quoted", (line.source(),), "The amounts are in it.")
    if not (line := hints.by_country.get(code)):
        return doubt(
            answer, f"{symbol.name} may be {code}, which is printed but not as the total's"
        )
    reason = f"The amounts are in {symbol.name}, which is {code} in the issuer's country."
    answer = DerivedAnswer(code, "quoted", (*answer.sources, line.source()), reason)
    if line in _letterhead(lines):
        return answer
    return doubt(answer, f"{symbol.name} is {code} in a country that may not be the issuer's")


def _stated_codes(symbol: Unit, lines: Sequence[PrintedLine]) -> dict[str, PrintedLine]:
    """Return the symbol's codes that are given for all amounts or for the total, with a line."""
    stated = {
        min(unit.codes): line
        for line in lines
        if (unit := _stated_currency(line)) and len(unit.codes) == 1 and unit.codes <= symbol.codes
    }
    totals = [each for each in labelled_amounts(lines) if each.role in TOTAL_WEIGHTS]
    coded = [
        (code, each)
        for each in totals
        for code in _named_codes(each.line.text, symbol)
        if not re.search(f"{code}{NEXT_WORD.pattern}", each.line.text)
    ]
    # Another total with a bare symbol may be the same sum in the page's own currency.
    if {each.value for each in totals if each.value} <= {each.value for _, each in coded}:
        stated |= {code: each.line for code, each in coded}
    return stated


def _named_codes(text: str, symbol: Unit) -> list[str]:
    """Return the symbol's codes that a text spells out, as "CAD", "C$" and "US dollars" do."""
    parsed = (unit_at(text, word.start()) for word in re.finditer(r"(?<![^\W\d])[^\W\d]", text))
    units = (unit for unit, _ in filter(None, parsed))
    return [min(u.codes) for u in units if len(u.codes) == 1 and u.codes <= symbol.codes]


def _country_codes(symbol: Unit, lines: Sequence[PrintedLine]) -> dict[str, PrintedLine]:
    """Return the symbol's codes whose country the page shows, each with the first line to do so."""
    return {
        code: line
        for line in reversed(lines)
        for cell in line.text.split(COLUMN_BREAK)
        for code in symbol.codes.intersection(local_currencies(cell))
    }


def _letterhead(lines: Sequence[PrintedLine]) -> Sequence[PrintedLine]:
    """Return the top lines about the issuer. A price, another party or the title ends them."""
    for at, line in enumerate(lines[:MAX_LETTERHEAD_LINES]):
        cells = line.text.split(COLUMN_BREAK)
        is_title = at > 0 and find_term("documents", cells[0])
        if is_title or _has_price(line) or any(find_term("other_party", cell) for cell in cells):
            return lines[:at]
    return lines[:MAX_LETTERHEAD_LINES]


def _has_price(line: PrintedLine) -> bool:
    return any(each.is_price for each in find_amounts(line.text))
