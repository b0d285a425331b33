"""Access control for the servers: by bearer token, by OS account, and by origin (CORS).

A server admits the holder of its token. Without a token it admits only the account that started it.
Where the system cannot identify the caller's account, a token is generated.
"""

from __future__ import annotations

import hmac
import ipaddress
import os
import secrets
import socket
import struct
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from openvlharness.base.errors import InputError
from openvlharness.config.validation import TOKEN_VARIABLE

SocketAddress = tuple[Any, ...]
"""A socket address as `getpeername` returns it, starting with the host and the port."""

# Constants and structures of sock_diag(7), through which Linux reports who owns a socket.
NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY = 20
NLM_F_REQUEST = 1
TCP_LISTEN = 10
ALL_STATES = NO_COOKIE = 0xFFFFFFFF

HEADER = struct.Struct("=IHH8x")  # nlmsghdr: length, type, flags
REQUEST = struct.Struct("=BB2xI36s4xII")  # inet_diag_req_v2: family, protocol, states, ends, cookie
ENDS = struct.Struct("!HH16s16s")  # of inet_diag_sockid: both ports, then both addresses
REPLY = struct.Struct("=xB62xII")  # inet_diag_msg: state, uid, inode

LOOPBACK = "127.0.0.1"
CHALLENGE = {"WWW-Authenticate": "Bearer"}
PREFLIGHT_HEADER = "Access-Control-Request-Method"
PREFLIGHT_SECONDS = 600


class HttpError(Exception):
    """An error that a request handler raises to respond with an HTTP error status."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers or {}


@dataclass(frozen=True)
class ListenAddress:
    """The host and port that a server listens on, and the rule for who may call it."""

    host: str = LOOPBACK
    port: int = 0
    token: str = field(default="", repr=False)
    allow_anonymous: bool = False
    """Anyone may call, even from another machine."""
    for_browser: bool = False
    """The token may come as `?token=`, and the account that started the server needs none."""

    def __post_init__(self) -> None:
        if not (self.token or self.allow_anonymous or is_loopback(self.host)):
            raise InputError(
                f"other machines can reach '{self.host}', so callers need a token: "
                f"set {TOKEN_VARIABLE}, or pass --no-token to let anyone in"
            )

    def with_token_if_needed(self) -> ListenAddress:
        """This address, with a generated token if the system cannot identify callers' accounts."""
        if self.token or self.allow_anonymous or can_identify_peers():
            return self
        return replace(self, token=new_token())

    def with_token_in(self, url: str) -> str:
        """Add the token to a URL for a browser. A cookie would go to every other local port too."""
        return f"{url}/?token={self.token}"

    def url(self, port: int) -> str:
        return f"http://[{self.host}]:{port}" if ":" in self.host else f"http://{self.host}:{port}"


ADDRESS = web.AppKey("address", ListenAddress)


def address_of(request: web.Request) -> ListenAddress:
    return request.app.get(ADDRESS) or ListenAddress()


def new_token() -> str:
    return secrets.token_hex(24)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


def authorize(request: web.Request) -> None:
    """Raise `HttpError` unless the server's access rule admits this request."""
    address = address_of(request)
    if address.token and _has_token(request, address):
        return
    if address.token and not address.for_browser:
        if request.path == "/health":
            return
        raise HttpError(401, "send this server's token as 'Authorization: Bearer'", CHALLENGE)
    # Any web page in the owner's browser calls under the owner's account, so the Host and Origin
    # headers are checked against DNS rebinding and cross-site requests.
    host, origin = request.headers.get("Host", LOOPBACK), request.headers.get("Origin")
    if not address.allow_anonymous and not is_loopback(_hostname(f"//{host}")):
        raise HttpError(403, "this server answers only as localhost; start it with a token")
    if origin is not None and not is_loopback(_hostname(origin)):
        raise HttpError(403, "web pages may not call this server; start it with a token")
    if address.allow_anonymous or _is_from_own_account(request):
        return
    if address.for_browser:
        raise HttpError(401, "open the address that `ovl ui` printed, with its token", CHALLENGE)
    fix = "to let others in, start it with a token"
    raise HttpError(401, f"this server answers only the account that started it; {fix}", CHALLENGE)


