"""A child against its parent on the same rows: by the metric, locally, and one step ahead."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from openvlharness.base.text import clipped
from openvlharness.base.verdicts import final_statement, own_matches, spoken
from openvlharness.optimizers.advice import Ask
from openvlharness.optimizers.methods import evidence
from openvlharness.optimizers.records import Record
from openvlharness.optimizers.search import Search
from openvlharness.optimizers.wording import excerpt, filled

TIE = 0.5
MESSAGES_COMPARED = 3
Pair = tuple[Record, Record]
"""The parent's rollout of a row, and the child's."""


@dataclass(frozen=True)
class Wins:
    """The child's, by row, from 0 to 1. A final role has only `metric`."""

    metric: dict[str, float]
    local: dict[str, float]
    ahead: dict[str, float]

    @property
    def score(self) -> float:
        rates = (fmean(wins.values()) if wins else None for wins in (self.local, self.ahead))
        return joint_score(fmean(self.metric.values()), *rates) if self.metric else 0.0

    def hard_rows(self) -> list[str]:
        """Those that it won locally and yet lost: on both counts, ahead, and then by the metric."""
        lost = {
            row: (self.ahead.get(row, TIE) < TIE, self.metric[row] < TIE)
            for row, local in self.local.items()
            if local > TIE
        }
        return sorted((row for row in lost if any(lost[row])), key=lost.__getitem__, reverse=True)


def joint_score(metric: float, local: float | None = None, ahead: float | None = None) -> float:
    """Above 0 if the child is the better."""
    if local is None:
        rate = metric
    else:
        rate = 0.7 * local + 0.3 * metric if ahead is None else 0.4 * (local + ahead) + 0.2 * metric
    return round(rate - TIE, 12)


def compare(
    search: Search,
    parent: Sequence[Record],
    child: Sequence[Record],
    local: str | None = None,
    ahead: str | None = None,
) -> Wins:
    """`local` and `ahead` are the roles whose outputs are judged. Either batch may be cut short."""
    pairs = list(zip(parent, child, strict=False))
    metric = {
        old.example_id: TIE if new.score == old.score else float(new.score > old.score)
        for old, new in pairs
    }
    heard = [pair for pair in pairs if ahead and all(record.said_by(ahead) for record in pair)]
    return Wins(
        metric,
        _judged(search, pairs, local) if local else {},
        _judged(search, heard, ahead) if ahead else {},
    )


def _judged(search: Search, pairs: Sequence[Pair], role: str) -> dict[str, float]:
    """Each pair is judged in both orders, so a judge that favours a position decides nothing."""
    wins, asks, rows = {old.example_id: TIE for old, _ in pairs}, [], []
    duty = clipped(search.scope.seed_bundle[role], 2000)
    for pair in pairs:
        old, new = (evidence.output_of(record, role, MESSAGES_COMPARED) for record in pair)
        if old and new and old != new:
            rows.append(pair[0].example_id)
            task = evidence.task(search, rows[-1], 2000)
            for a, b in ((new, old), (old, new)):
                outputs = [excerpt("Output A", a, 3000), excerpt("Output B", b, 3000)]
                parts = filled("maspo_judge", role=role, duty=duty, task=task, outputs=outputs)
                asks.append(Ask("compare", parts, temperature=0))
    verdicts = [read_verdict(reply) for reply in search.reflect_all(asks)]
    for row, first, second in zip(rows, verdicts[::2], verdicts[1::2], strict=True):
        wins[row] = (_win(first, "A") + _win(second, "B")) / 2
    return wins


def _win(verdict: str | None, child: str) -> float:
    return TIE if verdict is None else float(verdict == child)


def read_verdict(reply: str) -> str | None:
    """ "A" or "B". The outputs that the judge quotes may have `<answer>` tags of their own."""
    if tagged := own_matches(r"<answer>([^<]*)(?:</answer>|\Z)", spoken(reply)):
        return _letter(tagged[-1][1])
    return final_statement(reply, "verdict|answer|winner|choice|better(?: output)?", _letter)


def _letter(text: str) -> str | None:
    found = re.fullmatch(r"\W*(?:output )?([AB])\W*", text, re.IGNORECASE)
    return found[1].upper() if found else None
