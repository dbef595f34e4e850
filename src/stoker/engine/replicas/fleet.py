"""The replicas behind one front: which gets a prompt, and adding and draining them."""

import logging
import math
import os
import selectors
import time
from collections import OrderedDict
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stoker.contract.errors import EngineError, StartupError
from stoker.contract.messages import AnyCall, Capacity, RankInfo, Request, ResetPrefixCache
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import MOST_RANKS, Settings
from stoker.engine.replicas.calls import PendingCall
from stoker.engine.replicas.replica import Owner, Replica
from stoker.engine.request_state import RequestState

if TYPE_CHECKING:
    from stoker.engine.replicas.ray_cluster import Cluster

BLOCK_TOKENS = 64  # prefixes are remembered in blocks of this many
LOAD_TOKENS = 256  # a live request weighs as much as this many uncached tokens of a new one

log = logging.getLogger("stoker")


class Fleet:
    def __init__(self, settings: Settings, owner: Owner, selector: selectors.BaseSelector) -> None:
        self.replicas: list[Replica] = []
        self.failure: str | None = None
        self.resize_error: str | None = None  # why the latest resizing fell short
        self._settings, self._owner, self._selector = settings, owner, selector
        self._cluster = find_cluster(settings)
        self._plan: Capacity | None = None
        self._places: dict[Replica, int] = {}
        self._seen: dict[Replica, OrderedDict[int, None]] = {}  # blocks sent there, oldest first
        self._draining: dict[Replica, float] = {}  # with the time at which its requests move
        try:
            self._add(settings.data_parallel_size)
        except BaseException:
            self.close()
            raise

    @property
    def most_replicas(self) -> int:
        local = max(2, (os.cpu_count() or 1) // self._settings.ranks)
        return max(self._settings.data_parallel_size, MOST_RANKS if self._cluster else local)

    @property
    def resizing(self) -> bool:
        return bool(self._draining) or not all(each.has_served for each in self.replicas)

    def load(self, files: ModelFiles) -> None:
        self._files = files
        for replica in self.replicas:
            replica.load(files)

    def settle(self, plan: Capacity) -> None:
        """Once all serve: later workers must take the same prompts, and no more memory."""
        self._plan = plan
        self._settings = replace(self._settings, max_model_len=plan.max_model_len)

    def resize(self, size: int, drain_seconds: float) -> None:
        """Returns at once. What still runs on a leaving replica after the drain moves to others."""
        self.resize_error, before = None, len(self.replicas)
        log.info("Scaling from %d to %d replica(s)", before, size)
        for replica in self.replicas[size:]:
            self._draining[replica] = time.monotonic() + drain_seconds
        try:
            self._add(size - before)
        except OSError as error:
            self.resize_error = f"no process could start: {error}"
        for replica in self.replicas[before:]:
            replica.load(self._files, self.replicas[0].load_seconds)

    def submit(self, choices: list[RequestState]) -> None:
        """The choices of one prompt."""
        ready = [each for each in self.replicas if each.has_served and each not in self._draining]
        if len(ready) > 1:
            ready = [self._route(choices[0].request, ready)]
        (ready or self.replicas)[0].submit(choices)

    def send_call(self, message: AnyCall) -> PendingCall:
        """Sends the call to every replica."""
        if isinstance(message, ResetPrefixCache):  # prompts routed from now on arrive after it
            for seen in self._seen.values():
                seen.clear()
        call = PendingCall(message, self.replicas)
        for replica in self.replicas:
            replica.send_call(call)
        return call

    def fail_calls(self, error: EngineError) -> None:
        for replica in self.replicas:
            for call in list(replica.calls.values()):
                call.fail(error)

    def poll(self) -> None:
        for replica in list(self.replicas):
            replica.poll()
            deadline = self._draining.get(replica, math.inf)
            if replica.failure:
                self._lose(replica, replica.failure)
            elif deadline < math.inf and (not replica.live or time.monotonic() > deadline):
                self._drop(replica)

    def close(self) -> None:
        self.fail_calls(EngineError("The engine has stopped: it was shut down."))
        for replica in self.replicas:
            replica.close()

    def rank_info(self, replica: Replica) -> RankInfo:
        """Replicas that join together divide the free memory. Otherwise one starts alone."""
        ranks, joining = self._settings.ranks, sum(not each.has_served for each in self.replicas)
        return RankInfo(
            local_rank=ranks * self._places[replica],
            num_local_ranks=ranks * (1 + max(self._places.values())),
            starting=ranks * max(1, joining),
            most_pages=self._plan.pages if self._plan else None,
        )

    def _add(self, count: int) -> None:
        for _ in range(count):
            replica = Replica(
                self._settings, self._owner, self._selector, self._cluster, self.rank_info
            )
            self._places[replica] = min({*range(MOST_RANKS)} - {*self._places.values()})
            self._seen[replica] = OrderedDict()
            self.replicas.append(replica)

    def _route(self, request: Request, replicas: list[Replica]) -> Replica:
        blocks, key, tokens = [], hash(request.cache_salt), request.tokens
        for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            blocks.append(key := hash((key, *tokens[end - BLOCK_TOKENS : end])))

        def cost(replica: Replica) -> tuple[bool, int, int]:
            seen = self._seen[replica]
            cached = sum(block in seen for block in blocks)
            work = LOAD_TOKENS * len(replica.live) - BLOCK_TOKENS * cached
            return replica.status != "serving", work, len(seen)

        chosen = min(replicas, key=cost)
        if self._plan and self._settings.enable_prefix_caching:
            seen = self._seen[chosen]
            for block in reversed(blocks):  # as in the cache, a prefix outlasts its tail
                seen[block] = seen.pop(block, None)
            while len(seen) * BLOCK_TOKENS > self._plan.pages * self._settings.page_tokens:
                seen.popitem(last=False)
        return chosen

    def _lose(self, replica: Replica, reason: str) -> None:
        others = [each for each in self.replicas if each.has_served and not each.failure]
        if not self._plan or not others:
            self.failure = self.failure or reason
            return
        log.error("A replica is given up, and %d serve(s) on: %s", len(others), reason)
        if not replica.has_served:
            self.resize_error = reason
        if all(each in self._draining for each in others):
            self._draining.pop(others[0])
        self._drop(replica)

    def _drop(self, replica: Replica) -> None:
        self.replicas.remove(replica)
        self._draining.pop(replica, None)
        del self._places[replica], self._seen[replica]
        replica.close()
        for call in list(replica.calls.values()):
            call.remove_replica(replica)
        for choice in replica.live.values():
            self.submit([choice])


def find_cluster(settings: Settings) -> "Cluster | None":
    if settings.distributed_executor_backend != "ray":
        return None
    try:
        from stoker.engine.replicas.ray_cluster import join
    except ModuleNotFoundError as error:
        raise StartupError(
            f"--distributed-executor-backend ray needs {error.name}: pip install 'stoker[ray]'"
        ) from None
    return join()
