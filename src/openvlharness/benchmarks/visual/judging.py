"""LLM-as-judge scoring of open answers: the judge's prompts, parsers for its replies, and the
scorer.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from string import Template
from typing import Any

from openvlharness.base.errors import ConfigError, InputError
from openvlharness.base.files import load_prompt
from openvlharness.base.parsing import (
    final_object,
    final_statement,
    opening_word,
    own_matches,
    spoken,
    strip_fence,
    without_echo,
)
from openvlharness.base.text import Json, one_line
from openvlharness.benchmarks.benchmark import (
    AggregateScore,
    Attempt,
    BenchmarkResources,
    Grade,
    GradedRow,
    mean_percent,
)
from openvlharness.benchmarks.replies import (
    NO_ANSWER_GRADE,
    LenientFormat,
    ReplyParsingScorer,
    prediction_text,
)
from openvlharness.benchmarks.rows import Row, parse_list_cell
from openvlharness.benchmarks.visual.dataset import VisualEntry

SIMPLE_GRADES = ("correct", "incorrect", "not_attempted")
LETTER_GRADES = {"A": "correct", "B": "incorrect", "C": "invalid"}
LETTERED = re.compile(
    r"\W*([ABC](?! [a-z]{2}| ?[/?])|(?i:correct|incorrect|invalid)(?! [A-Za-z]{2}|\?|\W*:))\b"
    r"(?:\\t|<TAB>|[\s*`:)|,]|\.(?!\d))*(.*)"
)
CONTRADICTION = re.compile(r"(?i)\b(?:not|wrong|incorrect|but|however)\b")


@dataclass(frozen=True)
class JudgeVerdict:
    """`checks` has a 0 or 1 for each item of a checklist."""

    grade: str
    reason: str = ""
    extracted: str | None = None
    checks: tuple[int, ...] = ()

    @property
    def explanation(self) -> str:
        return f"The judge found it {self.grade.replace('_', ' ')}. {one_line(self.reason)}".strip()


def judge_prompt(name: str, **fields: str) -> str:
    return Template(load_prompt(__package__, name)).substitute(fields)


def parse_single_yes_no(text: str) -> str | None:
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


def parse_letter_verdict(reply: str) -> JudgeVerdict | None:
    """A, B or C, or the word that it stands for, and perhaps the answer that was extracted."""
    return final_statement(reply, "grade|verdict", _letter_grade)


def _letter_grade(text: str) -> JudgeVerdict | None:
    if not (match := LETTERED.match(text)):
        return None
    grade = LETTER_GRADES.get(match[1], match[1].lower())
    # "A. red, which is wrong" names the response's option. After a tab comes only its answer.
    if grade == "correct" and "\t" not in text and CONTRADICTION.search(match[2]):
        return None
    return JudgeVerdict(grade, extracted=match[2].strip())


def _yes_no(text: str) -> str | None:
    return opening_word(text, ("yes", "no"))


def _binary_verdict(word: object, reason: object = "", **more: Any) -> JudgeVerdict | None:
    answer = ("yes" if word else "no") if isinstance(word, bool) else _yes_no(str(word))
    if answer is None:
        return None
    return JudgeVerdict("correct" if answer == "yes" else "incorrect", str(reason or ""), **more)


def _parse_line_verdict(reply: str) -> JudgeVerdict | None:
    reason = re.search(r"(?is)reasoning\W*:\s*(.*)", spoken(reply))
    # Some judges run the two lines together.
    lines = re.sub(r"(?im)^(\W*correct\W*(?:yes|no))\W+(?=reasoning\W*:)", "\\1\n", reply)
    word = final_object(reply, "correct").get("correct") if _is_json(reply) else None
    if word is None:
        word = final_statement(lines, "correct|verdict", _yes_no)
    return _binary_verdict(word, reason and reason[1])


def _is_json(reply: str) -> bool:
    return strip_fence(spoken(reply)).startswith("{")


def _parse_json_verdict(reply: str) -> JudgeVerdict | None:
    if not (fields := final_object(reply, "correct")):
        if not _is_json(reply):
            return (
                _binary_verdict(final_statement(reply, "correct", _yes_no))
                if ":" in reply
                else None
            )
        # It is cut off or badly quoted. Its key still counts, if no other contradicts it.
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
    reasons = re.compile(r"(?is)<reason>(.*?)(?:</reason>|\Z)")
    reason = reasons.search(text := spoken(reply))
    words = own_matches(r"<judge>([^<]*)</judge>", reasons.sub("\n", text))
    return _binary_verdict(words[-1][1], reason and reason[1]) if words else None


def _parse_simpleqa_verdict(reply: str) -> JudgeVerdict | None:
    fields, read = final_object(reply, "grade"), partial(opening_word, words=SIMPLE_GRADES)
    grade = read(str(fields["grade"])) if fields else None
    if not fields and not _is_json(reply):
        grade = final_statement(reply, "grade|verdict", lambda t: None if ":" in t else read(t))
    return JudgeVerdict(grade, str(fields.get("reasoning") or "")) if grade else None


def _parse_variant_verdicts(reply: str) -> JudgeVerdict | None:
    fields = final_object(reply, "matches")
    listed = fields.get("matches")
    verdicts = [_binary_verdict(word) for word in listed] if isinstance(listed, list) else []
    if not verdicts or None in verdicts:
        return None
    return _binary_verdict(
        any(v and v.grade == "correct" for v in verdicts), fields.get("reasoning")
    )


# Each has a prompt of the same name.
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


ANSWER_LINES = {"first": r"Answer:(.*)", "last": r"(?m)^[ \t]*Answer:(.*)"}


def gold_variants(row: Row, entry: VisualEntry) -> list[str]:
    main = parse_list_cell(row.cell(entry.gold)) if entry.gold_is_list else [row.text(entry.gold)]
    variants = [
        *(main or [row.text("answer")]),
        *parse_list_cell(row.cell("alternative_gt_answers")),
    ]
    return list(dict.fromkeys(filter(None, (str(each).strip() for each in variants))))


@dataclass(frozen=True)
class OpenAnswerScorer(ReplyParsingScorer):
    id = "Judged"
    entry: VisualEntry
    protocol: str
    judge = "required"

    def answer_format(self, row: Row) -> LenientFormat:
        return LenientFormat(lambda reply: " ".join(_tokenize(self._response(reply))) or None)

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        if not (variants := gold_variants(row, self.entry)):
            raise InputError(f"row {row.id} has no {self.entry.gold}")
        if not (response := self._response(attempt.text)):
            return NO_ANSWER_GRADE
        if resources.judge is None:
            raise ConfigError("these rows need a judge; set JUDGE_MODEL and JUDGE_API_BASE")
        question, checklist = row.text("question"), parse_list_cell(row.cell("checklist"))
        if self.entry.question_after:
            question = question.rpartition(self.entry.question_after)[2]
        asked = judge_prompt(
            self.protocol,
            question=question or row.text("prompt"),
            gold=(gold := " | ".join(variants)),
            response=(shown := response[: self.entry.longest_response]),
            checklist="\n".join(f"{n}. {item}" for n, item in enumerate(checklist, 1)),
        )
        verdict = await resources.judge.ask(
            asked, without_echo(VERDICT_PARSERS[self.protocol], shown)
        )
        details: Json = {"verdict": verdict.grade}
        if self.protocol == "mmbrowsecomp" and checklist:
            details["checklist_score"] = sum(verdict.checks[: len(checklist)]) / len(checklist)
        explanation = f"{verdict.explanation} The answer is: {gold}"
        return Grade(
            float(verdict.grade == "correct"), explanation, verdict.extracted or None, details
        )

    def summarise(self, graded: Sequence[GradedRow]) -> AggregateScore:
        metrics: Json = {"judge_prompt": self.protocol}
        for name in self.entry.side_metrics:
            metrics[name] = mean_percent(self._lexical_score(name, item) for item in graded)
        if self.protocol == "simplevqa" and graded:
            metrics |= _simpleqa_metrics(graded)
        if self.protocol == "mmbrowsecomp":
            metrics["checklist"] = mean_percent(
                g.grade.details.get("checklist_score", 0) for g in graded
            )
        return AggregateScore(mean_percent(item.grade.score for item in graded), metrics)

    def _response(self, reply: str) -> str:
        reply, which = prediction_text(reply), self.entry.answer_line
        lines = re.findall(ANSWER_LINES[which], reply) if which else []
        line: str = lines[0 if which == "first" else -1] if lines else ""
        return line.strip(" \t\r*") or reply

    def _lexical_score(self, name: str, item: GradedRow) -> float:
        words = _tokenize(self._response(item.attempt.text))
        golds = [gold for gold in map(_tokenize, gold_variants(item.row, self.entry)) if gold]
        if name == "exact_match":
            return float(words in golds)
        shared = ((Counter(words) & Counter(gold)).total() for gold in golds)
        scores = (2 * n / (len(words) + len(gold)) for n, gold in zip(shared, golds, strict=True))
        return max(scores, default=0)


def _tokenize(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _simpleqa_metrics(graded: Sequence[GradedRow]) -> dict[str, float]:
    """A row with no answer or no verdict is incorrect."""
    counts = Counter(item.grade.details.get("verdict", "incorrect") for item in graded)
    shares = {grade: 100 * counts[grade] / len(graded) for grade in SIMPLE_GRADES}
    correct, attempted = shares["correct"], shares["correct"] + shares["incorrect"]
    given = 100 * correct / attempted if attempted else 0.0
    harmonic = 2 * given * correct / (given + correct) if correct else 0.0
    return {**shares, "correct_given_attempted": given, "f_score": harmonic}
