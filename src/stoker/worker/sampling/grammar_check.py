"""A process that tries out each grammar before the worker sees it. Its argument is a socket.

A grammar can overflow llguidance's stack or keep it busy for long. So this process, once it has
read a vocabulary, only forks. Each socket that it is handed goes to a child, which reads a grammar
from it, answers with the fault or an empty string, and exits as soon as the socket is closed.
"""

import contextlib
import os
import resource
import signal
import socket
import sys
import threading
from pathlib import Path

from stoker.contract.channel import Inbox, frame
from stoker.contract.messages import GrammarVocab
from stoker.worker.sampling.constraints import GrammarCompiler

STACK_BYTES = 4 << 20  # half of what the worker's main thread usually has
MEMORY_BYTES = 4 << 30
LIFE_SECONDS = 60  # of a child that is too busy to notice that its socket has closed


def fault_of(compiler: GrammarCompiler, grammar: str) -> str:
    matcher = compiler.compile(grammar)
    possible = any(matcher.compute_bitmask())
    return str(matcher.get_error() or ("" if possible else "no text matches it"))


def try_out(compiler: GrammarCompiler, connection: socket.socket) -> None:
    def answer() -> None:
        with connection.dup() as writer:
            try:
                writer.sendall(frame(fault_of(compiler, grammar)))
            finally:
                writer.shutdown(socket.SHUT_WR)

    signal.alarm(LIFE_SECONDS)
    (grammar,) = Inbox(connection, str).receive(wait=True)
    threading.Thread(target=answer).start()
    connection.recv(1)


def serve(control: socket.socket) -> None:
    (vocabulary,) = Inbox(control, GrammarVocab).receive(wait=True)
    compiler = GrammarCompiler(vocabulary)
    # The first grammar also indexes the vocabulary, which the children then share.
    control.sendall(frame(fault_of(compiler, "start: /./")))
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    try_out(compiler, connection)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the children
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    # If memory runs out, the kernel is to end this process first.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.stack_size(STACK_BYTES)
    with contextlib.suppress(EOFError, ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
