"""The per-row files of a run in OpenVLHarness's format: trajectories, detections, reports and
raw traces.
"""

from __future__ import annotations

import base64
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import orjson

from openvlharness.agents.types import Answer
from openvlharness.api.generation import TraceError, build_raw_trace, reported_usage
from openvlharness.base.files import write_atomically
from openvlharness.base.text import Json, json_hash, parse_json, to_json
from openvlharness.benchmarks.benchmark import Grade
from openvlharness.evaluation.run_folder import safe_filename
from openvlharness.evaluation.store import RowKey, RowRun
from openvlharness.media.image import MIME_SUFFIXES, Image, ImageLimits
from openvlharness.models.adapters import native_history
from openvlharness.trajectory.events import Trajectory

RAW_TRACE_FOLDER = "raw_traces"
RAW_TRACE_SUMMARY_FILE = "_summary.json"


def raw_trace_files(row_run: RowRun, name: str, model: str) -> dict[str, bytes]:
    """By path. An outage gets none, since its row is asked again."""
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
    """A row that was asked twice keeps only the later of its trace and its error."""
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


TRAJECTORY_FOLDER = "full_trajectories"
ROW_FILES = (TRAJECTORY_FOLDER + "/{}.json", "htmls/{}.html", "tool_detections/{}.json")
INPUT_SNAPSHOT_FILE = "input_snapshot.json"


@dataclass(frozen=True)
class RowFileRenderer:
    """`first` is the id of the row whose input is shown as an example."""

    dataset: str
    model: str
    first_row_id: str
    images: Literal["files", "base64", "none"] = "files"
    raw_traces: bool = False

    def render_files(
        self, row_run: RowRun, trajectory: Trajectory, *, html: bool, full: bool
    ) -> dict[str, bytes]:
        result, name, files = row_run.result, row_file_stem(row_run.result.key), {}
        if result.detections:
            files[f"tool_detections/{name}.json"] = to_json(result.detections)
        if result.key == RowKey(self.first_row_id) and row_run.question:
            parts = [_part_to_json(part) for part in row_run.question.parts]
            files[INPUT_SNAPSHOT_FILE] = to_json(
                {"index": result.id, "message": parts}, indent=True
            )
        if html and len(trajectory):
            from openvlharness.trajectory.report import render_report

            files[f"htmls/{name}.html"] = render_report(trajectory).encode()
        if full:
            files |= self._trajectory(row_run, name)
        if self.raw_traces:
            files |= raw_trace_files(row_run, name, self.model)
        return files

    def _trajectory(self, asking: RowRun, name: str) -> dict[str, bytes]:
        result, answer, files = asking.result, asking.answer, dict[str, bytes]()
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
        if answer.exchange is None or (request := answer.exchange.reply.request) is None:
            return []

        def url(image: Image, limits: ImageLimits) -> str:
            if self.images == "none":
                return image.name
            encoded = image.encoded(limits)
            if self.images == "base64":
                return encoded.data_url
            path = f"images/{name}_{len(files)}{MIME_SUFFIXES[encoded.mime]}"
            as_it_came = image.source if image.can_send_unchanged(limits) else None
            files[f"{TRAJECTORY_FOLDER}/{path}"] = as_it_came or base64.b64decode(encoded.base64)
            return path

        return native_history(request, answer.exchange.reply, answer.exchange.profile, url)


def add_grade_to_trajectory(folder: Path, key: RowKey, grade: Grade) -> None:
    """Put a row's grade in its full trajectory, if it has one."""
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
    """A row's files in a data set's folder, by the paths that they have under its new id."""
    name, new_name, files = row_file_stem(old), row_file_stem(new), dict[str, bytes]()
    for pattern in ROW_FILES:
        with suppress(FileNotFoundError):
            files[pattern.format(new_name)] = (source / pattern.format(name)).read_bytes()

    def renamed(image: re.Match[str]) -> str:
        path = f"images/{new_name}_{image[1]}"
        with suppress(FileNotFoundError):
            data = (source / TRAJECTORY_FOLDER / f"images/{name}_{image[1]}").read_bytes()
            files[f"{TRAJECTORY_FOLDER}/{path}"] = data
        return f'"{path}"'

    if data := files.pop(trajectory := f"{TRAJECTORY_FOLDER}/{new_name}.json", None):
        with suppress(ValueError):  # a kill may have cut it short
            text = re.sub(rf'"images/{re.escape(name)}_(\d+\.\w+)"', renamed, data.decode())
            files[trajectory] = to_json(
                parse_json(text.encode()) | {"task_id": new.id}, indent=True
            )
    return files


def remove_row_files(folder: Path, key: RowKey) -> None:
    for pattern in ROW_FILES:
        (folder / pattern.format(row_file_stem(key))).unlink(missing_ok=True)


def row_file_stem(key: RowKey) -> str:
    """The id, if every system takes it as a name. Otherwise a hash keeps it apart from others."""
    name = safe_filename(re.sub(r"[^\x00-\x7f]", "_", key.id[:100]))
    name += "" if name == key.id else f"-{json_hash(key.id)[:8]}"
    return f"{name}.repeat{key.repeat + 1}" if key.repeat else name


def _part_to_json(part: Any) -> Json:
    if isinstance(part, str):
        return {"type": "text", "value": part}
    return {"type": "image" if isinstance(part, Image) else "video", "value": part.name}
