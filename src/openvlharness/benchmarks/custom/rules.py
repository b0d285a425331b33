"""Rule-based answer matching for multiple-choice, yes/no and free-text answers."""

from __future__ import annotations

import re
import string
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Self

from openvlharness.agents.types import AnswerFormat
from openvlharness.base.dates import PrintedDate, extract_date, extract_time, find_dates, parse_date
from openvlharness.base.parsing import (
    FILLER_WORDS,
    NEGATIONS,
    UNSURE,
    content_stems,
    is_negated,
    is_negated_by_tokens,
    split_sentences,
    strip_fence,
    tokenize,
)
from openvlharness.base.quantities import find_quantities
from openvlharness.benchmarks.custom.rows import parse_inline_options, parse_options
from openvlharness.benchmarks.replies import final_reply_passages
from openvlharness.benchmarks.rows import Row, format_cell, parse_literal

BARE_LETTER = re.compile(r"\W*+(?:(?:option|choice|letter) )?\W*+([a-z])\W*", re.IGNORECASE)
LETTER_LIST = re.compile(r"\W*[A-Z]\)?(?:(?: ?[,&+] ?|,? and | )\(?[A-Z]\)?)+\W*")
LEADING_LETTER = re.compile(
    r"[\s\"'#>-]*(?:[Oo]ption )?[(\[]?([A-Za-z])(?:[)\]:]|\.(?!\w)|,| -|$)", re.M
)
LETTER_MENTION = re.compile(r"(?<![A-Za-z0-9'°.-])([A-Z])(?![A-Za-z0-9']|[.-]\w)|\(([a-z])\)")
CHOICE_PREFIX = re.compile(
    r"\b(?:choose|pick|select|go with|so|therefore|thus|hence|leaves|must be),? "
    r"(?:it is |it's )?(?:option |choice )?\(?$",
    re.IGNORECASE,
)
MORE_LETTERS = re.compile(r"\W*(?:or\b|[A-Z],? (?:or|and)\b|[A-Z],)")
CHOICE_SUFFIX = re.compile(r"\)? is (?:the )?(?:correct|right|best|answer)\b")
# Before these words, "A" is an option letter and not the article.
AFTER_LETTER = re.compile(r" (?:is|was|and|or|nor|because|since|as|seems|looks|fits|matches)\b")

YES_NO_WORDS = {
    **dict.fromkeys(("yes", "true", "yeah", "yep", "correct", "affirmative"), "yes"),
    **dict.fromkeys(("no", "false", "nope", "incorrect", "negative"), "no"),
}
# "No" before a noun, as in "no doubt", answers nothing by itself.
EXPLICIT_YES_NO = re.compile(
    r"\b(yes|yeah|yep|nope)\b"
    r"|\b(no|true|false)(?= *(?:[^\w ]|$)| (?:it|there|the|this|that|they|he|she|i|because)\b)"
    r"|^(correct|incorrect|affirmative|negative)\b(?! \w)",
    re.IGNORECASE,
)
YES_AND_NO = re.compile(
    r"\b(?:yes ?(?:or|and|/) ?no|no (?:or|and) yes|true (?:or|and) false)\b", re.I
)

NOT_FOUND = re.compile(r"(?i)(?:not (?:found|answerable|stated|given)|unanswerable|n/a|none)\.?")

TIME = r"\d\d?(?::\d\d){0,2} ?[ap]\.?m\.?|\d\d?(?::\d\d){1,2}"

COLORS = frozenset("black white grey gray brown red green blue yellow".split())
# Adjectives that may precede an answer without changing it: "black cat" still matches "cat".
NEUTRAL_ADJECTIVES = COLORS.union("big large small little".split())
CONJUNCTIONS = ("and", "or")
CLAUSE_BREAK = ","
MAX_ITEM_WORDS = 3  # a longer phrase is a clause, and not an item of a list
OTHER_FIELD = re.compile(r"[,;] (?:[^,;]+\? )?(?:Yes|No)(?:[,;]|\.?$)")  # "Annual, No" in a form


@dataclass(frozen=True)
class RuleContext:
    """The question that a matching rule compares answers for."""

    question: str = ""
    options: Mapping[str, str] = field(default_factory=dict)
    """The multiple-choice options by letter, if there are any."""
    tolerance: float = 0
    """The relative error that a numeric answer may have."""

    @classmethod
    def from_row(cls, row: Row, tolerance: float = 0) -> Self:
        question = format_cell(row.cells.get("question"))
        written = parse_inline_options(question)
        return cls(question, parse_options(row) or (written if len(written) > 1 else {}), tolerance)


