"""Converting an answer to the dictionary of upstream OpenVLHarness's `generate()`, with its raw
trace.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

from openvlharness.agents.output import extract_tag
from openvlharness.agents.types import Answer
from openvlharness.base.errors import OvlError
from openvlharness.base.text import Json, one_line, replace_surrogates
from openvlharness.media.image import MIME_SUFFIXES, EncodedImage
from openvlharness.models.adapters import native_history
from openvlharness.teams.record import team_record
from openvlharness.trajectory.events import (
    ModelReplied,
    QuestionAnswered,
    ToolCall,
    ToolCalled,
    ToolReturned,
    events_of_type,
    tool_results,
)
from openvlharness.trajectory.sources import DerivedAnswer

NO_RESPONSE_MESSAGE = "Error: Unable to get response from the server."
OUT_OF_ROUNDS_MESSAGE = "Error: Reached the iteration limit without a final answer."
NOT_FOUND_REPLY = "Not found"

TRACE_TOKENIZER = "Qwen/Qwen3-VL-8B-Instruct"
TRACE_TOKENIZER_REVISION = "0c351dd01ed87e9c1b53cbc748cba10e6187ff3b"
END_OF_TURN = "<|im_end|>"
CHATML_TURN = re.compile(r"\s*<\|im_start\|>(system|user|assistant)\n(.*?)<\|im_end\|>", re.DOTALL)
VISION_SPAN = re.compile(r"<\|vision_start\|>.*?<\|vision_end\|>", re.DOTALL)


@dataclass(frozen=True)
class InputItem:
    """One item of a caller's message, before any media are loaded."""

    kind: Literal["text", "media", "system"]
    value: Any
    is_video: bool = False  # as declared; other media may turn out to be one


def to_generate_result(
    answer: Answer, items: Sequence[InputItem], task_id: str | None = None
) -> Json:
    """Convert an answer to the `prediction` and `extra_records` that `generate()` returns."""
    prediction = answer.text or _error_prediction(answer)
    messages, updates = list[Json](), tuple[str, ...]()
    if (exchange := answer.exchange) and (request := exchange.reply.request):
        messages = native_history(request, exchange.reply, exchange.profile)
        updates = tuple(m.text for m in request.messages if m.purpose == "update")
    turns = _chat_history(answer, messages, updates)
    if turns and answer.status == "answered":
        turns[-1]["final_answer"] = prediction
    trajectory: Json = {
        "input_messages": [_input_message(item) for item in items],
        "chat_history": turns,
        "messages": messages,
        "final_answer": prediction,
        **({"error": answer.error} if answer.error else {}),
    }
    if exchange and exchange.reply.token_ids:
        try:
            trajectory["raw_trace"] = build_raw_trace(answer, task_id or "sample").as_json()
        except TraceError as error:
            trajectory["raw_trace_error"] = error.as_json()
    records: Json = {
        "trajectory": trajectory,
        "tool_detections": list(tool_detections(answer)),
        "status": answer.status,
        **basis_record(answer),
        "degradations": [{"kind": note.kind, "text": note.text} for note in answer.degradations],
    }
    if answer.usage:
        records["usage"] = reported_usage(answer)
    if answer.termination_reason:
        records["termination_reason"] = answer.termination_reason
    if team := team_record(answer.events):
        records["team"] = team
    if answer.value is not None:
        records["value"] = events_of_type(answer.events, QuestionAnswered)[-1].value
    return {"prediction": prediction, "extra_records": records}


def _error_prediction(answer: Answer) -> str:
    if answer.basis == "not_found":
        return f"Error: {not_found_reply(answer)}"
    return OUT_OF_ROUNDS_MESSAGE if answer.status == "limit" else NO_RESPONSE_MESSAGE


def not_found_reply(answer: Answer) -> str:
    """Word an answer whose basis is `not_found` as a reply, which says what was looked for."""
    return f"{NOT_FOUND_REPLY}. {answer.explanation}".strip()


def basis_record(answer: Answer) -> Json:
    """An answer's `basis` and `sources` as JSON, and for a typed answer those of its `fields`."""

    def record(each: Answer | DerivedAnswer) -> Json:
        return {"basis": each.basis, "sources": [source.as_json() for source in each.sources]}

    def details(field: DerivedAnswer) -> Json:
        names = "text", "explanation", "ambiguous", "usual_date_order"
        return {name: value for name in names if (value := getattr(field, name))}

    fields = {path: record(field) | details(field) for path, field in answer.fields.items()}
    return record(answer) | ({"fields": fields} if fields else {})


