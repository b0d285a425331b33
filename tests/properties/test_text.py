"""Whatever a model or a person writes is read or refused, and never crashes its reader."""

import asyncio
import math
import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from openvlharness.base.text import to_json
from openvlharness.benchmarks.benchmark import BenchmarkResources
from tests.conftest import ROOT
from tests.support.parser_inputs import (
    READERS,
    REFUSALS,
    grade_text,
    mutated_texts,
    scored_rows,
    texts,
)


@pytest.mark.parametrize("name", READERS)
@given(text=texts)
def test_any_text_is_read_the_same_way_twice_or_refused(name, text):
    def read():  # a call that came without an id gets a random one
        return re.sub(rb'"id":"c[0-9a-f]{8}"', b"", to_json(READERS[name](text)))

    with suppress(*REFUSALS):
        assert read() == read()


def test_no_pattern_repeats_a_group_possessively():
    """Python before 3.11.5, and so Debian 12's, matches `(?:x)*+` wrongly. Write `(?>(?:x)*)`."""
    sources = (ROOT / "src").rglob("*.py")
    assert [p.name for p in sources if re.search(r"(?<!\\)\)[*+?]\+", p.read_text())] == []


def test_text_that_python_would_warn_of_is_read_in_silence(recwarn):
    assert READERS["list_cell"]("[1if]") == ["[1if]"]
    assert READERS["list_cell"](r"['C:\data']") == [r"C:\data"]
    assert not recwarn.list


@pytest.fixture(scope="module")
def loop():
    with asyncio.Runner() as runner:
        yield runner


@pytest.mark.parametrize("name", scored_rows())
@given(data=st.data())
def test_any_reply_gets_a_grade_that_can_be_summed_up(runtime, loop, name, data):
    scorer, rows = scored_rows()[name]
    row = rows[data.draw(st.integers(0, len(rows) - 1))]
    reply = data.draw(texts | mutated_texts(row.text("prediction")))
    item = grade_text(scorer, row, reply, BenchmarkResources(runtime), loop)
    assert item.grade.effective_score is None or 0 <= item.grade.effective_score <= 1
    total = scorer.summarise([item]).score
    assert total is None or math.isfinite(total)


@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        ("boxed", "\\boxed{7}" + "\\boxed{" * 30_000, "7"),
        ("vocabulary", "a " * 100_000, None),
        ("spatial_options", " " * 200_000 + "A. x B. y", {"A": "x", "B": "y"}),
        ("last_fenced", "```\nx\n```\n" + "```python\n" * 30_000, "x"),
        ("outermost_fenced", "`" * 200_000 + "x", "x"),
        ("test_log", ":" * 200_000 + "\nPASSED a::b", {"a::b"}),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "",
)
def test_a_reply_that_is_stuck_in_a_loop_is_still_read(name, text, read):
    """Each of these would take minutes if its reader were quadratic."""
    assert READERS[name](text) == read