@dataclass(frozen=True)
class MatchRule(AnswerFormat, ABC):
    """Base class for rules that extract one type of answer from a reply and check it.

    A rule is also the question's `AnswerFormat`. It adds no instruction, and lets a team vote on
    extracted answers.
    """

    context: RuleContext

    name: ClassVar[str]
    """The rule's name for `--scorer`."""
    answer_noun: ClassVar[str]
    """Completes the message "The reply gives no ..."."""

    instruction = ""

    @abstractmethod
    def parse_gold(self, answer: str) -> str | None:
        """Normalize a gold answer as `extract` would, or return None if it is not of this type."""

    @abstractmethod
    def extract(self, text: str) -> str | None:
        """Extract the normalized answer from a reply, or return None if it gives none."""

    def same(self, a: str | None, b: str | None) -> bool:
        return a is not None and a == b

    def is_correct(self, reply: str, gold: str) -> bool:
        return self.same(self.extract(reply), gold)


class ChoiceRule(MatchRule):
    """Matches multiple-choice answers, given as an option's letter or as its text."""

    name = "choice"
    answer_noun = "option"

    def parse_gold(self, answer: str) -> str | None:
        if not self.context.options:  # the options may be drawn in the image
            return answer if re.fullmatch("[A-Z]", answer) else None
        opening = LEADING_LETTER.match(answer)
        leading_letter = self._valid_letter(opening[1]) if opening else None
        return self._match_whole_text(answer) or leading_letter

    def extract(self, text: str) -> str | None:
        for passage in final_reply_passages(text):
            first_line = passage.partition("\n")[0]
            letter = self._match_whole_text(passage)
            if letter := letter or self._match_whole_text(first_line, letters_only=True):
                return letter
            if found := self._by_letter(passage) or self._by_text(passage):
                return found.pop() if len(found) == 1 else None
        return None

    def _valid_letter(self, letter: str) -> str | None:
        known = self.context.options or string.ascii_uppercase
        return letter.upper() if letter.upper() in known else None

    def _match_whole_text(self, text: str, *, letters_only: bool = False) -> str | None:
        """The chosen option, if the text is only letters or only one option's text."""
        if (alone := BARE_LETTER.fullmatch(text)) and (letter := self._valid_letter(alone[1])):
            return letter
        if not letters_only:
            options = self.context.options
            for normalize in (str.strip, tokenize):  # "<" and ">" have no words
                fits = [k for k in options if normalize(options[k]) == normalize(text)]
                if len(fits) == 1 and normalize(text):
                    return fits[0]
        letters = sorted(set(re.findall("[A-Z]", text))) if LETTER_LIST.fullmatch(text) else []
        return ", ".join(letters) if letters and all(map(self._valid_letter, letters)) else None

    def _by_letter(self, text: str) -> set[str]:
        """The option letters that a text chooses. More than one means that it is ambiguous."""
        lines = text.strip().splitlines() or [""]
        if len(lines) > 1 and (last := self._match_whole_text(lines[-1], letters_only=True)):
            return {last}
        mentioned, picked = [], []
        for match in LETTER_MENTION.finditer(text):
            before = text[max(0, match.start() - 60) : match.start()]
            after = text[match.end() : match.end() + 40]
            letter = self._valid_letter(match[1] or match[2])
            is_word = _is_article_or_pronoun(match[0], before, after)
            if letter and not is_word and not is_negated(before, after):
                mentioned.append(letter)
                if CHOICE_PREFIX.search(before) or CHOICE_SUFFIX.match(after):
                    picked.append(letter)
        if picked:
            return {picked[-1]}
        openings = list(filter(None, map(LEADING_LETTER.match, lines)))
        if (
            len(openings) == 1
            and LEADING_LETTER.match(lines[0])
            and self._valid_letter(openings[0][1])
            and not MORE_LETTERS.match(text[openings[0].end() :])
        ):
            return {openings[0][1].upper()}
        if len(set(mentioned)) > 1:  # "B, because C is too far"
            first = re.match(r"\(?([A-Z])\)? (?:because|since|as)\b", text)
            return {first[1]} if first and first[1] in mentioned else set(mentioned)
        return set() if UNSURE.search(text) and "but" not in tokenize(text) else set(mentioned)

    def _by_text(self, text: str) -> set[str]:
        """The options whose text a reply contains. If several, those in its first sentence."""
        for part in (text, *split_sentences(text)[:1]):
            remaining, found = f" {' '.join(tokenize(part))} ", set()
            options = {k: " ".join(tokenize(option)) for k, option in self.context.options.items()}
            for letter, option in sorted(options.items(), key=lambda item: -len(item[1])):
                if option and f" {option} " in remaining:
                    if not is_negated_by_tokens(remaining.partition(f" {option} ")[0].split()):
                        found.add(letter)
                    # "red" is not in "dark red"
                    remaining = remaining.replace(f" {option} ", " | ")
            if len(found) < 2:
                break
        return set() if UNSURE.search(text) else found


