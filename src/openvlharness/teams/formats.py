"""The three forms of a report: how each is asked for, read, and passed on.

A malformed report is never refused. What it lacks is filled in, and all of its text is kept.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from openvlharness.base.files import load_prompt
from openvlharness.base.text import Json, one_line

ALLOWED_VALUES = {
    "status": ("not_started", "in_progress", "completed", "blocked"),
    "confidence": ("low", "medium", "high"),
}
MAX_SUMMARY_CHARACTERS = 500
SECTION_TAG = re.compile(r"^[ \t]*\[([A-Z_]+)\][ \t\r]*$", re.MULTILINE)
REPORT_START = re.compile(r"^[ \t]*JSON_REPORT:", re.MULTILINE | re.IGNORECASE)
CODE_FENCE = re.compile(r"```[^\n`]*\n\s*")
REPORT_END = re.compile(r"\A\s*END_JSON_REPORT", re.IGNORECASE)


@dataclass(frozen=True)
class ParsedReport:
    """`rest` is the text that is in no field, where the answer or the code usually is."""

    fields: Json = field(default_factory=dict)
    rest: str = ""
    problems: tuple[str, ...] = ()


class MessageFormat(Protocol):
    name: str

    def instruction(self, suggested: Sequence[str]) -> str:
        """For every member's system prompt. `suggested` are fields that suit the task."""
        ...

    def parse(self, text: str) -> ParsedReport: ...

    def render(self, text: str, status: str = "completed") -> str:
        """`text` as a well-formed report. `status` serves if the sender gave none."""
        ...

    def without_report(self, text: str) -> str: ...

    def answer_part(self, text: str) -> str:
        """All of `text` where the answer may stand."""
        ...


class FreeformFormat:
    name = "freeform"

    def instruction(self, suggested: Sequence[str]) -> str:
        return ""

    def parse(self, text: str) -> ParsedReport:
        return ParsedReport(rest=text)

    def render(self, text: str, status: str = "completed") -> str:
        return text

    def without_report(self, text: str) -> str:
        return text

    def answer_part(self, text: str) -> str:
        return text


class SemiStructuredFormat:
    """A section runs to the next tag, so the last one holds whatever follows the report."""

    name = "semi_structured"
    REQUIRED = ("STATUS", "SUMMARY", "EVIDENCE_OR_TESTS", "CONFIDENCE", "NEXT")

    def instruction(self, suggested: Sequence[str]) -> str:
        tags = ", ".join(f"[{name.upper()}]" for name in suggested)
        fields = f"Where they help, add these sections: {tags}. " if tags else ""
        return load_prompt(__package__, self.name).format(fields=fields)

    def parse(self, text: str) -> ParsedReport:
        before, *pieces = SECTION_TAG.split(text)
        sections: Json = {}
        for tag, content in zip(pieces[::2], pieces[1::2], strict=True):
            sections.pop(tag, None)  # so that the last one written stays last
            sections[tag] = content.strip()
        problems = [self._problem(tag, sections.get(tag, "")) for tag in self.REQUIRED]
        return ParsedReport(sections, before.strip(), tuple(filter(None, problems)))

    def render(self, text: str, status: str = "completed") -> str:
        parsed = self.parse(text)
        stock = {
            **{
                key.upper(): value
                for key, value in _default_fields(parsed.rest or text, status).items()
            },
            "EVIDENCE_OR_TESTS": "None was given separately.",
        }
        sections = {tag: "" for tag in self.REQUIRED if tag not in parsed.fields}
        if parsed.rest:
            sections["MESSAGE"] = f"{parsed.rest}\n{parsed.fields.pop('MESSAGE', '')}".strip()
        sections |= parsed.fields
        for tag in self.REQUIRED:
            if self._problem(tag, sections[tag]):
                filler = SECTION_TAG.sub(r"> \g<0>", stock[tag])
                sections[tag] = f"{filler}\n{sections[tag]}".strip()
        return "\n".join(f"[{tag}]\n{content}" for tag, content in sections.items())

    def without_report(self, text: str) -> str:
        last = next(reversed(self.parse(text).fields.values()), "")
        return last.partition("\n\n")[2].strip() or text

    def answer_part(self, text: str) -> str:
        return text  # its report has no end

    def _problem(self, tag: str, content: str) -> str | None:
        if not content:
            return f"[{tag}] is missing or empty"
        return _check_value(tag.lower(), content.split()[0])


