"""Model files: from a folder, from the Hugging Face cache, or downloaded into that cache."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import importlib.util
import logging
import os
import re
import shutil
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

import orjson

from openvlharness.base.errors import (
    MEGABYTE,
    InputError,
    MissingExtraError,
    OvlError,
    UnavailableError,
)
from openvlharness.base.files import write_atomically
from openvlharness.base.text import one_line
from openvlharness.context import Context
from openvlharness.trajectory.events import ProgressUpdated

HUB_ID = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}(?<![.-])", re.ASCII)
CONFIG_FILE_PATTERN = re.compile(r"(?!.*\.index\.)[^/]+\.(json|txt|jinja|model|tiktoken)")
WEIGHT_FILE_PATTERNS = (  # in the order that transformers looks for them
    re.compile(r"model\.safetensors"),
    re.compile(r"model\.safetensors\.index\.json|model(\.safetensors)?-\d+-of-\d+\.safetensors"),
    re.compile(r"pytorch_model\.bin"),
    re.compile(r"pytorch_model\.bin\.index\.json|pytorch_model-\d+-of-\d+\.bin"),
)
RECEIPT_FILE = ".openvlharness-1.json"  # the commit and file sizes of a download that ended
# The user never names these, so a folder of the same name must not replace them.
DEFAULT_MODELS = (
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "IDEA-Research/grounding-dino-base",
    "IDEA-Research/grounding-dino-tiny",
    "PaddlePaddle/PaddleOCR-VL-1.5",
    "Qwen/Qwen3-VL-2B-Instruct",
    "depth-anything/DA3NESTED-GIANT-LARGE",
    "depth-anything/Depth-Anything-V2-Metric-Indoor-Base-hf",
    "depth-anything/Depth-Anything-V2-Metric-Indoor-Small-hf",
    "facebook/detr-resnet-50",
    "facebook/dinov2-small",
    "facebook/map-anything",
    "facebook/sam-vit-base",
    "facebook/sam3",
    "sentence-transformers/all-MiniLM-L6-v2",
    "yyfz233/Pi3X",
)
LISTING_TIMEOUTS = 3  # times HF_HUB_ETAG_TIMEOUT, which is 10 s by default
T = TypeVar("T")
PROGRESS_INTERVAL_SECONDS = 0.3
MAX_PROGRESS_REPORTS = 100


def require_local_extra(what: str) -> None:
    if not all(importlib.util.find_spec(package) for package in ("torch", "transformers")):
        raise MissingExtraError(what, "local")


def quiet_transformers() -> None:
    """Silence the library's warnings and progress bars, unless TRANSFORMERS_VERBOSITY asks."""
    _quiet_hub()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error") == "error":
        from transformers.utils import logging as library_logging

        library_logging.set_verbosity_error()
        library_logging.disable_progress_bar()
        warnings.filterwarnings("ignore", module=r"(transformers|torch)\b")


async def fetch_model(name: str, context: Context) -> Path:
    """The whole folder of `name`, which is a folder or a model on the hub.

    A cancelled call returns at once, and leaves its download running for the next one.
    """
    if folder := _local_model_folder(name):
        return folder
    if importlib.util.find_spec("huggingface_hub") is None:
        raise MissingExtraError(f"Downloading {name}", "local")
    download = _ModelDownload(name)
    if folder := download.cached_snapshot():
        return folder

    task, reported = f"Downloading {name}", None
    result = asyncio.wrap_future(download.start())
    try:
        while not (await asyncio.wait([result], timeout=PROGRESS_INTERVAL_SECONDS))[0]:
            done, total = min(download.done, download.total), download.total
            if total and (reported is None or done - reported >= total / MAX_PROGRESS_REPORTS):
                context.record(ProgressUpdated(task, reported := done, total))
        return result.result()
    finally:
        result.cancel()
        if download.total:
            done = min(download.done, download.total)
            context.record(ProgressUpdated(task, done, download.total, finished=True))


def _local_model_folder(name: str) -> Path | None:
    """The folder that `name` stands for, or None if it is a name on the hub."""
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
        raise InputError(f"{name}: this folder lacks {missing}; name a folder with a whole model")
    return folder


def _missing_model_file(folder: Path) -> str | None:
    if not (folder / "config.json").is_file():
        return "config.json"
    for weights in ("model.safetensors", "pytorch_model.bin"):
        if (folder / weights).is_file():
            return None
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            shards = orjson.loads((folder / f"{weights}.index.json").read_bytes())["weight_map"]
            return next((s for s in shards.values() if not (folder / s).is_file()), None)
    return "model.safetensors"


def _quiet_hub() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True  # in case the library was imported earlier
    if os.environ.setdefault("HF_HUB_VERBOSITY", "error") == "error":
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=r"huggingface_hub\b")


