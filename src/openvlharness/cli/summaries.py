"""A data set's summary as text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from openvlharness.base.text import counted, one_line
from openvlharness.evaluation.results import total_usage
from openvlharness.evaluation.summary import Count, Summary, is_row_mean

LISTED = 25  # values of one breakdown
CAUSES = {
    "limit": "reached a limit",
    "no_answer": "gave no answer",
    "rejected": "refused by the model",
    "unavailable": "server unavailable",
    "bad_row": "could not be read",
    "crashed": "crashed",
}


def summary_text(summary: Summary) -> str:
    return "\n".join([_headline(summary), *(f"  {line}" for line in _details(summary))])


def _headline(summary: Summary) -> str:
    who = ", ".join(filter(None, (summary.model, summary.solver)))
    title = one_line(f"{summary.benchmark} ({who})" if who else summary.benchmark)
    repeats = max(1, len(summary.repeats))
    rows = counted(summary.done // repeats, "row") + (f" x {repeats}" if repeats > 1 else "")
    if summary.done < summary.rows:
        rows = f"only {summary.done:,} of {counted(summary.rows, 'row')}"
    if summary.error:
        return f"{title}: no answer for any of {rows}"
    if summary.metric is None:
        return f"{title}: predicted {rows}"
    if summary.score is None:
        return f"{title}: " + (f"{rows} are done" if summary.stopped else f"no score for {rows}")
    bounds = _bounds(summary) if is_row_mean(summary) else ""
    return f"{title}: {summary.metric} {summary.score:.2f}{bounds} on {rows}"


def _bounds(summary: Summary) -> str:
    return " (95%: {:.1f} to {:.1f})".format(*summary.interval) if summary.interval else ""


def _details(summary: Summary) -> Iterator[str]:
    if summary.row_mean is not None and not is_row_mean(summary):
        yield f"Mean over rows: {summary.row_mean:.2f}{_bounds(summary)}"
    if summary.spread is not None:
        each = ", ".join(map(_figure, summary.repeats))
        yield f"Repeats: {each} (standard deviation {summary.spread:.2f})"
    if summary.published is not None:
        yield f"Published: {summary.published:.2f} on all rows, with the paper's own prompts"
    figures = [f"{k} {_figure(v)}" for k, v in summary.metrics.items() if type(v) in (int, float)]
    if figures:
        yield one_line(f"Also: {', '.join(figures)}", 600)
    yield from _breakdowns(summary)
    yield from _counts("Failed", {CAUSES.get(k, k): n for k, n in summary.failures.items()})
    if summary.unjudged:
        yield (
            f"Unjudged: {counted(summary.unjudged.rows, 'row')}, counted as wrong; scoring again "
            f"tries only those ({one_line(summary.unjudged.example, 240)})"
        )
    yield from _counts("Degraded", summary.degradations)
    if summary.tools:
        yield one_line("Tools: " + ", ".join(f"{k} {n:,}" for k, n in summary.tools.items()), 600)
    if (usage := total_usage(summary.usage)).calls:
        tokens = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
        pace = f", {summary.seconds / summary.done:.1f} s a row" if summary.seconds else ""
        cost = "" if summary.cost is None else f", cost {summary.cost:.4g}"
        yield f"Usage: {counted(usage.calls, 'model call')}, {tokens}{pace}{cost}"
    if summary.judge:
        yield f"Judge: {summary.judge}"
    if summary.folder:
        yield f"Files: {summary.folder}"


def _breakdowns(summary: Summary) -> Iterator[str]:
    for column, parts in summary.breakdowns.items():
        if len(parts) < 2:
            continue
        listed = {one_line(value, 60): part for value, part in list(parts.items())[:LISTED]}
        width = max(map(len, listed))
        yield f"By {one_line(column, 60)}:"
        for value, part in listed.items():
            yield f"  {value:{width}}  {_figure(part.score):>6}  ({counted(part.rows, 'row')})"
        if len(parts) > LISTED:
            yield f"  and {len(parts) - LISTED:,} more"


def _counts(title: str, counts: Mapping[str, Count]) -> Iterator[str]:
    for kind, count in counts.items():
        yield f"{title}: {counted(count.rows, 'row')}, {kind} ({one_line(count.example, 240)})"


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
