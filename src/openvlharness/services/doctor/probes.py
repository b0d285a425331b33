"""Running one health check, and listing the backends that a configuration needs checked."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from openvlharness.backends.operations import (
    COUNTING,
    MASKS,
    RECONSTRUCT,
    TRACKING,
    CachedBackend,
    Operation,
)
from openvlharness.backends.protocols import LimitedTracker
from openvlharness.backends.remote.workers import WorkerConnection
from openvlharness.base.errors import OvlError, UnavailableError
from openvlharness.base.settings import ConfigSection
from openvlharness.base.text import one_line
from openvlharness.builders.context import BuildContext
from openvlharness.builders.counting import resolve_counter, uses_counter
from openvlharness.builders.models import ConfiguredModels
from openvlharness.builders.spatial import build_spatial_backends, resolve_reconstructor
from openvlharness.builders.tools import TOOL_RECIPES, enabled_tools, resolve_backend
from openvlharness.config.load import backend_names_for
from openvlharness.config.schema import Config
from openvlharness.context import Context
from openvlharness.hub.models import NOT_DOWNLOADED_NOTE
from openvlharness.runtime import Runtime
from openvlharness.trajectory.events import (
    EventListener,
    NoteRecorded,
    events_of_type,
    find_degradations,
)

Probe = Callable[[Context], Coroutine[Any, Any, str]]
"""One health check. Returns what worked, or raises an error that names the cause and the fix."""

PROBE_TIMEOUT_SECONDS = 60.0
FALLBACK_SUFFIXES = ("_fallback", "_unavailable")  # of the note kinds for a missing model
CheckStatus = Literal["ok", "warning", "failed"]


class ProbeWarning(OvlError):
    """Raised by a probe when its subject works, but not as well as it could."""


@asynccontextmanager
async def probe_timeout(server: str | None) -> AsyncIterator[None]:
    """Time out a call to `server`. In-process calls (None) may load weights, so never time out."""
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_SECONDS if server else None) as limit:
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        raise UnavailableError(
            f"{server} gave no result within {PROBE_TIMEOUT_SECONDS:g} s; "
            "read its log, and try again if it is loading weights or busy"
        ) from None


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one health check, which is printed as one line."""

    subject: str
    status: CheckStatus
    text: str


@dataclass(frozen=True)
class CheckRunner:
    """Runs health probes, and turns their results and errors into `CheckResult`s."""

    build: BuildContext
    listener: EventListener
    """Receives the probes' events, such as download progress."""
    downloads_disabled: bool = False
    """Whether the doctor itself has put the model hub in offline mode."""
    _fallback_causes: dict[str, str] = field(default_factory=dict)
    """The missing download behind each kind of fallback. Only the first probe tries to download."""

    @classmethod
    def from_config(cls, config: Config, runtime: Runtime, listener: EventListener) -> CheckRunner:
        """Create a runner with the result cache off, since a cached result proves nothing."""
        config = config.without_cache()
        build = BuildContext(config, runtime, ConfiguredModels(config, runtime), {})
        return cls(build, listener)

    def without_router(self) -> CheckRunner:
        config = self.build.config.without_router()
        return replace(self, build=replace(self.build, config=config))

    def check(self, subject: str, probe: Probe, *, optional: bool = False) -> CheckResult:
        """Run one probe. The failure of an `optional` probe is only a warning."""
        context = Context()
        context.trajectory.follow(self.listener)
        try:
            text = self.build.runtime.run(probe(context))
        except Exception as error:
            logging.getLogger(__name__).debug("%s failed", subject, exc_info=True)
            if missing := self._missing_download(context):
                return CheckResult(subject, "warning", missing)
            cause = str(error) if isinstance(error, OvlError) else one_line(repr(error))
            is_warning = optional or isinstance(error, ProbeWarning)
            return CheckResult(subject, "warning" if is_warning else "failed", cause)
        notes = find_degradations(context.trajectory)
        if missing := self._missing_download(context):
            fallbacks = (note.kind for note in notes if note.kind.endswith(FALLBACK_SUFFIXES))
            self._fallback_causes.update(dict.fromkeys(fallbacks, missing))
        warnings = dict.fromkeys(self._fallback_causes.get(note.kind, note.text) for note in notes)
        return CheckResult(subject, "warning" if warnings else "ok", ". ".join([text, *warnings]))

    def _missing_download(self, context: Context) -> str | None:
        """The note on the last model that a probe lacked only because downloads are disabled."""
        notes = events_of_type(context.trajectory, NoteRecorded) if self.downloads_disabled else []
        return next((n.text for n in reversed(notes) if n.kind == NOT_DOWNLOADED_NOTE), None)


@dataclass(frozen=True)
class ConfiguredBackend:
    """A backend that a configuration needs, to be checked or downloaded."""

    operation: Operation
    settings: ConfigSection | None
    optional: bool
    """True if the user did not name this backend, so that its failure is only a warning."""

    @property
    def key(self) -> str:
        return self.operation.key

    def resolve(self, build: BuildContext) -> Any:
        if self.operation is RECONSTRUCT:
            return resolve_reconstructor(build)
        if self.operation is COUNTING:
            return resolve_counter(build)
        if self.operation is TRACKING:
            return build_spatial_backends(build, optional=True).tracker
        return resolve_backend(self.key, self.settings, build)


def configured_backends(build: BuildContext) -> Iterator[ConfiguredBackend]:
    """List the backends that the configuration's tools and strategy will use."""
    named = build.config.capabilities.tools
    if named is None and build.config.agent.strategy == "direct":
        return
    tools = enabled_tools(build)
    for key, settings in tools:
        if settings is not None:
            optional = named is None and not _is_user_configured(key, build)
            yield ConfiguredBackend(TOOL_RECIPES[key].operation, settings, optional)
        if settings is not None and key == "grounding" and settings.backend != "sam3_segment":
            if settings.masks == "always":
                yield ConfiguredBackend(MASKS, None, False)
            elif settings.masks == "on_demand" and tools.coding:  # only code asks for them
                yield ConfiguredBackend(MASKS, None, build.backends.sam.model is None)
    if tools.grounding and uses_counter(tools.grounding, build):
        yield ConfiguredBackend(COUNTING, None, not build.backends.counting.model_fields_set)
    # The default reconstructor and tracker are built on backends that were checked above.
    reconstruct, code = build.backends.reconstruct, build.config.agent.strategy == "code"
    is_default = reconstruct.engine == "stereo" and not reconstruct.server_url
    if (tools.depth or tools.camera_pose) and (code or not is_default):
        yield ConfiguredBackend(RECONSTRUCT, None, named is None and is_default)
    if code and tools.grounding and tools.grounding.backend == "sam3_segment":
        yield ConfiguredBackend(TRACKING, None, False)


def _is_user_configured(key: str, build: BuildContext) -> bool:
    """Whether the user chose a model or a worker for a tool that is on by default."""
    entries = (entry for name, entry in build.backends if name in backend_names_for(key, {}))
    return any(entry.model_fields_set & {"model", "server_url"} for entry in entries)


def backend_worker_url(backend: object) -> str | None:
    """Return the URL of the worker that a backend calls, or None if it runs in-process."""
    while isinstance(backend, CachedBackend | LimitedTracker):
        backend = backend.backend
    connection = getattr(backend, "connection", None)
    return connection.endpoint.url if isinstance(connection, WorkerConnection) else None
