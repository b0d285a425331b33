"""Publishing an image at a temporary public URL, which reverse image search needs.

The image goes to the built-in image host, S3 or Google Cloud Storage.
"""

from __future__ import annotations

import asyncio
import hashlib
import math
import os
import re
import secrets
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Protocol

from openvlharness.backends.web.types import ProviderError
from openvlharness.base.download import DownloadError, download
from openvlharness.base.errors import ConfigError
from openvlharness.base.files import write_atomically
from openvlharness.base.text import one_line

URL_TTL_SECONDS = 3600
PROBE_TIMEOUT_SECONDS = 10.0
UPLOAD_NAME_PATTERN = re.compile(r"[0-9a-f]{64}\.(jpg|png|webp|gif|bmp|tiff)")
FOLDER_NAME = "openvlharness-uploads"
UPLOAD_DIR_ENV_VAR = "IMAGE_UPLOAD_LOCAL_DIR"
BUCKET_PREFIX = "tool-uploads/"
BUCKET_TIMEOUT_SECONDS = 30
CLEANUP_TIMEOUT_SECONDS = 10  # a search waits for the cleanup; the rest is deleted next time


class PublishError(ProviderError):
    """An image could not be made available at a public URL."""

    def __init__(self, message: str, reason: str = "upload_failed") -> None:
        super().__init__(message, reason, "image_host")


class ImagePublisher(Protocol):
    """Makes an image available at a temporary public URL."""

    async def publish(self, jpeg: bytes) -> str:
        """Return a public URL that lasts `URL_TTL_SECONDS`, or raise `PublishError`."""
        ...


def upload_name(jpeg: bytes) -> str:
    return f"{hashlib.sha256(jpeg).hexdigest()}.jpg"


def has_expired(modified: float) -> bool:
    return time.time() - modified > URL_TTL_SECONDS


async def check_reachable(url: str, jpeg: bytes) -> None:
    """Raise `PublishError` unless downloading `url` gives `jpeg`.

    The URL is trusted, since it is under an address that the user configured.
    """
    try:
        if await download(url, trusted=True, timeout_seconds=PROBE_TIMEOUT_SECONDS) == jpeg:
            return
        cause = "something else is served there"
    except DownloadError as error:
        cause = error.cause
    raise PublishError(
        f"the published picture cannot be fetched ({cause}); "
        "check that the image host or bucket can be reached at its public address",
        "unreachable",
    )


def _own_folder(folder: Path) -> Path:
    """`folder`, or a subfolder if making it private would hide other files from other accounts."""
    with suppress(OSError):
        if folder.lstat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) and not all(
            UPLOAD_NAME_PATTERN.fullmatch(entry.name) for entry in folder.iterdir()
        ):
            return folder / FOLDER_NAME
    return folder


class UploadFolder:
    """The private directory of expiring images that the image host serves. Its methods block."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        if chosen := path or os.environ.get(UPLOAD_DIR_ENV_VAR):
            self.path = _own_folder(Path(chosen).expanduser().absolute())
        else:
            self.path = Path(tempfile.gettempdir(), FOLDER_NAME).absolute()
        # The host is public, so a name must not be computable from the image alone.
        self._salt = secrets.token_bytes(32)

    def prepare(self) -> None:
        """Create the directory with mode 0700, refusing a symlink or another user's directory.

        The default location is shared by all users, so another may have created it first.
        """
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = self.path.lstat()
            foreign = hasattr(os, "getuid") and status.st_uid != os.getuid()
            if not foreign and stat.S_ISDIR(status.st_mode):
                return self.path.chmod(0o700)
            cause = "it belongs to another user" if foreign else "it is a link"
        except OSError as error:
            cause = error.strerror or str(error)
        raise ConfigError(
            f"{self.path} cannot hold published pictures ({cause}); "
            f"set {UPLOAD_DIR_ENV_VAR} to a folder of your own"
        )

    def write(self, jpeg: bytes) -> str:
        self.prepare()
        self.delete_expired()
        path = self.path / upload_name(self._salt + jpeg)
        if path.is_symlink():
            path.unlink()
        write_atomically(path, jpeg)
        return path.name

    def read(self, name: str) -> bytes | None:
        """An uploaded image's bytes, or None if `name` is not an unexpired upload."""
        with suppress(OSError):
            if UPLOAD_NAME_PATTERN.fullmatch(name) and not self.path.is_symlink():
                status = (self.path / name).lstat()
                if stat.S_ISREG(status.st_mode) and not has_expired(status.st_mtime):
                    return (self.path / name).read_bytes()
        return None

    def delete_expired(self) -> None:
        for path in self.path.glob("*"):
            with suppress(OSError):  # another process may be deleting it too
                if UPLOAD_NAME_PATTERN.fullmatch(path.name) and has_expired(path.lstat().st_mtime):
                    path.unlink()


@dataclass(frozen=True)
class LocalPublisher:
    """Publishes images through the built-in image host, which serves `folder` at `public_url`."""

    folder: UploadFolder
    public_url: str

    async def publish(self, jpeg: bytes) -> str:
        try:
            return f"{self.public_url}/{await asyncio.to_thread(self.folder.write, jpeg)}"
        except (OSError, ConfigError) as error:
            raise PublishError(f"the picture could not be published: {error}") from None


