"""The Hugging Face Hub client that model and dataset downloads share, on `huggingface_hub`.

That library is slow to import, so every function here imports it on first use.
"""

from __future__ import annotations

import logging
import os
import re
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from openvlharness.base.errors import UnavailableError
from openvlharness.base.text import is_web_url, one_line

T = TypeVar("T")

LISTING_TIMEOUTS = 3  # times HF_HUB_ETAG_TIMEOUT, which is 10 s by default
DIGEST = re.compile(r"[0-9a-f]{64}|[0-9a-f]{40}")


class NotOnHubError(UnavailableError):
    """The Hub repository exists, but has no such file."""


class OfflineError(UnavailableError):
    """A download is needed, but the Hub library is in offline mode."""


@dataclass(frozen=True)
class RemoteFile:
    """The metadata of one file in a Hub repository."""

    path: str
    commit: str
    size: int
    digest: str
    """The SHA-256 of a large file, git's SHA-1 of a small one, or empty if the Hub gave neither."""


class HubClient:
    """Lists the files of one Hub repository, reads their metadata, and explains Hub errors.

    Its requests block, and raise the library's exceptions, which `explain` turns into a message.
    `folder` is where the user can put a dataset's files instead, and is used only in messages.
    """

    def __init__(
        self, name: str, repo_type: Literal["model", "dataset"], folder: Path | None = None
    ) -> None:
        quiet_hub()
        from huggingface_hub import constants

        self._name, self._repo_type = name, repo_type
        self._alternative = f"put its files in {folder}" if folder else "name a model's folder"
        self.reached = False  # whether the Hub has answered any request
        # The library reads these two variables only when it is imported.
        self.endpoint = os.getenv("HF_ENDPOINT", "").strip().rstrip("/") or constants.ENDPOINT
        offline = os.getenv("HF_HUB_OFFLINE", "").upper() in constants.ENV_VARS_TRUE_VALUES
        if offline or constants.is_offline_mode():
            reason = f"offline mode is on; unset HF_HUB_OFFLINE, or {self._alternative}"
            raise OfflineError(*self.error(reason).args)
        if not is_web_url(self.endpoint):
            raise self.error("HF_ENDPOINT is not a URL; begin it with https://")

    def url(self, path: str, revision: str) -> str:
        from huggingface_hub import hf_hub_url

        options = {"repo_type": self._repo_type, "revision": revision, "endpoint": self.endpoint}
        return str(hf_hub_url(self._name, path, **options))

    def headers(self) -> dict[str, str]:
        """Return the headers for requesting a file, with the user's token if there is one."""
        from huggingface_hub.utils import build_hf_headers

        # With compression, sizes and ranges would refer to the compressed bytes.
        return {**build_hf_headers(), "Accept": "*/*", "Accept-Encoding": "identity"}

    def file_metadata(self, path: str, revision: str = "main") -> RemoteFile:
        """Request a file's commit, size and digest, without retries."""
        from huggingface_hub import constants, errors, get_hf_file_metadata, get_session

        url, timeout = self.url(path, revision), constants.HF_HUB_ETAG_TIMEOUT
        try:
            metadata = get_hf_file_metadata(url, headers=self.headers(), timeout=timeout)
        except errors.HfHubHTTPError as error:
            self.reached = True
            if isinstance(error, errors.EntryNotFoundError):
                message = f"{self._title} has no file {path}; {self._alternative}"
                raise NotOnHubError(message) from None
            raise
        self.reached, size = True, metadata.size
        if size is None and metadata.commit_hash:  # a small file's size is behind a redirect
            reply = get_session().head(url, headers=self.headers(), timeout=timeout)
            size = reply.raise_for_status().headers.get("Content-Length")
        # A login page or a proxy's notice has no commit, and must not be taken for the file.
        if size is None or not metadata.commit_hash:
            raise self.error("the server is not a Hugging Face Hub; check HF_ENDPOINT")
        digest = metadata.etag if DIGEST.fullmatch(metadata.etag or "") else ""
        return RemoteFile(path, metadata.commit_hash, int(size), digest)

    def list_files(self, revision: str, *, recursive: bool) -> dict[str, int]:
        """Return the size of each file in the repository, by path."""
        from huggingface_hub import HfApi, constants, get_session

        if not self.reached:  # the listing would retry an unreachable Hub for half a minute
            get_session().head(self.endpoint, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            self.reached = True
        tree = HfApi(self.endpoint).list_repo_tree(
            self._name, revision=revision, recursive=recursive, repo_type=self._repo_type
        )
        entries = []

        def read_pages() -> None:
            for entry in tree:
                entries.append(entry)

        # The library's listing has no timeout. This one is per page, and allows for its retries.
        seconds = LISTING_TIMEOUTS * constants.HF_HUB_ETAG_TIMEOUT
        listing, count = in_daemon_thread(read_pages), 0
        while not wait([listing], seconds).done:
            if len(entries) == count:
                raise TimeoutError(f"the list of files timed out after {seconds} s")
            count = len(entries)
        if isinstance(listing.exception(), ValueError | LookupError | TypeError):
            raise self.error("the reply is not a list of files; check HF_ENDPOINT")
        listing.result()
        return {entry.path: entry.size for entry in entries if hasattr(entry, "size")}

    def error(self, reason: str) -> UnavailableError:
        return UnavailableError(f"cannot download {self._title}: {reason}")

    def explain(self, error: BaseException) -> UnavailableError:
        """Turn an exception of the library or the network into one line with the cause and fix."""
        from huggingface_hub import errors

        while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        status = getattr(getattr(error, "response", None), "status_code", None)
        is_dataset = self._repo_type == "dataset"
        resumes = ", which resumes the download" if is_dataset else ""
        if isinstance(error, errors.GatedRepoError):
            page = f"https://huggingface.co/{'datasets/' if is_dataset else ''}{self._name}"
            has_token = "authorization" in self.headers()
            account = "with the account of your HF_TOKEN" if has_token else "and set HF_TOKEN"
            return self.error(f"it is gated; request access at {page} {account}")
        if isinstance(error, errors.RevisionNotFoundError) and is_dataset:
            return self.error(f"the Hub does not have the requested revision; {self._alternative}")
        if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
            return self.error(
                f"there is no such {self._repo_type}; check the name, set HF_TOKEN if it is "
                f"private, or {self._alternative}"
            )
        if status in (401, 403):
            return self.error(
                f"the Hub refused (HTTP {status}), so it may be private or removed; "
                f"check HF_TOKEN, or {self._alternative}"
            )
        if status:
            return self.error(f"the Hub answered HTTP {status}; try again later{resumes}")
        detail = one_line(str(error) or type(error).__name__, 120)
        return self.error(
            f"the Hub cannot be reached ({detail}); check the network and try again{resumes}, "
            f"or {self._alternative}"
        )

    @property
    def _title(self) -> str:
        return f"the dataset {self._name}" if self._repo_type == "dataset" else self._name


def quiet_hub() -> None:
    """Turn off `huggingface_hub`'s telemetry, and its warnings unless HF_HUB_VERBOSITY is set."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True  # in case the library was imported earlier
    if os.environ.setdefault("HF_HUB_VERBOSITY", "error") == "error":
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=r"huggingface_hub\b")


def in_daemon_thread(work: Callable[[], T]) -> Future[T]:
    """Run a function in a daemon thread, so that a stalled request cannot keep the process alive.

    A thread pool would be joined at exit.
    """
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="hub request", daemon=True).start()
    return result
