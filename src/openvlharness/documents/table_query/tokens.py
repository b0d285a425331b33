"""Turns a question about a table into tokens: labels, numbers and the words of the grammar."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache, lru_cache
from itertools import islice, pairwise, product
from pathlib import PurePath

from openvlharness.base.numerals import NUMBER_WORDS, ORDINALS, SCALE_WORDS, parse_digits
from openvlharness.documents.labels import term
from openvlharness.documents.table_query.data import HEADER, Axis, TableData, table_words
from openvlharness.documents.table_query.mentions import (
    Mention,
    MentionSpan,
    find_mentions,
    shared_prefix,
    split_question,
    word_similarity,
)

MAX_READINGS = 16
MAX_PHRASE_WORDS = 6
MAX_COUNT = 20
COMPARISONS = (">", "<", ">=", "<=", "=", "!=", "closest")
RANKS = ("max", "min")
POSITIONS = ("first", "last", "earliest", "latest", "middle", "left", "right", "top", "bottom")
CHANGES = ("change", "increase", "decrease")
GROUP_NOUNS = ("mark", "row", "series", "color", "period", "category")
"""Nouns for what a table has several of."""

_DESCRIPTIVE = ("caption", "value", "percent", "people", *GROUP_NOUNS)
_NEVER_MEASURED = (
    *("filler", "unknown", "sum", "all", "and", "comma", "to", "from", "by", "between", "versus"),
    *("what", "which", "who", "represent"),
)
_OPPOSITES = {">": "<=", "<": ">=", ">=": "<", "<=": ">", "=": "!="}
_BEFORE_YEAR = ("in", "of", "for", "during", "year", ",")
_FACTORS = {"tw": "2", "do": "2", "th": "3", "tr": "3", "ha": "0.5"}
_SCALES = SCALE_WORDS | {"k": 10**3, "m": 10**6, "mn": 10**6, "bn": 10**9}
# Kinds of word that may instead be part of what is measured, as in "GDP growth per capita".
_MEASURE_WORDS = (*CHANGES, "mean", "median", "mode", "ratio", "range", "product", "rank", "times")
_PICKS = (*RANKS, *POSITIONS)
_REMARK = re.compile(r"(?i)\((?:(?:in )?a ?: ?b|approx|round|s\)|left to right)[^()]*\)?")


@dataclass(frozen=True)
class Token:
    """A word or a phrase of a question."""

    kind: str
    """A kind in `words.yaml`, or "label", "number", "ordinal", "size" (the two of "two
    bars"), "caption" (a word of the table's title) or "unknown"."""
    text: str = ""
    number: Decimal = Decimal(1)
    """A number's value. For a rank or a position, 2 means the second."""
    count: int = 1
    """For a rank or a position, how many are taken."""
    mention: Mention | None = None
    axis: Axis | None = None
    """For a noun that is the heading of a column of labels, that column."""


_Choice = dict[int, tuple[Token, int]]
"""Tokens that are settled, each with its number of words, by the index of its first word."""


def read_question(question: str, data: TableData) -> Iterator[list[Token]]:
    """Yield the ways to read a question, the likeliest first.

    There are several if a word of the grammar, such as "total", is also a label or in the title.
    """
    words = _without_references(question, data)
    caption = _caption_words(data)
    letters = "".join(caption)  # OCR may split a word
    in_caption = [
        any(_is_related(word, other) for other in caption) or (len(word) > 4 and word in letters)
        for word in words
    ]
    plain = _lex(words, {}, in_caption)
    kinds = [token.kind for token, size in plain for _ in range(size)]
    sizes = [size for _, size in plain for _ in range(size)]
    choices: list[list[_Choice]] = []
    free = set(range(len(words)))
    for span in find_mentions(words, kinds, data):
        start, end = span.start, span.end
        options = [{start: (_label_token(span, words, data), end - start)}, {}]
        before, after = words[start - 1] if start else "", "".join(words[end : end + 1])
        is_time = span.mention.axis in data.periods
        is_bound = kinds[start] == "number" and before in "than top by above below".split()
        is_operator = kinds[start] not in _DESCRIPTIVE and (
            after in ("of", "between", "than") or sizes[start] > end - start
        )
        is_filler = set(kinds[start:end]) <= {"filler", "all", "which", "what"}
        is_filler &= not re.search(rf". ['\"]?{re.escape(words[start].title())}\b", question)
        is_in_title = start and after and " ".join(words[start - 1 : end + 1]) in " ".join(caption)
        if is_in_title and is_time:
            options = [{start: (Token("caption", words[start]), end - start)}, options[0]]
        elif "unknown" in kinds[start:end] or (is_time and not is_bound):
            options.pop()
        elif (is_bound and not is_time) or is_operator or is_filler or span.is_weak:
            options.reverse()
        choices.append(options)
        free -= set(range(start, end))
    for at in sorted(free):
        is_measure = data.is_chart and (kinds[at] in _MEASURE_WORDS or words[at] == "per")
        is_measure &= words[at] == "product" or words[at + 1 :][:1] not in (("of",), ("between",))
        if kinds[at] in (*_DESCRIPTIVE, *_NEVER_MEASURED) or not (in_caption[at] or is_measure):
            continue
        options = [{}, {at: (Token("caption" if in_caption[at] else "unknown", words[at]), 1)}]
        pairs = {words[i : i + 2] for i in (at - 1, at) if "the" not in words[i : i + 2]}
        is_phrase = not pairs.isdisjoint(pairwise(caption))
        is_unit = kinds[at] in CHANGES and words[at] in split_question(data.table.unit)
        if is_unit or (is_phrase and kinds[at] not in ("mean", "median", *RANKS)):
            options.reverse()
        choices.append(options)
    for chosen in islice(product(*choices), MAX_READINGS):
        fixed = {at: token for choice in chosen for at, token in choice.items()}
        tokens = [token for token, _ in _lex(words, fixed, in_caption)]
        yield _attach_comparisons(_resolve_places(_attach_numbers(tokens, data), data))


def is_caption_word(word: str, data: TableData) -> bool:
    """Return whether a word is in a table's title, units or file name, in any form."""
    return any(_is_related(word, other) for other in _caption_words(data))


def _caption_words(data: TableData) -> tuple[str, ...]:
    """Return the words that say what a table is about: its title, units and file name."""
    name = re.sub(r"[^A-Za-z]", " ", PurePath(data.images[0].original.file).stem)
    units = {re.sub(r".*\d", "", row[c]) for row in data.texts[:3] for c in data.value_columns}
    return split_question(" ".join([data.caption, name, *sorted(units)]))


def _label_token(span: MentionSpan, words: Sequence[str], data: TableData) -> Token:
    """Return a mention's token. The heading of a column of labels is a noun, such as "city"."""
    text, mention = " ".join(words[span.start : span.end]), span.mention
    if mention.axis != HEADER or mention.indices & set(data.value_columns):
        return Token("label", text, mention=mention)
    kind = "category" if len(mention.indices) == 1 else "unsupported"
    return Token(kind, text, axis=min(mention.indices, default=None))


def _without_references(question: str, data: TableData) -> tuple[str, ...]:
    """Split a question into words, less "page 3" or "Table 2" if that is where the table is."""
    pages = {image.original.origin.page for image in data.images}
    places = [f"page {page}" for page in pages]
    places += re.findall(r"(?i)\b(?:table|figure|exhibit) \d+", data.table.title)
    question = re.sub(rf"(?i)\b(?:{'|'.join(places)})\b", "", question)
    question = re.sub(r"(?i)\b(?:page|table|figure|exhibit) \d+", "why", _REMARK.sub("", question))
    return split_question(re.sub(r"(?:[?!:]|(?<=\w{4})\.)(?= +\w)", ",", question))


def _is_related(asked: str, printed: str) -> bool:
    """Return whether two words have the same root, as "users" and "use" do."""
    root = shared_prefix(asked, printed)
    is_prefix = root >= max(3, min(len(asked), len(printed), 6)) and asked.isalpha()
    is_near = is_prefix and (root > 3 or abs(len(asked) - len(printed)) < 3)
    return is_near or term(asked) == term(printed) or word_similarity(asked, printed) > 0


@cache
def _vocabulary() -> dict[str, re.Pattern[str]]:
    kinds = table_words()["kinds"]
    return {kind: re.compile(pattern.replace("| ", "|")) for kind, pattern in kinds.items()}


@lru_cache(maxsize=256)
def _phrases(words: tuple[str, ...]) -> list[tuple[str, int]]:
    """Return the kind and length of the longest phrase of the grammar that starts at each word."""
    found = []
    for start in range(len(words)):
        offset = len(" ".join((*words[:start], "")))
        matches = (
            (kind, end - start)
            for end in range(min(start + MAX_PHRASE_WORDS, len(words)), start, -1)
            for kind, pattern in _vocabulary().items()
            if pattern.fullmatch(" ".join(words[:end]), offset)
        )
        found.append(next(matches, ("", 1)))
    return found


def _lex(
    words: tuple[str, ...], fixed: _Choice, in_caption: Sequence[bool]
) -> list[tuple[Token, int]]:
    """Return the tokens, each with its number of words. `fixed` has those already chosen."""
    tokens: list[tuple[Token, int]] = []
    at = 0
    while at < len(words):
        end = min((start for start in fixed if start > at), default=len(words))
        word, (kind, size) = words[at], _phrases(words)[at]
        if at + size > end:
            kind, size = _phrases(words[at:end])[0]
        digits = parse_digits(word.lstrip("-"))
        if at in fixed:
            token, size = fixed[at]
        elif kind:
            token = Token(kind, " ".join(words[at : at + size]))
        elif digits is not None or word in NUMBER_WORDS:
            number = Decimal(NUMBER_WORDS[word]) if digits is None else digits
            token = Token("number", word, -number if word[0] == "-" else number)
        elif word in ORDINALS or re.fullmatch(r"\d+(?:st|nd|rd|th)", word):
            nth = ORDINALS.index(word) + 1 if word in ORDINALS else int(word[:-2])
            token = Token("ordinal", word, Decimal(nth))
        else:
            token = Token("caption" if in_caption[at] else _misspelt_kind(word), word)
        tokens.append((token, size))
        at += size
    return tokens


def _misspelt_kind(word: str) -> str:
    typos = (other for other in table_words()["misspelt"].split() if word_similarity(word, other))
    return _phrases((other,))[0][0] if (other := next(typos, "")) else "unknown"


def _attach_numbers(tokens: list[Token], data: TableData) -> list[Token]:
    """Tell values from factors ("3 times"), counts ("top 3") and sizes ("the two lines")."""
    result: list[Token] = []
    rest = [Token(""), *reversed(tokens)]
    while len(rest) > 1:
        token, following, previous = rest.pop(), rest[-1], result[-1] if result else Token("")
        is_count = token.number in range(1, MAX_COUNT + 1)
        is_bound = previous.kind in ("than", *COMPARISONS) and previous.text != "over"
        is_counted = following.kind in (*GROUP_NOUNS, "other") or following.text == "values"
        is_size = is_counted and not is_bound and previous.text != "over"
        is_size |= previous.kind in ("which", "all", "other", "between") and token.text.isalpha()
        is_size |= previous.text in ("the", "these") and token.text.isalpha()
        if token.kind == "factor":
            token = replace(token, number=Decimal(_FACTORS[token.text[:2]]))
        elif token.kind != "number":
            pass
        elif following.kind == "times":
            token = replace(rest.pop(), kind="factor", number=token.number)
        elif following.text.removesuffix("s") in _SCALES:
            scale = _SCALES[rest.pop().text.removesuffix("s")]
            token = replace(token, number=token.number * scale / data.scale)
        elif following.kind == "percent":
            rest.pop()
        elif is_count and previous.kind in (*_PICKS, "ordinal"):
            token = replace(result.pop(), count=int(token.number))
        elif is_count and following.kind in ("more", "less") and token.text.isalpha():
            kind = "max" if following.kind == "more" else "min"
            token = replace(rest.pop(), kind=kind, count=int(token.number))
        elif is_count and following.kind in _PICKS:
            token = replace(rest.pop(), count=int(token.number))
        elif is_count and is_size:
            token = replace(token, kind="size")
        elif following.kind == "period" and following.text[:3] not in data.caption.casefold():
            token = replace(token, kind="unsupported")  # "above 70 years" is not about values
        elif re.fullmatch(r"(19|20)\d\d", token.text) and previous.text in _BEFORE_YEAR:
            is_value = any(data.value(*cell) == token.number for cell in data.quantities)
            kind = "caption" if token.text in data.caption else "unknown"
            token = token if is_value else replace(token, kind=kind)
        result.append(token)
    return result


def _resolve_places(tokens: list[Token], data: TableData) -> list[Token]:
    """Join the words of each rank or position: "second largest", "third bar from the left"."""
    tokens, text = list(tokens), " ".join(token.text for token in tokens)
    at = 0
    while at < len(tokens):
        token = tokens[at]
        later = [i for i in range(at + 1, len(tokens)) if tokens[i].kind != "filler"][:5]
        kinds = [*(tokens[i].kind for i in later), "", ""]
        if token.kind == "ordinal":
            is_ranked = "rank" in (kinds[0], tokens[at - 1].kind)
            token = replace(token, kind="max" if is_ranked else "first")
            if kinds[:2] == ["and", "ordinal"] and kinds[2] in _PICKS:  # "second and third largest"
                token = replace(token, kind=kinds[2])
        if token.kind in _PICKS:
            start = kinds.index("from") + 1 if "from" in kinds and "and" not in kinds else 0
            start = start if token.kind == "first" and kinds[start] in POSITIONS else 0
            is_open = tokens[at].kind in ("ordinal", "top", "first", kinds[start])
            is_open &= (token.kind, kinds[start]) != ("first", "middle")
            if is_open and kinds[start] in _PICKS:
                other = tokens.pop(later[start])
                token = replace(other, number=token.number, count=max(token.count, other.count))
            tokens[at] = replace(token, kind=_place_kind(token, kinds[:2], text, data))
        at += 1
    return tokens


def _place_kind(token: Token, following: list[str], question: str, data: TableData) -> str:
    """Read "the top three" as the largest three, and "the last year" as the latest."""
    if token.kind in ("first", "last") and data.periods:
        is_time = "period" in following or "category" in following or not data.is_chart
        return {"first": "earliest", "last": "latest"}[token.kind] if is_time else token.kind
    if token.text not in ("top", "bottom"):
        return token.kind
    drawn = rf"(?:at|on|from) (the )?{token.text}|{token.text} (bar|line|row)"
    is_place = re.search(drawn, question) or (token.kind == "bottom" and data.is_horizontal)
    return token.kind if is_place else "max" if token.kind == "top" else "min"


def _attach_comparisons(tokens: list[Token]) -> list[Token]:
    """Drop filler, and put each comparison directly before what it compares with."""
    tokens = list(tokens)
    comparative = None
    for at, token in enumerate(tokens):
        if token.kind in ("more", "less"):
            comparative = at
        elif comparative is not None and (token.kind == "than" or token.text == "then"):
            kind = ">" if tokens[comparative].kind == "more" else "<"
            tokens[at], tokens[comparative] = Token(kind, token.text), Token("filler")
            comparative = None
    tokens = [token for token in tokens if token.kind != "filler"]
    result: list[Token] = []
    for at, token in enumerate(tokens):
        kinds = [other.kind for other in result]
        later = [other.kind for other in tokens[at + 1 :]] or [""]
        if token.kind in ("more", "less") and kinds[-2:] in (["number", "or"], ["number", "and"]):
            result[-2:] = [Token(">=" if token.kind == "more" else "<="), result[-2]]
        elif token.kind in ("more", "less"):
            choices = (">", "<") if later[0] in ("number", "to") else RANKS
            result.append(replace(token, kind=choices[token.kind == "less"]))
        elif token.kind == "than":
            result.append(replace(token, kind="versus"))
        elif token.text == "over" and later[0] not in ("number", "mean", "median", "factor"):
            result.append(replace(token, kind="versus"))  # "over the years", "A over B"
        elif token.kind == "number" and kinds[-3:-1] == ["between", "number"]:
            result[-3:] = [Token(">="), result[-2], Token("<="), token]
        else:
            result.append(token)
        kinds = [other.kind for other in result[-2:]]
        if len(kinds) == 2 and kinds[0] == "not" and kinds[1] in _OPPOSITES:
            result[-2:] = [Token(_OPPOSITES[kinds[1]])]
        elif len(kinds) == 2 and kinds[0] == "factor" and kinds[1] in COMPARISONS:
            result[-2:] = [Token(">=" if kinds[1] == ">" else kinds[1]), result[-2]]
    return result
