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

from stoker.contract.channel import StepNote
from stoker.contract.errors import StartupError
from stoker.contract.messages import Call, Capacity, Failed, Loading, Ready, Scheduled, Start
from stoker.parallel.control import ControlChannel
from stoker.worker.faults import one_line
from stoker.worker.front_link import FrontLink
from stoker.worker.loop import Worker
from stoker.worker.sampling.grammar_queue import GrammarQueue


def load(front: FrontLink, start: Start, note: StepNote) -> Worker:
    began = time.monotonic()
    ended: dict[type, float] = {}

    def tell(message: Capacity | Loading) -> None:
        ended[type(message)] = time.monotonic()
        front.pulse() if start.rank_info.rank else front.tell(message)

    with front.pulsing_while_paging():
        control = ControlChannel(start.rank_info, start.settings.ranks, note)
        worker = Worker(start.settings, start.files, tell, control, front)
    if start.rank_info.rank:
        worker.stage.follow()
    checked, loaded = ended[Capacity], max(ended.values())
    seconds = checked - began, loaded - checked, time.monotonic() - loaded
    phases = dict(zip(("checks", "weights", "warm-up"), seconds, strict=True))
    front.tell(Ready(phases, worker.scheduler.pool.size))
    return worker


def serve(front: FrontLink, start: Start, note: StepNote) -> None:
    worker, gate = load(front, start, note), GrammarQueue()
    worker.scheduler.lanes = start.lanes
    reported_running = 0
    while True:
        idle = worker.idle
        messages = gate.admit(front.inbox.receive(wait=idle and not gate.busy), idle=idle)
        if idle and not messages:
            front.pulse()  # a grammar is compiling
            continue
        for message in messages:
            if isinstance(message, Call):
                front.tell(worker.answer(message))
            else:
                worker.handle(message)
        plan = worker.scheduler.plan()
        note.write(worker.shape(plan))
        running = len(worker.scheduler.running)
        if plan.chunks and (plan.admitted or running != reported_running):
            front.tell(Scheduled(running, worker.cache_usage))
        report = worker.run(plan)
        reported_running = report.running
        note.write(worker.shape())
        front.tell(report)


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
        if start.checkup:
            from stoker.worker.doctor.run import run_checkup

            run_checkup(front, start, StepNote(note))
        else:
            serve(front, start, StepNote(note))
    except BaseException as error:  # a panic in a Rust library is no `Exception`
        refused = isinstance(error, StartupError)
        with contextlib.suppress(OSError):  # if the front has gone, that was the error
            front.tell(Failed(str(error) if refused else one_line(error), crashed=not refused))
    os._exit(1)  # destructors would run on the broken device, and bury the cause under their own


if __name__ == "__main__":
    main()
