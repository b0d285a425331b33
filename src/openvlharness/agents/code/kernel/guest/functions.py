"""The cell functions `ReturnAnswer`, `show`, `vlm` and `Time`, and proxies of the host's tools."""

from __future__ import annotations

import ast
import json
import linecache
import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any

import numpy as np
from PIL import Image

from .frames import FrameImage, Frames, HostClient, VisualFeedback, as_list, to_host_image

_MAX_ANSWER_CHARS = 200_000

MAX_LIST_LABEL = 30  # a longer expression says less than the frame's number


class AnswerSlot:
    """Implements `ReturnAnswer`, and holds the last answer that a cell submitted, as JSON."""

    def __init__(self) -> None:
        self.submitted: str | None = None

    def ReturnAnswer(self, answer: Any) -> None:
        """Submit the final answer: text or a finite number, or a list or dict where the question
        asks for JSON. The cell runs on, and the last call counts."""
        value = _to_json_value(answer.strip() if isinstance(answer, str) else answer)
        if value is None:
            raise TypeError("the answer is None; give text or a number")
        if value == "":
            raise ValueError("the answer is empty")
        if len(text := json.dumps(value)) > _MAX_ANSWER_CHARS:
            raise ValueError(f"the answer is longer than {_MAX_ANSWER_CHARS:,} characters")
        self.submitted = text


def _to_json_value(value: object) -> object:
    match value:
        case np.ndarray():
            return _to_json_value(list(value) if value.ndim else value[()])
        case np.floating() | float():
            if not math.isfinite(value):
                raise ValueError(f"the answer holds {value}; find out why, or give an estimate")
            return float(str(value))  # float32(0.1) is 0.1, not 0.10000000149
        case np.integer() | np.bool_():
            return value.item()
        case None | int() | str():
            return value
        case list() | tuple():
            return [_to_json_value(item) for item in value]
        case dict():
            return {str(key): _to_json_value(item) for key, item in value.items()}
    raise TypeError(f"the answer must be text or a number, not {type(value).__name__}")


class ImageDisplay:
    """Implements `show`: sends up to `images_left` images to the host, and counts the rest."""

    def __init__(self, host: HostClient, render: Callable[[Any], Image.Image]) -> None:
        self._host = host
        self._render = render
        self.images_left = self.dropped = 0

    def show(self, *images: Any, label: str = "") -> None:
        """Look at pictures: they come with the cell's feedback. Takes frames, PIL images, arrays,
        VisualFeedback, figures, or lists of them. `plt.show()` shows all open figures."""
        labels = [] if label else _argument_sources(sys._getframe(1))
        if len(labels) != len(images):
            labels = [str(label)] * len(images)
        for image, text in zip(images, labels, strict=True):
            self._show(image, text)

    def send(self, render: Callable[[], object], label: str = "figure") -> None:
        if self.images_left <= 0:
            self.dropped += 1
            return
        self._host.call("show", render(), label[:200])
        self.images_left -= 1

    def _show(self, value: Any, label: str) -> None:
        if isinstance(value, list | tuple | Frames):
            for position, item in enumerate(value):
                stem = label if len(label) <= MAX_LIST_LABEL else "image"
                self._show(item, f"{stem}[{position}]" if len(value) > 1 else label)
        elif isinstance(value, VisualFeedback):
            print(f"[{label or value.source}] {value.description}")
            frame = "" if value.frame_index is None else f" (frame {value.frame_index})"
            self._show(value.image, (label or value.source) + frame)
        elif isinstance(value, FrameImage) and value.readonly:
            self.send(partial(to_host_image, value), f"{label} (frame {value.frame_index})".strip())
        else:
            self.send(partial(self._render, value), label)
            if hasattr(value, "savefig") and (pyplot := sys.modules.get("matplotlib.pyplot")):
                pyplot.close(value)  # or it would be shown again when the cell ends


