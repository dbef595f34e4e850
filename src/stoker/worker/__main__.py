"""The worker process: `python -m stoker.worker SOCKET NOTE`, with two inherited descriptors.

It lives for as long as the front keeps the socket open.
"""

import signal
import socket
import sys
from pathlib import Path

from stoker.contract.channel import Inbox, StepNote, frame
from stoker.contract.errors import StartupError
from stoker.contract.messages import Failed, Ready, ToWorker
from stoker.worker.core import Worker
from stoker.worker.gate import Gate


def serve(connection: socket.socket, note: StepNote) -> int:
    def tell(message: object) -> None:
        connection.sendall(frame(message))

    inbox = Inbox(connection, ToWorker)
    (start,) = inbox.receive(wait=True)
    try:
        worker = Worker(start.settings, Path(start.folder), tell)
    except StartupError as error:
        tell(Failed(str(error)))
        return 1
    tell(Ready())
    gate = Gate()
    while True:
        idle = worker.scheduler.idle
        messages = gate.admit(inbox.receive(wait=idle and not gate.busy), idle=idle)
        if idle and not messages:
            continue
        for message in messages:
            worker.handle(message)
        plan = worker.scheduler.plan()
        note.write([(each.request.id, start, end - start) for each, start, end in plan.chunks])
        report = worker.run(plan)
        note.write([])
        tell(report)


def main() -> int:
    # A terminal or a service manager signals the whole group. The front decides what follows.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection, note = map(int, sys.argv[1:])
    try:
        return serve(socket.socket(fileno=connection), StepNote(note))
    except (EOFError, ConnectionError):
        return 0


if __name__ == "__main__":
    sys.exit(main())
