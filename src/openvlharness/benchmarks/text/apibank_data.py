"""API-Bank's upstream data: recorded dialogues, API descriptions and an emulated ToolSearcher."""

from __future__ import annotations

import ast
import asyncio
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from openvlharness.backends.embedding import MiniLmEmbedder
from openvlharness.base.errors import InputError
from openvlharness.base.files import read_text
from openvlharness.base.text import Json, parse_python, parse_python_literal
from openvlharness.benchmarks.rows import Row
from openvlharness.benchmarks.tables import read_table
from openvlharness.benchmarks.text.commands import git_download
from openvlharness.context import Context

DIALOGUE_FOLDERS = {
    1: "lv1-lv2-samples/level-1-given-desc",
    2: "lv1-lv2-samples/level-2-toolsearcher",
}
LEVEL_3_FILE = "test_data/level-3.json"
API_PACKAGES = {1: "apis", 2: "apis", 3: "lv3_apis"}
DESCRIPTION_FIELDS = ("description", "input_parameters", "output_parameters")
SEARCHER_API = "ToolSearcher"


@dataclass(frozen=True)
class ApiClass:
    """One of API-Bank's API classes: its module's name, and its description for the model."""

    module: str
    description: Json


@dataclass
class ApiBankCheckout:
    """A local copy of API-Bank's repository. Its Python files are parsed, never imported here."""

    folder: Path

    def descriptions(self, level: int) -> dict[str, Json]:
        """A level's API descriptions by name, from the classes or else `api_descriptions.json`."""
        if classes := self.classes[API_PACKAGES[level]]:
            return {name: each.description for name, each in classes.items()}
        path = self.folder / "api_descriptions.json"
        try:
            return dict(json.loads(read_text(path))[API_PACKAGES[level]])
        except (ValueError, LookupError, TypeError):
            raise InputError(
                f"{self.folder} has neither {API_PACKAGES[level]}/ nor a readable {path.name}: "
                "name the folder api-bank of the upstream repository"
            ) from None

    @cached_property
    def classes(self) -> dict[str, dict[str, ApiClass]]:
        """The API classes, by package and then by name."""
        return {package: dict(self._classes(package)) for package in set(API_PACKAGES.values())}

    @cached_property
    def files(self) -> dict[str, bytes]:
        """The contents of the source and database files that a replay needs, by relative path."""
        patterns = ("apis/*.py", "lv3_apis/*.py", "init_database/*.json")
        paths = [path for pattern in patterns for path in self.folder.glob(pattern)]
        return {path.relative_to(self.folder).as_posix(): path.read_bytes() for path in paths}

    def rows(self, level: int) -> Iterator[Row]:
        """Yield a row for each recorded API call of a level, with the dialogue before it."""
        described = self.descriptions(level)
        for name, step, lines in self._recordings(level):
            calls = [position for position, line in enumerate(lines) if line.get("role") == "API"]
            names = [lines[at].get("api_name") for at in calls] if level == 1 else [SEARCHER_API]
            apis = [described[each] for each in dict.fromkeys(names) if each in described]
            for number, position in enumerate(calls):
                line = lines[position]
                api = described.get(line.get("api_name", ""), {})
                row_id = f"level-{level}::{name}::{step * number}"
                cells = {
                    "id": row_id,
                    "level": level,
                    "apis": apis,
                    "history": lines[:position],
                    **{key: line.get(key) for key in ("api_name", "param_dict", "result")},
                    "input_parameters": api.get("input_parameters"),
                }
                yield Row(row_id, cells)

    def _recordings(self, level: int) -> Iterator[tuple[str, int, Sequence[Json]]]:
        """Yield each dialogue's name, the step between its row numbers, and its lines."""
        if level in DIALOGUE_FOLDERS:
            for path in sorted((self.folder / DIALOGUE_FOLDERS[level]).glob("*.jsonl")):
                yield path.name, 2, [line.cells for line in read_table(path)]
        elif (path := self.folder / LEVEL_3_FILE).exists():
            for plan in read_table(path, required_columns=("requirement", "apis")):
                lines: list[Json] = [{"role": "User", "text": plan.text("requirement").strip()}]
                lines += [
                    {
                        "role": "API",
                        "api_name": call.get("api_name"),
                        "param_dict": call.get("input"),
                        "result": call.get("output"),
                    }
                    for call in plan.cell("apis")
                ]
                yield f"level-3.json::{plan.id}", 1, lines

    def _classes(self, package: str) -> Iterator[tuple[str, ApiClass]]:
        for path in sorted((self.folder / package).glob("*.py")):
            for node in getattr(parse_python(read_text(path)), "body", ()):
                if not isinstance(node, ast.ClassDef):
                    continue
                attributes = {
                    ast.unparse(line.targets[0]): parse_python_literal(line.value)
                    for line in node.body
                    if isinstance(line, ast.Assign)
                }
                if node.name != "API" and isinstance(attributes.get("input_parameters"), dict):
                    fields = {key: attributes.get(key) for key in DESCRIPTION_FIELDS}
                    description = {"name": node.name, **fields}
                    yield node.name, ApiClass(f"{package}.{path.stem}", description)


async def download_apibank(url: str, folder: Path) -> None:
    """Download the `api-bank` directory of a very large repository, by a sparse git clone."""
    await asyncio.to_thread(folder.parent.mkdir, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".apibank-") as name:
        clone, options = Path(name), ("--quiet", "--depth=1", "--filter=blob:none", "--sparse")
        await git_download(url, "clone", *options, "--", url, ".", cwd=clone)
        await git_download(url, "sparse-checkout", "set", "api-bank", cwd=clone)
        with suppress(OSError):  # another process was faster
            (clone / "api-bank").rename(folder)


def search_keywords(arguments: Json) -> str:
    """The normalized keywords of a ToolSearcher call."""
    return " ".join(str(arguments.get("keywords", "")).lower().split())


def found_api_names(result: Json) -> list[str]:
    """The names of the APIs that a recorded ToolSearcher call returned."""
    output = result.get("output")
    found = output if isinstance(output, list) else [output]
    return [str(api.get("name")) for api in found if isinstance(api, dict)]


class ApiSearcher:
    """Emulates API-Bank's ToolSearcher: recorded results, or else the nearest API by embedding."""

    def __init__(
        self, level: int, rows: Iterable[Row], apis: dict[str, Json], embedder: MiniLmEmbedder
    ) -> None:
        self._level = level
        self._recorded = {
            search_keywords(row.cell("param_dict")): found_api_names(row.cell("result"))
            for row in rows
            if row.text("api_name") == SEARCHER_API
        }
        self._apis = [api for name, api in apis.items() if name != SEARCHER_API]
        self._embedder = embedder

    async def search(self, keywords: str) -> list[str]:
        """The API names that `keywords` find. Raises `OvlError` if the model cannot be loaded."""
        if keywords in self._recorded:
            return self._recorded[keywords]
        vectors = await asyncio.shield(self._embedding)
        (query,) = await self._embedder.embed([keywords], Context())
        api = self._apis[int((vectors @ query).argmax())]
        needs_token = self._level == 2 and "token" in api["input_parameters"]
        return ["GetUserToken"] * needs_token + [api["name"]]

    @cached_property
    def _embedding(self) -> asyncio.Task[NDArray[np.float32]]:
        """The task that embeds the APIs. Rows share it, so a failed download is not repeated."""
        # Upstream puts no space between the name's words and the description.
        texts = [
            re.sub("(?<=.)(?=[A-Z])", " ", api["name"]).lower() + str(api["description"])
            for api in self._apis
        ]
        return asyncio.create_task(self._embedder.embed(texts, Context()))
