"""Finds where a question names a table's rows and columns: by label, date or colour."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import takewhile

from openvlharness.documents.labels import term
from openvlharness.documents.table_query.data import (
    HEADER,
    SECTION,
    Axis,
    TableData,
    parse_period,
    table_words,
    word_list,
)

MAX_DATE_WORDS = 5
_WORD = re.compile(
    r"\d{1,4}([-/.])\d\d?\1\d{1,4}|(?<![^ (])-?\d+(?:[.,]\d+)*(?:st|nd|rd|th)\b"
    r"|(?:(?<![^ (])-)?\d+(?:\.\d+|,\d{3}(?!\d))*|[^\W\d_]+|[<>]=?|[-%&+*/=,;]"
)
_SHADES = dict.fromkeys(["dark", "navy", "deep"], "dark") | {"light": "light", "sky": "light"}
_DEMONYM = re.compile(r"[aeoy]?(?:i?a?n|ese|ish|i)s?|[aeoy]")


@dataclass(frozen=True)
class Mention:
    """The rows or columns that some words of a question name."""

    axis: Axis
    indices: frozenset[int]
    earlier: frozenset[int] = frozenset()
    """The rows or columns that come before them, in time if they are dates."""
    later: frozenset[int] = frozenset()
    by_color: bool = False
    is_range: bool = False
    negated: bool = False


@dataclass(frozen=True)
class MentionSpan:
    """A mention, and the words of the question that make it."""

    start: int
    end: int
    mention: Mention
    score: float
    """How well the words match: 1 if they are the whole label, as it is spelt."""
    is_weak: bool = False
    """Whether they are only part of a label, and may be words of the table's caption instead."""


@lru_cache(maxsize=4096)
def split_question(text: str) -> tuple[str, ...]:
    """Split a question or a label into lower-case words, numbers and signs."""
    text = re.sub(r"(?<=\w)['’]s\b", "", text.casefold().replace("–", "-").replace("−", "-"))
    for pattern, spelling in table_words()["spellings"].items():
        text = re.sub(rf"\b(?:{pattern})(?![a-z])", spelling, text)
    text = re.sub(r"(?<=[a-z])[-/](?=[a-z]{2})", " ", text)
    return tuple(match[0] for match in _WORD.finditer(text))


def shared_prefix(a: str, b: str) -> int:
    """Return the number of letters that two words start with in common."""
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))))


def word_similarity(asked: str, printed: str) -> float:
    """Return 1 for the same word, less for an inflection or a typo, and 0 for another word."""
    if asked == printed:
        return 1
    if not (asked.isalpha() and printed.isalpha()) or min(len(asked), len(printed)) < 3:
        return 0
    stem = shared_prefix(asked, printed)
    endings = {asked[stem:], printed[stem:]}
    if stem > 2 and endings in ({"", "s"}, {"", "es"}, {"y", "ies"}):
        return 0.98
    if stem < 1 or min(len(asked), len(printed)) < 5:
        return 0
    if stem > 3 and endings <= {"", "e", "s", "es", "d", "ed", "ing", "al", "ly", "ic"}:
        return 0.9
    if stem > 3 and _DEMONYM.fullmatch(asked[stem:]) and printed[stem:] in ("", *"aeoy"):
        return 0.85 if asked[stem:] != "ia" else 0
    # One letter too many, too few or out of place. A wrong letter makes Iceland of Ireland.
    blocks = SequenceMatcher(None, asked, printed).get_matching_blocks()
    longest = max(len(asked), len(printed))
    is_typo = len(asked) != len(printed) or sorted(asked) == sorted(printed) or longest > 8
    return 0.85 if is_typo and sum(block.size for block in blocks) == longest - 1 else 0


