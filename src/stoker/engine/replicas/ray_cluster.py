"""Ranks on a Ray cluster. Ray's calls block, so threads make them, and the front never waits."""

import contextlib
import itertools
import logging
import os
import queue
import socket
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import msgspec
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from stoker.contract.channel import StepShape
from stoker.contract.errors import StartupError, short_repr
from stoker.contract.messages import Failed, RankInfo, Start, ToWorker
from stoker.contract.settings import Settings
from stoker.engine.replicas.ray_actor import Agent, News

JOINING_SECONDS = 20
PLACING_SECONDS = 20
ENDING_SECONDS = 10

log = logging.getLogger("stoker")


class Placed(NamedTuple):
    agent: Any
    rank_info: RankInfo  # without the key
    group: Any  # the reservation that all the replica's ranks share
    vacate: Callable[[], object]  # gives up the seat's place on its node
    first_has_files: threading.Event


def join() -> "Cluster | None":
    """None if no cluster is named or running."""
    address, joined = os.environ.get("RAY_ADDRESS"), Future[Any]()

    def connect() -> None:  # off the main thread, Ray also leaves signals alone
        try:
            where, level = address or "auto", logging.ERROR
            joined.set_result(ray.init(where, logging_level=level, ignore_reinit_error=True))
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=connect, name="stoker-ray", daemon=True).start()
    try:
        joined.result(JOINING_SECONDS)
    except Exception as error:
        if isinstance(error, ConnectionError) and not address:
            log.warning("No Ray cluster is running, so all ranks run on this machine.")
            return None
        cause = str(error).partition("\n")[0][:300] or f"no answer in {JOINING_SECONDS} s"
        where = f" at {short_repr(address)}" if address else ""
        raise StartupError(f"cannot reach the Ray cluster{where}: {cause}") from None
    return Cluster()


