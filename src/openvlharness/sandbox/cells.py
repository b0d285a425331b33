"""What a cell may spend, and what comes of running one."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from openvlharness.base.errors import InputError

HostCall = Callable[..., Awaitable[Any]]
"""A function that a cell calls and the host runs. Its arguments are untrusted."""


@dataclass(frozen=True)
class Limits:
    """Memory and disk are for the whole kernel; the rest is for each cell, file or message."""

    seconds: float = 30
    memory_bytes: int = 2 << 30
    file_bytes: int = 64 << 20
    disk_bytes: int = 512 << 20
    output_chars: int = 65536
    figures: int = 8
    figure_side: int = 2048
    host_calls: int = 1000
    host_seconds: float = 600
    message_bytes: int = 256 << 20

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < math.inf:
                raise InputError(f"The sandbox limit {name} must be positive and finite: {value}")


@dataclass(frozen=True)
class CellError:
    """Why a cell did not finish. `line` counts from 1 in the cell's own code."""

    kind: Literal["exception", "timeout", "memory", "crash"]
    message: str
    line: int | None = None


@dataclass(frozen=True)
class CellResult:
    """What a cell printed, drew (as PNGs) and bound (as short reprs), even if it failed.

    `restarted` says that the variables and files of earlier cells are gone. `seconds` is the time
    on the cell's clock, which stands still during host calls. `printed` is the true length of
    `output`. `report` is what the kernel's extension said after the cell, and is untrusted.
    """

    output: str = ""
    error: CellError | None = None
    figures: tuple[bytes, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    restarted: bool = False
    seconds: float = 0.0
    printed: int = 0
    report: object = None
