"""Sandbox script that replays a dialogue on API-Bank's classes. It is sent as source text."""

import importlib
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any


class _ApiInstances:
    """Lazily creates one instance of each API-Bank class, over shared in-memory databases."""

    def __init__(self, modules: dict[str, str]) -> None:
        self._modules = modules
        self._instances: dict[str, Any] = {}
        self._databases = {
            path.stem: json.loads(path.read_bytes())
            for path in Path("init_database").glob("*.json")
        }

    def get(self, name: str) -> Any:
        if name not in self._instances:
            kind = getattr(importlib.import_module(self._modules[name]), name)
            database = getattr(kind, "database_name", None)
            given = [self._databases[database]] if database in self._databases else []
            if name != "CheckToken" and "token" in kind.input_parameters:
                given.append(self.get("CheckToken"))
            self._instances[name] = kind(*given)
        return self._instances[name]


def main(request: dict[str, Any], report: Callable[[object], None]) -> None:
    """Replay the calls, and report the last one's output and verdict.

    The verdict is "right", "wrong", or "broken" if the API's class cannot be loaded.
    """
    _install_files(request["files"])
    *earlier, (name, arguments) = json.loads(request["calls"])
    try:
        apis = _ApiInstances(request["modules"])
        api = apis.get(name)
    except Exception as error:
        return report(("broken", f"{type(error).__name__}: {error}"[:1000]))
    for other, given in earlier:
        with suppress(Exception):  # such as one that needs the network, and changes no database
            apis.get(other).call(**given)
    try:
        result = api.call(**arguments)
        right = api.check_api_call_correctness(result, json.loads(request["gold"]))
        outcome = str(result.get("exception") or result.get("output"))
    except Exception as error:
        right, outcome = False, f"{type(error).__name__}: {error}"
    return report(("right" if right else "wrong", outcome[:1000]))


def _install_files(files: dict[str, bytes]) -> None:
    """Write API-Bank's files and register its packages for import.

    Their `__init__` files are not run, since those may import every API's dependencies.
    """
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content)
    packages = [ModuleType(name) for name in ("apis", "lv3_apis")]
    for package in packages:
        package.__path__ = [str(Path(package.__name__).absolute())]
        sys.modules[package.__name__] = package
    for package in packages:
        with suppress(ImportError):
            vars(package)["API"] = importlib.import_module(f"{package.__name__}.api").API
