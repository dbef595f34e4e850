"""The loop of a helper process: it answers each of the front's messages with an `Outcome`."""

import contextlib
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from stoker.contract.channel import Inbox, frame
from stoker.contract.errors import RequestError, StartupError, explained
from stoker.contract.weight_updates import Outcome, Pulse

PULSE_SECONDS = 0.1


class FrontConnection:
    """The socket that is named on the command line."""

    def __init__(self) -> None:
        # A terminal or a service manager signals the whole group. The front decides what follows.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._socket = socket.socket(fileno=int(sys.argv[1]))
        self._last_pulse = time.monotonic()

    def pulse(self) -> None:
        if time.monotonic() - self._last_pulse > PULSE_SECONDS:
            self._socket.sendall(frame(Pulse()))
            self._last_pulse = time.monotonic()

    def serve(self, message_type: Any, handle: Callable[[Any], Outcome | None]) -> None:
        """Returns when the front has gone."""
        inbox = Inbox(self._socket, message_type)
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                for message in inbox.receive(wait=True):
                    try:
                        outcome = handle(message) or Outcome()
                    except (RequestError, StartupError) as error:
                        outcome = Outcome(refusal=str(error))
                    except (OSError, RuntimeError, MemoryError) as error:
                        outcome = Outcome(failure=explained(error) or "there is too little memory")
                    self._socket.sendall(frame(outcome))
