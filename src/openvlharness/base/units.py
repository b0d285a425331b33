"""Recognizing units of measurement and currencies in text, and converting between units."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from functools import cache

MONEY = "money"


@dataclass(frozen=True)
class Unit:
    """A unit of measurement, or a currency."""

    name: str
    """The display name, which `unit_at` can parse back."""
    dimension: str
    size: Decimal = Decimal(1)
    """The factor that converts this unit to its dimension's base unit."""
    offset: Decimal = Decimal(0)
    """Added before scaling, for temperatures."""
    codes: frozenset[str] = frozenset()
    """The ISO 4217 codes that a currency may stand for: "$" is any dollar."""

    def convert(self, value: Decimal, to: Unit) -> Decimal | None:
        """Convert `value` from this unit to `to`. None if the dimensions or currencies differ."""
        dimensions = {self.dimension, to.dimension}
        if dimensions == {"angle", "temperature"} and "°" in (self.name, to.name):
            return value  # "20 degrees" names no scale
        if len(dimensions) > 1 or (self.dimension == MONEY and not self.codes & to.codes):
            return None
        if (self.size, self.offset) == (to.size, to.offset):
            return value
        return (value + self.offset) * self.size / to.size - to.offset


def _unit(name: str, dimension: str, size: float | str, offset: str = "0") -> Unit:
    numerator, _, denominator = str(size).partition("/")
    return Unit(name, dimension, Decimal(numerator) / Decimal(denominator or 1), Decimal(offset))


