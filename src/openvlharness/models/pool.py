"""Load balancing and failover across several servers of one model, and service discovery.

Servers announce themselves in a discovery file, `serve.json`, under their served name:

    {"<served name>": {"<any id>": {"ip": "10.0.0.7", "port": "30001", ...}}}

The format is SpatialClaw's, so it has no version. Other keys of an entry are kept and ignored.
"""

from __future__ import annotations

import asyncio
import json
import random
import re
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TypeVar
from weakref import WeakKeyDictionary

from openvlharness.base.concurrency import backoff, file_lock
from openvlharness.base.errors import ConfigError, UnavailableError
from openvlharness.base.files import read_text, write_atomically
from openvlharness.base.http import (
    HttpClient,
    HttpEndpoint,
    HttpResponse,
    RetriesExhaustedError,
    TransientError,
)
from openvlharness.base.text import Json, did_you_mean, pluralize
from openvlharness.context import Context
from openvlharness.trajectory.events import Trajectory

T = TypeVar("T")

LOCK_TIMEOUT_SECONDS = 60.0
MAX_LISTED_CAUSES = 3
# The time until a failed server is probed again. It doubles with each consecutive failure.
INITIAL_COOLDOWN_SECONDS, MAX_COOLDOWN_SECONDS = 5.0, 60.0
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 30.0
MAX_BACKOFF_DOUBLINGS = 5  # of the wait between retries
PROBE_TIMEOUT_SECONDS = 10.0
RELOAD_INTERVAL_SECONDS = 15.0


@dataclass(frozen=True)
class DiscoverySource:
    """A discovery file that lists a model's servers, and how long to wait while none is up."""

    file: Path
    name: str
    wait_seconds: float = 0


@dataclass(eq=False)
class _ServerState:
    """The health and load of one server in a pool."""

    base_url: str
    _: KW_ONLY
    healthy: bool = False
    """True from a successful probe until a failed request."""
    probe_at: float = 0
    failures: int = 0
    last_error: str = ""
    in_flight: int = 0
    last_chosen: float = field(default_factory=lambda: -random.random())
    """Breaks ties in load. It starts random, so that processes do not all pick the same server."""


