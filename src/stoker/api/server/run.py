"""Serves HTTP on a socket until a signal arrives or the engine fails for good."""

import asyncio
import contextlib
import logging
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

import uvicorn
import uvloop

from stoker.api.playground import is_not_a_poll
from stoker.api.server.acceptor import Acceptor
from stoker.api.server.access_log import redact_request_logs
from stoker.api.server.app import build_app
from stoker.api.server.connection import IDLE_SECONDS, Connection, ConnectionOwner
from stoker.api.server.tuning import tune_process
from stoker.api.web.options import ServerOptions
from stoker.api.web.service import Service
from stoker.contract.errors import EngineError
from stoker.engine.engine import TICK_SECONDS, Engine
from stoker.engine.observe.metrics import Metrics

LOG_PERIOD_SECONDS = 10
UNHEALTHY_SECONDS = 2  # After the engine fails, /health answers 503 for this long before the exit.
ERROR_GRACE_SECONDS = 2  # In a shutdown, clients get this long to read their errors.
TCP_TIMEOUT_SECONDS = 600  # A client that takes none of its reply for this long counts as gone.
NUM_THREADS = 64  # for `asyncio.to_thread`, which builds long replies

log = logging.getLogger("stoker")


def run_server(engine: Engine, options: ServerOptions, listener: socket.socket) -> None:
    service = Service(engine, options)
    metrics = Metrics(engine, service.model_name)
    engine.observer = metrics
    config = uvicorn.Config(
        build_app(service, metrics),
        http="httptools",
        ws="none",
        lifespan="off",
        timeout_keep_alive=IDLE_SECONDS,
        log_config=None,
        log_level=options.uvicorn_log_level,
        access_log=not options.disable_uvicorn_access_log,
        ssl_certfile=options.ssl_certfile,
        ssl_keyfile=options.ssl_keyfile,
        ssl_ca_certs=options.ssl_ca_certs,
        ssl_cert_reqs=options.ssl_cert_reqs,
    )
    if options.uvicorn_log_level == "info":  # uvicorn's lines at that level only repeat ours.
        logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
    logging.getLogger("uvicorn.access").addFilter(is_not_a_poll)
    redact_request_logs()
    tune_process()
    with contextlib.suppress(AttributeError, OSError):  # Connections inherit this option.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * TCP_TIMEOUT_SECONDS)
    uvloop.run(_Server(config, engine, options, metrics).run_on(listener))


class _Server(uvicorn.Server):
    """Runs uvicorn and the engine on one event loop, and shuts both down in order."""

    def __init__(
        self, config: uvicorn.Config, engine: Engine, options: ServerOptions, metrics: Metrics
    ) -> None:
        super().__init__(config)
        self._engine = engine
        self._options = options
        self._metrics = metrics
        self._was_signalled = False
        self._has_failed = False

    async def run_on(self, listener: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(NUM_THREADS, "stoker-prepare"))
        # The engine has no thread. It runs when a worker's report arrives, and on a timer.
        self._loop.add_reader(self._engine.fileno(), self._run_engine)
        self._loop.call_soon(self._tick)
        if not self._options.disable_log_stats:
            self._loop.call_later(LOG_PERIOD_SECONDS, self._log_stats)
        self.config.load()
        self._acceptor = Acceptor(
            listener,
            self._make_connection,
            self.config.ssl,
            max_requests=self._options.max_num_queued_reqs,
            max_ranks=self._engine.fleet.most_replicas * self._engine.settings.ranks,
        )
        self._acceptor.start()
        await self.serve(sockets=[])  # The acceptor listens in uvicorn's place.

    def _make_connection(self, owner: ConnectionOwner, accepted: socket.socket) -> Connection:
        return Connection(
            owner, accepted, config=self.config, server_state=self.server_state, app_state={}
        )

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._loop.call_soon_threadsafe(self._on_signal, sig)

    def _on_signal(self, number: int) -> None:
        """Begins a graceful shutdown at the first signal, and exits at once at the second."""
        if self._was_signalled:
            self._engine.close()
            os._exit(128 + number)  # A normal exit would wait for threads that fetch images.
        self._was_signalled = True
        # Nobody could resume the requests that a pause holds, since no connection is accepted.
        is_held = self._engine.fleet.standby.holds_requests and self._engine.control.is_paused
        self._drain(0 if is_held else self._options.shutdown_timeout)

    def _tick(self) -> None:
        self._loop.call_later(TICK_SECONDS, self._tick)
        self._run_engine()

    def _log_stats(self) -> None:
        for line in self._metrics.take_log_lines():
            log.info("%s", line)
        self._loop.call_later(LOG_PERIOD_SECONDS, self._log_stats)

    def _run_engine(self) -> None:
        self._engine.poll()
        if self._engine.failure and not self._has_failed:
            self._has_failed = True
            self._loop.call_later(UNHEALTHY_SECONDS, self._drain, 0)

    def _drain(self, seconds: float) -> None:
        """Stops accepting, and exits after the last reply. Requests fail after `seconds`."""
        if num_live := len(self._engine.live):
            log.info("Finishing %d request(s); a second signal exits at once", num_live)
        self._acceptor.close()
        self.should_exit = True
        self._loop.call_later(seconds, self._fail_live_requests)

    def _fail_live_requests(self) -> None:
        for choice in list(self._engine.live.values()):
            self._engine.fail(choice, EngineError("The server is shutting down."))
        self._loop.call_later(ERROR_GRACE_SECONDS, self._acceptor.drop_all)