_METRE, _LITRE = "met(?:er|re)s?", "lit(?:er|re)s?"
_DEGREES = r"(?:[°º]|deg(?:rees?)?) ?"
_CELSIUS = rf"{_DEGREES}c|(?:{_DEGREES})?(?:celsius|centigrade)|℃|(?-i:C)"
_FAHRENHEIT = rf"{_DEGREES}f|(?:{_DEGREES})?fahrenheit|℉|(?-i:F)"
_NO_WORD_FOLLOWS = r"(?! ?[a-z])"
# Each unit with a regular expression for its spellings.
# A general units library would read "3 cups", "2 in the box" and "5 a day" as measurements.
_MEASURES = {
    _unit("°C", "temperature", 1, "273.15"): _CELSIUS,
    _unit("°F", "temperature", "5/9", "459.67"): _FAHRENHEIT,
    _unit("kelvin", "temperature", 1): rf"kelvins?|{_DEGREES}k|(?<= )(?-i:K)",
    _unit("°", "angle", 1): "[°º]|deg(?:rees?)?",
    _unit("rad", "angle", 57.29577951308232): "rad(?:ians?)?",
    _unit("pp", "percentage points", 1): "pp|percentage points?",
    _unit("%", "share", 0.01): "[%％]|per ?cent|pct",
    _unit("‰", "share", 0.001): "‰|per mille",
    _unit("bps", "share", 0.0001): "basis points?|bps",
    _unit("mph", "length/time", 0.44704): "mph",
    _unit("kph", "length/time", "1/3.6"): "kph|kmh",
    _unit("knots", "length/time", "1852/3600"): "knots?",
    _unit("µm", "length", 1e-6): f"[µμ]m|microns?|micro{_METRE}",
    _unit("nm", "length", 1e-9): f"nm|nano{_METRE}",
    _unit("mm", "length", 0.001): f"mm|milli{_METRE}",
    _unit("cm", "length", 0.01): f"cm|centi{_METRE}",
    _unit("km", "length", 1000): f"kms?|kilo{_METRE}",
    _unit("m", "length", 1): f"m|{_METRE}",
    _unit("inches", "length", 0.0254): r"inch(?:es)?|in(?! ?[a-z\d])|″",
    _unit("ft", "length", 0.3048): "ft|feet|foot|′",
    _unit("yd", "length", 0.9144): "yds?|yards?",
    _unit("mi", "length", 1609.344): "mi|miles?",
    _unit("ha", "length^2", 10_000): "ha|hectares?",
    _unit("acres", "length^2", 4046.8564224): "acres?",
    _unit("ml", "length^3", 1e-6): f"ml|cc|milli{_LITRE}",
    _unit("cl", "length^3", 1e-5): f"cl|centi{_LITRE}",
    _unit("dl", "length^3", 1e-4): f"dl|deci{_LITRE}",
    _unit("l", "length^3", 0.001): f"l|{_LITRE}",
    _unit("gal", "length^3", 0.003785411784): "gal(?:lons?)?",
    _unit("quarts", "length^3", 0.000946352946): "qt|quarts?",
    _unit("tbsp", "length^3", 1.5e-5): "tbsp|tablespoons?",
    _unit("tsp", "length^3", 5e-6): "tsp|teaspoons?",
    _unit("pints", "length^3", 0.000473176473): "pints?",
    _unit("fl oz", "length^3", 2.95735295625e-5): r"fl\.? ?oz|fluid ounces?",
    _unit("µg", "mass", 1e-6): "[µμ]g|mcg|micrograms?",
    _unit("mg", "mass", 0.001): "mg|milligrams?",
    _unit("kg", "mass", 1000): "kgs?|kilo(?:gram)?s?",
    _unit("g", "mass", 1): "g|grams?",
    _unit("t", "mass", 10**6): "(?-i:t)|tonnes?|(?:metric )?tons?",
    _unit("lb", "mass", 453.59237): "lbs?",
    _unit("stone", "mass", 6350.29318): f"stone{_NO_WORD_FOLLOWS}",
    _unit("oz", "mass", 28.349523125): "oz|ounces?",
    _unit("ms", "time", 0.001): "ms|milliseconds?",
    _unit("s", "time", 1): "s|sec(?:ond)?s?",
    _unit("min", "time", 60): "mins?|minutes?",
    _unit("h", "time", 3600): "h|hrs?|hours?",
    _unit("days", "time", 86_400): "days?",
    _unit("weeks", "time", 604_800): "weeks?",
    _unit("months", "time", 2_629_800): "months?",
    _unit("years", "time", 31_557_600): "years?|yrs?",
    _unit("px", "pixels", 1): "px|pixels?",
    _unit("kcal", "energy", 4184): "kcal|(?:kilo)?calories",
    _unit("kJ", "energy", 1000): "kj|kilojoules?",
    _unit("psi", "pressure", 6894.757): "psi",
    _unit("bar", "pressure", 100_000): f"bar{_NO_WORD_FOLLOWS}",
    _unit("mmHg", "pressure", 133.322): "mmhg",
    _unit("rpm", "frequency", "1/60"): "rpm",
}
_PREFIXES = {"": "", "m": "milli", "h": "hecto", "k": "kilo", "M": "mega", "G": "giga", "T": "tera"}
_POWERS = {"": 0, "m": -3, "h": 2, "k": 3, "M": 6, "G": 9, "T": 12}


def _with_si_prefixes(
    symbol: str, word: str, dimension: str, prefixes: str, size: int = 1
) -> dict[Unit, str]:
    """Build a unit's SI-prefixed variants, each with a regular expression for its spellings.

    Some symbols are case-sensitive, to tell milli from mega and a bare symbol from a word.
    """
    spellings = {}
    for prefix in ("", *prefixes):
        name = prefix + symbol
        cased = f"(?-i:{name})" if prefix in ("", "m", "M") else name
        unit = _unit(name, dimension, f"{size}e{_POWERS[prefix]}")
        spellings[unit] = f"{cased}|{_PREFIXES[prefix]}{word}"
    return spellings


_MEASURES |= {
    **_with_si_prefixes("Wh", "watt[ -]hours?", "energy", "kMG", 3600),
    **_with_si_prefixes("W", "watts?", "power", "mkMG"),
    **_with_si_prefixes("V", "volts?", "voltage", "mk"),
    **_with_si_prefixes("Ah", "amp[ -]hours?", "charge", "m"),
    **_with_si_prefixes("A", "amp(?:ere)?s?", "current", "m"),
    **_with_si_prefixes("Hz", "hertz", "frequency", "kMG"),
    **_with_si_prefixes("Pa", "pascals?", "pressure", "hkM"),
    **_with_si_prefixes("B", "bytes?", "data", "kMGT"),
}


