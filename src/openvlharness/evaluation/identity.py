"""What identifies a run and its inputs, and how two runs differ."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from openvlharness.agents.types import Question
from openvlharness.api.reasoner import Reasoner
from openvlharness.base.digests import file_digest, folder_digest
from openvlharness.base.errors import MEGABYTE
from openvlharness.base.files import is_file
from openvlharness.base.redact import REDACTED, is_secret_name, redact_settings
from openvlharness.base.text import Json, json_hash, one_line, replace_surrogates
from openvlharness.benchmarks.benchmark import Benchmark
from openvlharness.benchmarks.rows import Row
from openvlharness.bootstrap.models import ConfiguredModels
from openvlharness.config.models import ServedModelSpec, resolve_model
from openvlharness.config.schema import Config, TokenPrices
from openvlharness.config.validation import validate_as
from openvlharness.context import Context
from openvlharness.evaluation.store import InputFile, ResultStore, RowResult
from openvlharness.media.image import Image, ImageOrigin, content_id
from openvlharness.media.video import Video
from openvlharness.trajectory.events import ImageAdded, NoteRecorded, events_of_type

# Where things run, how patient we are, and how many at once: recorded, but no part of an identity.
NON_IDENTITY_KEYS = re.compile(
    r"^(base|url|host|port|server|client|device|prices|retry|limits|discovery)$"
    r"|_urls?$|timeout|^(local_files_only|return_token_ids)$"
)
FALLBACK_SUFFIX = "_fallback"  # how the kind of such a note ends


def apply_benchmark_defaults(benchmark: Benchmark, config: Config) -> Config:
    """With the benchmark's defaults under the user's own choices."""
    defaults = dict(benchmark.defaults)
    if config.agent.strategy == "direct":
        defaults.pop("capabilities", None)
        if config.team.topology is None:
            defaults.pop("team", None)
    data = _merge_defaults(defaults, explicit_settings(config))
    if config.evaluation.save_raw_trace:
        data["services"]["models"][config.main_model]["return_token_ids"] = True
    return validate_as(Config, data)


def baseline_config(config: Config) -> Config:
    """The same model alone: no tools, no team and no prompts of ours to tune."""
    data = explicit_settings(config)
    data["agent"] = data.get("agent", {}) | {"strategy": "direct"}
    return validate_as(Config, {k: v for k, v in data.items() if k not in ("team", "capabilities")})


def explicit_settings(config: Config) -> Json:
    return config.model_dump(mode="json", exclude_unset=True, by_alias=True)


def solver_name(config: Config) -> str:
    """Empty if the strategy is left to the model, since only its answers can tell."""
    if (team := config.team).topology in (None, "single"):
        return config.agent.strategy or ""
    return f"{team.topology} team" + (f" of {team.size}" if team.size else "")


def model_prices(config: Config) -> dict[str, TokenPrices]:
    """By the name under which each model is called."""
    prices = {}
    for name, entry in config.services.models.items():
        model = resolve_model(config, name)
        called = model.profile.model_id if isinstance(model, ServedModelSpec) else model.name
        if entry.prices and called:
            prices[called] = entry.prices
    return prices


def config_fingerprint(config: Config) -> Json:
    """All that can change an answer. Defaults are left out, since each release adds some."""
    data = config.model_dump(mode="json", exclude_defaults=True, exclude={"cache", "evaluation"})
    if len(models := data.get("services", {}).get("models", {})) == 1:  # its key is only a label
        data["services"]["models"] = {"main": models[config.main_model]}
    for section in ("services", "code"):
        data[section] = _drop_non_identity_keys(data.get(section, {}))
    data["capabilities"] = redact_settings(data.get("capabilities"))  # outside backends' options
    return {section: value for section, value in data.items() if value}


@dataclass(frozen=True)
class ResolvedSolver:
    """What a configuration turned out to mean on this machine."""

    model: str
    profile: Json
    prompts: dict[str, str]
    fallbacks: dict[str, str]
    extras: tuple[str, ...] = ()

    @property
    def identity(self) -> Json:
        return {
            "model": self.model,
            "prompts": {role: json_hash(text)[:16] for role, text in self.prompts.items()},
            "fallbacks": sorted(self.fallbacks),
            "extras": list(self.extras),
        }


def solver_identity(config: Config, resolved: ResolvedSolver) -> Json:
    """What all the data sets of a run share, whatever their own defaults."""
    return {"model": resolved.model, "configuration": config_fingerprint(config)}


async def resolve_solver(config: Config, solver: Reasoner, context: Context) -> ResolvedSolver:
    """No served model is asked anything. A local one is downloaded, but not loaded."""
    model = ConfiguredModels(config, solver.runtime).get()
    profile = await model.profile(context)
    layout = await solver.layout(context)
    notes = events_of_type(context.trajectory, NoteRecorded)
    fallbacks = {note.kind: note.text for note in notes if note.kind.endswith(FALLBACK_SUFFIX)}
    return ResolvedSolver(
        model.name,
        profile.model_dump(mode="json"),
        dict(layout.prompts),
        fallbacks,
        solver.recipe.extras,
    )


def _merge_defaults(defaults: Json, given: Json) -> Json:
    """A choice of tools is one choice: it is not added to."""
    merged = defaults | given
    for key, default in defaults.items():
        if key != "tools" and isinstance(default, dict) and isinstance(given.get(key), dict):
            merged[key] = _merge_defaults(default, given[key])
    return merged


def _drop_non_identity_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    kept = {
        key: _drop_non_identity_keys(item)
        for key, item in value.items()
        if not (NON_IDENTITY_KEYS.search(key) or is_secret_name(key))
    }
    return {key: item for key, item in kept.items() if item != {}}


MAX_DIFFERENCES_LISTED = 3  # differences


def dataset_identity(
    benchmark: Benchmark, rows: Sequence[Row], config: Config, resolved: ResolvedSolver
) -> Json:
    """The judge is no part of it: each verdict says whose it is."""
    settings = benchmark.settings.model_dump(mode="json", exclude_defaults=True)
    return {
        **resolved.identity,
        "configuration": config_fingerprint(config),
        "settings": redact_settings(settings),
        "asking": benchmark.identity,
        "rows": {"count": len(rows), "ids": json_hash([row.id for row in rows])[:16]},
        "repeats": config.evaluation.repeats,
    }


def describe_differences(then: Json, now: Json) -> str:
    """In words. Empty if there are none."""
    found = list(_iter_differences(then, now, ""))
    more = (
        f", and {len(found) - MAX_DIFFERENCES_LISTED} more"
        if len(found) > MAX_DIFFERENCES_LISTED
        else ""
    )
    return ", ".join(found[:MAX_DIFFERENCES_LISTED]) + more


def changed_models(then: Mapping[str, str], now: Mapping[str, str]) -> str:
    """In words, for two results of `model_versions`. A model that either lacks is passed over."""
    names = [name for name, version in now.items() if then.get(name, version) != version]
    return f"{' and '.join(names)} changed" if names else ""


def _iter_differences(then: Any, now: Any, path: str) -> Iterator[str]:
    # What is redacted now may have been stored as it was.
    if (
        then == now
        or now == REDACTED
        or (isinstance(then, str | list) and redact_settings(then) == now)
    ):
        return
    if path == "rows":
        yield f"other rows were chosen ({then['count']:,} then, {now['count']:,} now)"
    elif path == "prompts":
        yield "the prompts differ"
    elif isinstance(then or {}, dict) and isinstance(now or {}, dict) and (then or now):
        for key in {**(then or {}), **(now or {})}:
            inner = f"{path}.{key}".removeprefix(".").removeprefix("configuration.")
            yield from _iter_differences((then or {}).get(key), (now or {}).get(key), inner)
    else:
        yield f"{path} was {_format_value(then)} and is {_format_value(now)}"


def _format_value(value: object) -> str:
    return "not set" if value is None else "on" if value == {} else one_line(repr(value), 50)


@dataclass
class FallbackTracker:
    """Those of backends and strategies show only when a row needs them, so each row is checked."""

    notes: dict[str, str] = field(default_factory=dict)
    _used: set[str] = field(default_factory=set)

    def check_conflict(self, result: RowResult) -> str | None:
        """Why the row cannot stand beside those before it. If it can, it is taken in."""
        notes = {k: text for k, text in result.degradations.items() if k.endswith(FALLBACK_SUFFIX)}
        notes, used = notes | self.notes, self._used | {*result.models, result.strategy}
        for kind, text in notes.items():
            cause = text.partition(": ")[2]  # it names what could not be had
            given_up = {"tools"} if kind == "strategy_fallback" else set()
            given_up |= {model for model in used if "/" in model and model in cause}
            if mixed := used & given_up:
                return f"some rows ran with {min(mixed)} and others without ({text})"
        self.notes, self._used = notes, used
        return None


def hashed(paths: Iterable[Path]) -> list[InputFile]:
    """Each file or folder of frames with its digest, which is empty if it cannot be read."""
    return [InputFile(replace_surrogates(str(path)), _digest(path)) for path in paths]


def question_files(question: Question) -> list[Path]:
    """The files behind a question's pictures and videos. It blocks."""
    paths: list[Path] = []
    for part in (*(part for turn in question.earlier for part in turn.parts), *question.parts):
        if isinstance(part, Image):
            paths += _named_file(part.name, part.original.origin)
        elif isinstance(part, Video):
            paths += _as_folder(part.frame_source.files)
    return list(dict.fromkeys(paths))


