"""What a solver gives back, also when it fails."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from openvlharness.base.files import write_atomically
from openvlharness.media.detections import Detections
from openvlharness.media.geometry import as_boxes
from openvlharness.media.masks import Mask
from openvlharness.models.messages import Reply
from openvlharness.models.profile import Profile
from openvlharness.trajectory.events import Event, Noted, Status, ToolReturned, Usage
from openvlharness.trajectory.record import Trajectory, bodies, degradations, usage_by_role


@dataclass(frozen=True)
class Exchange:
    """The solver's last request and reply, and the profile that put them on the wire."""

    reply: Reply
    profile: Profile


@dataclass(frozen=True)
class Answer:
    """`text` is the bare answer, and `value` its typed form if one was asked for.

    Unless `status` is "answered", `error` says why not. `events` are those of `trajectory` that
    belong to this answer, and `member` is who gave it. `termination_reason` says why the code
    strategy stopped.
    """

    status: Status
    text: str = ""
    value: Any = None
    error: str | None = None
    artefact: str | None = field(default=None, repr=False)
    member: tuple[str, ...] = field(default=(), repr=False)
    seconds: float = field(default=0.0, repr=False)
    trajectory: Trajectory = field(default_factory=Trajectory, repr=False)
    events: tuple[Event, ...] = field(default=(), repr=False)
    exchange: Exchange | None = field(default=None, repr=False)
    termination_reason: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.text if self.status == "answered" else f"[{self.status}] {self.error}"

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """Write the question, the answer and every step as one self-contained HTML page."""
        from openvlharness.trajectory.report import render

        write_atomically(Path(path), render(self.trajectory).encode())

    @property
    def usage(self) -> dict[str, Usage]:
        """Calls, tokens and seconds by the role that the model played."""
        return usage_by_role(self.events)

    @property
    def degradations(self) -> list[Noted]:
        return degradations(self.events)

    @property
    def detections(self) -> list[Detections]:
        """What each search found, in the pixels of the user's photo even if it looked in a crop."""
        found: dict[object, Detections] = {}
        for result in bodies(self.events, ToolReturned):
            for layer in (layer for layer in result.layers if layer.kind == "objects"):
                image = self.trajectory.images[layer.image]
                key = (layer.image, layer.title, layer.boxes)  # masks may come in a later step
                found[key] = Detections(
                    image,
                    layer.title,
                    as_boxes(layer.boxes),
                    np.array(layer.scores or [1.0] * len(layer.boxes)),
                    layer.labels or (layer.title,) * len(layer.boxes),
                    found[key].model if key in found else result.data.get("model_id", ""),
                    tuple(Mask(*image.size, runs) for runs in layer.masks) or None,
                )
        return [detections.in_original() for detections in found.values()]
