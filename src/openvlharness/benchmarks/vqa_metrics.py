"""The standard metrics of short answers: ANLS, relaxed accuracy and VQA accuracy.

Each takes a reply and the accepted answers, and follows its benchmark's official rule.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from openvlharness.base.numerals import parse_finite_float
from openvlharness.benchmarks.benchmark import Grade
from openvlharness.benchmarks.replies import extract_final_reply, prediction_text

MIN_ANLS_SIMILARITY = 0.5
RELAXED_TOLERANCE = 0.05
VQA_FULL_AGREEMENT = 3  # the number of people who must have given an answer for it to score 1
VQA_PUNCTUATION = re.compile(r"""[;/\[\]"{}()=+\\_\-><@`,?!]""")
VQA_NUMBERS = {"none": "0"} | {
    word: str(number)
    for number, word in enumerate("zero one two three four five six seven eight nine ten".split())
}
VQA_ARTICLES = ("a", "an", "the")


def anls(reply: str, answers: Sequence[str]) -> float:
    """DocVQA's normalized Levenshtein similarity to the closest answer; 0 if it is under half."""
    reply, *golds = (" ".join(text.lower().split()) for text in (reply, *answers))
    best: float = max(Levenshtein.normalized_similarity(reply, gold) for gold in golds)
    return best if best >= MIN_ANLS_SIMILARITY else 0.0


def relaxed_accuracy(reply: str, answers: Sequence[str]) -> float:
    """ChartQA's accuracy: a number within 5%, where "12%" is 0.12, or else the same text."""

    def matches(gold: str) -> bool:
        if (number := _parse_float(reply)) is not None and (truth := _parse_float(gold)):
            return abs(number - truth) / abs(truth) <= RELAXED_TOLERANCE
        return reply.strip().lower() == gold.strip().lower()

    return float(any(map(matches, answers)))


def _parse_float(text: str) -> float | None:
    number = parse_finite_float(text.strip().removesuffix("%"))
    return number and number / (100 if "%" in text else 1)


def vqa_accuracy(reply: str, answers: Sequence[str]) -> float:
    """VQA's accuracy: a third for each person who gave the reply, averaged over leaving one out.

    With three answers or fewer, which could never score 1 by that rule, any match scores 1.
    """
    matches = [_normalize_vqa(answer) == _normalize_vqa(reply) for answer in answers]
    if len(matches) <= VQA_FULL_AGREEMENT:
        return float(any(matches))
    return fmean(min(1, (sum(matches) - left_out) / VQA_FULL_AGREEMENT) for left_out in matches)


def _normalize_vqa(text: str) -> str:
    """Ignore case, punctuation, articles and the apostrophes of contractions; write digits."""
    text = re.sub(r"(?<=\d),(?=\d)|\.(?!\d)|'(?=(?:t|ve|ll|re|d|m)\b)", "", text.lower())
    words = VQA_PUNCTUATION.sub(" ", text).split()
    return " ".join(VQA_NUMBERS.get(word, word) for word in words if word not in VQA_ARTICLES)


class VqaMetric(NamedTuple):
    """A metric's name in reports, and its function."""

    title: str
    score: Callable[[str, Sequence[str]], float]

    def grade(self, reply: str, answers: Sequence[str]) -> Grade:
        """Grade a reply's final answer against the accepted answers."""
        read = extract_final_reply(prediction_text(reply))
        score = self.score(read, answers) if read else 0.0
        expected = " or ".join(map(repr, dict.fromkeys(answers)))
        return Grade(score, f"Read {read!r} against {expected}: {self.title} {score:.2f}.", read)


VQA_METRICS = {
    "anls": VqaMetric("ANLS", anls),
    "relaxed_accuracy": VqaMetric("relaxed accuracy", relaxed_accuracy),
    "vqa_accuracy": VqaMetric("VQA accuracy", vqa_accuracy),
}
