"""`stoker serve`."""

import argparse
import contextlib
import errno
import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator

from stoker.api.web.options import ServerOptions
from stoker.cli.args import flags
from stoker.cli.args.parser import Parser
from stoker.contract.errors import StartupError
from stoker.system.streams import stop_waiting_for_stderr

log = logging.getLogger("stoker")

# The flags of the short help.
_COMMON = """model_tag config host port served_model_name api_key chat_template tool_call_parser
    reasoning_parser dtype quantization kv_cache_dtype max_model_len kv_cache_memory_bytes
    gpu_memory_utilization max_num_seqs tensor_parallel_size"""


def add_arguments(parser: Parser) -> None:
    parser.usage = "stoker serve MODEL [options]"
    flags.add_arguments(parser, shown=_COMMON.split())


def run(args: argparse.Namespace) -> int:
    def announce(url: str) -> None:
        log.info("Ready in %.1f s at %s", time.monotonic() - began, url)
        url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
        key = ' -H "Authorization: Bearer $API_KEY"' if args.api_key else ""
        body = '{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}'
        log.info("Open %s/ to chat and watch, or try:", url)
        print(f"curl {url}/v1/chat/completions{key} -d '{body}'", file=sys.stderr, flush=True)

    began = time.monotonic()
    serve(args, announce)
    return 0


def serve(args: argparse.Namespace, announce: Callable[[str], None]) -> None:
    """Until a signal ends it. `announce` gets the URL, once the model is warm."""
    stop_waiting_for_stderr()
    settings = flags.read_settings(args)
    options = server_options(args)
    if unread := sorted(n for n in os.environ if n.startswith("VLLM_") and n != "VLLM_API_KEY"):
        log.info("These variables are vLLM's, and change nothing here: %s", ", ".join(unread))

    # The port is claimed first but accepts nobody until the model is warm.
    with _network_errors(args):
        listener = _bind(args.host, args.port)
    # These imports are late so that `--help` is quick, and the second overlaps with loading.
    from stoker.engine.engine import Engine

    with listener, contextlib.closing(Engine(settings)) as engine:
        from stoker.api.server.run import run_server

        engine.wait_until_ready()
        with _network_errors(args):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # for the next server
            listener.listen(socket.SOMAXCONN)
        host, port = listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        scheme = "https" if options.ssl_certfile else "http"
        announce(f"{scheme}://{address}:{port}")
        run_server(engine, options, listener)
        engine.raise_if_failed()


def server_options(args: argparse.Namespace) -> ServerOptions:
    """The HTTP server's flags, checked. Whether the port is free is not asked."""
    if not args.api_key and (key := os.environ.get("VLLM_API_KEY")):
        args.api_key = [key]
    args.served_model_name = args.served_model_name or [args.model]
    if not 0 <= args.port <= 65535:
        raise StartupError(f"--port must be from 0 to 65535, not {args.port}")
    return ServerOptions(**flags.given(args, ServerOptions.__struct_fields__))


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
