import asyncio
import io
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
from dataclasses import replace

import pytest

from openvlharness.base.errors import InputError, UnavailableError
from openvlharness.hub.client import NotOnHubError
from openvlharness.hub.datasets import DatasetRepo
from tests.support.http import Http, closed_port, serve_http
from tests.support.hub import TOKEN, local_hub, tar_bytes, zip_bytes

NAME = "lab/set"
DATA = bytes(range(256)) * 400
CHILD = f"""
import sys, pathlib
from openvlharness import Runtime
from openvlharness.hub.datasets import DatasetRepo
with Runtime() as runtime:
    runtime.run(DatasetRepo("{NAME}", pathlib.Path(sys.argv[1])).fetch_file("big.zip"))
"""


@pytest.fixture
def hub(monkeypatch):
    with local_hub(monkeypatch) as started:
        yield started


@pytest.fixture
def repo(hub, tmp_path):
    hub.add(NAME, {"big.zip": DATA, "notes/a b#1.json": DATA[:999]})
    return DatasetRepo(NAME, tmp_path / "data")


def truncate_response(response, size):
    length = {"Content-Length": len(response.body)}
    return Http(response.status, response.body[:size], response.headers | length)


@pytest.mark.parametrize("path", ["big.zip", "notes/a b#1.json"])
async def test_a_file_is_fetched_once_with_progress(hub, repo, path):
    seen = []
    repo = replace(repo, report=seen.append)
    first, second = await asyncio.gather(repo.fetch_file(path), repo.fetch_file(path))
    assert first == second == repo.folder / path
    assert first.read_bytes() == hub.repos[NAME][path]
    assert hub.ranges == [0]
    assert (seen[-1].done, seen[-1].total, seen[-1].finished) == (*[first.stat().st_size] * 2, True)


async def test_cut_connections_resume_however_many(hub, repo):
    hub.tamper = lambda _, response: truncate_response(response, 10_000)
    assert (await repo.fetch_file("big.zip")).read_bytes() == DATA
    assert hub.ranges[-1] >= 100_000


async def test_a_server_that_ignores_the_range_starts_the_file_over(hub, repo):
    hub.tamper = lambda asked, sent: (
        Http(200, DATA) if "Range" in asked.headers else truncate_response(sent, 500)
    )
    assert (await repo.fetch_file("big.zip")).read_bytes() == DATA


async def test_an_outage_leaves_no_file_and_the_next_call_resumes(hub, repo):
    hub.tamper = lambda asked, sent: (
        Http(503) if "Range" in asked.headers else truncate_response(sent, 500)
    )
    with pytest.raises(UnavailableError, match=r"HTTP 503.*resumes"):
        await repo.fetch_file("big.zip")
    assert not (repo.folder / "big.zip").exists()
    hub.tamper = None
    assert (await repo.fetch_file("big.zip")).read_bytes() == DATA
    assert hub.ranges[-1] == 500


@pytest.mark.parametrize("failure", [Http(403), Http(429, headers={"Retry-After": "0"})])
async def test_retries_on_an_expired_cdn_link_and_on_429(hub, repo, failure):
    failures = [failure] * 2
    hub.tamper = lambda *_: failures.pop() if failures else None
    assert (await repo.fetch_file("big.zip")).read_bytes() == DATA
    assert len(hub.ranges) == 3


async def test_listing_errors_name_their_cause(hub, repo, monkeypatch):
    with pytest.raises(UnavailableError, match="requested revision"):
        await replace(repo, revision="v0").list_files()
    with serve_http(lambda _: Http(200, b"<html>Sign in</html>")) as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        with pytest.raises(UnavailableError, match="not a list of files"):
            await repo.list_files()
    with closed_port() as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        with pytest.raises(UnavailableError, match="cannot be reached"):
            await repo.list_files()


async def test_unusable_proxy_setting_is_one_line(repo, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("all_proxy", "gopher://127.0.0.1")
    with pytest.raises(UnavailableError, match=r"cannot be reached.*proxy"):
        await repo.fetch_file("big.zip")


async def test_the_start_of_an_older_version_is_not_resumed(hub, repo):
    hub.tamper = lambda asked, sent: (
        Http(503) if "Range" in asked.headers else truncate_response(sent, 500)
    )
    with pytest.raises(UnavailableError):
        await repo.fetch_file("big.zip")
    hub.tamper, hub.ranges = None, []
    hub.add(NAME, {"big.zip": DATA[::-1]})
    assert (await repo.fetch_file("big.zip")).read_bytes() == DATA[::-1]
    assert hub.ranges == [0]
    assert not list(repo.folder.rglob("*.partial"))


async def test_a_killed_process_leaves_its_bytes_and_no_lock(hub, repo):
    resumed, killed = threading.Event(), threading.Event()

    def stall(asked, sent):
        if "Range" not in asked.headers:
            return truncate_response(sent, 500)
        resumed.set()
        killed.wait()
        return None

    hub.tamper = stall
    with subprocess.Popen([sys.executable, "-c", CHILD, repo.folder]) as child:
        assert resumed.wait(120)
        os.kill(child.pid, signal.SIGKILL)
    killed.set()
    assert not (repo.folder / "big.zip").exists()
    assert (await repo.fetch_file("big.zip")).read_bytes() == DATA
    assert hub.ranges[-1] == 500


@pytest.mark.parametrize("path", ["big.zip", "notes/a b#1.json"])
@pytest.mark.parametrize("corrupt", [lambda body: body[::-1], lambda body: body + b"x"])
async def test_corrupt_download_is_discarded(hub, repo, path, corrupt):
    hub.tamper = lambda _, sent: replace(sent, body=corrupt(sent.body))
    with pytest.raises(UnavailableError, match="damaged"):
        await repo.fetch_file(path)
    assert not (repo.folder / path).exists()


async def test_gated_dataset_needs_a_token(hub, repo, monkeypatch, tmp_path):
    hub.gated.add(NAME)
    with pytest.raises(UnavailableError, match=f"gated.*datasets/{NAME} and set HF_TOKEN"):
        await repo.fetch_file("big.zip")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert (await repo.fetch_file("big.zip")).read_bytes() == DATA  # the CDN refuses any token
    monkeypatch.delenv("HF_TOKEN")
    (tmp_path / "token").write_text(TOKEN + "\n")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
    assert (await repo.fetch_file("notes/a b#1.json")).is_file()


async def test_failures_name_their_cause(hub, repo, monkeypatch):
    with pytest.raises(NotOnHubError, match=r"no file nothing\.tsv"):
        await repo.fetch_file("nothing.tsv")
    with pytest.raises(UnavailableError, match="private or removed; check HF_TOKEN"):
        await replace(repo, name="lab/other").fetch_file("big.zip")
    with pytest.raises(InputError, match="leads out of"):
        await repo.fetch_file("../big.zip")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 0))
        with pytest.raises(UnavailableError, match=r"no room.*LMUData"):
            await repo.fetch_file("big.zip")
    with serve_http(lambda _: Http(200, b"<html>Sign in</html>")) as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        with pytest.raises(UnavailableError, match="not a Hugging Face Hub"):
            await repo.fetch_file("big.zip")
    with closed_port() as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        with pytest.raises(UnavailableError, match=r"cannot be reached.*refused"):
            await repo.fetch_file("big.zip")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(UnavailableError, match="offline mode"):
        await repo.fetch_file("big.zip")