def find_mentions(words: Sequence[str], kinds: Sequence[str], data: TableData) -> list[MentionSpan]:
    """Find the labels, dates and colours that a question names, preferring long and exact matches.

    Args:
        kinds: Each word's kind of token if it names nothing. Words of the grammar alone name a
            label only if they are all of it.
    """
    candidates = [*_label_spans(words, kinds, data), *_date_spans(words, data)]
    candidates += _color_spans(words, data) if data.is_chart else []
    by_place: dict[tuple[int, int], list[MentionSpan]] = defaultdict(list)
    for span in sorted(candidates, key=lambda s: (s.is_weak, s.start - s.end, -s.score)):
        by_place[span.start, span.end].append(span)
    found: list[MentionSpan] = []
    for (start, end), spans in by_place.items():
        if any(start < other.end and other.start < end for other in found):
            continue
        best = [span for span in spans if span.score > spans[0].score - 0.01]
        if len({span.mention.axis for span in best} - {HEADER, SECTION}) > 1:
            # The same date or city is in several columns, so the question must name one.
            best = [s for s in best if _names_heading(words, data.headings[s.mention.axis])]
        axes = {span.mention.axis for span in best}
        if best and len(axes - {HEADER, SECTION}) <= 1:
            same = [span.mention for span in best if span.mention.axis == best[0].mention.axis]
            indices = frozenset(index for mention in same for index in mention.indices)
            found.append(replace(best[0], mention=replace(same[0], indices=indices)))
    return sorted(found, key=lambda span: span.start)


def _names_heading(words: Sequence[str], heading: str) -> bool:
    needed = set(split_question(heading)) - word_list("date_headings")
    return all(any(word_similarity(word, other) for word in words) for other in needed)


def _label_spans(
    words: Sequence[str], kinds: Sequence[str], data: TableData
) -> Iterator[MentionSpan]:
    synonyms = {word: term(word) for word in words if word not in ("sum", "number", "no", "day")}
    for axis, labels in data.labels.items():
        order = data.in_time_order(axis) if axis in data.periods else list(range(len(labels)))
        terms = synonyms if axis == HEADER else {}
        for label in dict.fromkeys(filter(None, labels)):
            for start, end, score, coverage in _matches(words, label, terms):
                own = set(kinds[start:end])
                is_weak = coverage < 1 and "unknown" not in own
                # "Income" is not "Income taxes", but under "Company", "Acme" is "Acme Tools".
                is_name = data.is_chart or axis == HEADER or (axis >= 0 and data.headings[axis])
                if coverage < 1 and (axis in data.periods or not (is_name or coverage > 0.7)):
                    continue
                has_year = any(re.fullmatch(r"(19|20)\d\d", word) for word in words[start:end])
                is_heading = axis == HEADER and not data.is_chart
                # "2021" in "Sales 2021", and "shares" in "Number of shares held".
                is_noun = is_heading and words[start] in ("shares", "start", "end")
                is_weak &= not (has_year or is_noun)
                if is_weak and "caption" not in own:
                    continue
                indices = [index for index, other in enumerate(labels) if other == label]
                at = order.index(indices[0]) if indices[0] in order else 0
                earlier, later = frozenset(order[:at]), frozenset(order[at + 1 :])
                mention = Mention(axis, frozenset(indices), earlier, later)
                partial = 0.65 if axis == HEADER else 0.6
                score *= 1 if coverage == 1 else partial
                yield MentionSpan(start, end, mention, score, is_weak)


