"""Works out what a question about a table asks for: a value, a label, a count, or yes or no."""

from __future__ import annotations

import re
from dataclasses import replace
from decimal import Decimal

from openvlharness.documents.table_data import HEADER, SECTION, Axis, TableData
from openvlharness.documents.table_grammar import (
    AGGREGATES,
    OPERATIONS,
    Ask,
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
from openvlharness.documents.table_mentions import Mention, split_question, word_list
from openvlharness.documents.table_tokens import (
    CHANGES,
    COMPARISONS,
    GROUP_NOUNS,
    POSITIONS,
    RANKS,
    Token,
)

_QUESTION_WORDS = ("how_many", "how_much", "which", "when", "what")
_NOUNS = (*GROUP_NOUNS, "value", "percent", "people", "caption", "unknown")
_NOT_OPERANDS = ("who", *_QUESTION_WORDS, *_NOUNS, "represent", "whether", "popular", "any", "rank")
_YES_OR_NO = re.compile(r"(?i)(?:^|[,.;?] |\bthen )\W*(?:is|are|was|were|do|does|did|has|have)\b")


def parse_query(question: str, tokens: list[Token], data: TableData) -> TableQuery:
    """Parse one reading of a question. Raises `UnsupportedQuery` if it is not understood."""
    return _QuestionParser(question, tokens, data).parse()


class _QuestionParser:
    def __init__(self, question: str, tokens: list[Token], data: TableData) -> None:
        self.data, self.expressions = data, ExpressionParser(data)
        # "The year 2019" and "the Lighting category" say no more than their labels.
        self.tokens = [t for at, t in enumerate(tokens) if not self._is_apposition(tokens, at)]
        opening = _YES_OR_NO.search(question)
        self.is_yes_or_no = has(tokens, "whether") or bool(
            opening and (not opening.start() or not has(tokens, *_QUESTION_WORDS))
        )
        if has(self.tokens[:1], "who"):  # later on, it only starts a clause
            self.tokens[0] = replace(self.tokens[0], kind="which")
        at = index_of(self.tokens, _QUESTION_WORDS)
        if at is not None and has(self.tokens[at + 1 :][:1], "which"):  # "what is the name of"
            at += 1
        self.question = question.casefold()
        self.word = "what" if at is None else self.tokens[at].kind
        self.asked = self.tokens[0 if at is None else at + 1 :]
        """The tokens after the question word."""
        self.operands = [token for token in self.tokens if token.kind not in _NOT_OPERANDS]
        self.unknown = [token for token in self.tokens if token.kind == "unknown"]
        self.doubts: list[str] = []

    def _is_apposition(self, tokens: list[Token], at: int) -> bool:
        token = tokens[at]
        if has(tokens[max(0, at - 1) : at], "which", "how_many"):
            return False
        beside = mentions(tokens[max(0, at - 1) : at + 2])
        if token.axis is not None:
            return any(mention.axis == token.axis for mention in mentions(tokens))
        if token.kind == "period":
            return any(mention.axis in self.data.periods for mention in beside)
        if token.kind in ("color", "series"):
            return any(mention.by_color for mention in beside)
        return token.kind == "category" and bool(mentions(tokens[max(0, at - 1) : at]))

    def parse(self) -> TableQuery:
        kinds = " ".join(token.kind for token in self.tokens)
        # A second question, a second column of text, or an operand that is not in the table.
        if re.search(
            r"unsupported|and (what|which|how_m)|(category|label) and category\b(?! label)"
            r"|(label|max|min) (and|or|versus) (unknown ?)+$|\bunknown (and|or|versus) label",
            kinds,
        ):
            raise UnsupportedQuery
        if self.is_yes_or_no and re.search(r"number of (bar|line|colo|segment|row)", self.question):
            raise UnsupportedQuery
        query = self._yes_or_no() if self.is_yes_or_no else self._count() or self._open_question()
        if not self.data.is_chart:
            self.unknown += [t for t in self.tokens if self._is_foreign_noun(t, query)]
        if self.unknown:
            self.doubts.append(f"it does not say {' '.join(t.text for t in self.unknown)!r}")
        return replace(query, doubts=tuple(self.doubts))

    def _is_foreign_noun(self, token: Token, query: TableQuery) -> bool:
        """Return whether a noun, such as "country", is one that a printed table does not have."""
        if token.kind not in ("category", "people", "color", "period") or token.axis is not None:
            return False
        if token.kind == "period":
            return not self.data.periods
        is_named = self.data.headings[self.data.name_column].casefold() not in ("", "name")
        in_caption = token.text[:5] in self.data.caption.casefold()
        return not in_caption and (is_named or query.ask == "value" or token.kind == "color")

    def _noun(self) -> Token:
        """Return the first noun after the question word, which says what kind of answer is due."""
        for at, token in enumerate(self.asked):
            is_heading = any(m.axis == HEADER and not m.by_color for m in mentions([token]))
            # In "the most expensive item", the heading only describes the noun.
            describes = has(self.asked[:at], *RANKS) and has(self.asked[at + 1 :][:1], *GROUP_NOUNS)
            if at and token.kind in GROUP_NOUNS and has(self.asked[at + 1 :][:1], "value"):
                continue  # "the last year's value"
            if token.kind in (*_NOUNS, *OPERATIONS) or (is_heading and not describes):
                return token
        return Token("")

    def _axis(self, noun: Token) -> Axis:
        """Return the axis whose labels a noun stands for."""
        data, named = self.data, mentions(self.operands)
        if noun.axis is not None:
            return noun.axis
        if noun.kind == "period" or self.word == "when":
            if len(data.periods) == 1 or (data.is_chart and not data.periods):
                return next(iter(data.periods), 0)
            raise UnsupportedQuery
        axes = [mention.axis for mention in named]
        listed = [axis for axis in axes if axes.count(axis) > 1]
        if listed and not has(self.operands, *OPERATIONS, *COMPARISONS, "to"):
            return listed[0]  # "which is higher, A or B?"
        is_narrowed = has(self.operands, *RANKS, *POSITIONS, *COMPARISONS, "number")
        if not is_narrowed and (colored := [m.axis for m in named if m.by_color]):
            return colored[0]
        is_one_line = data.is_chart and 0 in data.periods and noun.kind in ("category", "series")
        if (
            (len(data.series) > 1 or (is_one_line and not is_narrowed))
            and data.has_like_columns
            and HEADER not in axes
        ):
            is_category = noun.kind != "" and noun.kind not in ("mark", "row") and 0 in data.periods
            if noun.kind in ("series", "color") or is_category or (axes and is_narrowed):
                return HEADER
        return data.name_column

    def _count(self) -> TableQuery | None:
        """Parse a count of rows, series or values. None if "how many" asks for a cell's value."""
        asked = [token for token in self.asked if token.kind not in ("size", "all", "sum")]
        if self.word == "what" and [token.text for token in asked[:1]] == ["number"]:
            asked = asked[1:]
            if (
                not has(asked[:1], *GROUP_NOUNS)
                or asked[0].text[:5] in self.data.caption.casefold()
            ):
                return None
        elif self.word != "how_many":
            return None
        labels = next((at for at, token in enumerate(asked) if token.kind != "label"), 0)
        noun = asked[labels] if has(asked[labels : labels + 1], *GROUP_NOUNS) else None
        noun = noun or (asked[0] if asked else Token(""))
        operands = [t for t in self.operands if t is not noun]
        operands = operands[1:] if has(operands[:1], "sum") and not mentions(operands) else operands
        operands = operands[:-1] if has(operands[-1:], "sum") else operands  # "in total"
        has_condition = has(operands, "number", *COMPARISONS, *CHANGES)
        rows = [m for m in mentions(operands) if m.axis != HEADER and not m.is_range]
        at = index_of(operands, COMPARISONS) or 0
        is_pair = has(operands[:at], *RANKS, *POSITIONS, *AGGREGATES) or any(
            mention in rows for mention in mentions(operands[:at])
        )
        if is_pair and not has(operands, "number") and noun.kind not in GROUP_NOUNS:
            return None  # "how many more in A than in B?"
        if noun.kind in ("mark", "value", "times") and (
            has_condition or noun.kind == "mark" or noun.text == "values"
        ):
            axis = self.data.name_column if has(operands, *OPERATIONS[6:], "sum") else None
        elif noun.kind in ("series", "color"):
            axis = self._color_axis(noun)
            if axis != HEADER and has(asked[1:2], "mark"):  # "how many colour bars"
                return TableQuery("count", self.expressions.parse(operands, axis))
            expression = self.expressions.parse(operands, axis)
            return TableQuery("count", expression, axis, counts_colors=noun.kind == "color")
        elif noun.kind in GROUP_NOUNS or (
            noun.kind in ("unknown", "caption") and has_condition and not rows
        ):
            is_loose = noun.kind != "row" and noun.axis is None and self.data.value_columns
            if rows and is_loose and not has_condition:
                return None  # "how many companies are in Germany?" may ask for a cell
            axis = self._axis(noun)
            if noun in self.unknown and self.data.is_chart:
                self.unknown.remove(noun)
        elif noun.kind in ("unknown", "caption") and not operands and self.data.is_chart:
            # "How many tensions are in the chart?"
            is_shown = re.search(r"chart|graph|shown|listed|represented|compared", self.question)
            if not is_shown or noun.text[:5] in self.data.table.unit.casefold():
                return None
            self.unknown = self.unknown[2:] if noun in self.unknown else self.unknown
            axis = self._axis(noun)
        else:
            return None
        by = self.data.name_column if axis is None else axis
        query = TableQuery("count", self._labels(operands, by), axis)
        # Rows are counted by their names only when the question says "different".
        return (
            query
            if noun.axis is not None or axis in (None, HEADER)
            else replace(query, axis=SECTION)
        )

    def _color_axis(self, noun: Token) -> Axis:
        if not self.data.is_chart:
            raise UnsupportedQuery
        return next(iter(self.data.colors)) if noun.kind == "color" else HEADER

    def _labels(self, operands: list[Token], axis: Axis) -> Expression:
        """Parse the description of some rows or columns, such as "with the same value"."""
        if any(token.text == "always" for token in operands):
            self.doubts.append("it may not hold throughout")
        if has(operands[-1:], "="):
            operands = [token for token in operands[:-1] if token.kind != "size"]
            if sum(mention.axis == HEADER for mention in mentions(operands)) != 2:
                return Calculation("repeated", (self.expressions.parse(operands),))
            operands = [Token("difference"), *operands, Token("number", number=Decimal(0))]
        if has(operands, "increase", "decrease") and not has(operands, "number", *RANKS):
            operands = [*operands, Token(">"), Token("number", number=Decimal(0))]
        size, rank = index_of(operands, ["size"]), index_of(operands, RANKS)
        if size is not None and has(self.asked[:1], "size"):  # "which two are the largest?"
            if rank is not None:
                operands[rank] = replace(operands[rank], count=int(operands[size].number))
            operands = without(operands, size)
        return self.expressions.parse(operands, axis)

    def _open_question(self) -> TableQuery:
        noun, operands = self._noun(), self.operands
        is_ranked = has(operands, *RANKS, *POSITIONS)
        is_direct = (
            bool(self.asked)
            and noun is self.asked[min(has(self.asked[:1], "size"), len(self.asked) - 1)]
        )
        if has(operands, "increase") and has(operands, "decrease"):
            return self._direction()
        if has(self.tokens, "rank") and not is_ranked:
            return TableQuery("rank", self.expressions.parse(operands))
        if noun.kind == "color" and self.data.is_chart:
            axis = self._color_axis(noun)
            return TableQuery("color", self._labels(operands, axis), axis)
        is_number = noun.kind in ("value", "percent", "people") or (
            noun.kind == "label" and self.word != "which" and not has(operands, "or")
        )
        is_equated = bool(re.search(r"which (is|was) the", self.question))
        asks_label = (
            self.word == "when"
            or (self.word == "which" and not (is_number and (is_direct or is_equated)))
            or (self.word == "what" and noun.kind in ("category", "period", "row"))
            or (self.word == "what" and is_direct and noun.kind in ("series", "mark"))
            or (has(self.tokens, "popular") and not is_number)
            or (has(operands, "or") and is_ranked)
        )
        colors = [mention for mention in mentions(operands) if mention.by_color]
        content = [token for token in operands if token.kind not in ("by", "mean", "comma")]
        is_legend = bool(colors) and len(content) == 1
        is_legend &= not is_number or (has(self.tokens, "represent") and len(self.data.series) > 1)
        if is_legend and has(self.tokens[-1:], "mean"):  # "what does blue mean?"
            self.operands, noun = content, Token("")
        is_legend = is_legend and not has(self.operands, "mean")
        if is_legend and (noun.kind != "mark" or has(self.tokens, "represent")):
            asks_label = True
        if asks_label:
            return self._label_question(
                noun if is_direct or noun.kind in GROUP_NOUNS else Token("")
            )
        if self.data.is_chart and is_ranked and not has(operands, *OPERATIONS) and not is_number:
            is_measure = noun.kind == "caption" and noun.text in split_question(
                self.data.table.unit
            )
            is_measure |= 0 in self.data.periods and not has(self.tokens, "represent")
            if self.word == "what" and not is_measure and not has(operands, *COMPARISONS, "and"):
                query = self._label_question(Token(""))
                is_label = has(self.tokens, "represent") or (
                    has(operands, *POSITIONS) and noun.kind == "mark"
                )
                return query if is_label else replace(query, ask="label_and_value")
        return self._value_question()

    def _label_question(self, noun: Token) -> TableQuery:
        axis, operands = self._axis(noun), self.operands
        if noun in self.unknown and self.data.is_chart:
            self.unknown.remove(noun)
        is_narrowed = has(operands, "number", "factor", *RANKS, *POSITIONS, *COMPARISONS, *CHANGES)
        named = [m for m in mentions(operands) if not m.by_color and not m.negated]
        is_given = any(mention.axis == axis for mention in named)
        is_bare = (
            not mentions(operands) and not has(self.tokens, "all") and not noun.text.endswith("s")
        )
        is_elsewhere = axis != HEADER and named and all(m.axis == HEADER for m in named)
        if not is_narrowed and (is_given or is_bare or is_elsewhere or has(operands, *OPERATIONS)):
            raise UnsupportedQuery
        if not is_narrowed and self.data.is_chart and named:
            raise UnsupportedQuery
        return TableQuery("label", self._labels(operands, axis), axis)

    def _value_question(self) -> TableQuery:
        operands = self._with_quantity_column(self.operands)
        if has(operands[-1:], "="):  # "A minus B equals what?"
            operands = operands[:-1]
        named = [i for m in mentions(operands) if m.axis == HEADER for i in m.indices]
        percents = [token for token in self.tokens if token.kind == "percent"]
        is_relative = bool(percents) and not self.data.is_percent(named or self.data.series)
        at = index_of(operands, ("<", ">"))
        if self.word != "what" and at is not None and not has(operands[at + 1 :][:1], "number"):
            # "How much more is A than B?", and "how many times more?"
            operation = "ratio" if has(operands, "times") else "excess"
            sides = [
                [t for t in s if t.kind != "times"] for s in (operands[:at], operands[at + 1 :])
            ]
            left, right = map(self.expressions.parse, self.expressions.share(sides))
            pair = (left, right) if operands[at].kind == ">" else (right, left)
            excess = Calculation(operation, pair)
            return TableQuery(
                "value", Calculation("percent", (excess, right)) if is_relative else excess
            )
        if has(operands, "or") and not has(operands, *OPERATIONS) and self.data.is_chart:
            operands = [Token("sum"), *operands]  # "what percent say good or very good?"
        total = index_of(operands, ["sum", "all"])
        if is_relative and total is not None:
            operands = without(operands, total)
        expression = self.expressions.parse(operands)
        if isinstance(expression, Decimal):
            raise UnsupportedQuery
        if isinstance(expression, RowFilter) and expression.key is None and self.word != "what":
            raise UnsupportedQuery  # "how many people waited above 11 minutes?"
        is_change = isinstance(expression, Calculation) and expression.operation in CHANGES
        if isinstance(expression, Calculation) and is_change and is_relative:
            expression = replace(expression, operation=f"percent {expression.operation}")
        elif is_relative and (total is not None or self.data.table.kind == "pie"):
            expression = Calculation("share", (expression,))
        elif is_relative:
            self.doubts.append("its numbers may not be percentages")
        return TableQuery("value", expression)

    def _with_quantity_column(self, operands: list[Token]) -> list[Token]:
        """Add the column that "how many" asks for in a printed table, such as "Qty"."""
        data = self.data
        if data.is_chart or self.word != "how_many" or has(operands, "times"):
            return operands
        if any(mention.axis == HEADER for mention in mentions(operands)):
            return operands
        columns = frozenset(
            column
            for column in data.value_columns
            if set(split_question(data.headings[column])) <= word_list("quantity_headings")
            and data.headings[column]
        )
        if not columns:
            if not has(self.asked[:1], "caption"):
                raise UnsupportedQuery
            return operands
        counted = self.asked[:1]
        self.tokens = [token for token in self.tokens if token not in counted]
        self.unknown = [
            t
            for t in self.unknown
            if t not in counted and t.text not in word_list("quantity_verbs")
        ]
        return [Token("label", mention=Mention(HEADER, columns)), *operands]

    def _direction(self) -> TableQuery:
        rest = [token for token in self.operands if token.kind not in (*CHANGES, "or")]
        words = {token.kind: token.text for token in self.operands}
        change = self.expressions.parse([Token("change"), *rest])
        return TableQuery("direction", change, directions=(words["increase"], words["decrease"]))

    def _yes_or_no(self) -> TableQuery:
        operands, parser = self.operands, self.expressions
        if has(operands, "or"):
            self.word = "which"
            return self._open_question()
        if has(operands[:1], "number") and not has(operands, *COMPARISONS):
            operands = [*operands[1:], operands[0]]  # "is 45 the highest value?"
        if has(operands, *CHANGES) and not has(operands, "number", *COMPARISONS, *RANKS):
            if not any(mention.axis in self.data.periods for mention in mentions(operands)):
                self.doubts.append("only its first and last values were compared")
            comparison = "!=" if has(operands, "change") else ">"
            operands = [*operands, Token(comparison), Token("number", number=Decimal(0))]
        if not has(operands, *COMPARISONS):
            # "Is A greater that B?"
            inner = [t for t in operands[1:-1] if re.fullmatch(r"more|less|\w+er", t.text)]
            than = {t: Token(">" if t.kind == "max" else "<") for t in inner if t.kind in RANKS}
            operands = with_comparisons([than.get(token, token) for token in operands])
        places = [at for at, token in enumerate(operands) if token.kind in COMPARISONS]
        if not places:
            return self._identity()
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
        ask: Ask = "any" if has(self.tokens, "any") else "all"
        is_quantified = has(self.tokens, "any", "all")
        if not is_quantified:
            left, right = (Calculation("single", (side,)) for side in (left, right))
        return TableQuery(ask, RowFilter(left, operands[at].kind, right))

    def _identity(self) -> TableQuery:
        """Parse "is A the highest?" and "does blue stand for A?"."""
        operands = self.operands
        labels = [at for at, token in enumerate(operands) if token.mention]
        if not labels or has(operands, "not", "and"):
            raise UnsupportedQuery
        rows = [at for at in labels if mentions([operands[at]])[0].axis != HEADER]
        colors = [at for at in labels if mentions([operands[at]])[0].by_color]
        rows = colors if has(self.tokens, "color") and colors else rows
        at = (rows or labels)[0 if has(operands, *RANKS, *POSITIONS) else -1]
        (expected,) = mentions([operands[at]])
        is_both = expected.axis != HEADER and len(rows) < len(labels)
        if is_both and self.data.has_like_columns and len(self.data.series) > 1:
            self.doubts.append("it may be compared along its row or its column")
        rest = self.expressions.parse(without(operands, at), expected.axis)
        return TableQuery("is", rest, expected.axis, expected)
