"""A process that stands in for `vllm serve`, on loopback. It answers everything with "A".

It prints its address, and then "asked" for each completion. As vLLM does, it demands the key in
VLLM_API_KEY, if that is set.
"""

import argparse
import itertools
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--served-model-name")
    parser.add_argument("--host", choices=["127.0.0.1"])
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--hang", action="store_true", help="never answer a completion")
    parser.add_argument("--answers", type=int, help="hang after this many")
    args = parser.parse_args()
    name, answered = args.served_model_name or args.model, itertools.count()

    class Handler(BaseHTTPRequestHandler):
        def parse_request(self):
            is_parsed, key = super().parse_request(), os.environ.get("VLLM_API_KEY")
            if is_parsed and key and self.headers["Authorization"] != f"Bearer {key}":
                self.rfile.read(int(self.headers["Content-Length"] or 0))
                self.reply(401, {"error": "Unauthorized"})
                return False
            return is_parsed

        def do_GET(self):
            self.reply(200 if self.path == "/v1/models" else 404, {"data": [{"id": name}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path != "/v1/chat/completions" or body["model"] != name:
                return self.reply(404, {"error": {"message": "The model does not exist."}})
            sys.stdout.write("asked\n")
            sys.stdout.flush()
            if args.hang or (args.answers is not None and next(answered) >= args.answers):
                threading.Event().wait()
            message = {"role": "assistant", "content": "A"}
            return self.reply(200, {"choices": [{"message": message, "finish_reason": "stop"}]})

        def reply(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer(("127.0.0.1", args.port), Handler)
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
