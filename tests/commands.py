"""Running `stoker` as a user does: in a pipe, in a terminal, and against a stand-in server."""

import contextlib
import json
import os
import re
import select
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import wait_for

STOKER = [sys.executable, "-m", "stoker"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.endswith("API_KEY")}


def stoker(*words, status=0, **options):
    done = subprocess.run(
        [*STOKER, *map(str, words)],
        **{"capture_output": True, "text": True, "timeout": 300, "env": ENVIRONMENT} | options,
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done


@contextlib.contextmanager
def silent_port():
    """A port of the test's own, on which nothing answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


class Terminal:
    """A command whose controlling terminal is a pseudo-terminal, so that Ctrl-C is a signal."""

    def __init__(self, *words):
        self._keys, far = os.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *STOKER, *map(str, words)],
            stdin=far,
            stdout=far,
            stderr=far,
            env=ENVIRONMENT | {"TERM": "xterm", "NO_COLOR": ""},
        )
        os.close(far)
        self._unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._keys)

    def type(self, text):
        os.write(self._keys, text.encode())

    def read_to(self, pattern):
        def found():
            with contextlib.suppress(OSError):  # the command has ended
                if select.select([self._keys], [], [], 0)[0]:
                    self._unread += os.read(self._keys, 1 << 16)
            return re.search(pattern.encode(), self._unread)

        end = wait_for(found).end()
        text, self._unread = self._unread[:end].decode(), self._unread[end:]
        assert "Traceback" not in text
        return text


@contextlib.contextmanager
def stand_in(answer):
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
