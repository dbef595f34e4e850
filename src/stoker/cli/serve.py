"""`stoker serve`: binds the port, starts the engine, and runs the HTTP server."""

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
from stoker.args import flags
from stoker.args.parser import Parser
from stoker.contract.errors import StartupError, short_repr
from stoker.contract.lora import read_lora_modules, why_bad_name
from stoker.contract.pooling import PoolingModel
from stoker.system.collector import making_lasting_objects
from stoker.system.streams import stop_waiting_for_stderr

# A service manager soon kills a server that it has told to stop, even if it is writing its weights.
MOST_CLOSING_SECONDS = 9

log = logging.getLogger("stoker")

_USED_VARIABLES = {"VLLM_API_KEY", "VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"}
_SHORT_HELP = """model_tag config host port served_model_name api_key chat_template
    tool_call_parser reasoning_parser dtype quantization kv_cache_dtype max_model_len
    kv_cache_memory_bytes gpu_memory_utilization max_num_seqs tensor_parallel_size"""


def add_arguments(parser: Parser) -> None:
    parser.usage = "stoker serve MODEL [options]"
    flags.add_arguments(parser, shown=_SHORT_HELP.split())


def run(args: argparse.Namespace) -> int:
    start_time = time.monotonic()

    def announce(url: str, pooling: PoolingModel | None) -> None:
        log.info("Ready in %.1f s at %s", time.monotonic() - start_time, url)
        url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
        header = ' -H "Authorization: Bearer $API_KEY"' if args.api_key else ""
        route, body = _example_request(pooling)
        log.info("Open %s/ to %s, or try:", url, "watch" if pooling else "chat and watch")
        print(f"curl {url}{route}{header} -d '{body}'", file=sys.stderr, flush=True)

    serve(args, on_ready=announce)
    return 0


def _example_request(pooling: PoolingModel | None) -> tuple[str, str]:
    """Returns a route that the model serves, and a body for it."""
    if pooling is None:
        body = '{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}'
        return "/v1/chat/completions", body
    if pooling.task == "classify" and len(pooling.labels) == 1:
        return "/v1/rerank", '{"query": "Where?", "documents": ["In Paris.", "Cats sleep."]}'
    routes = {"embed": "/v1/embeddings", "classify": "/classify"}
    return routes.get(pooling.task, "/pooling"), '{"input": "Hello"}'


def serve(args: argparse.Namespace, on_ready: Callable[[str, PoolingModel | None], None]) -> None:
    """Serves until a signal ends it.

    Once the model has warmed up, `on_ready` gets the URL, and how the model pools if it does.
    """
    stop_waiting_for_stderr()
    settings = flags.read_settings(args)
    options = server_options(args)
    _log_ignored_variables()
    if options.enable_lora_routes and not options.allowed_control_folders:
        log.warning("/v1/load_lora_adapter can read nothing without --allowed-control-folders.")

    # The port is bound first, so that a clash shows before the model loads. Connections to it are
    # refused until `listen` is called.
    with _network_errors(args):
        listener = _bind(args.host, args.port)
    with listener, contextlib.ExitStack() as stack:
        # These imports are late so that `--help` is quick, and that a worker starts meanwhile.
        from stoker.engine.replicas.worker_process import first_worker_started

        with making_lasting_objects(), first_worker_started(settings):
            from stoker.engine.engine import Engine

            engine = stack.enter_context(contextlib.closing(Engine(settings)))
            from stoker.api.server.run import run_server

        engine.fleet.most_closing_seconds = MOST_CLOSING_SECONDS
        engine.wait_until_ready()
        with _network_errors(args):
            # This lets the next server bind the port while our connections are in TIME_WAIT.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.listen(socket.SOMAXCONN)
        host, port = listener.getsockname()[:2]
        url_host = f"[{host}]" if ":" in host else host
        scheme = "https" if options.ssl_certfile else "http"
        on_ready(f"{scheme}://{url_host}:{port}", engine.pooling)
        run_server(engine, options, listener)
        engine.raise_if_failed()


def server_options(args: argparse.Namespace) -> ServerOptions:
    """Checks the HTTP server's flags, and fills in their defaults. It does not try the port."""
    if not args.api_key and (key := os.environ.get("VLLM_API_KEY")):
        args.api_key = [key]
    if args.enable_control_routes is None:
        args.enable_control_routes = is_switched_on("VLLM_SERVER_DEV_MODE")
    args.served_model_name = args.served_model_name or [args.model]
    args.enable_lora_routes = is_switched_on("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    for module in read_lora_modules(args.lora_modules or []):
        if reason := why_bad_name(module.name, args.served_model_name):
            raise StartupError(f"--lora-modules: {short_repr(module.name, 200)} {reason}")
    if not 0 <= args.port <= 65535:
        raise StartupError(f"--port must be from 0 to 65535, not {args.port}")
    return ServerOptions(**flags.given(args, ServerOptions.__struct_fields__))


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on")


def _log_ignored_variables() -> None:
    names = sorted({name for name in os.environ if name.startswith("VLLM_")} - _USED_VARIABLES)
    if names:
        log.info("These variables are vLLM's, and change nothing here: %s", ", ".join(names))


def _bind(host: str, port: int) -> socket.socket:
    """Returns a socket that is bound but not yet listening. It prefers IPv4 to IPv6."""
    candidates = socket.getaddrinfo(
        host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
    )
    family, kind, protocol, _, address = min(candidates, key=lambda candidate: candidate[0])
    listener = socket.socket(family, kind, protocol)
    # Binding without SO_REUSEADDR keeps another server off the port while this one loads. That
    # fails if an earlier server left connections in TIME_WAIT, and only then is the option set.
    try:
        listener.bind(address)
    except OSError:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


@contextlib.contextmanager
def _network_errors(args: argparse.Namespace) -> Iterator[None]:
    """Turns a failure to bind or listen into an error that names the host and the port."""
    try:
        yield
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            message = f"port {args.port} is already in use on {args.host}; choose another --port"
        else:
            message = f"cannot listen on {args.host}, port {args.port}: {error}"
        raise StartupError(message) from None
