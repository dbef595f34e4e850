"""Starts a server for a benchmark."""

import contextlib
import re
import subprocess
import sys
from collections.abc import Callable, Iterator

import httpx2
from race import is_writing_weight_cache


@contextlib.contextmanager
def launch(
    model: str,
    *flags: str,
    python_args: tuple[str, ...] = ("-m", "stoker"),
    on_ready: Callable[[httpx2.Client], object] = lambda http: None,
) -> Iterator[tuple[httpx2.Client, int]]:
    """Yields a client for a new server, and the process id of the server's front.

    It first waits until the weight cache has been written. `on_ready` is called before that.
    """
    command = [sys.executable, *python_args, "serve", model, "--port", "0", *flags]
    command += ["--disable-uvicorn-access-log", "--disable-log-stats"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url, log = _wait_for_url(server)
            with httpx2.Client(base_url=url, timeout=600, trust_env=False) as http:
                on_ready(http)
                while server.stderr and server.poll() is None and is_writing_weight_cache(log):
                    log += server.stderr.readline()
                yield http, server.pid
        finally:
            server.kill()


def _wait_for_url(server: subprocess.Popen[str]) -> tuple[str, str]:
    """Returns the URL and the log so far. If the server ends first, this exits with the log."""
    log = ""
    for line in server.stderr or ():
        if ready := re.search(r"Ready in .* at (\S+)\n", line):
            return ready[1], log
        log += line
    sys.exit(log)