def _argument_sources(caller: FrameType) -> list[str]:
    """The source text of each argument of the call that `caller` is making, for image labels."""
    first, last, start, end = next(islice(caller.f_code.co_positions(), caller.f_lasti // 2, None))
    lines = [line.encode() for line in linecache.getlines(caller.f_code.co_filename)]
    if first is None or not (lines := lines[first - 1 : last]):
        return []
    lines[-1] = lines[-1][:end]
    try:
        call = ast.parse(b"(" + b"".join(lines)[start:] + b")", mode="eval").body
    except (SyntaxError, ValueError):
        return []
    return [ast.unparse(argument) for argument in call.args] if isinstance(call, ast.Call) else []


class Vlm:
    """A fresh look by a vision model that sees only these images and this question. Each call
    prints and returns its reply, which starts with `[VLM Error]` if the call failed."""

    def __init__(self, host: HostClient) -> None:
        self._host = host

    def locate(self, images: Any, question: str) -> str:
        """Where something is, as text with x and y from 0 to 1000 across the image, or
        `Not visible`. Reads the first 8 images."""
        return self._ask("locate", images, question, 8)

    def ask_with_thinking(self, images: Any, question: str) -> str:
        """A short, reasoned answer about what the images show. Reads the first 64."""
        return self._ask("ask_with_thinking", images, question, 64)

    def _ask(self, kind: str, images: Any, question: str, max_images: int) -> str:
        if not isinstance(question, str) or not question.strip():
            raise TypeError(f"vlm.{kind} takes the images first, and then a question as text")
        if len(images := as_list(images)) > max_images:
            print(f"[vlm.{kind}] Only the first {max_images} of {len(images)} images are sent.")
        references = [to_host_image(image) for image in images[:max_images]]
        reply = self._host.call("vlm", kind, references, question)
        print(f"[vlm.{kind}] Q: {question}\n[vlm.{kind}] A: {reply}")
        return str(reply)


class Time:
    """By the video's own timestamps. With several videos, give `video_index`, from 1."""

    def __init__(self, host: HostClient) -> None:
        self._host = host

    def frame_to_seconds(self, frame_index: Any, video_index: int | None = None) -> float:
        if isinstance(frame_index, FrameImage):
            frame_index, video_index = frame_index.frame_index, frame_index.group
        return float(self._host.call("seconds", video_index, round(frame_index)))

    def seconds_to_frame(self, seconds: float, video_index: int | None = None) -> int:
        """The absolute index of the nearest frame."""
        return int(self._host.call("frame_at", video_index, float(seconds)))

    get_frame_at_time = seconds_to_frame

    def frame_range_to_seconds(
        self, start_frame: int, end_frame: int, video_index: int | None = None
    ) -> float:
        """The time that passes between two frames."""
        start = self.frame_to_seconds(start_frame, video_index)
        return self.frame_to_seconds(end_frame, video_index) - start


class ToolResult(str):
    """What a tool says. It also has `.data` (a dict), `.boxes` (x1, y1, x2, y2 in pixels) with
    their `.labels`, and `.images`, which you can `show`."""

    data: dict[str, Any]
    boxes: list[tuple[float, ...]]
    labels: list[str]
    images: list[FrameImage]


def make_tool_function(host: HostClient, spec: Mapping[str, Any]) -> Callable[..., ToolResult]:
    """Build the function through which cells call one of the host's tools, such as OCR."""
    name, parameters = spec["name"], spec["parameters"]

    def call(*args: Any, **kwargs: Any) -> ToolResult:
        if len(args) > len(parameters) or set(parameters[: len(args)]) & set(kwargs):
            raise TypeError(f"{name}() takes {', '.join(parameters) or 'no arguments'}, once each")
        arguments = dict(zip(parameters, args, strict=False), **kwargs)
        reply = host.call("tool", name, _to_host_value(arguments))
        result = ToolResult(reply["text"])
        result.data, result.boxes, result.labels = reply["data"], reply["boxes"], reply["labels"]
        result.images = [FrameImage(host, *reference) for reference in reply["images"]]
        return result

    call.__name__ = call.__qualname__ = name
    call.__doc__ = spec["description"]
    return call


def _to_host_value(value: object) -> object:
    """Convert a tool argument to JSON values, among which only images are tuples or PIL images."""
    match value:
        case Image.Image() | VisualFeedback():
            return to_host_image(value)
        case np.ndarray() if value.dtype == np.uint8 and value.ndim > 1:
            return to_host_image(value)
        case np.ndarray() | np.generic():
            return value.tolist()
        case list() | tuple() | Frames():
            return [_to_host_value(item) for item in value]
        case dict():
            return {str(key): _to_host_value(item) for key, item in value.items()}
    return value
