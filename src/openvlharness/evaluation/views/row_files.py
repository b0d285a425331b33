"""The files that OpenVLHarness writes for each row."""

from __future__ import annotations

import base64
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import orjson

from openvlharness.agents.answer import Answer
from openvlharness.api.generation import reported_usage
from openvlharness.base.json_text import json_hash, parse_json, to_json
from openvlharness.base.text import Json
from openvlharness.benchmarks.scoring import Grade
from openvlharness.evaluation.asking import Asking
from openvlharness.evaluation.results import Key
from openvlharness.evaluation.runs import safe_name
from openvlharness.evaluation.views.raw_traces import raw_trace_files
from openvlharness.media.encode import SUFFIXES, ImageLimits
from openvlharness.media.image import Image
from openvlharness.models.history import native_history
from openvlharness.trajectory.record import Trajectory

TRAJECTORIES = "full_trajectories"
ROW_FILES = (TRAJECTORIES + "/{}.json", "htmls/{}.html", "tool_detections/{}.json")
SNAPSHOT = "input_snapshot.json"


@dataclass(frozen=True)
class RowViews:
    """`first` is the id of the row whose input is shown as an example."""

    dataset: str
    model: str
    first: str
    images: Literal["files", "base64", "none"] = "files"
    raw_traces: bool = False

    def files(
        self, asking: Asking, trajectory: Trajectory, *, html: bool, full: bool
    ) -> dict[str, bytes]:
        result, name, files = asking.result, file_name(asking.result.key), {}
        if result.detections:
            files[f"tool_detections/{name}.json"] = to_json(result.detections)
        if result.key == Key(self.first) and asking.question:
            parts = [_part(part) for part in asking.question.parts]
            files[SNAPSHOT] = to_json({"index": result.id, "message": parts}, indent=True)
        if html and len(trajectory):
            from openvlharness.trajectory.report import render

            files[f"htmls/{name}.html"] = render(trajectory).encode()
        if full:
            files |= self._trajectory(asking, name)
        if self.raw_traces:
            files |= raw_trace_files(asking, name, self.model)
        return files

    def _trajectory(self, asking: Asking, name: str) -> dict[str, bytes]:
        result, answer, files = asking.result, asking.answer, dict[str, bytes]()
        record: Json = {
            "task_id": result.id,
            "dataset": self.dataset,
            "model_name": self.model,
            "agent_class": "MainAgent",
            "prediction": result.exported,
            "ground_truth": result.gold,
            "messages": self._messages(answer, name, files) if answer else [],
        }
        if result.error:
            record["error"] = result.error
        if answer and answer.exchange and answer.exchange.reply.reasoning:
            record["reasoning"] = answer.exchange.reply.reasoning
        if answer and answer.usage:
            record["usage"] = reported_usage(answer)
        return files | {f"{TRAJECTORIES}/{name}.json": to_json(record, indent=True)}

    def _messages(self, answer: Answer, name: str, files: dict[str, bytes]) -> list[Json]:
        if answer.exchange is None or (request := answer.exchange.reply.request) is None:
            return []

        def url(image: Image, limits: ImageLimits) -> str:
            if self.images == "none":
                return image.name
            encoded = image.encoded(limits)
            if self.images == "base64":
                return encoded.data_url
            path = f"images/{name}_{len(files)}{SUFFIXES[encoded.mime]}"
            as_it_came = image.source if image.is_sent_as_it_is(limits) else None
            files[f"{TRAJECTORIES}/{path}"] = as_it_came or base64.b64decode(encoded.base64)
            return path

        return native_history(request, answer.exchange.reply, answer.exchange.profile, url)


def add_grade(folder: Path, key: Key, grade: Grade) -> None:
    """Put a row's grade in its full trajectory, if it has one."""
    path = folder / TRAJECTORIES / f"{file_name(key)}.json"
    correct = None if grade.score is None else grade.score == 1
    raw = {"read": grade.read, "explanation": grade.explanation}
    with suppress(FileNotFoundError, orjson.JSONDecodeError), path.open("r+b") as file:
        record = parse_json(file.read())
        record["eval"] = {"correct": correct, "score": grade.score, "raw": raw}
        file.seek(0)
        file.write(to_json(record, indent=True))
        file.truncate()


def read_row_files(source: Path, old: Key, new: Key) -> dict[str, bytes]:
    """A row's files in a data set's folder, by the paths that they have under its new id."""
    name, new_name, files = file_name(old), file_name(new), dict[str, bytes]()
    for pattern in ROW_FILES:
        with suppress(FileNotFoundError):
            files[pattern.format(new_name)] = (source / pattern.format(name)).read_bytes()

    def renamed(image: re.Match[str]) -> str:
        path = f"images/{new_name}_{image[1]}"
        with suppress(FileNotFoundError):
            data = (source / TRAJECTORIES / f"images/{name}_{image[1]}").read_bytes()
            files[f"{TRAJECTORIES}/{path}"] = data
        return f'"{path}"'

    if data := files.pop(trajectory := f"{TRAJECTORIES}/{new_name}.json", None):
        with suppress(ValueError):  # a kill may have cut it short
            text = re.sub(rf'"images/{re.escape(name)}_(\d+\.\w+)"', renamed, data.decode())
            files[trajectory] = to_json(
                parse_json(text.encode()) | {"task_id": new.id}, indent=True
            )
    return files


def remove_row_files(folder: Path, key: Key) -> None:
    for pattern in ROW_FILES:
        (folder / pattern.format(file_name(key))).unlink(missing_ok=True)


def file_name(key: Key) -> str:
    """The id, if every system takes it as a name. Otherwise a hash keeps it apart from others."""
    name = safe_name(re.sub(r"[^\x00-\x7f]", "_", key.id[:100]))
    name += "" if name == key.id else f"-{json_hash(key.id)[:8]}"
    return f"{name}.repeat{key.repeat + 1}" if key.repeat else name


def _part(part: Any) -> Json:
    if isinstance(part, str):
        return {"type": "text", "value": part}
    return {"type": "image" if isinstance(part, Image) else "video", "value": part.name}
