import functools

import pytest

from openvlharness import InputError
from openvlharness.benchmarks.catalogue import find_benchmark
from openvlharness.benchmarks.custom.scorers import create_scorer
from openvlharness.media.detections import Detections
from tests.support.providers import call_reply, text_of

MODULE = '''
from openvlharness import Capability, Evidence

class Clock(Capability):
    """Tell the time."""
    name = "clock"
    async def run(self, args, context):
        return Evidence("It is teatime.")
'''


def test_an_installed_package_adds_a_tool_by_entry_point(
    provider, agent_for, tmp_path, monkeypatch
):
    (tmp_path / "outside_clock.py").write_text(MODULE)
    (metadata := tmp_path / "outside_clock-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: outside-clock\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[openvlharness.tools]\nclock = outside_clock:Clock\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    server = provider(call_reply("clock"), "<answer>Tea</answer>")
    assert agent_for(server, tools="zoom,clock").ask("When is it?").text == "Tea"
    assert "It is teatime." in text_of(server.requests[1])
    with pytest.raises(InputError, match="did you mean 'clock'"):
        agent_for(server, tools=["clok"])


@pytest.mark.parametrize("group", ["tools", "benchmarks", "scorers"])
def test_a_plug_in_that_cannot_be_imported_is_named(
    provider, agent_for, group, tmp_path, monkeypatch
):
    (metadata := tmp_path / "broken-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[openvlharness.{group}]\nbroken = absent:Thing\n")
    monkeypatch.syspath_prepend(tmp_path)
    load = {
        "tools": lambda name: agent_for(provider(), tools=[name]),
        "benchmarks": find_benchmark,
        "scorers": create_scorer,
    }
    with pytest.raises(InputError, match=r"'broken' \(absent:Thing\) cannot start: ModuleNotFound"):
        load[group]("broken")


def test_a_backend_without_its_method_is_refused_at_once(provider, agent_for):
    with pytest.raises(InputError, match="needs a method `async def detect`"):
        agent_for(provider(), tools=["grounding"], backends={"grounding": object()})


def test_a_synchronous_backend_is_refused_at_once(provider, agent_for):
    class Blocking:
        def detect(self, image, query, context):
            return Detections.empty()

    with pytest.raises(InputError, match="needs `async def detect`, not `def detect`"):
        agent_for(provider(), tools=["grounding"], backends={"grounding": Blocking()})


def test_a_decorated_async_backend_is_accepted(provider, agent_for):
    def logged(method):
        return functools.wraps(method)(lambda *args, **kwargs: method(*args, **kwargs))

    class Decorated:
        @logged
        async def detect(self, image, query, context):
            return Detections.empty()

    server = provider("<answer>yes</answer>")
    agent = agent_for(server, tools=["grounding"], backends={"grounding": Decorated()})
    assert agent.ask("Ready?").text == "yes"
