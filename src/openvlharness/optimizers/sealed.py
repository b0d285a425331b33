"""The typed content of an optimizer job's sealed files, and how they are written and verified.

A sealed file is JSON that holds the SHA-256 of the rest of itself, so that an accidental edit is
detected. This is a stored format: field names and their order are the JSON keys. A field may be
added with a default; any other change needs a new `JOB_FORMAT_VERSION` and a migration.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self, cast

import orjson
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer

from openvlharness.base.errors import InputError
from openvlharness.base.files import open_input_file, write_atomically
from openvlharness.base.text import Json, json_hash, to_json
from openvlharness.optimizers.budget import merge_usage
from openvlharness.optimizers.records import PromptBundle, RolloutStatus

JOB_FORMAT_VERSION = 1


class SealError(InputError):
    """A job's file is missing, damaged or changed."""

    def __init__(self, path: Path, problem: str = "has changed since it was sealed") -> None:
        super().__init__(f"{path} {problem}; restore it, or start a job in a new folder")


def write_sealed(path: Path, kind: str, content: Json) -> Json:
    """Write `content` as JSON with its schema name and checksum. Returns the JSON as written."""
    data: Json = orjson.loads(to_json({"schema": f"{kind}/{JOB_FORMAT_VERSION}", **content}))
    data["sha256"] = json_hash(data)
    write_atomically(path, to_json(data, indent=True) + b"\n")
    return data


def read_sealed(path: Path, kind: str) -> Json:
    """Read a sealed JSON file, verifying its checksum, its `kind` and its format version."""
    try:
        with open_input_file(path) as file:
            data: Json = json.load(file)
        is_intact = data["sha256"] == json_hash({k: v for k, v in data.items() if k != "sha256"})
        name, _, version = data["schema"].rpartition("/")
    except (InputError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        problem = "is damaged, or is not a job's file" if path.exists() else "is missing"
        raise SealError(path, problem) from None
    if name != kind or not version.isdecimal():
        raise SealError(path, f"is not the {kind} file of a job")
    if int(version) > JOB_FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}; upgrade openvlharness")
    if not is_intact:
        raise SealError(path)
    return data


StoredBundle = Annotated[PromptBundle, PlainSerializer(PromptBundle.as_json)]


class _StoredModel(BaseModel):
    # `from_attributes` lets `result.json` copy its sections from the other files' models.
    model_config = ConfigDict(frozen=True, from_attributes=True, defer_build=True)


class SealedFile(_StoredModel):
    """The base class of the models of sealed files."""

    kind: ClassVar[str]
    """The file's name without `.json`, and the name of its schema."""
    sha256: str = Field("", exclude=True)
    """The checksum. Empty until the file has been written."""

    @classmethod
    def from_json(cls, stored: Json, path: Path) -> Self:
        try:
            return cls.model_validate(stored)
        except ValueError:
            raise SealError(path, f"is not the {cls.kind} file of a job") from None


class SealedJob(SealedFile):
    """`job.json`: the manifest that identifies a job, written before anything is spent."""

    kind = "job"
    protocol_id: str
    protocol_sha256: str
    protocol_conformant: bool
    deviations: list[str]
    """The ways in which the job departs from the published protocol."""
    method: str
    method_settings: Json
    """Only the settings that differ from their defaults."""
    all_method_settings: Json
    cell: Json
    """The job's place in the paper's grid: task, topology, framework, team and task model."""
    cell_id: str
    """The job's id. Request seeds during the search are derived from it."""
    optimizer_seed: int
    budget: int
    reflection_model: str
    seed_bundle: StoredBundle
    condition: Json
    """Everything that an evaluation of the seed depends on, so not the method or the budget."""
    condition_id: str
    inputs_id: str | None = None
    """The hash of the rows' files and the models' versions. None in jobs of version 0.1.0."""
    runtime: Json
    scorer: Json
    scorer_id: str
    split_sizes: dict[str, int]


class SealedInputs(SealedFile):
    """`inputs.json`: the digests of each row's files, and the versions of the models."""

    kind = "inputs"
    rows: int
    files: dict[str, list[str]]
    models: dict[str, str]


