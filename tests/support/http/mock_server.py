"""A mock of another vendor's OpenAI-compatible server, for the commands that are clients."""

import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def silent_port():
    """A port of the test's own, on which nothing answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@contextlib.contextmanager
def mock_server(answer):
    """Another vendor's server. `answer(body)` gives a status and JSON, or a stream's chunks."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, {"data": [{"id": "other"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.bodies.append(body)
            server.calls.append((self.path, self.headers))
            if isinstance(result := answer(body), tuple):
                self.reply(*result)
                return
            self.send_response(200)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                for chunk in result:
                    self.wfile.write(f": ping\r\n\r\ndata:{json.dumps(chunk)}\r\n\r\n".encode())

        def reply(self, status, content):
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.calls = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}
