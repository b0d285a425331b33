"""These tests run their coroutines on the shared runtime, so that they share a fork server."""

import ast
import textwrap

import pytest

from openvlharness.agents.code.kernel.session import KernelSession
from openvlharness.agents.code.settings import CodeSection
from openvlharness.backends.protocols import SpatialBackends
from openvlharness.context import Context
from openvlharness.sandbox.guest.confine import confinement_problem
from openvlharness.trajectory.events import ToolCalled, ToolReturned


class KernelDriver:
    """A synchronous wrapper that runs cells in a `KernelSession`."""

    def __init__(self, runtime, session):
        self.runtime, self.session, self.context = runtime, session, Context()

    def run(self, code, **allowed):
        return self.runtime.run(self.session.run(textwrap.dedent(code), self.context, **allowed))

    def ok(self, code, **allowed):
        outcome = self.run(code, **allowed)
        assert outcome.error is None, outcome
        return outcome

    def value(self, expression):
        return ast.literal_eval(self.ok(f"print(repr(({expression})))").stdout.splitlines()[-1])

    def error(self, code, **allowed):
        outcome = self.run(code, **allowed)
        assert outcome.error, outcome
        return outcome.error.message

    def events(self, kind):
        return [event.body for event in self.context.trajectory if isinstance(event.body, kind)]

    @property
    def called(self):
        return [body.call.name for body in self.events(ToolCalled)]

    @property
    def returned(self):
        return self.events(ToolReturned)


@pytest.fixture
def kernel_for(runtime):
    """Open a sandboxed kernel on the given inputs, which is closed after the test."""
    if problem := confinement_problem():
        pytest.skip(problem)
    sessions = []

    def open_(*parts, references=(), backends=None, ask=None, toolbox=None, **settings):
        session = KernelSession(
            runtime.sandbox(unconfined=False),
            backends or SpatialBackends(),
            CodeSection(**settings),
            ask=ask,
            toolbox=toolbox,
        )
        session.add(parts, references)
        sessions.append(session)
        return KernelDriver(runtime, session)

    yield open_
    for session in sessions:
        runtime.run(session.close())
