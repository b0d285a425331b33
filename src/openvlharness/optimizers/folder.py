"""An optimizer job's folder: its sealed files, and the inputs that they depend on."""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import orjson

from openvlharness.base.errors import InputError
from openvlharness.base.files import Journal, make_private, open_input_file, write_atomically
from openvlharness.base.redact import redact_paths
from openvlharness.base.text import Json, json_hash, pluralize, to_json
from openvlharness.base.version import __version__
from openvlharness.benchmarks.benchmark import Benchmark, BenchmarkResources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.text.task import TextTask
from openvlharness.config.documents import read_prompts
from openvlharness.evaluation.identity import changed_models
from openvlharness.evaluation.inputs import file_digests, hash_files, question_files
from openvlharness.evaluation.store import InputFile
from openvlharness.optimizers.budget import merge_usage

# MERGED A job's folder. Its files are sealed: each holds the hash of the rest of itself.
# MERGED
# MERGED This is a stored format. A field may be added; anything else needs a new `VERSION` and a migration.


JOB_FORMAT_VERSION = 1
SEALED_FILES = ("job", "optimization", "selection", "test", "result")  # in the order of writing


class SealError(InputError):
    def __init__(self, path: Path, what: str = "has changed since it was sealed") -> None:
        super().__init__(f"{path} {what}; restore it, or start a job in a new folder")


def write_sealed(path: Path, kind: str, content: Json) -> Json:
    """Returns what reading the file will."""
    data: Json = orjson.loads(to_json({"schema": f"{kind}/{JOB_FORMAT_VERSION}", **content}))
    data["sha256"] = json_hash(data)
    write_atomically(path, to_json(data, indent=True) + b"\n")
    return data


def read_sealed(path: Path, kind: str) -> Json:
    try:
        with open_input_file(path) as file:
            data: Json = json.load(file)
        is_whole = data["sha256"] == json_hash({k: v for k, v in data.items() if k != "sha256"})
        name, _, version = data["schema"].rpartition("/")
    except (InputError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        what = "is damaged, or is not a job's file" if path.exists() else "is missing"
        raise SealError(path, what) from None
    if name != kind or not version.isdecimal():
        raise SealError(path, f"is not the {kind} file of a job")
    if int(version) > JOB_FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}; upgrade openvlharness")
    if not is_whole:
        raise SealError(path)
    return data


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def search_folder(self) -> Path:
        return self.path / "optimization"

    @property
    def evaluation_folder(self) -> Path:
        return self.path / "evaluations"

    @property
    def prompts_file(self) -> Path:
        return self.path / "prompts.yaml"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    @property
    def status_file(self) -> Path:
        return self.path / "status.json"

    def file(self, kind: str) -> Path:
        return self.path / f"{kind}.json"

    def read(self, kind: str) -> Json | None:
        return read_sealed(self.file(kind), kind) if self.file(kind).exists() else None

    def write(self, kind: str, content: Json) -> Json:
        return write_sealed(self.file(kind), kind, content)

    def search_file_hashes(self) -> dict[str, str]:
        """The hash of each file that the search left. `optimization.json` seals them by these."""
        files = sorted(self.search_folder.glob("[!.]*.json*"))
        return {file.name: _file_hash(file) for file in files}

    def make_private(self) -> None:
        """Close a job that others can read, such as one from 0.1.0, before more is added to it."""
        for path in (*self._entries(), self.status_file):
            make_private(path)

    def _entries(self) -> list[Path]:
        return [
            *map(self.file, SEALED_FILES),
            self.search_folder,
            self.evaluation_folder,
            self.prompts_file,
            self.report_file,
        ]

    def check_unused(self) -> None:
        if self.file("job").exists():
            return
        if taken := next(filter(os.path.exists, self._entries()), None):
            raise InputError(f"{taken} is in the way, and job.json is missing; choose a new folder")

    def has_model_output(self) -> bool:
        """Whether a model has answered anything that the job has kept."""
        if self.file("selection").exists() or any(self.evaluation_folder.glob("*.json")):
            return True
        for path in self._journals():
            for _, line in Journal(path).lines():
                record = line.get("record", line)
                if line.get("reply") or record.get("messages") or record.get("final_output"):
                    return True
        return False

    def clear(self) -> None:
        """Remove what a job with no work has written, but for `job.json`."""
        for path in (
            self.file("optimization"),
            *self._journals(),
            *self.search_folder.glob("*.json"),
        ):
            path.unlink(missing_ok=True)

    def _journals(self) -> list[Path]:
        return [*self.search_folder.glob("*.jsonl"), *self.evaluation_folder.glob("*.jsonl")]

    def verify(self, *, whole: bool = True) -> None:
        """Raises `SealError` for the first file that has changed or, if `whole`, is missing."""
        sealed = {kind: data for kind in SEALED_FILES if (data := self.read(kind))}
        for kind in (
            SEALED_FILES[: SEALED_FILES.index(list(sealed)[-1])] if whole and sealed else ()
        ):
            if kind not in sealed:
                raise SealError(self.file(kind), "is missing")
        for kind, data in sealed.items():
            if data["cell_id"] != next(iter(sealed.values()))["cell_id"]:
                raise SealError(self.file(kind), "is from another job")
        for name, digest in sealed.get("optimization", {}).get("files", {}).items():
            if not (path := self.search_folder / name).exists() and whole:
                raise SealError(path, "is missing")
            if path.exists() and _file_hash(path) != digest:
                raise SealError(path)
        # A job of version 0.1.0 has neither the id nor, until it is resumed, the file.
        if self.read("inputs") is None and whole and "inputs_id" in sealed.get("job", {}):
            raise SealError(self.file("inputs"), "is missing")
        self._verify_evaluations(sealed, whole)
        if selection := sealed.get("selection"):
            envelope = selection["optimization_envelope_sha256"]
            if sealed.get("optimization", {}).get("sha256", envelope) != envelope:
                raise SealError(self.file("optimization"), "has changed since the selection")
            if self.prompts_file.exists():
                self._verify_prompts(selection["deployed_bundle"]["roles"])

    def _verify_evaluations(self, sealed: dict[str, Json], whole: bool) -> None:
        named = [id for data in sealed.values() for id in data.get("evaluation_ids", ())]
        needed = [self.evaluation_folder / f"{id}.json" for id in named if whole]
        for path in sorted({*self.evaluation_folder.glob("[!.]*.json"), *needed}):
            read_evaluation(path)

    def _verify_prompts(self, deployed: Json) -> None:
        if read_prompts(self.prompts_file) != deployed:
            raise InputError(
                f"{self.prompts_file} has changed since it was sealed; move your version elsewhere, "
                "and the job will write its own again"
            )


