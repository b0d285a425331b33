"""A chat completion as the server-sent events that vLLM and Ollama stream."""

import json
import re


def stream_completion(completion, kind, before_delta=None):
    """Yield the bytes of each event. `kind` is "ollama", or any other for vLLM's way."""
    (choice,) = completion["choices"]
    for delta in (_ollama_deltas if kind == "ollama" else _vllm_deltas)(choice["message"]):
        if before_delta:
            before_delta(delta)
        yield _event([{"index": 0, "delta": delta, "finish_reason": None}])
    yield _event([{"index": 0, "delta": {"content": ""}, "finish_reason": choice["finish_reason"]}])
    yield _event([], usage=completion["usage"])
    yield b"data: [DONE]\n\n"


def _vllm_deltas(message):
    """A call's id and name come first, and then its arguments in fragments with only its index."""
    yield {"role": "assistant", "content": ""}
    yield from _text_deltas(message)
    for index, call in enumerate(message["tool_calls"]):
        yield {
            "tool_calls": [call | {"index": index, "function": {"name": call["function"]["name"]}}]
        }
        for fragment in _tokens(call["function"]["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": fragment}}]}


def _ollama_deltas(message):
    """Each call is whole in one chunk. Older versions give them all the index 0."""
    for delta in _text_deltas(message):
        yield {"role": "assistant", "content": ""} | delta
    for call in message["tool_calls"]:
        yield {"role": "assistant", "content": "", "tool_calls": [call | {"index": 0}]}


def _text_deltas(message):
    for field in ("reasoning", "reasoning_content", "content"):
        yield from ({field: token} for token in _tokens(message.get(field) or ""))


def _tokens(text):
    return re.findall(r"(?s)\s?\w+|.", text)


def _event(choices, **fields):
    chunk = {"object": "chat.completion.chunk", "choices": choices, **fields}
    return f"data: {json.dumps(chunk)}\n\n".encode()
