"""A mock Hugging Face Hub for datasets and its CDN, on loopback, as strict as the real ones."""

import hashlib
import io
import tarfile
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest
from huggingface_hub import constants  # reads the environment, so before any test changes that

from openvlharness.benchmarks.benchmark import BenchmarkResources
from tests.support.http import Http, serve_http

COMMIT = "c0ffee00" * 5
TOKEN = "hf_localdummytoken"
LARGE = (".zip", ".parquet", ".tar", ".gz", ".mp4", ".jpg", ".png", ".tsv")
SIGNATURE = "Signature=a%2Fb~c%3D"


@dataclass
class MockHub:
    """`repos` holds each file's bytes by repository and path. `asked` lists (method, path).

    `tamper(request, response)` may replace any response that carries a file's bytes.
    """

    repos: dict = field(default_factory=dict)
    gated: set = field(default_factory=set)
    page: int = 3
    tamper: object = None
    asked: list = field(default_factory=list)
    ranges: list = field(default_factory=list)
    url: str = ""
    cdn: str = ""

    def add(self, repo, files, gated=False):
        """Text is stored as UTF-8."""
        held = self.repos.setdefault(repo, {})
        held.update({k: v.encode() if isinstance(v, str) else v for k, v in files.items()})
        if gated:
            self.gated.add(repo)

    def answer(self, request):
        url = urlsplit(request.path)
        self.asked.append((request.method, unquote(url.path)))
        match [unquote(part) for part in url.path.split("/")[1:]]:
            case ["api", "datasets", owner, name, "tree", revision]:
                kind, path = "tree", []
            case ["datasets", owner, name, "resolve", revision, *path]:
                kind = "resolve"
            case ["api", "resolve-cache", "datasets", owner, name, revision, *path]:
                kind = "cached"
            case _:
                return Http(404)
        repo, path = f"{owner}/{name}", "/".join(path)
        known = request.headers.get("Authorization") == f"Bearer {TOKEN}"
        if repo not in self.repos:
            return Http(404, headers={"X-Error-Code": "RepoNotFound"}) if known else Http(401)
        if revision not in ("main", COMMIT):
            return Http(404, headers={"X-Error-Code": "RevisionNotFound"})
        if kind == "tree":
            return self._tree(repo, url)
        if repo in self.gated and not known:
            status = 403 if "Authorization" in request.headers else 401
            return Http(status, headers={"X-Error-Code": "GatedRepo"})
        if path not in self.repos[repo]:
            return Http(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        data, headers = self.repos[repo][path], {"X-Repo-Commit": COMMIT}
        if path.endswith(LARGE):
            digest = hashlib.sha256(data).hexdigest()
            headers |= {"X-Linked-Etag": f'"{digest}"', "X-Linked-Size": len(data)}
            return Http(302, b"", headers | {"Location": f"{self.cdn}/{digest}?{SIGNATURE}"})
        tag = f'"{_git_hash(data)}"'
        if kind == "resolve":
            there = f"/api/resolve-cache/datasets/{repo}/{COMMIT}/{quote(path, safe='')}"
            return Http(307, b"", headers | {"Location": there, "X-Linked-Etag": tag})
        return self._bytes(request, data, headers | {"ETag": tag})

    def answer_as_cdn(self, request):
        digest, _, query = request.path[1:].partition("?")
        if "Authorization" in request.headers:
            return Http(400, b"Only one auth mechanism allowed")
        for data in (data for files in self.repos.values() for data in files.values()):
            if query == SIGNATURE and hashlib.sha256(data).hexdigest() == digest:
                return self._bytes(request, data, {"ETag": '"not-a-hash"'})
        return Http(403)

    def _tree(self, repo, url):
        query, files = parse_qs(url.query), self.repos[repo]
        folders = {path.rpartition("/")[0] for path in files} - {""}
        entries = [{"type": "directory", "path": path, "oid": "0"} for path in sorted(folders)]
        entries += [
            {"type": "file", "path": path, "size": len(data), "oid": _git_hash(data)}
            for path, data in sorted(files.items())
        ]
        if query.get("recursive", [""])[0].lower() not in ("true", "1"):
            entries = [entry for entry in entries if "/" not in entry["path"]]
        start = int(query.get("cursor", [0])[0])
        end = start + self.page
        link = f'<{self.url}{url.path}?recursive=true&cursor={end}>; rel="next"'
        return Http(200, entries[start:end], {"Link": link} if end < len(entries) else {})

    def _bytes(self, request, data, headers):
        if request.method == "HEAD":
            return Http(200, b"", headers | {"Content-Length": len(data)})
        start = int(request.headers.get("Range", "bytes=0-")[6:-1])
        self.ranges.append(start)
        if "Range" not in request.headers:
            response = Http(200, data, headers)
        elif start >= len(data):
            response = Http(416)
        else:
            span = f"bytes {start}-{len(data) - 1}/{len(data)}"
            response = Http(206, data[start:], headers | {"Content-Range": span})
        return (self.tamper and self.tamper(request, response)) or response


@contextmanager
def local_hub(monkeypatch):
    """Start a `MockHub` and its CDN, and point `HF_ENDPOINT` at it."""
    hub = MockHub()
    monkeypatch.setattr(
        "http.server.BaseHTTPRequestHandler.do_HEAD", lambda self: self.do_GET(), raising=False
    )
    with serve_http(hub.answer) as hub.url, serve_http(hub.answer_as_cdn) as hub.cdn:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN_PATH", "no-such-token-file")
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", "no-such-token-file")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr("openvlharness.hub.datasets.INITIAL_BACKOFF_SECONDS", 0.001)
        yield hub


@pytest.fixture
def hub(monkeypatch):
    with local_hub(monkeypatch) as started:
        yield started


@pytest.fixture
def resources(runtime, tmp_path):
    return BenchmarkResources(runtime, tmp_path / "data")


def zip_bytes(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return packed.getvalue()


def tar_bytes(files, compression=""):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=f"w:{compression}") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()


def _git_hash(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()