class EndpointPool:
    """Load balancer over the servers of one model, with health checks and failover.

    A question goes to the least loaded server, and stays there unless that one fails or is
    overloaded. `endpoint` holds the settings that all servers share: key, timeout and retries.
    """

    def __init__(
        self, http: HttpClient, endpoint: HttpEndpoint, source: Sequence[str] | DiscoverySource
    ) -> None:
        self._http = http
        self._endpoint = endpoint
        self._discovery = source if isinstance(source, DiscoverySource) else None
        urls = () if isinstance(source, DiscoverySource) else source
        self._servers = {url: _ServerState(url) for url in urls}
        self._affinity: WeakKeyDictionary[Trajectory, _ServerState] = WeakKeyDictionary()
        self._health_task: asyncio.Task[None] | None = None
        self._reload_at = 0.0
        self._no_server_reason = ""
        self._name_unknown = self._has_served = False

    async def send(self, attempt: Callable[[str], Awaitable[T]], context: Context) -> T:
        """Call `attempt` with a server's base URL, failing over to the other servers on an error.

        If all fail, it waits for servers to come up, or retries with backoff.
        """
        started, waits, retries = time.monotonic(), 0, 0
        while True:
            failed: dict[_ServerState, UnavailableError] = {}
            while server := await self._select_server(context, failed):
                server.in_flight += 1
                try:
                    result = await attempt(server.base_url)
                except UnavailableError as error:
                    failed[server] = error
                    self._mark_unhealthy(server, error)
                    context.note("retry", f"{error}; marking that server unhealthy")
                else:
                    server.failures, self._has_served = 0, True
                    return result
                finally:
                    server.in_flight -= 1
            if self._should_wait_for_servers(failed, started):
                await self._backoff(waits := waits + 1, context)
            elif retries < self._endpoint.retries and (
                self._has_served or _has_transient_failure(failed.values())
            ):
                await self._backoff(min(retries := retries + 1, MAX_BACKOFF_DOUBLINGS), context)
            else:
                raise UnavailableError(self._outage_message())

    async def healthy_url(self, context: Context) -> str | None:
        """Return a healthy server's base URL, for a request whose failure should not count."""
        server = await self._select_server(context, ())
        return server.base_url if server else None

    async def health(self) -> dict[str, str]:
        """Probe the unhealthy servers, and return each server's last error, or "" if healthy."""
        await self._await_health_check()
        return {base: "" if s.healthy else s.last_error for base, s in self._servers.items()}

    async def _select_server(
        self, context: Context, tried: Collection[_ServerState]
    ) -> _ServerState | None:
        if not self._healthy_servers(tried):
            await self._await_health_check()
        elif self._is_health_check_due():
            self._start_health_check(probe_all=False)
        if not (healthy := self._healthy_servers(tried)):
            return None
        # Session affinity: a question's requests share a prefix, which its server has cached.
        server = self._affinity.get(context.trajectory)
        least_loaded = min(healthy, key=lambda s: (s.in_flight, s.last_chosen))
        max_load = max(2 * least_loaded.in_flight, least_loaded.in_flight + 2)
        if server is None or server not in healthy or server.in_flight > max_load:
            server = self._affinity[context.trajectory] = least_loaded
            server.last_chosen = time.monotonic()
        return server

    def _healthy_servers(self, tried: Collection[_ServerState]) -> list[_ServerState]:
        return [s for s in self._servers.values() if s.healthy and s not in tried]

    def _mark_unhealthy(
        self, server: _ServerState, error: UnavailableError, *, probed: bool = False
    ) -> None:
        if server.healthy or probed:  # all the requests in flight at a crash count as one failure
            server.failures += 1
        seconds = INITIAL_COOLDOWN_SECONDS * 2 ** min(max(0, server.failures - 1), 16)
        server.healthy, server.last_error = False, str(error)
        server.probe_at = time.monotonic() + min(seconds, MAX_COOLDOWN_SECONDS)

    def _should_wait_for_servers(
        self, failed: dict[_ServerState, UnavailableError], started: float
    ) -> bool:
        """Whether the servers are down and may yet come up. Raises an error that is permanent."""
        permanent = [e for e in failed.values() if not isinstance(e, RetriesExhaustedError)]
        if permanent and len(permanent) == len(self._servers):  # a wrong API key or model name
            raise permanent[0]
        if self._name_unknown:
            raise UnavailableError(self._outage_message())
        # All were just probed. A server that is up and failed this request may always fail it.
        are_down = not _has_transient_failure(e for server, e in failed.items() if server.healthy)
        max_wait = self._discovery.wait_seconds if self._discovery else 0
        return are_down and time.monotonic() - started < max_wait

    async def _backoff(self, count: int, context: Context) -> None:
        wait = backoff(count, INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)
        context.note("retry", f"{self._outage_message()}; trying again in {wait:.1f} s")
        await asyncio.sleep(wait)

    def _outage_message(self) -> str:
        causes = [server.last_error for server in self._servers.values() if server.last_error]
        if not causes:
            return self._no_server_reason
        count = pluralize(len(self._servers), "server")
        return f"no reply from the model's {count}: {' | '.join(causes[:MAX_LISTED_CAUSES])}"

    def _is_health_check_due(self) -> bool:
        now = time.monotonic()
        if self._discovery and now >= self._reload_at:
            return True
        return any(not s.healthy and now >= s.probe_at for s in self._servers.values())

    async def _await_health_check(self) -> None:
        # Shielded, since other questions wait for the same health check.
        if self._health_task and not self._health_task.done():
            await asyncio.shield(self._health_task)
        await asyncio.shield(self._start_health_check(probe_all=True))

    def _start_health_check(self, *, probe_all: bool) -> asyncio.Task[None]:
        if self._health_task is None or self._health_task.done():
            self._health_task = asyncio.create_task(self._health_check(probe_all))
        return self._health_task

    async def _health_check(self, probe_all: bool) -> None:
        """Reload the discovery file, and probe the unhealthy servers that are due, or all of them.

        A probe runs in the background, whereas a request to a dead host costs a question its
        timeout.
        """
        if self._discovery:
            await self._reload_discovery(self._discovery)
        now = time.monotonic()
        unhealthy = (server for server in self._servers.values() if not server.healthy)
        due = [server for server in unhealthy if probe_all or now >= server.probe_at]
        await asyncio.gather(*map(self._probe, due))

    async def _probe(self, server: _ServerState) -> None:
        def check_status(reply: HttpResponse) -> None:
            if reply.status in (502, 503, 504):  # any other status shows that the server is up
                raise TransientError(f"HTTP {reply.status}")

        url = f"{server.base_url}/models"
        endpoint = replace(self._endpoint, url=url, timeout=PROBE_TIMEOUT_SECONDS, retries=0)
        try:
            await self._http.get(endpoint, {}, check_status)
            server.healthy = True
        except UnavailableError as error:
            self._mark_unhealthy(server, error, probed=True)

    async def _reload_discovery(self, source: DiscoverySource) -> None:
        """Read the server list again. An empty or half-written file keeps the known servers."""
        self._reload_at = time.monotonic() + RELOAD_INTERVAL_SECONDS
        try:
            by_name = await asyncio.to_thread(read_discovered_servers, source.file)
        except ConfigError as error:
            self._no_server_reason, self._name_unknown = str(error), False
            return
        if bases := by_name.get(source.name):
            self._servers = {base: self._servers.get(base) or _ServerState(base) for base in bases}
        others = [name for name in by_name if by_name[name]]
        self._name_unknown = bool(others) and source.name not in by_name and not self._servers
        advice = did_you_mean(source.name, others) if self._name_unknown else "start one"
        self._no_server_reason = f"{source.file} lists no server of {source.name}; {advice}"


