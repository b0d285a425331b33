"""Model files: from a folder, from the Hugging Face cache, or downloaded into that cache."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import importlib.util
import os
import re
import warnings
from pathlib import Path
from typing import Any

import orjson

from openvlharness.base.errors import InputError, MissingExtraError, OvlError, UnavailableError
from openvlharness.base.files import write_atomically
from openvlharness.base.text import one_line
from openvlharness.context import Context
from openvlharness.hub.client import (
    HubClient,
    NotOnHubError,
    OfflineError,
    in_daemon_thread,
    quiet_hub,
)
from openvlharness.hub.files import MAX_PROGRESS_REPORTS, require_free_space
from openvlharness.trajectory.events import ProgressUpdated

HUB_ID = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}(?<![.-])", re.ASCII)
CONFIG_FILE_PATTERN = re.compile(r"(?!.*\.index\.)[^/]+\.(json|txt|jinja|model|tiktoken)")
WEIGHT_FILE_PATTERNS = (  # in the order that transformers looks for them
    re.compile(r"model\.safetensors"),
    re.compile(r"model\.safetensors\.index\.json|model(\.safetensors)?-\d+-of-\d+\.safetensors"),
    re.compile(r"pytorch_model\.bin"),
    re.compile(r"pytorch_model\.bin\.index\.json|pytorch_model-\d+-of-\d+\.bin"),
)
RECEIPT_FILE = ".openvlharness-1.json"  # holds a downloaded commit, and the sizes of all its files
# The user never names these models, so a local folder of the same name must not replace them.
DEFAULT_MODELS = (
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "HuggingFaceTB/SmolVLM-500M-Instruct",
    "IDEA-Research/grounding-dino-base",
    "IDEA-Research/grounding-dino-tiny",
    "PaddlePaddle/PaddleOCR-VL-1.5",
    "Qwen/Qwen3-VL-2B-Instruct",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "depth-anything/DA3NESTED-GIANT-LARGE",
    "depth-anything/DA3NESTED-GIANT-LARGE-1.1",
    "depth-anything/Depth-Anything-V2-Metric-Indoor-Base-hf",
    "depth-anything/Depth-Anything-V2-Metric-Indoor-Small-hf",
    "facebook/detr-resnet-50",
    "facebook/dinov2-small",
    "facebook/map-anything",
    "facebook/sam-vit-base",
    "facebook/sam3",
    "openai/whisper-base",
    "openai/whisper-small",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "yyfz233/Pi3X",
)
EXTRA_PACKAGES = {
    "local": ("torch", "transformers"),
    "documents": ("tokenizers", "safetensors"),
    "search": ("trafilatura",),
    "s3": ("boto3",),
    "gcs": ("google", "google.cloud", "google.cloud.storage"),  # a missing parent would raise
}
PROGRESS_INTERVAL_SECONDS = 0.3
NOT_DOWNLOADED_NOTE = "not_downloaded"  # a note's kind; `ovl doctor` looks for it


def require_local_extra(feature: str) -> None:
    """Raise `MissingExtraError`, naming `feature`, unless torch and transformers are installed."""
    require_extra(feature, "local")


def has_extra(extra: str) -> bool:
    return all(importlib.util.find_spec(package) for package in EXTRA_PACKAGES[extra])


def require_extra(feature: str, extra: str) -> None:
    if not has_extra(extra):
        raise MissingExtraError(feature, extra)


def quiet_transformers() -> None:
    """Silence transformers' warnings and progress bars, unless TRANSFORMERS_VERBOSITY is set."""
    quiet_hub()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error") == "error":
        from transformers.utils import logging as library_logging

        library_logging.set_verbosity_error()
        library_logging.disable_progress_bar()
        warnings.filterwarnings("ignore", module=r"(transformers|torch)\b")


