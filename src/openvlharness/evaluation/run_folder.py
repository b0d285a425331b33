"""A run's folder and manifest: creating, finding and locking them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Self

import yaml

from openvlharness.base.concurrency import file_lock, try_lock
from openvlharness.base.errors import InputError
from openvlharness.base.files import (
    PRIVATE_FILE_MODE,
    PRIVATE_FOLDER_MODE,
    create_private_folder,
    make_private,
    write_atomically,
)
from openvlharness.base.redact import redact_settings
from openvlharness.base.text import Json, json_hash
from openvlharness.config.schema import Config
from openvlharness.evaluation.identity import (
    ResolvedSolver,
    config_fingerprint,
    explicit_settings,
    solver_identity,
)
from openvlharness.evaluation.judge import JudgeConfig
from openvlharness.evaluation.store import ResultStore, read_versioned, write_versioned

MANIFEST_VERSION = 1
MANIFEST_FILE = "run_manifest.json"
TOOL_SNAPSHOT_FILE = "tool_env_snapshot.json"
CONFIG_SNAPSHOT_FILE = "agent_config.redacted.yaml"
LOCK_FILE = ".lock"
MAX_SEARCH_DEPTH = 6  # folders between a work folder and a run
WINDOWS_DEVICE_NAME = re.compile(r"^(?:con|prn|aux|nul|com\d|lpt\d)(?=\.|$)", re.IGNORECASE)
LOCK_TIMEOUT_SECONDS = 0.1  # a viewer takes the lock for an instant, to see whether the run is live


class RunFolder:
    """The folder of a run, which holds one solver's results on one or more datasets."""

    def __init__(self, folder: Path) -> None:
        if not is_run(folder):
            raise InputError(f"{folder} is not a run: it has no {MANIFEST_FILE}")
        self.folder = folder
        self.manifest = read_versioned(folder / MANIFEST_FILE, MANIFEST_VERSION)

    @classmethod
    def create(cls, folder: Path, config: Config, resolved: ResolvedSolver, paths: Json) -> Self:
        """Write a new run's manifest and configuration snapshot.

        `paths` are the paths of the configuration files, under the keys "agent" and "judge".
        """
        snapshot = redact_settings(explicit_settings(config))
        prompt_hashes = {role: json_hash(text) for role, text in resolved.prompts.items()}
        profile = {"profile": resolved.profile, "prompt_sha256": prompt_hashes}
        manifest = {
            "run_id": folder.name,
            "model_id": resolved.model,
            "agent_class": config.agent_name,
            "prediction_format": os.environ.get("PRED_FORMAT") or "xlsx",
            "agent_config_version": config.agent_config_version,
            "agent_config_hash": json_hash(config_fingerprint(config)),
            "resolved_model_profiles": {config.main_model: profile},
            "fallbacks": resolved.fallbacks,
            "solver": solver_identity(config, resolved),
            "matching_policy": "the identity in each data set's store/about.json",
            "config_paths": paths,
            "config_snapshot_redacted": {"agent": snapshot},
            "created_at_utc": datetime.now(UTC).isoformat(),
        }
        _write_yaml(folder / CONFIG_SNAPSHOT_FILE, snapshot)
        write_versioned(folder / MANIFEST_FILE, manifest, MANIFEST_VERSION)
        return cls(folder)

    def update_manifest(self, **fields: object) -> None:
        if any(self.manifest.get(name) != value for name, value in fields.items()):
            self.manifest |= fields
            write_versioned(self.folder / MANIFEST_FILE, self.manifest, MANIFEST_VERSION)

    def record_judge(self, judge: JudgeConfig) -> None:
        """Record the judge's redacted configuration, which may change when a run is rescored."""
        snapshot = redact_settings(judge.model_dump(mode="json", exclude_none=True))
        snapshots = self.manifest["config_snapshot_redacted"]
        if snapshots.get("judge") != snapshot:
            _write_yaml(self.folder / "judge_config.redacted.yaml", snapshot)
        self.update_manifest(
            judge_config_version=judge.judge_config_version,
            judge_model_name=judge.model_name or "no_judge",
            judge_model_hash=json_hash(judge.model_name),
            config_snapshot_redacted=snapshots | {"judge": snapshot},
        )

    def dataset_folder(self, dataset: str, sample_filter: str = "all") -> Path:
        subfolder = "" if sample_filter == "all" else f"sample_filter={sample_filter}"
        return self.folder / subfolder / safe_filename(dataset)

    def dataset_folders(self) -> list[Path]:
        folders = [*self.folder.glob("*/"), *self.folder.glob("sample_filter=*/*/")]
        return sorted(filter(ResultStore.exists_in, folders))

    def make_private(self) -> None:
        """Restrict the run's files to their owner. Version 0.1.0 left them readable by others."""
        names = MANIFEST_FILE, "*.redacted.yaml", TOOL_SNAPSHOT_FILE
        settings = [path for name in names for path in self.folder.glob(name)]
        for path in (*settings, *self.dataset_folders()):
            make_private(path)


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Lock a run's or an optimizer job's folder against other writing processes.

    An existing folder may be the user's own, such as `.`, so it keeps its permissions, and the
    files written to it are private instead.
    """
    create_private_folder(folder)
    (folder / LOCK_FILE).touch(PRIVATE_FILE_MODE)
    busy = InputError(f"another process is working on {folder}; wait for it, or stop it")
    with file_lock(folder / LOCK_FILE, LOCK_TIMEOUT_SECONDS, busy):
        if is_run(folder):
            RunFolder(folder).make_private()
        yield


def is_locked(folder: Path) -> bool:
    with suppress(OSError), (folder / LOCK_FILE).open("rb") as file:
        return not try_lock(file)
    return False


def is_run(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).is_file()


def enclosing_run(folder: Path) -> Path:
    """The run that contains a dataset's folder. Any other path is returned unchanged."""
    ancestors = folder.resolve().parents[:2] if ResultStore.exists_in(folder) else ()
    return next(filter(is_run, ancestors), folder)


