import asyncio
import os
import subprocess
import sys
import time

import pytest

from openvlharness.backends.cache import (
    BLOCK_BYTES,
    CacheCodec,
    CacheMissError,
    CacheStore,
    ResultCache,
)
from openvlharness.backends.protocols import DETECTOR_FALLBACK_NOTE
from openvlharness.base.errors import UnavailableError
from openvlharness.context import Context
from openvlharness.trajectory.events import NoteRecorded, events_of_type

CAPACITY = 100 * BLOCK_BYTES


class CountingComputation:
    """A computation that runs `step`, and returns how often it has been called."""

    def __init__(self, step=lambda context: None):
        self.calls, self.step, self.gate = 0, step, asyncio.Event()
        self.started, self.cancelled = asyncio.Event(), asyncio.Event()
        self.gate.set()

    async def __call__(self, context):
        self.calls += 1
        self.started.set()
        try:
            await self.gate.wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        self.step(context)
        return self.calls


@pytest.fixture
def cache_lookup(tmp_path):
    """Look a key up through a new `ResultCache`, as a new process would."""

    def get(work, key=("k",), mode="on", context=None, **options):
        cache = ResultCache(CacheStore(tmp_path, CAPACITY), mode, expiry_seconds=60)
        return cache.get(key, work, context or Context(), **options)

    return get


def cache_entries(folder):
    return sorted(folder.glob("v1/*/*"))


def recorded_notes(context):
    return events_of_type(context.trajectory, NoteRecorded)


async def test_a_cache_hit_skips_the_call_and_replays_its_notes(cache_lookup):
    def remark(context):
        context.note("retry", "the connection broke")
        context.note("turned", "upright")

    work, context = CountingComputation(remark), Context()
    keys = [("a", "b"), ("ab",), ("a", "b"), ("\ud83d",), ("\ud83d",)]
    assert [await cache_lookup(work, key) for key in keys] == [1, 2, 1, 3, 3]
    await cache_lookup(work, keys[0], context=context)
    assert recorded_notes(context) == [NoteRecorded("turned", "upright")]


async def test_off_neither_reads_nor_shares():
    cache, work = ResultCache(), CountingComputation()
    await asyncio.gather(*(cache.get(["k"], work, Context()) for _ in range(2)))
    assert work.calls == 2


async def test_only_web_results_expire_and_replay_runs_nothing(cache_lookup, monkeypatch):
    work, now = CountingComputation(), time.time()
    assert await cache_lookup(work, expires=True) == await cache_lookup(work, expires=True) == 1
    monkeypatch.setattr(time, "time", lambda: now + 120)
    assert await cache_lookup(work) == await cache_lookup(work, mode="replay", expires=True) == 1
    assert await cache_lookup(work, expires=True) == 2
    with pytest.raises(CacheMissError, match="--cache on"):
        await cache_lookup(work, ["other"], "replay")
    assert work.calls == 2


async def test_failed_degraded_and_excluded_results_are_not_cached(cache_lookup, tmp_path):
    def fail(context):
        raise UnavailableError("down")

    with pytest.raises(UnavailableError, match="down"):
        await cache_lookup(CountingComputation(fail))
    await cache_lookup(CountingComputation(lambda context: context.degrade("cut", "half read")))
    await cache_lookup(CountingComputation(), codec=CacheCodec(should_store=lambda _: False))
    assert cache_entries(tmp_path) == []


async def test_a_fallback_is_announced_once_to_each_question_that_shares_it(tmp_path):
    cache, work = (
        ResultCache(CacheStore(tmp_path, CAPACITY)),
        CountingComputation(lambda c: c.degrade(DETECTOR_FALLBACK_NOTE, "DETR")),
    )
    contexts = [Context(), Context()]
    for _ in range(2):
        await asyncio.gather(*(cache.get(["k"], work, context) for context in contexts))
    assert work.calls == 2
    assert [recorded_notes(context) for context in contexts] == [
        [NoteRecorded(DETECTOR_FALLBACK_NOTE, "DETR", True)]
    ] * 2


@pytest.mark.parametrize("leaving", [1, 3])
async def test_a_shared_call_runs_until_its_last_caller_leaves(tmp_path, leaving):
    cache, work = ResultCache(CacheStore(tmp_path, CAPACITY)), CountingComputation()
    work.gate.clear()
    callers = [asyncio.create_task(cache.get(["k"], work, Context())) for _ in range(3)]
    await work.started.wait()
    for caller in callers[:leaving]:
        caller.cancel()
    await asyncio.wait(callers[:leaving])
    if leaving == len(callers):
        await asyncio.wait_for(work.cancelled.wait(), 30)
    work.gate.set()
    assert await asyncio.gather(*callers[leaving:]) == [1] * (3 - leaving)
    assert await cache.get(["k"], work, Context()) == (2 if leaving == 3 else 1)


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-5], lambda data: data.replace(b't":1', b't":7')]
)
async def test_a_corrupt_entry_is_recomputed(cache_lookup, tmp_path, damage):
    await cache_lookup(work := CountingComputation())
    (path,) = cache_entries(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    assert await cache_lookup(work) == await cache_lookup(work) == 2


async def test_an_unwritable_cache_warns_once_and_still_returns_results(tmp_path):
    (tmp_path / "file").touch()
    cache, work, context = (
        ResultCache(CacheStore(tmp_path / "file", CAPACITY)),
        CountingComputation(),
        Context(),
    )
    assert [await cache.get(["k"], work, context) for _ in range(2)] == [1, 2]
    (note,) = recorded_notes(context)
    assert "OVL_CACHE_DIR" in note.text
    assert not note.degraded


def test_eviction_is_lru_and_leaves_unrelated_files(tmp_path):
    store, keys = CacheStore(tmp_path, CAPACITY), [f"{number:064x}" for number in range(300)]
    store.write(keys[0], b"used")
    (foreign := store.folder / "00" / "notes.txt").touch()
    os.utime(foreign, (0, 0))
    for key in keys[1:]:
        store.write(key, b"x")
        assert store.read(keys[0]) == b"used"
        assert len(cache_entries(tmp_path)) - 1 <= 100
    assert (store.read(keys[1]), store.read(keys[-1]), foreign.exists()) == (None, b"x", True)


WRITER = """
import pathlib, sys
from openvlharness.backends.cache import CacheStore
store = CacheStore(pathlib.Path(sys.argv[1]), int(sys.argv[2]))
for number in range(200):
    key = f"{number:064x}"
    store.write(key, key.encode() * 100)
    assert store.read(key) in (None, key.encode() * 100)
"""


def test_processes_share_a_folder_within_its_bound(tmp_path):
    command = [sys.executable, "-c", WRITER, str(tmp_path), str(CAPACITY)]
    assert [writer.wait() for writer in [subprocess.Popen(command) for _ in range(3)]] == [0] * 3
    assert CAPACITY / 2 < sum(path.stat().st_size for path in cache_entries(tmp_path)) <= CAPACITY
