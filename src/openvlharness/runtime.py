"""The resources shared across questions: event loop, connections, weights, caches and sandbox."""

from __future__ import annotations

import asyncio
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

from openvlharness.base.errors import OvlError
from openvlharness.media.pixel_cache import PixelCache
from openvlharness.models.weights import WeightsManager

if TYPE_CHECKING:
    from openvlharness.base.http import HttpClient
    from openvlharness.sandbox.kernel import Sandbox

T = TypeVar("T")
SHUTDOWN_TIMEOUT_SECONDS = 5.0
SIGNAL_POLL_SECONDS = 0.2
CANCEL_GRACE_SECONDS = 1.0  # for cancelled work to clean up before background tasks are stopped


class Runtime:
    """The resources that agents share: an event loop, connections, model weights and the sandbox.

    Pass one runtime to several agents so that they load each model only once. Each resource starts
    on first use. Release them with `close()` or a `with` block; otherwise that happens at exit.

    All work runs on an event loop in a background thread, so callers may block, run their own loop
    as Jupyter does, or call from many threads.
    """

    def __init__(self) -> None:
        # Read when torch is imported. Its idle threads otherwise spin, which on a busy laptop
        # makes a model several times slower.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        self.pixel_cache = PixelCache()
        self.weights = WeightsManager()
        self._loop = _EventLoopThread()
        self._shared: dict[object, Any] = {}
        self._close = weakref.finalize(self, self._loop.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel running work, close all connections and sandboxes, and unload model weights."""
        self._close()
        self.weights.release()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the runtime's event loop and block for its result. Ctrl-C cancels."""
        if self._loop.is_current:
            work.close()
            raise OvlError("a blocking call from inside a tool would never return; await instead")
        future = self._loop.submit(work)
        try:
            # Python runs signal handlers only in the main thread, and a signal that the system
            # delivers to another thread does not end a wait that has no timeout.
            while not future.done():
                with suppress(TimeoutError):
                    future.exception(SIGNAL_POLL_SECONDS)
            return future.result()
        except CancelledError:
            raise OvlError("the agent was closed while it worked on this") from None
        finally:
            future.cancel()

    async def arun(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the runtime's event loop, and await it from any loop."""
        return await (
            work if self._loop.is_current else asyncio.wrap_future(self._loop.submit(work))
        )

    @property
    def http(self) -> HttpClient:
        from openvlharness.base.http import HttpClient

        return self.shared(HttpClient, HttpClient)

    def sandbox(self, *, unconfined: bool = False) -> Sandbox:
        from openvlharness.sandbox.kernel import Sandbox

        return self.shared((Sandbox, unconfined), lambda: Sandbox(unconfined=unconfined))

    def shared(self, key: object, make: Callable[[], T]) -> T:
        """Return the resource for `key`, creating it once. It is closed with the runtime."""
        if key not in self._shared:
            resource = self._shared.setdefault(key, make())
            if close := getattr(resource, "close", None):
                self._loop.closers.append(close)
        return self._shared[key]  # type: ignore[no-any-return]


class _EventLoopThread:
    """An asyncio event loop that runs in a daemon thread, started on first use.

    It is separate from `Runtime` so that the thread does not keep an unused runtime alive.
    """

    def __init__(self) -> None:
        self.closers: list[Callable[[], Awaitable[object]]] = []
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._submitted: weakref.WeakSet[object] = weakref.WeakSet()
        self._stopped = False
        self._pid = 0  # the process that owns the thread, since threads do not survive a fork
        self._lock = threading.Lock()

    @property
    def is_current(self) -> bool:
        return self._running is not None and self._running[1] is threading.current_thread()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._stopped:
                work.close()
                raise OvlError("this agent is closed; build another")
            if self._running and self._pid != os.getpid():
                work.close()
                raise OvlError("this agent was in use before a fork; build one in each process")
            if self._running is None:
                self._pid = os.getpid()
                loop = asyncio.new_event_loop()
                thread = threading.Thread(
                    target=_run_event_loop, args=(loop,), name="ovl", daemon=True
                )
                self._running = loop, thread
                thread.start()
            self._submitted.add(work)
            return asyncio.run_coroutine_threadsafe(work, self._running[0])

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        if self._running is not None and self._pid == os.getpid():
            loop, thread = self._running
            asyncio.run_coroutine_threadsafe(self._shutdown(), loop)
            if not self.is_current:
                thread.join(SHUTDOWN_TIMEOUT_SECONDS)

    async def _shutdown(self) -> None:
        if work := [task for task in asyncio.all_tasks() if task.get_coro() in self._submitted]:
            for task in work:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(work, timeout=CANCEL_GRACE_SECONDS)
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for close in reversed(self.closers):
            with suppress(Exception):  # one failure must not leave the other resources open
                await close()
        asyncio.get_running_loop().stop()


def _run_event_loop(loop: asyncio.AbstractEventLoop) -> None:
    try:
        loop.run_forever()
    finally:
        loop.close()
