"""Runs a question on each table, and gives the result its text, basis and sources."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal

from openvlharness.base.numerals import GROUP_SPACES, format_decimal
from openvlharness.documents.table_query.columns import find_scale
from openvlharness.documents.table_query.continuations import join_tables
from openvlharness.documents.table_query.data import HEADER, TableData
from openvlharness.documents.table_query.evaluation import QueryEvaluator, TableValue
from openvlharness.documents.table_query.grammar import (
    Calculation,
    Pick,
    RowFilter,
    Selection,
    TableQuery,
    UnsupportedQuery,
    has,
)
from openvlharness.documents.table_query.questions import QuestionParser
from openvlharness.documents.table_query.rewrites import rewrite_question
from openvlharness.documents.table_query.tokens import RANKS, read_question
from openvlharness.media.document import DocumentPage
from openvlharness.trajectory.sources import Basis, DerivedAnswer

NAME_PART = re.compile(r"\b(?:first|last) name\b", re.IGNORECASE)
MAX_QUESTION_CHARS = 400
SCALED_NUMBER = re.compile(r"(?i)(?<!\bin )\b(?:thousand|[mb]illion)s?\b|\d ?(?:k|mn?|bn)\b")
MAX_SOURCES = 24
MAX_RELATIVE_TOLERANCE = Decimal("0.1")


def answer_from_tables(
    question: str, pages: Sequence[DocumentPage], page_count: int = 1
) -> DerivedAnswer | None:
    """Answer a question from the tables and charts of some pages of one file, or return None.

    A lookup is `quoted`, a computation `measured`, and an empty cell `not_found`. If the file is
    one chart, an answer that is in doubt is `unchecked`, and its explanation says why. So is one
    from a file's only table whose only doubt is what its rows are called.
    """
    if len(question) > MAX_QUESTION_CHARS:
        return None
    if (part := NAME_PART.search(question)) and part[0].lower() not in " ".join(
        page.text.lower() for page in pages
    ):
        return None  # not the first of the names
    tables = [TableData(joined) for joined in join_tables(pages, page_count) if joined.table.rows]
    is_alone = len(tables) == 1 and page_count == 1
    found = [result for data in tables if (result := _answer_from(question, data, is_alone))]
    best = [each for each in found if each.named_words == max(f.named_words for f in found)]
    # Tables that disagree are about different things, and the question does not say which.
    if len({each.answer.text for each in best}) != 1:
        return None
    answer = best[0].answer
    return answer if answer.basis != "unchecked" or (is_alone and best[0].is_fair_guess) else None


@dataclass(frozen=True)
class _TableAnswer:
    """One table's answer."""

    answer: DerivedAnswer
    named_words: int
    """How many of the question's words are the table's labels."""
    is_fair_guess: bool
    """Whether it is worth giving even if it is unchecked."""


def _answer_from(question: str, data: TableData, is_alone: bool) -> _TableAnswer | None:
    for tokens in read_question(question, data):
        labels = [token for token in tokens if token.mention or token.axis is not None]
        with suppress(UnsupportedQuery, ArithmeticError):
            tokens = rewrite_question(question, tokens, data)
            is_tied = labels or has(tokens, "caption", "label")
            if not (is_tied or (is_alone and (data.is_chart or has(tokens, "row", "category")))):
                continue
            query = QuestionParser(question, tokens, data).parse()
            if query.doubts and not is_alone:
                return None
            answer = (writer := _AnswerWriter(question, query, data)).answer()
            named_words = sum(len(token.text.split()) for token in labels)
            return _TableAnswer(answer, named_words, data.is_chart or not writer.doubts)
    return None


