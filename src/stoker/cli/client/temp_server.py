"""A server that lives only as long as one command, on a free loopback port with a random key."""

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

EXIT_SECONDS = 5


@contextlib.contextmanager
def private_server(args: argparse.Namespace) -> Iterator[Client]:
    """`args` are those of `stoker serve`. This forks, so call it before starting any thread."""
    key = secrets.token_urlsafe()
    own = {"host": "127.0.0.1", "port": 0, "api_key": [key], "shutdown_timeout": 0}
    own |= {name: None for name in vars(args) if name.startswith("ssl_")}
    own |= {"disable_log_stats": True, "disable_uvicorn_access_log": True}
    near, far = socket.socketpair()
    process = multiprocessing.get_context("fork").Process(
        target=_serve, args=(argparse.Namespace(**vars(args) | own), near, far)
    )
    process.start()
    far.close()
    try:
        with near, near.makefile(encoding="utf-8") as news:
            outcome, _, detail = news.readline().rstrip().partition(" ")
            if outcome != "ready":
                raise StartupError(detail or "the server ended while it was starting")
            yield Client(detail, key)
    finally:
        try:
            process.join(EXIT_SECONDS)
        finally:
            process.kill()


def _serve(args: argparse.Namespace, near: socket.socket, far: socket.socket) -> None:
    started, main_thread = False, threading.get_ident()

    def tell(outcome: str, detail: str) -> None:
        with contextlib.suppress(OSError):
            far.sendall(f"{outcome} {detail}\n".encode(errors="replace"))

    def ready(url: str) -> None:
        nonlocal started
        started = True
        logging.getLogger("stoker").setLevel(logging.WARNING)
        tell("ready", url)

    def end_with_parent() -> None:
        with contextlib.suppress(OSError):
            far.recv(1)
        signal.pthread_kill(main_thread, signal.SIGTERM)

    near.close()
    os.setsid()  # Ctrl-C is for the command to interpret
    with contextlib.suppress(KeyboardInterrupt):
        threading.Thread(target=end_with_parent, daemon=True).start()
        try:
            serve.serve(args, ready)
        except (StartupError, EngineError, OSError) as error:
            if started:
                logging.getLogger("stoker").error("%s", error)
            tell("failed", explained(error))
