"""Sandbox script that calls one ToolHop function. It is sent as text, so must be self-contained."""

import ast
import datetime
import importlib
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# The dataset's functions use these names without importing them.
IMPLICIT_IMPORTS = {
    "date": ("datetime", "date"),
    "timedelta": ("datetime", "timedelta"),
    "relativedelta": ("dateutil.relativedelta", "relativedelta"),
    "format_date": ("babel.dates", "format_date"),
    "pytz": ("pytz", None),
    "math": ("math", None),
    "re": ("re", None),
}


class _DatetimeMeta(type):
    def __getattr__(cls, name: str) -> Any:
        return getattr(datetime, name)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, datetime.datetime)


class _DatetimeClassOrModule(datetime.datetime, metaclass=_DatetimeMeta):
    """Stands in for `datetime`, which some functions use as the class and others as the module."""

    date = datetime.date  # type: ignore[assignment]
    time = datetime.time

    def __new__(cls, *parts: Any, **named: Any) -> Any:
        return datetime.datetime(*parts, **named)


def main(request: dict[str, Any], report: Callable[[object], None]) -> None:
    """Call the function, and report (success, result or error text, name of a missing module)."""
    missing: list[str] = []
    try:
        function = _load_definitions(request["source"], missing)[request["name"]]
        text = _to_json(function(**json.loads(request["arguments"])))
    except BaseException as error:
        if isinstance(error, ModuleNotFoundError):
            missing.insert(0, error.name or "")
        absent = missing[0] if missing and isinstance(error, ImportError | NameError) else None
        report((False, f"{type(error).__name__}: {error}"[:2000], absent))
    else:
        report((True, text[: request["chars"] + 1].encode(errors="replace"), None))


def _load_definitions(source: str, missing: list[str]) -> dict[str, Any]:
    """Run a source's definitions but not its example calls. Failed imports go in `missing`."""
    tree = ast.parse(source)
    names: dict[str, Any] = {"__name__": "toolhop", "datetime": _DatetimeClassOrModule}
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for name in IMPLICIT_IMPORTS.keys() & used:
        module, attribute = IMPLICIT_IMPORTS[name]
        try:
            found = importlib.import_module(module)
            names[name] = getattr(found, attribute) if attribute else found
        except ImportError:
            missing.append(module)
    for node in filter(_is_definition, tree.body):
        try:
            exec(compile(ast.Module([node], []), "<function>", "exec"), names)
        except ImportError as error:
            missing.append(error.name or "")
        names["datetime"] = _DatetimeClassOrModule
    return names


def _is_definition(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assign) and all(isinstance(name, ast.Name) for name in node.targets):
        with suppress(ValueError, TypeError):
            ast.literal_eval(node.value)
            return True
    return isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom)


def _to_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError):  # keys that JSON cannot have
        return json.dumps(str(value), ensure_ascii=False)
