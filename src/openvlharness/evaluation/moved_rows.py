"""Reusing the results of rows whose ids changed, as when a table with no ids is sorted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.custom.dataset import CustomDataset
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables import row_digest
from openvlharness.evaluation.inference import write_private
from openvlharness.evaluation.row_files import read_row_files, remove_row_files
from openvlharness.evaluation.store import ResultStore, RowKey, RowVerdict


def follow_moved_rows(store: ResultStore, benchmark: Benchmark, rows: Sequence[Row]) -> None:
    """Give each row that has moved its stored result, verdict and files. It blocks."""
    # Another benchmark may build a question from the id, and a raw trace names its row throughout.
    if not isinstance(benchmark, CustomDataset) or store.about["evaluation"].get("save_raw_trace"):
        return
    if not store.refresh().entries:
        return
    sources = _sources(store, {row.id: row_digest(benchmark.input_cells(row)) for row in rows})
    moves = [(new, store.result(old), store.verdict(old)) for new, old in sources.items()]
    # One row's new name is another's old one, so all are copied before any is replaced.
    with TemporaryDirectory(prefix=".moving", dir=store.folder) as staging:
        for new, old in sources.items():
            _copy_files(store.folder, old, Path(staging), new)
        for new, result, verdict in moves:
            assert result is not None
            remove_row_files(store.folder, new)
            store.add_verdict(replace(verdict, id=new.id) if verdict else RowVerdict.withdrawn(new))
            store.rewrite_result(replace(result, id=new.id))
            _copy_files(Path(staging), new, store.folder, new)


def _copy_files(source: Path, old: RowKey, target: Path, new: RowKey) -> None:
    for name, data in read_row_files(source, old, new).items():
        write_private(target / name, data)


def _sources(store: ResultStore, asked: dict[str, str]) -> dict[RowKey, RowKey]:
    """The old key of each moved row, by its new one. Equal questions keep separate answers."""
    in_place, unused = set(), defaultdict(list)
    for key in store.entries:
        result = store.result(key)
        assert result is not None
        if result.asked == asked.get(key.id):
            in_place.add(key)
        else:
            unused[result.asked, key.repeat].append(key)
    return {
        key: candidates.pop(0)
        for key in store.keys()  # noqa: SIM118
        if key not in in_place and (candidates := unused.get((asked[key.id], key.repeat)))
    }
