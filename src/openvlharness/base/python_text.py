"""Reading text as Python, without running it."""

from __future__ import annotations

import ast
import warnings
from typing import Any

_FILE_NAME = "<text read as Python>"
UNPARSABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, OverflowError)


def python_tree(source: str, mode: str = "exec") -> Any:
    """None if it does not parse."""
    # About odd escapes and numbers. `catch_warnings` would undo other threads' filters.
    warnings.filterwarnings("ignore", module=_FILE_NAME)
    try:
        return ast.parse(source, _FILE_NAME, mode)
    except UNPARSABLE:
        return None


def python_literal(source: str | ast.AST, default: object = None) -> Any:
    tree = python_tree(source.strip(), "eval") if isinstance(source, str) else source
    try:
        return default if tree is None else ast.literal_eval(tree)
    except UNPARSABLE:
        return default
