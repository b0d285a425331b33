"""The files and models behind a job's results, which must not change while the job is in use."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from openvlharness.base.errors import InputError
from openvlharness.base.json_text import json_hash
from openvlharness.base.redact import redact_paths
from openvlharness.base.text import Json, counted
from openvlharness.base.version import __version__
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.resources import Resources
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.text.task import Task
from openvlharness.evaluation.identity import changed_models
from openvlharness.evaluation.input_files import digests, hashed, question_files
from openvlharness.evaluation.results import InputFile
from openvlharness.optimizers.folder import JobFolder

COPYING_SECONDS = 2  # a job and its data that were copied together differ by about this much


@dataclass(frozen=True)
class JobInputs:
    """`files` are by row id, for the rows that have any. `models` are from `model_versions`."""

    files: Mapping[str, Sequence[InputFile]]
    models: Mapping[str, str]

    def as_json(self) -> Json:
        files = {id: digests(files) for id, files in self.files.items()}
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
            return f"the files of {counted(len(ids), 'row')} changed, such as row {ids[0]}"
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
    benchmark: Benchmark, rows: Iterable[Row], resources: Resources
) -> dict[str, list[InputFile]]:
    """The files of each row that has any, by its id."""
    found = {}
    for row in () if isinstance(benchmark, Task) else rows:  # those tasks are text
        if (paths := await asyncio.to_thread(benchmark.input_files, row)) is None:
            with suppress(InputError):  # it is reported when the row is asked
                question = await benchmark.question(row, resources)
                paths = await asyncio.to_thread(question_files, question)
        if paths:
            found[row.id] = await asyncio.to_thread(hashed, paths)
    return found
