"""Running one check, and what comes of it."""

from __future__ import annotations

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Literal

from openvlharness.base.errors import OvlError, UnavailableError
from openvlharness.base.text import one_line
from openvlharness.bootstrap.models import Models
from openvlharness.bootstrap.parts import Parts
from openvlharness.config.schema import Config
from openvlharness.context import Context
from openvlharness.runtime import Runtime
from openvlharness.trajectory.record import Listener, degradations

Probe = Callable[[Context], Awaitable[str]]
"""Says what worked, or raises an error that names the cause and the fix."""

PROBE_SECONDS = 60.0

# A server's error begins with its address, and its own want of weights is not ours.
_KEPT_OFFLINE = re.compile(r"(?!.*https?://).*cannot download (\S+): offline mode is on")


class Caution(OvlError):
    """Raised by a probe for what works, but worse than it could."""


@asynccontextmanager
async def deadline(server: str | None) -> AsyncIterator[None]:
    """Around a call to a `server`. None has no limit, since weights in this process load slowly."""
    try:
        async with asyncio.timeout(PROBE_SECONDS if server else None) as limit:
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        raise UnavailableError(
            f"{server} gave no result within {PROBE_SECONDS:g} s; "
            "read its log, and try again if it is loading weights or busy"
        ) from None


@dataclass(frozen=True)
class Finding:
    subject: str
    verdict: Literal["ok", "warning", "failed"]
    text: str


@dataclass(frozen=True)
class Checker:
    """`listener` follows the probes' events. `withholds` says that we switched downloads off."""

    parts: Parts
    listener: Listener
    withholds: bool = False

    @classmethod
    def of(
        cls, config: Config, runtime: Runtime, listener: Listener, withholds: bool = False
    ) -> Checker:
        """The cache is off, since a stored result proves nothing."""
        config = config.without_cache()
        return cls(Parts(config, runtime, Models(config, runtime), {}), listener, withholds)

    def without_router(self) -> Checker:
        config = self.parts.config.without_router()
        return replace(self, parts=replace(self.parts, config=config))

    def check(self, subject: str, probe: Probe, *, optional: bool = False) -> Finding:
        """A set-up works without what is `optional`, so its failure is only a warning."""
        context = Context()
        context.trajectory.follow(self.listener)

        async def run() -> str:
            return await probe(context)

        try:
            text = self.parts.runtime.run(run())
        except Exception as error:
            logging.getLogger(__name__).debug("%s failed", subject, exc_info=True)
            cause = str(error) if isinstance(error, OvlError) else one_line(repr(error))
            mild = optional or isinstance(error, Caution) or self._withheld(cause)
            return Finding(subject, "warning" if mild else "failed", self._withheld(cause) or cause)
        notes = [note.text for note in degradations(context.trajectory)]
        shortfalls = dict.fromkeys(self._withheld(note) or note for note in notes)
        return Finding(subject, "warning" if notes else "ok", ". ".join([text, *shortfalls]))

    def _withheld(self, cause: str) -> str | None:
        match = _KEPT_OFFLINE.match(cause) if self.withholds else None
        return f"{match[1]} is not downloaded yet; run ovl fetch" if match else None
