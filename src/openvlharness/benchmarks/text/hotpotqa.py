"""HotpotQA: two-hop questions answered with the Wikipedia search and page tools."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from openvlharness.agents.types import FormatError, Question
from openvlharness.backends.web.providers import WikipediaSearch
from openvlharness.backends.web.types import as_objects, as_text
from openvlharness.base.errors import ToolError
from openvlharness.base.text import Json, one_line
from openvlharness.benchmarks.benchmark import Attempt, BenchmarkResources, Grade, GradedRow, Scorer
from openvlharness.benchmarks.metrics import bag_of_words_f1, mean_percent
from openvlharness.benchmarks.rows import Row, require_text
from openvlharness.benchmarks.text.task import (
    TaskDataSource,
    TextAnswerFormat,
    TextTask,
    TextTaskSettings,
)
from openvlharness.benchmarks.text.tools import stateless_toolkit
from openvlharness.config.validation import ServerUrl
from openvlharness.context import Context
from openvlharness.tools.base import Arguments, Capability, Evidence

MAX_PAGE_CHARS = 4000
# A full stop after an initial or a short title, as in "Philip K. Dick", ends no sentence.
SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)\s+(?=[A-Z\"“])")

ANSWER_MARKER = re.compile(r"\banswer\**(?:\s+is\b[:\s*]*|[:\s][:\s*]*)(?=[^:\s*])", re.IGNORECASE)
MAX_UNMARKED_WORDS = 8
CLOSED_ANSWERS = {"yes", "no", "noanswer"}


class WikipediaArticles(WikipediaSearch):
    """Wikipedia client for HotpotQA's tools, with search summaries and full article text."""

    async def summaries(self, query: str, limit: int) -> dict[str, str]:
        """Search Wikipedia, and return the first two sentences of each top article by title."""
        found = await self._search(query)
        if not found and len(terms := re.findall(r"\w{2,}", query.lower())[:12]) > 2:
            found = await self._search(" OR ".join(terms))
        pages = await self._introductions(found[:limit], with_images=False)
        titles = [as_text(item["title"]) for item in found[:limit]]
        return {title: _first_sentences(pages.get(title, {})) for title in titles}

    async def text(self, title: str) -> str | None:
        reply = await self._query(prop="extracts", explaintext=1, redirects=1, titles=title)
        texts = (page.get("extract") for page in as_objects(reply.get("pages")))
        return next((text for text in texts if text and isinstance(text, str)), None)


def _first_sentences(page: Json) -> str:
    return " ".join(SENTENCE_END.split(as_text(page.get("extract"), 1500))[:2])


class WikipediaSearchTool(Capability):
    """Search Wikipedia. Gives the title and the first two sentences of each article found."""

    name = "wikipedia_search"

    class Args(Arguments):
        query: str = Field(min_length=1)
        """A name or a few key words."""
        top_k: int = Field(3, ge=1, le=10)

    def __init__(self, articles: WikipediaArticles) -> None:
        self._articles = articles

    async def run(self, args: Args, context: Context) -> Evidence:
        found = await self._articles.summaries(args.query, args.top_k)
        lines = [f"- {title}: {summary}" for title, summary in found.items()]
        return Evidence("\n".join(lines) or "No article matches. Try other words.")


class WikipediaPageTool(Capability):
    """Read the first 4000 characters of a Wikipedia article."""

    name = "wikipedia_page"

    class Args(Arguments):
        title: str = Field(min_length=1, max_length=255)
        """The exact title, as wikipedia_search gives it."""

    def __init__(self, articles: WikipediaArticles) -> None:
        self._articles = articles

    async def run(self, args: Args, context: Context) -> Evidence:
        if (text := await self._articles.text(args.title)) is None:
            raise ToolError(f"there is no article '{args.title}'; find its title by a search")
        return Evidence(text[:MAX_PAGE_CHARS])


