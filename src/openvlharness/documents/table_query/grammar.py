"""Parses the tokens of a question about a table into a typed query.

The grammar is compositional. A selection picks cells, a filter, a rank or a position narrows them,
and an operation combines them, so each may be the operand of another. Inside a selection the order
of the words does not matter, which is what lets careless grammar through.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Literal

from openvlharness.documents.table_query.data import HEADER, Axis, TableData
from openvlharness.documents.table_query.mentions import Mention
from openvlharness.documents.table_query.tokens import CHANGES, COMPARISONS, POSITIONS, RANKS, Token

AGGREGATES = ("sum", "mean", "median", "mode", "range", "product")
BINARY = ("difference", "subtract", "ratio", "divide")
OPERATIONS = (*AGGREGATES, *BINARY, *CHANGES, "add", "multiply")
_INFIX = {"add": "sum", "subtract": "subtract", "divide": "ratio", "multiply": "product"}
_INFIX |= {"times": "product"}
_SEPARATORS = ("and", "versus", "to", "from", "by", "comma")
_LINKS = (*_SEPARATORS, "or", "between", "all", "each")
_CONTENT = ("label", "number", "other", "all", *RANKS, *POSITIONS, *AGGREGATES)


class UnsupportedQuery(Exception):
    """The question cannot be parsed, or does not fit the table."""


@dataclass(frozen=True)
class Selection:
    """The cells in the rows and columns that are named, and in all others where none is."""

    mentions: tuple[Mention, ...] = ()
    size: int | None = None
    """How many rows or columns the question says there are, as in "the two lines"."""
    others: bool = False
    """Whether it leaves out the cells that the query has already used, as in "the other bars"."""


@dataclass(frozen=True)
class RowFilter:
    """The values that meet a condition, or whose row does in the column `key`."""

    source: Expression
    comparison: str
    bound: Expression
    key: int | None = None


@dataclass(frozen=True)
class Pick:
    """The values at a rank or a position: `count` of them, starting at the `nth`."""

    source: Expression
    order: str
    """One of `RANKS` or `POSITIONS`."""
    nth: int = 1
    count: int = 1
    key: int | None = None
    each_column: bool = False


@dataclass(frozen=True)
class Calculation:
    """An operation on the values of its operands: on all at once, or for each label of `by`."""

    operation: str
    operands: tuple[Expression, ...]
    by: Axis | None = None

    @property
    def is_ratio(self) -> bool:
        """Whether its result is a ratio or a percentage, and so not in the cells' unit."""
        return self.operation in ("ratio", "share") or "percent" in self.operation


Expression = Selection | RowFilter | Pick | Calculation | Decimal
Ask = Literal[
    "value", "label", "label_and_value", "color", "count", "rank", "direction", "all", "any", "is"
]


@dataclass(frozen=True)
class TableQuery:
    """What a question asks of a table."""

    ask: Ask
    """What to say of the expression's result. "all" and "any" ask whether a filter holds for all
    or any of its values, and "is" whether the result has the label `expected`."""
    expression: Expression
    axis: Axis | None = None
    """The axis whose labels are given or counted."""
    expected: Mention | None = None
    counted: Literal["values", "rows", "labels", "colors"] = "values"
    directions: tuple[str, ...] = ()
    """The question's own words for an increase and a decrease."""
    doubts: tuple[str, ...] = ()
    """Why the query may not be what was asked."""
    assumed_noun: str = ""
    """What the question calls the rows, such as "trains", if the table does not say so."""


def index_of(tokens: list[Token], kinds: Collection[str]) -> int | None:
    return next((at for at, token in enumerate(tokens) if token.kind in kinds), None)


def has(tokens: list[Token], *kinds: str) -> bool:
    return index_of(tokens, kinds) is not None


def without(tokens: list[Token], *indices: int) -> list[Token]:
    return [token for at, token in enumerate(tokens) if at not in indices]


def mentions(tokens: list[Token]) -> list[Mention]:
    return [token.mention for token in tokens if token.mention]


