"""The fields of an extraction: the `--fields` notation, and scoring an answer field by field."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from typing import Any

from openvlharness.agents.schema_coercion import BOOLEANS, is_blank, normalize_key
from openvlharness.base.dates import parse_date
from openvlharness.base.errors import InputError
from openvlharness.base.text import Json, one_line
from openvlharness.benchmarks.benchmark import Attempt, BenchmarkResources, Grade, GradedRow, Scorer
from openvlharness.benchmarks.metrics import mean_percent
from openvlharness.benchmarks.rows import Row, format_cell, parse_literal
from openvlharness.documents.printed_values import find_amounts, squeeze
from openvlharness.documents.receipt_terms import standard_field

EXTRACTION_QUESTION = "Extract the fields from this document. Use null for what is not printed."
FIELD_TYPES: dict[str, Json] = {
    "text": {"type": ["string", "null"]},
    "date": {"type": ["string", "null"], "format": "date"},
    "money": {"type": ["number", "null"], "format": "money"},
    "number": {"type": ["number", "null"]},
    "integer": {"type": ["integer", "null"]},
    "bool": {"type": ["boolean", "null"]},
}
TYPE_ALIASES = {"str": "text", "string": "text", "float": "number", "int": "integer"}
TYPE_ALIASES |= {"boolean": "bool", "amount": "money"}


def parse_fields(fields: str | Sequence[str]) -> Json:
    """Turn fields such as `merchant,date:date,plan:Free|Team` into a JSON Schema.

    A field without a type is text, unless it is one of a receipt's usual dates or amounts.
    """
    text = fields if isinstance(fields, str) else ",".join(fields)
    properties: Json = {}
    for entry in filter(str.strip, re.split(r"[,;，\t\r\n]", text.lstrip("\ufeff"))):
        name, _, kind = (" ".join(part.split()).strip("\"'“”") for part in entry.partition(":"))
        if not any(character.isalnum() for character in name):
            raise InputError(f"the field '{entry.strip()}' has no name; write it like total:money")
        if normalize_key(name) in map(normalize_key, properties):
            raise InputError(f"the field '{name}' is named twice")
        kind = kind or (standard.kind if (standard := standard_field(name)) else "text")
        if "|" in kind:
            properties[name] = {"enum": [*filter(None, map(str.strip, kind.split("|"))), None]}
        elif schema := FIELD_TYPES.get(TYPE_ALIASES.get(kind.lower(), kind.lower())):
            properties[name] = schema
        else:
            close = difflib.get_close_matches(kind.lower(), FIELD_TYPES, n=1)
            guess = f" (did you mean '{close[0]}'?)" if close else ""
            advice = f"use {', '.join(FIELD_TYPES)}, or choices such as Paid|Open"
            raise InputError(f"the field '{name}' has the unknown type '{kind}'{guess}; {advice}")
    if not properties:
        raise InputError("no fields are named; write them like merchant,date:date,total:money")
    return {"type": "object", "properties": properties}


def gold_fields(row: Row) -> Json | None:
    """Return a row's answer as a record of fields, or None if it is not one."""
    cell = row.cells.get("answer")
    record = parse_literal(cell) if isinstance(cell, str) else cell
    return record if isinstance(record, dict) else None


class FieldScorer(Scorer):
    """Grades a typed answer by the share of its fields that are right, and reports each field."""

    id = "FieldScorer"
    metric = "field accuracy"

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        if not (gold := gold_fields(row)):
            return Grade(None, "The row has no fields to compare with.")
        given = parse_literal(attempt.text)
        if not isinstance(given, dict):  # an empty field is right only in a reply that has fields
            details = dict.fromkeys((f"field.{name}" for name in gold), 0.0)
            return Grade(0, "The reply gives no fields.", details=details)
        values = {normalize_key(name): value for name, value in given.items()}
        pairs = {name: (values.get(normalize_key(name)), right) for name, right in gold.items()}
        scores = {name: score_value(*pair) for name, pair in pairs.items()}
        wrong = [
            f"{name} is {_show(pairs[name][0])}, but expected {_show(pairs[name][1])}"
            for name, score in scores.items()
            if score < 1
        ]
        explanation = "; ".join(wrong) + "." if wrong else "Every field matches."
        details = {f"field.{name}": score for name, score in scores.items()}
        return Grade(sum(scores.values()) / len(scores), explanation, details=details)

    def secondary_metrics(self, graded: Sequence[GradedRow]) -> Json:
        grades = [item.grade for item in graded if item.grade.score is not None]
        by_field = {
            key.removeprefix("field."): mean_percent(grade.details.get(key) for grade in grades)
            for key in dict.fromkeys(key for grade in grades for key in grade.details)
        }
        return by_field | {"all fields": mean_percent(float(grade.score == 1) for grade in grades)}


def score_value(value: Any, gold: Any) -> float:
    """Score a value from 0 to 1. A list's items may be in any order, and extra ones are wrong."""
    if isinstance(gold, str) and isinstance(value, dict | list):
        gold = parse_literal(gold, gold)
    if any(blank := [is_blank(each) or not format_cell(each) for each in (value, gold)]):
        return float(all(blank))
    if isinstance(gold, dict) and isinstance(value, dict):
        return sum(score_value(value.get(name), right) for name, right in gold.items()) / len(gold)
    if isinstance(gold, list) and isinstance(value, list):
        unused, total = list(value), 0.0
        for right in gold:
            if any(scores := [score_value(item, right) for item in unused]):
                total += max(scores)
                del unused[scores.index(max(scores))]
        return total / max(len(gold), len(value))
    return float(_is_same(value, gold))


def _is_same(value: Any, gold: Any) -> bool:
    """Compare a date by its day, a number by its value, and text by its letters and digits."""
    given, right = format_cell(value), format_cell(gold)
    if isinstance(value, bool):
        return (BOOLEANS | {"1": True, "0": False}).get(right.lower()) is value
    if (day := parse_date(given)) and (right_day := parse_date(right)):
        return bool(set(day.readings) & set(right_day.readings))
    if isinstance(value, int | float) or isinstance(gold, int | float):
        numbers = [_number(each) for each in (value, gold)]
        return numbers[0] is not None and numbers[0] == numbers[1]
    digits = [re.findall(r"(?<!\w)-?\d+|\d+", each) for each in (given, right)]
    return squeeze(given) == squeeze(right) and digits[0] == digits[1]


def _number(cell: Any) -> float | None:
    if isinstance(cell, int | float) or re.fullmatch(r"-?\d+(?:\.\d+)?", str(cell).strip()):
        return float(cell)
    return float(amounts[0].value) if len(amounts := find_amounts(str(cell))) == 1 else None


def _show(value: Any) -> str:
    return repr(one_line(format_cell(value), 80)) if format_cell(value) else "empty"
