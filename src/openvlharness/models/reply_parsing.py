"""Parsing a model's raw output into its text, its reasoning and its tool calls."""

from __future__ import annotations

import ast
import contextlib
import json
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import orjson

from openvlharness.base.errors import MAX_NESTING_DEPTH
from openvlharness.base.text import (
    PARSE_ERRORS,
    find_json_values,
    one_line,
    parse_python,
    replace_surrogates,
)
from openvlharness.models.message_forms import unescape_control_tokens
from openvlharness.models.types import ToolSpec
from openvlharness.trajectory.events import ToolCall

UNNAMED_TOOL = "unnamed_tool"
CALL_BLOCK = re.compile(
    r"(?:<tool_call>|\[TOOL_CALLS\])(.*?)(?:</tool_call>|(?=<tool_call>|\[TOOL_CALLS\]|<answer>)|\Z)",
    re.DOTALL | re.IGNORECASE,
)
XML_FUNCTION = re.compile(r"<function=([\w.-]+)>")
XML_PARAMETER = re.compile(r"<parameter=([\w.-]+)>([^<]*(?:<(?!/?parameter)[^<]*)*)")
KIMI_CALL = re.compile(
    r"<\|tool_call_begin\|>\s*([\w.-]+)(?::\d+)?\s*(?:<\|tool_call_argument_begin\|>)?"
)
CALL_OPENINGS = ("<|tool_call>", "<|tool_call_start|>", "<|python_tag|>")
CALL_CLOSINGS = ("<tool_call|>", "<|tool_call_end|>")
GEMMA_QUOTE = '<|"|>'
GEMMA_CALL = re.compile(r"\s*+call:([\w.-]++)(?=\{)")
MISTRAL_CALL = re.compile(r"\s*+([\w.-]++)(?:\[CALL_ID\]\w*+)?\[ARGS\]")
GLM_CALL = re.compile(r"\s*+([\w.-]++)\s*+(?=<arg_key>|\Z)")
GLM_ARGUMENT = re.compile(r"<arg_key>([^<]*+)</arg_key>\s*+<arg_value>((?>(?:[^<]|<(?!/?arg_))*))")
THINK_OPEN_TAG = re.compile(
    r"<\|channel>thought|<(?:think|thought)>|\[THINK\]|◁think▷", re.IGNORECASE
)
THINK_CLOSE_TAG = re.compile(r"<channel\|>|</(?:think|thought)>|\[/THINK\]|◁/think▷", re.IGNORECASE)


@dataclass(frozen=True)
class ParsedReply:
    """A model's raw output, split into visible text, reasoning and tool calls."""

    text: str
    reasoning: str
    calls: tuple[ToolCall, ...]


def parse_reply_text(content: str, tools: Sequence[ToolSpec]) -> ParsedReply:
    """Split raw output into text, reasoning and the tool calls that are written in markup."""
    text, reasoning = split_reasoning(replace_surrogates(content))
    text = _normalize_call_markup(text, tools)
    calls = [call for block in CALL_BLOCK.findall(text) for call in _parse_call_block(block)]
    text = CALL_BLOCK.sub("", text).replace("</tool_call>", "")
    return ParsedReply(unescape_control_tokens(text.strip()), reasoning, tuple(calls))


def split_reasoning(content: str) -> tuple[str, str]:
    """Split raw output into its visible text and its `<think>` reasoning.

    Either tag may be missing: some chat templates write the opening one, and a truncated reply
    lacks the closing one.
    """
    *thoughts, rest = THINK_CLOSE_TAG.split(content)
    text, *unfinished = THINK_OPEN_TAG.split(rest)
    return text.strip(), THINK_OPEN_TAG.sub("", "\n".join([*thoughts, *unfinished])).strip()


def make_tool_call(call_id: object, name: object, arguments: object) -> ToolCall:
    """Build a tool call from a model's unchecked id, name and arguments.

    The result is always safe to send back in a history. Invalid arguments set its `problem`.
    """
    raw = arguments if isinstance(arguments, str) else json.dumps(arguments)
    raw = unescape_control_tokens(replace_surrogates(raw).replace("\\u200b", "\u200b"))
    safe_name = re.sub(r"[^A-Za-z0-9_-]", "_", str(name or UNNAMED_TOOL).removeprefix("functions."))
    safe_id = call_id if isinstance(call_id, str) and call_id else new_call_id()
    call = ToolCall(safe_id, safe_name[:64], {}, raw=raw)
    parsed: Any = raw
    try:
        for _ in range(3):  # some servers encode the arguments twice
            if isinstance(parsed, str):
                parsed = orjson.loads(parsed.strip() or "null")
    except orjson.JSONDecodeError as error:
        return call.with_invalid_json(f"the arguments are not valid JSON ({error.msg})")
    if parsed is not None and not isinstance(parsed, dict):
        return replace(call, problem="the arguments must be a JSON object")
    if _is_too_deep(parsed):
        return replace(call, problem="the arguments are nested too deeply")
    return replace(call, arguments=parsed or {})


