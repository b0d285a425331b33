"""A cell's tool calls: counted, limited and put in the record like any others."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from openvlharness.agents.code.kernel.inputs import Inputs
from openvlharness.base.errors import ToolError
from openvlharness.base.text import Json
from openvlharness.capabilities.tool import Evidence, OneOff
from openvlharness.capabilities.toolbox import Result, Toolbox
from openvlharness.context import Context
from openvlharness.media.image import Image
from openvlharness.trajectory.events import Call

T = TypeVar("T")
SOURCE = "kernel"


class Calls:
    """`context` and `made` are those of the cell that is running."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self._held: dict[int, object] = {}
        self._numbers = itertools.count(1)
        self.begin(Context(), None)

    def begin(self, context: Context, allowed: int | None) -> None:
        self.context = context
        self.made = 0
        self._allowed = allowed

    async def pictures(self, sent: Iterable[object]) -> list[Image]:
        return await self.inputs.pictures(list(sent), self.context.memory.images.cache)

    async def run(self, toolbox: Toolbox, name: str, args: Json, counted: bool = True) -> Result:
        if counted and self._allowed is not None and self.made >= self._allowed:
            raise ToolError("no tool calls are left: answer from the evidence that you have")
        self.made += counted
        call = Call(f"kernel_{len(self.context.trajectory)}", name, args)
        (result,) = await toolbox.run([call], self.context)
        if result.error:
            raise ToolError(f"{name} failed: {result.error.message}")
        return result

    async def perform(
        self,
        name: str,
        args: Json,
        work: Callable[[Context], Awaitable[tuple[T, Evidence]]],
        counted: bool = True,
    ) -> T:
        """`work` gives a value for the cell, and evidence for the record."""
        values = []

        async def run(context: Context) -> Evidence:
            value, evidence = await work(context)
            values.append(value)
            return evidence

        await self.run(Toolbox([OneOff(name, run)]), name, args, counted)
        return values[0]

    def named(self, image: Image) -> str:
        """How the record refers to a picture, which is put in it if it is new."""
        handle = self.context.memory.images.handle_of(image) or ""
        if image.id not in self.context.trajectory.images:
            self.context.record_image(image, handle, SOURCE)
        return handle or image.name

    def hold(self, result: object) -> int:
        """Keep a large result here, under a number, until the kernel releases it."""
        self._held[number := next(self._numbers)] = result
        return number

    def held(self, number: int, kind: type[T]) -> T:
        if not isinstance(result := self._held[number], kind):
            raise TypeError("a result of another kind")
        return result

    async def release(self, number: int) -> None:
        self._held.pop(number, None)

    def release_all(self) -> None:
        self._held.clear()
