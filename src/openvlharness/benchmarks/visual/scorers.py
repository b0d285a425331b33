"""Scorers for multiple-choice, counting, yes/no and SPAR-Bench questions, each following its
published rule.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from openvlharness.agents.output import extract_tagged_answer
from openvlharness.base.numbers import VALUES
from openvlharness.base.parsing import after_reasoning, last_boxed, without_echo
from openvlharness.benchmarks.benchmark import (
    AggregateScore,
    Attempt,
    BenchmarkResources,
    Grade,
    GradedRow,
    JudgeClient,
    mean_percent,
)
from openvlharness.benchmarks.metrics import (
    count_errors,
    macro_average,
    mean_relative_accuracy,
    parse_camera_axes,
    spar_answer_kind,
    spar_level,
    view_change_score,
)
from openvlharness.benchmarks.questions import format_options, row_options
from openvlharness.benchmarks.replies import (
    MINUS_SIGN,
    NO_ANSWER_GRADE,
    SIGNED_NUMBER,
    THOUSANDS_COMMA,
    LenientFormat,
    ReplyParsingScorer,
    grade_exact_match,
    prediction_text,
)
from openvlharness.benchmarks.rows import Row, invalid_cell_error, require_text
from openvlharness.benchmarks.visual.judging import (
    JudgeVerdict,
    judge_prompt,
    option_letter,
    parse_letter_verdict,
    parse_single_yes_no,
    yes_or_no,
)

PUNCTUATION = re.compile(r"[.()\[\],:;!*#{}]")
TAIL_TOKENS = 4  # tokens
ANSWER_PREFIX = r"\b(?i:answer(?: is)?)[\s:*`(\[]{1,9}"
# Such as "B.", "(B)" and "**B**", or a letter that ends its line.
OPTION_LABEL = r"\b([A-Z])(?:[.:)\]*`]|[ \t]*$)"


def parse_choice(reply: str, options: dict[str, str]) -> str | None:
    reply = prediction_text(reply)
    for text in filter(None, (extract_tagged_answer(reply), reply)):
        letter = (
            _letter_near_end(text, options)
            or _letter_near_end(text.replace("`", " "), options)
            or _leading_letter(text, options)
            or _letter_by_option_text(text, options)
        )
        if letter:
            return letter
    return None


def _letter_near_end(text: str, options: dict[str, str]) -> str | None:
    tokens = PUNCTUATION.sub(" ", text).split()
    named = [letter for letter in options if letter in tokens]
    return (
        named[0]
        if len(named) == 1 and tokens.index(named[0]) >= len(tokens) - TAIL_TOKENS
        else None
    )


def _leading_letter(text: str, options: dict[str, str]) -> str | None:
    """A reply that opens with its choice, unless it goes on to put another letter forward."""
    opening = re.match(
        rf"(?:[^\n.]{{0,20}}{ANSWER_PREFIX}|[\s#*`(\[]*){OPTION_LABEL}", text, re.MULTILINE
    )
    others = {
        *re.findall(OPTION_LABEL, text, re.MULTILINE),
        *re.findall(rf"{ANSWER_PREFIX}([A-Z])\b", text),
    }
    return opening[1] if opening and others & options.keys() == {opening[1]} else None


def _letter_by_option_text(text: str, options: dict[str, str]) -> str | None:
    if len(text) > 2 * sum(map(len, options.values())):
        return None
    named = [letter for letter, option in options.items() if option.lower() in text.lower()]
    return named[0] if len(named) == 1 else None


@dataclass(frozen=True)
class ChoiceScorer(ReplyParsingScorer):
    id = "Choice"
    gold: str = "answer"
    judge = "optional"

    def answer_format(self, row: Row) -> LenientFormat:
        return LenientFormat(partial(parse_choice, options=row_options(row)))

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        gold, options = require_text(row, self.gold), row_options(row)
        if gold not in options:
            raise invalid_cell_error(row, self.gold, "the letter of one of its options")
        if not (reply := prediction_text(attempt.text)):
            return NO_ANSWER_GRADE
        letter = parse_choice(reply, options)
        if letter or resources.judge is None:
            return grade_exact_match(letter, gold, "option letter")
        question = "\n".join([row.text("question"), *format_options(options)])
        read = partial(option_letter, options={**options, "Z": options.get("Z", "none of these")})
        letter = await resources.judge.ask(
            judge_prompt("nearest_option", question=question, response=reply),
            without_echo(read, reply),
        )
        grade = grade_exact_match(letter if letter in options else None, gold, "option")
        return replace(grade, explanation=f"{grade.explanation} The judge read it.")


MAX_COUNT = 2**53


def parse_count(reply: str) -> int | None:
    text = prediction_text(reply)
    if (boxed := last_boxed(text)) and "{" not in boxed:  # the published rule skips nested braces
        text = boxed
    numbers = re.findall(rf"{MINUS_SIGN}\d+(?:\.\d+)?", THOUSANDS_COMMA.sub("", text))
    number = float(numbers[-1]) if numbers else -1.0
    return int(number) if 0 <= number < MAX_COUNT and number.is_integer() else None


class CountScorer(ReplyParsingScorer):
    id = "Count"

    def answer_format(self, row: Row) -> LenientFormat:
        return LenientFormat(parse_count)

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        if (gold := parse_count(require_text(row, "answer"))) is None:
            raise invalid_cell_error(row, "answer", "a whole number")
        count = parse_count(attempt.text)
        grade = grade_exact_match(
            None if count is None else str(count), str(gold), "whole number in digits"
        )
        error = abs((count or 0) - gold)
        details = {"gt": gold, "pred": count, "exact_match": count == gold, "abs_error": error}
        return replace(grade if prediction_text(attempt.text) else NO_ANSWER_GRADE, details=details)

    def summarise(self, graded: Sequence[GradedRow]) -> AggregateScore:
        score = mean_percent(item.grade.score for item in graded)
        pairs = [(d["pred"], d["gt"]) for item in graded if (d := item.grade.details)]
        unparsed = sum(count is None for count, _ in pairs)
        return AggregateScore(score, {"acc": score, **count_errors(pairs), "unparsed": unparsed})


LAST_LINES = 6
WORD_END = r"(?![A-Za-z0-9])"
CAPITAL_LETTER = re.compile(rf"(?<![A-Za-z0-9])[A-F]{WORD_END}")
TAGGED_LETTER_PATTERNS = (
    rf"<answer>\s*([A-F]){WORD_END}",
    r"(?<![A-Za-z0-9'’])([A-F])\s*</(?:answer|think)>",
)
LETTER_LINE = r"[\s*_`#>(\[{]*([A-F])[\s*_`)\]}.:]*$|([A-F])[.:)\]-] "
STATED_LETTER = rf"(?:\banswer(?:\s+is)?\b|答案[是为]?)[\s:：=*_`(\[{{\"']*([A-F]){WORD_END}"
# A capital "A" can be the article only where a sentence starts.
MAYBE_ARTICLE = re.compile(r"(?:(^|[.!?:>)])([\s*_\"'-]{0,9})A|\ba)(?= +(\w+))", re.MULTILINE)
# The article comes before no vowel, no verb in -s, and none of these.
AFTER_A_LETTER = re.compile(
    r"[aeio]\w*|\w*[^\Wsua]s|has|was|because|since|would|could|should|might|must|will|can|may|best"
    r"|based|due|given|for|with|but|which|that|the|not|here|to|from|then|so|correctly|[b-f]"
)


def parse_spatial_choice(reply: str, option_a: str = "") -> str | None:
    """`option_a` is that option's first word, before which "A" is its label and no article."""
    text = _without_articles(prediction_text(reply), option_a.lower())
    for pattern in TAGGED_LETTER_PATTERNS:
        if match := re.search(pattern, text, re.IGNORECASE):
            return match[1].upper()
    lines = [line.strip() for line in after_reasoning(text).splitlines() if line.strip()]
    for line in reversed(lines[-LAST_LINES:]):
        if re.match(r"option\s+[A-F]\s*:", line, re.IGNORECASE):
            continue
        if match := re.match(LETTER_LINE, line, re.IGNORECASE):
            return (match[1] or match[2]).upper()
        if letter := _only_capital(line):
            return letter
    if match := re.search(STATED_LETTER, text, re.IGNORECASE):
        return match[1].upper()
    return _only_capital(text)


