"""A call that the front has sent to every replica, from its sending until the last reply."""

from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from stoker.contract.errors import EngineError
from stoker.contract.messages import AnyCall, CallResult

if TYPE_CHECKING:
    from stoker.lora.adapter import Adapter


class PendingCall:
    """Collects the replicas' replies to one call. Only the engine's thread may use it.

    `future` gives one result for each replica, in the order of the replicas, or raises
    `EngineError`. Cancelling it drops the call, though a worker that has it will still run it.
    """

    def __init__(
        self, message: AnyCall, replicas: Iterable[Hashable], adapter: "Adapter | None" = None
    ) -> None:
        self.message = message
        self.adapter = adapter  # A worker must hold it before it gets the message.
        self.future = Future[list[Any]]()
        self._replies: dict[Hashable, CallResult | None] = dict.fromkeys(replicas)
        self._crashed_once: set[Hashable] = set()

    def add_reply(self, replica: Hashable, reply: CallResult) -> None:
        if reply.error is not None:
            self.fail(EngineError(f"{self._name} failed in the worker: {reply.error}."))
            return
        self._replies[replica] = reply
        self._finish_if_complete()

    def remove_replica(self, replica: Hashable) -> None:
        """Stops waiting for a replica that has left the fleet. It contributes no result."""
        del self._replies[replica]
        self._finish_if_complete()

    def record_crash(self, replica: Hashable, cause: str) -> None:
        """Notes that the replica's worker died before it replied.

        The next worker is sent the call again, because whatever the first one did has died with
        it. A second death fails the call, which may itself be what kills the workers.
        """
        if replica in self._crashed_once:
            self.fail(EngineError(f"The worker crashed twice during {self._name}: {cause}."))
        self._crashed_once.add(replica)

    def fail(self, error: EngineError) -> None:
        if not self.future.done():
            self.future.set_exception(error)

    @property
    def _name(self) -> str:
        return type(self.message).__name__

    def _finish_if_complete(self) -> None:
        results = [reply.result for reply in self._replies.values() if reply is not None]
        if len(results) == len(self._replies) and not self.future.done():
            self.future.set_result(results)
