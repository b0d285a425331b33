"""Any other answer: the same words, alone or as the point of a sentence."""

from __future__ import annotations

import re

from openvlharness.base.dates import PrintedDate, find_dates, parse_date, stated_date
from openvlharness.base.english import FRAME, NEGATIONS, UNSURE, denied_by_words, sentences, words
from openvlharness.base.quantities import find_quantities
from openvlharness.benchmarks.own.scorers.replies import passages
from openvlharness.benchmarks.own.scorers.rule import Rule
from openvlharness.benchmarks.tables.cells import literal

# Before a noun, these leave it the same thing.
PLAIN = frozenset(
    "black white grey gray brown red green blue yellow big large small little".split()
)
JOINS = ("and", "or")
BREAK = ","


class Text(Rule):
    name = "text"
    wanted = "answer"

    def gold(self, answer: str) -> str | None:
        return answer

    def extract(self, text: str) -> str | None:
        return next(passages(text)) or None

    def same(self, a: str | None, b: str | None) -> bool:
        if a is None or b is None:
            return False
        return self._says(a, b) or self._says(b, a)

    def right(self, reply: str, gold: str) -> bool:
        if gold.startswith(("{", "[")) and (value := literal(gold)) is not None:
            return bool(value == literal(reply.removeprefix("```json").strip("` \n")))
        # An answer may itself hold a word such as "actually", so the whole is tried too.
        likeliest, *others = passages(reply)
        return self._says(likeliest, gold) or any(_equal(t, gold) for t in [reply, *others])

    def _says(self, text: str, gold: str) -> bool:
        if _equal(text, gold):
            return True
        if not gold.isdigit() and (day := parse_date(gold)) and day.readings and find_dates(text):
            return _same_day(text, day)
        if _changes_a_number(text, gold):
            return False
        if not (wanted := words(gold)) or UNSURE.search(next(iter(sentences(text)), "")):
            return False
        asked = words(self.asked.question)
        offered = _alternatives(asked)
        rivals = offered - set(wanted) if offered & set(wanted) else set()
        said = _tokens(text)
        places = [at for at, word in enumerate(said) if word != BREAK]
        for number, at in enumerate(places):
            span = places[number : number + len(wanted)]
            here = [said[place] for place in span] == wanted
            if not (here or said[at] in rivals):
                continue
            before = [BREAK, BREAK, *said[max(0, at - 6) : at]]
            if denied_by_words(before):
                continue
            if not here:  # of "left or right", the reply took the other
                return False
            after = [*said[span[-1] + 1 :][:2], BREAK, BREAK]
            if _stands_alone(before[::-1], after, asked, wanted):
                return not _is_list(text, gold)
        return False


def _equal(text: str, gold: str) -> bool:
    """Spaces count only between numbers."""
    a, b = (re.sub(r"(?<!\d) | (?!\d)", "", " ".join(words(each))) for each in (text, gold))
    return a == b and not _changes_a_number(text, gold) if b else text.strip() == gold.strip()


def _tokens(text: str) -> list[str]:
    """Its words, with a `BREAK` after each clause."""
    clauses = re.split(r"[.,;:!?](?!\d)|[\n()\"。，]| - ", text)
    return [word for clause in clauses for word in (*words(clause), BREAK)]


def _stands_alone(before: list[str], after: list[str], asked: list[str], gold: list[str]) -> bool:
    """Not as in "New York" for "York", or "red and blue" for "red". Both lists go outwards."""

    def frames(word: str) -> bool:
        unspaced = word[0] >= "\u3040"
        return word == BREAK or word in FRAME or word in asked or unspaced

    for (word, further, *_), leads in ((before, True), (after, False)):
        if word in JOINS:
            fits = word == "and" and (further == BREAK or further in FRAME)
        elif leads:
            fits = frames(word) or word.endswith("ed") or (word in PLAIN and gold[0] not in PLAIN)
        else:
            fits = frames(word) or word in NEGATIONS or word.endswith(("ing", "ed"))
        if not fits:
            return False
    return True


def _alternatives(question: list[str]) -> set[str]:
    """The words on either side of "or"."""
    rest = [word for word in question if word not in FRAME]
    return {
        w for at, word in enumerate(rest) if word == "or" for w in rest[max(0, at - 1) : at + 2]
    } - {"or"}


def _is_list(text: str, gold: str) -> bool:
    """Naming many things in the hope that one is right does not count."""
    items = [words(item) for item in re.split(r"[,;\n]", text)]
    short = [item for item in items if 0 < len(item) <= len(words(gold)) and item[0] not in FRAME]
    return len(short) > 2 + gold.count(",") - (words(gold) not in short)


def _same_day(text: str, gold: PrintedDate) -> bool:
    """Two dates in figures must be in the same order. Against a plain one, either order will do."""
    if not (given := stated_date(text)):
        return False
    if all(each.day_first != each.month_first for each in (given, gold)):
        same_order = (given.day_first, given.month_first) == (gold.day_first, gold.month_first)
        return same_order or (len(gold.readings) == 1 and given.readings == gold.readings)
    return bool(set(given.readings) & set(gold.readings))


def _changes_a_number(text: str, gold: str) -> bool:
    """Whether `text` has a number of `gold` only with another sign, bound or unit."""
    given = find_quantities(text)
    for wanted in find_quantities(gold):
        alike = [q for q in given if q.value.copy_abs() == wanted.value.copy_abs()]
        if alike and not any(
            q.relation == wanted.relation and q.to(wanted.unit) == wanted.value for q in alike
        ):
            return wanted.relation not in ("range", "unclear")
    return False
