"""The files written for each row, in upstream OpenVLHarness's formats: full trajectories,
detections, HTML reports and raw token traces.
"""

from __future__ import annotations

import base64
import os
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal

import orjson

from openvlharness.agents.types import Answer, QuestionPart
from openvlharness.api.generation import TraceError, build_raw_trace, reported_usage
from openvlharness.base.files import (
    PRIVATE_FILE_MODE,
    create_private_folder,
    write_atomically,
    write_errors_naming,
)
from openvlharness.base.text import Json, json_hash, parse_json, to_json
from openvlharness.benchmarks.benchmark import Grade
from openvlharness.evaluation.inference import RowRun
from openvlharness.evaluation.run_folder import safe_filename
from openvlharness.evaluation.store import ResultStore, RowKey, RowResult
from openvlharness.media.image import MIME_SUFFIXES, Image, ImageLimits
from openvlharness.models.adapters import native_history
from openvlharness.trajectory.events import Trajectory

TRAJECTORY_FOLDER = "full_trajectories"
ROW_FILES = (TRAJECTORY_FOLDER + "/{}.json", "htmls/{}.html", "tool_detections/{}.json")
INPUT_SNAPSHOT_FILE = "input_snapshot.json"
RAW_TRACE_FOLDER = "raw_traces"
RAW_TRACE_SUMMARY_FILE = "_summary.json"


@dataclass(frozen=True)
class RowOutput:
    """Everything to save for one row, already encoded, so that a cluster worker can return it."""

    result: RowResult
    events: bytes
    """The trajectory as JSON."""
    images: dict[str, bytes] = field(default_factory=dict)
    """Image files for the store's image folder, by file name."""
    files: dict[str, bytes] = field(default_factory=dict)
    """Other files, by path relative to the dataset's folder."""


@dataclass(frozen=True, kw_only=True)
class RowFileRenderer:
    """Renders the per-row files of one dataset as bytes, without writing them."""

    dataset: str
    model: str
    first_row_id: str
    """The row whose input is saved as an example, in `input_snapshot.json`."""
    images: Literal["files", "base64", "none"] = "files"
    """How a full trajectory includes images: as files beside it, inline, or by name only."""
    raw_traces: bool = False

    def render_files(
        self, row_run: RowRun, trajectory: Trajectory, *, html: bool, full: bool
    ) -> dict[str, bytes]:
        """A row's files by relative path. `html` adds its report, and `full` its trajectory."""
        result, name, files = row_run.result, row_file_stem(row_run.result.key), {}
        if result.detections:
            files[f"tool_detections/{name}.json"] = to_json(result.detections)
        if result.key == RowKey(self.first_row_id) and row_run.question:
            parts = [_part_to_json(part) for part in row_run.question.parts]
            snapshot = {"index": result.id, "message": parts}
            files[INPUT_SNAPSHOT_FILE] = to_json(snapshot, indent=True)
        if html and len(trajectory):
            from openvlharness.trajectory.report import render_report

            files[f"htmls/{name}.html"] = render_report(trajectory).encode()
        if full:
            files |= self._trajectory(row_run, name)
        if self.raw_traces:
            files |= raw_trace_files(row_run, name, self.model)
        return files

    def _trajectory(self, row_run: RowRun, name: str) -> dict[str, bytes]:
        result, answer, files = row_run.result, row_run.answer, dict[str, bytes]()
        record: Json = {
            "task_id": result.id,
            "dataset": self.dataset,
            "model_name": self.model,
            "agent_class": "MainAgent",
            "prediction": result.exported_prediction,
            "ground_truth": result.gold,
            "messages": self._messages(answer, name, files) if answer else [],
        }
        if result.error:
            record["error"] = result.error
        if answer and answer.exchange and answer.exchange.reply.reasoning:
            record["reasoning"] = answer.exchange.reply.reasoning
        if answer and answer.usage:
            record["usage"] = reported_usage(answer)
        return files | {f"{TRAJECTORY_FOLDER}/{name}.json": to_json(record, indent=True)}

    def _messages(self, answer: Answer, name: str, files: dict[str, bytes]) -> list[Json]:
        """The last request and reply in the provider's format. Images are added to `files`."""
        if answer.exchange is None or (request := answer.exchange.reply.request) is None:
            return []

        def url(image: Image, limits: ImageLimits) -> str:
            if self.images == "none":
                return image.name
            encoded = image.encoded(limits)
            if self.images == "base64":
                return encoded.data_url
            path = f"images/{name}_{len(files)}{MIME_SUFFIXES[encoded.mime]}"
            original = image.source if image.can_send_unchanged(limits) else None
            files[f"{TRAJECTORY_FOLDER}/{path}"] = original or base64.b64decode(encoded.base64)
            return path

        return native_history(request, answer.exchange.reply, answer.exchange.profile, url)


def raw_trace_files(row_run: RowRun, name: str, model: str) -> dict[str, bytes]:
    """A row's raw token trace, or the error that prevented it, by relative path.

    A row that hit an outage gets no file, because it will be retried.
    """
    row = {"task_id": row_run.result.id, "model_name": model}
    if row_run.result.status == "unavailable":
        return {}
    try:
        trace = build_raw_trace(row_run.answer, name)
    except TraceError as error:
        return {f"{RAW_TRACE_FOLDER}/errors/{name}.json": to_json(row | {"error": error.as_json()})}
    files = {f"{RAW_TRACE_FOLDER}/images/{file}": data for file, data in trace.images.items()}
    return files | {f"{RAW_TRACE_FOLDER}/{name}.json": to_json(row | {"messages": trace.messages})}


