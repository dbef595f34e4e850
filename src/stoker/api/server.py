"""Runs the routes on a socket until a signal arrives or the engine dies."""

import asyncio
import logging
import socket

import uvicorn
import uvloop

from stoker.api.app import build_app
from stoker.api.metrics import Metrics
from stoker.api.service import Service
from stoker.engine.engine import Engine

LOG_PERIOD_SECONDS = 10
DRAIN_SECONDS = 30  # how long requests in flight may take after a signal

log = logging.getLogger("stoker")


def run_server(engine: Engine, names: list[str], listener: socket.socket) -> None:
    engine.observer = metrics = Metrics(engine, names[0])
    config = uvicorn.Config(
        build_app(Service(engine, names), metrics),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    uvloop.run(_serve(uvicorn.Server(config), engine, metrics, listener))


async def _serve(
    server: uvicorn.Server, engine: Engine, metrics: Metrics, listener: socket.socket
) -> None:
    loop = asyncio.get_running_loop()

    def pump() -> None:
        engine.pump()
        if engine.failure:
            loop.remove_reader(engine.worker.fileno())
            server.should_exit = True

    def log_period() -> None:
        if line := metrics.log_line():
            log.info("%s", line)
        loop.call_later(LOG_PERIOD_SECONDS, log_period)

    loop.add_reader(engine.worker.fileno(), pump)
    loop.call_later(LOG_PERIOD_SECONDS, log_period)
    await server.serve([listener])