def media_ids(question: Question) -> list[str]:
    """The ids of a question's pictures and videos, which derive from their content."""
    return [part.id for part in question.parts if isinstance(part, Image | Video)]


def unchanged_files(
    result: RowResult, paths: Sequence[Path] | None, store: ResultStore
) -> list[InputFile] | None:
    """The result's files as they are now, or None if any has other content. It blocks.

    `paths` are the row's files, if its benchmark can name them. Otherwise those that were recorded
    are checked, and one that is gone is no sign of a change: the data may have been moved.
    """
    if result.files is None:
        now = hashed(_pictured_files(result, store) if paths is None else paths)
        return now if _match_pictures(now, result, store) else None
    if paths is None:
        now = hashed(Path(file.path) for file in result.files)
        pairs = zip(now, result.files, strict=True)
        return result.files if all(new.digest in ("", old.digest) for new, old in pairs) else None
    return result.files if digests(hashed(paths)) == digests(result.files) else None


def digests(files: Iterable[InputFile]) -> list[str]:
    return [file.digest for file in files]


def _digest(path: Path) -> str:
    with suppress(OSError, ValueError, RuntimeError):
        path = path.expanduser()
        return folder_digest(path) if path.is_dir() else file_digest(path)
    return ""


def _named_file(name: str, origin: ImageOrigin) -> list[Path]:
    name = name.removesuffix(f", page {origin.page}")
    return [Path(name).expanduser().absolute()] if is_file(name) else []