def _currency(name: str, codes: str, size: str = "1") -> Unit:
    return Unit(name, MONEY, Decimal(size), codes=frozenset(codes.split()))


_DOLLARS = "USD CAD AUD NZD SGD HKD TWD MXN ARS CLP COP BRL"
# Ambiguous or local symbols and names. Any other currency is recognized by its symbol or ISO code.
_CURRENCIES = {
    _currency("USD", "USD"): r"US ?\$|U\.?S\.? (?:dollars?|funds)|usd",
    _currency("CAD", "CAD"): r"CA?\$|canadian (?:dollars?|funds)",
    _currency("AUD", "AUD"): r"AU?\$|australian dollars?",
    _currency("NZD", "NZD"): r"NZ\$",
    _currency("SGD", "SGD"): r"SG?\$",
    _currency("HKD", "HKD"): r"HK\$",
    _currency("TWD", "TWD"): r"NT\$",
    _currency("MXN", "MXN"): r"MX\$",
    _currency("BRL", "BRL"): r"R\$|reais",
    _currency("$", _DOLLARS): r"[$＄]|dollars?|bucks",
    _currency("€", "EUR"): "€|euros?|eur",
    _currency("£", "GBP EGP"): "[£￡]|pounds? sterling|quid|gbp",
    _currency("JPY", "JPY"): "yen|円",
    _currency("CNY", "CNY"): "yuan|renminbi|rmb|元",
    _currency("¥", "JPY CNY"): "[¥￥]",
    _currency("₹", "INR"): "₹|inr",
    _currency("Rs", "INR PKR LKR NPR"): r"rs\.?|₨|rupees?",
    _currency("RM", "MYR"): "rm|ringgit",
    _currency("Rp", "IDR"): r"rp\.?|rupiah",
    _currency("CHF", "CHF"): r"chf|(?-i:S?Fr)\.?|(?:swiss )?francs?",
    _currency("kr", "SEK NOK DKK ISK"): r"kr\.?|kron(?:a|or|er?)",
    _currency("zł", "PLN"): "zł|zlotys?",
    _currency("Kč", "CZK"): "kč",
    _currency("ZAR", "ZAR"): r"rand|(?-i:R)(?= ?\d[\d ,]{0,12}[.,]\d\d)",
    _currency("₽", "RUB"): r"₽|руб\.?|ro?ubles?",
    _currency("₩", "KRW"): f"[₩￦원]|won{_NO_WORD_FOLLOWS}",
    _currency("₺", "TRY"): "₺|(?-i:TL)|lira",
    _currency("₪", "ILS"): "₪|shekels?",
    _currency("₫", "VND"): "[₫đ]|dong",
    _currency("฿", "THB"): "฿|baht",
    _currency("₱", "PHP"): "₱",
    _currency("₦", "NGN"): "₦|naira",
    _currency("₴", "UAH"): "₴|грн",
    _currency("KES", "KES"): r"kshs?\.?",
    _currency("HUF", "HUF"): r"(?-i:Ft)(?= ?\d)|forints?",
    _currency("S/", "PEN"): r"(?-i:S)/\.?(?= ?\d)",
    _currency("BDT", "BDT"): r"৳|tk\.?|taka",
    _currency("RON", "RON"): "lei",
    _currency("BGN", "BGN"): r"лв\.?",
    _currency("AED", "AED"): r"dhs?\.?|dirhams?|د\.إ",
    _currency("pesos", "MXN ARS CLP COP PHP"): "pesos?",
}
CENTS = _currency("cents", f"{_DOLLARS} EUR", "0.01")
PENCE = _currency("pence", "GBP", "0.01")
POUNDS = _unit("pounds", "mass or money", 1)
_SUFFIX_ONLY_UNITS = {
    CENTS: "¢|cents?",
    PENCE: r"pence|(?<=\d)(?-i:p)",
    POUNDS: "pounds?(?! sterling)",
}
# ISO codes that are far more often English words in capitals.
_NOT_CURRENCIES = frozenset("ALL BOB CUP GEL MOP PEN SOS TOP".split())
_END = r"(?:(?![^\W\d_²³])|(?<![a-z]))"
_CODE_BEFORE = re.compile(r"\b([A-Z]{3}) ?$")
_POWER_BEFORE = re.compile(r"(?:(square|sq\.?)|cubic|cu\.?) ?", re.IGNORECASE)
_POWER_AFTER = re.compile(r"(?:(²|\^?2| squared)|³|\^?3| cubed)(?!\d)")
_PER = re.compile(r" ?/ ?| per | an? (?=hour|second)")


