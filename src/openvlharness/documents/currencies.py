"""The currency of a receipt or invoice, as an ISO 4217 code wherever the page shows which it is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from openvlharness.base.units import MONEY, Unit, unit_at
from openvlharness.documents.printed_values import COLUMN_BREAK, PrintedLine, doubt, find_amounts
from openvlharness.documents.receipt_terms import find_term, local_currencies
from openvlharness.trajectory.sources import DerivedAnswer


def find_currency(lines: Sequence[PrintedLine]) -> DerivedAnswer | None:
    """Return the ISO code of the commonest currency.

    A symbol that several countries use, such as "$", is resolved by a code on the page, or else by
    the issuer's country. With neither, the answer is the symbol, and is unchecked.
    """
    printed = [(unit, line) for line in lines for unit in _currencies_in(line)]
    if not (counts := Counter(unit for unit, _ in printed)):
        return None
    commonest = counts.most_common(1)[0][0]
    unit = next((each for each in counts if each.codes < commonest.codes), commonest)
    source = next(line for each, line in reversed(printed) if each == unit).source()
    codes = unit.codes - {"EGP"} or unit.codes  # Egypt's pound is rarely written "£"
    name = min(codes) if len(codes) == 1 else unit.name
    answer = DerivedAnswer(name, "quoted", (source,), "The amounts are in it.")
    if len(codes) > 1:
        answer = _resolve_by_country(answer, unit, lines)
    if others := [each for each in counts if not each.codes & unit.codes]:
        return doubt(answer, f"{others[0].name} is printed too")
    return answer


def matching_currency(currency: str, options: Sequence[str]) -> str:
    """Return the one option that a currency may be written as, "€" for "EUR", or else itself."""

    def codes(text: str) -> frozenset[str]:
        parsed = unit_at(text, 0)
        return parsed[0].codes if parsed and parsed[1] == len(text) else frozenset()

    matches = [option for option in options if codes(option) & codes(currency)]
    return matches[0] if len(matches) == 1 else currency


def _currencies_in(line: PrintedLine) -> Iterator[Unit]:
    """Yield the currencies of a line's amounts, and one that it states, as "Prices in CAD" does."""
    text = line.text.replace(COLUMN_BREAK, " ")
    units = [amount.currency for amount in find_amounts(text)]
    if (lead := find_term("currency_statement", text)) and (stated := unit_at(text, lead.end())):
        units.append(stated[0])
    yield from dict.fromkeys(u for u in units if u and u.dimension == MONEY and u.size == 1)


def _resolve_by_country(
    answer: DerivedAnswer, symbol: Unit, lines: Sequence[PrintedLine]
) -> DerivedAnswer:
    """Choose among a symbol's currencies by the page's addresses and kinds of tax."""
    places: dict[str, int] = {}
    for at, line in enumerate(lines):
        for cell in line.text.split(COLUMN_BREAK):
            for code in symbol.codes.intersection(local_currencies(cell)):
                places.setdefault(code, at)
    if not places:
        return doubt(answer, f"Several currencies are written {symbol.name}, and none is named")
    if len(places) > 1:
        return doubt(answer, f"{symbol.name} may be {' or '.join(sorted(places))}")
    ((code, at),) = places.items()
    reason = f"The amounts are in {symbol.name}, which is {code} in the issuer's country."
    answer = DerivedAnswer(code, "quoted", (*answer.sources, lines[at].source()), reason)
    cells = (cell for line in lines[: at + 1] for cell in line.text.split(COLUMN_BREAK))
    if any(find_term("recipient", cell) for cell in cells):
        return doubt(answer, f"{symbol.name} is {code} at an address that may be the customer's")
    return answer