class _ModelDownload:
    """One model's place in the cache that other programs share, and the bytes on their way."""

    def __init__(self, name: str) -> None:
        _quiet_hub()
        from huggingface_hub import constants

        self.name = name
        self.cache_folder = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
        self.done = self.total = 0

    def cached_snapshot(self) -> Path | None:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            receipt = orjson.loads((self.cache_folder / RECEIPT_FILE).read_bytes())
            folder = self.cache_folder / "snapshots" / str(receipt["commit"])
            if not _missing_files(folder, receipt["sizes"]):
                return folder
        return None

    def start(self) -> Future[Path]:
        def run() -> Path:
            try:
                return self._download()
            except Exception as error:
                if folder := self._foreign_snapshot():
                    return folder
                raise _download_error(error, self.name, self.cache_folder.parent) from None

        return _in_daemon_thread(run, f"download {self.name}")

    def _download(self) -> Path:
        from filelock import FileLock
        from huggingface_hub import hf_hub_download

        commit, sizes = _list_model_files(self.name)
        folder = self.cache_folder / "snapshots" / commit
        self.total = sum(_missing_files(folder, sizes).values())
        self.cache_folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.cache_folder / f"{RECEIPT_FILE}.lock"):
            lacking = _missing_files(folder, sizes)
            self.done = self.total - sum(lacking.values())
            if sum(lacking.values()) > shutil.disk_usage(self.cache_folder).free:
                raise OSError(errno.ENOSPC, f"{self.total // MEGABYTE:,} MB are needed")
            for file, size in lacking.items():
                before, damaged = self.done, (folder / file).exists()
                hf_hub_download(
                    self.name,
                    file,
                    revision=commit,
                    force_download=damaged,
                    tqdm_class=self._progress_bar_class(),
                )
                self.done = before + size
            write_atomically(self.cache_folder / "refs" / "main", commit.encode(), private=False)
            receipt = orjson.dumps({"commit": commit, "sizes": sizes})
            write_atomically(self.cache_folder / RECEIPT_FILE, receipt, private=False)
            # The library never resumes what a killed process left, nor removes it.
            for partial in self.cache_folder.glob("blobs/*.incomplete"):
                if partial.with_name(partial.name.partition(".")[0]).exists():
                    partial.unlink(missing_ok=True)
        return folder

    def _progress_bar_class(self) -> type:
        """A progress bar class that draws nothing, and counts the bytes here."""
        from tqdm import tqdm

        download = self

        class Counter(tqdm):  # type: ignore[misc]
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(total=options.get("total"), disable=True)

            def update(self, n: float | None = 1) -> None:
                download.done += int(n or 0)

            def update_transfer(self, n: float | None = 1) -> None:
                """Having this keeps Xet downloads from counting on a second bar as well."""

            def set_transfer_postfix_str(self, *args: Any, **options: Any) -> None:
                pass

        return Counter

    def _foreign_snapshot(self) -> Path | None:
        """With no hub to ask, a snapshot with all its weights is trusted, unless it is ours."""
        with contextlib.suppress(OSError, ValueError):
            folder = (
                self.cache_folder
                / "snapshots"
                / (self.cache_folder / "refs" / "main").read_text().strip()
            )
            if not (self.cache_folder / RECEIPT_FILE).exists() and not _missing_model_file(folder):
                return folder
        return None


def _in_daemon_thread(work: Callable[[], T], name: str) -> Future[T]:
    """Start `work`. A pool's threads would be waited for at exit."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return result


def _missing_files(folder: Path, sizes: dict[str, int]) -> dict[str, int]:
    return {
        file: size
        for file, size in sizes.items()
        if not (folder / file).is_file() or (folder / file).stat().st_size != size
    }


def _list_model_files(name: str) -> tuple[str, dict[str, int]]:
    """The newest commit, and the sizes of the files that loading needs, with the weights last."""
    from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url

    unusable = UnavailableError(
        f"{name} has no weights in the transformers format; name a model that has, "
        "or serve this one and give its base URL"
    )
    # A mirror's page about a model may name an older commit than its files have, so a file is
    # asked. This call is not retried, so a hub that is out of reach is known at once.
    try:
        url = hf_hub_url(name, "config.json")
        commit = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash
    except errors.EntryNotFoundError:
        raise unusable from None
    if not commit:
        raise UnavailableError(f"cannot download {name}: the server is no hub; check HF_ENDPOINT")
    # The library's listing takes no timeout. This one leaves room for its retries.
    seconds = LISTING_TIMEOUTS * constants.HF_HUB_ETAG_TIMEOUT
    listing = _in_daemon_thread(lambda: list(HfApi().list_repo_tree(name, revision=commit)), name)
    if not wait([listing], seconds).done:
        raise TimeoutError(f"the list of files timed out after {seconds} s")
    tree = listing.result()
    sizes = {entry.path: entry.size for entry in tree if hasattr(entry, "size")}
    forms = ([file for file in sizes if form.fullmatch(file)] for form in WEIGHT_FILE_PATTERNS)
    if not (weights := next(filter(None, forms), None)):
        raise unusable
    return commit, {
        file: sizes[file] for file in [*filter(CONFIG_FILE_PATTERN.fullmatch, sizes), *weights]
    }


def _download_error(error: BaseException, name: str, cache: Path) -> OvlError:
    from huggingface_hub import errors

    if isinstance(error, OvlError):
        return error
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    code = getattr(error, "errno", None)
    if isinstance(error, errors.OfflineModeIsEnabled):
        why = "offline mode is on; unset HF_HUB_OFFLINE, or name a folder that holds the model"
    elif isinstance(error, errors.GatedRepoError):
        why = f"it is gated; request access at https://huggingface.co/{name} and set HF_TOKEN"
    elif isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        why = "there is no such model or folder; check the name, or set HF_TOKEN if it is private"
    elif status in (401, 403):
        why = f"the hub refused (HTTP {status}); check HF_TOKEN, or name a folder that holds it"
    elif status:
        why = f"the hub answered HTTP {status}; try again later"
    elif code in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
        detail = getattr(error, "strerror", None) or "the disk is full"
        why = f"there is no room in {cache} ({detail}); free some, or set HF_HOME to another disk"
    elif code in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
        why = f"{cache} cannot be written; set HF_HOME to a folder that can"
    else:
        detail = one_line(str(error) or type(error).__name__, 120)
        why = f"the hub cannot be reached ({detail}); check the network, or name a model's folder"
    return UnavailableError(f"cannot download {name}: {why}")