def unit_at(text: str, at: int) -> tuple[Unit, int] | None:
    """Parse a unit or currency, such as "km/h", at index `at`. Returns it with its end index."""
    if not (found := _unit_with_power_at(text, at)):
        return None
    unit, end = found
    per = _PER.match(text, end) if unit.dimension != MONEY else None
    if per and (divisor := _unit_with_power_at(text, per.end())):
        denominator, end = divisor
        name = f"{unit.name}/{denominator.name}"
        dimension = f"{unit.dimension}/{denominator.dimension}"
        unit = Unit(name, dimension, unit.size / denominator.size)
    return unit, end


def currency_before(text: str, at: int) -> tuple[Unit, int] | None:
    """Parse a currency symbol or code that ends at index `at`. Returns it with its start index."""
    for start in range(max(0, at - 4), at):
        if text[start].isalpha() and text[start - 1 : start].isalpha() and start:
            continue
        found = _simple_unit_at(text, start)
        if found and found[1] == at and found[0].dimension == MONEY and found[0].size == 1:
            is_word = text[start:at].islower() and text[start:at].isascii() and at - start > 3
            code = _CODE_BEFORE.search(text, max(0, start - 4), start)
            if code and code[1] in found[0].codes:  # "CAD $12" says which dollar it is
                return _currency(code[1], code[1]), code.start()
            return None if is_word else (found[0], start)
    return None


def convert_units(value: Decimal, unit: Unit, to: Unit) -> Decimal | None:
    """Convert a value between units, reading "pounds" as mass or money to match the other unit."""
    unit, to = (_disambiguate_pounds(a, b) for a, b in ((unit, to), (to, unit)))
    return unit.convert(value, to)


def _disambiguate_pounds(unit: Unit, other: Unit) -> Unit:
    if unit != POUNDS:
        return unit
    return _currency("£", "GBP") if other.dimension == MONEY else _unit("lb", "mass", 453.59237)


def _unit_with_power_at(text: str, at: int) -> tuple[Unit, int] | None:
    """Parse a unit that may be squared or cubed, such as "sq ft" or "m³"."""
    before = _POWER_BEFORE.match(text, at)
    if not (found := _simple_unit_at(text, before.end() if before else at)):
        return None
    unit, end = found
    after = _POWER_AFTER.match(text, end)
    if unit.dimension != "length" or not (written := before or after):
        return None if before else found
    power = 2 if written[1] else 3
    powered = Unit(f"{unit.name}^{power}", f"length^{power}", unit.size**power)
    return powered, after.end() if after else end


def _simple_unit_at(text: str, at: int) -> tuple[Unit, int] | None:
    units, pattern = _unit_pattern()
    if match := pattern.match(text, at):
        return units[(match.lastindex or 1) - 1], match.end()
    if (sign := text[at : at + 1]) and unicodedata.category(sign) == "Sc":
        return _currency(sign, sign), at + 1
    code = re.match(r"[A-Z]{3}(?![A-Za-z])", text[at : at + 4])
    if code and code[0] not in _NOT_CURRENCIES and code[0] in _currency_codes():
        return _currency(code[0], code[0]), at + 3
    return None


@cache
def _unit_pattern() -> tuple[list[Unit], re.Pattern[str]]:
    table = {**_SUFFIX_ONLY_UNITS, **_CURRENCIES, **_MEASURES}
    groups = "|".join(f"({spellings}){_END}" for spellings in table.values())
    return list(table), re.compile(groups, re.IGNORECASE)


@cache
def _currency_codes() -> frozenset[str]:
    from babel.numbers import list_currencies

    return frozenset(list_currencies())
