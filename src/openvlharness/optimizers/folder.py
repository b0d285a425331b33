"""An optimizer job's folder: reading, writing and verifying its files, and detecting changed
inputs.
"""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from openvlharness.base.errors import InputError
from openvlharness.base.files import Journal, make_private
from openvlharness.base.redact import redact_paths
from openvlharness.base.text import Json, json_hash, pluralize
from openvlharness.base.version import __version__
from openvlharness.benchmarks.benchmark import Benchmark, BenchmarkResources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.text.task import TextTask
from openvlharness.config.documents import read_prompts
from openvlharness.evaluation.identity import changed_models
from openvlharness.evaluation.input_hashes import file_digests, hash_files, question_files
from openvlharness.evaluation.store import InputFile
from openvlharness.optimizers.sealed import (
    SealedFile,
    SealedInputs,
    SealedJob,
    SealedResult,
    SealedSearch,
    SealedSelection,
    SealedTest,
    SealError,
    read_sealed,
    write_sealed,
)

SealedT = TypeVar("SealedT", bound=SealedFile)
# In the order in which a job writes them.
SEALED_FILES: tuple[type[SealedFile], ...]
SEALED_FILES = (SealedJob, SealedSearch, SealedSelection, SealedTest, SealedResult)
COPYING_SECONDS = 2  # tolerated gap in mtime when a job and its data were copied together


class JobFolder:
    """The paths within an optimizer job's folder, and typed access to its sealed files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.search_folder = path / "optimization"
        self.evaluation_folder = path / "evaluations"
        self.prompts_file = path / "prompts.yaml"
        self.report_file = path / "report.html"
        self.status_file = path / "status.json"
        self.flags_file = path / "solver_flags.json"

    def file(self, kind: str) -> Path:
        return self.path / f"{kind}.json"

    def read(self, model: type[SealedT]) -> SealedT | None:
        """Read and verify one of the sealed files. None if it does not exist yet."""
        path = self.file(model.kind)
        return model.from_json(read_sealed(path, model.kind), path) if path.exists() else None

    def write(self, content: SealedT) -> SealedT:
        """Seal and write one of the files. Returns the content as reading it would."""
        path = self.file(content.kind)
        return content.from_json(write_sealed(path, content.kind, content.model_dump()), path)

    def search_file_hashes(self) -> dict[str, str]:
        """The SHA-256 of each file that the search wrote, for `optimization.json` to seal."""
        files = sorted(self.search_folder.glob("[!.]*.json*"))
        return {file.name: _file_hash(file) for file in files}

    def make_private(self) -> None:
        """Restrict the job's files to their owner. Version 0.1.0 left them readable by others."""
        for path in (*self._entries(), self.status_file):
            make_private(path)

    def _entries(self) -> list[Path]:
        sealed = [self.file(model.kind) for model in SEALED_FILES]
        folders = self.search_folder, self.evaluation_folder
        return [*sealed, *folders, self.prompts_file, self.report_file]

    def check_unused(self) -> None:
        """Raise `InputError` if a new job would overwrite files that belong to no job."""
        if self.file("job").exists():
            return
        if taken := next(filter(os.path.exists, self._entries()), None):
            raise InputError(f"{taken} is in the way, and job.json is missing; choose a new folder")

    def has_model_output(self) -> bool:
        """Whether the job has stored any reply from a model, which starting over would lose."""
        if self.file("selection").exists() or any(self.evaluation_folder.glob("*.json")):
            return True
        for path in self._journals():
            for _, line in Journal(path).lines():
                record = line.get("record", line)
                if line.get("reply") or record.get("messages") or record.get("final_output"):
                    return True
        return False

    def clear(self) -> None:
        """Delete the journals and search files of a job that has no model output."""
        search_files = self.search_folder.glob("*.json")
        for path in (self.file("optimization"), *self._journals(), *search_files):
            path.unlink(missing_ok=True)

    def _journals(self) -> list[Path]:
        return [*self.search_folder.glob("*.jsonl"), *self.evaluation_folder.glob("*.jsonl")]

    def verify(self, *, whole: bool = True) -> None:
        """Check every file's checksum, and that the files belong together.

        Raises `SealError` for the first file that has changed or, if `whole`, is missing.
        """
        files = (
            job := self.read(SealedJob),
            search := self.read(SealedSearch),
            selection := self.read(SealedSelection),
            test := self.read(SealedTest),
            self.read(SealedResult),
        )
        present = [file for file in files if file]
        for model, file in zip(SEALED_FILES, present, strict=False):
            if whole and file.kind != model.kind:  # a later file exists
                raise SealError(self.file(model.kind), "is missing")
        for file in present:
            if file.cell_id != present[0].cell_id:
                raise SealError(self.file(file.kind), "is from another job")
        for name, digest in search.files.items() if search else ():
            if not (path := self.search_folder / name).exists() and whole:
                raise SealError(path, "is missing")
            if path.exists() and _file_hash(path) != digest:
                raise SealError(path)
        # A job of version 0.1.0 has no `inputs_id`, and no `inputs.json` until it is resumed.
        if self.read(SealedInputs) is None and whole and job and job.inputs_id:
            raise SealError(self.file("inputs"), "is missing")
        ids = [id for phase in (selection, test) if phase and whole for id in phase.evaluation_ids]
        needed = [self.evaluation_folder / f"{id}.json" for id in ids]
        for path in sorted({*self.evaluation_folder.glob("[!.]*.json"), *needed}):
            read_evaluation(path)
        if selection:
            self._verify_selection(selection, search)

    def _verify_selection(self, selection: SealedSelection, search: SealedSearch | None) -> None:
        if search and search.sha256 != selection.optimization_envelope_sha256:
            raise SealError(self.file("optimization"), "has changed since the selection")
        deployed = selection.deployed_bundle.roles
        if self.prompts_file.exists() and read_prompts(self.prompts_file) != deployed:
            raise InputError(
                f"{self.prompts_file} has changed since it was sealed; move your version "
                "elsewhere, and the job will write its own again"
            )


