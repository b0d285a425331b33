"""Blocking on the runtime's event loop."""

import asyncio
import signal
import threading

import pytest


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX threads")
def test_a_signal_delivered_to_another_thread_interrupts_run(runtime):
    finished = []

    async def work():
        await asyncio.sleep(0.1)  # until the caller is blocked
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        await asyncio.sleep(10)
        finished.append(True)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            runtime.run(work())
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert not finished


def test_run_raises_the_coroutines_own_timeout(runtime):
    with pytest.raises(TimeoutError):
        runtime.run(asyncio.wait_for(asyncio.sleep(10), 0.01))