def summarise_raw_traces(dataset: Path) -> None:
    """Write the summary of a dataset's raw traces: how many were exported, and why others failed.

    A row that was run twice and has both a trace and an error keeps only the newer file.
    """
    if not (folder := dataset / RAW_TRACE_FOLDER).is_dir():
        return
    for error in list(folder.glob("errors/*.json")):
        if (trace := folder / error.name).exists():
            min(error, trace, key=lambda path: path.stat().st_mtime_ns).unlink()
    failures = [orjson.loads(path.read_bytes()) for path in sorted(folder.glob("errors/*.json"))]
    exported = sum(path.name != RAW_TRACE_SUMMARY_FILE for path in folder.glob("*.json"))
    summary = {
        "total_records": exported + len(failures),
        "exported_records": exported,
        "failed_records": len(failures),
        "failure_details": [{"task_id": each["task_id"], **each["error"]} for each in failures],
    }
    write_atomically(folder / RAW_TRACE_SUMMARY_FILE, to_json(summary, indent=True))


def add_grade_to_trajectory(folder: Path, key: RowKey, grade: Grade) -> None:
    """Add a row's grade to its full trajectory file, if that file exists."""
    path = folder / TRAJECTORY_FOLDER / f"{row_file_stem(key)}.json"
    correct = None if grade.score is None else grade.score == 1
    raw = {"read": grade.read, "explanation": grade.explanation}
    with suppress(FileNotFoundError, orjson.JSONDecodeError), path.open("r+b") as file:
        record = parse_json(file.read())
        record["eval"] = {"correct": correct, "score": grade.score, "raw": raw}
        file.seek(0)
        file.write(to_json(record, indent=True))
        file.truncate()


def read_row_files(source: Path, old: RowKey, new: RowKey) -> dict[str, bytes]:
    """Read the files of the row `old`, renamed and rewritten for its new key, by relative path."""
    name, new_name, files = row_file_stem(old), row_file_stem(new), dict[str, bytes]()
    for pattern in ROW_FILES:
        with suppress(FileNotFoundError):
            files[pattern.format(new_name)] = (source / pattern.format(name)).read_bytes()

    def rename_image(image: re.Match[str]) -> str:
        path = f"images/{new_name}_{image[1]}"
        with suppress(FileNotFoundError):
            data = (source / TRAJECTORY_FOLDER / f"images/{name}_{image[1]}").read_bytes()
            files[f"{TRAJECTORY_FOLDER}/{path}"] = data
        return f'"{path}"'

    if data := files.pop(trajectory := f"{TRAJECTORY_FOLDER}/{new_name}.json", None):
        with suppress(ValueError):  # a killed process may have left it truncated
            text = re.sub(rf'"images/{re.escape(name)}_(\d+\.\w+)"', rename_image, data.decode())
            record = parse_json(text.encode()) | {"task_id": new.id}
            files[trajectory] = to_json(record, indent=True)
    return files


def remove_row_files(folder: Path, key: RowKey) -> None:
    for pattern in ROW_FILES:
        (folder / pattern.format(row_file_stem(key))).unlink(missing_ok=True)


def row_file_stem(key: RowKey) -> str:
    """A portable file name for a row: its id, plus a hash if the id had to be altered."""
    name = safe_filename(re.sub(r"[^\x00-\x7f]", "_", key.id[:100]))
    name += "" if name == key.id else f"-{json_hash(key.id)[:8]}"
    return f"{name}.repeat{key.repeat + 1}" if key.repeat else name


def _part_to_json(part: QuestionPart) -> Json:
    if isinstance(part, str):
        return {"type": "text", "value": part}
    return {"type": "image" if isinstance(part, Image) else "video", "value": part.name}


def save_row_output(store: ResultStore, output: RowOutput) -> None:
    """Write a row's images and files, then its result, so that a stored row has all its files."""
    for name, data in output.images.items():
        if not (path := store.image_folder / name).exists():
            partial = path.with_name(f".{threading.get_ident()}.partial")
            write_private(partial, data)
            partial.replace(path)
    for name, data in output.files.items():
        # An image that is already in the store is hard-linked to save space.
        same = [store.image_folder / n for n, image in output.images.items() if image is data]
        if not (same and _try_hard_link(same[0], store.folder / name)):
            write_private(store.folder / name, data)
    store.add(output.result, output.events)


def write_private(path: Path, data: bytes) -> None:
    """Write a file that only its owner can read, creating its folder if needed."""
    try:
        file = _create(path)
    except (FileExistsError, FileNotFoundError):
        create_private_folder(path.parent)
        path.unlink(missing_ok=True)  # do not overwrite through a hard link
        file = _create(path)
    with write_errors_naming(path), file:
        file.write(data)


def _create(path: Path) -> BinaryIO:
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, PRIVATE_FILE_MODE))


def _try_hard_link(source: Path, path: Path) -> bool:
    """Hard-link `path` to `source`, replacing any file there. Returns whether it succeeded."""
    for _ in range(2):
        with suppress(OSError):
            os.link(source, path)
            return True
        create_private_folder(path.parent)
        path.unlink(missing_ok=True)
    return False