def _without_articles(text: str, option_a: str) -> str:
    def spelled_out(match: re.Match[str]) -> str:
        following = match[3].lower()
        is_letter = following == option_a or AFTER_A_LETTER.fullmatch(following)
        return match[0] if is_letter else f"{match[0][:-1]}one"

    return MAYBE_ARTICLE.sub(spelled_out, text)


def _only_capital(text: str) -> str | None:
    letters = set(CAPITAL_LETTER.findall(text))
    return letters.pop() if len(letters) == 1 else None


def _question_with_options(row: Row) -> str:
    return "\n".join([row.text("question"), *format_options(row_options(row))])


async def judge_final_answer(judge: JudgeClient, row: Row, reply: str) -> JudgeVerdict:
    fields = {
        "question": _question_with_options(row),
        "gold": row.text("answer"),
        "response": reply,
    }
    return await judge.ask(
        judge_prompt("final_answer", **fields), without_echo(parse_letter_verdict, reply)
    )


class SpatialChoiceScorer(ReplyParsingScorer):
    id = "SpatialChoice"
    judge = "optional"

    def answer_format(self, row: Row) -> LenientFormat:
        words = re.findall(r"\bA[.:)] *(\w+)", _question_with_options(row))
        return LenientFormat(partial(parse_spatial_choice, option_a=words[-1] if words else ""))

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        read = self.answer_format(row).extract
        if (gold := read(require_text(row, "answer"))) is None:
            raise invalid_cell_error(row, "answer", "a letter from A to F")
        if not (reply := prediction_text(attempt.text)):
            return NO_ANSWER_GRADE
        if resources.judge is None:
            return grade_exact_match(read(reply), gold, "option letter")
        verdict = await judge_final_answer(resources.judge, row, reply)
        explanation = f"{verdict.explanation} The answer is {gold}."
        return Grade(float(verdict.grade == "correct"), explanation, verdict.extracted or None)


