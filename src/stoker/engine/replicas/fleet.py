"""The data-parallel replicas behind one front, and how they are added, drained and removed."""

import logging
import math
import os
import selectors
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stoker.contract.errors import EngineError, StartupError
from stoker.contract.messages import (
    AnyCall,
    Capacity,
    GrammarVocab,
    RankInfo,
    ResetPrefixCache,
    UseWeights,
)
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import MAX_PARALLEL_SIZE, Settings
from stoker.engine.replicas.calls import PendingCall
from stoker.engine.replicas.replica import Replica
from stoker.engine.replicas.router import Router
from stoker.engine.replicas.standby import Standby
from stoker.engine.request_state import RequestState

if TYPE_CHECKING:
    from stoker.engine.replicas.ray_cluster import Cluster
    from stoker.lora.adapter import Adapter

# Closing waits for the weight cache to be written, or a short script would never fill it. It allows
# a fixed time, and what a slow disk takes for the weights.
WEIGHT_CACHE_SECONDS = 10
SLOW_DISK_BYTES_PER_SECOND = 50e6
QUIET_CLOSING_SECONDS = 1  # The log explains a longer wait.
WRITER_POLL_SECONDS = 0.01

log = logging.getLogger("stoker")


class Fleet:
    def __init__(
        self,
        settings: Settings,
        selector: selectors.BaseSelector,
        get_grammar_vocab: Callable[[], GrammarVocab],
    ) -> None:
        """Starts the processes of `data_parallel_size` replicas, which then wait for `load`."""
        self.replicas: list[Replica] = []
        self.failure: str | None = None  # why no replica can serve
        self.resize_error: str | None = None  # why the latest `resize` fell short
        self.standby = Standby()
        self.most_closing_seconds = math.inf  # An owner in a hurry lowers it, even during `close`.
        self._settings = settings
        self._selector = selector
        self._get_grammar_vocab = get_grammar_vocab
        self._cluster = find_cluster(settings)
        self._router = Router()
        self._capacity: Capacity | None = None  # None until the first replicas all serve
        self._dp_ranks: dict[Replica, int] = {}  # decides which GPUs or cores each one takes
        self._drain_deadlines: dict[Replica, float] = {}  # for the replicas that are leaving
        try:
            self._add_replicas(settings.data_parallel_size)
        except BaseException:
            self.close()
            raise

    @property
    def most_replicas(self) -> int:
        """The largest size that `resize` may be given."""
        if self._cluster:
            return MAX_PARALLEL_SIZE
        num_that_fit = (os.cpu_count() or 1) // self._settings.ranks
        return max(2, num_that_fit, self._settings.data_parallel_size)

    @property
    def resizing(self) -> bool:
        """Whether a replica is being drained, or is starting for the first time."""
        is_starting = not all(replica.has_served for replica in self.replicas)
        return is_starting or bool(self._drain_deadlines)

    def use_settings(self, settings: Settings) -> None:
        """Replaces the settings before `load`. They must ask for the same ranks and replicas."""
        self._settings = settings
        for replica in self.replicas:
            replica.use_settings(settings)

    def load(self, files: ModelFiles) -> None:
        self.files = files
        for replica in self.replicas:
            replica.load(files)

    def use_files(self, files: ModelFiles) -> None:
        """Makes these the weights of every worker that starts from now on."""
        self.files = files
        for replica in self.replicas:
            replica.files = files

    def fix_capacity(self, capacity: Capacity) -> None:
        """Holds later workers to the first ones' context length, and to no more pages."""
        self._capacity = capacity
        self._settings = replace(self._settings, max_model_len=capacity.max_model_len)
        if self._settings.enable_prefix_caching:
            self._router.cache_tokens = capacity.pages * self._settings.page_tokens

    def submit(self, states: list[RequestState]) -> None:
        """Gives the requests of one prompt to one replica."""
        candidates = [
            replica
            for replica in self.replicas
            if replica.has_served and replica not in self._drain_deadlines
        ]
        if len(candidates) > 1:
            chosen = self._router.route(states[0].request, candidates)
        else:
            chosen = (candidates or self.replicas)[0]
        chosen.submit(states)

    def hold_requests(self) -> None:
        """Takes the live requests out of the workers, and keeps new ones from them.

        Reports may still bring tokens, so a call has to be answered before `release_requests`.
        """
        if not self.standby.holds_requests:
            self.standby.holds_requests = True
            for replica in self.replicas:
                replica.withdraw_requests()

    def release_requests(self) -> None:
        if self.standby.holds_requests:
            self.standby.holds_requests = False
            for replica in self.replicas:
                replica.resume_requests()

    def send_call(self, message: AnyCall, adapter: "Adapter | None" = None) -> PendingCall:
        """Sends the call to every replica."""
        call = PendingCall(message, self.replicas, adapter)
        for replica in self.replicas:
            replica.send_call(call)
            if isinstance(message, ResetPrefixCache | UseWeights):  # later prompts arrive after it
                self._router.forget(replica)
        return call

    def fail_calls(self, error: EngineError) -> None:
        for replica in self.replicas:
            for call in list(replica.calls.values()):
                call.fail(error)

    def resize(self, size: int, drain_seconds: float) -> None:
        """Begins to add or drain replicas, and returns at once.

        Requests that a leaving replica still has after `drain_seconds` move to the others.
        """
        self.resize_error = None
        old_size = len(self.replicas)
        log.info("Scaling from %d to %d replica(s)", old_size, size)
        for replica in self.replicas[size:]:
            self._drain_deadlines[replica] = time.monotonic() + drain_seconds
        try:
            self._add_replicas(size - old_size)
        except OSError as error:
            self.resize_error = f"no process could start: {error}"
        for replica in self.replicas[old_size:]:
            replica.load(self.files, self.replicas[0].load_seconds)

    def remove_failed_and_drained(self) -> None:
        """Removes such replicas, or sets `failure` if no other replica could take over."""
        for replica in list(self.replicas):
            if replica.failure:
                self._handle_failure(replica, replica.failure)
            elif self._is_drained(replica):
                self._remove(replica)

    def rank_info(self, replica: Replica) -> RankInfo:
        """Returns the `RankInfo` for the replica's rank 0.

        Replicas that start together for the first time divide the free memory between them. One
        that restarts has it to itself.
        """
        ranks_per_replica = self._settings.ranks
        num_starting = sum(not other.has_served for other in self.replicas)
        return RankInfo(
            local_rank=ranks_per_replica * self._dp_ranks[replica],
            num_local_ranks=ranks_per_replica * (1 + max(self._dp_ranks.values())),
            starting=ranks_per_replica * max(1, num_starting),
            most_pages=self._capacity.pages if self._capacity else None,
        )

    def close(self) -> None:
        self.fail_calls(EngineError("The engine has stopped: it was shut down."))
        try:
            if self._capacity and self._wait_for_weight_cache(QUIET_CLOSING_SECONDS):
                log.warning("Waiting for the weight cache to be written, which Ctrl-C skips")
                nbytes = self._capacity.weight_bytes * self._settings.ranks
                seconds = WEIGHT_CACHE_SECONDS + nbytes / SLOW_DISK_BYTES_PER_SECOND
                if self._wait_for_weight_cache(seconds):
                    log.warning("The weight cache is unfinished, so the next start packs again")
        finally:
            for replica in self.replicas:
                replica.close()

    def _wait_for_weight_cache(self, seconds: float) -> bool:
        """Returns whether it is still being written."""
        began = time.monotonic()
        while any(replica.poll_weight_cache() for replica in self.replicas):
            if time.monotonic() - began >= min(seconds, self.most_closing_seconds):
                return True
            time.sleep(WRITER_POLL_SECONDS)
        return False

    def _add_replicas(self, count: int) -> None:
        for _ in range(count):
            replica = Replica(
                settings=self._settings,
                selector=self._selector,
                cluster=self._cluster,
                standby=self.standby,
                get_rank_info=self.rank_info,
                get_grammar_vocab=self._get_grammar_vocab,
            )
            free_dp_ranks = set(range(MAX_PARALLEL_SIZE)) - set(self._dp_ranks.values())
            self._dp_ranks[replica] = min(free_dp_ranks)
            self.replicas.append(replica)

    def _is_drained(self, replica: Replica) -> bool:
        deadline = self._drain_deadlines.get(replica)
        return deadline is not None and (not replica.live or time.monotonic() > deadline)

    def _handle_failure(self, replica: Replica, reason: str) -> None:
        survivors = [other for other in self.replicas if other.has_served and not other.failure]
        is_first_start = self._capacity is None
        if is_first_start or not survivors:
            self.failure = self.failure or reason
            return
        log.error("A replica is given up, and %d serve(s) on: %s", len(survivors), reason)
        if not replica.has_served:
            self.resize_error = reason
        if all(other in self._drain_deadlines for other in survivors):
            del self._drain_deadlines[survivors[0]]  # one replica has to stay
        self._remove(replica)

    def _remove(self, replica: Replica) -> None:
        """Closes the replica, and moves its requests to the others."""
        self.replicas.remove(replica)
        self._drain_deadlines.pop(replica, None)
        del self._dp_ranks[replica]
        self._router.forget(replica)
        replica.close()
        for call in list(replica.calls.values()):
            call.remove_replica(replica)
        for state in replica.live.values():
            self.submit([state])


def find_cluster(settings: Settings) -> "Cluster | None":
    """Returns the Ray cluster that the ranks are to run on, or None for this machine."""
    if settings.distributed_executor_backend != "ray":
        return None
    try:
        from stoker.engine.replicas.ray_cluster import connect
    except ModuleNotFoundError as error:
        raise StartupError(
            f"--distributed-executor-backend ray needs {error.name}: pip install 'stoker[ray]'"
        ) from None
    return connect()
