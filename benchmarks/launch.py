"""Starts a server for a benchmark."""

import contextlib
import re
import subprocess
import sys
from collections.abc import Iterator

import httpx2


@contextlib.contextmanager
def launch(
    model: str, *flags: str, python_args: tuple[str, ...] = ("-m", "stoker")
) -> Iterator[tuple[httpx2.Client, int]]:
    """Yields a client for a new server, and the process id of the server's front."""
    command = [sys.executable, *python_args, "serve", model, "--port", "0", *flags]
    command += ["--disable-uvicorn-access-log", "--disable-log-stats"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = _wait_for_url(server)
            with httpx2.Client(base_url=url, timeout=600, trust_env=False) as http:
                yield http, server.pid
        finally:
            server.kill()


def _wait_for_url(server: subprocess.Popen[str]) -> str:
    """Reads the log until the server is ready. If it ends first, this exits with the log."""
    log = ""
    for line in server.stderr or ():
        if ready := re.search(r"Ready in .* at (\S+)\n", line):
            return ready[1]
        log += line
    sys.exit(log)
