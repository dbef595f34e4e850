"""Starts `stoker serve` on loopback, and sends it requests."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import httpx
import pytest

from support.processes import wait_for


def certify(folder):
    """A key, and a self-signed certificate for 127.0.0.1."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is needed to make a certificate")
    key, certificate = folder / "key.pem", folder / "cert.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    files = ["-keyout", key, "-out", certificate, "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return key, certificate


def send_without_reading(server, path="/v1/completions", **body):
    """Sends a request and reads nothing."""
    content = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", server.port))
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path
        ready = r"Ready in .* at (https?://127\.0\.0\.1:(\d+))\n"
        wait_for(lambda: re.search(ready, self.log) or process.poll() is not None, 180)
        match = re.search(ready, self.log)
        assert match, self.log
        self.url, self.port = match[1], int(match[2])
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=120)

    @property
    def log(self):
        return self._log_path.read_text()

    def post(self, path, **body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def events(self, path, **body):
        reply = self.http.post(path, json=body | {"stream": True})
        assert reply.headers["content-type"].startswith("text/event-stream"), reply.text
        *events, last = re.findall(r"^data: (.*)\n\n", reply.text, re.MULTILINE)
        assert last == "[DONE]"
        return [json.loads(event) for event in events]

    def metric(self, name, label=""):
        pattern = rf"^vllm:{name}\{{.*{label}.*\}} (\S+)$"
        return sum(map(float, re.findall(pattern, self.http.get("/metrics").text, re.MULTILINE)))


@contextlib.contextmanager
def serve(model, *flags, command=(sys.executable, "-m", "stoker"), **options):
    with tempfile.NamedTemporaryFile() as log:
        words = [*command, "serve", model, "--port", "0", "--served-model-name", "m", *flags]
        process = subprocess.Popen(list(map(str, words)), stdout=log, stderr=log, **options)
        try:
            server = Server(process, Path(log.name))
            with contextlib.closing(server.http):
                yield server
        finally:
            process.kill()
            process.wait()


def restarts(server):
    text = server.http.get("/metrics").text
    return float(re.search(r"^stoker_worker_restarts_total\{.*\} (\S+)$", text, re.MULTILINE)[1])


def in_flight(server):
    return server.http.get("/load").json()["server_load"]


def complete(server, body):
    """All that a completion says, by choice, however it was cut into events. Or the error."""
    body = {"cache_salt": uuid.uuid4().hex, "return_token_ids": True} | body
    if body.pop("stream", True):
        chunks = server.events("/v1/completions", **body)
    else:
        chunks = [server.http.post("/v1/completions", json=body).json()]
    choices = {}
    for chunk in chunks:
        if "error" in chunk:
            return chunk["error"]
        for part in chunk["choices"]:
            whole = choices.setdefault(part["index"], {"text": "", "ids": [], "scores": []})
            whole["text"] += part["text"]
            whole["ids"] += part["token_ids"]
            whole["scores"] += (part["logprobs"] or {}).get("token_logprobs", [])
            whole["end"] = part["finish_reason"], part["stop_reason"]
    return choices
