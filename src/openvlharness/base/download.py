"""The URL downloader, with SSRF protection: an untrusted URL may reach only public addresses."""

from __future__ import annotations

import asyncio
import ipaddress
import os
import socket
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, field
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

# Wikimedia and others reject the default User-Agent of HTTP libraries.
USER_AGENT = f"openvlharness/{__version__} (visual question answering)"
NAT64 = ipaddress.ip_network("64:ff9b::/96")
REDIRECT_STATUSES = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 10


class DownloadError(OvlError):
    """A URL could not be fetched, or was blocked. `status` is the HTTP status, if any."""

    def __init__(self, url: str, cause: str, status: int | None = None) -> None:
        super().__init__(f"{one_line(redact_url(url), 200)}: {redact_text(cause)}")
        self.cause = cause
        self.status = status


@dataclass(frozen=True)
class DownloadResult:
    """A downloaded response body, with its content type."""

    url: str
    """The final URL, after redirects."""
    body: bytes = field(repr=False)
    _: KW_ONLY
    content_type: str
    charset: str | None
    truncated: bool = False
    """Whether `body` is only the first `max_text_bytes` of a text."""


def is_public_address(address: str) -> bool:
    """Return whether an IP address is globally routable, unwrapping IPv4 embedded in IPv6."""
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
    """Return whether the allow-list names the URL's exact host, as `name` or `name:port`."""
    names = {name.lower() for name in (url.host, url.raw_host, url.host_subcomponent) if name}
    spellings = names | {f"{name}:{url.port}" for name in names}
    return any(host.strip().lower() in spellings for host in allowed_hosts)


async def download(url: str, **options: Any) -> bytes:
    """Download a URL and return only the body. See `fetch` for the options."""
    return (await fetch(url, **options)).body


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
    """Download a URL, following redirects and blocking private addresses.

    Args:
        url: An http or https URL.
        trusted: Allow private addresses. Set it only for a URL that the user gave.
        allowed_hosts: Hosts that may be private. Defaults to `OVL_ALLOWED_HOSTS`.
        max_bytes: A larger body is an error.
        max_text_bytes: If set, a longer text, XML or JSON body is truncated instead.
        timeout_seconds: The time limit, including all redirects.
        user_agent: The User-Agent header.
    """
    if not is_web_url(url):
        raise DownloadError(url, "only http and https addresses can be fetched")
    if allowed_hosts is None:
        allowed_hosts = allowed_hosts_from_env()
    cookies = aiohttp.CookieJar()
    try:
        async with asyncio.timeout(timeout_seconds):
            current_url = URL(url)
            for _ in range(MAX_REDIRECTS + 1):
                # Check each redirect: an allowed host may redirect to a private address.
                # A proxy would hide the address from the check, so a checked request uses none.
                allow_private = trusted or is_allowed_host(current_url, allowed_hosts)
                async with (
                    _open_session(allow_private, cookies, user_agent) as http,
                    http.get(
                        current_url,
                        proxy=proxy_for(str(current_url)) if allow_private else None,
                        allow_redirects=False,
                    ) as reply,
                ):
                    if reply.status not in REDIRECT_STATUSES or "Location" not in reply.headers:
                        return await _read_response(url, reply, max_bytes, max_text_bytes)
                    current_url = current_url.join(URL(reply.headers["Location"]))
                if current_url.scheme not in ("http", "https"):
                    raise ValueError(current_url.scheme)
    except TimeoutError:
        raise DownloadError(url, f"not downloaded within {timeout_seconds:g} s") from None
    except aiohttp.ClientConnectorError as error:  # first: a certificate error is also a ValueError
        raise DownloadError(url, describe_connection_error(error)) from None
    except (aiohttp.NonHttpUrlClientError, ValueError):
        raise DownloadError(url, "this is not, or does not lead to, a web address") from None
    except aiohttp.ClientError as error:
        raise DownloadError(url, describe_connection_error(error)) from None
    raise DownloadError(url, "too many redirects")


def _open_session(
    allow_private: bool, cookies: aiohttp.CookieJar, user_agent: str
) -> aiohttp.ClientSession:
    # Checking at the socket covers numeric hosts and DNS rebinding.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(socket_factory=None if allow_private else _public_socket),
        cookie_jar=cookies,
        headers={"User-Agent": user_agent},
        timeout=aiohttp.ClientTimeout(),
    )


async def _read_response(
    url: str, reply: aiohttp.ClientResponse, max_bytes: int, max_text_bytes: int | None
) -> DownloadResult:
    if reply.status != 200:
        raise DownloadError(url, f"the server answered HTTP {reply.status}", reply.status)
    content_type, truncated = reply.content_type, False
    if max_text_bytes is not None and (
        content_type.startswith("text/") or content_type.endswith(("xml", "json"))
    ):
        try:
            body = await reply.content.readexactly(max_text_bytes)
            truncated = bool(await reply.content.read(1))
        except asyncio.IncompleteReadError as error:
            body = error.partial
    elif (complete := await read_capped(reply, max_bytes)) is None:
        raise DownloadError(url, f"larger than the limit of {max_bytes / MEGABYTE:.3g} MB")
    else:
        body = complete
    return DownloadResult(
        str(reply.url), body, content_type=content_type, charset=reply.charset, truncated=truncated
    )


def _public_socket(address_info: tuple[Any, ...]) -> socket.socket:
    """Socket factory for aiohttp that refuses to connect to a non-public address."""
    family, socket_type, protocol, _, address = address_info
    if not is_public_address(address[0]):
        raise PermissionError(f"refused, because {address[0]} is not a public address")
    return socket.socket(family, socket_type, protocol)


def build_user_agent(contact: str | None) -> str:
    """Build a User-Agent with contact details, for which Wikimedia gives a higher rate limit."""
    return f"openvlharness/{__version__} ({contact})" if contact else USER_AGENT
