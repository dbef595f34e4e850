"""Runs the routes on a socket until a signal arrives or recovery fails."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

import uvicorn
import uvloop

from stoker.api.observe.metrics import Metrics
from stoker.api.server.acceptor import Acceptor
from stoker.api.server.app import build_app
from stoker.api.server.connection import IDLE_SECONDS, Connection, Owner
from stoker.api.web.options import ServerOptions
from stoker.api.web.service import Service
from stoker.contract.errors import EngineError
from stoker.engine.engine import TICK_SECONDS, Engine
from stoker.system.limits import allow_many_files

LOG_PERIOD_SECONDS = 10
FAILED_SECONDS = 2  # for which /health says 503 before the server exits
LAST_WORDS_SECONDS = 2  # for clients to read their errors, before their connections are dropped
UNREAD_SECONDS = 600  # after which a client that takes none of its reply counts as gone
THREADS = 64  # that prepare requests; many may only be waiting for an image or a grammar
# The event loop gives up the interpreter at every read and write, and waits this long to get it
# back from a thread that is rendering a long prompt. The default is 5 ms.
SWITCH_SECONDS = 0.0005
# A step of a thousand streams makes some thousands of short-lived objects. Under the default of 700
# they outlive collections, and bring on full ones, whose cost grows with the number of streams.
GC_THRESHOLDS = 20_000, 1, 2
# malloc gives threads up to eight arenas for each core, and each keeps the most that it ever held.
ARENAS = max(1, (os.cpu_count() or 1) // 4)
# Blocks of this size go back to the system as soon as they are freed. Left alone, malloc raises the
# size to 32 MiB, and the holes that bodies and images leave in its heap add up to hundreds.
MAPPED_BYTES = 4 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8

log = logging.getLogger("stoker")


def run_server(engine: Engine, options: ServerOptions, listener: socket.socket) -> None:
    engine.observer = metrics = Metrics(engine, options.served_model_name[0])
    config = uvicorn.Config(
        build_app(Service(engine, options), metrics),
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
    if options.uvicorn_log_level == "info":  # its own news at that level only repeats ours
        logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()
    gc.set_threshold(*GC_THRESHOLDS)
    allow_many_files()
    with contextlib.suppress(AttributeError):  # only glibc has arenas
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, ARENAS)
        mallopt(_M_MMAP_THRESHOLD, MAPPED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * MAPPED_BYTES)  # as malloc itself would set it
    with contextlib.suppress(AttributeError, OSError):  # connections inherit it
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNREAD_SECONDS)
    server = _Server(config, engine, options)
    uvloop.run(server.run_with(listener, None if options.disable_log_stats else metrics))


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: Engine, options: ServerOptions) -> None:
        super().__init__(config)
        self._engine, self._options = engine, options
        self._signalled = self._failed = False

    async def run_with(self, listener: socket.socket, metrics: Metrics | None) -> None:
        self._loop = loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(THREADS, "stoker-prepare"))

        def tick() -> None:
            loop.call_later(TICK_SECONDS, tick)
            self._pump()

        def log_period() -> None:
            if metrics and (line := metrics.log_line()):
                log.info("%s", line)
            if metrics and metrics.drafts and (line := metrics.drafts.log_line()):
                log.info("%s", line)
            loop.call_later(LOG_PERIOD_SECONDS, log_period)

        loop.add_reader(self._engine.fileno(), self._pump)
        loop.call_soon(tick)
        loop.call_later(LOG_PERIOD_SECONDS, log_period)
        self.config.load()
        self._acceptor = Acceptor(
            listener,
            self._make_connection,
            self.config.ssl,
            most_requests=self._options.max_num_queued_reqs,
            most_ranks=self._engine.fleet.most_replicas * self._engine.settings.ranks,
        )
        self._acceptor.start()
        await self.serve(sockets=[])  # uvicorn listens on nothing itself

    def _make_connection(self, owner: Owner, accepted: socket.socket) -> Connection:
        return Connection(
            owner, accepted, config=self.config, server_state=self.server_state, app_state={}
        )

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._loop.call_soon_threadsafe(self._on_signal, sig)

    def _on_signal(self, number: int) -> None:
        if self._signalled:
            self._engine.close()
            os._exit(128 + number)  # a normal exit would wait for threads that are fetching images
        self._signalled = True
        self._drain(self._options.shutdown_timeout)

    def _pump(self) -> None:
        self._engine.poll()
        if self._engine.failure and not self._failed:
            self._failed = True
            self._loop.call_later(FAILED_SECONDS, self._drain, 0)

    def _drain(self, seconds: float) -> None:
        """No new connections. The server exits when the last has had its reply."""
        if live := len(self._engine.live):
            log.info("Finishing %d request(s); a second signal exits at once", live)
        self._acceptor.close()
        self.should_exit = True
        self._loop.call_later(seconds, self._end_requests)

    def _end_requests(self) -> None:
        for choice in list(self._engine.live.values()):
            self._engine.fail(choice, EngineError("The server is shutting down."))
        self._loop.call_later(LAST_WORDS_SECONDS, self._acceptor.drop_all)
