"""The processes of one replica. They start together, and when one is lost they all end."""

import os
import selectors
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from stoker.contract.channel import StepShape
from stoker.contract.messages import Phase, Start, ToWorker
from stoker.contract.settings import Settings
from stoker.engine.process import WorkerProcess

if TYPE_CHECKING:
    from stoker.engine.replicas.ray_cluster import Cluster, RemoteProcess

FIRST_START_SECONDS = 30  # of silence that a first start is allowed, beyond the step timeout
DYING_SECONDS = 120  # for killed processes to exit
ABSENT_SECONDS = 1  # between polls, which show that the front itself was not running
EXIT_SECONDS = 0.05  # the longest that the caller is kept waiting for a killed process


class Death(NamedTuple):
    """The first cause. What the other ranks made of it is left out."""

    ranks: list[int]  # several only if they hung alike, as they all do in a collective on a GPU
    cause: str  # a clause that begins with those ranks
    step: StepShape  # empty if none was running
    phase: Phase  # the last that the first of them began while it started
    refusal: str | None = None  # why the model or the settings cannot be served, if that is all

    @property
    def failed_start(self) -> str:
        """The error, if the ranks had not yet been ready."""
        advice = f"; {self.phase.advice}" if self.phase.advice else ""
        return self.refusal or f"{self.cause} while {self.phase.activity}{advice}"


class Ranks:
    """Rank 0 takes the requests and sends the reports."""

    def __init__(
        self, settings: Settings, selector: selectors.BaseSelector, cluster: "Cluster | None"
    ) -> None:
        """`selector` wakes whenever a rank has something to say, until the ranks are killed."""
        self._selector = selector
        self._processes: list[WorkerProcess | RemoteProcess] = []
        self._phases: dict[int, Phase] = {}  # by rank
        self._blamed = [0]  # the rank that was lost, or those that hung
        self._hang: str | None = None
        try:
            local = (WorkerProcess() for _ in range(settings.ranks))
            for process in cluster.launch(settings) if cluster else local:
                self._processes.append(process)
                selector.register(process, selectors.EVENT_READ)
        except BaseException:
            self.close()
            raise

    def start(self, message: Start) -> None:
        # The leading NUL makes it an abstract Unix socket, which needs no disk and leaves no file.
        address, key = f"\0stoker-{os.urandom(16).hex()}", os.urandom(32)
        for rank, process in enumerate(self._processes):
            place = message.rank_info.local_rank + rank
            rank_info = replace(
                message.rank_info, rank=rank, address=address, key=key, local_rank=place
            )
            process.send(replace(message, rank_info=rank_info))

    def send(self, *messages: ToWorker) -> None:
        self._processes[0].send(*messages)

    def receive(self) -> list[Any]:
        """Never waits. Any message is a sign of progress."""
        messages = []
        for rank, process in enumerate(self._processes):
            for message in process.receive():
                messages.append(message)
                if isinstance(message, Phase):
                    self._phases[rank] = message
        return messages

    @property
    def have_all_begun(self) -> bool:
        return len(self._phases) == len(self._processes)

    @property
    def lost(self) -> bool:
        return any(process.lost for process in self._processes)

    def kill(self, silence: float) -> None:
        """Call it once a rank is lost, or after `silence` seconds without progress."""
        suspicions = [_suspicion(process) for process in self._processes]
        self._blamed = [rank for rank, each in enumerate(suspicions) if each == max(suspicions)]
        first = self._processes[self._blamed[0]]
        if first.lost or first.stopped:
            del self._blamed[1:]
        if not first.lost:
            self._hang = "was stopped, and " * first.stopped + f"made no progress for {silence:g} s"
        self._kill_all()

    def death(self) -> Death | None:
        """None until every killed process has exited, and so has given its memory back."""
        if not all(process.has_exited(EXIT_SECONDS) for process in self._processes):
            return None
        first = self._processes[self._blamed[0]]
        words = first.last_words
        refusal = words.reason if words and not words.crashed else None
        cause = f"{_named(self._blamed)} {self._hang or first.cause_of_death()}"
        step = first.step() or self._processes[0].step()
        phase = self._phases.get(self._blamed[0], Phase("starting its process"))
        return Death(self._blamed, cause, step, phase, refusal)

    def close(self) -> None:
        self._kill_all()
        while self._processes:
            self._processes.pop().close()

    def _kill_all(self) -> None:
        for process in self._processes:
            process.kill()
            if process in self._selector.get_map():
                self._selector.unregister(process)


def _named(ranks: list[int]) -> str:
    *others, last = map(str, ranks)
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def _suspicion(process: "WorkerProcess | RemoteProcess") -> tuple[float, ...]:
    """A rank that could still say what went wrong may only have noticed another's end."""
    words = process.last_words
    if process.lost:
        return 2, -words.when if words else 0
    return process.stopped, -process.passivity