NUMBER_WORDS = re.compile(
    rf"\b({'|'.join(w for w in VALUES if VALUES[w] <= 20)})\b", re.I | re.ASCII
)
NUMBER_LIST = re.compile(rf"\[\s*({SIGNED_NUMBER})(?:\s*,\s*{SIGNED_NUMBER})+\s*\]")


def parse_spar_number(reply: str) -> float | None:
    text = NUMBER_WORDS.sub(lambda word: str(VALUES[word[0].lower()]), prediction_text(reply))
    text = THOUSANDS_COMMA.sub("", NUMBER_LIST.sub(r" \1 ", text))
    tagged = re.findall(rf"(?i)<answer>\s*({SIGNED_NUMBER})", text)
    numbers = tagged[:1] or re.findall(SIGNED_NUMBER, text)  # the last is after any </think>
    return number if numbers and math.isfinite(number := float(numbers[-1])) else None


def _camera_move_text(reply: str) -> str:
    return extract_tagged_answer(prediction_text(reply)) or prediction_text(reply)


class VisualSparScorer(SpatialChoiceScorer):
    id = "Spar"
    metric = "mean of task scores"

    def answer_format(self, row: Row) -> LenientFormat:
        match spar_answer_kind(row.text("task")):
            case "number":
                return LenientFormat(parse_spar_number)
            case "view":
                return LenientFormat(lambda reply: parse_camera_axes(_camera_move_text(reply)))
        return super().answer_format(row)

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        kind, gold, reply = (
            spar_answer_kind(require_text(row, "task")),
            require_text(row, "answer"),
            attempt.text,
        )
        if kind == "choice":
            return await super().grade(row, attempt, resources)
        if not prediction_text(reply):
            return NO_ANSWER_GRADE
        if kind == "view":
            score = view_change_score(_camera_move_text(reply), gold)
            return Grade(score, f"The five axes earn {score:.0%} on average; the answer is {gold}.")
        if (truth := parse_spar_number(gold)) is None:
            raise invalid_cell_error(row, "answer", "a number")
        if resources.judge is not None:
            verdict = await judge_final_answer(resources.judge, row, reply)
            if verdict.grade == "invalid":
                return Grade(0, verdict.explanation)
            reply = verdict.extracted or ""
        if (number := parse_spar_number(reply)) is None:
            return Grade(0, f"No number could be read from the reply; the answer is {gold}.")
        score = mean_relative_accuracy(number, truth)
        explanation = (
            f"{number:g} against a true {truth:g} is within {score:.0%} of the tolerances."
        )
        return Grade(score, explanation, f"{number:g}")

    def summarise(self, graded: Sequence[GradedRow]) -> AggregateScore:
        score, tasks = macro_average((g.row.text("task"), g.grade.score or 0) for g in graded)
        levels = {
            level: fmean(means)
            for level in ("Low", "Middle", "High")
            if (means := [mean for task, mean in tasks.items() if spar_level(task) == level])
        }
        return AggregateScore(score, {**levels, "tasks": tasks})