def reported_usage(answer: Answer) -> Json:
    """Sum the provider's own usage fields, without the coder's calls, and add the usage by role."""
    replies = [r for r in events_of_type(answer.events, ModelReplied) if r.role != "coder"]
    return {
        "total": _sum_usage([reply.reported for reply in replies]),
        "by_role": {role: asdict(usage) for role, usage in answer.usage.items()},
    }


def _input_message(item: InputItem) -> Json:
    if item.kind == "media":
        is_named = isinstance(item.value, str) or hasattr(item.value, "__fspath__")
        return {"type": "image", "value": replace_surrogates(str(item.value)) if is_named else None}
    role = {"role": "system"} if item.kind == "system" else {}
    return {"type": "text", "value": replace_surrogates(item.value), **role}


def _chat_history(answer: Answer, messages: list[Json], updates: tuple[str, ...]) -> list[Json]:
    """Build upstream OpenVLHarness's `chat_history`: a turn per model reply, with its tool results.

    Calls that the harness made get turns too. For a team, these are the turns of the member that
    answered.
    """
    calls = {e.id: e.body.call for e in answer.events if isinstance(e.body, ToolCalled)}
    turns: list[Json] = []
    pending_calls: list[ToolCall] = []
    position = 0
    for event in (event for event in answer.events if event.member == answer.member):
        body = event.body
        if isinstance(body, ModelReplied) and body.role in ("solver", "repair") and not body.error:
            turns.append(_history_turn(len(turns) + 1, body.text, body.reasoning, body.calls))
            pending_calls = list(body.calls)
        elif isinstance(body, ToolReturned) and event.parent in calls:
            call = calls[event.parent]
            if call not in pending_calls:
                turns.append(_history_turn(len(turns) + 1, "", "", [call]))
            indices = _result_message_indices(call.id, messages, position, updates)
            _add_result(turns[-1], call, body, indices)
            # The search moves forward, because some servers reuse call ids from turn to turn.
            position = indices.update[0] if indices.update else position
    return turns


def _history_turn(number: int, text: str, reasoning: str, calls: Sequence[ToolCall]) -> Json:
    assistant = {
        "content": text,
        "perception": extract_tag(text, "perception"),
        "thinking": extract_tag(text, "thinking") or reasoning or None,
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


class _MessageIndices(NamedTuple):
    """The positions, in the provider's message list, of what one tool call added."""

    result: list[int]
    images: list[int]
    update: list[int]


def _add_result(turn: Json, call: ToolCall, result: ToolReturned, indices: _MessageIndices) -> None:
    """Add a tool call's result to a turn of the chat history."""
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
            "immediate_message_indices": indices.result,
            "deferred_message_indices": indices.images if result.images else [],
            "image_refs": list(result.images),
            "tool_output_processor": {"mode": "evidence", "status": status, "module": call.name},
            "canonical_result": None if result.error else _with_handles(result),
        }
    )
    turn["memory_turn_message_indices"] = indices.update


def _result_message_indices(
    call_id: str, messages: list[Json], start: int, updates: tuple[str, ...]
) -> _MessageIndices:
    """Find a call's result, its turn's images and the next Environment Update in the messages."""
    immediate: list[int] = []
    for index, message in list(enumerate(messages))[start:]:
        is_result = message.get("role") == "tool" or message.get("type") == "function_call_output"
        if is_result and not immediate and call_id in message.values():
            immediate = [index]
        elif immediate and not is_result:
            following = messages[index : index + 2]
            contents = [m["content"] if m.get("role") == "user" else "" for m in following]
            deferred = [index] if isinstance(contents[0], list) else []
            text = next(iter(contents[len(deferred) :]), None)
            is_update = isinstance(text, str) and text.startswith(updates)
            update = [index + len(deferred)] if is_update else []
            return _MessageIndices(immediate, deferred, update)
    return _MessageIndices(immediate, [], [])


def _with_handles(result: ToolReturned) -> Json:
    """Return a tool result's JSON with image ids and value names as the model knows them."""
    handles = {image: handle for handle, image in result.images.items()}

    def to_handle(value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], str):
            return [to_handle(item) for item in value]
        return handles.get(value, value) if isinstance(value, str) else value

    # A tool knows the name that it asked for, but a repeated one is stored with a number.
    def with_stored_name(data: Any) -> Any:
        has_binding = isinstance(data, dict) and "binding" in data and result.values
        return {**data, "binding": result.values[0]} if has_binding else data

    data = with_stored_name(result.data)
    return {key: to_handle(with_stored_name(value)) for key, value in data.items()}


def tool_detections(answer: Answer) -> Iterator[Json]:
    """Yield the boxes of each object search that found something, in upstream OpenVLHarness's
    format.
    """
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


