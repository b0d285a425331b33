"""Rewrites a question's tokens to say what people leave unsaid about statements and timetables.

"How much did I spend at Aldi?" becomes "the sum of Paid out for Aldi".
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import date
from decimal import Decimal
from itertools import pairwise

from openvlharness.documents.table_query.columns import (
    clock_columns,
    is_headed,
    is_owed_per_invoice,
    is_statement,
    running_rows,
)
from openvlharness.documents.table_query.data import HEADER, TableData, word_list
from openvlharness.documents.table_query.grammar import UnsupportedQuery, has, mentions
from openvlharness.documents.table_query.mentions import Mention, split_question
from openvlharness.documents.table_query.tokens import POSITIONS, Token

_FLOWS = {
    "outgoing": re.compile(r"\bspen(?:d|t|ding)\b|(?<!was )(?<!were )\b(?:i|we) (?:pay|paid)\b"),
    "incoming": re.compile(r"\b(?:i|we) (?:receive|earn)"),
}
_FLOW_WORDS = ("spend", "spent", "spending", "pay", "paid", "earn", "earned", "money")
_CREDIT = re.compile(r"(?i)^\+|(?:^|\d ?)cr$|^(?:credit|deposit)$|\brefund")
_CARD_REPAYMENT = re.compile(r"(?i)^payment\b(?! to)|thank you|autopay")
_PLAN = re.compile(r"(?i)schedule|forecast|projection|amorti[sz]ation|\bplan\b")
_BOUNDS = ("before", "after", "since", "until", "between", "from", "to", "by")


def rewrite_question(question: str, tokens: list[Token], data: TableData) -> list[Token]:
    """Return the tokens with the rows, columns and operations that the question implies."""
    if data.is_chart:
        return tokens
    text = question.casefold()
    tokens = _with_date_range(text, _with_balance(tokens, data), data)
    return _with_times(text, _with_flow(text, tokens, data), data)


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
    opening = word_list("opening_words")
    if opening.intersection(split_question(data.headings[columns[0]])):
        # Each of its values comes before its row's amount.
        is_first = not words and any(opening.intersection(t.text.split()) for t in tokens)
        return [Token("what"), heading, first] if is_first else tokens
    if words <= word_list("closing_words") | word_list("current_words"):
        asked = {word for token in tokens for word in token.text.split()}
        is_closing = words <= word_list("closing_words") and asked & word_list("closing_words")
        if is_owed_per_invoice(data, columns[0]) or (
            not is_closing and _may_be_planned(data, columns[0])
        ):
            raise UnsupportedQuery
        return [Token("what"), heading, last]
    if not words <= opening:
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


def _may_be_planned(data: TableData, column: int) -> bool:
    """Return whether a running total's last row may lie ahead, as in a loan's schedule."""
    today = date.today()
    dates = (period for periods in data.periods.values() for period in periods.values())
    is_ahead = any((y or 0, m or 0, d or 0) > today.timetuple()[:3] for y, m, d in dates)
    is_loan = "bal" in data.headings[column].casefold() and not is_statement(data)
    return is_ahead or is_loan or bool(_PLAN.search(data.caption))


def _with_date_range(text: str, tokens: list[Token], data: TableData) -> list[Token]:
    """Read "by 5 March" as a statement's rows up to that day, and "from" as those from it on."""
    dates = [(at, m) for at, t in enumerate(tokens) if (m := t.mention) and m.axis in data.periods]
    if len(dates) != 1 or not is_statement(data):
        return tokens
    ((at, mention),) = dates
    periods = data.periods[mention.axis].values()
    if not has(tokens[:at][-1:], "by", "to", "from") or not all(month for _, month, _ in periods):
        return tokens
    is_start = tokens[at - 1].kind == "from"
    years = {year for year, _, _ in periods}
    # "The debit from 5 March" is that day's. Over New Year, a date may not say what is earlier.
    if len(years) > 1 or None in years or (is_start and not _flow_verb(text)):
        raise UnsupportedQuery
    rows = mention.indices | (mention.later if is_start else mention.earlier)
    return [*tokens[: at - 1], _label(mention.axis, rows, is_range=True), *tokens[at + 1 :]]


def _flow_verb(text: str) -> str:
    return next((name for name, pattern in _FLOWS.items() if pattern.search(text)), "")


