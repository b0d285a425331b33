"""The vote. It sees only what members said: no gold answer and no test can enter it."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

from openvlharness.agents.answer import Answer
from openvlharness.agents.question import AnswerFormat
from openvlharness.agents.typed import JsonFormat
from openvlharness.base.numbers import VALUES
from openvlharness.base.text import one_line
from openvlharness.teams.meeting import Meeting
from openvlharness.teams.speaker import Report
from openvlharness.trajectory.events import Ballot, Voted

VoteOn = Literal["answer", "text"]
NUMBER = re.compile(r"[-+]?(\d{1,3}(,\d{3})+|\d{1,15})(\.\d{1,12})?")


def vote(reports: Sequence[Report], meeting: Meeting, on: VoteOn = "answer") -> Answer:
    """The largest bucket wins, and of equals the earliest. Its first member's answer is given."""
    form, context = meeting.question.format, meeting.context
    buckets: list[list[Report]] = []
    ballots = []
    for report in reports:
        if reason := why_no_answer(report.answer, form):
            ballots.append(Ballot(report.member, "", None, reason))
            context.degrade("abstained", f"{report.member} abstained: {reason}")
            continue
        alike = (i for i, bucket in enumerate(buckets) if _same(bucket[0], report, form, on))
        if (index := next(alike, len(buckets))) == len(buckets):
            buckets.append([])
        buckets[index].append(report)
        ballots.append(Ballot(report.member, _shown(report.answer), index))
    if not buckets:
        context.record(Voted(tuple(ballots), None))
        return reports[0].answer
    winners = max(buckets, key=len)
    tie = sum(len(bucket) == len(winners) for bucket in buckets) > 1
    context.record(Voted(tuple(ballots), winners[0].member, tie))
    return winners[0].answer


def why_no_answer(answer: Answer, form: AnswerFormat | None) -> str | None:
    if answer.status != "answered":
        return answer.error or answer.status
    unread = form and answer.value is None and not isinstance(form, JsonFormat)  # null is JSON
    return "its reply holds no answer in the form that was asked for" if unread else None


def plain_key(text: str) -> str:
    """Equal for answers that differ only in case, wrapping, an article or a number's spelling."""
    key = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    key = re.sub(r"^(an?|the) (?=\w\w)", "", key.lstrip("\"'`*([ ").rstrip("\"'`*)].,;:!。 "))
    if key in VALUES:
        return str(VALUES[key])
    if NUMBER.fullmatch(key):
        return f"{Decimal(key.replace(',', '')).normalize():f}"
    return key or text


def _same(a: Report, b: Report, form: AnswerFormat | None, on: VoteOn) -> bool:
    if on == "text":
        return a.text.split() == b.text.split()
    if form is None:
        return plain_key(a.answer.text) == plain_key(b.answer.text)
    return form.same(a.answer.value, b.answer.value)


def _shown(answer: Answer) -> str:
    return one_line(answer.value if isinstance(answer.value, str) else answer.text, 200)
