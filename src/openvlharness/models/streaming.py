"""Reading a streamed reply: passing its text on as it comes, and assembling the whole response."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from openvlharness.base.text import Json, parse_json_leniently

FINAL_RESPONSES_EVENTS = ("response.completed", "response.incomplete", "response.failed")
APPENDED_FIELDS = ("content", "reasoning", "reasoning_content", "refusal", "arguments", "text")


class ReplyStream:
    """Follows the server-sent events of one response, and reports the reply's text so far."""

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text = on_text
        self._position = 0
        self._text = ""

    def __call__(self, body: bytearray) -> None:
        """Read the new lines of `body`, which is all that has arrived. Empty starts a retry."""
        if not body:
            self._position, self._text = 0, ""
        start, self._position = self._position, body.rfind(b"\n") + 1
        if text := "".join(map(_text_delta, _events(bytes(body[start : self._position])))):
            self._text += text
            self._on_text(self._text)


def assemble_response(body: bytes) -> Any:
    """Convert server-sent events to the JSON of an unstreamed response. None if they stop early."""
    response: Json = {}
    choice: Json = {"message": {}}
    for event in _events(body):
        if event.get("type") in FINAL_RESPONSES_EVENTS:
            return event.get("response")
        if event.get("error") or event.get("type") == "error":
            return {"error": event.get("error") or event}
        for part in event.get("choices") or ():
            _merge(choice["message"], part.get("delta") or {})
            choice["finish_reason"] = part.get("finish_reason") or choice.get("finish_reason")
        response |= {key: value for key, value in event.items() if value}
    return response | {"choices": [choice]} if choice.get("finish_reason") else None


def _events(lines: bytes) -> Iterator[Json]:
    for line in lines.splitlines():
        if line.startswith(b"data:") and isinstance(event := parse_json_leniently(line[5:]), dict):
            yield event


def _text_delta(event: Json) -> str:
    text = event.get("delta") if event.get("type") == "response.output_text.delta" else None
    for choice in event.get("choices") or ():
        text = (choice.get("delta") or {}).get("content")
    return text if isinstance(text, str) else ""


def _merge(whole: Json, delta: Json) -> None:
    for key, value in delta.items():
        known = whole.get(key)
        if isinstance(value, dict):
            _merge(whole.setdefault(key, {}), value)
        elif isinstance(value, list):
            _merge_items(whole.setdefault(key, []), value)
        elif key in APPENDED_FIELDS and isinstance(known, str) and isinstance(value, str):
            whole[key] += value
        elif value:
            whole[key] = value


def _merge_items(items: list[Any], deltas: list[Any]) -> None:
    """Merge pieces of tool calls. Ollama and Gemini send whole calls, which may share an index."""
    for delta in (delta for delta in deltas if isinstance(delta, dict)):
        same = [
            item
            for item in items
            if item.get("index", 0) == delta.get("index", 0)
            and (delta.get("id") or item.get("id")) == item.get("id")
            and not (_name(item) and _name(delta) and not delta.get("id"))
        ]
        if not same:
            items.append({"index": delta.get("index", 0)})
        _merge((same or items)[-1], delta)


def _name(call: Json) -> object:
    return (call.get("function") or {}).get("name")
