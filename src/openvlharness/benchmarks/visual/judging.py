"""What a judge is asked, and how its reply is read. A reader gives None for an unusable one."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from string import Template
from typing import Any

from openvlharness.base.json_text import json_values
from openvlharness.base.packaged import prompt_text
from openvlharness.base.text import one_line

SIMPLE_GRADES = ("correct", "incorrect", "not_attempted")
LETTER_GRADES = {"A": "correct", "B": "incorrect", "C": "invalid"}


@dataclass(frozen=True)
class Verdict:
    """`checks` has a 0 or 1 for each item of a checklist."""

    grade: str
    reason: str = ""
    extracted: str | None = None
    checks: tuple[int, ...] = ()

    @property
    def explanation(self) -> str:
        return f"The judge found it {self.grade.replace('_', ' ')}. {one_line(self.reason)}".strip()


def prompt(name: str, **fields: str) -> str:
    return Template(prompt_text(__package__, name)).substitute(fields)


def sole_yes_or_no(text: str) -> str | None:
    words = {"yes", "no"}.intersection(re.findall(r"[^\W_]+", text.lower()))
    return words.pop().title() if len(words) == 1 else None


def lettered(reply: str) -> Verdict | None:
    """A, B or C, or the word that it stands for, and perhaps the answer that was extracted."""
    opening = r"\W*(?i:(?:grade|verdict)\W+)?"
    grade = r"([ABC](?! [a-z]{2})|(?i:correct|incorrect|invalid))\b"
    if not (match := re.match(rf"{opening}{grade}(?:\\t|<TAB>|[\s*`:)|,]|\.(?!\d))*(.*)", reply)):
        return None
    return Verdict(LETTER_GRADES.get(match[1], match[1].lower()), extracted=match[2].strip())


def _decided(word: object, reason: object = "", **more: Any) -> Verdict | None:
    answer = ("Yes" if word else "No") if isinstance(word, bool) else sole_yes_or_no(str(word))
    if answer is None:
        return None
    return Verdict("correct" if answer == "Yes" else "incorrect", str(reason or ""), **more)


def _object_with(key: str, reply: str) -> dict[str, Any]:
    return next((v for v in json_values(reply) if isinstance(v, dict) and key in v), {})


def _in_lines(reply: str) -> Verdict | None:
    reason = re.search(r"(?is)reasoning\W*:\s*(.*)", reply)
    labelled = re.search(r"(?i)\bcorrect\W{0,3}:\W*(yes|no)\b", reply)
    first_line = reply.strip().partition("\n")[0]
    places = (labelled[1] if labelled else "", first_line, first_line.partition(" ")[0], reply)
    return _decided(next(filter(None, map(sole_yes_or_no, places)), ""), reason and reason[1])


def _in_json(reply: str) -> Verdict | None:
    if not (fields := _object_with("correct", reply)):
        labelled = re.search(r"(?i)\bcorrect\W{0,3}:\W*(yes|no)\b", reply)
        return _decided(labelled[1]) if labelled else None
    extracted, checks = fields.get("extracted_final_answer"), fields.get("checklist")
    return _decided(
        fields["correct"],
        fields.get("reasoning"),
        extracted=None if extracted is None else str(extracted),
        checks=tuple(int(c in (1, "1")) for c in checks) if isinstance(checks, list) else (),
    )


def _in_tags(reply: str) -> Verdict | None:
    word = re.search(r"(?is)<judge>(.*?)</judge>", reply)
    reason = re.search(r"(?is)<reason>(.*?)(?:</reason>|\Z)", reply)
    return _decided(word[1], reason and reason[1]) if word else None


def _of_three(reply: str) -> Verdict | None:
    fields = _object_with("grade", reply)
    grade = re.sub(r"\W+", "_", str(fields.get("grade", reply)).lower()).strip("_")
    return Verdict(grade, str(fields.get("reasoning") or "")) if grade in SIMPLE_GRADES else None


def _per_variant(reply: str) -> Verdict | None:
    fields = _object_with("matches", reply)
    listed = fields.get("matches")
    verdicts = [_decided(word) for word in listed] if isinstance(listed, list) else []
    if not verdicts or None in verdicts:
        return None
    return _decided(any(v and v.grade == "correct" for v in verdicts), fields.get("reasoning"))


# Each has a prompt of the same name.
PROTOCOLS: dict[str, Callable[[str], Verdict | None]] = {
    "judge_vdr": _in_lines,
    "judge_rs": _in_tags,
    "hle": _in_json,
    "simplevqa": _of_three,
    "abc": lettered,
    "realxbench": _in_lines,
    "vbb": _per_variant,
    "mmbrowsecomp": _in_json,
}
