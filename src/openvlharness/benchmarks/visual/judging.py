"""What a judge is asked, and how its reply is read. A reader gives None for an unusable one."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from string import Template
from typing import Any

from openvlharness.base.packaged import prompt_text
from openvlharness.base.text import one_line
from openvlharness.base.verdicts import (
    final_object,
    final_statement,
    opening_word,
    own_matches,
    spoken,
)

SIMPLE_GRADES = ("correct", "incorrect", "not_attempted")
LETTER_GRADES = {"A": "correct", "B": "incorrect", "C": "invalid"}
LETTERED = re.compile(
    r"\W*([ABC](?! [a-z]{2}| ?[/?])|(?i:correct|incorrect|invalid)(?! [A-Za-z]{2}|\?|\W*:))\b"
    r"(?:\\t|<TAB>|[\s*`:)|,]|\.(?!\d))*(.*)"
)
CONTRADICTION = re.compile(r"(?i)\b(?:not|wrong|incorrect|but|however)\b")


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


def yes_or_no(reply: str) -> str | None:
    """ "Yes", "No" or "Unknown", from a judge that says what a response amounts to."""
    amounts_to = re.sub(r"(?i)\b(?:it|this|the response) amounts to\b", "Verdict:", reply)
    words = partial(opening_word, words=("yes", "no", "unknown"))
    word = final_statement(amounts_to, "verdict|answer", words)
    return word and word.title()


def option_letter(reply: str, options: Mapping[str, str]) -> str | None:
    """The letter of the option that the judge names, by its letter or by its whole text."""

    def read(text: str) -> str | None:
        bare = text.strip(" .*`\"'").casefold()
        named = [letter for letter, option in options.items() if option.casefold() == bare]
        found = re.match(r"\W*(?i:option )?([A-Z])(?:[.:)\]*`\"']|\s*$| \()", text)
        letter = found[1] if found and found[1] in options else next(iter(named), None)
        return None if not named and CONTRADICTION.search(text) and letter != "Z" else letter

    untagged = re.sub(r"(?im)^<answer>(.*)</answer>$", r"\1", reply)
    return final_statement(untagged, "verdict|answer|(?:closest |nearest )?option|letter", read)


def lettered(reply: str) -> Verdict | None:
    """A, B or C, or the word that it stands for, and perhaps the answer that was extracted."""
    return final_statement(reply, "grade|verdict", _letter_grade)


def _letter_grade(text: str) -> Verdict | None:
    if not (match := LETTERED.match(text)):
        return None
    grade = LETTER_GRADES.get(match[1], match[1].lower())
    # "A. red, which is wrong" names the response's option. After a tab comes only its answer.
    if grade == "correct" and "\t" not in text and CONTRADICTION.search(match[2]):
        return None
    return Verdict(grade, extracted=match[2].strip())


def _yes_no(text: str) -> str | None:
    return opening_word(text, ("yes", "no"))


def _decided(word: object, reason: object = "", **more: Any) -> Verdict | None:
    answer = ("yes" if word else "no") if isinstance(word, bool) else _yes_no(str(word))
    if answer is None:
        return None
    return Verdict("correct" if answer == "yes" else "incorrect", str(reason or ""), **more)


def _in_lines(reply: str) -> Verdict | None:
    reason = re.search(r"(?is)reasoning\W*:\s*(.*)", spoken(reply))
    # Some judges run the two lines together.
    lines = re.sub(r"(?im)^(\W*correct\W*(?:yes|no))\W+(?=reasoning\W*:)", "\\1\n", reply)
    word = final_object(reply, "correct").get("correct") if _is_json(reply) else None
    if word is None:
        word = final_statement(lines, "correct|verdict", _yes_no)
    return _decided(word, reason and reason[1])


def _is_json(reply: str) -> bool:
    return bool(re.match(r"(?:```\w*\s*)?\{", spoken(reply)))


def _in_json(reply: str) -> Verdict | None:
    if not (fields := final_object(reply, "correct")):
        if not _is_json(reply):
            return _decided(final_statement(reply, "correct", _yes_no)) if ":" in reply else None
        # It is cut off or badly quoted. Its key still counts, if no other contradicts it.
        words = set(re.findall(r'(?i)(?:\A\W*\{|["\d],)\s*"correct":\s*"(yes|no)"', reply))
        return _decided(words.pop()) if len(words) == 1 else None
    extracted, checks = fields.get("extracted_final_answer"), fields.get("checklist")
    return _decided(
        fields["correct"],
        fields.get("reasoning"),
        extracted=None if extracted is None else str(extracted),
        checks=tuple(int(c in (1, "1")) for c in checks) if isinstance(checks, list) else (),
    )


def _in_tags(reply: str) -> Verdict | None:
    reasons = re.compile(r"(?is)<reason>(.*?)(?:</reason>|\Z)")
    reason = reasons.search(text := spoken(reply))
    words = own_matches(r"<judge>([^<]*)</judge>", reasons.sub("\n", text))
    return _decided(words[-1][1], reason and reason[1]) if words else None


def _of_three(reply: str) -> Verdict | None:
    fields, read = final_object(reply, "grade"), partial(opening_word, words=SIMPLE_GRADES)
    grade = read(str(fields["grade"])) if fields else None
    if not fields and not _is_json(reply):
        grade = final_statement(reply, "grade|verdict", lambda t: None if ":" in t else read(t))
    return Verdict(grade, str(fields.get("reasoning") or "")) if grade else None


def _per_variant(reply: str) -> Verdict | None:
    fields = final_object(reply, "matches")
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