def find_runs(work_dir: Path) -> list[RunFolder]:
    """The runs under a work folder, newest first. Runs that cannot be opened are skipped."""
    runs = []
    for folder in find_folders_with(MANIFEST_FILE, work_dir):
        with suppress(InputError):
            runs.append(RunFolder(folder))
    return sorted(runs, key=lambda run: str(run.manifest.get("created_at_utc")), reverse=True)


def find_folders_with(file: str, root: Path, *others: str) -> Iterator[Path]:
    """Find the folders under `root` that contain `file`, or any of the `others`.

    The search does not descend into matches, runs or hidden folders.
    """
    for parent, folders, files in os.walk(root):
        if is_match := not {file, *others}.isdisjoint(files):
            yield Path(parent)
        depth = len(Path(parent).relative_to(root).parts)
        if is_match or MANIFEST_FILE in files or depth >= MAX_SEARCH_DEPTH:
            folders.clear()
        folders[:] = [name for name in folders if not name.startswith(".")]


def model_folder_name(model: str) -> str:
    """The last component of a model's name or path, made safe as a file name."""
    return safe_filename(re.split(r"[/\\]", model.rstrip("/\\"))[-1])


def safe_filename(text: str) -> str:
    """Turn any text into a file name that is valid on Linux, macOS and Windows."""
    return WINDOWS_DEVICE_NAME.sub(r"_\g<0>", re.sub(r"^\.|[^\w.-]|\.$", "_", text[:120])) or "_"


def create_run_folder(config: Config, judge: JudgeConfig, model: str) -> Path:
    """Create an empty folder for a new run, with upstream OpenVLHarness's layout and naming."""
    parent = Path(config.evaluation.work_dir).expanduser()
    parent /= f"{model_folder_name(model)}/{config.agent_name.lower()}"
    name = safe_filename(
        f"agent_{config.agent_config_version or 'custom'}_judge_{judge.judge_config_version}"
        f"_{datetime.now():%Y%m%d_%H%M%S}_{config.evaluation.run_tag}"
    )
    parent.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        with suppress(FileExistsError):
            folder = parent / (name if number == 1 else f"{name}_{number}")
            folder.mkdir(PRIVATE_FOLDER_MODE)
            break
    return folder


def _write_yaml(path: Path, data: Json) -> None:
    write_atomically(path, yaml.safe_dump(data, sort_keys=False, allow_unicode=True).encode())
