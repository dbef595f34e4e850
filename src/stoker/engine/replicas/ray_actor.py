"""The Ray actor that runs one rank on a cluster's node, and reports on it to the front."""

import select
import socket
from typing import Any

import msgspec
import ray

from stoker.contract.channel import StepShape
from stoker.contract.errors import StartupError
from stoker.contract.messages import Failed, Start, ToFront, ToWorker
from stoker.engine.replicas.worker_process import WaitState, WorkerProcess
from stoker.models.resolve import on_this_node

POLL_SECONDS = 0.5  # the longest that `poll` waits for a message
EXIT_SECONDS = 60  # the longest that `kill_worker` waits for the worker to exit


class WorkerUpdate(msgspec.Struct):
    """The new messages and the state of a `WorkerProcess` on another node."""

    messages: list[ToFront] = []
    failure: Failed | None = None
    exit_reason: str | None = None  # set once the worker is lost
    is_stopped: bool = False
    wait_state: WaitState = WaitState.WORKING
    step: StepShape = []


class RankActor:
    """Owns one worker, which is a child of the actor's process and so ends with it."""

    def __init__(self) -> None:
        self._process = WorkerProcess()

    def free_address(self) -> tuple[str, int]:
        """Returns this node's IP address, and a port that is free there."""
        host: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        with socket.create_server((host, 0)) as listener:
            return host, listener.getsockname()[1]

    def send(self, data: bytes) -> None:
        """Passes encoded messages to the worker. A `Start` first gets this node's model files."""
        messages: list[Any] = msgspec.msgpack.decode(data, type=list[ToWorker])
        if isinstance(start := messages[0], Start):
            try:
                start.files = on_this_node(start.files)
            except StartupError as error:
                host, _ = self.free_address()
                self._process.failure = Failed(f"on {host}, {error}")
                return
        self._process.send(*messages)

    def poll(self) -> bytes:
        """Returns an encoded `WorkerUpdate`, as soon as the worker has sent something."""
        process = self._process
        select.select([process], [], [], POLL_SECONDS)
        update = WorkerUpdate(
            messages=process.receive(),
            is_stopped=process.is_stopped,
            wait_state=process.wait_state,
        )
        if process.is_lost:
            process.has_exited(POLL_SECONDS)  # waits for the exit status
            update.failure = process.failure
            update.exit_reason = process.exit_reason()
        update.step = process.current_step()
        return msgspec.msgpack.encode(update)

    def kill_worker(self) -> None:
        """Returns once the worker's memory is free."""
        self._process.kill()
        self._process.has_exited(EXIT_SECONDS)
