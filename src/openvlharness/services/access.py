"""Where a server listens, and who may call it.

A server admits the holder of its token. With no token it admits only the account that started it,
and where the system cannot tell who is calling, a token is generated.
"""

from __future__ import annotations

import argparse
import hmac
import ipaddress
import os
import secrets
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from aiohttp import web

from openvlharness.base.errors import InputError
from openvlharness.config.keys import TOKEN_VARIABLE
from openvlharness.services.intake import Refusal
from openvlharness.services.peer import can_identify_peers, is_own_account

LOOPBACK = "127.0.0.1"
CHALLENGE = {"WWW-Authenticate": "Bearer"}


@dataclass(frozen=True)
class Address:
    """A server's address and its access rule."""

    host: str = LOOPBACK
    port: int = 0
    token: str = field(default="", repr=False)
    open: bool = False
    """Anyone may call, even from another machine."""
    for_browser: bool = False
    """The token may come as `?token=`, and the account that started the server needs none."""

    def __post_init__(self) -> None:
        if not (self.token or self.open or is_loopback(self.host)):
            raise InputError(
                f"other machines can reach '{self.host}', so callers need a token: "
                f"set {TOKEN_VARIABLE}, or pass --no-token to let anyone in"
            )

    @classmethod
    def from_args(cls, args: argparse.Namespace, host: str = LOOPBACK, port: int = 0) -> Address:
        """`host` and `port` apply where the options give none."""
        token = "" if args.no_token else args.token or os.environ.get(TOKEN_VARIABLE, "")
        port = port if args.port is None else args.port
        return cls(args.host or host, port, token.strip(), args.no_token)

    def with_token_if_needed(self) -> Address:
        """This address, with a new token if nothing else would tell its owner from others."""
        if self.token or self.open or can_identify_peers():
            return self
        return replace(self, token=new_token())

    def with_token_in(self, url: str) -> str:
        """The address to open in a browser. A cookie would also go to every other local port."""
        return f"{url}/?token={self.token}"

    def url(self, port: int) -> str:
        return f"http://[{self.host}]:{port}" if ":" in self.host else f"http://{self.host}:{port}"


ADDRESS = web.AppKey("address", Address)


def address_of(request: web.Request) -> Address:
    return request.app.get(ADDRESS) or Address()


def new_token() -> str:
    return secrets.token_hex(24)


def add_server_options(
    parser: argparse.ArgumentParser, port: int | None = None, *, public: bool = False
) -> None:
    """A `public` server has no token to set."""
    group = parser.add_argument_group("server")
    group.add_argument("--host", help=f"the address to listen on (default: {LOOPBACK})")
    usual = f" (default: {port})" if port else ""
    group.add_argument("--port", type=port_number, default=port, help=f"0 picks a free one{usual}")
    if public:
        parser.set_defaults(token=None, no_token=True)
        return
    either = group.add_mutually_exclusive_group().add_argument
    either(
        "--token",
        help=f"the bearer token that callers must send (default: ${TOKEN_VARIABLE}, which other "
        "accounts cannot see, as they can a command line)",
    )
    either("--no-token", action="store_true", help="let anyone in, even from other machines")


def port_number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) <= 65535):
        raise argparse.ArgumentTypeError("expected a number from 0 to 65535")
    return int(text)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


def allows_origin(address: Address, origin: str) -> bool:
    """Whether a web page from `origin` may call. A token shuts out the pages that lack it."""
    return bool(address.token) or is_loopback(_host_in(origin))


def check_caller(request: web.Request) -> None:
    """Raise a `Refusal` unless the server's access rule admits this request."""
    address = address_of(request)
    if address.token and _has_token(request, address):
        return
    if address.token and not address.for_browser:
        if request.path == "/health":
            return
        raise Refusal(401, "send this server's token as 'Authorization: Bearer'", CHALLENGE)
    # Any web page in the owner's browser calls under the owner's account. Its headers show that.
    host, origin = request.headers.get("Host", LOOPBACK), request.headers.get("Origin")
    if not address.open and not is_loopback(_host_in(f"//{host}")):
        raise Refusal(403, "this server answers only as localhost; start it with a token")
    if origin is not None and not is_loopback(_host_in(origin)):
        raise Refusal(403, "web pages may not call this server; start it with a token")
    if address.open or _is_from_own_account(request):
        return
    if address.for_browser:
        raise Refusal(401, "open the address that `ovl ui` printed, with its token", CHALLENGE)
    advice = "to let others in, start it with a token"
    raise Refusal(401, f"this server answers only the account that started it; {advice}", CHALLENGE)


def _has_token(request: web.Request, address: Address) -> bool:
    scheme, _, sent = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        sent = request.query.get("token", "") if address.for_browser else ""
    return hmac.compare_digest(os.fsencode(sent.strip()), os.fsencode(address.token))


def _is_from_own_account(request: web.Request) -> bool:
    peer, local = request.get_extra_info("peername"), request.get_extra_info("sockname")
    return bool(peer and local) and is_own_account(peer, local)


def _host_in(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
