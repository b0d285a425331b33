from openvlharness.trajectory.events import (
    ToolCall,
    ToolCalled,
    ToolReturned,
    Trajectory,
    tool_results,
)


def test_serializes_values_that_strict_json_rejects():
    trajectory = Trajectory()
    trajectory.add(ToolCalled(ToolCall("1", "count", {"n": 2**70, "half": "a\ud83d"})))
    [event] = Trajectory.from_json(trajectory.to_json())
    assert event.body.call.arguments == {"n": 2**70, "half": "a?"}


def test_tool_results_pair_with_calls_in_any_order():
    trajectory = Trajectory()
    slow, quick, _ = (trajectory.add(ToolCalled(ToolCall("1", name, {}))) for name in "abc")
    trajectory.add(ToolReturned("from b", 0.0), quick.id)
    trajectory.add(ToolReturned("from a", 0.0), slow.id)
    paired = [(call.name, result.text) for call, result in tool_results(trajectory)]
    assert paired == [("b", "from b"), ("a", "from a")]