def _has_transient_failure(errors: Iterable[UnavailableError]) -> bool:
    """Whether a retry may fix any of the errors."""
    return any(isinstance(error, RetriesExhaustedError) for error in errors)


def read_discovered_servers(file: Path) -> dict[str, list[str]]:
    """Read a discovery file into the base URLs of each served name, which may be none yet."""
    return {
        name: sorted({url for entry in entries.values() if (url := _base_url(entry))})
        for name, entries in _read_discovery_file(file).items()
        if isinstance(entries, dict)
    }


@contextmanager
def edit_discovery_file(file: Path, name: str) -> Iterator[Json]:
    """Yield a discovery file's entries for one served name to edit, and then save them.

    The file is locked meanwhile, because several servers may start or stop at the same time.
    """
    file = file.expanduser()
    with file_lock(file.with_name(f"{file.name}.lock"), LOCK_TIMEOUT_SECONDS):
        by_name = _read_discovery_file(file) if file.exists() and file.stat().st_size else {}
        if not isinstance(by_name.get(name), dict):
            by_name[name] = {}
        yield by_name[name]
        write_atomically(file, json.dumps(by_name, indent=2).encode() + b"\n", private=False)


def _read_discovery_file(file: Path) -> Json:
    try:
        by_name = json.loads(read_text(file, ConfigError))
    except json.JSONDecodeError as error:
        raise ConfigError(f"{file}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except RecursionError:
        by_name = None
    if not isinstance(by_name, dict):
        raise ConfigError(f"{file}: expected served names, each with its servers")
    return by_name


def _base_url(entry: object) -> str | None:
    """Return a discovery entry's base URL, or None for a malformed entry, which is skipped."""
    if not isinstance(entry, dict):
        return None
    host, port = str(entry.get("ip") or "").strip(" []"), str(entry.get("port")).strip()
    if not (re.fullmatch(r"[\w.:-]{1,253}", host, re.ASCII) and re.fullmatch(r"[0-9]{1,5}", port)):
        return None
    host = f"[{host}]" if ":" in host else host
    return f"http://{host}:{int(port)}/v1" if 0 < int(port) < 2**16 else None
