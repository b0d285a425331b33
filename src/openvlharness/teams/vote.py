"""Majority voting among team members. No gold answer and no test result can enter the vote."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

from openvlharness.agents.output import JsonFormat
from openvlharness.agents.types import Answer, AnswerFormat
from openvlharness.base.numerals import NUMBER_WORDS
from openvlharness.base.text import one_line
from openvlharness.teams.member import MemberReport
from openvlharness.teams.team import TeamRun
from openvlharness.trajectory.events import MemberBallot, VoteTallied

VoteOn = Literal["answer", "text"]
NUMBER_PATTERN = re.compile(r"[-+]?(\d{1,3}(,\d{3})+|\d{1,15})(\.\d{1,12})?")


def majority_vote(
    reports: Sequence[MemberReport], team_run: TeamRun, on: VoteOn = "answer"
) -> Answer:
    """Group equal answers into buckets, and return the first answer of the largest bucket.

    A tie goes to the earliest bucket. A member without a usable answer abstains.
    """
    answer_format, context = team_run.question.format, team_run.context
    buckets: list[list[MemberReport]] = []
    ballots = []
    for report in reports:
        if reason := abstention_reason(report.answer, answer_format):
            ballots.append(MemberBallot(report.member, "", None, reason))
            context.degrade("abstained", f"{report.member} abstained: {reason}")
            continue
        same = [_is_same_answer(bucket[0], report, answer_format, on) for bucket in buckets]
        if not any(same):
            buckets.append([])
        index = same.index(True) if any(same) else len(same)
        buckets[index].append(report)
        ballots.append(MemberBallot(report.member, _ballot_text(report.answer), index))
    if not buckets:
        context.record(VoteTallied(tuple(ballots), None))
        return reports[0].answer
    winners = max(buckets, key=len)
    tie = sum(len(bucket) == len(winners) for bucket in buckets) > 1
    context.record(VoteTallied(tuple(ballots), winners[0].member, tie))
    return winners[0].answer


def abstention_reason(answer: Answer, answer_format: AnswerFormat | None) -> str | None:
    """Return why an answer cannot take part in a vote, or None if it can."""
    if answer.basis == "not_found":  # a finding, which must be able to outvote a guess
        return None
    if answer.status != "answered":
        return answer.error or answer.status
    # For a JSON answer, null is a valid value.
    if answer_format and answer.value is None and not isinstance(answer_format, JsonFormat):
        return "its reply holds no answer in the form that was asked for"
    return None


def normalize_vote_key(text: str) -> str:
    """Normalize an answer for voting: ignore case, quotes, articles and the spelling of numbers."""
    key = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    key = re.sub(r"^(an?|the) (?=\w\w)", "", key.lstrip("\"'`*([ ").rstrip("\"'`*)].,;:!。 "))
    if key in NUMBER_WORDS:
        return str(NUMBER_WORDS[key])
    if NUMBER_PATTERN.fullmatch(key):
        return f"{Decimal(key.replace(',', '')).normalize():f}"
    return key or text


def _is_same_answer(
    a: MemberReport, b: MemberReport, answer_format: AnswerFormat | None, on: VoteOn
) -> bool:
    if "not_found" in (a.answer.basis, b.answer.basis):
        return a.answer.basis == b.answer.basis
    if on == "text":
        return a.text.split() == b.text.split()
    if answer_format is None:
        return normalize_vote_key(a.answer.text) == normalize_vote_key(b.answer.text)
    return answer_format.same(a.answer.value, b.answer.value)


def _ballot_text(answer: Answer) -> str:
    if answer.basis == "not_found":
        return "not found"
    return one_line(answer.value if isinstance(answer.value, str) else answer.text, 200)
