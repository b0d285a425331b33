"""The `react` executor: one JSON tool call a step, turned into the line of Python that makes it."""

from __future__ import annotations

import ast
import keyword
import math
import re
from collections.abc import Sequence

from openvlharness.agents.code.reply import MalformedError
from openvlharness.base.json_text import json_values
from openvlharness.base.python_text import python_tree
from openvlharness.base.text import nearest, one_line

DATA = re.compile(r"InputImages(_\d+)?|RefImages|Metadata|result_\d+")
# Their parameters have no names to go by, and they return nothing.
POSITIONAL = ("show", "ReturnAnswer")


def as_code(action: str, callables: Sequence[str], result: str) -> str:
    """The call, bound to the name `result` and printed, since nothing else can print it."""
    call = next((value for value in json_values(action) if isinstance(value, dict)), {})
    arguments = call.get("args") or {}
    if not isinstance(call.get("tool"), str) or not isinstance(arguments, dict | list):
        raise MalformedError('the call must be one JSON object: {"tool": "...", "args": {...}}')
    tool = _tool(call["tool"].strip(), callables)
    named = arguments.items() if isinstance(arguments, dict) else ((None, a) for a in arguments)
    positional, keywords = [], []
    try:
        for name, value in named:
            if name is None or (tool in POSITIONAL and name != "label"):
                positional.append(_argument(value))
            elif name.isidentifier() and not keyword.iskeyword(name):
                keywords.append(f"{name}={_argument(value)}")
            else:
                raise MalformedError(f"'{one_line(name, 60)}' is not the name of a parameter")
    except RecursionError:
        raise MalformedError("the arguments are nested too deeply") from None
    line = f"{tool}({', '.join([*positional, *keywords])})"
    if tool in POSITIONAL:
        return line
    return f"{result} = {line}" + ("" if tool.startswith("vlm.") else f"\nprint({result})")


def _tool(name: str, callables: Sequence[str]) -> str:
    """A function of the API, or a method of an input or an earlier result."""
    for spelling in (name, f"tools.{name}"):
        if spelling in callables:
            return spelling
    if isinstance(method := _parsed(name), ast.Attribute) and _is_chain(method):
        return ast.unparse(method)
    raise MalformedError(f"there is no tool '{one_line(name, 80)}'; {nearest(name, callables)}")


def _argument(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_argument, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {_argument(item)}' for key, item in value.items())}}}"
    if isinstance(value, float) and not math.isfinite(value):
        raise MalformedError(f"{value} is not a JSON number")
    node = _parsed(value) if isinstance(value, str) else None
    if node is None or not any(map(_is_data, ast.walk(node))):
        return repr(value)
    if _is_chain(node) or _is_method_call(node):
        return ast.unparse(node)
    raise MalformedError(
        f"'{one_line(str(value), 80)}' is more than a reference to a value or one method call"
    )


def _parsed(text: str) -> ast.expr | None:
    tree: ast.Expression | None = python_tree(text.strip(), "eval")
    return tree.body if tree else None


def _is_data(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and DATA.fullmatch(node.id) is not None


def _is_chain(node: ast.expr) -> bool:
    """Attributes and indices on an input or a result."""
    if isinstance(node, ast.Attribute):
        return not node.attr.startswith("_") and _is_chain(node.value)
    if isinstance(node, ast.Subscript):
        return _is_plain(node.slice) and _is_chain(node.value)
    return _is_data(node)


def _is_method_call(node: ast.expr) -> bool:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return False
    arguments = [*node.args, *(named.value for named in node.keywords)]
    return _is_chain(node.func) and all(map(_is_plain, arguments))


def _is_plain(node: ast.expr | None) -> bool:
    """A literal, a slice or a chain: anything that neither calls nor computes."""
    match node:
        case None | ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()):
            return True
        case ast.Slice(lower, upper, step):
            return all(map(_is_plain, (lower, upper, step)))
        case ast.Tuple(items) | ast.List(items):
            return all(map(_is_plain, items))
        case _:
            return _is_chain(node)
