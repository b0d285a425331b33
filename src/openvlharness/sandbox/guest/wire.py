"""The wire protocol between the host process and a kernel (the guest).

A frame is `FRAME_HEADER` (the length of the JSON, the number of buffers), a `BUFFER_SIZE` for each
buffer, the JSON, and the buffers. The messages, in order:

    host    KernelSetup
    guest   None once it is confined, or why it could not be
    host    (code, variables)                       and from here again for each cell
    guest   None, just before the cell begins
    guest   ("figure", image)                       any number of these two
    guest   ("call", name, args, kwargs)            host: (True, result) or (False, message)
    guest   ("report", value)                       only from an extension
    guest   ("done", failure, variables)            failure: None or (is_memory, message, line)
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

Buffer = bytes | bytearray | memoryview

FRAME_HEADER = struct.Struct("<II")
BUFFER_SIZE = struct.Struct("<Q")
STATUS_INT = struct.Struct("<i")  # from the fork server: a kernel's process id, then its status

MAX_VARIABLES = 64
MAX_REPR_CHARS = 200
MAX_ERROR_CHARS = 2000
OUT_OF_MEMORY_STATUS = 112  # the exit status of a kernel too short of memory to report it


class KernelSetup(NamedTuple):
    """The host's first message to a new kernel process: its directory, host calls and limits."""

    confined: bool
    folder: str
    marker: str
    calls: list[str]
    seconds: float
    memory_bytes: int
    file_bytes: int
    message_bytes: int
    figures: int
    figure_side: int


def is_too_large(text_size: int, count: int, buffer_bytes: int, limit: int) -> bool:
    """Whether a frame exceeds the host's size limits.

    The JSON has a lower limit than the buffers, because parsing multiplies its size in memory.
    """
    return text_size > 4 << 20 or count > 1 << 16 or buffer_bytes > limit


def encode_frame(text: bytes, buffers: Sequence[Buffer]) -> list[Buffer]:
    sizes = b"".join(BUFFER_SIZE.pack(len(buffer)) for buffer in buffers)
    return [FRAME_HEADER.pack(len(text), len(buffers)) + sizes + text, *buffers]


def read_frame(stream: BinaryIO) -> tuple[bytearray, list[bytearray]]:
    """Read the JSON and buffers of the next frame from the host. The host is trusted."""

    def read_exactly(size: int) -> bytearray:
        data = bytearray(size)
        if stream.readinto(data) < size:  # type: ignore[attr-defined]
            raise EOFError
        return data

    text_size, count = FRAME_HEADER.unpack(read_exactly(FRAME_HEADER.size))
    sizes = BUFFER_SIZE.iter_unpack(read_exactly(count * BUFFER_SIZE.size))
    return read_exactly(text_size), [read_exactly(size) for (size,) in sizes]