def _has_token(request: web.Request, address: ListenAddress) -> bool:
    scheme, _, sent = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        sent = request.query.get("token", "") if address.for_browser else ""
    return hmac.compare_digest(os.fsencode(sent.strip()), os.fsencode(address.token))


def _is_from_own_account(request: web.Request) -> bool:
    peer, local = request.get_extra_info("peername"), request.get_extra_info("sockname")
    return bool(peer and local) and is_own_account(peer, local)


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def add_cors(app: web.Application) -> None:
    """Let web pages call this application (CORS): local pages, or any if a token is required."""
    # Ahead of the access check, since a browser sends no key with a preflight.
    app.middlewares.insert(0, _answer_preflight)
    app.on_response_prepare.append(_add_cors_headers)


def _is_from_allowed_page(request: web.Request) -> bool:
    if (origin := request.headers.get("Origin")) is None:
        return False
    return bool(address_of(request).token) or is_loopback(_hostname(origin))


@web.middleware
async def _answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
    is_preflight = request.method == "OPTIONS" and PREFLIGHT_HEADER in request.headers
    if not (is_preflight and _is_from_allowed_page(request)):
        return await handler(request)
    headers = {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
        "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
    }
    return web.Response(status=204, headers=headers)


async def _add_cors_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.add("Vary", "Origin")
    if _is_from_allowed_page(request):
        response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
        response.headers["Access-Control-Expose-Headers"] = "Retry-After"


def is_own_account(peer: SocketAddress, local: SocketAddress) -> bool:
    """Whether the other end of a local TCP connection belongs to this process's OS account."""
    uid = peer_uid(peer, local)
    return uid is not None and uid == os.geteuid()


def peer_uid(peer: SocketAddress, local: SocketAddress) -> int | None:
    """The user id that owns the other end of a local TCP connection, by one sock_diag lookup.

    None if that socket is remote or closed, or if the system is not Linux or does not answer.
    """
    if sys.platform != "linux":
        return None
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_SOCK_DIAG) as kernel:
            kernel.setblocking(False)  # the reply is queued before `send` returns
            kernel.send(_sock_diag_request(peer, local))
            reply = kernel.recv(4096)
    except OSError:
        return None
    if HEADER.unpack_from(reply)[1] != SOCK_DIAG_BY_FAMILY:  # an error, such as "no such socket"
        return None
    state, uid, inode = REPLY.unpack_from(reply, HEADER.size)
    # A closed socket has no inode and may report uid 0. For one that is gone, the lookup falls
    # back to a listener on the same port.
    return int(uid) if inode and state != TCP_LISTEN else None


def can_identify_peers() -> bool:
    """Whether this system reports the OS account behind a local TCP connection.

    It is tested on a real connection, since some kernels and containers lack sock_diag.
    """
    if sys.platform != "linux":
        return False
    try:
        with (
            socket.create_server(("127.0.0.1", 0)) as server,
            socket.create_connection(server.getsockname()) as client,
        ):
            return is_own_account(client.getsockname(), server.getsockname())
    except OSError:
        return False


def _sock_diag_request(peer: SocketAddress, local: SocketAddress) -> bytes:
    source, destination = _packed_address(peer[0]), _packed_address(local[0])
    family = socket.AF_INET if len(source) == 4 else socket.AF_INET6
    ends = ENDS.pack(peer[1], local[1], source, destination)
    body = REQUEST.pack(family, socket.IPPROTO_TCP, ALL_STATES, ends, NO_COOKIE, NO_COOKIE)
    return HEADER.pack(HEADER.size + len(body), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST) + body


def _packed_address(host: str) -> bytes:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).packed
