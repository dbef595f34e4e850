"""Gives orders to the model class in `faulty/`, and drives many streams past it."""

import contextlib
import json
import os
import re
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

from support import ROOT, serve, wait_for

KILL = "os.kill(os.getpid(), signal.SIGKILL)"
# The command `stoker`, but it gives a worker up after two restarts, with no rest between them.
IMPATIENT = (
    *(sys.executable, "-c"),
    "from stoker.engine import replica; replica.BACKOFF = 0, 0; import stoker.__main__",
)


class Faults:
    def __init__(self, folder):
        self.folder = folder
        self.environment = {"PYTHONPATH": str(ROOT / "tests/faulty"), "FAULTS": str(folder)}

    def order(self, when, action, *, once=False):
        """Python for each step. It sees the step's `tokens`, and the positions at which its
        `prefills` and `decodes` begin."""
        draft = self.folder / "draft"
        draft.write_text(json.dumps([when, action, once]))
        draft.rename(self.folder / "orders")

    def at_start(self, action):
        (self.folder / "at-start").write_text(action)

    @property
    def pending(self):
        return (self.folder / "orders").exists()

    def clear(self):
        for path in self.folder.iterdir():
            path.unlink()

    @contextlib.contextmanager
    def held(self):
        """The next step lasts until the block ends, so that requests can gather."""
        (self.folder / "hold").touch()
        try:
            yield
        finally:
            (self.folder / "hold").unlink()


@contextlib.contextmanager
def serve_faulty(model, folder, *flags, **options):
    faults = Faults(folder)
    with serve(model, *flags, env=os.environ | faults.environment, **options) as server:
        server.faults = faults
        yield server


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


def together(server, bodies):
    """All of them are with the engine before the first step ends."""
    with ThreadPoolExecutor(len(bodies)) as pool, server.faults.held():
        replies = [pool.submit(complete, server, body) for body in bodies]
        wait_for(lambda: in_flight(server) == len(bodies))
    return [reply.result() for reply in replies]
