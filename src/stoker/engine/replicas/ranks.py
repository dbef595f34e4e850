"""The worker processes of one replica. They start together, and when one is lost they all end."""

import logging
import os
import selectors
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from stoker.contract.channel import StepShape
from stoker.contract.messages import Phase, Start, ToWorker, WeightCacheNews
from stoker.contract.settings import Settings
from stoker.engine.replicas.worker_process import WorkerProcess, new_worker

if TYPE_CHECKING:
    from stoker.engine.replicas.ray_cluster import Cluster
    from stoker.engine.replicas.ray_process import RemoteProcess

# A first start may be silent for this long, on top of the step timeout.
FIRST_START_SECONDS = 30
# Killed processes get this long to exit.
EXIT_TIMEOUT_SECONDS = 120
# A longer gap between two polls shows that the front itself was not running.
FRONT_PAUSE_SECONDS = 1
# `poll_crash` waits at most this long for a killed process.
EXIT_POLL_SECONDS = 0.05

log = logging.getLogger("stoker")


class Crash(NamedTuple):
    """The first cause of a replica's death or hang, without the errors that followed from it."""

    ranks: list[int]  # several only if they hung in the same way, as in a collective on GPUs
    cause: str  # a clause such as "rank 1 was ended by signal 9 (Killed)"
    step: StepShape  # empty if no step was running
    phase: Phase  # the last start-up phase that the first of those ranks began
    refusal: str | None = None  # set if the worker did not crash, but refused the model or settings

    @property
    def startup_error(self) -> str:
        """The message to show if the ranks had never been ready."""
        advice = f"; {self.phase.advice}" if self.phase.advice else ""
        return self.refusal or f"{self.cause} while {self.phase.activity}{advice}"


class Ranks:
    """One process for each rank. Rank 0 takes the requests and sends the reports."""

    def __init__(
        self, settings: Settings, selector: selectors.BaseSelector, cluster: "Cluster | None"
    ) -> None:
        """Starts the processes, and registers them with `selector` until they are killed."""
        self._selector = selector
        self._processes: list[WorkerProcess | RemoteProcess] = []
        self._phases: dict[int, Phase] = {}  # the latest of each rank
        self._num_writers = 0  # the threads that are writing to the weight cache
        self._blamed_ranks = [0]  # the rank that was lost, or those that hung
        self._hang_reason: str | None = None
        try:
            # They start one at a time, so that `close` finds the earlier ones if one cannot start.
            local_processes = (new_worker() for _ in range(settings.ranks))
            for process in cluster.launch(settings) if cluster else local_processes:
                self._processes.append(process)
                selector.register(process, selectors.EVENT_READ)
        except BaseException:
            self.close()
            raise

    def start(self, message: Start) -> None:
        """Sends each rank a copy of rank 0's message, with its own `RankInfo`."""
        # The leading NUL makes it an abstract Unix socket, which needs no disk and leaves no file.
        address = f"\0stoker-{os.urandom(16).hex()}"
        key = os.urandom(32)
        for rank, process in enumerate(self._processes):
            rank_info = replace(
                message.rank_info,
                rank=rank,
                address=address,
                key=key,
                local_rank=message.rank_info.local_rank + rank,
            )
            process.send(replace(message, rank_info=rank_info))

    def send(self, *messages: ToWorker) -> None:
        self._processes[0].send(*messages)

    def receive(self) -> list[Any]:
        """Returns the messages that have arrived from any rank, without waiting."""
        messages = []
        for rank, process in enumerate(self._processes):
            for message in process.receive():
                if isinstance(message, WeightCacheNews):  # It is no sign that steps make progress.
                    self._track_weight_cache(message)
                    continue
                messages.append(message)
                if isinstance(message, Phase):
                    self._phases[rank] = message
        return messages

    def poll_weight_cache(self) -> bool:
        """Returns whether a rank is writing it. This is for closing, as it drops other messages."""
        if self._num_writers:
            self.receive()
        return self._num_writers > 0 and not self.is_any_lost

    def _track_weight_cache(self, news: WeightCacheNews) -> None:
        self._num_writers += news.writers
        level = logging.WARNING if news.is_warning else logging.INFO
        log.log(level, "Weight cache: %s", news.text)

    @property
    def have_all_begun(self) -> bool:
        """Whether every rank has received its `Start`."""
        return len(self._phases) == len(self._processes)

    @property
    def is_any_lost(self) -> bool:
        return any(process.is_lost for process in self._processes)

    def kill(self, timeout: float) -> None:
        """Decides which ranks are to blame, and kills them all.

        Call it once a rank is lost, or after `timeout` seconds without a message.
        """
        self.receive()  # A rank may have said why it failed, and exited, since the last reading.
        scores = [_blame_score(process) for process in self._processes]
        self._blamed_ranks = [rank for rank, score in enumerate(scores) if score == max(scores)]
        first = self._processes[self._blamed_ranks[0]]
        if first.is_lost or first.is_stopped:
            del self._blamed_ranks[1:]
        if not first.is_lost:
            self._hang_reason = f"made no progress for {round(timeout, 1):g} s"
            if first.is_stopped:
                self._hang_reason = f"was stopped, and {self._hang_reason}"
        self._kill_all()

    def poll_crash(self) -> Crash | None:
        """Returns None until every killed process has exited, and so has freed its memory."""
        if not all(process.has_exited(EXIT_POLL_SECONDS) for process in self._processes):
            return None
        first_rank = self._blamed_ranks[0]
        first = self._processes[first_rank]
        failure = first.failure
        return Crash(
            ranks=self._blamed_ranks,
            cause=f"{_name_ranks(self._blamed_ranks)} {self._hang_reason or first.exit_reason()}",
            step=first.current_step() or self._processes[0].current_step(),
            phase=self._phases.get(first_rank, Phase("starting its process")),
            refusal=failure.reason if failure and not failure.crashed else None,
        )

    def close(self) -> None:
        self._kill_all()
        while self._processes:
            self._processes.pop().close()

    def _kill_all(self) -> None:
        for process in self._processes:
            process.kill()
            if process in self._selector.get_map():
                self._selector.unregister(process)


def _name_ranks(ranks: list[int]) -> str:
    *others, last = map(str, ranks)
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def _blame_score(process: "WorkerProcess | RemoteProcess") -> tuple[int, float]:
    """Returns a key that is highest for the rank that most likely caused a crash or a hang.

    A rank that died without a message comes first, because one that reported an error may only have
    noticed that death. Next comes the earliest error, then a suspended rank, and then the rank that
    is not waiting for another.
    """
    if process.is_lost:
        return (2, -process.failure.when) if process.failure else (3, 0)
    if process.is_stopped:
        return 1, -process.wait_state
    return 0, -process.wait_state
