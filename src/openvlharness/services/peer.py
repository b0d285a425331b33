"""The account at the other end of a TCP connection within this machine.

Linux answers this through sock_diag(7), in one hash lookup. Other systems are not asked.
"""

from __future__ import annotations

import ipaddress
import os
import socket
import struct
import sys
from typing import Any

SocketAddress = tuple[Any, ...]
"""As `getpeername` gives it: the host and the port come first."""

NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY = 20
NLM_F_REQUEST = 1
TCP_LISTEN = 10
ALL_STATES = NO_COOKIE = 0xFFFFFFFF

HEADER = struct.Struct("=IHH8x")  # nlmsghdr: length, type, flags
REQUEST = struct.Struct("=BB2xI36s4xII")  # inet_diag_req_v2: family, protocol, states, ends, cookie
ENDS = struct.Struct("!HH16s16s")  # of inet_diag_sockid: both ports, then both addresses
REPLY = struct.Struct("=xB62xII")  # inet_diag_msg: state, uid, inode


def is_own_account(peer: SocketAddress, local: SocketAddress) -> bool:
    """Whether the socket at `peer`, which is connected to ours at `local`, is this account's."""
    uid = peer_uid(peer, local)
    return uid is not None and uid == os.geteuid()


def peer_uid(peer: SocketAddress, local: SocketAddress) -> int | None:
    """None if that socket is on another machine or closed, or if the system does not say."""
    if sys.platform != "linux":
        return None
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_SOCK_DIAG) as kernel:
            kernel.setblocking(False)  # the reply is queued before `send` returns
            kernel.send(_request(peer, local))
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
    """Tried on a connection to ourselves, since some kernels and containers lack sock_diag."""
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


def _request(peer: SocketAddress, local: SocketAddress) -> bytes:
    source, destination = _packed(peer[0]), _packed(local[0])
    family = socket.AF_INET if len(source) == 4 else socket.AF_INET6
    ends = ENDS.pack(peer[1], local[1], source, destination)
    body = REQUEST.pack(family, socket.IPPROTO_TCP, ALL_STATES, ends, NO_COOKIE, NO_COOKIE)
    return HEADER.pack(HEADER.size + len(body), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST) + body


def _packed(host: str) -> bytes:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).packed
