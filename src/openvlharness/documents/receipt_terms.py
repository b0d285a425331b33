"""The vocabulary of receipts and invoices, loaded from `receipt_terms.yaml`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from openvlharness.base.files import load_packaged_yaml
from openvlharness.documents.labels import content_terms
from openvlharness.documents.printed_values import fold

FieldKind = Literal["text", "date", "money", "number", "integer", "bool"]


@dataclass(frozen=True)
class StandardField:
    """A field that receipts and invoices commonly have, such as the total."""

    key: str
    kind: FieldKind = "text"
    label: str | None = None
    """The pattern of what is printed before its value."""
    value: str = ""
    """The pattern of its value."""


@cache
def _terms() -> dict[str, Any]:
    return dict(load_packaged_yaml(__package__, "receipt_terms.yaml"))


@cache
def compile_term(pattern: str) -> re.Pattern[str]:
    """Compile a pattern of the vocabulary, making the spaces between its words optional."""
    return re.compile(re.sub(r"(\[[^]]*\])| (?![*+?])", lambda m: m[1] or " ?", pattern))


def find_term(name: str, text: str) -> re.Match[str] | None:
    """Search text for one of the vocabulary's patterns, such as `legal_form`."""
    return compile_term(_terms()[name]).search(fold(text))


@cache
def extraction_terms() -> frozenset[str]:
    """Return the terms that a request to extract fields may use without naming anything."""
    return frozenset(content_terms(_terms()["extraction_words"]))


def name_words(name: str) -> str:
    """Turn a field's name, such as `amountDue` or `amount_due`, into lower-case words."""
    return " ".join(re.findall(r"[^\W_]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))


def standard_field(name: str) -> StandardField | None:
    """Return the standard field that a user's name means, as `vendor_name` means the issuer."""
    words = re.sub(r"\b(?:the|of) ", "", name_words(name))
    words = re.sub(r"^name (.+)", r"\1 name", words)
    for text in (words, re.sub(r"^(?:receipt|invoice|bill|document) ", "", words)):
        for key, entry in _terms()["fields"].items():
            if compile_term(entry["names"]).fullmatch(text):
                kind = entry.get("type", "text")
                return StandardField(key, kind, entry.get("label"), entry.get("value", ""))
    return None


def amount_role(label: str) -> str:
    """Classify an amount by its printed label, as `tax` or `paid`. Empty if it is unknown."""
    text, roles = fold(label).strip(), _terms()["amounts"].items()
    return next((role for role, pattern in roles if compile_term(pattern).search(text)), "")


def local_currencies(text: str) -> list[str]:
    """Return the currency codes of the countries that an address or a tax's name belongs to."""
    text, countries = fold(text).strip(), _terms()["currency_countries"].items()
    return [code for code, pattern in countries if compile_term(pattern).search(text)]


def item_part(name: str) -> str:
    """Classify a field's name or a column's heading as a part of a line item, or return ""."""
    words, parts = name_words(re.sub(r"\(.*\)", "", name)), _terms()["item_parts"].items()
    return next((part for part, pattern in parts if compile_term(pattern).fullmatch(words)), "")


def is_price_word(word: str) -> bool:
    """Whether a word, such as "cost" or "paid", only says that money is asked for."""
    return bool(compile_term(_terms()["price_words"]).fullmatch(word))


def asks_for_price(question: str) -> bool:
    """Whether a question asks what something costs. "How much flour is needed?" does not."""
    text = question.strip()
    is_count = re.search(r"(?i)how many|quantity|number of", text)
    return not is_count and bool(find_term("price_words", text) or find_term("price_opening", text))
