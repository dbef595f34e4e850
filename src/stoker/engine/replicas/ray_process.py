"""The front's handle on one worker on a Ray node.

Ray's calls block, so a reader thread and a writer thread make them, and the front never waits.
"""

import contextlib
import socket
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import msgspec
import ray
from ray.exceptions import RayError

from stoker.contract.channel import StepShape
from stoker.contract.errors import StartupError
from stoker.contract.messages import Failed, RankInfo, Start, ToWorker
from stoker.engine.replicas.ray_actor import WorkerUpdate
from stoker.engine.replicas.worker_process import Outbox, WaitState

POLL_TIMEOUT_SECONDS = 60
KILL_TIMEOUT_SECONDS = 10
MAX_ERROR_LENGTH = 300  # characters


class Placement(NamedTuple):
    """Where on the cluster one rank runs."""

    actor: Any  # the handle of its `RankActor`
    rank_info: RankInfo  # without the fields that each `Start` supplies
    group: Any  # the placement group, which all the replica's ranks share
    release_local_rank: Callable[[], object]
    rank_0_has_files: threading.Event


class RemoteProcess:
    """Has the interface of `WorkerProcess`, and answers from its actor's latest update."""

    def __init__(self, placements: Future[list[Placement]], rank: int) -> None:
        self._placements = placements
        self._rank = rank
        self._latest = WorkerUpdate()
        self._updates: deque[WorkerUpdate] = deque()  # from the reader thread
        self._outbox = Outbox()
        # The reader thread writes a byte for each update, which wakes the engine's selector.
        self._wake_receiver, self._wake_sender = socket.socketpair()
        self._wake_receiver.setblocking(False)
        self._killed = threading.Event()
        self._refusal: str | None = None  # why the front did not let this rank start
        self._reader = threading.Thread(target=self._read, name="stoker-reader", daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, name="stoker-writer", daemon=True).start()

    def fileno(self) -> int:
        return self._wake_receiver.fileno()

    def send(self, *messages: ToWorker) -> None:
        if messages:
            self._outbox.put(messages)

    def receive(self) -> list[Any]:
        with contextlib.suppress(BlockingIOError):
            self._wake_receiver.recv(1 << 16)
        messages = []
        while self._updates:
            self._latest = self._updates.popleft()
            messages += self._latest.messages
        return messages

    @property
    def failure(self) -> Failed | None:
        return self._latest.failure

    @property
    def is_lost(self) -> bool:
        return self._latest.exit_reason is not None

    @property
    def is_stopped(self) -> bool:
        return self._latest.is_stopped

    @property
    def wait_state(self) -> WaitState:
        return self._latest.wait_state

    def current_step(self) -> StepShape:
        return self._latest.step

    def kill(self) -> None:
        self._killed.set()
        self._outbox.put(())

    def has_exited(self, timeout: float) -> bool:
        self._reader.join(timeout)
        return not self._reader.is_alive()

    def exit_reason(self) -> str:
        return self._latest.exit_reason or "was ended"

    def close(self) -> None:
        self.kill()
        self._wake_receiver.close()

    def _read(self) -> None:
        """Runs on the reader thread, which ends once the rank's resources are free again."""
        with self._wake_sender:
            try:
                placement = self._placements.result()[self._rank]
            except Exception as error:
                reason = first_line(error)
                failure = Failed(reason, crashed=not isinstance(error, StartupError))
                self._publish(WorkerUpdate(failure=failure, exit_reason=f"has no place: {reason}"))
                return
            self._poll_until_lost_or_killed(placement.actor)
            with contextlib.suppress(RayError):
                ray.get(placement.actor.kill_worker.remote(), timeout=KILL_TIMEOUT_SECONDS)
            placement.release_local_rank()
            if self._rank == 0:
                # Removing the group ends every actor, so the front must first see which was lost.
                self._killed.wait()
                ray.util.remove_placement_group(placement.group)

    def _poll_until_lost_or_killed(self, actor: Any) -> None:
        update = WorkerUpdate()
        while not self._killed.is_set() and update.exit_reason is None:
            try:
                data = ray.get(actor.poll.remote(), timeout=POLL_TIMEOUT_SECONDS)
                update = msgspec.msgpack.decode(data, type=WorkerUpdate)
            except RayError:
                reason = "was lost with its Ray node or actor"
                update = WorkerUpdate(exit_reason=reason, step=update.step)
            if refusal := self._refusal:
                update = WorkerUpdate(failure=Failed(refusal), exit_reason=f"failed: {refusal}")
            self._publish(update)

    def _publish(self, update: WorkerUpdate) -> None:
        self._updates.append(update)
        with contextlib.suppress(OSError):
            self._wake_sender.send(b"!", socket.MSG_DONTWAIT)

    def _write(self) -> None:
        """Runs on the writer thread."""
        with contextlib.suppress(Exception):  # the reader thread reports what went wrong
            placement = self._placements.result()[self._rank]
            # Rank 0's node may download for longer than the other ranks would try to connect.
            if self._rank != 0:
                placement.rank_0_has_files.wait()
            try:
                while messages := self._outbox.get():
                    if isinstance(messages[0], Start):
                        self._adapt_start(messages[0], placement)
                    ray.get(placement.actor.send.remote(msgspec.msgpack.encode(messages)))
                    placement.rank_0_has_files.set()
            except StartupError as error:
                self._refusal = str(error)
            finally:
                placement.rank_0_has_files.set()

    def _adapt_start(self, start: Start, placement: Placement) -> None:
        """Replaces the `RankInfo` that was made for one machine with that of the placement."""
        # Only modification times show small edits, and those can be compared only on the front.
        if self._rank == 0:
            start.files.check_unchanged()
        start.rank_info = msgspec.structs.replace(
            placement.rank_info, key=start.rank_info.key, most_pages=start.rank_info.most_pages
        )


def first_line(error: Exception) -> str:
    """Shortens one of Ray's errors, which can hold a whole traceback."""
    return str(error).partition("\n")[0][:MAX_ERROR_LENGTH]
