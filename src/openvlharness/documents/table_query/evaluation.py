"""Evaluates the expressions of a table query, keeping the cells that each value came from."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import pairwise
from math import prod
from statistics import mean, median
from typing import Literal

from openvlharness.documents.table_lines import cell_kind, is_total
from openvlharness.documents.table_query.columns import find_scale, running_rows
from openvlharness.documents.table_query.data import HEADER, SECTION, Axis, TableData
from openvlharness.documents.table_query.grammar import (
    AGGREGATES,
    Calculation,
    Expression,
    Pick,
    RowFilter,
    Selection,
    UnsupportedQuery,
)
from openvlharness.documents.table_query.tokens import CHANGES, RANKS

MAX_LISTED_OPERANDS = 4
_TESTS = {">": operator.gt, "<": operator.lt, ">=": operator.ge, "<=": operator.le}
_TESTS |= {"=": operator.eq, "!=": operator.ne}
_AGGREGATES: dict[str, Callable[[list[Decimal]], Decimal]] = {
    "sum": lambda values: sum(values, Decimal(0)),
    "mean": mean,
    "median": median,
    "range": lambda values: max(values) - min(values),
    "product": lambda values: prod(values, start=Decimal(1)),
}
_BINARY: dict[str, Callable[[Decimal, Decimal], Decimal]] = {
    "difference": lambda a, b: abs(a - b),
    "subtract": operator.sub,
    "excess": operator.sub,
    "ratio": operator.truediv,
    "percent": lambda a, b: 100 * a / b,
    "change": lambda a, b: b - a,
    "increase": lambda a, b: b - a,
    "decrease": operator.sub,
    "percent change": lambda a, b: 100 * (b - a) / abs(a),
    "percent increase": lambda a, b: 100 * (b - a) / abs(a),
    "percent decrease": lambda a, b: 100 * (a - b) / abs(a),
}
_NAMES = {"subtract": "difference", "excess": "difference", "max": "highest", "min": "lowest"}


@dataclass(frozen=True)
class TableValue:
    """A cell's value, or one that was computed from cells."""

    number: Decimal | None
    description: str
    cells: tuple[tuple[int, int], ...] = ()
    """The row and column of each cell that it rests on."""
    row: int | None = None
    column: int | None = None
    tolerance: Decimal = Decimal(0)
    form: Literal["cell", "amount", "plain", "percent"] = "cell"
    """Whether it is a cell, or computed: in the cells' unit, without one, or in percent."""

    @property
    def value(self) -> Decimal:
        if self.number is None:
            raise UnsupportedQuery
        return self.number


