"""An answer as the dictionary that OpenVLHarness's `generate()` returns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from openvlharness.agents.answer import Answer
from openvlharness.agents.prediction import tag_content
from openvlharness.api.inputs import Item
from openvlharness.api.raw_trace import TraceError, raw_trace
from openvlharness.base.text import Json, well_formed
from openvlharness.models.history import native_history
from openvlharness.teams.record import team_record
from openvlharness.trajectory.events import Answered, Call, ModelReplied, ToolCalled, ToolReturned
from openvlharness.trajectory.record import bodies, tool_results

NO_RESPONSE = "Error: Unable to get response from the server."
OUT_OF_ROUNDS = "Error: Reached the iteration limit without a final answer."


def generation(answer: Answer, items: Sequence[Item], task_id: str | None = None) -> Json:
    prediction = answer.text or (OUT_OF_ROUNDS if answer.status == "limit" else NO_RESPONSE)
    messages = _native_messages(answer)
    turns = _turns(answer, messages)
    if turns and answer.status == "answered":
        turns[-1]["final_answer"] = prediction
    trajectory: Json = {
        "input_messages": [_input(item) for item in items],
        "chat_history": turns,
        "messages": messages,
        "final_answer": prediction,
        **({"error": answer.error} if answer.error else {}),
    }
    if answer.exchange and answer.exchange.reply.token_ids:
        try:
            trajectory["raw_trace"] = raw_trace(answer, task_id or "sample").as_json()
        except TraceError as error:
            trajectory["raw_trace_error"] = error.as_json()
    records: Json = {
        "trajectory": trajectory,
        "tool_detections": list(tool_detections(answer)),
        "status": answer.status,
        "degradations": [{"kind": note.kind, "text": note.text} for note in answer.degradations],
    }
    if answer.usage:
        records["usage"] = reported_usage(answer)
    if answer.termination_reason:
        records["termination_reason"] = answer.termination_reason
    if team := team_record(answer.events):
        records["team"] = team
    if answer.value is not None:
        records["value"] = bodies(answer.events, Answered)[-1].value
    return {"prediction": prediction, "extra_records": records}


def reported_usage(answer: Answer) -> Json:
    replies = [r for r in bodies(answer.events, ModelReplied) if r.role != "coder"]
    return {
        "total": _summed([reply.reported for reply in replies]),
        "by_role": {role: asdict(usage) for role, usage in answer.usage.items()},
    }


def _input(item: Item) -> Json:
    if item.kind == "media":
        named = isinstance(item.value, str) or hasattr(item.value, "__fspath__")
        return {"type": "image", "value": well_formed(str(item.value)) if named else None}
    return {
        "type": "text",
        "value": well_formed(item.value),
        **({"role": "system"} if item.kind == "system" else {}),
    }


def _native_messages(answer: Answer) -> list[Json]:
    if answer.exchange is None or (request := answer.exchange.reply.request) is None:
        return []
    return native_history(request, answer.exchange.reply, answer.exchange.profile)


def _turns(answer: Answer, messages: list[Json]) -> list[Json]:
    """A turn for each of the solver's replies. Calls that the harness made get turns too.

    Of a team, they are the turns of the member that answered, as the messages are.
    """
    calls = {e.id: e.body.call for e in answer.events if isinstance(e.body, ToolCalled)}
    turns: list[Json] = []
    awaited: list[Call] = []
    position = 0
    for event in (event for event in answer.events if event.member == answer.member):
        body = event.body
        if isinstance(body, ModelReplied) and body.role in ("solver", "repair") and not body.error:
            turns.append(_turn(len(turns) + 1, body.text, body.reasoning, body.calls))
            awaited = list(body.calls)
        elif isinstance(body, ToolReturned) and event.parent in calls:
            call = calls[event.parent]
            if call not in awaited:
                turns.append(_turn(len(turns) + 1, "", "", [call]))
            position = _add_result(turns[-1], call, body, messages, position)
    return turns


def _turn(number: int, text: str, reasoning: str, calls: Sequence[Call]) -> Json:
    assistant = {
        "content": text,
        "perception": tag_content(text, "perception"),
        "thinking": tag_content(text, "thinking") or reasoning or None,
        "tool_calls": [
            {
                "id": call.id,
                "name": call.name,
                "raw_arguments": call.raw,
                "args": None if call.problem else call.arguments,
                "parse_error": call.problem,
            }
            for call in calls
        ],
    }
    return {
        "turn": number,
        "assistant": assistant,
        "tool_responses": [],
        "memory_outputs": [],
        "memory_turn_message_indices": [],
    }


def _add_result(
    turn: Json, call: Call, result: ToolReturned, messages: list[Json], start: int
) -> int:
    """Returns where to look for the next result: some servers reuse call ids from turn to turn."""
    immediate, deferred, updates = _indices(call.id, messages, start)
    identity = {"tool_name": call.name, "tool_call_id": call.id}
    turn["tool_responses"].append(
        {
            "ok": result.error is None,
            **identity,
            "result": None if result.error else result.data or result.text,
            "error": asdict(result.error) if result.error else None,
            "meta": {"seconds": result.seconds},
        }
    )
    status = "failed" if result.error else "ok"
    turn["memory_outputs"].append(
        {
            **identity,
            "immediate_message_indices": immediate,
            "deferred_message_indices": deferred if result.images else [],
            "image_refs": list(result.images),
            "tool_output_processor": {"mode": "evidence", "status": status, "module": call.name},
            "canonical_result": None if result.error else _with_handles(result),
        }
    )
    turn["memory_turn_message_indices"] = updates
    return updates[0] if updates else start


def _indices(call_id: str, messages: list[Json], start: int) -> tuple[list[int], ...]:
    """Where a call's result, its turn's images and the following Environment Update stand."""
    immediate: list[int] = []
    for index, message in list(enumerate(messages))[start:]:
        is_result = message.get("role") == "tool" or message.get("type") == "function_call_output"
        if is_result and not immediate and call_id in message.values():
            immediate = [index]
        elif immediate and not is_result:
            following = messages[index : index + 2]
            contents = [m["content"] if m.get("role") == "user" else "" for m in following]
            deferred = [index] if isinstance(contents[0], list) else []
            is_update = str(contents[len(deferred) :][:1]).startswith("['Environment Update")
            return immediate, deferred, [index + len(deferred)] if is_update else []
    return immediate, [], []


def _with_handles(result: ToolReturned) -> Json:
    handles = {image: handle for handle, image in result.images.items()}

    def named(value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], str):
            return [named(item) for item in value]
        return handles.get(value, value) if isinstance(value, str) else value

    # A tool knows the name that it asked for, but a repeated one is stored with a number.
    def rebound(data: Any) -> Any:
        has_binding = isinstance(data, dict) and "binding" in data and result.values
        return {**data, "binding": result.values[0]} if has_binding else data

    return {key: named(rebound(value)) for key, value in rebound(result.data).items()}


def tool_detections(answer: Answer) -> Iterator[Json]:
    found = (
        (call, result.data)
        for call, result in tool_results(answer.events)
        if result.data.get("boxes") and {"query", "scores", "size"} <= result.data.keys()
    )
    for index, (call, data) in enumerate(found):
        yield {
            "tool_name": call.name,
            "category_query": data["query"],
            "boxes_xyxy_pixels": data["boxes"],
            "scores": data["scores"],
            "image_width": data["size"][1],
            "image_height": data["size"][0],
            "tool_call_idx": index,
        }


def _summed(usages: Sequence[Json]) -> Json:
    total: Json = {}
    for key in dict.fromkeys(key for usage in usages for key in usage):
        values = [usage.get(key) for usage in usages]
        if nested := [value for value in values if isinstance(value, dict)]:
            total[key] = _summed(nested)
        elif numbers := [value for value in values if type(value) in (int, float)]:
            total[key] = sum(numbers)
    return total