class Cluster:
    def __init__(self) -> None:
        self._actor: Any = ray.remote(Agent)
        self._taken: set[tuple[str, int]] = set()  # places on nodes, by any replica's ranks
        self._lock = threading.Lock()

    def launch(self, settings: Settings) -> list["RemoteProcess"]:
        placed = Future[list[Placed]]()

        def place() -> None:
            try:
                placed.set_result(self._place(settings))
            except Exception as error:
                placed.set_exception(error)

        threading.Thread(target=place, name="stoker-placing", daemon=True).start()
        return [RemoteProcess(placed, rank) for rank in range(settings.ranks)]

    def _place(self, settings: Settings) -> list[Placed]:
        """GPU ranks stay together, for fast links. CPU ranks spread out, for memory bandwidth."""
        resources: dict[str, float] = ray.cluster_resources()
        on_gpus = settings.backend == "triton" or (
            settings.backend == "auto" and "GPU" in resources
        )
        kind, strategy = ("GPU", "PACK") if on_gpus else ("CPU", "SPREAD")
        group = ray.util.placement_group([{kind: 1}] * settings.ranks, strategy)
        try:
            if not group.wait(PLACING_SECONDS):
                raise StartupError(
                    f"{settings.ranks} rank(s) need a {kind} each, but the Ray cluster has "
                    f"{resources.get(kind, 0):g} in all, and not enough came free "
                    f"in {PLACING_SECONDS} s"
                )
            agents = [
                self._actor.options(
                    num_cpus=int(not on_gpus),
                    num_gpus=int(on_gpus),
                    max_concurrency=3,
                    scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
                ).remote()
                for bundle in range(settings.ranks)
            ]
            places = ray.get([each.whereabouts.remote() for each in agents], timeout=120)
        except BaseException:
            ray.util.remove_placement_group(group)
            raise
        # Neighbouring ranks talk the most, so they share a node.
        order = sorted(range(settings.ranks), key=places.__getitem__)
        hosts = [places[each][0] for each in order]
        known = ray.nodes()  # type: ignore[no-untyped-call]
        usable = [node for node in known if node["Alive"] and kind in node["Resources"]]
        nodes = len({node["NodeManagerAddress"] for node in usable})
        expected = -(-settings.data_parallel_size * settings.ranks // nodes)  # on each
        placed, first_has_files = [], threading.Event()
        with self._lock:
            for rank, host in enumerate(hosts):
                place = next(n for n in itertools.count() if (host, n) not in self._taken)
                self._taken.add((host, place))
                sharers = max(expected, place + 1, hosts.count(host))
                rank_info = RankInfo(rank, min(places), b"", place, sharers, sharers)
                vacate = partial(self._taken.discard, (host, place))
                placed.append(
                    Placed(agents[order[rank]], rank_info, group, vacate, first_has_files)
                )
        return placed


class RemoteProcess:
    """A `WorkerProcess` on another node, as its agent last described it."""

    def __init__(self, placed: Future[list[Placed]], rank: int) -> None:
        self._placed, self._rank = placed, rank
        self._news = News()
        self._arrived: deque[News] = deque()
        self._outbox: queue.SimpleQueue[tuple[ToWorker, ...]] = queue.SimpleQueue()
        self._bell, self._clapper = socket.socketpair()
        self._bell.setblocking(False)
        self._killed = threading.Event()
        self._refusal: str | None = None  # why the front did not let this rank start
        self._reader = threading.Thread(target=self._read, name="stoker-reader", daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, name="stoker-writer", daemon=True).start()

    def fileno(self) -> int:
        return self._bell.fileno()

    def send(self, *messages: ToWorker) -> None:
        if messages:
            self._outbox.put(messages)

    def receive(self) -> list[Any]:
        with contextlib.suppress(BlockingIOError):
            self._bell.recv(1 << 16)
        messages = []
        while self._arrived:
            self._news = self._arrived.popleft()
            messages += self._news.messages
        return messages

    @property
    def last_words(self) -> Failed | None:
        return self._news.last_words

    @property
    def lost(self) -> bool:
        return self._news.cause_of_death is not None

    @property
    def stopped(self) -> bool:
        return self._news.stopped

    @property
    def passivity(self) -> int:
        return self._news.passivity

    def kill(self) -> None:
        self._killed.set()
        self._outbox.put(())

    def has_exited(self, patience: float) -> bool:
        self._reader.join(patience)
        return not self._reader.is_alive()

    def cause_of_death(self) -> str:
        return self._news.cause_of_death or "was ended"

    def step(self) -> StepShape:
        return self._news.step

    def close(self) -> None:
        self.kill()
        self._bell.close()

    def _read(self) -> None:
        with self._clapper:
            try:
                placed = self._placed.result()[self._rank]
            except Exception as error:
                reason = str(error).partition("\n")[0][:300]
                words = Failed(reason, crashed=not isinstance(error, StartupError))
                return self._ring(News(last_words=words, cause_of_death=f"has no place: {reason}"))
            news = News()
            while not self._killed.is_set() and news.cause_of_death is None:
                try:
                    data = ray.get(placed.agent.news.remote(), timeout=60)
                    news = msgspec.msgpack.decode(data, type=News)
                except RayError:
                    news = News(
                        cause_of_death="was lost with its Ray node or actor", step=news.step
                    )
                if refusal := self._refusal:
                    news = News(last_words=Failed(refusal), cause_of_death=f"failed: {refusal}")
                self._ring(news)
            with contextlib.suppress(RayError):
                ray.get(placed.agent.end.remote(), timeout=ENDING_SECONDS)
            placed.vacate()
            if self._rank == 0:  # this ends every agent, so the front must first see which was lost
                self._killed.wait()
                ray.util.remove_placement_group(placed.group)
        return None

    def _ring(self, news: News) -> None:
        self._arrived.append(news)
        with contextlib.suppress(OSError):
            self._clapper.send(b"!", socket.MSG_DONTWAIT)

    def _write(self) -> None:
        with contextlib.suppress(Exception):  # the reading side reports what went wrong
            placed = self._placed.result()[self._rank]
            if self._rank:  # rank 0's node may be downloading for longer than the others would dial
                placed.first_has_files.wait()
            try:
                while messages := self._outbox.get():
                    if isinstance(start := messages[0], Start):
                        # A node cannot compare times of modification, which show small edits.
                        if self._rank == 0:
                            start.files.check_unchanged()
                        own = {"key": start.rank_info.key, "most_pages": start.rank_info.most_pages}
                        start.rank_info = msgspec.structs.replace(placed.rank_info, **own)
                    ray.get(placed.agent.send.remote(msgspec.msgpack.encode(messages)))
                    placed.first_has_files.set()
            except StartupError as error:
                self._refusal = str(error)
            finally:
                placed.first_has_files.set()
