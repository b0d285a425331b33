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
from openvlharness.documents.table_data import HEADER, Axis, TableData
from openvlharness.documents.table_mentions import (
    Mention,
    find_mentions,
    shared_prefix,
    split_question,
    table_words,
    word_similarity,
)

MAX_READINGS = 16
MAX_PHRASE_WORDS = 6
MAX_COUNT = 20
COMPARISONS = (">", "<", ">=", "<=", "=", "!=", "closest")
RANKS = ("max", "min")
POSITIONS = ("first", "last", "latest", "middle", "left", "right", "top", "bottom")
CHANGES = ("change", "increase", "decrease")
GROUP_NOUNS = ("mark", "row", "series", "color", "period", "category")
"""Nouns for what a table has several of."""

_DESCRIPTIVE = ("caption", "value", "percent", "people", *GROUP_NOUNS)
_OPPOSITES = {">": "<=", "<": ">=", ">=": "<", "<=": ">", "=": "!="}
_FACTORS = {"tw": "2", "do": "2", "th": "3", "tr": "3", "ha": "0.5"}
_SCALES = SCALE_WORDS | {"k": 10**3, "m": 10**6, "mn": 10**6, "bn": 10**9}
# Kinds of word that may instead be part of what is measured, as in "GDP growth per capita".
_MAY_BE_CAPTION = (
    *(*CHANGES, *RANKS, "mean", "median", "ratio", "difference", "range", "product", "rank"),
    *("unsupported", "not", "top", "last", "more", "less", ">", "<", "number", "ordinal", "times"),
    *("before", "after", "since", "other", "first", "or", "=", "add", "previous", "left", "right"),
)


@dataclass(frozen=True)
class Token:
    """A word or a phrase of a question."""

    kind: str
    """A kind in `table_words.yaml`, or "label", "number", "ordinal", "size" (the two of "two
    bars"), "caption" (a word of the table's title) or "unknown"."""
    text: str = ""
    number: Decimal = Decimal(1)
    """A number's value. For a rank or a position, 2 means the second."""
    count: int = 1
    """For a rank or a position, how many are taken."""
    mention: Mention | None = None
    axis: Axis | None = None
    """For a noun that is the heading of a column of labels, that column."""


def read_question(question: str, data: TableData) -> Iterator[list[Token]]:
    """Yield the ways to read a question, the likeliest first.

    There are several if a word of the grammar, such as "total", is also a label or in the title.
    """
    words = _without_references(question, data)
    name = PurePath(data.images[0].original.file).stem
    caption = split_question(f"{data.caption} {re.sub(r'[^A-Za-z]', ' ', name)}")
    in_caption = [any(_is_related(word, other) for other in caption) for word in words]
    plain = _lex(words, {}, in_caption)
    kinds = [token.kind for token, size in plain for _ in range(size)]
    sizes = [size for _, size in plain for _ in range(size)]
    ordinary = [kind != "unknown" for kind in kinds]
    choices: list[list[dict[int, tuple[Token, int]]]] = []
    free = set(range(len(words)))
    for span in find_mentions(words, data, ordinary):
        start, end, mention = span.start, span.end, span.mention
        token = Token("label", " ".join(words[start:end]), mention=mention)
        if mention.axis == HEADER and not mention.indices & set(data.value_columns):
            token = Token("category", token.text, axis=min(mention.indices, default=None))
            token = token if len(mention.indices) == 1 else Token("unsupported")
        options = [{start: (token, end - start)}, {}]
        before, after = words[start - 1] if start else "", "".join(words[end : end + 1])
        is_bound = kinds[start] == "number" and before in "than top by above below".split()
        is_operator = after in ("of", "between", "than") and kinds[start] not in _DESCRIPTIVE
        is_operator |= sizes[start] > end - start and kinds[start] not in _DESCRIPTIVE
        is_filler = set(kinds[start:end]) <= {"filler", "all", "which", "what"}
        is_filler &= not re.search(rf". ['\"]?{re.escape(token.text.title())}\b", question)
        if not all(ordinary[start:end]) or (mention.axis in data.periods and not is_bound):
            options.pop()
        elif (is_bound and mention.axis not in data.periods) or is_operator or is_filler:
            options.reverse()
        choices.append(options)
        free -= set(range(start, end))
    for at in sorted(free):
        if kinds[at] in _MAY_BE_CAPTION and in_caption[at]:
            options = [{}, {at: (Token("caption", words[at]), 1)}]
            pairs = {tuple(words[i : i + 2]) for i in (at - 1, at) if "the" not in words[i : i + 2]}
            is_phrase = not pairs.isdisjoint(pairwise(caption))
            is_measure = kinds[at] in CHANGES and words[at] in split_question(data.table.unit)
            if is_measure or (is_phrase and kinds[at] not in ("mean", "median", *RANKS)):
                options.reverse()
            choices.append(options)
    for chosen in islice(product(*choices), MAX_READINGS):
        fixed = {at: token for choice in chosen for at, token in choice.items()}
        tokens = [token for token, _ in _lex(words, fixed, in_caption)]
        yield _attach_comparisons(_attach_numbers(tokens, data))


