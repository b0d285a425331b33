import gzip

import pytest
from yarl import URL

from openvlharness.base.download import (
    DownloadError,
    download,
    fetch,
    is_allowed_host,
    is_public_address,
)
from tests.support.http import Http, serve_http


@pytest.mark.parametrize(
    "address",
    """127.0.0.1 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 ::
    fe80::1%eth0 fd00::1 fec0::1 ::ffff:127.0.0.1 ::7f00:1 64:ff9b::a00:1 2002:a00:1::""".split(),
)
def test_addresses_that_are_not_public(address):
    assert not is_public_address(address)


@pytest.mark.parametrize("address", ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::5db8:d822"])
def test_public_addresses(address):
    assert is_public_address(address)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_loopback_is_reachable_only_for_trusted_urls(host):
    seen = []
    with serve_http(lambda request: seen.append(request) or Http(200, b"private")) as url:
        url = url.replace("127.0.0.1", host)
        with pytest.raises(DownloadError, match="not a public address"):
            await download(url)
        assert seen == []
        assert await download(url, trusted=True) == b"private"


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Http(404), "HTTP 404"),
        (Http(200, bytes(5000)), "larger than"),
        (Http(200, bytes(5000), {"Content-Length": None}), "larger than"),
        (Http(200, gzip.compress(bytes(10**6)), {"Content-Encoding": "gzip"}), "larger than"),
        (Http(302, headers={"Location": "/again"}), "too many redirects"),
        (Http(302, headers={"Location": "file:///picture.png"}), "web address"),
    ],
)
async def test_errors_give_the_cause_without_secrets(reply, cause):
    with serve_http(lambda _: reply) as url, pytest.raises(DownloadError, match=cause) as failure:
        await download(f"{url}/a.png?signature=secret", trusted=True, max_bytes=2000)
    assert "secret" not in str(failure.value)


async def test_allowed_hosts_are_checked_on_every_redirect(monkeypatch):
    seen = []
    with (
        serve_http(lambda request: seen.append(request) or Http(200, b"private")) as private,
        serve_http(lambda _: Http(302, headers={"Location": private})) as front,
    ):
        named, port = front.replace("127.0.0.1", "localhost"), front.rpartition(":")[2]
        for url, hosts in ((named, ["localhost"]), (front, [f"127.0.0.1:{port}"]), (private, [])):
            with pytest.raises(DownloadError, match="not a public address"):
                await download(url, allowed_hosts=hosts)
        assert seen == []
        assert await download(named, allowed_hosts=["LocalHost", "127.0.0.1"]) == b"private"
        monkeypatch.setenv("OVL_ALLOWED_HOSTS", "localhost, 127.0.0.1")
        assert await download(named) == b"private"


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("http://wiki.example/a", True),
        ("https://[fd00::1]/", True),
        ("http://[fd00::1]/", False),
        ("http://wiki.example.other.example/", False),
        ("http://sub.wiki.example/", False),
        ("http://wiki.example@other.example/", False),
    ],
)
def test_allowed_hosts_match_exactly(url, allowed):
    assert is_allowed_host(URL(url), ["wiki.example", "[fd00::1]:443"]) == allowed


@pytest.mark.parametrize(("size", "cut"), [(99, False), (100, False), (5000, True)])
async def test_fetch_truncates_text_and_reports_type_and_final_url(size, cut):
    def site(request):
        if request.path == "/old":
            return Http(301, headers={"Location": "new"})
        return Http(200, b"a" * size, {"Content-Type": "text/html; charset=koi8-r"})

    with serve_http(site) as url:
        got = await fetch(f"{url}/old", trusted=True, max_bytes=200, max_text_bytes=100)
    assert (got.url, got.content_type, got.charset) == (f"{url}/new", "text/html", "koi8-r")
    assert (len(got.body), got.truncated) == (min(size, 100), cut)