def _as_folder(frames: Sequence[Path]) -> Sequence[Path]:
    """Frames that make up most of one folder are recorded as that folder: there are thousands."""
    folders = {frame.absolute().parent for frame in frames}
    with suppress(OSError):
        if len(frames) > 1 and len(folders) == 1:
            (folder,) = folders
            if 2 * len(frames) > sum(1 for _ in folder.iterdir()):
                return [folder]
    return frames


# Version 0.1.0 recorded no files, but the ids of a question's pictures derive from their digests.


def _pictured_files(result: RowResult, store: ResultStore) -> list[Path]:
    added = events_of_type(store.trajectory(result), ImageAdded) if result.pictures else []
    named = (_named_file(each.name, each.origin) for each in added if each.image in result.pictures)
    return list(dict.fromkeys(path for paths in named for path in paths))


def _match_pictures(files: Sequence[InputFile], result: RowResult, store: ResultStore) -> bool:
    """Whether each file, in order, gave one of the result's pictures."""
    video = store.about["identity"]["configuration"].get("video", {})
    position = 0
    for file in files:
        later = result.pictures[position:]
        found = next((id for id in _first_picture_ids(file, video) if id in later), None)
        if found is None:
            return False
        position += later.index(found)
    return True


def _first_picture_ids(file: InputFile, video: Json) -> Iterator[str]:
    """The ids that version 0.1.0 gave the file as a picture, as a document, and as a video."""
    yield file.digest
    yield content_id(file.digest, "page 1")
    yield from _first_frame_ids(file.digest, video)
    path = Path(file.path).expanduser().absolute()
    with suppress(OSError, ValueError), path.open("rb") as data:  # a video of over 8 MB
        status = path.stat()
        version = ascii((path, (status.st_size, status.st_mtime_ns)))
        yield from _first_frame_ids(content_id(data.read(MEGABYTE), version), video)


def _first_frame_ids(footage: str, video: Json) -> Iterator[str]:
    for short_edge in (None, video.get("short_edge")):
        yield content_id(content_id(footage, f"short edge {short_edge}"), "frame 0")