def _without_references(question: str, data: TableData) -> tuple[str, ...]:
    """Split a question into words, less "page 3" or "Table 2" if that is where the table is."""
    pages = {image.original.origin.page for image in data.images}
    places = [f"page {page}" for page in pages]
    places += re.findall(r"(?i)\b(?:table|figure|exhibit) \d+", data.table.title)
    question = re.sub(rf"(?i)\b(?:{'|'.join(places)})\b", "", question)
    question = re.sub(r"(?i)\b(?:page|table|figure|exhibit) \d+", "why", question)
    return split_question(re.sub(r"[.?!:](?= +\w)(?<!\b\w\.)(?<!\b\w\w\w\.)", ",", question))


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
    words: tuple[str, ...], fixed: dict[int, tuple[Token, int]], in_caption: Sequence[bool]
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
    """Tell values from factors ("3 times"), counts ("top 3") and places ("second largest")."""
    picks = (*RANKS, *POSITIONS)
    result: list[Token] = []
    padded = [*tokens, Token(""), Token(""), Token(""), Token("")]
    skip = False
    for at, token in enumerate(tokens):
        previous, following = result[-1] if result else Token(""), padded[at + 1]
        is_count = token.kind == "number" and token.number in range(1, MAX_COUNT + 1)
        if skip:
            skip = False
        elif token.kind == "factor":
            result.append(replace(token, number=Decimal(_FACTORS[token.text[:2]])))
        elif token.kind == "number" and following.kind == "times":
            result.append(replace(token, kind="factor"))
            skip = True
        elif token.kind == "number" and following.text in _SCALES:
            result.append(
                replace(token, number=token.number * _SCALES[following.text] / data.scale)
            )
            skip = True
        elif token.kind == "number" and following.kind == "percent":
            result.append(token)
            skip = True
        elif is_count and previous.kind in picks:
            result[-1] = replace(previous, count=int(token.number))
        elif is_count and following.kind in picks:
            result.append(replace(following, count=int(token.number)))
            skip = True
        elif (
            is_count
            and previous.kind not in ("than", *COMPARISONS[:-1])
            and (
                following.kind in GROUP_NOUNS
                or following.text == "values"
                or previous.kind in ("which", "all")
            )
        ) or (is_count and previous.text == "the" and following.kind != ""):
            result.append(replace(token, kind="size"))
        elif (
            token.kind == "number"
            and re.fullmatch(r"(19|20)\d\d", token.text)
            and (
                previous.text in ("in", "of", "for", "during", "year")
                and not any(data.value(*cell) == token.number for cell in data.quantities)
            )
        ):
            result.append(replace(token, kind="unknown"))
        elif token.kind == "ordinal":
            # "The second and third largest", "the second bar from the left", "ranks second".
            later = [t for t in padded[at + 1 :] if t.kind not in ("filler", "and", "ordinal")]
            place = [t for t in later[:3] if t.kind in POSITIONS and later[0].kind != "label"]
            is_ranked = "rank" in (previous.kind, later[0].kind)
            kind = later[0].kind if later[0].kind in picks else "max" if is_ranked else "first"
            if token.number == 1 and following.kind == "and" and later[0].kind in POSITIONS:
                kind = "first"
            elif kind == "first" and place and "from" in [t.kind for t in later[:2]]:
                kind = place[0].kind
            result.append(replace(token, kind=kind))
        elif token.kind in picks and (last := _open_ordinal(result, token)) is not None:
            result[last] = replace(result[last], text=f"{result[last].text} {token.text}")
        else:
            result.append(token)
    return [_as_rank(token, padded, data) for token in result]


def _open_ordinal(result: list[Token], pick: Token) -> int | None:
    """Return the index of the ordinal that a rank or a position completes, if there is one."""
    for at in range(len(result) - 1, -1, -1):
        token = result[at]
        if token.kind == pick.kind and (token.text in ORDINALS or token.text[:1].isdigit()):
            return at
        if token.kind not in ("filler", "from", "to", *GROUP_NOUNS, "value"):
            return None
    return None


def _as_rank(token: Token, tokens: list[Token], data: TableData) -> Token:
    """Read "the top three" as the largest three, and "the top bar" as a position."""
    if token.kind not in ("top", "bottom") or token.text not in ("top", "bottom"):
        return token
    text = " ".join(other.text for other in tokens)
    is_place = data.is_horizontal and (token.kind == "bottom" or token.count == 1)
    if re.search(rf"(?:at|on|from) the {token.text}|{token.text} (?:bar|line|row|seg)", text):
        is_place = token.count == 1 or is_place
    elif token.kind == "top":
        is_place = False
    return token if is_place else replace(token, kind="max" if token.kind == "top" else "min")


def _attach_comparisons(tokens: list[Token]) -> list[Token]:
    """Drop filler, and put each comparison directly before what it compares with."""
    tokens = [
        replace(token, kind="than")
        if token.text == "then" and before.kind in ("more", "less")
        else token
        for before, token in zip([Token(""), *tokens], tokens, strict=False)
    ]
    tokens = [token for token in tokens if token.kind != "filler"]
    result: list[Token] = []
    for at, token in enumerate(tokens):
        kinds = [other.kind for other in result]
        later = [other.kind for other in tokens[at + 1 :]] or [""]
        if token.kind in ("more", "less") and kinds[-2:] in (["number", "or"], ["number", "and"]):
            result[-2:] = [Token(">=" if token.kind == "more" else "<="), result[-2]]
        elif token.kind in ("more", "less") and "than" not in later:
            is_bound = later[0] in ("number", "from", "to")
            choices = (">", "<") if is_bound else RANKS
            result.append(replace(token, kind=choices[token.kind == "less"]))
        elif token.kind == "than" and (open_ := [k for k in kinds if k in ("more", "less")]):
            comparative = result.pop(kinds.index(open_[0]))
            result.append(replace(comparative, kind=">" if open_[0] == "more" else "<"))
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
