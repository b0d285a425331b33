"""Works out what a question about a table asks for: a value, a label, a count, or yes or no."""

from __future__ import annotations

import re
from dataclasses import replace
from decimal import Decimal
from itertools import product

from openvlharness.documents.receipt_terms import asks_for_price, is_price_word
from openvlharness.documents.table_query.columns import clock_columns, is_additive
from openvlharness.documents.table_query.data import HEADER, Axis, TableData, word_list
from openvlharness.documents.table_query.grammar import (
    AGGREGATES,
    BINARY,
    OPERATIONS,
    Calculation,
    Expression,
    ExpressionParser,
    RowFilter,
    TableQuery,
    UnsupportedQuery,
    has,
    index_of,
    mentions,
    with_comparisons,
    without,
)
from openvlharness.documents.table_query.mentions import Mention
from openvlharness.documents.table_query.rewrites import is_event
from openvlharness.documents.table_query.tokens import (
    CHANGES,
    COMPARISONS,
    GROUP_NOUNS,
    POSITIONS,
    RANKS,
    Token,
    is_caption_word,
)

_QUESTION_WORDS = ("how_many", "how_much", "which", "when", "what")
_NUMBER_NOUNS = ("value", "percent", "people")
_OTHER_NOUNS = ("caption", "unknown")
_NOUNS = (*GROUP_NOUNS, *_NUMBER_NOUNS, *_OTHER_NOUNS)
_NOT_OPERANDS = ("who", *_QUESTION_WORDS, *_NOUNS, "represent", "whether", "popular", "any", "rank")
_PER_UNIT = ("each", "per")
_CONDITIONS = ("number", "factor", *COMPARISONS, *CHANGES)
_YES_OR_NO = re.compile(r"(?:^|[,.;?] |\bthen )\W*(?:is|are|was|were|do|does|did|has|have)\b")
# Sequences of token kinds: a second question, or an operand that is not in the table.
_UNSUPPORTED = re.compile(
    r"unsupported|and (what|which|how_m)|(label|max|min) (and|or|versus) (unknown ?)+$"
    r"|unknown (and|or|versus) label|(category|label) and category$"
)
_RATE = re.compile(r"\brates?\b", re.IGNORECASE)
_ONE_UNIT = re.compile(r"\b(?:an?|one|each|per)\b")
_WHOLE_LINE = re.compile(r"\b(?:total|pay|paid|spen[dt]|billed|owed?)\b")
_PRICE_OF_ONE = re.compile(r"\bprices?\b|\bdoes\b.* cost")
_ZERO = Token("number", number=Decimal(0))
_NO_NOUN = Token("")


