"""The worker process: `python -m stoker.worker SOCKET NOTE`, with two inherited descriptors.

It lives for as long as the front keeps the socket open. An exception that reaches the top may have
left a device unusable, so it ends the process, and the front starts another.
"""

import contextlib
import os
import signal
import socket
import sys
import time
from typing import NoReturn

from stoker.system.collector import making_lasting_objects

with making_lasting_objects():
    from stoker.contract.channel import StepNote
    from stoker.contract.errors import StartupError
    from stoker.contract.messages import Capacity, Failed, Loading, Ready, Start
    from stoker.parallel.control import ControlChannel
    from stoker.worker.faults import one_line
    from stoker.worker.front_link import FrontLink
    from stoker.worker.loop import Worker, serve
    from stoker.worker.startup.startup import start_rank


def run_rank(front: FrontLink, start: Start, note: StepNote) -> NoReturn:
    """Rank 0 starts and then serves the front. The others start and then follow rank 0."""
    is_first_rank = start.rank_info.rank == 0
    began = checked = loaded = time.monotonic()

    def on_news(news: Capacity | Loading) -> None:
        nonlocal checked, loaded
        loaded = time.monotonic()
        if isinstance(news, Capacity):
            checked = loaded
        if is_first_rank:
            front.send(news)
        else:
            front.pulse()

    with front.pulsing_while_paging():
        control = ControlChannel(start.rank_info, start.settings.ranks, note)
        rank = start_rank(start.settings, start.files, on_news, control, front)
        worker = Worker(rank) if is_first_rank else None
    if worker is None:
        rank.executor.follow()
    worker.scheduler.lanes.by_request = start.lanes
    seconds = {
        "checks": checked - began,
        "weights": loaded - checked,
        "warm-up": time.monotonic() - loaded,
    }
    front.send(Ready(seconds, pages=rank.cache_sizes.pages_per_group[0]))
    serve(worker, front, note)


def main() -> None:
    # A terminal or a service manager signals the whole group. The front decides what follows.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection, note = map(int, sys.argv[1:])
    front = FrontLink(socket.socket(fileno=connection))
    try:
        (start,) = front.inbox.receive(wait=True)
        front.pulse_seconds = min(1, start.settings.step_timeout / 8)
        front.begin("meeting the other ranks")
        if start.doctor_request:
            from stoker.worker.doctor.run import run_doctor

            run_doctor(front, start, StepNote(note))
        else:
            run_rank(front, start, StepNote(note))
    except BaseException as error:  # A panic in a Rust library is not an `Exception`.
        refused = isinstance(error, StartupError)
        with contextlib.suppress(OSError):  # If the front has gone, that was the error.
            front.send(Failed(str(error) if refused else one_line(error), crashed=not refused))
    # Destructors would run on the broken device, and bury the cause under errors of their own.
    os._exit(1)


if __name__ == "__main__":
    main()
