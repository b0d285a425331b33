"""Tool support for the text benchmarks: toolkits, schema conversion and a calculator."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import pydantic
from pydantic import Field

from openvlharness.agents.types import TaskWorkspace
from openvlharness.base.errors import ToolError
from openvlharness.base.text import Json, did_you_mean, one_line, parse_python
from openvlharness.context import Context
from openvlharness.tools.base import Arguments, Capability, Evidence, Tool

FunctionCall = Callable[[Json, Context], Awaitable[str]]
MAX_FUNCTION_NAME_CHARS = 64
JSON_SCHEMA_TYPES = {
    **{name: name for name in "object array string integer number boolean null".split()},
    "dict": "object",
    "list": "array",
    "tuple": "array",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
}
SUPPORTED_SCHEMA_KEYS = (
    "description enum default format pattern minimum maximum minItems maxItems".split()
)

MAX_INTEGER_BITS = 13_000  # nearly the 4,300 digits that Python will print

MATH_CONSTANTS = {"pi": math.pi, "e": math.e}


class VerbatimArguments(Arguments):
    """Arguments in which white space counts, as it does in code."""

    model_config = pydantic.ConfigDict(str_strip_whitespace=False)


@dataclass(frozen=True)
class BenchmarkToolkit:
    """A `TaskToolkit` made from the function that opens its workspace."""

    open: Callable[[Context], AbstractAsyncContextManager[TaskWorkspace]]
    is_answer: bool = False


async def _no_artefact() -> None:
    return None


@dataclass(frozen=True)
class ToolWorkspace:
    """A `TaskWorkspace` whose tools never end the question."""

    tools: Sequence[Tool]
    artefact: Callable[[], Coroutine[Any, Any, str | None]] = _no_artefact
    finished = False


def stateless_toolkit(*tools: Tool) -> BenchmarkToolkit:
    return BenchmarkToolkit(lambda _: nullcontext(ToolWorkspace(tools)))


class DatasetFunction:
    """A function that a dataset declares, offered as a tool. Without `call`, it does nothing."""

    unchecked = True  # the dataset's schema may be invalid

    def __init__(self, name: str, declaration: Json, call: FunctionCall | None = None) -> None:
        self.name, self._call = name, call
        self.description = str(declaration.get("description", ""))
        given = parameters if isinstance(parameters := declaration.get("parameters"), dict) else {}
        self.schema = _sanitize_schema({"properties": {}, **given, "type": "object"})

    async def run(self, args: Json, context: Context) -> Evidence:
        return Evidence(await self._call(args, context) if self._call else "")


def sanitize_function_names(names: Sequence[str]) -> list[str]:
    """Make function names valid for tool-calling APIs. Duplicates get suffixes `__0`, `__1`."""
    valid = [re.sub(r"[^A-Za-z0-9_-]", "_", n)[:MAX_FUNCTION_NAME_CHARS] or "_" for n in names]
    uses, taken = Counter(valid), set(valid)
    distinct = []
    for name in valid:
        numbered, number = name, 0
        while uses[name] > 1 and numbered in taken:
            suffix = f"__{number}"
            numbered, number = name[: MAX_FUNCTION_NAME_CHARS - len(suffix)] + suffix, number + 1
        taken.add(numbered)
        distinct.append(numbered)
    return distinct


def _sanitize_schema(given: object) -> Json:
    """Recursively map Python type names to JSON Schema types, dropping unsupported keywords."""
    if not isinstance(given, dict):
        return {"type": "string"}
    schema = {key: given[key] for key in SUPPORTED_SCHEMA_KEYS if key in given}
    if isinstance(options := given.get("anyOf") or given.get("oneOf"), list):
        schema["anyOf"] = [_sanitize_schema(option) for option in options]
    if isinstance(kind := given.get("type"), list):
        return schema | {"anyOf": [_sanitize_schema({**given, "type": each}) for each in kind]}
    if kind is None and "anyOf" in schema:
        return schema
    default_type = "object" if "properties" in given else "string"
    schema["type"] = JSON_SCHEMA_TYPES.get(str(kind).lower(), default_type)
    if schema["type"] == "array":
        schema["items"] = _sanitize_schema(given.get("items"))
    if schema["type"] == "object" and isinstance(properties := given.get("properties"), dict):
        schema["properties"] = {name: _sanitize_schema(each) for name, each in properties.items()}
        if isinstance(required := given.get("required"), list):
            schema["required"] = [name for name in dict.fromkeys(required) if name in properties]
    return schema


def _power(base: Any, exponent: Any) -> Any:
    """Exponentiation that raises `OverflowError` instead of computing a huge integer."""
    are_integers = isinstance(base, int) and isinstance(exponent, int)
    if are_integers and (abs(base).bit_length() - 1) * exponent > MAX_INTEGER_BITS:
        raise OverflowError
    return base**exponent


MATH_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    name: getattr(math, name)
    for name in "sqrt log log10 log2 exp sin cos tan asin acos atan floor ceil".split()
} | {"pow": _power, "abs": abs}
OPERATORS: Mapping[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


class CalculatorTool(Capability):
    """Evaluate an arithmetic expression. It may use + - * / // % **, the constants pi and e, and
    sqrt, log, log10, log2, exp, sin, cos, tan, asin, acos, atan, floor, ceil, pow and abs.
    Angles are in radians, and log is natural."""

    name = "calculator"

    class Args(Arguments):
        expression: str = Field(max_length=2000)
        """For example: sqrt(2) * sin(pi / 8) ** 2"""

    async def run(self, args: Args, context: Context) -> Evidence:
        return Evidence(str(calculate(args.expression)))


def calculate(expression: str) -> complex:
    """Evaluate an arithmetic expression by walking its syntax tree, without `eval`."""
    written = " ".join(expression.replace("^", "**").split())
    if (tree := parse_python(written, "eval")) is None:
        raise ToolError("this is not an arithmetic expression; write every * out")
    try:
        return _evaluate_node(tree.body)
    except OverflowError:
        raise ToolError("the result is too large") from None
    except RecursionError:
        raise ToolError("the expression is nested too deeply") from None
    except (ArithmeticError, ValueError, TypeError) as error:
        raise ToolError(f"it has no value: {error}") from None


def _evaluate_node(node: ast.expr) -> complex:
    """Evaluate one syntax node, allowing only numbers and the listed operators and functions."""
    value: complex
    match node:
        case ast.Constant(int() | float() | complex() as number):
            value = number
        case ast.Name(name) | ast.Attribute(ast.Name("math"), name) if name in MATH_CONSTANTS:
            value = MATH_CONSTANTS[name]
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            value = OPERATORS[type(op)](_evaluate_node(operand))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            value = OPERATORS[type(op)](_evaluate_node(left), _evaluate_node(right))
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("math"), name), given, []):
            if name not in MATH_FUNCTIONS:
                hint = did_you_mean(name, MATH_FUNCTIONS)
                raise ToolError(f"there is no function {name}; {hint}")
            value = MATH_FUNCTIONS[name](*map(_evaluate_node, given))
        case _:
            raise ToolError(f"{one_line(ast.unparse(node), 80)} is not arithmetic on numbers")
    if abs(value) == math.inf or (isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS):
        raise OverflowError
    return value
