"""`python -m stoker.worker.vetting SOCKET`: tries out grammars before the worker sees them.

A grammar can overflow llguidance's stack or keep it busy for long, which here costs only this
process. It reads a vocabulary, and then answers each grammar with its fault or an empty string.
"""

import contextlib
import resource
import signal
import socket
import sys
import threading

from stoker.contract.channel import Inbox, frame
from stoker.contract.messages import Vocabulary
from stoker.worker.guide import Lexicon

STACK_BYTES = 4 << 20  # half of what the worker's main thread usually has
MEMORY_BYTES = 4 << 30


def serve(connection: socket.socket) -> None:
    inbox = Inbox(connection, Vocabulary | str)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            for message in inbox.receive(wait=True):
                if isinstance(message, Vocabulary):
                    lexicon = Lexicon(message)
                    continue
                matcher = lexicon.compile(message)
                possible = any(matcher.compute_bitmask())
                fault = matcher.get_error() or ("" if possible else "no text matches it")
                connection.sendall(frame(fault))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=serve, args=[socket.socket(fileno=int(sys.argv[1]))]).start()
