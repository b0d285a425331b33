"""Yes or no, said outright or by restating the question."""

from __future__ import annotations

import re

from openvlharness.base.english import NEGATIONS, UNSURE, topic, words
from openvlharness.benchmarks.own.scorers.replies import passages
from openvlharness.benchmarks.own.scorers.rule import Rule

SAID = {
    **dict.fromkeys(("yes", "true", "yeah", "yep", "correct", "affirmative"), "yes"),
    **dict.fromkeys(("no", "false", "nope", "incorrect", "negative"), "no"),
}
# "No" before a noun, as in "no doubt", answers nothing by itself.
OUTRIGHT = re.compile(
    r"\b(yes|yeah|yep|nope)\b"
    r"|\b(no|true|false)(?= *(?:[^\w ]|$)| (?:it|there|the|this|that|they|he|she|i|because)\b)"
    r"|^(correct|incorrect|affirmative|negative)\b(?! \w)",
    re.IGNORECASE,
)
BOTH = re.compile(r"\b(?:yes ?(?:or|and|/) ?no|no (?:or|and) yes|true (?:or|and) false)\b", re.I)


class YesNo(Rule):
    name = "yes_no"
    wanted = "yes or no"

    def gold(self, answer: str) -> str | None:
        word = answer.lower().rstrip(".!")
        return SAID[word] if word in ("yes", "no", "true", "false") else None

    def extract(self, text: str) -> str | None:
        passage = ""
        for passage in (BOTH.sub("unsure", passage) for passage in passages(text)):
            if passage.lower().rstrip(".") in ("y", "n"):
                return "yes" if passage[0] in "yY" else "no"
            if said := list(OUTRIGHT.finditer(passage)):
                opens = not words(passage[: said[0].start()])
                return _meaning(said[0] if opens else said[-1], passage)
        return None if UNSURE.search(passage) else self._restated(passage)

    def _restated(self, text: str) -> str | None:
        """As in "There is a cat, but no dog", where the question decides which clause counts."""
        asked = topic(self.asked.question) - NEGATIONS
        clauses = [c for c in re.split(r"[.,;!\n]|\b(?:but|and|only)\b", text) if words(c)]
        about = [clause for clause in clauses if asked and asked <= topic(clause)]
        for clause in about or clauses[:1]:
            own = topic(" ".join(word for word in words(clause) if word not in NEGATIONS))
            if NEGATIONS.intersection(words(re.sub(r"(?i)no doubt", "", clause))):
                return "no" if about or not asked or own <= asked or own & asked else None
            if about or re.fullmatch(r"(?i)\s*(?:it|there|they) (?:is|are|does|do|has)", clause):
                return None if "?" in clause else "yes"
        return None


def _meaning(said: re.Match[str], passage: str) -> str:
    meaning = SAID[said[0].lower()]
    if re.search(r"(?:not|n't) $", passage[: said.start()]):
        return "no" if meaning == "yes" else "yes"
    return meaning
