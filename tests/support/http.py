"""A loopback HTTP server whose responses come from a function."""

import json
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Http:
    """A response. Its body is bytes, an iterator of bytes to stream, or a value for JSON."""

    status: int = 200
    body: object = b""
    headers: dict = field(default_factory=dict)


HANG_UP = Http(0)


@dataclass
class ReceivedRequest:
    method: str
    path: str
    headers: object
    body: bytes


@contextmanager
def serve_http(respond):
    """Yield the URL of a server that answers with `respond`, from `ReceivedRequest` to `Http`."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
            if len(body) < length:  # the client gave up
                return
            reply = respond(ReceivedRequest(self.command, self.path, self.headers, body))
            if reply is HANG_UP:
                return
            pieces, length = reply.body, None
            if not isinstance(pieces, Iterator):
                pieces = [pieces if isinstance(pieces, bytes) else json.dumps(pieces).encode()]
                length = len(pieces[0])
            with suppress(OSError):  # the client may have given up
                self.send_response(reply.status)
                for name, value in {"Content-Length": length, **reply.headers}.items():
                    if value is not None:
                        self.send_header(name, str(value))
                self.end_headers()
                self.wfile.writelines(() if self.command == "HEAD" else pieces)

        do_GET = do_POST = do_PUT = do_HEAD = answer

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    server = Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def closed_port():
    """An address of ours where nothing listens. The port is held, so nothing else can take it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
