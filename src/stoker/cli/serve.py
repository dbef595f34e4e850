"""`stoker serve`."""

import argparse
import contextlib
import errno
import logging
import socket
import time
from collections.abc import Iterator

from stoker.cli.parser import JsonObject, amount, amount_or_auto
from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings

log = logging.getLogger("stoker")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = Settings(model="")
    parser.usage = "stoker serve MODEL [options]"
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="a Hub id or a folder")
    parser.add_argument("--model", help="the same, as a flag")

    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    add("--served-model-name", nargs="+", metavar="NAME", help="names that requests may use")

    add = parser.add_argument_group("model").add_argument
    add("--dtype", help="auto (default), bfloat16, float16 or float32")
    add("--quantization", "-q", help="int8 or int4 rounds a 16-bit checkpoint while it loads")
    add("--kv-cache-dtype", help="auto (default: --dtype), fp8, or fp8_ds_mla for a latent cache")
    add("--backend", help="native (default), or torch, the slow reference")
    add(
        "--generation-config",
        metavar="SOURCE",
        help="sampling defaults: auto (the model's; default), vllm (neutral) or a folder",
    )
    add(
        "--language-model-only",
        action=argparse.BooleanOptionalAction,
        help="leave the vision tower unloaded, and refuse images",
    )
    add(
        "--limit-mm-per-prompt",
        action=JsonObject,
        metavar="JSON",
        help=f'the most images in a prompt (default: {{"image": {defaults.image_limit}}})',
    )
    add("--seed", type=int, help="seeds requests that have no seed of their own (default: 0)")

    add = parser.add_argument_group("memory and batching").add_argument
    add(
        "--max-model-len",
        type=amount_or_auto,
        metavar="TOKENS",
        help="the limit on prompt plus reply (default: the most that fits)",
    )
    add(
        "--kv-cache-memory-bytes",
        type=amount,
        metavar="BYTES",
        help="the cache's size, such as 4G (default: half of the memory left free)",
    )
    add(
        "--max-num-seqs",
        type=amount,
        metavar="N",
        help=f"the most requests in one step (default: {defaults.max_num_seqs})",
    )
    add(
        "--max-num-batched-tokens",
        type=amount,
        metavar="N",
        help=f"the most tokens in one step (default: {defaults.max_num_batched_tokens})",
    )
    add(
        "--enable-prefix-caching",
        action=argparse.BooleanOptionalAction,
        help="reuse the cache for prompts that begin alike (default: on)",
    )


def run(args: argparse.Namespace) -> None:
    began = time.monotonic()
    args.model = args.model_tag or args.model
    if not args.model:
        raise StartupError("name a model: stoker serve HuggingFaceTB/SmolLM2-360M-Instruct")
    given = {name: getattr(args, name) for name in Settings.__struct_fields__}
    settings = Settings(**{name: value for name, value in given.items() if value is not None})
    if not 0 <= args.port <= 65535:
        raise StartupError(f"--port must be from 0 to 65535, not {args.port}")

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
        log.info("Ready in %.1f s at http://%s:%d", time.monotonic() - began, address, port)
        run_server(engine, args.served_model_name or [settings.model], listener)
        engine.raise_if_failed()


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