def _sum_usage(usages: Sequence[Json]) -> Json:
    """Add up the numbers of several nested usage dictionaries, key by key."""
    total: Json = {}
    for key in dict.fromkeys(key for usage in usages for key in usage):
        values = [usage.get(key) for usage in usages]
        if nested := [value for value in values if isinstance(value, dict)]:
            total[key] = _sum_usage(nested)
        elif numbers := [value for value in values if type(value) in (int, float)]:
            total[key] = sum(numbers)
    return total


class TraceError(OvlError):
    """The conversation could not be rebuilt from the server's token ids (the raw trace).

    `code` is upstream OpenVLHarness's name for the cause.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    def as_json(self) -> Json:
        return {"code": self.code, "message": str(self)}


@dataclass(frozen=True)
class RawTrace:
    """A conversation exactly as the model saw it, decoded from the server's token ids."""

    messages: list[Json]
    images: dict[str, bytes]

    def as_json(self) -> Json:
        images = [
            {"filename": name, "bytes_b64": base64.b64encode(data).decode()}
            for name, data in self.images.items()
        ]
        return {"messages": self.messages, "images": images}


def build_raw_trace(answer: Answer | None, name: str) -> RawTrace:
    """Decode the token ids of the last request and reply into chat messages and image files.

    `name` is the prefix of the image files' names.
    """
    if answer is None or answer.status in ("unavailable", "rejected"):
        raise TraceError("inference_failed", "the model gave no reply")
    if answer.exchange is None or (request := answer.exchange.reply.request) is None:
        raise TraceError("missing_response", "the answer did not come from one conversation")
    if (token_ids := answer.exchange.reply.token_ids) is None:
        raise TraceError("missing_token_ids", "the server sent none; it must be a recent vLLM")
    turns = list(_chatml_turns(_decode_tokens([*token_ids[0], *token_ids[1]])))

    limits = answer.exchange.profile.image_limits(request.max_pixels)
    sent = [p.image.encoded(limits) for message in request.messages for p in message.image_parts]
    if (span_count := sum(len(VISION_SPAN.findall(text)) for _, text in turns)) != len(sent):
        cause = f"{len(sent)} images were sent, and {span_count} were read"
        raise TraceError("image_alignment", cause)
    files = {_image_file_name(name, number, image): image for number, image in enumerate(sent)}
    names = iter(files)
    messages = [
        {"role": role, "content": list(_content_parts(text, names))} for role, text in turns
    ]
    return RawTrace(messages, {file: base64.b64decode(i.base64) for file, i in files.items()})


@cache
def load_trace_tokenizer() -> Any:
    try:
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        return Tokenizer.from_file(
            hf_hub_download(TRACE_TOKENIZER, "tokenizer.json", revision=TRACE_TOKENIZER_REVISION)
        )
    except ImportError:
        raise TraceError("tokenizer_unavailable", "a raw trace needs the 'qwen' extra") from None
    except Exception as error:
        cause = f"cannot load the tokenizer of {TRACE_TOKENIZER}: {one_line(str(error))}"
        raise TraceError("tokenizer_unavailable", cause) from None


def _decode_tokens(ids: list[int]) -> str:
    vocabulary = range(load_trace_tokenizer().get_vocab_size())
    if not all(isinstance(id, int) and id in vocabulary for id in ids):
        cause = f"the server's tokens are not those of {TRACE_TOKENIZER}"
        raise TraceError("tokenizer_mismatch", cause)
    text = str(load_trace_tokenizer().decode(ids, skip_special_tokens=False))
    return text if text.rstrip().endswith(END_OF_TURN) else text + END_OF_TURN


def _chatml_turns(text: str) -> Iterator[tuple[str, str]]:
    """Split decoded ChatML text into (role, content) pairs."""
    end, role = 0, ""
    while turn := CHATML_TURN.match(text, end):
        end, role = turn.end(), turn[1]
        yield role, turn[2]
    if text[end:].strip() or role != "assistant":
        raise TraceError("invalid_chatml", "the tokens are not turns that end with the model's")


def _content_parts(text: str, files: Iterator[str]) -> Iterator[Json]:
    for position, piece in enumerate(VISION_SPAN.split(text)):
        if position:
            yield {"type": "image", "image": f"images/{next(files)}"}
        if piece:
            yield {"type": "text", "text": piece}


def _image_file_name(name: str, number: int, image: EncodedImage) -> str:
    return re.sub(r"^\.|[^\w.-]", "_", name) + f"_{number}{MIME_SUFFIXES[image.mime]}"
