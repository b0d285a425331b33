"""LLM-as-judge protocols of the visual benchmarks: each one's prompt and verdict parser."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from string import Template
from typing import Any

from openvlharness.base.files import load_prompt
from openvlharness.base.parsing import (
    last_json_object,
    opening_word,
    parse_verdict,
    strip_fence,
    unquoted_matches,
    verdict_text,
)
from openvlharness.base.text import one_line

SIMPLEQA_GRADES = ("correct", "incorrect", "not_attempted")
LETTER_GRADES = {"A": "correct", "B": "incorrect", "C": "invalid"}
LETTER_VERDICT = re.compile(
    r"\W*([ABC](?! [a-z]{2}| ?[/?])|(?i:correct|incorrect|invalid)(?! [A-Za-z]{2}|\?|\W*:))\b"
    r"(?:\\t|<TAB>|[\s*`:)|,]|\.(?!\d))*(.*)"
)
CONTRADICTION = re.compile(r"(?i)\b(?:not|wrong|incorrect|but|however)\b")


@dataclass(frozen=True)
class JudgeVerdict:
    """An LLM judge's parsed decision about one response."""

    grade: str
    """One of "correct", "incorrect", "not_attempted" and "invalid"."""
    reason: str = ""
    extracted: str | None = None
    """The final answer that the judge found in the response, if its protocol reports one."""
    checks: tuple[int, ...] = ()
    """A 0 or 1 for each item of the row's checklist."""

    @property
    def explanation(self) -> str:
        return f"The judge found it {self.grade.replace('_', ' ')}. {one_line(self.reason)}".strip()


def judge_prompt(name: str, **fields: str) -> str:
    """Fill in the `$fields` of the judge prompt `prompts/<name>.txt`."""
    return Template(load_prompt(__package__, name)).substitute(fields)


def yes_or_no(reply: str) -> str | None:
    """Parse whether the judge says that a response means "Yes", "No" or "Unknown"."""
    amounts_to = re.sub(r"(?i)\b(?:it|this|the response) amounts to\b", "Verdict:", reply)
    words = partial(opening_word, words=("yes", "no", "unknown"))
    word = parse_verdict(amounts_to, "verdict|answer", words)
    return word and word.title()


def option_letter(reply: str, options: Mapping[str, str]) -> str | None:
    """Parse which option the judge says that a response chose, by its letter or whole text."""

    def read(text: str) -> str | None:
        bare = text.strip(" .*`\"'").casefold()
        named = [letter for letter, option in options.items() if option.casefold() == bare]
        found = re.match(r"\W*(?i:option )?([A-Z])(?:[.:)\]*`\"']|\s*$| \()", text)
        letter = found[1] if found and found[1] in options else next(iter(named), None)
        return None if not named and CONTRADICTION.search(text) and letter != "Z" else letter

    untagged = re.sub(r"(?im)^<answer>(.*)</answer>$", r"\1", reply)
    return parse_verdict(untagged, "verdict|answer|(?:closest |nearest )?option|letter", read)


def parse_letter_verdict(reply: str) -> JudgeVerdict | None:
    """Parse a judge's grade A (correct), B (incorrect) or C (invalid), and any extracted answer."""
    return parse_verdict(reply, "grade|verdict", _letter_grade)


def _letter_grade(text: str) -> JudgeVerdict | None:
    if not (match := LETTER_VERDICT.match(text)):
        return None
    grade = LETTER_GRADES.get(match[1], match[1].lower())
    # "A. red, which is wrong" names the response's option. After a tab comes only its answer.
    if grade == "correct" and "\t" not in text and CONTRADICTION.search(match[2]):
        return None
    return JudgeVerdict(grade, extracted=match[2].strip())


def _leading_yes_no(text: str) -> str | None:
    return opening_word(text, ("yes", "no"))


def _binary_verdict(word: object, reason: object = "", **fields: Any) -> JudgeVerdict | None:
    answer = ("yes" if word else "no") if isinstance(word, bool) else _leading_yes_no(str(word))
    if answer is None:
        return None
    return JudgeVerdict("correct" if answer == "yes" else "incorrect", str(reason or ""), **fields)