SET_FIELD, FIGURE_FIELD, QUESTION_FIELD = 3, 4, 5  # fields of the index
MAX_JUDGE_ATTEMPTS = 5


class HallusionScorer(ReplyParsingScorer):
    id = "YesNo"
    metric = "mean of aAcc, fAcc, qAcc"
    judge = "optional"

    def answer_format(self, row: Row) -> LenientFormat:
        return LenientFormat(lambda reply: parse_single_yes_no(prediction_text(reply)))

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        if (gold := parse_single_yes_no(require_text(row, "answer"))) is None:
            raise invalid_cell_error(row, "answer", "Yes or No")
        if row.id.count("_") < QUESTION_FIELD:
            raise invalid_cell_error(
                row, "index", "like 0_VD_ocr_1_2_3, ending in set, figure and question"
            )
        if not (reply := prediction_text(attempt.text)):
            return NO_ANSWER_GRADE
        word = parse_single_yes_no(reply)
        if word or resources.judge is None:
            return grade_exact_match(word, gold, "single yes or no")
        asked = judge_prompt("yes_or_no", question=row.text("question"), response=reply)
        word = await resources.judge.ask(
            asked, without_echo(yes_or_no, reply), tries=MAX_JUDGE_ATTEMPTS
        )
        grade = grade_exact_match(None if word == "Unknown" else word, gold, "yes or no")
        return replace(grade, explanation=f"{grade.explanation} The judge read it.")

    def summarise(self, graded: Sequence[GradedRow]) -> AggregateScore:
        if not graded:
            return AggregateScore(None)
        metrics = {
            "aAcc": 100 * fmean(item.grade.score or 0 for item in graded),
            "fAcc": _group_accuracy(graded, FIGURE_FIELD),
            "qAcc": _group_accuracy(graded, QUESTION_FIELD),
        }
        return AggregateScore(fmean(metrics.values()), metrics)


def _group_accuracy(graded: Sequence[GradedRow], field: int) -> float:
    groups: dict[tuple[str, ...], bool] = {}
    for item in graded:
        fields = item.row.id.split("_")
        ids = (fields[SET_FIELD], fields[field]) if len(fields) > QUESTION_FIELD else (item.row.id,)
        group = (item.row.text("l2-category"), *ids)
        groups[group] = groups.get(group, True) and item.grade.score == 1
    return 100 * fmean(groups.values())