class StructuredSoftFormat:
    name = "structured_soft"
    REQUIRED = ("status", "summary", "confidence", "next", "payload")

    def instruction(self, suggested: Sequence[str]) -> str:
        fields = f"Useful keys are {', '.join(suggested)}. " if suggested else ""
        return load_prompt(__package__, self.name).format(fields=fields)

    def parse(self, text: str) -> ParsedReport:
        if (place := _find_json_report(text)) is None:
            return ParsedReport(rest=text.strip(), problems=("there is no JSON report",))
        try:
            report, end = json.JSONDecoder(strict=False).raw_decode(text, place[1])
        except (ValueError, RecursionError):
            return ParsedReport(rest=text.strip(), problems=("the report is not valid JSON",))
        after = text[end:]
        if "```" in text[place[0] : place[1]]:
            after = after.lstrip().removeprefix("```")
        rest = f"{text[: place[0]].strip()}\n\n{REPORT_END.sub('', after).strip()}".strip()
        problems = [self._problem(key, report) for key in self.REQUIRED]
        return ParsedReport(report, rest, tuple(filter(None, problems)))

    def render(self, text: str, status: str = "completed") -> str:
        parsed = self.parse(text)
        report, stock = dict(parsed.fields), {**_default_fields(text, status), "payload": {}}
        for key in self.REQUIRED:
            if self._problem(key, report):
                if key in report:
                    report[f"{key}_as_written"] = report[key]
                report[key] = stock[key]
        written = json.dumps(report, ensure_ascii=False)
        return f"JSON_REPORT:\n{written}\nEND_JSON_REPORT\n\n{parsed.rest}".strip()

    def without_report(self, text: str) -> str:
        return self.answer_part(text) or text

    def answer_part(self, text: str) -> str:
        parsed = self.parse(text)
        is_whole_answer = not parsed.rest and not REPORT_START.search(
            text
        )  # a typed one, as bare JSON
        return parsed.rest if "summary" in parsed.fields and not is_whole_answer else text

    def _problem(self, key: str, report: Json) -> str | None:
        if key not in report:
            return f"{key} is missing"
        if key == "payload" and not isinstance(report[key], dict):
            return "payload is not an object"
        return _check_value(key, str(report[key]))


def get_message_format(name: str) -> MessageFormat:
    kinds: tuple[MessageFormat, ...] = (
        FreeformFormat(),
        SemiStructuredFormat(),
        StructuredSoftFormat(),
    )
    return next(kind for kind in kinds if kind.name == name)


def _find_json_report(text: str) -> tuple[int, int] | None:
    """Where the report begins, and where its object does."""
    if (marker := REPORT_START.search(text)) and (brace := text.find("{", marker.end())) >= 0:
        return marker.start(), brace
    if (fence := CODE_FENCE.search(text)) and text.startswith("{", fence.end()):
        return fence.span()
    return (0, text.index("{")) if text.lstrip().startswith("{") else None


def _check_value(key: str, value: str) -> str | None:
    if key not in ALLOWED_VALUES or value.strip().lower().strip(".,;:") in ALLOWED_VALUES[key]:
        return None
    return f"{key} is '{one_line(value, 40)}', not one of {', '.join(ALLOWED_VALUES[key])}"


def _default_fields(text: str, status: str) -> dict[str, str]:
    return {
        "status": status,
        "summary": one_line(text, MAX_SUMMARY_CHARACTERS) or "Nothing was said.",
        "confidence": "medium",
        "next": "Continue from this report.",
    }