class _AnswerWriter:
    """Runs a query, and gives its result a text, a basis, sources and an explanation."""

    def __init__(self, question: str, query: TableQuery, data: TableData) -> None:
        is_scaled = data.scale > 1 and bool(SCALED_NUMBER.search(question))
        self.query, self.data = query, data
        self.evaluator = QueryEvaluator(data, has_scaled_number=is_scaled)
        self.values: list[TableValue] = []
        self.cells: list[tuple[int, int]] = []
        """The cells that hold the answer, if they are not those of `values`."""
        self.doubts = list(query.doubts)
        self.scale_note = ""

    def answer(self) -> DerivedAnswer:
        query, data, evaluator = self.query, self.data, self.evaluator
        text = self._text()
        cells = [*self.cells, *(cell for value in self.values for cell in value.cells)]
        cells = list(dict.fromkeys(cells or evaluator.used))[:MAX_SOURCES]
        self.doubts += evaluator.doubts
        if evaluator.has_scaled_number and not all(map(self._has_sure_scale, evaluator.used)):
            self.doubts.append("the caption's scale may not apply to these cells")
        if evaluator.needs_all_rows and not data.table.complete:
            self.doubts.append("some of it may not have been read")
        is_lookup = query.ask in ("value", "label") and not evaluator.steps
        is_printed = all(v.form == "cell" for v in self.values) and not text.startswith("about ")
        basis: Basis = "quoted" if is_lookup and is_printed else "measured"
        found = "; ".join(dict.fromkeys(value.description for value in self.values[:4]))
        steps = ", then ".join(evaluator.steps)
        found += "; …" * (len(self.values) > 4)
        if not data.is_chart and len(self.cells) == 1 and text not in found:
            found += f"; that row's {data.headings[self.cells[0][1]] or 'label'} is {text}"
        where = "chart" if data.is_chart else "table"
        explanation = (
            f"From the {where}: {': '.join(filter(None, [steps, found]))}.{self.scale_note}"
        )
        if not text:
            row, column = cells[0]
            # A chart's value may be drawn, and not have been read.
            if data.is_chart or row not in data.body:
                raise UnsupportedQuery
            name = data.texts[row][data.name_column]
            basis = "not_found"
            explanation = f"The table's cell for {name!r} under {data.headings[column]!r} is empty."
        doubts = list(self.doubts)
        if query.assumed_noun:  # not one of `self.doubts`, which rule out giving it as a guess
            doubts.append(f"it does not call its rows {query.assumed_noun!r}")
        if doubts:
            basis, explanation = "unchecked", f"{explanation} But {doubts[0]}."
        sources = tuple(data.source(row, column) for row, column in cells)
        return DerivedAnswer(text, basis, sources, explanation)

    def _text(self) -> str:
        query, evaluator = self.query, self.evaluator
        if query.ask in ("all", "any") and isinstance(query.expression, RowFilter):
            results = [holds for _, holds in evaluator.test(query.expression)]
            return "Yes" if (all if query.ask == "all" else any)(results) else "No"
        self.values = evaluator.evaluate(query.expression)
        if query.ask == "count":
            return str(self._count())
        if not self.values:
            raise UnsupportedQuery
        match query.ask:
            case "value":
                return self._value_text()
            case "label" | "color":
                return self._label_text()
            case "label_and_value":
                return f"{self._label_text()} ({self._value_text()})"
            case "is":
                return "Yes" if self._is_expected() else "No"
        if len(self.values) > 1:
            raise UnsupportedQuery
        value = self.values[0]
        if query.ask == "direction":
            return query.directions[value.value < 0] if value.value else "no change"
        if value.column is None or value.tolerance:
            raise UnsupportedQuery
        evaluator.needs_all_rows = True
        evaluator.steps.append("ranked from the highest")
        column = evaluator.numbers([evaluator.cell(row, value.column) for row in self.data.body])
        return str(1 + sum(other.value > value.value for other, _ in column))

    def _count(self) -> int:
        evaluator, axis, values = self.evaluator, self.query.axis, self.values
        evaluator.needs_all_rows = True
        if self.query.counted == "values":
            count = len(evaluator.numbers(values))
        elif self.query.counted == "colors":
            count = len(set(self._labels(colors=True)))
        elif self.query.counted == "rows" or axis is None:
            texts = self.data.texts
            count = len({v.row for v in values if any(texts[r][c] for r, c in v.cells)})
        elif axis == HEADER:
            count = len({value.column for value in values})
        else:
            count = len({evaluator.label(value, axis) for value in values} - {""})
        evaluator.steps.append(f"counted {count}")
        return count

    def _is_expected(self) -> bool:
        expected, data = self.query.expected, self.data
        assert expected is not None
        found = {value.column if expected.axis == HEADER else value.row for value in self.values}
        if found >= set(data.series if expected.axis == HEADER else data.body):
            raise UnsupportedQuery  # nothing was claimed
        if expected.axis >= 0 and not all(self._labels()):
            raise UnsupportedQuery
        return bool(found & expected.indices)

    def _labels(self, colors: bool = False) -> list[str]:
        axis = self.query.axis
        assert axis is not None
        labels = self.data.colors[axis] if colors else self.data.labels[axis]
        indices = [value.column if axis == HEADER else value.row for value in self.values]
        names = [labels[index] for index in dict.fromkeys(indices) if index is not None]
        if not names or (not all(names) and (self.data.is_chart or len(names) > 1)):
            raise UnsupportedQuery
        return list(dict.fromkeys(names))

    def _label_text(self) -> str:
        axis, expression = self.query.axis, self.query.expression
        if axis is not None and axis >= 0:
            self.cells = [(value.row, axis) for value in self.values if value.row is not None]
            is_ranked = isinstance(expression, Pick) and expression.order in RANKS
            repeats = Counter(self.data.labels[axis][row] for row in self.data.body).most_common(1)
            is_name = axis == self.data.name_column or axis in self.data.periods
            if is_ranked and self.values[0].form == "cell" and repeats[0][1] > 1 and not is_name:
                self.evaluator.doubts.append("the question may mean the sum for each")
        if isinstance(expression, Selection) and axis == HEADER:
            self.evaluator.needs_all_rows &= not expression.mentions
            self.values = list({value.column: value for value in self.values}.values())
        return ", ".join(self._labels(colors=self.query.ask == "color"))

    def _value_text(self) -> str:
        expression, values = self.query.expression, self.values
        texts = [self._with_scale(self._format(value), value) for value in values]
        if isinstance(expression, Selection):
            if not expression.mentions:
                raise UnsupportedQuery
            # Several cells are an answer only if each was named, as in "the prices of A and B".
            axes = Counter(mention.axis for mention in expression.mentions)
            is_range = any(m.is_range or m.negated for m in expression.mentions)
            if len(values) > 1 and (len(values) not in axes.values() or is_range or not all(texts)):
                raise UnsupportedQuery
            if len(values) > 1 and self.data.is_chart:
                self.evaluator.doubts.append("the question may mean their sum")
        elif isinstance(expression, Pick | Calculation) and getattr(expression, "count", 1) == 1:
            texts = list(dict.fromkeys(texts))
            if len(texts) > 1:
                raise UnsupportedQuery
        return ", ".join(texts)

    def _has_sure_scale(self, cell: tuple[int, int]) -> bool:
        if (quantity := self.data.quantities.get(cell)) is None or quantity.scale > 1:
            return True
        scale = find_scale(self.data, *cell)
        return bool(scale and scale.is_certain)

    def _with_scale(self, text: str, value: TableValue) -> str:
        """Write 35 under "Rent (£000)" as "£35 thousand"."""
        scales = [find_scale(self.data, *cell) for cell in value.cells]
        scale, *others = set(scales)
        if others:
            self.doubts.append("its numbers have different scales")
        if others or not scale or value.form not in ("cell", "amount"):
            return text
        if not all(each and each.is_certain for each in scales):
            self.scale_note = f" Its caption gives amounts in {scale.word}s."
            return text
        self.scale_note = f" It is in {scale.word}s."
        text = re.sub(r"^(about |-)*(?=\d)", lambda lead: lead[0] + scale.currency, text)
        return f"{text} {scale.word}"

    def _format(self, value: TableValue) -> str:
        """Write a value as its cells are written."""
        data = self.data
        if not (texts := [data.texts[row][column] for row, column in value.cells]):
            raise UnsupportedQuery  # arithmetic on the question's own numbers
        if value.tolerance > MAX_RELATIVE_TOLERANCE * abs(value.number or Decimal(0)):
            self.evaluator.doubts.append("the axis cannot be read that closely")
        about = "about " if value.tolerance else ""
        if value.form == "cell":
            if value.cells[0][1] not in data.value_columns:
                raise UnsupportedQuery
            # A chart's "1 234" is written 1234, which cannot be taken for two numbers.
            spaces = rf"(?<=\d)[{GROUP_SPACES}](?=\d{{3}})"
            return about + (re.sub(spaces, "", texts[0]) if data.is_chart else texts[0])
        number, prefix, suffix = value.value, "", "%" if value.form == "percent" else ""
        quantities = [data.quantities[cell] for cell in value.cells]
        places = max(-min(0, int((q.value / q.scale).as_tuple().exponent)) for q in quantities)
        if value.form == "amount":
            prefix = max((re.match(r"[-−(]*([^\d(−.-]*)", text) or [""] * 2)[1] for text in texts)
            suffixes = {re.sub(r".*\d|[)*†‡-]", "", text) for text in texts}
            if len(suffixes) == 1:
                suffix, number = suffixes.pop(), number * data.cell_scale / quantities[0].scale
        digits = 4 if value.form == "plain" or abs(number) < 1 else max(2, places)
        number = number.quantize(Decimal(1).scaleb(-digits), ROUND_HALF_UP)
        text = format_decimal(abs(number))
        if value.form == "amount" and places == 2 and number == round(number, 2):
            text = f"{abs(number):.2f}"
        return f"{about}{'-' * (number < 0)}{prefix}{text}{suffix}"