def new_call_id() -> str:
    return f"c{secrets.token_hex(4)}"  # nine letters and digits, the only form Mistral accepts


def deduplicate_call_ids(calls: Sequence[ToolCall]) -> tuple[ToolCall, ...]:
    """Give new ids to tool calls that repeat one, since results are matched by id."""
    distinct: dict[str, ToolCall] = {}
    for call in calls:
        call_id = new_call_id() if call.id in distinct else call.id
        distinct[call_id] = replace(call, id=call_id)
    return tuple(distinct.values())


def _normalize_call_markup(text: str, tools: Sequence[ToolSpec]) -> str:
    """Rewrite the tool-call syntax of each model family as `<tool_call>` tags."""
    text = KIMI_CALL.sub(r"<tool_call><function=\1>", text)
    text = re.sub(r"<\|tool_calls_section_(begin|end)\|>", "</tool_call>", text)
    for tag, spellings in (("<tool_call>", CALL_OPENINGS), ("</tool_call>", CALL_CLOSINGS)):
        text = re.sub("|".join(map(re.escape, spellings)), tag, text)
    if CALL_BLOCK.search(text):
        return text
    text = text.replace("<function=", "<tool_call><function=")
    # With no markup at all, JSON is a call only if it names a tool that was offered.
    names = "|".join(re.escape(tool.name) for tool in tools) or "(?!)"
    wrapper = r'(?:\{\s*+(?:"type"\s*+:\s*+"function"\s*+,\s*+)?"function"\s*+:\s*+)?'
    bare = rf'(?:```\w*+\s*+)?(?:\[\s*+)?{wrapper}\{{\s*+"name"\s*+:\s*+"(?:{names})"'
    return re.sub(bare, r"<tool_call>\g<0>", text, count=1)


def _parse_call_block(block: str) -> Iterator[ToolCall]:
    """Parse the XML or JSON inside `<tool_call>` tags. Broken markup gives an invalid call."""
    if function := XML_FUNCTION.search(block):
        body = block[function.end() :].partition("</function>")[0].strip()
        arguments = {key: _xml_value(value) for key, value in XML_PARAMETER.findall(block)}
        yield make_tool_call(None, function[1], arguments or body)
    elif named := MISTRAL_CALL.match(block):
        yield make_tool_call(None, named[1], block[named.end() :].strip())
    elif named := GEMMA_CALL.match(block):
        yield make_tool_call(None, named[1], _gemma_json(block[named.end() :]))
    elif named := GLM_CALL.match(block):
        arguments = {key.strip(): _xml_value(value) for key, value in GLM_ARGUMENT.findall(block)}
        yield make_tool_call(None, named[1], arguments)
    elif calls := _parse_python_calls(block) or [
        call for value in find_json_values(block) for call in _parse_json_calls(value)
    ]:
        yield from calls
    else:
        name = re.search(r"""name["']?\s*:\s*["']([^"']+)""", block)
        problem = f"this call is not valid JSON with a name and arguments: {one_line(block, 200)}"
        call = replace(make_tool_call(None, name and name[1], {}), raw=block.strip())
        yield call.with_invalid_json(problem)


def _gemma_json(text: str) -> str:
    """Convert Gemma's arguments, whose keys are bare and whose quotes are a token, to JSON."""
    return "".join(
        json.dumps(piece) if index % 2 else re.sub(r"([{,]\s*+)([\w.-]++)\s*+:", r'\1"\2":', piece)
        for index, piece in enumerate(text.split(GEMMA_QUOTE))
    )


def _parse_python_calls(block: str) -> list[ToolCall]:
    """Parse a list such as `[zoom(x=1), read()]`, in which every argument is a named literal."""
    is_call = re.match(r"\s*+\[?[\w.]++\(", block)
    if not (is_call and (tree := parse_python(block.strip(), "eval"))):
        return []
    try:
        return [
            make_tool_call(
                None,
                ast.unparse(call.func),
                {each.arg: _python_value(each.value) for each in call.keywords},
            )
            for call in getattr(tree.body, "elts", [tree.body])
            if isinstance(call, ast.Call) and not call.args
        ]
    except PARSE_ERRORS:
        return []


def _python_value(node: ast.expr) -> object:
    return json.loads(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)


def _parse_json_calls(value: object) -> list[ToolCall]:
    calls = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict) and isinstance(item.get("function"), dict):
            item = item["function"]
        if isinstance(item, dict) and isinstance(item.get("name"), str) and not _is_too_deep(item):
            arguments = item.get("arguments", item.get("parameters", {}))
            calls.append(make_tool_call(None, item["name"], arguments))
    return calls


def _xml_value(text: str) -> object:
    """Parse an XML argument as a JSON list or dict. A scalar stays text, for the tool to parse."""
    with contextlib.suppress(orjson.JSONDecodeError):
        if isinstance(value := orjson.loads(text), list | dict) and not _is_too_deep(value):
            return value
    return text.strip()


def _is_too_deep(value: object, depth_left: int = MAX_NESTING_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth_left == 0 or any(_is_too_deep(item, depth_left - 1) for item in items)
