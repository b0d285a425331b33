"""The message formats of a team's reports: free text, tagged sections, and JSON.

A malformed report is never rejected. Missing fields get defaults, and all of its text is kept.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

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
    """A team member's message, split into the report's fields and the text around them."""

    fields: Json = field(default_factory=dict)
    rest: str = ""
    """The text that is in no field, which usually holds the answer or the code."""
    problems: tuple[str, ...] = ()
    """How the message departs from the format."""


class MessageFormat:
    """A format in which team members report to each other. By default, text passes unchanged."""

    name: str

    def instruction(self, suggested: Sequence[str]) -> str:
        """Return system text that asks for the format, and suggests task-specific fields."""
        return ""

    def parse(self, text: str) -> ParsedReport:
        return ParsedReport(rest=text)

    def render(self, text: str, status: str = "completed") -> str:
        """Rewrite a message as a well-formed report. `status` is used if the sender gave none."""
        return text

    def without_report(self, text: str) -> str:
        """Return a message without its report, for use as an untagged answer."""
        return text

    def answer_part(self, text: str) -> str:
        """Return the part of a message in which an answer format should look for the answer."""
        return text


class FreeformFormat(MessageFormat):
    """The default message format: plain text."""

    name = "freeform"


class SemiStructuredFormat(MessageFormat):
    """The message format of tagged sections, such as `[STATUS]` and `[SUMMARY]`.

    A section runs to the next tag, so the last one also holds whatever follows the report.
    """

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
        defaults = {k.upper(): v for k, v in _default_fields(parsed.rest or text, status).items()}
        defaults["EVIDENCE_OR_TESTS"] = "None was given separately."
        sections = {tag: "" for tag in self.REQUIRED if tag not in parsed.fields}
        if parsed.rest:
            sections["MESSAGE"] = f"{parsed.rest}\n{parsed.fields.pop('MESSAGE', '')}".strip()
        sections |= parsed.fields
        for tag in self.REQUIRED:
            if self._problem(tag, sections[tag]):
                default = SECTION_TAG.sub(r"> \g<0>", defaults[tag])
                sections[tag] = f"{default}\n{sections[tag]}".strip()
        return "\n".join(f"[{tag}]\n{content}" for tag, content in sections.items())

    def without_report(self, text: str) -> str:
        last = next(reversed(self.parse(text).fields.values()), "")
        return last.partition("\n\n")[2].strip() or text

    def _problem(self, tag: str, content: str) -> str | None:
        if not content:
            return f"[{tag}] is missing or empty"
        return _check_value(tag.lower(), content.split()[0])


class StructuredSoftFormat(MessageFormat):
    """The message format of a JSON report between markers, with free text around it."""

    name = "structured_soft"
    REQUIRED = ("status", "summary", "confidence", "next", "payload")

    def instruction(self, suggested: Sequence[str]) -> str:
        fields = f"Useful keys are {', '.join(suggested)}. " if suggested else ""
        return load_prompt(__package__, self.name).format(fields=fields)

    def parse(self, text: str) -> ParsedReport:
        if (position := _find_json_report(text)) is None:
            return ParsedReport(rest=text.strip(), problems=("there is no JSON report",))
        try:
            report, end = json.JSONDecoder(strict=False).raw_decode(text, position[1])
        except (ValueError, RecursionError):
            return ParsedReport(rest=text.strip(), problems=("the report is not valid JSON",))
        after = text[end:]
        if "```" in text[position[0] : position[1]]:
            after = after.lstrip().removeprefix("```")
        rest = f"{text[: position[0]].strip()}\n\n{REPORT_END.sub('', after).strip()}".strip()
        problems = [self._problem(key, report) for key in self.REQUIRED]
        return ParsedReport(report, rest, tuple(filter(None, problems)))

    def render(self, text: str, status: str = "completed") -> str:
        parsed = self.parse(text)
        report, defaults = dict(parsed.fields), {**_default_fields(text, status), "payload": {}}
        for key in self.REQUIRED:
            if self._problem(key, report):
                if key in report:
                    report[f"{key}_as_written"] = report[key]
                report[key] = defaults[key]
        report_json = json.dumps(report, ensure_ascii=False)
        return f"JSON_REPORT:\n{report_json}\nEND_JSON_REPORT\n\n{parsed.rest}".strip()

    def without_report(self, text: str) -> str:
        return self.answer_part(text) or text

    def answer_part(self, text: str) -> str:
        parsed = self.parse(text)
        # Bare JSON with nothing around it is a typed answer, not a report.
        is_whole_answer = not parsed.rest and not REPORT_START.search(text)
        return parsed.rest if "summary" in parsed.fields and not is_whole_answer else text

    def _problem(self, key: str, report: Json) -> str | None:
        if key not in report:
            return f"{key} is missing"
        if key == "payload" and not isinstance(report[key], dict):
            return "payload is not an object"
        return _check_value(key, str(report[key]))


def get_message_format(name: str) -> MessageFormat:
    formats = (FreeformFormat(), SemiStructuredFormat(), StructuredSoftFormat())
    return next(each for each in formats if each.name == name)


def _find_json_report(text: str) -> tuple[int, int] | None:
    """Return the offsets at which a message's JSON report and its object begin, if it has one."""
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
