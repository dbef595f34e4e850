"""`stoker serve`."""

import argparse
import contextlib
import errno
import logging
import os
import socket
import time
from collections.abc import Iterator
from typing import Any

from stoker.api.options import ServerOptions
from stoker.contract.errors import StartupError
from stoker.contract.foreign import review
from stoker.contract.settings import Settings

log = logging.getLogger("stoker")


def run(args: argparse.Namespace) -> None:
    began = time.monotonic()
    args.model = args.model_tag or args.model
    if not args.model:
        raise StartupError("name a model: stoker serve HuggingFaceTB/SmolLM2-360M-Instruct")
    if args.rope_scaling:
        args.hf_overrides = (args.hf_overrides or {}) | {"rope_scaling": args.rope_scaling}
    if not args.api_key and (key := os.environ.get("VLLM_API_KEY")):
        args.api_key = [key]
    args.served_model_name = args.served_model_name or [args.model]
    settings = Settings(**_given(args, Settings.__struct_fields__))
    options = ServerOptions(**_given(args, ServerOptions.__struct_fields__))
    if not 0 <= args.port <= 65535:
        raise StartupError(f"--port must be from 0 to 65535, not {args.port}")
    review(vars(args))
    if unread := sorted(n for n in os.environ if n.startswith("VLLM_") and n != "VLLM_API_KEY"):
        log.info("These variables are vLLM's, and change nothing here: %s", ", ".join(unread))

    # The port is claimed first but accepts nobody until the model is warm.
    with _network_errors(args):
        listener = _bind(args.host, args.port)
    # These imports are late so that `--help` is quick, and the second overlaps with loading.
    from stoker.engine.engine import Engine

    with listener, contextlib.closing(Engine(settings)) as engine:
        from stoker.api.server import run_server

        engine.wait_until_ready()
        with _network_errors(args):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # for the next server
            listener.listen(socket.SOMAXCONN)
        host, port = listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        scheme = "https" if options.ssl_certfile else "http"
        log.info("Ready in %.1f s at %s://%s:%d", time.monotonic() - began, scheme, address, port)
        run_server(engine, options, listener)
        engine.raise_if_failed()


def _given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _bind(host: str, port: int) -> socket.socket:
    found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first
    listener = socket.socket(family, kind, protocol)
    # Without SO_REUSEADDR the port is ours alone even before we listen. With it, the connections
    # that an earlier server left closing are no obstacle.
    try:
        listener.bind(address)
    except OSError:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


@contextlib.contextmanager
def _network_errors(args: argparse.Namespace) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            message = f"port {args.port} is already in use on {args.host}; choose another --port"
        else:
            message = f"cannot listen on {args.host}, port {args.port}: {error}"
        raise StartupError(message) from None