def _matches(
    words: Sequence[str], label: str, terms: dict[str, str]
) -> Iterator[tuple[int, int, float, float]]:
    """Yield each run of words that are in a label: its start, end, similarity and coverage."""
    printed = split_question(label)
    bare = split_question(re.sub(r"(?<=\S) ?\(.*?\)", "", label))
    content = [word for word in bare if word[-1].isalnum() or word in "<>"]
    needed = {w for w in content if w not in word_list("optional")}
    needed |= {"a", "in", "to"} & set(content[-1:])  # "Plan A", "Paid in"
    needed = needed or set(content)

    def best(word: str) -> tuple[float, str]:
        synonyms = ((0.8, other) for other in printed if terms.get(word, "") == term(other))
        scored = ((word_similarity(word, other), other) for other in printed)
        return max([*scored, *synonyms], default=(0, ""))

    scores = [best(word) for word in words]
    joined = "".join(content)
    for start in range(len(words)):
        for end in range(start + 1, min(start + 5, len(words) + 1)):
            together = "".join(words[start:end])  # OCR drops spaces, and people add them
            if together.isalpha() and together == joined and tuple(words[start:end]) != bare:
                yield start, end, 0.95, 1
            elif end == start + 2 and together.isalpha() and together in printed:
                scores[start] = scores[start + 1] = (0.95, together)
    for start in (index for index, (score, word) in enumerate(scores) if score and word in needed):
        matched: dict[str, float] = {}
        for end in range(start, len(words)):
            score, word = scores[end]
            if not score:
                if words[end] in ("the", "of", "a", "-", "to") or words[end] in printed:
                    continue
                break
            is_joined = "".join(words[end - 1 : end + 1]) == word
            if word in matched and printed.count(word) == 1 and not is_joined:
                break
            matched[word] = score
            missing = needed - set(matched)
            is_end = word[-1].isalnum() and (word in needed or word not in word_list("optional"))
            if (is_end or word == printed[-1]) and not missing & word_list("negations"):
                yield start, end + 1, min(matched.values()), 1 - len(missing) / len(needed)


def _date_spans(words: Sequence[str], data: TableData) -> Iterator[MentionSpan]:
    for start in range(len(words) if data.periods else 0):
        for end in range(start + 1, min(start + MAX_DATE_WORDS, len(words)) + 1):
            text = " ".join(words[start:end]).replace(" ,", ",")
            is_range = "-" in words[start:end] or text.endswith(",")
            if is_range or not (asked := parse_period(text, data.date_order)):
                continue
            for axis, periods in data.periods.items():
                if axis > 0 and not _names_heading(words, data.headings[axis]):
                    continue  # "her salary in 2021" is not about the year in which she started
                given = [i for i, part in enumerate(asked) if part]
                if str(asked[0]) in data.caption and not any(p[0] for p in periods.values()):
                    given.remove(0)
                if not given or any(p[i] is None for p in periods.values() for i in given):
                    continue
                key = [asked[i] or 0 for i in given]
                keys = {index: [period[i] or 0 for i in given] for index, period in periods.items()}
                mention = Mention(
                    axis,
                    frozenset(index for index, other in keys.items() if other == key),
                    frozenset(index for index, other in keys.items() if other < key),
                    frozenset(index for index, other in keys.items() if other > key),
                )
                yield MentionSpan(start, end, mention, 0.97)


def _color_spans(words: Sequence[str], data: TableData) -> Iterator[MentionSpan]:
    """Yield the colours named. "Blue" is any blue unless one is plain blue, or else teal."""
    names = table_words()["color_names"]
    for axis, colors in data.colors.items():
        for index, color in enumerate(colors):
            shade, _, hue = color.rpartition(" ")
            mention = Mention(axis, frozenset([index]), by_color=True)
            for at, word in enumerate(words):
                if word in names.get(color, "").split() and shade:
                    yield MentionSpan(at, at + 1, mention, 0.66)
                if word != hue and word not in names.get(hue, "").split():
                    continue
                score = 0.75 if word == hue else 0.6 - 0.02 * names[hue].split().index(word)
                asked = _SHADES.get(re.sub(r"e(r|st)$", "", words[at - 1]) if at else "")
                if not asked:
                    yield MentionSpan(at, at + 1, mention, score - 0.05 * bool(shade))
                elif shade in (asked, ""):
                    yield MentionSpan(at - 1, at + 1, mention, score - 0.05 * (not shade))
