"""The one downloader. A URL that a model or a page chose may reach public addresses only."""

from __future__ import annotations

import asyncio
import ipaddress
import os
import socket
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from yarl import URL

from openvlharness.base.errors import (
    DOWNLOAD_TIMEOUT_SECONDS,
    MAX_DOWNLOAD_BYTES,
    MEGABYTE,
    OvlError,
)
from openvlharness.base.http import describe_connection_error, proxy_for, read_capped
from openvlharness.base.redact import redact_text, redact_url
from openvlharness.base.text import is_web_url, one_line
from openvlharness.base.version import __version__

# Wikimedia and others refuse the default agents of HTTP libraries.
USER_AGENT = f"openvlharness/{__version__} (visual question answering)"
NAT64 = ipaddress.ip_network("64:ff9b::/96")
REDIRECT_STATUSES = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 10


class DownloadError(OvlError):
    """A URL that could not be fetched, or may not be. `status` is the server's, if it answered."""

    def __init__(self, url: str, cause: str, status: int | None = None) -> None:
        super().__init__(f"{one_line(redact_url(url), 200)}: {redact_text(cause)}")
        self.cause = cause
        self.status = status


@dataclass(frozen=True)
class DownloadResult:
    """`url` is where the redirects ended. If `cut`, `body` is only the start of the text."""

    url: str
    body: bytes = field(repr=False)
    content_type: str
    charset: str | None
    truncated: bool = False


def is_public_address(address: str) -> bool:
    """Whether an IP address is on the open internet, also when IPv6 wraps an IPv4 one."""
    ip = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(ip, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF) if ip in NAT64 else None
        if inner := ip.ipv4_mapped or ip.sixtofour or translated:
            return is_public_address(str(inner))
        if ip.is_site_local or ip.is_reserved:
            return False
    return ip.is_global and not ip.is_multicast


def allowed_hosts_from_env() -> list[str]:
    return os.environ.get("OVL_ALLOWED_HOSTS", "").replace(",", " ").split()


def is_allowed_host(url: URL, allowed_hosts: Collection[str]) -> bool:
    """Whether the list has this very host, as `name` or as `name:port`."""
    names = {name.lower() for name in (url.host, url.raw_host, url.host_subcomponent) if name}
    spellings = names | {f"{name}:{url.port}" for name in names}
    return any(host.strip().lower() in spellings for host in allowed_hosts)


async def download(
    url: str,
    *,
    trusted: bool = False,
    allowed_hosts: Collection[str] | None = None,
    max_bytes: int = MAX_DOWNLOAD_BYTES,
    timeout_seconds: float = DOWNLOAD_TIMEOUT_SECONDS,
) -> bytes:
    """The body that `fetch` gets."""
    got = await fetch(
        url,
        trusted=trusted,
        allowed_hosts=allowed_hosts,
        max_bytes=max_bytes,
        timeout_seconds=timeout_seconds,
    )
    return got.body


async def fetch(
    url: str,
    *,
    trusted: bool = False,
    allowed_hosts: Collection[str] | None = None,
    max_bytes: int = MAX_DOWNLOAD_BYTES,
    max_text_bytes: int | None = None,
    timeout_seconds: float = DOWNLOAD_TIMEOUT_SECONDS,
    user_agent: str = USER_AGENT,
) -> DownloadResult:
    """What is at `url`. A body over `limit` is refused, but a text over `text_limit` is cut.

    A private address is reached only if the URL is `trusted`, because the user gave it, or if its
    host is one of `allowed_hosts`, which default to those in OVL_ALLOWED_HOSTS.
    """
    if not is_web_url(url):
        raise DownloadError(url, "only http and https addresses can be fetched")
    if allowed_hosts is None:
        allowed_hosts = allowed_hosts_from_env()
    cookies = aiohttp.CookieJar()
    try:
        async with asyncio.timeout(timeout_seconds):
            hop = URL(url)
            for _ in range(MAX_REDIRECTS + 1):
                # Each hop is judged afresh: an allowed host cannot vouch for where it points.
                exempt = trusted or is_allowed_host(hop, allowed_hosts)
                async with (
                    _open_session(exempt, cookies, user_agent) as http,
                    http.get(
                        hop,
                        proxy=proxy_for(str(hop)) if exempt else None,  # it would hide the address
                        allow_redirects=False,
                    ) as reply,
                ):
                    if reply.status not in REDIRECT_STATUSES or "Location" not in reply.headers:
                        return await _read_response(url, reply, max_bytes, max_text_bytes)
                    hop = hop.join(URL(reply.headers["Location"]))
                if hop.scheme not in ("http", "https"):
                    raise ValueError(hop.scheme)
    except TimeoutError:
        raise DownloadError(url, f"not downloaded within {timeout_seconds:g} s") from None
    except aiohttp.ClientConnectorError as error:  # before ValueError, which a bad certificate is
        raise DownloadError(url, describe_connection_error(error)) from None
    except (aiohttp.NonHttpUrlClientError, ValueError):
        raise DownloadError(url, "this is not, or does not lead to, a web address") from None
    except aiohttp.ClientError as error:
        raise DownloadError(url, describe_connection_error(error)) from None
    raise DownloadError(url, "too many redirects")


def _open_session(
    exempt: bool, cookies: aiohttp.CookieJar, user_agent: str
) -> aiohttp.ClientSession:
    # Checking each socket covers numeric hosts, and names that change their address.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(socket_factory=None if exempt else _public_socket),
        cookie_jar=cookies,
        headers={"User-Agent": user_agent},
        timeout=aiohttp.ClientTimeout(),
    )


async def _read_response(
    url: str, reply: aiohttp.ClientResponse, limit: int, text_limit: int | None
) -> DownloadResult:
    if reply.status != 200:
        raise DownloadError(url, f"the server answered HTTP {reply.status}", reply.status)
    kind, cut = reply.content_type, False
    if text_limit is not None and (kind.startswith("text/") or kind.endswith(("xml", "json"))):
        try:
            body = await reply.content.readexactly(text_limit)
            cut = bool(await reply.content.read(1))
        except asyncio.IncompleteReadError as short:
            body = short.partial
    elif (whole := await read_capped(reply, limit)) is None:
        raise DownloadError(url, f"larger than the limit of {limit / MEGABYTE:.3g} MB")
    else:
        body = whole
    return DownloadResult(str(reply.url), body, kind, reply.charset, cut)


def _public_socket(address_info: tuple[Any, ...]) -> socket.socket:
    family, kind, protocol, _, address = address_info
    if not is_public_address(address[0]):
        raise PermissionError(f"refused, because {address[0]} is not a public address")
    return socket.socket(family, kind, protocol)


def build_user_agent(contact: str | None) -> str:
    """Wikimedia allows more requests to those who say how they can be reached."""
    return f"openvlharness/{__version__} ({contact})" if contact else USER_AGENT
