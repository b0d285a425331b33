"""The prompts and tables that lie beside the code that uses them."""

from __future__ import annotations

from functools import cache
from importlib import resources
from typing import Any


@cache
def prompt_text(package: str | None, name: str) -> str:
    """The prompt `prompts/<name>.txt` that lies beside the code of `package`."""
    assert package is not None
    return (resources.files(package) / "prompts" / f"{name}.txt").read_text("utf-8").strip()


def packaged_yaml(package: str | None, name: str) -> Any:
    import yaml

    assert package is not None
    text = (resources.files(package) / name).read_text("utf-8")
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
