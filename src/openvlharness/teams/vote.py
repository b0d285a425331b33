"""The vote. It sees only what members said: no gold answer and no test can enter it."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

from openvlharness.agents.output import JsonFormat
from openvlharness.agents.types import Answer, AnswerFormat
from openvlharness.base.numbers import VALUES
from openvlharness.base.text import one_line
from openvlharness.teams.member import MemberReport
from openvlharness.teams.team import TeamRun
from openvlharness.trajectory.events import MemberBallot, VoteTallied

VoteOn = Literal["answer", "text"]
NUMBER_PATTERN = re.compile(r"[-+]?(\d{1,3}(,\d{3})+|\d{1,15})(\.\d{1,12})?")


def majority_vote(
    reports: Sequence[MemberReport], meeting: TeamRun, on: VoteOn = "answer"
) -> Answer:
    """The largest bucket wins, and of equals the earliest. Its first member's answer is given."""
    form, context = meeting.question.format, meeting.context
    buckets: list[list[MemberReport]] = []
    ballots = []
    for report in reports:
        if reason := abstention_reason(report.answer, form):
            ballots.append(MemberBallot(report.member, "", None, reason))
            context.degrade("abstained", f"{report.member} abstained: {reason}")
            continue
        alike = (
            i for i, bucket in enumerate(buckets) if _is_same_answer(bucket[0], report, form, on)
        )
        if (index := next(alike, len(buckets))) == len(buckets):
            buckets.append([])
        buckets[index].append(report)
        ballots.append(MemberBallot(report.member, _ballot_text(report.answer), index))
    if not buckets:
        context.record(VoteTallied(tuple(ballots), None))
        return reports[0].answer
    winners = max(buckets, key=len)
    tie = sum(len(bucket) == len(winners) for bucket in buckets) > 1
    context.record(VoteTallied(tuple(ballots), winners[0].member, tie))
    return winners[0].answer


def abstention_reason(answer: Answer, form: AnswerFormat | None) -> str | None:
    if answer.status != "answered":
        return answer.error or answer.status
    unread = form and answer.value is None and not isinstance(form, JsonFormat)  # null is JSON
    return "its reply holds no answer in the form that was asked for" if unread else None


def normalize_vote_key(text: str) -> str:
    """Equal for answers that differ only in case, wrapping, an article or a number's spelling."""
    key = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    key = re.sub(r"^(an?|the) (?=\w\w)", "", key.lstrip("\"'`*([ ").rstrip("\"'`*)].,;:!。 "))
    if key in VALUES:
        return str(VALUES[key])
    if NUMBER_PATTERN.fullmatch(key):
        return f"{Decimal(key.replace(',', '')).normalize():f}"
    return key or text


def _is_same_answer(
    a: MemberReport, b: MemberReport, form: AnswerFormat | None, on: VoteOn
) -> bool:
    if on == "text":
        return a.text.split() == b.text.split()
    if form is None:
        return normalize_vote_key(a.answer.text) == normalize_vote_key(b.answer.text)
    return form.same(a.answer.value, b.answer.value)


def _ballot_text(answer: Answer) -> str:
    return one_line(answer.value if isinstance(answer.value, str) else answer.text, 200)
