"""The processes of one replica. They start together, and when one is lost they all end."""

import os
import selectors
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from stoker.contract.channel import Shape
from stoker.contract.messages import Start, ToWorker
from stoker.contract.settings import Settings
from stoker.engine.process import WorkerProcess

if TYPE_CHECKING:
    from stoker.engine.cluster import Cluster, RemoteProcess

EXIT_SECONDS = 0.05  # the longest that the caller is kept waiting for a killed process


class Death(NamedTuple):
    """The first cause. What the other ranks made of it is left out."""

    rank: int
    cause: str  # continues a sentence that begins with the rank
    step: Shape  # empty if none was running
    refusal: str | None = None  # why the model or the settings cannot be served, if that is all


class Ranks:
    """Rank 0 takes the requests and sends the reports."""

    def __init__(
        self, settings: Settings, selector: selectors.BaseSelector, cluster: "Cluster | None"
    ) -> None:
        """`selector` wakes whenever a rank has something to say, until the ranks are killed."""
        self._selector = selector
        self._processes: list[WorkerProcess | RemoteProcess] = []
        self._first = 0  # the rank that was lost, or that hung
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
            place = message.seat.place + rank
            seat = replace(message.seat, rank=rank, address=address, key=key, place=place)
            process.send(replace(message, seat=seat))

    def send(self, *messages: ToWorker) -> None:
        self._processes[0].send(*messages)

    def receive(self) -> list[Any]:
        """Never waits. Any message is a sign of progress."""
        return [message for process in self._processes for message in process.receive()]

    @property
    def lost(self) -> bool:
        return any(process.lost for process in self._processes)

    def kill(self, silence: float) -> None:
        """Call it once a rank is lost, or after `silence` seconds without progress."""
        processes = self._processes
        first = max(processes, key=_suspicion)
        self._first = processes.index(first)
        if not first.lost:
            self._hang = "was stopped, and " * first.stopped + f"made no progress for {silence:g} s"
        self._kill_all()

    def death(self) -> Death | None:
        """None until every killed process has exited, and so has given its memory back."""
        if not all(process.has_exited(EXIT_SECONDS) for process in self._processes):
            return None
        first = self._processes[self._first]
        words = first.last_words
        refusal = words.reason if words and not words.crashed else None
        cause = self._hang or first.cause_of_death()
        return Death(self._first, cause, first.step() or self._processes[0].step(), refusal)

    def close(self) -> None:
        self._kill_all()
        while self._processes:
            self._processes.pop().close()

    def _kill_all(self) -> None:
        for process in self._processes:
            process.kill()
            if process in self._selector.get_map():
                self._selector.unregister(process)


def _suspicion(process: "WorkerProcess | RemoteProcess") -> tuple[float, ...]:
    """A rank that could still say what went wrong may only have noticed another's end."""
    words = process.last_words
    if process.lost:
        return 2, -words.when if words else 0
    return process.stopped, -process.passivity
