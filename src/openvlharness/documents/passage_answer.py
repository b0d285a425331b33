"""Answers that give the place and not a value, and the check that no other place disagrees."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from openvlharness.base.text import one_line
from openvlharness.documents.passages import query_terms, search_terms
from openvlharness.documents.sentences import QuotableSentence
from openvlharness.documents.text_query import short_place
from openvlharness.trajectory.sources import DerivedAnswer, Source

MAX_PASSAGES = 3
MAX_PASSAGE_CHARACTERS = 500
MAX_RELEVANCE_GAP = 2.0  # a passage that the reranker scores this much lower is left out
MAX_LABEL_LINE_WORDS = 12
ASKS_FOR_STEPS = re.compile(r"(?i)how (?:do|does|can|should|to)\b|what (?:happens|should|do i do)")


@dataclass(frozen=True)
class ScoredSentence:
    """A sentence that may answer a question."""

    sentence: QuotableSentence
    relevance: float
    """The reranker's logit, or 0 without one."""
    following: Sequence[QuotableSentence]
    """What comes after it on its page."""


def answer_with_passages(
    question: str, ranked: Sequence[ScoredSentence], *, name_files: bool
) -> DerivedAnswer:
    """Quote the best of some ranked sentences, and any that come close, each with its page."""
    lines, sources, quoted = list[str](), list[Source](), set[str]()
    for each in ranked:
        is_close = not lines or ranked[0].relevance - each.relevance < MAX_RELEVANCE_GAP
        if each.sentence.text in quoted or len(lines) == MAX_PASSAGES or not is_close:
            continue
        sentences = _passage(each, whole=not lines and bool(ASKS_FOR_STEPS.match(question)))
        quoted.update(sentence.text for sentence in sentences)
        text, source = " ".join(sentence.text for sentence in sentences), each.sentence.source
        if each.sentence.kind == "row" and each.sentence.heading not in ("", text):
            text = f"{each.sentence.heading}: {text}"
        place = short_place(source) if name_files else source.page and f"page {source.page}"
        lines.append(
            f'"{one_line(text, MAX_PASSAGE_CHARACTERS)}"' + (f" ({place})" if place else "")
        )
        sources += [sentence.source for sentence in sentences]
    explanation = "No value is tied to the question, so these are the closest passages"
    return DerivedAnswer("\n".join(lines), "unchecked", tuple(sources), explanation)


def answer_with_paraphrases(
    question: str, sentences: Sequence[QuotableSentence], *, name_files: bool = False
) -> DerivedAnswer:
    """Quote the sentences that are close in meaning to a question whose words the text lacks."""
    ranked = [ScoredSentence(sentence, 0.0, ()) for sentence in sentences]
    answer = answer_with_passages(question, ranked, name_files=name_files)
    explanation = "The text lacks the question's words, so these are the closest in meaning"
    return replace(
        answer, text=f"Not in those words. Closest: {answer.text}", explanation=explanation
    )


def _passage(start: ScoredSentence, *, whole: bool) -> list[QuotableSentence]:
    """Continue a sentence if it only introduces what follows, or to the next heading if `whole`."""
    sentences = [start.sentence]
    for following in start.following:
        last, length = sentences[-1], sum(len(sentence.text) for sentence in sentences)
        introduces = last.kind == "heading" or last.text.endswith((":", "?"))
        if following.kind != "sentence" or length + len(following.text) > MAX_PASSAGE_CHARACTERS:
            break
        if not (introduces or whole or start.sentence.text.endswith(":")):
            break
        sentences.append(following)
    return sentences


def check_other_pages(
    question: str, answer: DerivedAnswer, others: Iterable[tuple[Source, str]]
) -> DerivedAnswer:
    """Make an answer unchecked if a page that its solver did not see may give another value.

    Such a page has a short line with the same label, and lacks the value. `others` are the places
    and plain texts of those pages.
    """
    cited = set(search_terms(" ".join(source.quote or "" for source in answer.sources)))
    label = cited.intersection(query_terms(question)) - set(search_terms(answer.text))
    files, is_figure = {source.file for source in answer.sources}, re.search(r"\d", answer.text)
    for place, text in others:
        lines = [line for line in text.splitlines() if len(line.split()) <= MAX_LABEL_LINE_WORDS]
        lines = [line for line in lines if not is_figure or re.search(r"\d", line)]
        rivals = [line for line in lines if label and label <= set(search_terms(line))]
        is_repeated = any(answer.text and answer.text in line for line in rivals)
        if (rivals and not is_repeated) or (not label and place.file not in files):
            doubt = f"{answer.explanation.rstrip('.')}, but {short_place(place)} may say otherwise"
            text = answer.text or "Not found"
            return replace(answer, text=text, basis="unchecked", explanation=doubt)
    return answer