async def fetch_model(name: str, context: Context, *, weights: bool = True) -> Path:
    """Return the folder of a model, given as a path or a Hub id, downloading it if needed.

    Without `weights`, only its configuration and tokenizer are downloaded. A cancelled call returns
    at once, and leaves its download running for the next call.
    """
    if folder := _local_model_folder(name):
        return folder
    download = _ModelDownload(name, weights)
    if folder := download.cached_snapshot():
        return folder

    task, reported = f"Downloading {name}" + ("" if weights else "'s configuration"), None
    result = asyncio.wrap_future(in_daemon_thread(download.run))
    try:
        while not (await asyncio.wait([result], timeout=PROGRESS_INTERVAL_SECONDS))[0]:
            done, total = min(download.done, download.total), download.total
            if total and (reported is None or done - reported >= total / MAX_PROGRESS_REPORTS):
                context.record(ProgressUpdated(task, reported := done, total))
        return result.result()
    except OfflineError:
        context.note(NOT_DOWNLOADED_NOTE, f"{name} is not downloaded yet; run ovl fetch")
        raise
    finally:
        result.cancel()
        if download.total:
            done = min(download.done, download.total)
            context.record(ProgressUpdated(task, done, download.total, finished=True))


def weight_bytes(folder: Path) -> int:
    """Return the size of the weights of a model from `fetch_model`, downloaded or not."""
    commit, sizes = _read_receipt(folder.parent.parent)
    if commit != folder.name:
        sizes = {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}
    safetensors, pickled = (
        sum(size for file, size in sizes.items() if file.endswith(suffix))
        for suffix in (".safetensors", ".bin")
    )
    return safetensors or pickled


def _local_model_folder(name: str) -> Path | None:
    """Return the folder that `name` refers to, or None if `name` is a Hub id."""
    folder = None
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        if name and name not in DEFAULT_MODELS and (path := Path(name).expanduser()).is_dir():
            folder = path.resolve()
    if folder is None and not HUB_ID.fullmatch(name):
        raise InputError(
            f"'{one_line(name, 200)}' is neither a folder nor a name on the model hub; "
            "give a model's folder, or a name of the form owner/model"
        )
    if folder and (missing := _missing_model_file(folder)):
        raise InputError(f"{name}: this folder lacks {missing}; name a complete model's folder")
    return folder


def _missing_model_file(folder: Path) -> str | None:
    """Return the name of a config or weight file that a model folder lacks, if any."""
    if not (folder / "config.json").is_file():
        return "config.json"
    for weights in ("model.safetensors", "pytorch_model.bin"):
        if (folder / weights).is_file():
            return None
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            shards = orjson.loads((folder / f"{weights}.index.json").read_bytes())["weight_map"]
            return next((s for s in shards.values() if not (folder / s).is_file()), None)
    return "model.safetensors"


