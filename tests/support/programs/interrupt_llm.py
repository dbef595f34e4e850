"""`python interrupt_llm.py MODEL COUNT`: presses Ctrl-C on its own `LLM`, and checks what follows.

It signals its whole process group, as a terminal does, so start it in a session of its own.
"""

import contextlib
import gc
import itertools
import os
import random
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

from stoker import LLM, SamplingParams

SHORT = SamplingParams(seed=1, max_tokens=6, ignore_eos=True, logprobs=2)
ENDLESS = SamplingParams(n=64, max_tokens=None, ignore_eos=True)
AGAIN_SECONDS = 2  # Python discards an interrupt that lands in a destructor


def calls(llm):
    """Each spends most of its time in another place: preparing, submitting or receiving."""
    wide = SamplingParams(seed=2, n=40, max_tokens=2)
    choice = SamplingParams(seed=3, structured_outputs={"choice": ["yes", "no"]})
    talk = [{"role": "user", "content": "Hello"}]
    return [
        lambda: llm.generate("a", SHORT),
        lambda: llm.generate([f"prompt {number}" for number in range(30)], SHORT, use_tqdm=False),
        lambda: llm.generate("b", wide, use_tqdm=False),
        lambda: llm.generate("c", choice, use_tqdm=False),
        lambda: llm.chat(talk, SHORT),
    ]


def said(call):
    return [result.outputs for result in call()]


def interrupt_after(seconds, work):
    """Repeats `work` until the interrupt comes."""
    try:
        signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-6), AGAIN_SECONDS)
        while True:
            work()
    except KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_REAL, 0)


def interrupt_at(event_number, work):
    """Interrupts at one of this thread's calls and returns. False means that there were fewer."""
    events = itertools.count()

    def count(*_):
        if next(events) == event_number:
            raise KeyboardInterrupt

    try:
        sys.setprofile(count)
        work()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    return False


def kill_worker(llm):
    llm._engine.replicas[0]._ranks._processes[0].kill()


def live_children():
    found = []
    for path in Path("/proc").iterdir():
        if not path.name.isdecimal():
            continue
        with contextlib.suppress(OSError):  # the process has ended since
            state, parent, *_ = (path / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid() and state != b"Z":
                found.append(path.name)
    return found


def wait_until_nothing_is_left():
    """The test's time limit ends this if a worker or a thread has leaked."""
    while live_children() or any(t.name.startswith("stoker-") for t in threading.enumerate()):
        gc.collect()
        time.sleep(0.01)


def main(model, count):
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGINT))
    chance = random.Random(0)
    for _ in range(count // 5):  # most land while processes and threads are being started
        interrupt_after(chance.uniform(0, 0.2) * chance.random() ** 3, lambda: LLM(model).close())
    wait_until_nothing_is_left()

    llm = LLM(model, max_model_len=30000)
    known = []
    for call in calls(llm):
        usual, began = said(call), time.monotonic()
        assert said(call) == usual
        known.append((call, usual, time.monotonic() - began))

    def check(call, usual):
        assert said(call) == usual

    for number in range(count):
        call, usual, seconds = chance.choice(known)
        if number % 100 == 10:  # the interrupt lands in a restart
            kill_worker(llm)
        if number % 10 == 5:
            interrupt_after(chance.uniform(0, 0.05), lambda: llm.generate("d", ENDLESS))
        else:
            interrupt_after(chance.uniform(0, seconds), partial(check, call, usual))
        if chance.random() < 0.5:  # otherwise the next interrupt finds this one being cleared up
            check(*chance.choice(known)[:2])

    call, usual, _ = known[0]
    for event_number in itertools.count():
        if not interrupt_at(event_number, call):
            break
        check(call, usual)
    assert not llm._engine.live

    print(*live_children())
    interrupt_after(0.05, lambda: llm.generate("d", ENDLESS))  # and the exit follows at once


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
