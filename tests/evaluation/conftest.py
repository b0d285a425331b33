import os
from unittest import mock

import pytest

from tests.support.evaluations import run_command, solver_flags, write_doubling_dataset


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):  # a .env file adds to it
        yield


@pytest.fixture
def ovl(capsys):
    return lambda *words: run_command(capsys, *words)


@pytest.fixture
def run_eval(ovl):
    """Run `ovl eval` in this process, on a scripted server and a dataset."""
    return lambda server, data, *flags: ovl("eval", "--data", data, *solver_flags(server), *flags)


@pytest.fixture
def ten_row_dataset(tmp_path):
    """The path of a dataset whose row n asks "What is twice n?"."""
    return write_doubling_dataset(tmp_path / "ten.jsonl", 10)


@pytest.fixture
def no_retry_flags(tmp_path):
    """Flags for a solver that does not retry."""
    (file := tmp_path / "impatient.yaml").write_text("services: {models: {main: {retry: 0}}}")
    return "--config", file