def read_evaluation(path: Path) -> Json:
    stored = read_sealed(path, "evaluation")
    if json_hash(stored["identity"]) != path.stem:
        raise SealError(path, "is another evaluation than its name says")
    return stored


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


RESULT_JOB_KEYS = (
    *("protocol_id", "protocol_conformant", "deviations", "method", "method_settings", "cell"),
    *("cell_id", "optimizer_seed", "condition_id", "reflection_model"),
)
RESULT_SEARCH_KEYS = ("status", "failure_kind", "error", "stop_reason", "budget", "usage")
RESULT_SELECTION_KEYS = (
    *("selection_id", "selected_candidate", "fallback_reason", "baseline_validation_score"),
    *("incumbent_validation_score", "validation_delta"),
)
RESULT_TEST_KEYS = (
    *("example_ids", "baseline_scores", "deployed_scores", "baseline_mean", "deployed_mean"),
    *("delta_pp", "valid_for_aggregation"),
)


def build_job_result(job: Json, optimization: Json, selection: Json, test: Json) -> Json:
    deployed = {"deployed_bundle_sha256": selection["deployed_bundle"]["bundle_sha256"]}
    return {
        "status": "completed" if test["valid_for_aggregation"] else "incomplete",
        **{key: job[key] for key in RESULT_JOB_KEYS},
        "grid_cell": {"method": job["method"], **job["cell"]},
        "optimization": {key: optimization[key] for key in RESULT_SEARCH_KEYS},
        "selection": {key: selection[key] for key in RESULT_SELECTION_KEYS} | deployed,
        "test": {key: test[key] for key in RESULT_TEST_KEYS},
        "usage": merge_usage(phase["usage"] for phase in (optimization, selection, test)),
    }


COPYING_SECONDS = 2  # a job and its data that were copied together differ by about this much


@dataclass(frozen=True)
class JobInputs:
    """`files` are by row id, for the rows that have any. `models` are from `model_versions`."""

    files: Mapping[str, Sequence[InputFile]]
    models: Mapping[str, str]

    def as_json(self) -> Json:
        files = {id: file_digests(files) for id, files in self.files.items()}
        models = {" ".join(map(redact_paths, name.split())): v for name, v in self.models.items()}
        return {"files": files, "models": models}

    @property
    def id(self) -> str:
        """Jobs share evaluations only if this is the same. The version stands for the scorers."""
        return json_hash([self.as_json(), __version__])[:24]

    def changes(self, folder: JobFolder) -> str:
        """What has changed since the job in `folder` began, in words. Empty if nothing has."""
        if (then := folder.read("inputs")) is None:
            return self._newer_than(folder.file("job"))
        now = self.as_json()
        ids = [
            id
            for id in then["files"] | now["files"]
            if then["files"].get(id) != now["files"].get(id)
        ]
        if ids:
            return f"the files of {pluralize(len(ids), 'row')} changed, such as row {ids[0]}"
        return changed_models(then["models"], now["models"])

    def record(self, folder: JobFolder, *, replace: bool = False) -> None:
        """A model that could not be identified earlier is added."""
        then, now = None if replace else folder.read("inputs"), self.as_json()
        if then is None or not now["models"].keys() <= then["models"].keys():
            models = (then or now)["models"] | now["models"]
            folder.write("inputs", {"rows": len(self.files), **now, "models": models})

    def _newer_than(self, job_file: Path) -> str:
        """Version 0.1.0 kept nothing of a job's files, so only their dates can tell."""
        started = job_file.stat().st_mtime + COPYING_SECONDS
        for file in (file for files in self.files.values() for file in files):
            with suppress(OSError):
                if Path(file.path).stat().st_mtime > started:
                    return (
                        f"{file.path} is newer than the job; if its content is the same, "
                        f"touch {job_file.name}"
                    )
        return ""


async def row_files(
    benchmark: Benchmark, rows: Iterable[Row], resources: BenchmarkResources
) -> dict[str, list[InputFile]]:
    """The files of each row that has any, by its id."""
    found = {}
    for row in () if isinstance(benchmark, TextTask) else rows:  # those tasks are text
        if (paths := await asyncio.to_thread(benchmark.input_files, row)) is None:
            with suppress(InputError):  # it is reported when the row is asked
                question = await benchmark.question(row, resources)
                paths = await asyncio.to_thread(question_files, question)
        if paths:
            found[row.id] = await asyncio.to_thread(hash_files, paths)
    return found
