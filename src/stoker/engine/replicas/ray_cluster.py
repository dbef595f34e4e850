"""Connects to a Ray cluster, and places a replica's ranks on its nodes."""

import itertools
import logging
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.messages import RankInfo
from stoker.contract.settings import Settings
from stoker.engine.replicas.ray_actor import RankActor
from stoker.engine.replicas.ray_process import Placement, RemoteProcess, first_line

CONNECT_TIMEOUT_SECONDS = 20
PLACEMENT_TIMEOUT_SECONDS = 20
ACTOR_START_TIMEOUT_SECONDS = 120
ACTOR_CONCURRENCY = 3  # `poll`, `send` and `kill_worker` may all run at once

T = TypeVar("T")

log = logging.getLogger("stoker")


def connect() -> "Cluster | None":
    """Returns None if `RAY_ADDRESS` is not set and no cluster runs on this machine."""
    address = os.environ.get("RAY_ADDRESS")
    init = partial(
        ray.init, address or "auto", logging_level=logging.ERROR, ignore_reinit_error=True
    )
    try:
        # A thread allows a timeout, and off the main thread Ray also leaves the signals alone.
        _run_in_thread(init, name="stoker-ray").result(CONNECT_TIMEOUT_SECONDS)
    except Exception as error:
        if isinstance(error, ConnectionError) and not address:
            log.warning("No Ray cluster is running, so all ranks run on this machine.")
            return None
        cause = first_line(error) or f"no answer in {CONNECT_TIMEOUT_SECONDS} s"
        where = f" at {short_repr(address)}" if address else ""
        raise StartupError(f"cannot reach the Ray cluster{where}: {cause}") from None
    return Cluster()


class Cluster:
    def __init__(self) -> None:
        self._actor_class: Any = ray.remote(RankActor)
        self._used_local_ranks: set[tuple[str, int]] = set()  # with their hosts, of all replicas
        self._lock = threading.Lock()

    def launch(self, settings: Settings) -> list[RemoteProcess]:
        """Returns a handle for each rank of a new replica, while a thread is still placing them."""
        placements = _run_in_thread(partial(self._place, settings), name="stoker-placing")
        return [RemoteProcess(placements, rank) for rank in range(settings.ranks)]

    def _place(self, settings: Settings) -> list[Placement]:
        resources: dict[str, float] = ray.cluster_resources()
        on_gpus = settings.backend == "triton" or (
            settings.backend == "auto" and "GPU" in resources
        )
        resource = "GPU" if on_gpus else "CPU"
        # GPU ranks stay together, for fast links. CPU ranks spread out, for memory bandwidth.
        strategy = "PACK" if on_gpus else "SPREAD"
        group = ray.util.placement_group([{resource: 1}] * settings.ranks, strategy)
        try:
            if not group.wait(PLACEMENT_TIMEOUT_SECONDS):
                raise StartupError(
                    f"{settings.ranks} rank(s) need a {resource} each, but the Ray cluster has "
                    f"{resources.get(resource, 0):g} in all, and not enough came free "
                    f"in {PLACEMENT_TIMEOUT_SECONDS} s"
                )
            actors = [
                self._actor_class.options(
                    num_cpus=0 if on_gpus else 1,
                    num_gpus=1 if on_gpus else 0,
                    max_concurrency=ACTOR_CONCURRENCY,
                    scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
                ).remote()
                for bundle in range(settings.ranks)
            ]
            addresses: list[tuple[str, int]] = ray.get(
                [actor.free_address.remote() for actor in actors],
                timeout=ACTOR_START_TIMEOUT_SECONDS,
            )
        except BaseException:
            ray.util.remove_placement_group(group)
            raise

        # Neighbouring ranks exchange the most data, so ranks are numbered node by node.
        bundles = sorted(range(settings.ranks), key=lambda bundle: addresses[bundle])
        hosts = [addresses[bundle][0] for bundle in bundles]
        num_all_ranks = settings.data_parallel_size * settings.ranks
        ranks_per_node = math.ceil(num_all_ranks / _count_nodes_with(resource))
        rank_0_has_files = threading.Event()
        placements = []
        with self._lock:
            for rank, host in enumerate(hosts):
                local_rank = self._take_local_rank(host)
                num_local_ranks = max(ranks_per_node, local_rank + 1, hosts.count(host))
                rank_info = RankInfo(
                    rank=rank,
                    address=addresses[bundles[0]],
                    local_rank=local_rank,
                    num_local_ranks=num_local_ranks,
                    starting=num_local_ranks,
                )
                placement = Placement(
                    actor=actors[bundles[rank]],
                    rank_info=rank_info,
                    group=group,
                    release_local_rank=partial(self._used_local_ranks.discard, (host, local_rank)),
                    rank_0_has_files=rank_0_has_files,
                )
                placements.append(placement)
        return placements

    def _take_local_rank(self, host: str) -> int:
        """Returns the lowest local rank that is free on the host, and marks it as used."""
        local_rank = next(
            number for number in itertools.count() if (host, number) not in self._used_local_ranks
        )
        self._used_local_ranks.add((host, local_rank))
        return local_rank


def _count_nodes_with(resource: str) -> int:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    usable = [node for node in nodes if node["Alive"] and resource in node["Resources"]]
    return len({node["NodeManagerAddress"] for node in usable})


def _run_in_thread(function: Callable[[], T], *, name: str) -> Future[T]:
    """Uses a daemon thread, because an executor's would delay the exit for as long as Ray hangs."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future
