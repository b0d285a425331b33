"""Parsing the code strategy's replies: a step's sections, ReAct tool calls and boxed answers."""

from __future__ import annotations

import ast
import keyword
import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from openvlharness.agents.output import extract_prediction
from openvlharness.base.parsing import code_blocks, last_boxed
from openvlharness.base.text import did_you_mean, find_json_values, one_line, parse_python

OPENING_SECTIONS = ("Purpose", "Reasoning", "Next Goal")
INLINE_CODE = re.compile(r"(`+)(?:python |json )?([^\n]*?)\1")
DATA_NAME_PATTERN = re.compile(r"InputImages(_\d+)?|RefImages|Metadata|result_\d+")
# These take their arguments by position, and return nothing.
POSITIONAL_TOOLS = ("show", "ReturnAnswer")
LATEX_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")


class MalformedReplyError(ValueError):
    """A model's reply cannot be run as a step. The message is written for the model to read."""


@dataclass(frozen=True)
class ParsedStep:
    """A reply of the code agent, split into its stated purpose and the code to run."""

    text: str
    purpose: str
    action: str
    """The text under the last heading: Python code, or a JSON tool call under `react`."""
    code: str
    """The Python code that runs for the action."""


def parse_step(text: str, last_heading: str = "Code") -> ParsedStep:
    """Split a reply at its four bold headings, the last of which introduces the action.

    Case is ignored, and a colon may stand on either side of the closing `**`. Only the
    action is required, since asking again for a missing remark would cost a whole request.
    """
    names = (*OPENING_SECTIONS, last_heading)
    found = {name: heading for name in names if (heading := _find_heading(name, text))}
    starts = sorted(heading.start() for heading in found.values())
    sections = {
        name: text[heading.end() : next((s for s in starts if s > heading.start()), None)]
        for name, heading in found.items()
    }
    sections[last_heading] = action = _strip_fence(sections.get(last_heading, ""))
    if not action:
        raise MalformedReplyError(f"it has nothing under **{last_heading}**")
    return ParsedStep(text, sections.get("Purpose", "").strip(), action, action)


def _find_heading(name: str, text: str) -> re.Match[str] | None:
    """Find a bold heading, preferring one at the start of a line to a mention in a sentence."""
    bold = rf"\*\*\s*{name.replace(' ', '[ _-]?')}\s*:?\s*\*\*:?"
    return re.search(rf"^[#\d.\t -]*{bold}", text, re.I | re.M) or re.search(bold, text, re.I)


def _strip_fence(section: str) -> str:
    """The content of a section's first code fence, closed or not, or else the whole section."""
    if blocks := code_blocks(section):
        section = blocks[0].code
    elif inline := INLINE_CODE.fullmatch(section.strip()):
        section = inline[2]
    return textwrap.dedent(section).strip()


def tool_call_to_code(action: str, callables: Sequence[str], result: str) -> str:
    """Translate a ReAct JSON tool call into Python that assigns its value to `result`.

    The code prints the value too, since a ReAct step has no other way to print.
    """
    call = next((value for value in find_json_values(action) if isinstance(value, dict)), {})
    arguments = call.get("args") or {}
    if not isinstance(call.get("tool"), str) or not isinstance(arguments, dict | list):
        raise MalformedReplyError(
            'the call must be one JSON object: {"tool": "...", "args": {...}}'
        )
    tool = _resolve_tool(call["tool"].strip(), callables)
    named = arguments.items() if isinstance(arguments, dict) else ((None, a) for a in arguments)
    positional, keywords = [], []
    try:
        for name, value in named:
            if name is None or (tool in POSITIONAL_TOOLS and name != "label"):
                positional.append(_argument_source(value))
            elif name.isidentifier() and not keyword.iskeyword(name):
                keywords.append(f"{name}={_argument_source(value)}")
            else:
                raise MalformedReplyError(f"'{one_line(name, 60)}' is not the name of a parameter")
    except RecursionError:
        raise MalformedReplyError("the arguments are nested too deeply") from None
    line = f"{tool}({', '.join([*positional, *keywords])})"
    if tool in POSITIONAL_TOOLS:
        return line
    return f"{result} = {line}" + ("" if tool.startswith("vlm.") else f"\nprint({result})")


def _resolve_tool(name: str, callables: Sequence[str]) -> str:
    """The Python expression for a tool name: an API function, or a method of an input or result."""
    for spelling in (name, f"tools.{name}"):
        if spelling in callables:
            return spelling
    if isinstance(method := _parse_expression(name), ast.Attribute) and _is_access_chain(method):
        return ast.unparse(method)
    hint = did_you_mean(name, callables)
    raise MalformedReplyError(f"there is no tool '{one_line(name, 80)}'; {hint}")


def _argument_source(value: object) -> str:
    """The Python source of a JSON argument. A string naming an input or result is a reference."""
    if isinstance(value, list):
        return f"[{', '.join(map(_argument_source, value))}]"
    if isinstance(value, dict):
        items = ", ".join(f"{key!r}: {_argument_source(item)}" for key, item in value.items())
        return "{" + items + "}"
    if isinstance(value, float) and not math.isfinite(value):
        raise MalformedReplyError(f"{value} is not a JSON number")
    node = _parse_expression(value) if isinstance(value, str) else None
    if node is None or not any(map(_is_data_name, ast.walk(node))):
        return repr(value)
    if _is_access_chain(node) or _is_method_call(node):
        return ast.unparse(node)
    raise MalformedReplyError(
        f"'{one_line(str(value), 80)}' is more than a reference to a value or one method call"
    )


def _parse_expression(text: str) -> ast.expr | None:
    tree: ast.Expression | None = parse_python(text.strip(), "eval")
    return tree.body if tree else None


def _is_data_name(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and DATA_NAME_PATTERN.fullmatch(node.id) is not None


def _is_access_chain(node: ast.expr) -> bool:
    """Whether an expression is only attribute and index lookups on an input or a result."""
    if isinstance(node, ast.Attribute):
        return not node.attr.startswith("_") and _is_access_chain(node.value)
    if isinstance(node, ast.Subscript):
        return _is_simple_argument(node.slice) and _is_access_chain(node.value)
    return _is_data_name(node)


def _is_method_call(node: ast.expr) -> bool:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return False
    arguments = [*node.args, *(named.value for named in node.keywords)]
    return _is_access_chain(node.func) and all(map(_is_simple_argument, arguments))


def _is_simple_argument(node: ast.expr | None) -> bool:
    """Whether an expression is a literal, slice or access chain, with no call or arithmetic."""
    match node:
        case None | ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()):
            return True
        case ast.Slice(lower, upper, step):
            return all(map(_is_simple_argument, (lower, upper, step)))
        case ast.Tuple(items) | ast.List(items):
            return all(map(_is_simple_argument, items))
        case _:
            return _is_access_chain(node)


def extract_boxed_answer(reply: str) -> str:
    r"""The content of a reply's last `\boxed{}` without LaTeX, or else its final answer."""
    if (content := last_boxed(reply)) is None:
        return extract_prediction(reply)
    return LATEX_TEXT_COMMAND.sub(r"\1", content).replace(r"\{", "{").replace(r"\}", "}").strip()