class SealedSearch(SealedFile):
    """`optimization.json`: how the search ended, what it spent, and its best bundle."""

    kind = "optimization"
    cell_id: str
    status: Literal["completed", "failed"]
    failure_kind: str | None
    error: str | None
    stop_reason: str | None
    budget: dict[str, int]
    usage: Json
    elapsed_seconds: float
    seed_bundle: StoredBundle
    incumbent_bundle: StoredBundle
    training_ids: list[str]
    validation_ids: list[str]
    warnings: list[str]
    files: dict[str, str]
    """The SHA-256 of each file in the `optimization/` folder, which seals those too."""


class SelectionDecision(_StoredModel):
    """The choice between the seed and the incumbent. Its hash is the selection's id."""

    cell_id: str
    seed_bundle: StoredBundle
    incumbent_bundle: StoredBundle
    deployed_bundle: StoredBundle
    selected_candidate: bool
    fallback_reason: str | None
    """Why the seed was deployed. None if the incumbent was."""
    baseline_validation_score: float | None
    incumbent_validation_score: float | None
    validation_delta: float | None
    test_exposed: bool = False


class SealedSelection(SelectionDecision, SealedFile):
    """`selection.json`: the bundle to deploy, decided before any test row is run."""

    kind = "selection"
    selection_id: str
    optimization_envelope_sha256: str
    evaluation_ids: list[str]
    usage: Json

    @property
    def deployed_bundle_sha256(self) -> str:
        return self.deployed_bundle.sha256


class SealedTest(SealedFile):
    """`test.json`: each test row's score with the seed and with the deployed bundle.

    The score of an unusable rollout is None, and so is any mean that would include it.
    """

    kind = "test"
    cell_id: str
    selection_id: str
    example_ids: list[str]
    baseline_scores: list[float | None]
    baseline_status: list[RolloutStatus]
    baseline_mean: float | None
    deployed_scores: list[float | None]
    deployed_status: list[RolloutStatus]
    deployed_mean: float | None
    delta_pp: float | None
    """The deployed mean minus the baseline mean, in percentage points."""
    valid_for_aggregation: bool
    """Whether every rollout was usable."""
    error: str | None
    warnings: list[str]
    evaluation_ids: list[str]
    usage: Json


class SearchSection(_StoredModel):
    """The fields of `SealedSearch` that `result.json` repeats."""

    status: str
    failure_kind: str | None
    error: str | None
    stop_reason: str | None
    budget: dict[str, int]
    usage: Json


class SelectionSection(_StoredModel):
    """The fields of `SealedSelection` that `result.json` repeats."""

    selection_id: str
    selected_candidate: bool
    fallback_reason: str | None
    baseline_validation_score: float | None
    incumbent_validation_score: float | None
    validation_delta: float | None
    deployed_bundle_sha256: str


class ScoresSection(_StoredModel):
    """The fields of `SealedTest` that `result.json` repeats."""

    example_ids: list[str]
    baseline_scores: list[float | None]
    deployed_scores: list[float | None]
    baseline_mean: float | None
    deployed_mean: float | None
    delta_pp: float | None
    valid_for_aggregation: bool


class SealedResult(SealedFile):
    """`result.json`: the part of the other four files that aggregation needs. It has no times."""

    kind = "result"
    status: Literal["completed", "incomplete"]
    protocol_id: str
    protocol_conformant: bool
    deviations: list[str]
    method: str
    method_settings: Json
    cell: Json
    cell_id: str
    optimizer_seed: int
    condition_id: str
    reflection_model: str
    grid_cell: Json
    """`cell` with the method added."""
    optimization: SearchSection
    selection: SelectionSection
    test: ScoresSection
    usage: Json

    @classmethod
    def from_phases(
        cls, job: SealedJob, search: SealedSearch, selection: SealedSelection, test: SealedTest
    ) -> Self:
        return cls(
            **job.model_dump(include=set(cls.model_fields)),
            status="completed" if test.valid_for_aggregation else "incomplete",
            grid_cell={"method": job.method, **job.cell},
            optimization=SearchSection.model_validate(search),
            selection=SelectionSection.model_validate(selection),
            test=ScoresSection.model_validate(test),
            usage=merge_usage([search.usage, selection.usage, test.usage]),
        )


def paired_scores(test: SealedTest | ScoresSection) -> tuple[list[float], list[float]]:
    """The baseline and deployed scores of a test in which every rollout was usable."""
    assert test.valid_for_aggregation
    return cast(list[float], test.baseline_scores), cast(list[float], test.deployed_scores)
