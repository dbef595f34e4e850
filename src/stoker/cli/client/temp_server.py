"""A server that lives only as long as one command, on a free loopback port with a random key.

The server is a child process, joined to the command by a socket pair. It writes one line there,
either "ready URL" or "failed MESSAGE", and it shuts down when the command's end closes. So it also
ends if the command is killed.
"""

import argparse
import contextlib
import logging
import multiprocessing
import os
import secrets
import signal
import socket
import threading
from collections.abc import Iterator

from stoker.cli import serve
from stoker.cli.client.http import Client
from stoker.contract.errors import EngineError, StartupError, explained

EXIT_SECONDS = 5  # how long the server may take to shut down before it is killed


@contextlib.contextmanager
def temporary_server(args: argparse.Namespace) -> Iterator[Client]:
    """Starts a server with the `stoker serve` flags in `args`, and yields a client for it.

    This forks, so call it before starting any thread, and outside any event loop.
    """
    api_key = secrets.token_urlsafe()
    parent_end, child_end = socket.socketpair()
    process = multiprocessing.get_context("fork").Process(
        target=_run_child, args=(_server_args(args, api_key), parent_end, child_end)
    )
    process.start()
    child_end.close()
    try:
        with parent_end, parent_end.makefile(encoding="utf-8") as from_child:
            status, _, url_or_error = from_child.readline().rstrip().partition(" ")
            if status != "ready":
                raise StartupError(url_or_error or "the server ended while it was starting")
            yield Client(url_or_error, api_key)
    finally:
        try:
            process.join(EXIT_SECONDS)
        finally:
            process.kill()


def _server_args(args: argparse.Namespace, api_key: str) -> argparse.Namespace:
    """Returns a copy of `args` for a quiet server that only this command can use."""
    overrides = {
        "host": "127.0.0.1",
        "port": 0,
        "api_key": [api_key],
        "shutdown_timeout": 0,
        "disable_log_stats": True,
        "disable_uvicorn_access_log": True,
    }
    without_tls = {name: None for name in vars(args) if name.startswith("ssl_")}
    return argparse.Namespace(**vars(args) | overrides | without_tls)


def _run_child(
    args: argparse.Namespace, parent_end: socket.socket, child_end: socket.socket
) -> None:
    main_thread = threading.get_ident()
    has_started = False

    def send_to_parent(line: str) -> None:
        with contextlib.suppress(OSError):
            child_end.sendall(f"{line}\n".encode(errors="replace"))

    def on_ready(url: str, pooling: object) -> None:
        nonlocal has_started
        has_started = True
        logging.getLogger("stoker").setLevel(logging.WARNING)
        send_to_parent(f"ready {url}")

    def stop_when_parent_closes() -> None:
        with contextlib.suppress(OSError):
            child_end.recv(1)
        signal.pthread_kill(main_thread, signal.SIGTERM)

    parent_end.close()
    os.setsid()  # Ctrl-C in the terminal then reaches only the command, which may carry on.
    with contextlib.suppress(KeyboardInterrupt):
        threading.Thread(target=stop_when_parent_closes, daemon=True).start()
        try:
            serve.serve(args, on_ready)
        except (StartupError, EngineError, OSError) as error:
            if has_started:  # The parent reads only the first line, so it will not show this.
                logging.getLogger("stoker").error("%s", error)
            send_to_parent(f"failed {explained(error)}")