class _ModelDownload:
    """The download of one model into the shared Hugging Face cache, with its progress in bytes."""

    def __init__(self, name: str, weights: bool) -> None:
        quiet_hub()
        from huggingface_hub import constants

        self.name, self._weights = name, weights
        self.cache_folder = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
        self._main_ref = self.cache_folder / "refs" / "main"
        self.done = self.total = 0

    def cached_snapshot(self) -> Path | None:
        """Return the model's folder if an earlier download finished and is still intact."""
        commit, sizes = _read_receipt(self.cache_folder)
        folder = self.cache_folder / "snapshots" / commit
        return folder if sizes and not self._missing_files(folder, sizes) else None

    def _missing_files(self, folder: Path, sizes: dict[str, int]) -> dict[str, int]:
        """Return the wanted entries of `sizes` whose file is absent or has another size."""
        return {
            file: size
            for file, size in sizes.items()
            if self._weights or CONFIG_FILE_PATTERN.fullmatch(file)
            if not (folder / file).is_file() or (folder / file).stat().st_size != size
        }

    def run(self) -> Path:
        """Download the model, or else fall back to another program's copy in the cache."""
        try:
            client = HubClient(self.name, "model")
            try:
                return self._download(client)
            except OvlError:
                raise
            except Exception as error:
                raise self._disk_error(error, client) or client.explain(error) from None
        except UnavailableError:
            if folder := self._foreign_snapshot():
                return folder
            raise

    def _disk_error(self, error: Exception, client: HubClient) -> UnavailableError | None:
        code, cache = getattr(error, "errno", None), self.cache_folder.parent
        if code in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
            detail = getattr(error, "strerror", None) or "the disk is full"
            return client.error(
                f"there is no room in {cache} ({detail}); free some, or set HF_HOME to another disk"
            )
        if code in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            return client.error(f"{cache} cannot be written; set HF_HOME to a folder that can")
        return None

    def _download(self, client: HubClient) -> Path:
        from filelock import FileLock
        from huggingface_hub import hf_hub_download

        commit, sizes = _list_model_files(self.name, client)
        folder = self.cache_folder / "snapshots" / commit
        self.total = sum(self._missing_files(folder, sizes).values())
        self.cache_folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.cache_folder / f"{RECEIPT_FILE}.lock"):
            missing = self._missing_files(folder, sizes)
            self.done = self.total - sum(missing.values())
            require_free_space(self.cache_folder, sum(missing.values()))
            for file, size in missing.items():
                before, damaged = self.done, (folder / file).exists()
                hf_hub_download(
                    self.name,
                    file,
                    revision=commit,
                    endpoint=client.endpoint,
                    force_download=damaged,
                    tqdm_class=self._progress_bar_class(),
                )
                self.done = before + size
            if self._weights:  # other programs load the commit that this file names
                write_atomically(self._main_ref, commit.encode(), private=False)
            receipt = orjson.dumps({"commit": commit, "sizes": sizes})
            write_atomically(self.cache_folder / RECEIPT_FILE, receipt, private=False)
            # The library neither resumes nor removes the partial files of a killed process.
            for partial in self.cache_folder.glob("blobs/*.incomplete"):
                if partial.with_name(partial.name.partition(".")[0]).exists():
                    partial.unlink(missing_ok=True)
        return folder

    def _progress_bar_class(self) -> type:
        """Return a tqdm subclass that draws nothing, and adds the bytes received to `done`."""
        from tqdm import tqdm

        download = self

        class ByteCounter(tqdm):  # type: ignore[misc]
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(total=options.get("total"), disable=True)

            def update(self, n: float | None = 1) -> None:
                download.done += int(n or 0)

            def update_transfer(self, n: float | None = 1) -> None:
                """Defined so that Xet downloads do not count their bytes on a second bar too."""

            def set_transfer_postfix_str(self, *args: Any, **options: Any) -> None:
                pass

        return ByteCounter

    def _foreign_snapshot(self) -> Path | None:
        """Return a snapshot that another program downloaded, if it has all its weight files.

        A snapshot with a receipt is never returned, because `cached_snapshot` found it damaged.
        """
        with contextlib.suppress(OSError, ValueError):
            commit = self._main_ref.read_text().strip()
            folder = self.cache_folder / "snapshots" / commit
            if commit != _read_receipt(self.cache_folder)[0] and not _missing_model_file(folder):
                return folder
        return None


def _read_receipt(cache_folder: Path) -> tuple[str, dict[str, int]]:
    """Return the commit and file sizes of a model's last download, or empty ones."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        receipt = orjson.loads((cache_folder / RECEIPT_FILE).read_bytes())
        return str(receipt["commit"]), dict(receipt["sizes"])
    return "", {}


def _list_model_files(name: str, client: HubClient) -> tuple[str, dict[str, int]]:
    """Return a model's newest commit and the sizes of the files needed to load it."""
    no_weights = UnavailableError(
        f"{name} has no weights in the transformers format; name a model that has, "
        "or serve this one and give its base URL"
    )
    try:
        # A mirror's page about a model may name an older commit than its files have.
        commit = client.file_metadata("config.json").commit
    except NotOnHubError:
        raise no_weights from None
    sizes = client.list_files(commit, recursive=False)
    formats = (list(filter(pattern.fullmatch, sizes)) for pattern in WEIGHT_FILE_PATTERNS)
    if not (weights := next(filter(None, formats), None)):
        raise no_weights
    files = [*filter(CONFIG_FILE_PATTERN.fullmatch, sizes), *weights]  # small files first
    return commit, {file: sizes[file] for file in files}