def _is_article_or_pronoun(letter: str, before: str, after: str) -> bool:
    """Whether a capital "A" or "I" is an English word here, and not an option letter."""
    if letter not in ("A", "I") or not re.match(r" [\w\"']", after):
        return False
    opens = not before.strip() or re.search(r"[.!?:)\n-]\s*$", before)
    return not AFTER_LETTER.match(after) and bool(letter == "I" or opens)


class YesNoRule(MatchRule):
    """Matches yes/no and true/false answers, whether stated outright or as a sentence."""

    name = "yes_no"
    answer_noun = "yes or no"

    def parse_gold(self, answer: str) -> str | None:
        word = answer.lower().rstrip(".!")
        return YES_NO_WORDS[word] if word in ("yes", "no", "true", "false") else None

    def extract(self, text: str) -> str | None:
        passage = ""
        for original in final_reply_passages(text):
            passage = YES_AND_NO.sub("unsure", original)
            if passage.lower().rstrip(".") in ("y", "n"):
                return "yes" if passage[0] in "yY" else "no"
            if matches := list(EXPLICIT_YES_NO.finditer(passage)):
                opens = not tokenize(passage[: matches[0].start()])
                return _polarity(matches[0] if opens else matches[-1], passage)
        return None if UNSURE.search(passage) else self._infer_from_restatement(passage)

    def _infer_from_restatement(self, text: str) -> str | None:
        """Infer yes or no from a sentence such as "There is a cat, but no dog".

        The clause that is about the question's topic decides.
        """
        topic = content_stems(self.context.question) - NEGATIONS
        clauses = [c for c in re.split(r"[.,;!\n]|\b(?:but|and|only)\b", text) if tokenize(c)]
        about = [clause for clause in clauses if topic and topic <= content_stems(clause)]
        for clause in about or clauses[:1]:
            if NEGATIONS.intersection(tokenize(re.sub(r"(?i)no doubt", "", clause))):
                denied = content_stems(" ".join(w for w in tokenize(clause) if w not in NEGATIONS))
                return "no" if about or not topic or not denied or denied & topic else None
            if about or re.fullmatch(r"(?i)\s*(?:it|there|they) (?:is|are|does|do|has)", clause):
                return None if "?" in clause else "yes"
        return None


def _polarity(match: re.Match[str], passage: str) -> str:
    """Map a matched word such as "true" to "yes" or "no", reversing it after a negation."""
    meaning = YES_NO_WORDS[match[0].lower()]
    if re.search(r"(?:not|n't) $", passage[: match.start()]):
        return "no" if meaning == "yes" else "yes"
    return meaning


class TextRule(MatchRule):
    """Matches short free-text answers, ignoring case, punctuation and the surrounding sentence."""

    name = "text"
    answer_noun = "answer"

    def parse_gold(self, answer: str) -> str | None:
        return answer

    def extract(self, text: str) -> str | None:
        return next(final_reply_passages(text)) or None

    def same(self, a: str | None, b: str | None) -> bool:
        if a is None or b is None:
            return False
        return self._states_answer(a, b) or self._states_answer(b, a)

    def is_correct(self, reply: str, gold: str) -> bool:
        if NOT_FOUND.fullmatch(gold) and NOT_FOUND.fullmatch(self.extract(reply) or ""):
            return True
        if gold.startswith(("{", "[")) and (value := parse_literal(gold)) is not None:
            return bool(value == parse_literal(strip_fence(reply).strip("`")))
        # The gold answer may itself contain a word such as "actually", so try the whole reply too.
        best_passage, *others = final_reply_passages(reply)
        is_equal = any(_equal_normalized(text, gold) for text in [reply, *others])
        return is_equal or self._states_answer(best_passage, gold)

    def _states_answer(self, text: str, gold: str) -> bool:
        """Whether a text asserts the gold answer, without negating, extending or hedging it."""
        if _equal_normalized(text, gold):
            return True
        if not gold.isdigit() and (day := parse_date(gold)) and day.readings and find_dates(text):
            return _same_day(text, day)
        if re.fullmatch(TIME, gold, re.IGNORECASE) and _same_time(text, gold):
            return True
        if _changes_a_number(text, gold):
            return False
        if not (wanted := tokenize(gold)) or UNSURE.search(next(iter(split_sentences(text)), "")):
            return False
        question_words = tokenize(self.context.question)
        offered = _offered_alternatives(question_words)
        alternatives = offered - set(wanted) if offered & set(wanted) else set()
        tokens = _clause_tokens(text)
        places = [at for at, word in enumerate(tokens) if word != CLAUSE_BREAK]
        for number, at in enumerate(places):
            span = places[number : number + len(wanted)]
            here = [tokens[place] for place in span] == wanted
            if not (here or tokens[at] in alternatives):
                continue
            before = [CLAUSE_BREAK, CLAUSE_BREAK, *tokens[max(0, at - 6) : at]]
            if is_negated_by_tokens(before):
                continue
            if not here:  # asked "left or right", the reply chose the other one
                return False
            after = [*tokens[span[-1] + 1 :][:2], CLAUSE_BREAK, CLAUSE_BREAK]
            if _stands_alone(before[::-1], after, question_words, wanted):
                return not _is_list(text, gold)
        return False


