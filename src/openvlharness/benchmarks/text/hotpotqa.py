"""HotpotQA: questions that take two Wikipedia articles to answer."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from openvlharness.agents.question import FormatError, Question
from openvlharness.base.text import one_line
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row, required
from openvlharness.benchmarks.scoring import Attempt, Grade, Graded, Scorer, Scores, percent
from openvlharness.benchmarks.text.replies import TextFormat
from openvlharness.benchmarks.text.sources import Source
from openvlharness.benchmarks.text.task import Task, TaskSettings
from openvlharness.benchmarks.text.tools.toolkit import Stateless
from openvlharness.config.section import ServerUrl

MARKER = re.compile(r"\banswer\**(?:\s+is\b[:\s*]*|[:\s][:\s*]*)(?=[^:\s*])", re.IGNORECASE)
LONGEST_UNMARKED = 8  # words
CLOSED = {"yes", "no", "noanswer"}


class ShortAnswerFormat(TextFormat[str]):
    contract = "hotpotqa"
    missing = "it holds no answer"

    def find(self, text: str) -> str | None:
        if marks := list(MARKER.finditer(text)):
            line = text[marks[-1].end() :].partition("\n")[0]
            return line.strip().rstrip("*.,").strip() or None
        return text.strip().rpartition("\n")[2].strip() or None

    def extract(self, text: str) -> str:
        """The scorer falls back on any last line. Here a whole sentence is asked for again."""
        answer = super().extract(text)
        if len(answer.split()) > LONGEST_UNMARKED and not MARKER.search(text):
            raise FormatError("it ends on a sentence, and not on a line with the short answer")
        return answer

    def key(self, value: str) -> str:
        return normalised(value)


def normalised(answer: str) -> str:
    bare = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", bare).split())


def f1(answer: str, gold: str) -> float:
    """Of two normalised answers."""
    if answer != gold and CLOSED & {answer, gold}:
        return 0.0
    said, wanted = Counter(answer.split()), Counter(gold.split())
    shared = (said & wanted).total()
    return 2 * shared / (said.total() + wanted.total()) if shared else 0.0


class ExactMatch(Scorer):
    id = "ExactMatch"
    metric = "exact_match"

    async def grade(self, row: Row, attempt: Attempt, resources: Resources) -> Grade:
        gold = required(row, "answer")
        if (answer := ShortAnswerFormat().read(attempt.text)) is None:
            return Grade(0.0, f"The reply holds no answer. The right one is '{gold}'.")
        details = {"f1": f1(normalised(answer), normalised(gold))}
        if normalised(answer) == normalised(gold):
            return Grade(1.0, f"'{one_line(answer)}' matches '{gold}'.", answer, details)
        near = " They share words, but only an exact match counts." if details["f1"] else ""
        why = f"Answered '{one_line(answer)}', but the right answer is '{gold}'.{near}"
        return Grade(0.0, why, answer, details)

    def summarise(self, graded: Sequence[Graded]) -> Scores:
        overlap = percent(item.grade.details.get("f1", 0.0) for item in graded)
        return Scores(super().summarise(graded).score, {"f1": overlap})


class HotpotQa(Task):
    name = "hotpotqa"
    about = "HotpotQA: two-hop questions, answered with live Wikipedia"
    columns = ("type", "level")
    heavy = ("context",)
    source = Source("hotpotqa/hotpot_qa", ("distractor/validation-*.parquet",), local="validation*")

    class Settings(TaskSettings):
        wikipedia_url: ServerUrl = "https://en.wikipedia.org"
        wikipedia_contact: Annotated[str, Field(pattern=r"^[ -~]{1,200}$")] | None = None

    @property
    def scorer(self) -> Scorer:
        return ExactMatch()

    async def rows(self, resources: Resources) -> Sequence[Row]:
        needs, drop = ("id", "question", "answer"), ("context", "supporting_facts")
        return self.identified(await self.table(resources, needs=needs, drop=drop))

    async def question(self, row: Row, resources: Resources) -> Question:
        from openvlharness.base.download import user_agent
        from openvlharness.benchmarks.text.tools import wikipedia

        url, agent = self.settings.wikipedia_url, user_agent(self.settings.wikipedia_contact)
        # One client for all rows, since it keeps to Wikimedia's limit on requests at once.
        articles = resources.runtime.shared(
            (wikipedia.Articles, url, agent),
            lambda: wikipedia.Articles(resources.runtime.http, url, agent),
        )
        toolkit = Stateless(
            [wikipedia.WikipediaSearch(articles), wikipedia.WikipediaPage(articles)]
        )
        text = required(row, "question")
        return Question((text,), row.id, format=ShortAnswerFormat(), toolkit=toolkit)