class StorageBucket(Protocol):
    """An object storage bucket. Methods block, and raise their client library's errors."""

    def put(self, key: str, jpeg: bytes) -> None: ...

    def signed_url(self, key: str) -> str: ...

    def list_objects(self) -> Iterator[tuple[str, datetime]]:
        """The key and modification time of each object under `BUCKET_PREFIX`."""
        ...

    def delete(self, key: str) -> None: ...


class BucketPublisher:
    """Publishes images to an object storage bucket, with signed URLs that expire.

    Expired images are deleted on a publisher's first upload, and at most hourly after that.
    """

    def __init__(self, name: str, connect: Callable[[], StorageBucket]) -> None:
        self._name = name
        self._connect = connect
        self._bucket: StorageBucket | None = None
        self._last_cleanup = -math.inf
        self._lock = threading.Lock()

    async def publish(self, jpeg: bytes) -> str:
        try:
            return await asyncio.to_thread(self._publish, jpeg)
        except Exception as error:  # the libraries have no common type for a failure
            cause = one_line(str(error) or repr(error), 200)
            raise PublishError(
                f"the picture could not be put in {self._name} ({cause}); "
                "check the bucket's name and the credentials"
            ) from None

    def _publish(self, jpeg: bytes) -> str:
        key = BUCKET_PREFIX + upload_name(jpeg)
        with self._lock:
            bucket = self._bucket = self._bucket or self._connect()
            if has_expired(self._last_cleanup):
                self._last_cleanup = time.time()
                with suppress(Exception):  # credentials may allow writing and nothing else
                    _delete_expired(bucket)
        bucket.put(key, jpeg)
        return bucket.signed_url(key)


def _delete_expired(bucket: StorageBucket) -> None:
    deadline = time.monotonic() + CLEANUP_TIMEOUT_SECONDS
    for key, modified in bucket.list_objects():
        if time.monotonic() > deadline:
            return
        is_upload = UPLOAD_NAME_PATTERN.fullmatch(key.removeprefix(BUCKET_PREFIX))
        if is_upload and has_expired(modified.timestamp()):
            bucket.delete(key)


class S3Bucket:
    """An S3 bucket, with boto3's credential lookup. `endpoint_url` selects a compatible store."""

    def __init__(self, name: str, region: str, endpoint_url: str | None = None) -> None:
        import boto3
        from botocore.config import Config

        self._name = name
        config = Config(
            signature_version="s3v4",
            # The default signs for the global host, which redirects a new bucket's requests.
            s3={"addressing_style": "path" if endpoint_url or "." in name else "virtual"},
            # Many stores other than Amazon's refuse the checksum that is otherwise added.
            request_checksum_calculation="when_required" if endpoint_url else "when_supported",
            connect_timeout=BUCKET_TIMEOUT_SECONDS,
            read_timeout=BUCKET_TIMEOUT_SECONDS,
            retries={"total_max_attempts": 3},
        )
        session = boto3.Session(region_name=region)
        self._client = session.client("s3", endpoint_url=endpoint_url, config=config)

    def put(self, key: str, jpeg: bytes) -> None:
        self._client.put_object(Bucket=self._name, Key=key, Body=jpeg, ContentType="image/jpeg")

    def signed_url(self, key: str) -> str:
        parameters = {"Bucket": self._name, "Key": key}
        return str(self._client.generate_presigned_url("get_object", parameters, URL_TTL_SECONDS))

    def list_objects(self) -> Iterator[tuple[str, datetime]]:
        pages = self._client.get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=self._name, Prefix=BUCKET_PREFIX):
            yield from ((item["Key"], item["LastModified"]) for item in page.get("Contents", ()))

    def delete(self, key: str) -> None:
        self._client.delete_object(Bucket=self._name, Key=key)


class GcsBucket:
    """A Google Cloud Storage bucket. `key_file` is a service account key, needed to sign URLs."""

    def __init__(
        self, name: str, key_file: str, project: str | None = None, endpoint_url: str | None = None
    ) -> None:
        from google.cloud import storage
        from google.oauth2.service_account import Credentials

        credentials = Credentials.from_service_account_file(key_file)
        options = {"api_endpoint": endpoint_url} if endpoint_url else None
        project = project or credentials.project_id
        client = storage.Client(project, credentials, client_options=options)
        self._bucket = client.bucket(name)
        self._request_options: dict[str, Any] = {
            "timeout": BUCKET_TIMEOUT_SECONDS,
            "retry": storage.retry.DEFAULT_RETRY.with_timeout(CLEANUP_TIMEOUT_SECONDS),
        }

    def put(self, key: str, jpeg: bytes) -> None:
        self._bucket.blob(key).upload_from_string(jpeg, "image/jpeg", **self._request_options)

    def signed_url(self, key: str) -> str:
        lifetime = timedelta(seconds=URL_TTL_SECONDS)
        return str(self._bucket.blob(key).generate_signed_url(lifetime, version="v4"))

    def list_objects(self) -> Iterator[tuple[str, datetime]]:
        for blob in self._bucket.list_blobs(prefix=BUCKET_PREFIX, **self._request_options):
            yield blob.name, blob.updated

    def delete(self, key: str) -> None:
        self._bucket.delete_blob(key, **self._request_options)