class QueryEvaluator:
    """Evaluates expressions on one table. Raises `UnsupportedQuery` if one does not fit it."""

    def __init__(self, data: TableData, *, has_scaled_number: bool) -> None:
        self.data = data
        self.has_scaled_number = has_scaled_number
        """Whether a number in the question, as "2 million", was converted to the table's scale."""
        self.doubts: list[str] = []
        """Why the result may be wrong."""
        self.used: list[tuple[int, int]] = []
        """Every cell that was selected."""
        self.steps: list[str] = []
        """The filters and ranks that were applied, in words."""
        self.needs_all_rows = False
        self._latest: list[TableValue] = []

    def evaluate(self, expression: Expression) -> list[TableValue]:
        match expression:
            case Selection():
                values = self._select(expression)
            case RowFilter():
                values = [value for value, holds in self.test(expression) if holds]
            case Pick():
                columns = defaultdict(list)
                for value in self.evaluate(expression.source):
                    columns[expression.each_column and value.column].append(value)
                values = [v for group in columns.values() for v in self._pick(expression, group)]
            case Calculation():
                values = self._calculate(expression)
            case _:
                return [TableValue(expression, f"{expression:f}", form="plain")]
        self._latest = values
        return values

    def label(self, value: TableValue, axis: Axis) -> str:
        index = value.column if axis == HEADER else value.row
        if index is None:
            raise UnsupportedQuery
        return self.data.labels[axis][index]

    def cell(self, row: int, column: int) -> TableValue:
        data, cell = self.data, self.data.table.rows[row][column]
        heading = data.headings[column] if len(data.value_columns) > 1 or not data.is_chart else ""
        name = ", ".join(filter(None, [data.texts[row][data.name_column], heading]))
        tolerance = Decimal(str(cell.tolerance)) if cell.estimated else Decimal(0)
        description = f"{name} ({'about ' * cell.estimated}{data.texts[row][column] or 'empty'})"
        return TableValue(
            data.value(row, column), description, ((row, column),), row, column, tolerance
        )

    def _select(self, selection: Selection) -> list[TableValue]:
        data = self.data
        named: dict[Axis, set[int]] = defaultdict(set)
        excluded: dict[bool, set[int]] = defaultdict(set)
        for mention in selection.mentions:
            if not mention.indices and not mention.is_range:
                raise UnsupportedQuery  # a date or a column that the table does not have
            if mention.negated:
                excluded[mention.axis == HEADER] |= mention.indices
            else:
                named[mention.axis] |= mention.indices
        named_columns = named.pop(HEADER, None)
        columns = [c for c in data.value_columns if c in (named_columns or data.series)]
        columns = [c for c in columns or [data.name_column] if c not in excluded[True]]
        rows = set.intersection(*named.values()) if named else set(data.body)
        is_group = any(len(m.indices) > 1 for m in selection.mentions if m.axis != HEADER)
        if len(rows) > 1 and (is_group or SECTION in named):  # without the group's total
            rows = rows & set(data.body) or rows
        rows -= excluded[False]
        is_range = any(m.is_range and m.axis != HEADER for m in selection.mentions)
        self.needs_all_rows |= not named or is_range or (len(rows) != 1 and not data.is_chart)
        is_split = not (named or data.is_chart) and any(r > t for r in rows for t in data.totals)
        if is_split and (max(rows) > data.totals[-1] or not all(map(data.adds_up, columns))):
            self.doubts.append("some of its rows may be subtotals")
        taken = {cell for value in self._latest for cell in value.cells} if selection.others else ()
        values = [self.cell(r, c) for r in sorted(rows) for c in columns if (r, c) not in taken]
        is_vague = len(columns) > sum(mention.axis == HEADER for mention in selection.mentions)
        if len(columns) > 1 and is_vague and not data.has_like_columns:
            values = [value for value in values if value.number is not None]
            balances = [column for column in columns if running_rows(data, column)]
            values = [value for value in values if value.column not in balances] or values
            if len({value.column for value in values}) != 1:
                # Prices and quantities cannot be compared, so the question must name a column.
                names = (self.cell(row, data.name_column) for row in sorted(rows))
                values = [replace(name, column=None) for name in names]
        if selection.size not in (None, len(rows), len(columns), len(values)):
            raise UnsupportedQuery
        self.used += [cell for value in values for cell in value.cells]
        return values

    def numbers(
        self, values: list[TableValue], key: int | None = None
    ) -> list[tuple[TableValue, TableValue]]:
        """Pair each value with what it is compared by, leaving out empty cells."""
        pairs = [(v, v if key is None or v.row is None else self.cell(v.row, key)) for v in values]
        for _, compared in pairs:
            for row, column in compared.cells if compared.number is None else ():
                text = self.data.texts[row][column]
                if column not in self.data.value_columns:
                    raise UnsupportedQuery
                if self.data.is_chart or (text and cell_kind(text) != "blank"):
                    self.doubts.append(f"{compared.description} is not a number")
        pairs = [pair for pair in pairs if pair[1].number is not None]
        cells = [cell for _, each in pairs if each.form == "cell" for cell in each.cells]
        if len({self.data.quantities[cell].unit for cell in cells} - {None}) > 1:
            self.doubts.append("its numbers have different units")
        return pairs

    def test(self, condition: RowFilter) -> list[tuple[TableValue, bool]]:
        """Return each value of a filter's source, and whether it passes."""
        pairs = self.numbers(self.evaluate(condition.source), condition.key)
        bounds = [bound for bound, _ in self.numbers(self.evaluate(condition.bound))]
        if not pairs or not bounds:
            raise UnsupportedQuery
        if len(bounds) == 1 and not bounds[0].cells:  # a number from the question
            bounds = [self._in_printed_scale(bounds[0], [compared for _, compared in pairs])]
        target = bounds[0].description if len(bounds) == 1 else "the other in its row or column"
        subject = pairs[0][1].description if len(pairs) == 1 else f"{len(pairs)} values"
        self.steps.append(f"compared {subject} with {target}")
        if condition.comparison == "closest" and len(bounds) == 1:
            pairs = [pair for pair in pairs if pair[1].cells != bounds[0].cells]
            gaps = [abs(compared.value - bounds[0].value) for _, compared in pairs]
            return [(pair[0], gap == min(gaps)) for pair, gap in zip(pairs, gaps, strict=True)]
        by_row = len({bound.row for bound in bounds}) == len(bounds)
        place = operator.attrgetter("row" if by_row else "column")
        results = []
        for value, compared in pairs:
            level = [bound for bound in bounds if place(bound) == place(value)]
            matching = bounds if len(bounds) == 1 else level
            if len(matching) != 1 or condition.comparison not in _TESTS:
                raise UnsupportedQuery
            if len(pairs) == 1 or compared.cells != matching[0].cells or compared.form != "cell":
                results.append((value, self._holds(compared, condition.comparison, matching[0])))
        return results

    def _in_printed_scale(self, bound: TableValue, values: list[TableValue]) -> TableValue:
        """Turn "£50,000" into 50 for a column in thousands, if that is nearer to its values."""
        scale = find_scale(self.data, *values[0].cells[0]) if values[0].cells else None
        if not scale or values[0].form not in ("cell", "amount"):
            return bound
        if self.has_scaled_number and scale.factor == self.data.scale:
            return bound
        largest = max(abs(value.value) for value in values)
        if bound.value**2 > largest**2 * scale.factor:
            if not scale.is_certain:
                self.doubts.append(f"its numbers may or may not be in {scale.word}s")
            return replace(bound, number=bound.value / scale.factor)
        low, high = sorted((bound.value, bound.value / scale.factor))
        is_decisive = any(low <= value.value <= high for value in values)
        is_large = abs(bound.value) >= scale.factor
        may_be_unscaled = is_large or abs(bound.value) > 10 * largest
        if (may_be_unscaled and is_decisive) or (is_large and scale.factor > self.data.scale):
            self.doubts.append(f"{bound.description} may or may not be in {scale.word}s")
        return bound

    def _holds(self, left: TableValue, comparison: str, right: TableValue) -> bool:
        if left.cells and left.description == right.description:
            raise UnsupportedQuery
        gap, tolerance = left.value - right.value, left.tolerance + right.tolerance
        if tolerance and abs(gap) <= tolerance:
            self.doubts.append(f"{left.description} is too close to {right.description} to tell")
        if comparison in ("=", "!="):
            # A mean of 43.333 equals "43.3".
            is_rounded = not right.cells and left.form != "cell"
            places = right.value.as_tuple().exponent if is_rounded else 0
            rounding = Decimal(10) ** places / 2 if isinstance(places, int) and places < 0 else 0
            gap = gap if abs(gap) > tolerance + rounding else Decimal(0)
        return bool(_TESTS[comparison](gap, 0))

    def _pick(self, pick: Pick, values: list[TableValue]) -> list[TableValue]:
        if len(values) < 2 and not isinstance(pick.source, RowFilter):
            raise UnsupportedQuery
        start, end = pick.nth - 1, pick.nth - 1 + pick.count
        place = {1: "", 2: "2nd ", 3: "3rd "}.get(pick.nth, f"{pick.nth}th ")
        count = f"{pick.count} " if pick.count > 1 else ""
        name = _NAMES.get(pick.order, pick.order)
        self.steps.append(f"took the {place}{count}{name} of {len(values)} values")
        if pick.order not in RANKS:
            return self._at_position(values, pick.order, start, end)
        pairs = self.numbers(values, pick.key)
        pairs.sort(key=lambda pair: pair[1].value, reverse=pick.order == "max")
        if end > len(pairs):
            raise UnsupportedQuery
        for edge in {start, end} - {0, len(pairs)}:
            a, b = pairs[edge - 1][1], pairs[edge][1]
            if abs(a.value - b.value) < max(a.tolerance, b.tolerance):
                self.doubts.append(f"{a.description} is too close to {b.description} to tell")
        if pick.count > 1:
            return [value for value, _ in pairs[start:end]]
        return [value for value, key in pairs if key.value == pairs[start][1].value]

    def _at_position(
        self, values: list[TableValue], order: str, start: int, end: int
    ) -> list[TableValue]:
        data = self.data
        is_across = order in (("left", "right") if data.is_horizontal else ("top", "bottom"))
        is_across |= len({value.row for value in values}) == 1 and len(values) > 1
        is_across |= order in ("earliest", "latest") and HEADER in data.periods
        if data.table.kind == "pie" or (is_across and len({value.column for value in values}) < 2):
            raise UnsupportedQuery
        indices = [value.column if is_across else value.row for value in values]
        ordered = sorted({index for index in indices if index is not None})
        times = [axis for axis in data.periods if (axis == HEADER) == is_across]
        if len(times) == 1 and order in ("earliest", "latest"):
            ordered = [index for index in data.in_time_order(times[0]) if index in ordered]
        elif order in ("earliest", "latest") and data.is_horizontal:
            raise UnsupportedQuery
        elif is_across and data.is_chart and order not in ("first", "last"):
            by_y = order in ("top", "bottom") or (order == "middle" and data.table.kind == "line")
            ordered.sort(key=lambda c: mean(row[c].box[by_y] for row in data.table.rows))
        if order in ("last", "latest", "right", "bottom"):
            ordered.reverse()
        elif order == "middle":
            start = (len(ordered) - (end - start)) // 2
            end = len(ordered) - start
        if end > len(ordered):
            raise UnsupportedQuery
        return [v for v, index in zip(values, indices, strict=True) if index in ordered[start:end]]

    def _calculate(self, calculation: Calculation) -> list[TableValue]:
        operation, by = calculation.operation, calculation.by
        operands = [self._operand(operand, operation) for operand in calculation.operands]
        values = [value for operand in operands for value in operand]
        if not all(operands) or (operation == "single" and len(values) > 1):
            raise UnsupportedQuery
        if operation == "single":
            return values
        if operation in ("mode", "repeated"):
            counts = Counter(value.value for value in values)
            least = 2 if operation == "repeated" else max(2, *counts.values())
            if any(value.tolerance for value in values):
                self.doubts.append("its values are estimates")
            self.steps.append(f"looked for repeats among {len(values)} values")
            return [value for value in values if counts[value.value] >= least]
        if operation == "share":
            return [self._share(values)]
        if operation.split()[-1] in CHANGES and len(operands) == 1:
            return self._changes(operation, values, by)
        if by is None:
            if operation in _BINARY and len(operands) == 2 and len(values) != 2:
                raise UnsupportedQuery
            return [self._combine(operation, values)]
        groups: dict[object, list[TableValue]] = defaultdict(list)
        for value in values:
            groups[self.label(value, by)].append(value)
        if len(operands) == 2 and operation in _BINARY and len(operands[0]) != len(groups):
            raise UnsupportedQuery
        results = []
        for group in groups.values():
            is_own_mean = len(group) == 1 and operation in ("mean", "median")
            combined = group[0] if is_own_mean else self._combine(operation, group)
            results.append(replace(combined, row=group[0].row, column=group[0].column))
        return results

    def _operand(self, expression: Expression, operation: str) -> list[TableValue]:
        values = [value for value, _ in self.numbers(self.evaluate(expression))]
        is_pick = isinstance(expression, Pick) and expression.count == 1
        if is_pick or (isinstance(expression, Calculation) and expression.operation == "mode"):
            if len({value.value for value in values}) == 1:
                return values[:1]  # a tie
            if self.data.table.kind == "bar":
                raise UnsupportedQuery  # "the first bar" of a group
        if isinstance(expression, Selection) and operation == "sum":
            axes = {mention.axis for mention in expression.mentions}
            for axis in {0, HEADER} - axes if self.data.is_chart else ():
                values = [v for v in values if not is_total(self.label(v, axis))] or values
            columns = {value.column for value in values if value.column is not None}
            is_whole_column = axes <= {HEADER} and not self.data.is_chart
            if is_whole_column and not all(map(self.data.adds_up, columns)):
                self.doubts.append("its rows do not add up to its total")
        return values

    def _share(self, values: list[TableValue]) -> TableValue:
        """Return a value as a percentage of its row's total, or else of its column's."""
        part = self._combine("sum", values)
        row, column = values[0].cells[0]
        is_across = len(self.data.series) > 1 and self.data.has_like_columns
        if is_across and 0 not in self.data.periods and HEADER not in self.data.periods:
            raise UnsupportedQuery
        if is_across and 0 in self.data.periods:
            cells = [(row, other) for other in self.data.series]
        else:
            cells = [(other, column) for other in self.data.body if other not in self.data.totals]
        if not set(part.cells) < set(cells) or not self.data.adds_up(column):
            raise UnsupportedQuery
        self.needs_all_rows = True
        whole = [value for value, _ in self.numbers([self.cell(*cell) for cell in cells])]
        return self._combine("percent", [part, self._combine("sum", whole)])

    def _changes(
        self, operation: str, values: list[TableValue], by: Axis | None
    ) -> list[TableValue]:
        """Return each series' change from first to last or, if `by` is time, at each step."""
        if len(self.data.periods) != 1:
            raise UnsupportedQuery
        (time,) = self.data.periods
        order = self.data.in_time_order(time)
        series: dict[int | None, dict[int | None, TableValue]] = defaultdict(dict)
        for value in values:
            when, which = (value.column, value.row) if time == HEADER else (value.row, value.column)
            series[which][when] = value
        changes = []
        for by_time in series.values():
            line = [by_time[index] for index in order if index in by_time]
            if len(line) < 2:
                raise UnsupportedQuery
            for a, b in pairwise(line) if by == time else [(line[0], line[-1])]:
                change = self._combine(operation, [a, b])
                changes.append(replace(change, row=b.row, column=b.column))
        return changes

    def _combine(self, operation: str, values: list[TableValue]) -> TableValue:
        if len(values) == 1 and operation == "sum":  # "the total for 2019"
            self.needs_all_rows |= not self.data.is_chart and values[0].row not in self.data.totals
            return values[0]
        is_binary = operation not in AGGREGATES
        if len(values) < 2 or (is_binary and (len(values) > 2 or operation not in _BINARY)):
            raise UnsupportedQuery
        if len({value.description for value in values}) == 1 and is_binary:
            raise UnsupportedQuery

        def apply(numbers: list[Decimal]) -> Decimal:
            return _BINARY[operation](*numbers) if is_binary else _AGGREGATES[operation](numbers)

        numbers = [value.value for value in values]
        result = apply(numbers)
        if operation == "excess" and result < 0:
            raise UnsupportedQuery
        errors = [
            apply([*numbers[:at], numbers[at] + value.tolerance, *numbers[at + 1 :]]) - result
            for at, value in enumerate(values)
            if value.tolerance
        ]
        names = [value.description for value in values]
        if len(values) > MAX_LISTED_OPERANDS:
            operands = f"{len(values)} values, from {names[0]} to {names[-1]}"
        else:
            operands = f"{', '.join(names[:-1])} and {names[-1]}"
        is_plain = operation == "ratio" or (operation == "product" and all(v.cells for v in values))
        return TableValue(
            result,
            f"the {_NAMES.get(operation, operation)} of {operands}",
            tuple(cell for value in values for cell in value.cells),
            tolerance=sum((error**2 for error in errors), Decimal(0)).sqrt(),
            form="percent" if "percent" in operation else "plain" if is_plain else "amount",
        )
