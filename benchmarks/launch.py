"""Starts a server for a benchmark."""

import contextlib
import re
import subprocess
import sys
from collections.abc import Iterator

import httpx


@contextlib.contextmanager
def launch(
    model: str, *flags: str, program: tuple[str, ...] = ("-m", "stoker")
) -> Iterator[tuple[httpx.Client, int]]:
    """A client, and the process id of the server's front. `program` is Python's arguments."""
    command = [sys.executable, *program, "serve", model, "--port", "0", *flags]
    command += ["--disable-uvicorn-access-log", "--disable-log-stats"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (ready := re.search(r"Ready in .* at (\S+)\n", log)):
                line = server.stderr.readline() if server.stderr else ""
                if not line:
                    sys.exit(log)
                log += line
            with httpx.Client(base_url=ready[1], timeout=600, trust_env=False) as http:
                yield http, server.pid
        finally:
            server.kill()