def _with_flow(text: str, tokens: list[Token], data: TableData) -> list[Token]:
    """Name the column of a statement that "spend" or "receive" means, and add up its rows."""
    flows = {n: [c for c in data.value_columns if is_headed(data, c, n)] for n in _FLOWS}
    rest = [t for t in tokens if t.kind not in ("sum", "by", "from", "to") or t.mention]
    if verb := _flow_verb(text):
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
    for link, token in pairwise(tokens):
        if link.kind in _BOUNDS and token.mention and token.mention.axis in data.periods:
            raise UnsupportedQuery  # a range of dates that was not understood
    values = {row: value for row in data.body if (value := data.value(row, columns[0]))}
    for name in names:
        _check_whole_group(name, values, data)
    selected = set(data.body).intersection(*(m.indices for m in rows))
    if len({value > 0 for row, value in values.items() if row in selected}) > 1:
        raise UnsupportedQuery  # payments and refunds
    if columns not in flows.values() and not _is_spending(selected, values, data):
        raise UnsupportedQuery
    operation = [Token("sum", "sum")] * (len(selected) > 1)
    labels = [token for token in rest[1:] if not _named_columns([token])]
    return [rest[0], *operation, _label(HEADER, columns), *labels]


def _is_spending(rows: set[int], values: dict[int, Decimal], data: TableData) -> bool:
    """Return whether some rows of a column that has amounts both in and out are surely out."""
    if any(_CREDIT.search(text) for row in rows for text in data.texts[row]):
        return False
    names = data.labels[data.name_column]
    negative = [names[row] for row, value in values.items() if value < 0]
    positive = [names[row] for row, value in values.items() if value > 0]
    if any(values.get(row, 0) < 0 for row in rows):
        purchases = [name for name in negative if not _CARD_REPAYMENT.search(name)]
        return len(purchases) >= max(2, len(positive))
    # On a card's statement charges are positive, and a negative amount refunds one of them.
    return len(positive) > 2 * len(negative) and set(negative) <= set(positive)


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
    is_lookup = has(tokens, "when") and not has(tokens, *POSITIONS)
    result = []
    for token in tokens:
        if token.mention and token.mention.axis >= 0:
            _check_direction(text, token.text, token.mention.axis, data)
        elif token.kind in ("caption", "unknown") and is_event(token.text):
            if not (is_lookup or _has_event_rows(data, list(clocks))):
                raise UnsupportedQuery
            token = replace(token, kind="row")
        elif token.kind in ("caption", "unknown") and token.text in word_list("travel_verbs"):
            continue
        for name in ("departure", "arrival"):
            columns = [column for column in clocks if is_headed(data, column, name)]
            if token.text in word_list(f"{name}_verbs") and len(columns) == 1:
                token = Token("category", token.text, axis=columns[0])
        result.append(token)
    _check_time_order(result, clocks, data)
    return result


def _has_event_rows(data: TableData, clocks: list[int]) -> bool:
    """Return whether each row is one train. It may be a stop, with a column for each train."""
    names = ("departure", "arrival", "start_or_end")
    is_span = len(clocks) == 2 and all(any(is_headed(data, c, n) for n in names) for c in clocks)
    return (len(clocks) == 1 or is_span) and not is_headed(data, 0, "stop")


def _check_time_order(tokens: list[Token], clocks: dict[int, list[int]], data: TableData) -> None:
    """Decline "the first" and "after 11:00", which go by row, unless the times do too."""
    named = {token.axis for token in tokens if token.axis in clocks}
    in_order = {column for column, times in clocks.items() if times == sorted(times)}
    if has(tokens, *POSITIONS) and not {min(clocks), *named} <= in_order:
        raise UnsupportedQuery
    mentions_of_time = [mention for mention in mentions(tokens) if mention.axis in clocks]
    for link, token in pairwise(tokens):
        if link.kind in _BOUNDS and (time := token.mention) and time.axis in clocks:
            is_open = link.kind in ("by", "from", "to") and len(mentions_of_time) < 2
            is_asked = named <= {time.axis} and len(clocks[time.axis]) == len(data.body)
            if is_open or len(time.indices) > 1 or not is_asked or time.axis not in in_order:
                raise UnsupportedQuery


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
