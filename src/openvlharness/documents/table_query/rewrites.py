"""Rewrites a question's tokens to say what people leave unsaid about statements and timetables.

"How much did I spend at Aldi?" becomes "the sum of Paid out for Aldi".
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

from openvlharness.documents.table_query.columns import clock_columns, is_headed, running_rows
from openvlharness.documents.table_query.data import HEADER, TableData, word_list
from openvlharness.documents.table_query.grammar import UnsupportedQuery, has, mentions
from openvlharness.documents.table_query.mentions import Mention, split_question
from openvlharness.documents.table_query.tokens import POSITIONS, Token

_FLOWS = {
    "outgoing": re.compile(r"\bspen(?:d|t|ding)\b|(?<!was )(?<!were )\b(?:i|we) (?:pay|paid)\b"),
    "incoming": re.compile(r"\b(?:i|we) (?:receive|earn)"),
}
_FLOW_WORDS = ("spend", "spent", "spending", "pay", "paid", "earn", "earned", "money")


def rewrite_question(question: str, tokens: list[Token], data: TableData) -> list[Token]:
    """Return the tokens with the rows, columns and operations that the question implies."""
    if data.is_chart:
        return tokens
    text = question.casefold()
    return _with_times(text, _with_flow(text, _with_balance(tokens, data), data), data)


def _label(axis: int, indices: Iterable[int], is_range: bool = False) -> Token:
    return Token("label", mention=Mention(axis, frozenset(indices), is_range=is_range))


def _named_columns(tokens: list[Token]) -> list[int]:
    return [column for m in mentions(tokens) if m.axis == HEADER for column in m.indices]


def _with_balance(tokens: list[Token], data: TableData) -> list[Token]:
    """Name the row of a running total that "the balance" or "the opening balance" means."""
    columns = _named_columns(tokens)
    if len(columns) != 1 or not (rows := running_rows(data, columns[0])):
        return tokens
    heading = _label(HEADER, columns)
    rest = [t for t in tokens if t.kind not in ("what", "how_much") and not _named_columns([t])]
    if [token.kind for token in rest] == ["after", "label"]:  # a row's balance follows its amount
        return [Token("what"), heading, rest[1]]
    words = {token.text for token in rest}
    # As a range, the row is in doubt if the table may have more.
    first, last = (_label(data.name_column, [rows[at]], is_range=True) for at in (0, -1))
    if words <= word_list("closing_words"):
        return [Token("what"), heading, last]
    if not words <= word_list("opening_words"):
        return tokens
    moved = [c for c in data.value_columns if c not in columns and data.value(rows[0], c)]
    if not moved:
        return [Token("what"), heading, first]
    # The first balance follows the first transaction. Later rows show which way to undo that.
    signs = {
        ((data.value(row, columns[0]) or 0) - (data.value(before, columns[0]) or 0)) / amount
        for before, row in pairwise(rows)
        if (amount := data.value(row, moved[0]))
    }
    if len(moved) > 1 or signs not in ({1}, {-1}):
        raise UnsupportedQuery
    undo = Token("subtract" if 1 in signs else "add")
    return [Token("what"), heading, first, undo, _label(HEADER, moved), first]


def _with_flow(text: str, tokens: list[Token], data: TableData) -> list[Token]:
    """Name the column of a statement that "spend" or "receive" means, and add up its rows."""
    flows = {n: [c for c in data.value_columns if is_headed(data, c, n)] for n in _FLOWS}
    rest = [t for t in tokens if t.kind not in ("sum", "by", "from", "to") or t.mention]
    verb = next((name for name, pattern in _FLOWS.items() if pattern.search(text)), "")
    if verb:
        rest = [token for token in rest if token.text not in _FLOW_WORDS]
    is_plain = has(rest[:1], "how_much") or (verb and has(rest[:1], "what"))
    if not (is_plain and all(t.mention for t in rest[1:]) and data.periods) or data.item_columns:
        return tokens
    rows = [m for m in mentions(rest) if m.axis != HEADER]
    names = [token for token in rest if token.mention and token.mention.axis not in data.periods]
    names = [token for token in names if not _named_columns([token])]
    columns = _named_columns(rest) or flows.get(verb, [])
    if not columns and verb == "outgoing" and names:
        columns = [c for c in data.value_columns if is_headed(data, c, "amount")]
    elif not any(columns == each for each in flows.values()):
        return tokens
    if len(columns) != 1 or len({m.axis for m in rows}) < len(rows):
        return tokens
    values = {row: value for row in data.body if (value := data.value(row, columns[0]))}
    for name in names:
        _check_whole_group(name, values, data)
    selected = set(data.body).intersection(*(m.indices for m in rows))
    if len({value > 0 for row, value in values.items() if row in selected}) > 1:
        raise UnsupportedQuery  # payments and refunds
    operation = [Token("sum", "sum")] * (len(selected) > 1)
    labels = [token for token in rest[1:] if not _named_columns([token])]
    return [rest[0], *operation, _label(HEADER, columns), *labels]


def _check_whole_group(name: Token, rows: Iterable[int], data: TableData) -> None:
    """Decline if "Aldi" names only the rows of that label, and there is "Aldi Local" too."""
    (mention,), words = mentions([name]), set(split_question(name.text))
    others = (data.labels[mention.axis][row] for row in rows if row not in mention.indices)
    if any(words <= set(split_question(label)) for label in others):
        raise UnsupportedQuery


def _with_times(text: str, tokens: list[Token], data: TableData) -> list[Token]:
    """Read "train" as a timetable's row, and "leave" or "arrive" as one of its columns."""
    if not (clocks := clock_columns(data)):
        return tokens
    if has(tokens, *POSITIONS) and not any(times == sorted(times) for times in clocks.values()):
        raise UnsupportedQuery  # the last train is not in the last row
    result = []
    for token in tokens:
        if token.mention and token.mention.axis >= 0:
            _check_direction(text, token.text, token.mention.axis, data)
        elif token.kind in ("caption", "unknown") and is_event(token.text):
            token = replace(token, kind="row")
        elif token.kind in ("caption", "unknown") and token.text in word_list("travel_verbs"):
            continue
        for name in ("departure", "arrival"):
            columns = [column for column in clocks if is_headed(data, column, name)]
            if token.text in word_list(f"{name}_verbs") and len(columns) == 1:
                token = Token("category", token.text, axis=columns[0])
        result.append(token)
    return result


def is_event(word: str) -> bool:
    """Return whether a noun may name the rows of a timetable, as "trains" does."""
    return not word_list("events").isdisjoint([word, word[:-1], word.removesuffix("es")])


def _check_direction(text: str, place: str, column: int, data: TableData) -> None:
    """Decline "the train from Hull" if Hull is its destination, and the reverse."""
    is_origin = re.search(rf"\b(?:from|leaves?|departs?) {re.escape(place)}\b", text)
    is_destination = re.search(rf"\b(?:to|for) {re.escape(place)}\b", text)
    if (is_origin and is_headed(data, column, "destination")) or (
        is_destination and is_headed(data, column, "origin")
    ):
        raise UnsupportedQuery