class ShortAnswerFormat(TextAnswerFormat[str]):
    """A short phrase, taken from after the last "Answer:" or else from the reply's last line."""

    prompt_name = "hotpotqa"
    missing_message = "it holds no answer"

    def find(self, text: str) -> str | None:
        if marks := list(ANSWER_MARKER.finditer(text)):
            line = text[marks[-1].end() :].partition("\n")[0]
            return line.strip().rstrip("*.,").strip() or None
        return text.strip().rpartition("\n")[2].strip() or None

    def extract(self, text: str) -> str:
        """Parse the answer, but reject an unmarked full sentence so that the model retries."""
        answer = super().extract(text)
        if len(answer.split()) > MAX_UNMARKED_WORDS and not ANSWER_MARKER.search(text):
            raise FormatError("it ends on a sentence, and not on a line with the short answer")
        return answer

    def vote_key(self, value: str) -> str:
        return normalize_answer(value)


def normalize_answer(answer: str) -> str:
    """HotpotQA's official normalization: lower case, with no punctuation or articles."""
    bare = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", bare).split())


def token_f1(answer: str, gold: str) -> float:
    """HotpotQA's token F1 of two normalized answers. Yes and no earn no partial credit."""
    if answer != gold and CLOSED_ANSWERS & {answer, gold}:
        return 0.0
    return bag_of_words_f1(answer.split(), gold.split())


class ExactMatchScorer(Scorer):
    """HotpotQA's exact match of normalized answers, with token F1 as a secondary metric."""

    id = "ExactMatch"
    metric = "exact_match"

    async def grade(self, row: Row, attempt: Attempt, resources: BenchmarkResources) -> Grade:
        gold = require_text(row, "answer")
        if (answer := ShortAnswerFormat().read(attempt.text)) is None:
            return Grade(0.0, f"The reply holds no answer. The right one is '{gold}'.")
        details = {"f1": token_f1(normalize_answer(answer), normalize_answer(gold))}
        if normalize_answer(answer) == normalize_answer(gold):
            return Grade(1.0, f"'{one_line(answer)}' matches '{gold}'.", answer, details)
        near = " They share words, but only an exact match counts." if details["f1"] else ""
        why = f"Answered '{one_line(answer)}', but the right answer is '{gold}'.{near}"
        return Grade(0.0, why, answer, details)

    def secondary_metrics(self, graded: Sequence[GradedRow]) -> Json:
        return {"f1": mean_percent(item.grade.details.get("f1", 0.0) for item in graded)}


class HotpotQa(TextTask):
    """HotpotQA's validation set, answered by searching Wikipedia instead of from its paragraphs."""

    name = "hotpotqa"
    about = "HotpotQA: two-hop questions, answered with live Wikipedia"
    columns = ("type", "level")
    lazy_columns = ("context",)
    required_columns = ("id", "question", "answer")
    unused_columns = ("context", "supporting_facts")
    scorer = ExactMatchScorer()
    source = TaskDataSource(
        "hotpotqa/hotpot_qa", ("distractor/validation-*.parquet",), local_pattern="validation*"
    )

    class Settings(TextTaskSettings):
        wikipedia_url: ServerUrl = "https://en.wikipedia.org"
        wikipedia_contact: Annotated[str, Field(pattern=r"^[ -~]{1,200}$")] | None = None

    async def question(self, row: Row, resources: BenchmarkResources) -> Question:
        from openvlharness.base.download import build_user_agent

        url, agent = self.settings.wikipedia_url, build_user_agent(self.settings.wikipedia_contact)
        # One client for all rows, since it enforces Wikimedia's limit on concurrent requests.
        articles = resources.runtime.shared(
            (WikipediaArticles, url, agent),
            lambda: WikipediaArticles(resources.runtime.http, url, agent),
        )
        toolkit = stateless_toolkit(WikipediaSearchTool(articles), WikipediaPageTool(articles))
        text = require_text(row, "question")
        return Question((text,), row.id, format=ShortAnswerFormat(), toolkit=toolkit)
