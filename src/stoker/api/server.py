"""Runs the routes on a socket until a signal arrives or the engine dies."""

import asyncio
import logging
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import uvicorn
import uvloop

from stoker.api.app import build_app
from stoker.api.metrics import Metrics
from stoker.api.options import ServerOptions
from stoker.api.service import Service
from stoker.engine.engine import Engine

LOG_PERIOD_SECONDS = 10
DRAIN_SECONDS = 30  # how long requests in flight may take after a signal
THREADS = 64  # that prepare requests; many may only be waiting for an image or a grammar
# The event loop gives up the interpreter at every read and write, and waits this long to get it
# back from a thread that is rendering a long prompt. The default is 5 ms.
SWITCH_SECONDS = 0.0005

log = logging.getLogger("stoker")


def run_server(engine: Engine, options: ServerOptions, listener: socket.socket) -> None:
    engine.observer = metrics = Metrics(engine, options.served_model_name[0])
    config = uvicorn.Config(
        build_app(Service(engine, options), metrics),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level=options.uvicorn_log_level,
        access_log=not options.disable_uvicorn_access_log,
        ssl_certfile=options.ssl_certfile,
        ssl_keyfile=options.ssl_keyfile,
        ssl_ca_certs=options.ssl_ca_certs,
        ssl_cert_reqs=options.ssl_cert_reqs,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    if options.uvicorn_log_level == "info":  # its own news at that level only repeats ours
        logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
    sys.setswitchinterval(SWITCH_SECONDS)
    stats = None if options.disable_log_stats else metrics
    uvloop.run(_serve(uvicorn.Server(config), engine, stats, listener))


async def _serve(
    server: uvicorn.Server, engine: Engine, metrics: Metrics | None, listener: socket.socket
) -> None:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(THREADS, "stoker-prepare"))

    def pump() -> None:
        engine.pump()
        if engine.failure:
            loop.remove_reader(engine.worker.fileno())
            server.should_exit = True

    def log_period() -> None:
        if metrics and (line := metrics.log_line()):
            log.info("%s", line)
        loop.call_later(LOG_PERIOD_SECONDS, log_period)

    loop.add_reader(engine.worker.fileno(), pump)
    loop.call_later(LOG_PERIOD_SECONDS, log_period)
    await server.serve([listener])