def _equal_normalized(text: str, gold: str) -> bool:
    """Compare two texts ignoring case, punctuation, articles, and spaces except between digits."""
    a, b = (re.sub(r"(?<!\d) | (?!\d)", "", " ".join(tokenize(each))) for each in (text, gold))
    return a == b and not _changes_a_number(text, gold) if b else text.strip() == gold.strip()


def _clause_tokens(text: str) -> list[str]:
    """Split a text into normalized words, with `CLAUSE_BREAK` after each clause."""
    clauses = re.split(r"[.,;:!?](?!\d)|[\n()\"。，]| - ", text)
    return [word for clause in clauses for word in (*tokenize(clause), CLAUSE_BREAK)]


def _stands_alone(
    before: list[str], after: list[str], question_words: list[str], gold: list[str]
) -> bool:
    """Whether a matched answer is a whole phrase, unlike "York" in "New York".

    "Red" in "red and blue" is not one either. `before` and `after` list the neighbouring words, the
    nearest first.
    """

    def is_filler(word: str) -> bool:
        unspaced = word[0] >= "\u3040"
        return word == CLAUSE_BREAK or word in FILLER_WORDS or word in question_words or unspaced

    for (word, further, *_), leads in ((before, True), (after, False)):
        if word in CONJUNCTIONS:
            fits = word == "and" and (further == CLAUSE_BREAK or further in FILLER_WORDS)
        elif leads:
            is_neutral = word in NEUTRAL_ADJECTIVES and gold[0] not in NEUTRAL_ADJECTIVES
            fits = is_filler(word) or word.endswith("ed") or is_neutral
        else:
            fits = is_filler(word) or word in NEGATIONS or word.endswith(("ing", "ed"))
        if not fits:
            return False
    return True


def _offered_alternatives(question: list[str]) -> set[str]:
    """The words on either side of "or" in a question, such as "left" and "right"."""
    rest = [word for word in question if word not in FILLER_WORDS]
    places = [at for at, word in enumerate(rest) if word == "or"]
    return {word for at in places for word in rest[max(0, at - 1) : at + 2]} - {"or"}


def _is_list(text: str, gold: str) -> bool:
    """Whether a reply lists several guesses, which earns no credit even if one is right."""
    items = [tokenize(item) for item in re.split(r"[,;\n]", text)]
    words = tokenize(gold)
    short = [item for item in items if 0 < len(item) <= len(words) and item[0] not in FILLER_WORDS]
    if len(short) > 2 + gold.count(",") - (words not in short):
        return True
    others = [item for item in items if item and item != words]
    if words not in items or any(len(item) > max(len(words), MAX_ITEM_WORDS) for item in others):
        return False
    has_other_color = any(COLORS.issuperset([*words, *item]) for item in others)
    return has_other_color or bool(OTHER_FIELD.search(text))


def _same_day(text: str, gold: PrintedDate) -> bool:
    """Whether a text states the same date as the gold answer.

    Two ambiguous numeric dates must order day and month alike. Against an unambiguous date, either
    order matches.
    """
    if not (given := extract_date(text)):
        return False
    if all(each.day_first != each.month_first for each in (given, gold)):
        same_order = (given.day_first, given.month_first) == (gold.day_first, gold.month_first)
        return same_order or (len(gold.readings) == 1 and given.readings == gold.readings)
    return bool(set(given.readings) & set(gold.readings))


def _same_time(text: str, gold: str) -> bool:
    """Whether a text ends by stating the gold answer's time of day, on either clock."""
    stated = re.fullmatch(rf"(?i)(?:[a-z' ]+ (?:is|was|at|reads|shows) )?({TIME})\.?", text.strip())
    time = extract_time(gold)
    is_asserted = not (UNSURE.search(text) or NEGATIONS & set(tokenize(text)))
    return bool(stated and time and is_asserted and extract_time(stated[1]) == time)


def _changes_a_number(text: str, gold: str) -> bool:
    """Whether a text has one of the gold answer's numbers only with another sign, bound or unit."""
    given = find_quantities(text)
    for wanted in find_quantities(gold):
        alike = [q for q in given if q.value.copy_abs() == wanted.value.copy_abs()]
        if alike and not any(
            q.relation == wanted.relation and q.to(wanted.unit) == wanted.value for q in alike
        ):
            return wanted.relation not in ("range", "unclear")
    return False
