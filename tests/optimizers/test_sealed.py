"""The typed models of a job's sealed files, against the files that the release wrote."""

from pathlib import Path

import pytest

from openvlharness.base.text import json_hash
from openvlharness.optimizers.folder import JobFolder
from openvlharness.optimizers.sealed import (
    SealedJob,
    SealedResult,
    SealedSearch,
    SealedSelection,
    SealedTest,
    SealError,
    SelectionDecision,
    write_sealed,
)

RELEASED = JobFolder(Path(__file__).parents[1] / "releases/0.1.0/job")
PHASES = (SealedJob, SealedSearch, SealedSelection, SealedTest)


@pytest.mark.parametrize("model", [*PHASES, SealedResult])
def test_a_released_file_is_written_back_byte_for_byte(model, tmp_path):
    content = RELEASED.read(model).model_dump(exclude={"inputs_id"})  # added after the release
    write_sealed(tmp_path / "copy.json", model.kind, content)
    assert (tmp_path / "copy.json").read_bytes() == RELEASED.file(model.kind).read_bytes()


def test_the_result_and_the_selection_id_are_derived_as_in_the_release(tmp_path):
    copy = JobFolder(tmp_path)
    copy.write(SealedResult.from_phases(*map(RELEASED.read, PHASES)))
    assert copy.file("result").read_bytes() == RELEASED.file("result").read_bytes()
    selection = RELEASED.read(SealedSelection)
    assert json_hash(SelectionDecision(**dict(selection)).model_dump()) == selection.selection_id


def test_a_lone_surrogate_in_an_error_message_can_be_sealed(tmp_path):
    search = SealedSearch(**dict(RELEASED.read(SealedSearch)) | {"error": "bad \ud83d name"})
    assert JobFolder(tmp_path).write(search).error.endswith(" name")


def test_a_sealed_file_with_missing_fields_is_refused_by_name(tmp_path):
    write_sealed(tmp_path / "test.json", "test", {"cell_id": "a"})
    with pytest.raises(SealError, match=r"test\.json is not the test file of a job"):
        JobFolder(tmp_path).read(SealedTest)
