"""A proxy between a client and a live server, which returns scripted failures."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Relay:
    url: str = ""
    # For the next requests of each method: (status, headers, body), or None to pass one on.
    replies: dict = field(default_factory=lambda: {"GET": [], "POST": []})
    keys: set = field(default_factory=set)


def refusal(status, code=None, retry_after=0):
    error = {"message": f"refused with {status}", "code": code}
    return status, {"Retry-After": str(retry_after)}, json.dumps({"error": error}).encode()


@contextlib.contextmanager
def relaying(server, port=0):
    relay = Relay()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            relay.keys.add(self.headers["Authorization"])
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
            queue = relay.replies[self.command]
            if not (reply := queue.pop(0) if queue else None):
                status, body = server.raw(self.path, sent)
                reply = status, {}, body
            self.send_response(reply[0])
            for name, value in ({"Content_Type": "application/json"} | reply[1]).items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(reply[2])

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as http:
        relay.url = f"http://127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield relay
        finally:
            http.shutdown()
