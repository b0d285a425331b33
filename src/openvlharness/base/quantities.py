"""Finding and parsing numbers in text, with their sign, scale word, unit and bound.

`find_quantities` lists the quantities in a text, and `parse_quantity` parses a text that is a
single quantity. `base.numeric_answer` chooses the one that answers a question.
"""

from __future__ import annotations

import re
import unicodedata
from dataclasses import KW_ONLY, dataclass, replace
from decimal import Context, Decimal
from functools import lru_cache
from typing import Literal

from openvlharness.base.dates import ENGLISH_MONTH, find_dates
from openvlharness.base.numerals import (
    GROUP_SPACES,
    NUMBER_WORDS,
    ONES,
    SCALE_WORDS,
    TENS,
    format_decimal,
    parse_digits,
    parse_words,
)
from openvlharness.base.parsing import is_negated
from openvlharness.base.units import (
    CENTS,
    MONEY,
    POUNDS,
    Unit,
    convert_units,
    currency_before,
    unit_at,
)

Relation = Literal["=", "<", "<=", ">", ">=", "!=", "range", "unclear"]

BOUND_CONTEXT_CHARS = 40
MAX_DIGITS = 200
CONTEXT_CHARS = 80  # characters on either side that can change a number's meaning
EXACT = Context(prec=2 * MAX_DIGITS)


@dataclass(frozen=True)
class Quantity:
    """A number parsed from text, with its unit, any bound such as "at least", and its span."""

    value: Decimal
    """The signed, scaled value: -1200000 for "-$1.2 million". For a range, its first value."""
    unit: Unit | None = None
    _: KW_ONLY
    relation: Relation = "="
    """The comparison that the text states: "<" for "fewer than 42", "!=" for "not 42"."""
    scale: int = 1
    """The factor of a scale word such as "million". It is already applied to `value`."""
    alternative: Decimal | None = None
    """The other reading of an ambiguous separator: 1234 for "1.234 €"."""
    start: int = 0
    end: int = 0

    @property
    def exact(self) -> Decimal | None:
        """The value, or None if the quantity is a bound, a range, negated or ambiguous."""
        return self.value if self.relation == "=" and self.alternative is None else None

    @property
    def is_money(self) -> bool:
        return self.unit is not None and self.unit.dimension == MONEY

    def to(self, unit: Unit | None) -> Decimal | None:
        """Convert the value to `unit`. None if incompatible; unchanged if either has no unit."""
        return convert_units(self.value, self.unit, unit) if self.unit and unit else self.value

    def __str__(self) -> str:
        relation = "" if self.relation == "=" else self.relation
        unit = f" {self.unit.name}" if self.unit else ""
        return f"{relation}{format_decimal(self.value)}{unit}"


# Phrases before and after a number that make it a bound or negate it.
_NOUN = r"(?: [a-z]+)?"
# "3 cups and more plates" and "went up to 35" are not bounds.
_OR = r"(?:or|and(?! \w+ [a-z]))"
_REACHES = "add adds added sum sums ing comes came went gone rose grew climbed jumped moved".split()
_UP_TO = "".join(f"(?<!{verb} )" for verb in _REACHES) + "up to"
_RELATION_PREFIXES: dict[Relation, str] = {
    ">=": r"at least|(?:no|not|n't) (?:less|fewer) than|a minimum of|upwards of|or equal to"
    r"|≥|>=|\\geq?",
    "<=": r"at most|(?:no|not|n't) more than|a maximum of|(?:less|fewer) than or equal to|≤|<="
    rf"|\\leq?|{_UP_TO}",
    ">": r"(?:more|greater|higher|larger|bigger|longer|taller|older|heavier)(?: \w+)? than|above"
    r"|(?<!left )over|exceed(?:s|ed|ing)?|in excess of|beyond|north of|(?<![-=\w>])>",
    "<": r"(?:less|fewer|lower|smaller|shorter|younger|lighter)(?: \w+)? than|under|below|almost"
    r"|nearly|not quite|(?:short|shy) of|<",
    "!=": r"≠|!=|(?:not|n't) (?:exactly|equal(?: to)?|have|has|contain|show|cost|come to)"
    r"|other than|anything but|can(?:not|'t) be",
}
_RELATION_SUFFIXES: dict[Relation, str] = {
    ">=": r"\+(?! ?[$€£]?\d)|[ -]plus\b(?! (?:[$€£\d]|tax|vat|tip|the|an?\b|one|two|three))"
    rf"|{_NOUN},? {_OR} (?:more|above|over|up|higher|greater)\b(?!(?: \w+)? \d)"
    rf"|{_NOUN},? (?:at (?:the )?(?:very )?least|(?:at a )?minimum|if not more)\b(?! \w)",
    "<=": rf"{_NOUN},? {_OR} (?:less|fewer|below|under|lower)\b(?!(?: \w+)? \d)"
    rf"|{_NOUN},? (?:at (?:the )?(?:very )?most|max(?:imum)?|tops)\b(?! \w)",
    ">": r"-(?:odd|something)\b",
}
_PREFIX_PATTERN = re.compile(
    r"(?:\b(?=[a-z])|(?=[<>≤≥≠!\\]|n't))"
    rf"(?:({')|('.join(_RELATION_PREFIXES.values())})) ?(?:about |\*+)?$",
    re.IGNORECASE,
)
_SUFFIX_PATTERNS = {
    relation: re.compile(words, re.IGNORECASE) for relation, words in _RELATION_SUFFIXES.items()
}