class QuestionParser:
    """Parses one reading of a question. Raises `UnsupportedQuery` if it is not understood."""

    def __init__(self, question: str, tokens: list[Token], data: TableData) -> None:
        self.text, self.data, self.expressions = question.casefold(), data, ExpressionParser(data)
        self.tokens = [t for at, t in enumerate(tokens) if not self._is_apposition(tokens, at)]
        if self._is_price_lookup():  # there, "each" does not ask for several answers
            self.tokens = [token for token in self.tokens if token.text not in _PER_UNIT]
        if has(self.tokens[:1], "who"):  # later on, it only starts a clause
            self.tokens[0] = replace(self.tokens[0], kind="which")
        at = index_of(self.tokens, _QUESTION_WORDS)
        if at is not None and has(self.tokens[at + 1 :][:1], "which"):  # "what is the name of"
            at += 1
        self.word = Token("what") if at is None else self.tokens[at]
        self.asked = self.tokens[0 if at is None else at + 1 :]
        """The tokens after the question word."""
        self.operands = [token for token in self.tokens if token.kind not in _NOT_OPERANDS]
        self.accounted: list[Token] = []
        """Nouns that need not be printed, such as the "animal" of "which animal"."""
        self.doubts: list[str] = []
        nouns = (t for t in self.tokens if t.kind == "row" and is_event(t.text))
        self.assumed_noun = next((t.text for t in nouns if not is_caption_word(t.text, data)), "")

    def parse(self) -> TableQuery:
        if _UNSUPPORTED.search(" ".join(t.kind for t in self.tokens)) or self._lists_columns():
            raise UnsupportedQuery
        opening = _YES_OR_NO.search(self.text)
        is_open = has(self.tokens, *_QUESTION_WORDS)
        if has(self.tokens, "whether") or (opening and not (opening.start() and is_open)):
            query = self._yes_or_no()
        else:
            query = self._count() or self._open_question()
        foreign = [t.text for t in self.tokens if t not in self.accounted and self._is_foreign(t)]
        if foreign:
            self.doubts.append(f"it does not say {' '.join(foreign)!r}")
        if self._totals_rates():
            self.doubts.append("its numbers are rates or running totals, which do not add up")
        return replace(query, doubts=tuple(self.doubts), assumed_noun=self.assumed_noun)

    def _totals_rates(self) -> bool:
        """Return whether it asks for the "total" of a column that has none. A "sum" is literal."""
        named = mentions(self.operands)
        columns = [i for m in named if m.axis == HEADER for i in m.indices]
        is_one_row = sum(len(m.indices) for m in named if m.axis != HEADER) == 1
        is_total = any(t.kind == "sum" and "sum" not in t.text for t in self.operands)
        if not is_total or is_one_row or has(self.operands, "mean"):
            return False
        columns = columns or self.data.series * self.data.has_like_columns
        return not all(is_additive(self.data, column) for column in columns)

    def _is_apposition(self, tokens: list[Token], at: int) -> bool:
        """Return whether a noun says no more than its label, as in "the year 2019"."""
        token, before = tokens[at], tokens[max(0, at - 1) : at]
        beside = mentions(tokens[max(0, at - 1) : at + 2])
        if has(before, "which", "how_many"):
            return False
        if token.axis is not None:
            return any(mention.axis == token.axis for mention in mentions(tokens))
        if token.kind == "period":
            return any(mention.axis in self.data.periods for mention in beside)
        if token.kind in ("color", "series"):
            return any(mention.by_color for mention in beside)
        return token.kind == "category" and bool(mentions(before))

    def _is_price_lookup(self) -> bool:
        """Return whether it only names one line item, and asks what that costs."""
        words = [t for t in self.tokens if t.text not in _PER_UNIT and not is_price_word(t.text)]
        is_simple = [token.kind for token in words] in (["how_much", "label"], ["what", "label"])
        is_item = is_simple and not _is_heading(words[1]) and bool(self.data.item_columns)
        return is_item and asks_for_price(self.text)

    def _lists_columns(self) -> bool:
        """Return whether it asks for a column of text and another: "the city and the price"."""
        triples = zip(self.tokens, self.tokens[1:], self.tokens[2:], strict=False)
        return any(
            link.kind == "and"
            and (a.axis, b.axis) != (None, None)
            and all(t.axis is not None or _is_heading(t) for t in (a, b))
            for a, link, b in triples
        )

    def _is_foreign(self, token: Token) -> bool:
        """Return whether a word is not the table's. A chart's rows may be called anything."""
        if token.kind == "unknown" or self.data.is_chart or token.axis is not None:
            return token.kind == "unknown"
        if token.kind == "period":
            return not self.data.periods
        return token.kind in ("category", "people", "color") and not self._in_caption(token)

    def _in_caption(self, token: Token) -> bool:
        return token.text[:5] in self.data.caption.casefold()

    def _axis(self, noun: Token) -> Axis:
        """Return the axis whose labels a noun stands for."""
        data = self.data
        if data.is_chart or data.headings[data.name_column].casefold() in ("", "name"):
            self.accounted.append(noun)
        if self.word.kind == "when" or (noun.kind == "period" and noun.axis is None):
            clocks = list(clock_columns(data)) if self.word.kind == "when" else []
            times = clocks if clocks and "time" in self.word.text else [*data.periods, *clocks]
            named = [t.axis for t in self.tokens if t.axis is not None and t.axis in times]
            usual = [axis for axis in times if axis in data.periods] or times
            return _only(named or usual or [0] * data.is_chart)
        if self.word.text == "where" and noun.axis is None and not data.is_chart:
            return _only(data.columns_headed(word_list("place_headings")))
        if noun.axis is not None and not (self.word.text == "who" and noun.axis in data.periods):
            return noun.axis
        axes = [mention.axis for mention in mentions(self.operands)]
        listed = [axis for axis in axes if axes.count(axis) > 1]
        if listed and not has(self.operands, *OPERATIONS, *COMPARISONS, "to"):
            return listed[0]  # "which is higher, A or B?"
        is_narrowed = has(self.operands, *RANKS, *POSITIONS, *COMPARISONS, "number")
        colored = [mention.axis for mention in mentions(self.operands) if mention.by_color]
        if colored and not is_narrowed:
            return colored[0]
        # Where the rows are years, a country is a series.
        is_series = noun.kind in ("series", "color") or (
            0 in data.periods and noun.kind not in ("", "mark", "row")
        )
        has_series = len(data.series) > 1 or (data.is_chart and not is_narrowed)
        is_across = has_series and (is_series or (bool(axes) and is_narrowed))
        is_free = data.has_like_columns and HEADER not in axes
        return HEADER if is_across and is_free else data.name_column

    def _labels(self, operands: list[Token], axis: Axis) -> Expression:
        """Parse the description of some rows or columns, such as "with the same value"."""
        if any(token.text == "always" for token in operands):
            self.doubts.append("it may not hold throughout")
        if has(operands[-1:], "="):
            operands = [token for token in operands[:-1] if token.kind != "size"]
            if sum(map(_is_heading, operands)) != 2:
                return Calculation("repeated", (self.expressions.parse(operands),))
            operands = [Token("difference"), *operands, _ZERO]
        if has(operands, "increase", "decrease") and not has(operands, "number", *RANKS):
            operands = [*operands, Token(">"), _ZERO]
        size = index_of(operands, ["size"])
        if size is not None and has(self.asked[:1], "size"):  # "which two are the largest?"
            count, operands = int(operands[size].number), without(operands, size)
            operands = [replace(t, count=count) if t.kind in RANKS else t for t in operands]
        return self.expressions.parse(operands, axis)

    def _count(self) -> TableQuery | None:
        """Parse a count of rows, series or values. None if "how many" asks for a cell's value."""
        if (noun := self._counted_noun()) is None:
            return None
        operands = [token for token in self.operands if token is not noun]
        if has(operands[-1:], "sum"):  # "in total"
            operands.pop()
        if noun.kind in ("series", "color"):
            axis = self._color_axis() if noun.kind == "color" else HEADER
            is_bars = axis != HEADER and re.search(r"colou?r(ed)? bar", self.text)
            query = TableQuery("count", self.expressions.parse(operands, axis), axis)
            is_colors = noun.kind == "color" and not is_bars
            return replace(query, counted="colors" if is_colors else "labels")
        if noun.kind in ("mark", "value", "times"):
            expression = self._labels(operands, self.data.name_column)
            is_by_row = has(operands, "sum", *BINARY, *CHANGES)
            return TableQuery("count", expression, counted="rows" if is_by_row else "values")
        axis = self._axis(noun)
        is_distinct = axis == HEADER or noun.axis not in (None, *clock_columns(self.data))
        expression = self._labels(operands, axis)
        return TableQuery("count", expression, axis, counted="labels" if is_distinct else "rows")

    def _counted_noun(self) -> Token | None:
        """Return the noun of "how many bars" or "the number of years", if the table has such."""
        data, operands = self.data, self.operands
        asked = [token for token in self.asked if token.kind not in ("size", "all", "sum")]
        if self.word.kind == "what" and [token.text for token in asked[:1]] == ["number"]:
            asked = asked[1:]
            if not has(asked[:1], *GROUP_NOUNS) or self._in_caption(asked[0]):
                return None
        elif self.word.kind != "how_many" or not asked:
            return None
        head = next((token for token in asked if token.kind != "label"), _NO_NOUN)  # "blue bars"
        noun = head if head.kind in GROUP_NOUNS else asked[0]
        if re.search(r"how many (?:have|has|had|are|were)\b", self.text):
            noun = Token("row") if has(operands, *_CONDITIONS) else noun
        if noun.mention and self._counts_rows():  # "how many pilots?", "how many are lost?"
            return Token("row")
        rows = [m for m in mentions(operands) if m.axis != HEADER and not m.is_range]
        if re.search(r"how many (?:percent(?:age)? )?points? (?:more|less|\w+er)\b", self.text):
            return None  # a difference in percentage points, and no count of the chart's points
        if noun.kind in ("mark", "row", "series", "color") or noun.text == "values":
            return noun
        if has(operands, *_CONDITIONS):
            left = operands[: index_of(operands, COMPARISONS) or 0]
            is_one = has(left, *RANKS, *POSITIONS, *AGGREGATES) or set(rows) & set(mentions(left))
            if noun.kind in ("value", "times"):  # not "how many times more is A than B?"
                return None if is_one and not has(operands, "number") else noun
            is_group = noun.kind in GROUP_NOUNS or (noun.kind in _OTHER_NOUNS and not rows)
            return noun if is_group else None
        if noun.kind in _OTHER_NOUNS:  # "how many tensions are in the chart?"
            is_shown = re.search(r"chart|graph|shown|listed|represented|compared", self.text)
            is_measure = noun.text[:5] in data.table.unit.casefold()
            if noun.text.endswith("s") and self._counts_rows():
                self.accounted.append(noun)
                self.assumed_noun = noun.text
                return noun
            return noun if data.is_chart and is_shown and not (operands or is_measure) else None
        # "How many companies are in Germany?" may ask for a cell, unless each row is a company.
        is_roster = data.headings[data.name_column].casefold() == "name" and not (
            any(m.axis in (HEADER, data.name_column) for m in mentions(operands))
            or data.columns_headed(word_list("quantity_headings"))
        )
        if noun.axis is not None or (is_roster and noun.kind in ("category", "people")):
            return noun
        is_cell = rows or (mentions(operands) and (not data.is_chart or self._in_caption(noun)))
        return noun if noun.kind in GROUP_NOUNS and not is_cell else None

    def _counts_rows(self) -> bool:
        """Return whether "how many books are on loan?" counts rows: no cell can be that count."""
        data = self.data
        cells = (row[column] for row in data.texts for column in range(1, data.width))
        has_counts = any(re.fullmatch(r"[x×]? ?\d[\d,. ]*[a-z×]*", text) for text in cells)
        names_row = any(m.axis in (HEADER, data.name_column) for m in mentions(self.operands))
        return not (data.is_chart or has_counts or names_row)

    def _color_axis(self) -> Axis:
        return _only(list(self.data.colors) * self.data.is_chart)

    def _noun(self) -> Token:
        """Return the first noun after the question word, which says what kind of answer is due."""
        for at, token in enumerate(self.asked):
            following = self.asked[at + 1 :][:1]
            if at and token.kind in GROUP_NOUNS and has(following, "value"):
                continue  # "the last year's value"
            # In "the most expensive item", the heading only describes the noun.
            describes = has(self.asked[:at], *RANKS) and has(following, *GROUP_NOUNS)
            is_column = _is_heading(token) and not mentions([token])[0].by_color
            if token.kind in (*_NOUNS, *OPERATIONS) or (is_column and not describes):
                return token
        return _NO_NOUN

    def _open_question(self) -> TableQuery:
        noun, operands, word = self._noun(), self.operands, self.word.kind
        is_picked = has(operands, *RANKS, *POSITIONS)
        if has(operands, "increase") and has(operands, "decrease"):
            return self._direction()
        if has(self.tokens, "rank") and not is_picked:
            return TableQuery("rank", self.expressions.parse(operands))
        if noun.kind == "color":
            axis = self._color_axis()
            return TableQuery("color", self._labels(operands, axis), axis)
        is_direct = [noun] == [token for token in self.asked if token.kind != "size"][:1]
        is_number = noun.kind in _NUMBER_NOUNS or (noun.kind == "label" and word != "which")
        is_equated = is_direct or re.search(r"which (is|was) the", self.text)
        if (
            word == "when"
            or (word == "which" and not (is_number and is_equated))
            or (word == "what" and noun.kind in ("category", "period", "row"))
            or (word == "what" and is_direct and noun.kind in ("series", "mark"))
            or (has(self.tokens, "popular") and not is_number)
            or (has(operands, "or") and is_picked)
        ):
            return self._label_question(noun if is_direct or noun.kind in GROUP_NOUNS else _NO_NOUN)
        if legend := self._legend(noun):
            return legend
        is_simple = is_picked and not has(operands, "and", *OPERATIONS, *COMPARISONS)
        if self.data.is_chart and word == "what" and is_simple and not is_number:
            if has(self.tokens, "represent") or (has(operands, *POSITIONS) and noun.kind == "mark"):
                return self._label_question(_NO_NOUN)
            is_measure = noun.kind == "caption" and noun.text in self.data.table.unit.casefold()
            if not is_measure and 0 not in self.data.periods:  # "what is the largest slice?"
                return replace(self._label_question(_NO_NOUN), ask="label_and_value")
        return self._value_question()

    def _legend(self, noun: Token) -> TableQuery | None:
        """Parse "what does green stand for?" and "what does blue mean?"."""
        means = has(self.tokens[-1:], "mean")
        operands = self.operands[:-1] if means else self.operands
        content = [token for token in operands if token.kind not in ("by", "comma")]
        if len(content) != 1 or not (color := content[0].mention) or not color.by_color:
            return None
        represents = has(self.tokens, "represent")
        if noun.kind in _NUMBER_NOUNS and not (represents and len(self.data.series) > 1):
            return None
        if noun.kind == "mark" and not (represents or means):
            return None
        return TableQuery("label", self.expressions.parse(content), color.axis)

    def _label_question(self, noun: Token) -> TableQuery:
        axis, operands = self._axis(noun), self.operands
        if not has(operands, *_CONDITIONS, *RANKS, *POSITIONS):
            # Then it looks up a row's text, or lists every label.
            axes = {m.axis for m in mentions(operands) if not m.by_color and not m.negated}
            is_list = has(self.tokens, "all") or noun.text.endswith("s")
            is_lookup = axis not in axes and axes != {HEADER} and not (axes and self.data.is_chart)
            if has(operands, *OPERATIONS) or not (is_lookup if mentions(operands) else is_list):
                raise UnsupportedQuery
        return TableQuery("label", self._labels(operands, axis), axis)

    def _value_question(self) -> TableQuery:
        data = self.data
        self.operands = self._with_price_column(self._with_quantity_column(self.operands))
        operands = self.operands
        if has(operands[-1:], "="):  # "A minus B equals what?"
            operands = operands[:-1]
        rows = [i for m in mentions(operands) if m.axis != HEADER for i in m.indices]
        columns = [i for m in mentions(operands) if m.axis == HEADER for i in m.indices]
        columns = columns or data.series
        is_relative = has(self.tokens, "percent") and not data.is_percent(rows, columns)
        at = None if self.word.kind == "what" else index_of(operands, ("<", ">"))
        if at is not None and not has(operands[at + 1 :][:1], "number"):
            return TableQuery("value", self._excess(operands, at, is_relative))
        if has(operands, "or") and not has(operands, *OPERATIONS) and data.is_chart:
            operands = [Token("sum"), *operands]  # "what percent say good or very good?"
        if self._asks_for_all_series(operands):
            operands = [Token("sum"), *operands]
            if not (data.is_stacked and data.table.complete):
                self.doubts.append("the question may mean one of its series")
        total = index_of(operands, ["sum", "all"]) if is_relative else None
        expression = self.expressions.parse(operands if total is None else without(operands, total))
        is_bounded = isinstance(expression, RowFilter) and expression.key is None
        if isinstance(expression, Decimal) or (is_bounded and self.word.kind != "what"):
            raise UnsupportedQuery  # "how many people waited above 11 minutes?"
        if is_relative and isinstance(expression, Calculation) and expression.operation in CHANGES:
            expression = replace(expression, operation=f"percent {expression.operation}")
        elif is_relative and (total is not None or data.table.kind == "pie"):
            expression = Calculation("share", (expression,))
        elif is_relative:
            self.doubts.append("its numbers may not be percentages")
        is_ratio = isinstance(expression, Calculation) and expression.is_ratio
        if _RATE.search(self.text) and not (is_ratio or self._may_be_rates(rows, columns)):
            raise UnsupportedQuery  # the tax is not the tax rate
        return TableQuery("value", expression)

    def _asks_for_all_series(self, operands: list[Token]) -> bool:
        """Return whether it asks for a chart's measure in one category, and names no series."""
        data, named = self.data, mentions(operands)
        is_one_row = len(operands) == len(named) == 1 and named[0].axis != HEADER
        if not (data.is_chart and is_one_row and has(self.asked, "caption")):
            return False
        has_parts = len(data.series) > 1 and HEADER not in data.periods
        return has_parts and len(named[0].indices) == 1 and not data.is_percent([], data.series)

    def _may_be_rates(self, rows: list[int], columns: list[int]) -> bool:
        """Return whether the table speaks of rates, or the named cells are all percentages."""
        data = self.data
        filled = [c for c in columns if any(data.texts[r][c] for r in rows or data.body)]
        printed = [data.caption, *(data.headings[c] for c in filled)]
        printed += [text for row in data.texts for text in row]
        if data.is_chart or any(map(_RATE.search, printed)):
            return True
        cells = product(rows or data.body, columns)
        return all("%" in data.headings[c] + data.texts[r][c] for r, c in cells if data.texts[r][c])

    def _excess(self, operands: list[Token], at: int, is_relative: bool) -> Expression:
        """Parse "how much more is A than B?", and "how many times more?"."""
        sides = [
            [t for t in side if t.kind != "times"] for side in (operands[:at], operands[at + 1 :])
        ]
        left, right = map(self.expressions.parse, self.expressions.share(sides))
        pair = (left, right) if operands[at].kind == ">" else (right, left)
        excess = Calculation("ratio" if has(operands, "times") else "excess", pair)
        return Calculation("percent", (excess, right)) if is_relative else excess

    def _with_quantity_column(self, operands: list[Token]) -> list[Token]:
        """Add the column that "how many" asks for in a printed table, such as "Qty"."""
        is_named = any(map(_is_heading, operands)) or has(operands, "times")
        if self.data.is_chart or self.word.kind != "how_many" or is_named:
            return operands
        columns = frozenset(self.data.columns_headed(word_list("quantity_headings")))
        if not columns and has(self.asked[:1], "caption"):
            return operands
        self.accounted += [t for t in self.tokens if t.text in word_list("quantity_verbs")]
        if self.accounted or any(token.axis is not None for token in self.asked[1:]):
            self.accounted += self.asked[:1]  # the verb says what is counted
        return [Token("label", mention=Mention(HEADER, columns)), *operands]

    def _with_price_column(self, operands: list[Token]) -> list[Token]:
        """Name the column that says what some line items cost: their amount, or their unit price.

        Without such a column there is no answer, since the quantity is none.
        """
        columns = self.data.item_columns
        if not columns or not asks_for_price(self.text):
            return operands
        rest = [t for t in operands if not (_is_heading(t) and is_price_word(t.text))]
        is_lookup = all(t.kind in ("label", "and", "comma", "sum", "all") for t in rest)
        is_total = has(rest, "sum", "all")
        if not is_lookup or not (mentions(rest) or has(rest, "sum")) or any(map(_is_heading, rest)):
            return operands
        if _ONE_UNIT.search(self.text):
            parts = [] if is_total else ["unit_price", "price"]
        elif is_total or _WHOLE_LINE.search(self.text):
            parts = ["amount"]
        elif _PRICE_OF_ONE.search(self.text):
            parts = ["unit_price", "price", "amount"]
        else:
            parts = ["amount", "price", "unit_price"]
        chosen = frozenset([columns[part] for part in parts if part in columns][:1])
        self.accounted += [token for token in self.tokens if is_price_word(token.text)]
        return [*rest, Token("label", mention=Mention(HEADER, chosen))]

    def _direction(self) -> TableQuery:
        """Parse "did it rise or fall?"."""
        rest = [token for token in self.operands if token.kind not in (*CHANGES, "or")]
        words = {token.kind: token.text for token in self.operands}
        change = self.expressions.parse([Token("change"), *rest])
        return TableQuery("direction", change, directions=(words["increase"], words["decrease"]))

    def _yes_or_no(self) -> TableQuery:
        operands = self.operands
        if re.search(r"number of (bar|line|colo|segment|row)", self.text):
            raise UnsupportedQuery
        if has(operands, "or"):
            self.word = Token("which")
            return self._open_question()
        if has(operands[:1], "number") and not has(operands, *COMPARISONS):
            operands = [*operands[1:], operands[0]]  # "is 45 the highest value?"
        if has(operands, *CHANGES) and not has(operands, "number", *COMPARISONS, *RANKS):
            if not any(mention.axis in self.data.periods for mention in mentions(operands)):
                self.doubts.append("only its first and last values were compared")
            operands = [*operands, Token("!=" if has(operands, "change") else ">"), _ZERO]
        if not has(operands, *COMPARISONS):
            # "Is A greater the B?"
            inner = [t for t in operands[1:-1] if re.fullmatch(r"more|less|\w+er", t.text)]
            than = {t: Token(">" if t.kind == "max" else "<") for t in inner if t.kind in RANKS}
            operands = with_comparisons([than.get(token, token) for token in operands])
        return self._comparison(operands) if has(operands, *COMPARISONS) else self._identity()

    def _comparison(self, operands: list[Token]) -> TableQuery:
        parser = self.expressions
        places = [at for at, token in enumerate(operands) if token.kind in COMPARISONS]
        # "Is the sum of the bars above 20 greater than 100?" is split at its last comparison.
        at = places[-1] if has(operands[: places[0]], *AGGREGATES) else places[0]
        sides = [operands[:at], operands[at + 1 :]]
        if has(sides[1][:1], "number") and not has(sides[1], *OPERATIONS):
            sides = [sides[0] + sides[1][1:], sides[1][:1]]
        elif not sides[1] or not sides[0]:
            sides = parser.split(sides[0] + sides[1], "difference")  # "are A and B equal?"
        if len(sides) == 1 and operands[at].kind == "=":  # "are the two lowest the same?"
            spread = Calculation("range", (parser.parse(sides[0]),))
            return TableQuery("all", RowFilter(spread, "=", Decimal(0)))
        if len(sides) != 2 or (has(sides[0], *COMPARISONS) and not has(sides[0], *AGGREGATES)):
            raise UnsupportedQuery
        left, right = map(parser.parse, parser.share(sides))
        if not has(self.tokens, "any", "all"):
            left, right = (Calculation("single", (side,)) for side in (left, right))
        test = RowFilter(left, operands[at].kind, right)
        return TableQuery("any" if has(self.tokens, "any") else "all", test)

    def _identity(self) -> TableQuery:
        """Parse "is A the highest?" and "does blue stand for A?"."""
        operands, named = self.operands, mentions(self.operands)
        if not named or has(operands, "not", "and"):
            raise UnsupportedQuery
        colors = [mention for mention in named if mention.by_color and has(self.tokens, "color")]
        subjects = colors or [mention for mention in named if mention.axis != HEADER] or named
        expected = subjects[0 if has(operands, *RANKS, *POSITIONS) else -1]
        is_both = expected.axis != HEADER and any(map(_is_heading, operands))
        if is_both and self.data.has_like_columns and len(self.data.series) > 1:
            self.doubts.append("it may be compared along its row or its column")
        rest = [token for token in operands if token.mention is not expected]
        expression = self.expressions.parse(rest, expected.axis)
        return TableQuery("is", expression, expected.axis, expected)


def _is_heading(token: Token) -> bool:
    return token.mention is not None and token.mention.axis == HEADER


def _only(axes: list[Axis]) -> Axis:
    if len(set(axes)) != 1:
        raise UnsupportedQuery
    return axes[0]