async def test_listing_is_paginated_and_cached(hub, repo):
    shards = {f"data/test-0000{n}-of-00007.parquet": bytes([n]) for n in range(7)}
    hub.add(NAME, shards)
    assert await repo.fetch_matching("data/*.parquet") == [repo.folder / path for path in shards]
    hub.asked.clear()
    assert len(await repo.fetch_matching("data/*.parquet")) == 7
    with pytest.raises(NotOnHubError):
        await repo.fetch_matching("*.csv")
    assert hub.asked == []


async def test_files_put_in_place_need_no_hub_unless_a_shard_is_missing(hub, repo):
    hub.add(NAME, {f"v-0000{n}-of-00002.parquet": b"hub" for n in range(2)})
    repo.folder.mkdir()
    for name in ("mine.csv", "v-00000-of-00002.parquet"):
        (repo.folder / name).write_text("mine")
    assert await repo.fetch_matching("*.csv") == [await repo.fetch_file("mine.csv")]
    assert hub.asked == []
    assert [path.read_text() for path in await repo.fetch_matching("v-*")] == ["mine", "hub"]


@pytest.mark.parametrize("pack", [zip_bytes, tar_bytes, lambda files: tar_bytes(files, "gz")])
async def test_an_archive_is_unpacked_once_and_again_if_a_file_has_gone(hub, repo, pack):
    hub.add(NAME, {"images/set.zip": pack({"set/a.jpg": b"a", "./set/deep/b.jpg": b"b"})})
    a, absent = repo.folder / "images/set/a.jpg", repo.folder / "images/set/never.jpg"
    await asyncio.gather(*(repo.extract("images/set.zip") for _ in range(3)))
    await repo.extract("images/set.zip", wanted=[a, absent])
    assert (repo.folder / "images/set/deep/b.jpg").read_bytes() == b"b"
    assert not (repo.folder / "images/set.zip").exists()
    assert hub.ranges == [0]
    a.unlink()
    await repo.extract("images/set.zip", wanted=[a])
    assert a.read_bytes() == b"a"


async def test_the_users_own_archive_is_used_and_kept(hub, repo):
    repo.folder.mkdir()
    (repo.folder / "mine.zip").write_bytes(zip_bytes({"a": b"a"}))
    assert ((await repo.extract("mine.zip")) / "a").is_file()
    assert (repo.folder / "mine.zip").is_file()
    assert hub.asked == []


@pytest.mark.parametrize(
    ("packed", "message"),
    [
        (zip_bytes({"a": b"a", "../b": b"b"}), "leads out of"),
        (tar_bytes({"a": b"a", "/b": b"b"}), "leads out of"),
        (zip_bytes({"a": b"a", "b": DATA})[:-200], "damaged"),
        (zip_bytes({"a": b"a", "b": b"right"}).replace(b"right", b"wrong"), "damaged"),
        (tar_bytes({"a": b"a", "b": DATA})[:1024], "damaged"),
        (tar_bytes({"a": b"a", "b": DATA}, "gz")[:-200], "damaged"),
        (b"<html>", "damaged"),
    ],
    ids=range(7),
)
async def test_a_bad_archive_leaves_nothing(repo, packed, message):
    repo.folder.mkdir()
    (repo.folder / "in").write_bytes(packed)
    with pytest.raises(InputError, match=message):
        await repo.extract("in")
    assert sorted(path.name for path in repo.folder.iterdir()) == [".openvlharness", "in"]
    assert not (repo.folder.parent / "b").exists()


async def test_links_are_not_unpacked(repo, tmp_path):
    packed, link = io.BytesIO(), tarfile.TarInfo("link")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo("link/b"))
    repo.folder.mkdir()
    (repo.folder / "in").write_bytes(packed.getvalue())
    await repo.extract("in")
    assert (repo.folder / "link/b").is_file()
    assert not (tmp_path / "b").exists()