def read_evaluation(path: Path) -> Json:
    """Read a sealed evaluation of one bundle on one split, and check its file name."""
    stored = read_sealed(path, "evaluation")
    if json_hash(stored["identity"]) != path.stem:
        raise SealError(path, "is another evaluation than its name says")
    return stored


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class JobInputs:
    """The input files and model versions that a job's results depend on."""

    files: Mapping[str, Sequence[InputFile]]
    """The files of each row that has any, by row id."""
    models: Mapping[str, str]
    """The result of `model_versions`."""

    def as_json(self) -> Json:
        files = {id: file_digests(files) for id, files in self.files.items()}
        models = {" ".join(map(redact_paths, name.split())): v for name, v in self.models.items()}
        return {"files": files, "models": models}

    @property
    def id(self) -> str:
        """A hash that two jobs must have in common to share evaluations.

        It includes the package's version, because scorers may change between releases.
        """
        return json_hash([self.as_json(), __version__])[:24]

    def changes(self, folder: JobFolder) -> str:
        """Describe the inputs that changed since the job in `folder` began. Empty if none did."""
        if (stored := folder.read(SealedInputs)) is None:
            return self._newer_than(folder.file("job"))
        current = self.as_json()
        files = current["files"]
        if ids := [id for id in stored.files | files if stored.files.get(id) != files.get(id)]:
            return f"the files of {pluralize(len(ids), 'row')} changed, such as row {ids[0]}"
        return changed_models(stored.models, current["models"])

    def record(self, folder: JobFolder, *, replace: bool = False) -> None:
        """Write `inputs.json`, or add to it the models that could not be identified earlier."""
        stored, current = None if replace else folder.read(SealedInputs), self.as_json()
        if stored is None or not current["models"].keys() <= stored.models.keys():
            models = (stored.models if stored else {}) | current["models"]
            folder.write(SealedInputs(rows=len(self.files), files=current["files"], models=models))

    def _newer_than(self, job_file: Path) -> str:
        """Name an input file that is newer than a job of version 0.1.0, which stored no digests."""
        started = job_file.stat().st_mtime + COPYING_SECONDS
        for file in (file for files in self.files.values() for file in files):
            with suppress(OSError):
                if Path(file.path).stat().st_mtime > started:
                    advice = f"if its content is the same, touch {job_file.name}"
                    return f"{file.path} is newer than the job; {advice}"
        return ""


async def row_files(
    benchmark: Benchmark, rows: Iterable[Row], resources: BenchmarkResources
) -> dict[str, list[InputFile]]:
    """Hash the input files of each row that has any, by row id."""
    found = {}
    for row in () if isinstance(benchmark, TextTask) else rows:  # text tasks have no files
        if (paths := await asyncio.to_thread(benchmark.input_files, row)) is None:
            with suppress(InputError):  # reported when the row is run
                question = await benchmark.question(row, resources)
                paths = await asyncio.to_thread(question_files, question)
        if paths:
            found[row.id] = await asyncio.to_thread(hash_files, paths)
    return found
