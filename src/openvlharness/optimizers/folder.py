"""A job's folder. Its files are sealed: each holds the hash of the rest of itself.

This is a stored format. A field may be added; anything else needs a new `VERSION` and a migration.
"""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

import orjson

from openvlharness.base.errors import InputError
from openvlharness.base.files import opened, write_atomically
from openvlharness.base.journal import Journal
from openvlharness.base.json_text import json_hash, to_json
from openvlharness.base.permissions import make_private
from openvlharness.base.text import Json
from openvlharness.config.prompts import read_prompts

VERSION = 1
SEALED = ("job", "optimization", "selection", "test", "result")  # in the order of writing


class SealError(InputError):
    def __init__(self, path: Path, what: str = "has changed since it was sealed") -> None:
        super().__init__(f"{path} {what}; restore it, or start a job in a new folder")


def write_sealed(path: Path, kind: str, content: Json) -> Json:
    """Returns what reading the file will."""
    data: Json = orjson.loads(to_json({"schema": f"{kind}/{VERSION}", **content}))
    data["sha256"] = json_hash(data)
    write_atomically(path, to_json(data, indent=True) + b"\n")
    return data


def read_sealed(path: Path, kind: str) -> Json:
    try:
        with opened(path) as file:
            data: Json = json.load(file)
        is_whole = data["sha256"] == json_hash({k: v for k, v in data.items() if k != "sha256"})
        name, _, version = data["schema"].rpartition("/")
    except (InputError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        what = "is damaged, or is not a job's file" if path.exists() else "is missing"
        raise SealError(path, what) from None
    if name != kind or not version.isdecimal():
        raise SealError(path, f"is not the {kind} file of a job")
    if int(version) > VERSION:
        raise InputError(f"{path} has format version {version}; upgrade openvlharness")
    if not is_whole:
        raise SealError(path)
    return data


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def search(self) -> Path:
        return self.path / "optimization"

    @property
    def evaluations(self) -> Path:
        return self.path / "evaluations"

    @property
    def prompts(self) -> Path:
        return self.path / "prompts.yaml"

    @property
    def page(self) -> Path:
        return self.path / "report.html"

    @property
    def status(self) -> Path:
        return self.path / "status.json"

    def file(self, kind: str) -> Path:
        return self.path / f"{kind}.json"

    def read(self, kind: str) -> Json | None:
        return read_sealed(self.file(kind), kind) if self.file(kind).exists() else None

    def write(self, kind: str, content: Json) -> Json:
        return write_sealed(self.file(kind), kind, content)

    def search_files(self) -> dict[str, str]:
        """The hash of each file that the search left. `optimization.json` seals them by these."""
        files = sorted(self.search.glob("[!.]*.json*"))
        return {file.name: _file_hash(file) for file in files}

    def make_private(self) -> None:
        """Close a job that others can read, such as one from 0.1.0, before more is added to it."""
        for path in (*self._entries(), self.status):
            make_private(path)

    def _entries(self) -> list[Path]:
        return [*map(self.file, SEALED), self.search, self.evaluations, self.prompts, self.page]

    def check_unused(self) -> None:
        if self.file("job").exists():
            return
        if taken := next(filter(os.path.exists, self._entries()), None):
            raise InputError(f"{taken} is in the way, and job.json is missing; choose a new folder")

    def holds_work(self) -> bool:
        """Whether a model has answered anything that the job has kept."""
        if self.file("selection").exists() or any(self.evaluations.glob("*.json")):
            return True
        for path in self._journals():
            for _, line in Journal(path).lines():
                record = line.get("record", line)
                if line.get("reply") or record.get("messages") or record.get("final_output"):
                    return True
        return False

    def clear(self) -> None:
        """Remove what a job with no work has written, but for `job.json`."""
        for path in (self.file("optimization"), *self._journals(), *self.search.glob("*.json")):
            path.unlink(missing_ok=True)

    def _journals(self) -> list[Path]:
        return [*self.search.glob("*.jsonl"), *self.evaluations.glob("*.jsonl")]

    def verify(self, *, whole: bool = True) -> None:
        """Raises `SealError` for the first file that has changed or, if `whole`, is missing."""
        sealed = {kind: data for kind in SEALED if (data := self.read(kind))}
        for kind in SEALED[: SEALED.index(list(sealed)[-1])] if whole and sealed else ():
            if kind not in sealed:
                raise SealError(self.file(kind), "is missing")
        for kind, data in sealed.items():
            if data["cell_id"] != next(iter(sealed.values()))["cell_id"]:
                raise SealError(self.file(kind), "is from another job")
        for name, digest in sealed.get("optimization", {}).get("files", {}).items():
            if not (path := self.search / name).exists() and whole:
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
            if self.prompts.exists():
                self._verify_prompts(selection["deployed_bundle"]["roles"])

    def _verify_evaluations(self, sealed: dict[str, Json], whole: bool) -> None:
        named = [id for data in sealed.values() for id in data.get("evaluation_ids", ())]
        needed = [self.evaluations / f"{id}.json" for id in named if whole]
        for path in sorted({*self.evaluations.glob("[!.]*.json"), *needed}):
            read_evaluation(path)

    def _verify_prompts(self, deployed: Json) -> None:
        if read_prompts(self.prompts) != deployed:
            raise InputError(
                f"{self.prompts} has changed since it was sealed; move your version elsewhere, "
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
