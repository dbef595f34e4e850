"""The front's hold on a helper process of a weight update, which is a stager or a receiver."""

import asyncio
import socket

from stoker.contract.channel import Inbox, frame
from stoker.contract.errors import EngineError, RequestError
from stoker.contract.weight_updates import Outcome, Pulse, ToReceiver, ToStager
from stoker.engine.process import ChildProcess

_MAX_FAILURE_LENGTH = 400  # torch's errors can hold a whole stack trace.


class Helper:
    def __init__(self, kind: str, timeout: float) -> None:
        """`timeout` is the number of seconds for which it may make no progress."""
        try:
            self._child = ChildProcess(f"stoker.weights.updates.{kind}")
        except OSError as error:
            raise EngineError(f"no process could start: {error}") from None
        self._kind = kind
        self._timeout = timeout
        self._turn = asyncio.Lock()  # An answer does not say which message it belongs to.

    async def ask(self, message: ToStager | ToReceiver, *, extra_seconds: float = 0) -> Outcome:
        """Raises `RequestError` for a refusal, and `EngineError` for anything else.

        Their messages are clauses. After a timeout or a cancellation, the helper must be closed.
        """
        try:
            async with self._turn:
                # With a socket of its own, this sees the end of the stream if the helper is closed.
                with self._child.socket.dup() as connection:
                    outcome = await _exchange(connection, message, self._timeout + extra_seconds)
        except TimeoutError:
            raise EngineError(
                f"the {self._kind} made no progress for {self._timeout:g} s"
            ) from None
        except (EOFError, OSError):
            raise EngineError(f"the {self._kind}'s process has ended") from None
        if outcome.refusal:
            raise RequestError(outcome.refusal)
        if outcome.failure:
            raise EngineError(outcome.failure[:_MAX_FAILURE_LENGTH])
        return outcome

    def close(self) -> None:
        self._child.close()


async def _exchange(connection: socket.socket, message: object, timeout: float) -> Outcome:
    loop = asyncio.get_running_loop()
    connection.setblocking(False)
    await asyncio.wait_for(loop.sock_sendall(connection, frame(message)), timeout)
    inbox = Inbox(connection, Pulse | Outcome)
    is_readable = asyncio.Event()
    loop.add_reader(connection.fileno(), is_readable.set)
    try:
        while True:
            await asyncio.wait_for(is_readable.wait(), timeout)
            is_readable.clear()
            for reply in inbox.receive(wait=False):
                if isinstance(reply, Outcome):
                    return reply
    finally:
        loop.remove_reader(connection.fileno())