_DIGIT_WORD = "|".join(ONES[:10])
_SMALL = rf"(?:(?:{'|'.join(TENS)})(?:[ -](?:{'|'.join(ONES[1:10])}))?|{'|'.join(ONES)})\b"
_SCALE_WORD = rf"(?:{'|'.join(SCALE_WORDS)})\b"
_PHRASES = {"a single": "1", "a lone": "1", "a pair of": "2", "a couple of": "2", "half a": "0.5"}
_VULGAR = "¼½¾⅓⅔⅕⅛⅜⅝⅞"
_PARTS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "eighth": 8, "tenth": 10}
_NUMBER = re.compile(
    rf"(?P<digits>\d{{1,3}}(?:[{GROUP_SPACES}]\d{{3}}(?!\d|-[a-z])){{1,9}}(?:[.,]\d+)?"
    r"|(?:(?<![\w.])\.)?\d++(?>(?:[.,]\d++)*))"
    rf"|(?P<vulgar>[{_VULGAR}])|\b(?P<phrase>{'|'.join(_PHRASES)})n?\b"
    rf"|\b(?P<words>(?:{_SMALL}|(?:an? )?{_SCALE_WORD})"
    rf"(?:[ -]{_SCALE_WORD}(?:(?:,| and)?[ -]{_SMALL})?){{0,8}})"
    rf"(?P<decimals> point(?: (?:{_DIGIT_WORD})\b){{1,9}})?",
    re.I,
)
_MONTH = rf"(?!(?-i:may)){ENGLISH_MONTH}\b"
# Not quantities: list markers, coordinates, times, dates, phone numbers and the pronoun "one".
_NOT_A_QUANTITY = re.compile(
    r"^[ \t]{0,8}\d{1,2}[.)] (?=[^\n]{0,400}\n\s{0,8}\d{1,2}[.)] )"
    r"|(?<=\n)[ \t]{0,8}\d{1,2}[.)] (?=\S)"
    r"|[\[(] ?-?\d[\d.]{0,20}(?:, ?-?\d[\d.]{0,20}){3}[\])]|\(\d{1,9}, \d{1,9}\)"
    r"|\b\d{1,9}(?:[-/]\d{1,9}){2,6}\b|\b\d\d?(?::\d\d){1,2}(?: ?[ap]m\b)?|\b\d\d? ?[ap]\.?m\b"
    rf"|(?<![\d.,])\b[0-3]?\d(?:st|nd|rd|th)? (?:of )?{_MONTH}(?: \d{{4}}\b(?![.,]\d))?"
    rf"|\b{_MONTH}\.? (?:(?:[0-2]?\d|3[01])(?:st|nd|rd|th)?|(?:19|20)\d\d)\b(?![.,]\d|%)"
    r"|\bone (?:of (?:them|which|the)|another|by one)\b(?=.)"
    r"|\b(?:the|this|that|each|every|which|no|any|left|right|other) one\b",
    re.I | re.MULTILINE,
)
_FRACTION = re.compile(
    rf"[/⁄](?P<under>[1-9]\d{{0,8}})\b(?![.,]\d)|[ -](?P<over>[1-9]\d?)[/⁄](?P<of>[1-9]\d?)\b"
    rf"| ?(?P<vulgar>[{_VULGAR}])"
    rf"|(?P<mixed> and (?:a|one))?[ -](?P<part>{'|'.join(_PARTS)})s?\b",
    re.I,
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻−", "0123456789--")
_EXPONENT = re.compile(
    r"(?:[eE]| ?(?:[x×*·]|\\times) ?10(?:\^\{?|(?=[⁰¹²³⁴-⁹⁻])))"
    r"([-+−⁻]?[\d⁰¹²³⁴-⁹]{1,2})\}?(?![\dA-Za-z])"
)
_SCALES = {
    **SCALE_WORDS,
    "k": 1000,
    "grand": 1000,
    "lac": 10**5,
    "万": 10**4,
    "萬": 10**4,
    "亿": 10**8,
    "億": 10**8,
    **dict.fromkeys(("m", "mm", "mn", "mio", "mln", "mil"), 10**6),
    **dict.fromkeys(("b", "bn", "bln", "mrd"), 10**9),
    **dict.fromkeys(("t", "tn"), 10**12),
}
_SCALE = re.compile(
    rf"(?:[ \u00a0-]?({'|'.join(SCALE_WORDS)}|lac|mn|mil|mio|mln|bn|bln|mrd|tn|(?-i:k)(?!-[a-z]))s?"
    r"|((?-i:[KM])))(?![A-Za-z\d])| ?([万萬亿億])",
    re.I,
)
_MONEY_SCALE = re.compile(r" ?(k|mm?|b|t|grand)(?![A-Za-z\d])", re.I)
_CREDIT_OR_DEBIT = re.compile(
    r" {0,2}\(?(?:(CR|Cr|cr)|DR|Dr|dr)\b(?!\.? [A-Z][a-z])(?:(?<=\(..)\))?"
)
_MINUS = re.compile(
    r"(?:\b(?:minus|negative) |[−﹣－] ?|(?<![^\W_])(?<![-%)°€])[-‐‑‒–]"
    r"|(?:: |= ?|\b(?:is|was) )- )$",
    re.I,
)
_MINUS_THEN_WORD = re.compile(r"(?<!\S)[-−][^\s\d>(<≤≥-]{1,4} ?$")
_TRAILING_MINUS = re.compile(r"[-−–](?![-\w>]| ?[$€£]?\d)|[ ][-−](?= {0,9}(?:\n|$))")
# "x2" and "FY2019" still count as numbers.
_PART_OF_A_CODE = re.compile(r"(?:(?!(?<![A-Za-z])x$|(?<=F)Y$)[A-Za-z]-?|[\^_])$")
_CLAUSE_ENDS = re.compile(r"[ *]{0,9}(?:[.,;!|\n]|$)")
_MONEY_WORD = re.compile(
    r"\b(?:(?:sub)?total|amount|balance|net|loss|profit|income|earnings|refund|discount|due|tax"
    r"|expenses?|cash|change|credit|adjustments?)\b",
    re.I,
)
_RANGE = re.compile(r"[-–—~/]|,? ?(?:–|~|to|through|or(?: maybe| perhaps| possibly)?) ?", re.I)
# In these currencies' countries a point separates thousands.
_DOT_GROUPING_CURRENCIES = frozenset("EUR DKK NOK SEK ISK BRL IDR VND TRY PLN CZK".split())
_INTEGER_CURRENCIES = frozenset({"IDR", "VND"})


def find_quantities(text: str) -> list[Quantity]:
    """Find every quantity in `text`, in order, skipping dates, times and codes such as "A4"."""
    masked = list(text)
    for printed in find_dates(text):
        masked[printed.start : printed.end] = "_" * (printed.end - printed.start)
    text = _NOT_A_QUANTITY.sub(lambda match: "_" * len(match[0]), "".join(masked))
    found: list[Quantity] = []
    end = 0
    for match in _NUMBER.finditer(text):
        if match.start() < end or not (quantity := _parse_at(text, match, end)):
            continue
        end = quantity.end
        if found and (joined := _merge_adjacent(found[-1], quantity, text)):
            found[-1] = joined
        else:
            found.append(quantity)
    return [_apply_relation(quantity, text) for quantity in found]


@lru_cache
def parse_quantity(text: str) -> Quantity | None:
    """Parse text that consists of exactly one quantity, such as a table cell, or return None."""
    text = text.strip()
    found = find_quantities(text) if len(text) <= 2 * MAX_DIGITS else []
    if len(found) == 1 and not text[: found[0].start] and text[found[0].end :] in ("", "."):
        return found[0]
    return None


def relation_at(text: str, start: int, end: int) -> tuple[Relation, int, int]:
    """Detect a bound or negation, such as "at least", around the number at `text[start:end]`.

    Returns the relation, and the number's span extended to cover the words of a bound.
    """
    min_index = max(0, start - BOUND_CONTEXT_CHARS)
    # The earliest match wins, so "no more than" is not read as "more than".
    if match := _PREFIX_PATTERN.search(text, min_index, start):
        return list(_RELATION_PREFIXES)[(match.lastindex or 1) - 1], match.start(), end
    for relation, pattern in _SUFFIX_PATTERNS.items():
        if match := pattern.match(text, end):
            return relation, start, match.end()
    negated = is_negated(text[min_index:start], text[end : end + BOUND_CONTEXT_CHARS])
    return "!=" if negated else "=", start, end


def _parse_at(text: str, match: re.Match[str], min_index: int) -> Quantity | None:
    """Parse the currency, sign, scale word and unit around one matched numeral.

    Text before `min_index` belongs to the previous quantity.
    """
    start, unit = match.start(), None
    inner = re.search(r" ?(?:\(|([-−–] ?))?$", text[max(min_index, start - 3) : start])
    assert inner is not None
    if (currency := currency_before(text, start - len(inner[0]))) and currency[1] >= min_index:
        unit, start = currency
    elif start > min_index and _PART_OF_A_CODE.search(text, max(0, start - 2), start):
        return None
    negative = bool(unit and inner[1])
    value, end = _parse_magnitude(text, match)
    if value is None:
        return Quantity(Decimal(0), relation="unclear", start=start, end=end)
    scale, end = _parse_scale(text, end, unit, value)
    if whole := re.match(r"(?:[.,/][-–]{1,2})(?!\d)", text[end : end + 4]):  # 45.- and Rs 45/-
        end += whole.end()
    amount = bool(unit) or not (match["digits"] or "0").isdigit()
    trailing, end = _trailing_minus(text, end, amount)
    if after := _unit_after(text, end, unit):
        unit, end = after
        if not trailing:
            trailing, end = _trailing_minus(text, end, amount=True)
    if sign := _MINUS.search(text, max(min_index, start - 12), start):
        follows_quantity = min_index and not text[min_index : sign.start()].strip()
        if not (follows_quantity and text[start - 1] == " "):  # that would be a subtraction
            negative, start = True, start - 2 if sign[0].endswith("- ") else sign.start()
    elif start > min_index and text[start - 1] == "+":
        start -= 1
    quantity = Quantity(EXACT.multiply(value, scale), unit, scale=scale, start=start, end=end)
    groups_by_point = unit and unit.codes <= _DOT_GROUPING_CURRENCIES and unit.dimension == MONEY
    if groups_by_point and scale == 1 and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", match[0]):
        if unit and unit.codes <= _INTEGER_CURRENCIES:
            quantity = replace(quantity, value=value * 1000)
        else:
            quantity = replace(quantity, alternative=value * 1000)
    if not negative and _MINUS_THEN_WORD.search(text, max(min_index, start - 8), start):
        return replace(quantity, relation="unclear")  # a bullet, or an unknown currency
    return _apply_sign(quantity, text, negative or trailing)


def _parse_magnitude(text: str, match: re.Match[str]) -> tuple[Decimal | None, int]:
    """Parse a matched numeral with any fraction or exponent. Returns the value and end index."""
    end, value = match.end(), _parse_numeral(match)
    if value is None:
        return None, end
    if power := _EXPONENT.match(text, end):
        return value.scaleb(int(power[1].translate(_SUPERSCRIPTS)), EXACT), power.end()
    if re.match(r"\^|[²³]|['′] ?\d|:\d", text[end : end + 3]):  # a power, 5'10" or a ratio
        return None, end + 1
    if not (fraction := _FRACTION.match(text, end)):
        return value, end
    if fraction["under"]:
        value /= int(fraction["under"])
    elif fraction["over"]:
        value += Decimal(fraction["over"]) / int(fraction["of"])
    elif fraction["vulgar"]:
        value += Decimal(str(unicodedata.numeric(fraction["vulgar"])))
    elif fraction["mixed"]:
        value += Decimal(1) / _PARTS[fraction["part"].lower()]
    elif match["words"] and value < _PARTS[fraction["part"].lower()]:
        value /= _PARTS[fraction["part"].lower()]
    else:
        return value, end
    return value, fraction.end()


def _parse_numeral(match: re.Match[str]) -> Decimal | None:
    if match["digits"]:
        return parse_digits(match["digits"]) if len(match["digits"]) <= MAX_DIGITS else None
    if match["vulgar"]:
        return Decimal(str(unicodedata.numeric(match["vulgar"])))
    if match["phrase"]:
        return Decimal(_PHRASES.get(match["phrase"].casefold(), "1"))
    before = match.string[max(0, match.start() - 8) : match.start()]
    if re.search(r"(?:few|several|many) $", before):
        return None
    decimal_words = (match["decimals"] or "").lower().split()
    decimals = "".join(str(NUMBER_WORDS.get(word, "")) for word in decimal_words)
    return Decimal(f"{parse_words(match['words'])}.{decimals}")


def _parse_scale(text: str, end: int, currency: Unit | None, value: Decimal) -> tuple[int, int]:
    """Parse scale words such as "million" or "k" at `end`. Returns the factor and end index."""
    crore = re.match(r" ?[Cc]r\b", text[end : end + 4])
    if crore and currency and "INR" in currency.codes and value < 1000:
        return SCALE_WORDS["crore"], end + crore.end()
    scale = 1
    for _ in range(2):  # "2 hundred thousand"
        word = _SCALE.match(text, end)
        if not word and (short := _MONEY_SCALE.match(text, end)):
            named = _unit_after(text, short.end(), None)
            is_money = currency or (named and named[0].dimension == MONEY)
            word = short if is_money or (short[1] == "B" and value != int(value)) else None
        if word:
            scale *= _SCALES.get(word[word.lastindex or 0].lower(), 1)
            end = word.end()
    return scale, end


def _trailing_minus(text: str, end: int, amount: bool) -> tuple[bool, int]:
    """Detect a minus sign after an amount, as in "4.50-" on a receipt, and give its end index."""
    dash = _TRAILING_MINUS.match(text, end)
    if dash and (amount or (len(dash[0]) == 1 and _CLAUSE_ENDS.match(text, dash.end()))):
        return True, dash.end()
    return False, end


def _unit_after(text: str, end: int, currency: Unit | None) -> tuple[Unit, int] | None:
    found = unit_at(text, end + (text[end : end + 1] in (" ", "\u00a0", "\u202f", "\u2009", "-")))
    if not found or (found[0].dimension == MONEY and text[found[1] : found[1] + 1].isdigit()):
        return None  # in "2 $4.50" the sign belongs to the next number
    agrees = not currency or (found[0].codes & currency.codes and found[0].size == 1)
    return found if agrees else None


def _apply_sign(quantity: Quantity, text: str, negative: bool) -> Quantity:
    """Negate a quantity that has a minus sign, accounting parentheses or a CR (credit) suffix."""
    start, end = quantity.start, quantity.end
    before = text[max(0, start - CONTEXT_CHARS) : start].rpartition("\n")[2]
    inside = "(" in text[start:end]  # $(45.10)
    opening, closing = re.search(r"\( ?$", before), re.match(r" ?\)", text[end : end + 2])
    if closing and (inside or opening):
        label, after = before[: opening.start()] if opening else before, end + closing.end()
        scale, after = _parse_scale(text, after, quantity.unit, quantity.value)
        quantity = replace(quantity, value=quantity.value * scale, scale=quantity.scale * scale)
        unit = None if quantity.unit else _unit_after(text, after, None)
        if unit and unit[0].dimension in (MONEY, "share"):
            quantity, after, inside = replace(quantity, unit=unit[0]), unit[1], True
        if inside or _is_accounting_negative(quantity, label, text[after : after + CONTEXT_CHARS]):
            negative, start, end = True, start - len(before) + len(label), after
    elif below := re.match(r" below zero\b", text[end : end + 12]):
        negative, end = True, end + below.end()
    elif side := _CREDIT_OR_DEBIT.match(text, end):
        negative, end = negative or bool(side[1]), side.end()
    elif start == 2 and text == f"- {text[start:end]}" and not text[start:].isalnum():
        return replace(quantity, relation="unclear")  # a bullet or a minus
    if negative:
        other = quantity.alternative and quantity.alternative.copy_negate()
        quantity = replace(quantity, value=quantity.value.copy_negate(), alternative=other)
    return replace(quantity, start=start, end=end)


def _is_accounting_negative(quantity: Quantity, before: str, after: str) -> bool:
    """Return whether parentheses around a number mean a negative amount rather than an aside."""
    if quantity.unit and quantity.unit.dimension not in (MONEY, "share"):
        return False
    is_whole = quantity.value.as_tuple().exponent == 0 and not quantity.unit
    if is_whole and quantity.value < 10:  # a footnote, or an option's number
        return False
    label, rest = before.strip(" \t*"), after.partition("\n")[0]
    about_money = quantity.is_money or bool(_MONEY_WORD.search(label))
    if re.search(r"\b(?:is|was|are|were|of|to|at)$", label, re.I):
        return about_money
    if re.search(r"[^\W\d]", rest.partition("|")[0].partition(". ")[0]):
        return False
    if not label or label.endswith((":", "=", "|")):
        return True
    is_prose = rest.startswith(".") or re.search(r"\b(?:is|was|are|the|an?|I)\b", label, re.I)
    is_year = is_whole and 1900 <= quantity.value <= 2100
    is_share = bool(quantity.unit) and not quantity.is_money and bool(re.search(r"\d", label))
    return not (is_prose or is_year or is_share) and (about_money or not is_whole)


def _merge_adjacent(first: Quantity, second: Quantity, text: str) -> Quantity | None:
    """Merge neighbouring quantities into a range or a sum such as "1 h 30 min", or return None."""
    between = text[first.end : second.start]
    lead = text[max(0, first.start - 9) : first.start].lower()
    is_range = bool(_RANGE.fullmatch(between)) or (between == " and " and "between" in lead)
    if between == " - " and first.value < second.value and first.unit in (None, second.unit):
        is_range = not re.match(r" ?=", text[second.end : second.end + 2])
    if is_range and second.to(first.unit) not in (None, first.value):  # not "1 m, or 100 cm"
        return replace(first, unit=first.unit or second.unit, relation="range", end=second.end)
    if between.strip() in ("±", "+/-"):
        return replace(first, unit=first.unit or second.unit, end=second.end)
    if between in ("", " ", " and ") and first.unit and second.unit and first.unit != second.unit:
        part = second.to(first.unit)
        is_smaller = second.unit.size < first.unit.size or first.unit == POUNDS
        if part is not None and is_smaller and 0 < part < 1:
            return replace(first, value=first.value + part.copy_sign(first.value), end=second.end)
    written = text[first.start : second.end + 1]
    is_cents = re.fullmatch(r"-?\d+(?: (?:euro|dollar|pound)s? |[€$£])\d\d[.\n]?", written)
    if is_cents or (between == " and " and not first.unit and second.unit == CENTS):
        value = first.value + (second.value / 100).copy_sign(first.value)
        return replace(first, value=value, end=second.end)
    if between == " " and first.scale > second.value.copy_abs() and second.scale > 1:
        return replace(first, value=first.value + second.value, end=second.end)
    if re.fullmatch(f"{_SMALL}[ -]{_SMALL}", text[first.start : second.end], re.I):
        return replace(first, relation="unclear", end=second.end)  # "twelve fifty"
    return None


def _apply_relation(quantity: Quantity, text: str) -> Quantity:
    if quantity.relation != "=":
        return quantity
    relation, start, end = relation_at(text, quantity.start, quantity.end)
    return replace(quantity, relation=relation, start=start, end=end)