class ExpressionParser:
    """Parses the part of a question that describes some values. Its nouns are already removed."""

    def __init__(self, data: TableData) -> None:
        self.data = data

    def parse(self, tokens: list[Token], by: Axis | None = None) -> Expression:
        """Parse an expression. With `by`, operations are done for each label of that axis."""
        content = [token for token in tokens if token.kind not in _LINKS]
        if [token.kind for token in content] == ["number"] and by is None:
            return content[0].number
        if by is None and (infix := self._infix(tokens)):
            return infix
        if by is None and content and content[0].kind == "factor":
            if len(content) == 1:  # "over half" does not say of what
                raise UnsupportedQuery
            rest = self.parse(without(tokens, tokens.index(content[0])))
            return Calculation("product", (rest, content[0].number))
        operation = index_of(tokens, OPERATIONS)
        if by is None and operation is not None and not has(tokens[:operation], *COMPARISONS):
            ranks = [t for t in tokens[:operation] if t.kind in RANKS]
            if len(ranks) != 1 or ranks[0].count > 1:
                return self._calculation(tokens, operation, None)
            by = self._free_axis(tokens)  # "the largest difference"
        return self._narrowed(with_comparisons(tokens), by)

    def _free_axis(self, tokens: list[Token]) -> Axis:
        times = [axis for axis in self.data.periods if has(tokens, *CHANGES)]
        return times[0] if times else self.data.name_column

    def _narrowed(self, tokens: list[Token], by: Axis | None) -> Expression:
        """Parse the outermost of a rank, a position, a condition and an operation."""
        conditions = [at for at, token in enumerate(tokens) if token.kind in COMPARISONS]
        # What follows a comparison is its bound, unless that is a number.
        bounds = [at for at in conditions if not has(tokens[at + 1 : at + 2], "number")]
        own = tokens[: min(bounds, default=len(tokens))]
        picks = [at for at, token in enumerate(own) if token.kind in (*RANKS, *POSITIONS)]
        if len(picks) > 1 and has(own[picks[0] : picks[1]], "and", "or"):
            raise UnsupportedQuery
        size, shape = index_of(own, ["size"]), (len(self.data.body), len(self.data.series))
        if size is not None and len(picks) == 1 and tokens[size].number not in shape:
            # "The three countries with the lowest values"
            pick = replace(tokens[picks[0]], count=int(tokens[size].number))
            tokens = [pick if at == picks[0] else token for at, token in enumerate(tokens)]
            return self._narrowed(without(tokens, size), by)
        picks.sort(key=lambda at: (tokens[at].count > 1, tokens[at].kind in POSITIONS))
        operation = index_of(tokens, OPERATIONS)
        # "The highest below 50" filters first. "The first three above 50" picks first, and so
        # does "the line whose peak is above 50".
        each_column = by == HEADER and has(tokens, "each")
        if by == HEADER and picks and conditions and len(self.data.texts) > 1:
            tokens, each_column = [*tokens, Token("each")], False
        is_inner = bool(picks) and (tokens[picks[0]].count > 1 or has(tokens, "each"))
        if picks and not (is_inner and (conditions or operation is not None)):
            pick = tokens[picks[0]]
            key, rest = self._key(tokens, picks[0], 1, prefer_after=True)
            source = self._narrowed(rest, by)
            return Pick(source, pick.kind, int(pick.number), pick.count, key, each_column)
        if conditions:
            at = min(bounds, default=conditions[-1])
            if not bounds:
                key, rest = self._key(tokens, at, 2, prefer_after=False)
                source = self._narrowed(rest, by)
                return RowFilter(source, tokens[at].kind, tokens[at + 1].number, key)
            if not has(tokens[at + 1 :], *_CONTENT):
                raise UnsupportedQuery
            left, right = self.share([tokens[:at], tokens[at + 1 :]], by)
            return RowFilter(self._narrowed(left, by), tokens[at].kind, self.parse(right))
        if operation is not None:
            return self._calculation(tokens, operation, by)
        return self._selection(tokens)

    def _key(
        self, tokens: list[Token], at: int, size: int, prefer_after: bool
    ) -> tuple[int | None, list[Token]]:
        """Remove a rank or a condition, and its column if that is not the one asked for."""
        removed = list(range(at, at + size))
        columns = [i for i, t in enumerate(tokens) if t.mention and t.mention.axis == HEADER]
        is_list = len(columns) > 1 and has(tokens[columns[0] : columns[1]], "and", "or", "comma")
        is_list = is_list and not has(tokens[columns[0] : columns[1]], *COMPARISONS)
        if len(columns) > 1 and not is_list and not has(tokens, *OPERATIONS):
            centre = at + (size - 1) / 2 + (0.1 if prefer_after else -0.1)
            nearest = min(columns, key=lambda index: abs(index - centre))
            (mention,) = mentions([tokens[nearest]])
            if nearest != columns[0] and len(mention.indices) == 1:
                return min(mention.indices), without(tokens, nearest, *removed)
        return None, without(tokens, *removed)

    def _infix(self, tokens: list[Token]) -> Expression | None:
        """Parse "A plus B" or "add A and B, and divide by 2", from left to right."""
        for at in range(len(tokens) - 1, 0, -1):
            left, right = tokens[:at], tokens[at + 1 :]
            has_operands = has(left, "label", "number", *RANKS) and has(right, *_CONTENT)
            if tokens[at].kind in _INFIX and has_operands:
                operands = [self.parse(side) for side in self.share([left, right])]
                if tokens[at].kind == "subtract" and right[0].kind == "from":
                    operands.reverse()
                return Calculation(_INFIX[tokens[at].kind], tuple(operands))
        return None

    def _calculation(self, tokens: list[Token], at: int, by: Axis | None) -> Expression:
        if tokens[at].kind == "sum" and has(tokens[at + 1 :][:1], "mean"):  # "the total average"
            tokens = without(tokens, at)
        operation = _INFIX.get(tokens[at].kind, tokens[at].kind)
        before, after = tokens[:at], tokens[at + 1 :]
        rest = after + self._ranges(before) if has(after, *_CONTENT) else before + after
        if operation == "sum":  # "the total sum", "add A and B together"
            rest = [token for token in rest if token.kind not in ("sum", "add")]
        elif operation in AGGREGATES:  # "the average of all bars combined"
            rest = [token for token in rest if token.text not in ("total", "combined", "together")]
        if operation in AGGREGATES and has(rest, *BINARY) and has(rest, *RANKS):
            raise UnsupportedQuery  # "the sum of the least and the greatest difference"
        if operation in CHANGES and self.data.periods:
            return Calculation(operation, (self._over_time(rest),), by)
        if operation in AGGREGATES:
            parts = self._list(self._ranges(rest))
        else:
            parts = self.split(rest, operation)
            if operation == "subtract" and has(rest, "from"):
                parts.reverse()
        return Calculation(operation, tuple(self.parse(part) for part in self.share(parts)), by)

    def _over_time(self, tokens: list[Token]) -> Expression:
        """Parse what changes. A change in one year is from the year before."""
        tokens = self._ranges([token for token in tokens if token.kind != "previous"])
        times = [m for m in mentions(tokens) if m.axis in self.data.periods]
        if len(times) == 1 and len(times[0].indices) == 1 and times[0].earlier:
            order = self.data.in_time_order(times[0].axis)
            previous = [index for index in order if index in times[0].earlier][-1]
            both = replace(times[0], indices=times[0].indices | {previous})
            tokens = [replace(t, mention=both) if t.mention == times[0] else t for t in tokens]
        return self._selection(tokens)

    def _list(self, tokens: list[Token]) -> list[list[Token]]:
        """Split the operands of a sum. "A and B in 2010 and 2011" stays one selection."""
        parts: list[list[Token]] = [[]]
        for token in tokens:
            if token.kind in ("and", "comma", "to", "by") and has(parts[-1], *_CONTENT):
                parts.append([])
            else:
                parts[-1].append(token)
        parts = [part for part in parts if has(part, *_CONTENT)]
        axes = {frozenset(mention.axis for mention in mentions(part)) for part in parts}
        are_pairs = len(axes) == 1 and len(min(axes)) > 1
        is_list = are_pairs or has(tokens, "number", *RANKS, *POSITIONS, *OPERATIONS)
        is_one = has(tokens, "not", *COMPARISONS) or len(parts) < 2
        return parts if is_list and not is_one else [tokens]

    def split(self, tokens: list[Token], operation: str) -> list[list[Token]]:
        """Split the two sides of a difference or a ratio, unless one phrase names both."""

        def preference(at: int) -> tuple[bool | int, ...]:
            kinds = [token.kind for token in tokens[max(0, at - 2) : at + 2]]
            in_range = kinds[0] in ("from", "between") and kinds[1::2] == ["label", "label"]
            link = tokens[at].kind
            is_usual = (link == "and") == (operation == "difference")
            is_nested = has(tokens[:at], *OPERATIONS)
            opens = tokens[at + 1].kind in OPERATIONS
            is_link = link != "comma" and (link != "from" or operation == "subtract")
            return opens, is_link, not in_range or at == 2, is_usual, at if is_nested else -at

        places = [
            at
            for at, token in enumerate(tokens)
            if token.kind in _SEPARATORS
            and has(tokens[:at], *_CONTENT)
            and has(tokens[at + 1 :], *_CONTENT)
        ]
        if not places:
            return [tokens]
        at = max(places, key=preference)
        return [tokens[:at], tokens[at + 1 :]]

    def share(self, parts: list[list[Token]], by: Axis | None = None) -> list[list[Token]]:
        """Give each part what only another says: in "men and women in 2019", both are in 2019."""
        parts = [self._ranges(part) for part in parts]
        shared = []
        for part in parts:
            own = {mention.axis for mention in mentions(part)}
            is_number = [t.kind for t in part if t.kind not in _LINKS] == ["number"]
            borrowed: list[Token] = []
            for other in [] if is_number else [other for other in parts if other is not part]:
                axes = [mention.axis for mention in mentions(other)]
                is_picked = has(other, *RANKS, *POSITIONS, *OPERATIONS)
                for token in other:
                    axis = token.mention.axis if token.mention else None
                    if axis is None or axis in own or axis == by or axes.count(axis) > 1:
                        continue
                    if own:
                        # A row is named in full, so it takes nothing from another row's name.
                        fits = (HEADER in own) != (axis == HEADER) or axis in self.data.periods
                        fits = fits and (is_picked or bool(own & set(axes)) or axis == HEADER)
                    elif is_picked:
                        fits = not has(part, "all")
                    else:
                        fits = len(axes) > 1 and (axis == HEADER or by == HEADER)
                        fits = fits or (axis == HEADER and has(part, *POSITIONS))
                    if fits and axis not in {mention.axis for mention in mentions(borrowed)}:
                        borrowed.append(token)
                # "The highest of A and B" when both are operands: "the sum of the highest A and B".
                ranks = [token for token in other if token.kind in (*RANKS, *POSITIONS)]
                if ranks and own == set(axes) == {HEADER} and len(part) == len(mentions(part)):
                    borrowed += ranks[:1] if len(self.data.texts) > 1 else []
            shared.append(part + borrowed)
        return shared

    def _ranges(self, tokens: list[Token]) -> list[Token]:
        """Replace "from A to B", "after A" and the like by one label."""
        result: list[Token] = []
        for token in tokens:
            kinds = [other.kind for other in result[-3:]]
            end = token.mention
            start = result[-2].mention if len(result) > 1 else None
            if end and start and start.axis == end.axis and not (start.is_range or start.by_color):
                is_time = end.axis in self.data.periods
                is_between = kinds == ["between", "label", "and"] and is_time
                if is_between or (kinds[-1] in ("to", "until") and (is_time or kinds[0] == "from")):
                    inside = (start.later & end.earlier) | (start.earlier & end.later)
                    span = Mention(end.axis, inside | start.indices | end.indices, is_range=True)
                    result[-2:] = [replace(token, mention=span)]
                    continue
            if end and kinds[-1:] in (["before"], ["after"], ["since"], ["until"]):
                indices = end.earlier if kinds[-1] in ("before", "until") else end.later
                indices |= end.indices if kinds[-1] in ("since", "until") else frozenset()
                result[-1] = replace(token, mention=Mention(end.axis, indices, is_range=True))
            else:
                result.append(token)
        return result

    def _selection(self, tokens: list[Token]) -> Selection:
        found: list[Mention] = []
        size, negated, is_listed = None, False, False
        for token in self._ranges(tokens):
            if token.mention:
                mention = replace(token.mention, negated=negated)
                last = next((m for m in reversed(found) if m.axis == mention.axis), None)
                is_same = last and (not is_listed or last.indices == mention.indices)
                if last and is_same and last.negated == negated and last.indices & mention.indices:
                    # Two words of one heading, or a colour with its label.
                    found.remove(last)
                    mention = replace(mention, indices=last.indices & mention.indices)
                elif last and last.negated == negated and not is_listed:
                    raise UnsupportedQuery
                elif negated and found and found[-1].negated and not is_listed:
                    mention, negated = token.mention, False
                found.append(mention)
                is_listed = False
            elif token.kind == "size":
                size = int(token.number)
            elif token.kind == "not":
                negated = True
            elif token.kind in _LINKS:
                is_listed |= token.kind in ("and", "or", "comma", "versus", "to")
            elif token.kind != "other":
                raise UnsupportedQuery
        if negated and not any(mention.negated for mention in found):
            raise UnsupportedQuery
        return Selection(tuple(found), size, has(tokens, "other"))


def with_comparisons(tokens: list[Token]) -> list[Token]:
    """Put "=" before each number or factor that has no comparison."""
    result: list[Token] = []
    for token in tokens:
        if token.kind in ("number", "factor") and not has(result[-1:], *COMPARISONS):
            if has(result[-1:], "from", "to") and has(result[-2:-1], *COMPARISONS):
                result.pop()  # "greater to 5"
            else:
                result.append(Token("="))
        result.append(token)
    return result