def _parse_line_verdict(reply: str) -> JudgeVerdict | None:
    """Parse a judge's reply of the form "correct: yes", with an optional "reasoning:" line."""
    reason = re.search(r"(?is)reasoning\W*:\s*(.*)", verdict_text(reply))
    # Some judges run the two lines together.
    lines = re.sub(r"(?im)^(\W*correct\W*(?:yes|no))\W+(?=reasoning\W*:)", "\\1\n", reply)
    word = last_json_object(reply, "correct").get("correct") if _is_json(reply) else None
    if word is None:
        word = parse_verdict(lines, "correct|verdict", _leading_yes_no)
    return _binary_verdict(word, reason and reason[1])


def _is_json(reply: str) -> bool:
    return strip_fence(verdict_text(reply)).startswith("{")


def _parse_json_verdict(reply: str) -> JudgeVerdict | None:
    """Parse a judge's JSON object with a "correct" key, tolerating broken JSON."""
    if not (fields := last_json_object(reply, "correct")):
        if not _is_json(reply):
            word = parse_verdict(reply, "correct", _leading_yes_no) if ":" in reply else None
            return _binary_verdict(word)
        # The JSON is truncated or badly quoted. Accept its key unless another contradicts it.
        words = set(re.findall(r'(?i)(?:\A\W*\{|["\d],)\s*"correct":\s*"(yes|no)"', reply))
        return _binary_verdict(words.pop()) if len(words) == 1 else None
    extracted, checks = fields.get("extracted_final_answer"), fields.get("checklist")
    return _binary_verdict(
        fields["correct"],
        fields.get("reasoning"),
        extracted=None if extracted is None else str(extracted),
        checks=tuple(int(c in (1, "1")) for c in checks) if isinstance(checks, list) else (),
    )


def _parse_tag_verdict(reply: str) -> JudgeVerdict | None:
    """Parse a judge's reply of the form `<judge>Yes</judge>`, with an optional `<reason>`."""
    reasons = re.compile(r"(?is)<reason>(.*?)(?:</reason>|\Z)")
    reason = reasons.search(text := verdict_text(reply))
    words = unquoted_matches(r"<judge>([^<]*)</judge>", reasons.sub("\n", text))
    return _binary_verdict(words[-1][1], reason and reason[1]) if words else None


def _parse_simpleqa_verdict(reply: str) -> JudgeVerdict | None:
    """Parse a judge's SimpleQA grade: correct, incorrect or not attempted."""
    fields, read = last_json_object(reply, "grade"), partial(opening_word, words=SIMPLEQA_GRADES)
    grade = read(str(fields["grade"])) if fields else None
    if not fields and not _is_json(reply):
        grade = parse_verdict(reply, "grade|verdict", lambda t: None if ":" in t else read(t))
    return JudgeVerdict(grade, str(fields.get("reasoning") or "")) if grade else None


def _parse_variant_verdicts(reply: str) -> JudgeVerdict | None:
    """Parse a judge's yes or no for each variant of the gold answer. Any yes means correct."""
    fields = last_json_object(reply, "matches")
    listed = fields.get("matches")
    verdicts = [_binary_verdict(word) for word in listed] if isinstance(listed, list) else []
    if not verdicts or None in verdicts:
        return None
    is_correct = any(verdict and verdict.grade == "correct" for verdict in verdicts)
    return _binary_verdict(is_correct, fields.get("reasoning"))


# By judge protocol. Each protocol has a prompt file of the same name.
VERDICT_PARSERS: dict[str, Callable[[str], JudgeVerdict | None]] = {
    "judge_vdr": _parse_line_verdict,
    "judge_rs": _parse_tag_verdict,
    "hle": _parse_json_verdict,
    "simplevqa": _parse_simpleqa_verdict,
    "abc": parse_letter_verdict,
    "realxbench": _parse_line_verdict,
    "vbb": _parse_variant_verdicts,
    "mmbrowsecomp": _parse_json_verdict,
}
