"""Predicts how long recorded launches would take on many threads. `scaling.py` records them.

It plays the rules of the thread pool (csrc/pool/thread_pool.h) on the measured costs. All times are
in nanoseconds.
"""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

TEAM_SIZE = 8  # threads that steal from each other first
PATIENCE = 2000  # how long a thread waits before it steals from another team

# These are as the pool's `stop_recording` returns them (see csrc/pool/recording.h).
Job = tuple[int, bool, int, list[tuple[int, int, int, int]]]  # its tasks first, and its claims last
Launch = tuple[int, list[Job]]  # its time on one thread, and its jobs


class Claim(NamedTuple):
    """Some tasks that a thread takes at once."""

    share: int  # the thread that owns them
    begin: int
    end: int
    time: int


class Prediction(NamedTuple):
    time: float
    serial: float  # the part of it outside jobs, or in jobs of one task
    barriers: float  # the part of it that is barriers
    jobs: list[tuple[int, float]]  # each job's number of tasks, and its time


def barrier_time(threads: int, between_two: float) -> float:
    """This is an assumption: each doubling of the threads adds the barrier of two."""
    return between_two * math.log2(threads)


def job_time(claims: list[Claim], threads: int, steal_time: float) -> float:
    """Returns when the last thread ends. One that has run its own share steals from the others."""
    shares: list[deque[int]] = [deque() for _ in range(threads)]
    for claim in claims:
        shares[claim.share].append(claim.time)

    def first_with_tasks(owners: range, start: int) -> deque[int] | None:
        in_turn = (owners[(start + step) % len(owners)] for step in range(len(owners)))
        return next((shares[owner] for owner in in_turn if shares[owner]), None)

    # Each entry is when a thread is next free, the thread, and whether it has left its team.
    free = [(0.0, thread, False) for thread in range(threads)]
    end = 0.0
    num_left = len(claims)
    while num_left:
        now, thread, roams = heapq.heappop(free)
        first = thread - thread % TEAM_SIZE
        if roams:
            share = first_with_tasks(range(threads), first + TEAM_SIZE)
        else:
            share = first_with_tasks(range(first, min(threads, first + TEAM_SIZE)), thread - first)
        if share is None:
            heapq.heappush(free, (now + PATIENCE, thread, True))
            continue
        now += share.popleft() + (0 if share is shares[thread] else steal_time)
        num_left -= 1
        end = max(end, now)
        heapq.heappush(free, (now, thread, roams))
    return end


def typical_launch(repeats: Sequence[Launch]) -> Launch | None:
    """Returns a launch with the median of each cost, or None if the repeats were cut differently.

    That leaves out interrupts, and whatever else delays a task only now and then.
    """
    cuts = [[[claim[:3] for claim in job[3]] for job in jobs] for _, jobs in repeats]
    if any(each != cuts[0] for each in cuts):
        return None
    serial = median_low(time - work_in(jobs) for time, jobs in repeats)
    typical_jobs: list[Job] = []
    for index, (num_tasks, in_ranges, time_before, first_claims) in enumerate(repeats[0][1]):
        claims = [
            (share, begin, end, median_low(jobs[index][3][at][3] for _, jobs in repeats))
            for at, (share, begin, end, _) in enumerate(first_claims)
        ]
        typical_jobs.append((num_tasks, in_ranges, time_before, claims))
    return serial + work_in(typical_jobs), typical_jobs


def work_in(jobs: list[Job]) -> int:
    return sum(claim[3] for job in jobs for claim in job[3])


def predict_typical(repeats: Sequence[Launch], threads: int, barrier_of_two: float) -> Prediction:
    """`repeats` are recordings of one launch in several steps."""
    if typical := typical_launch(repeats):
        return predict_launch(typical, threads, barrier_of_two)
    predictions = sorted(predict_launch(each, threads, barrier_of_two) for each in repeats)
    return predictions[(len(predictions) - 1) // 2]


def predict_launch(launch: Launch, threads: int, barrier_of_two: float) -> Prediction:
    """Whatever the launch did outside its tasks is serial."""
    serial: float
    serial, recorded_jobs = launch
    barriers = in_parallel = 0.0
    jobs: list[tuple[int, float]] = []
    for num_tasks, _, _, recorded_claims in recorded_jobs:
        claims = [Claim(*each) for each in recorded_claims]
        work = sum(claim.time for claim in claims)
        if min(num_tasks, threads) == 1:
            jobs.append((num_tasks, work))
            continue
        barrier = barrier_time(min(num_tasks, threads), barrier_of_two)
        # A barrier of two threads is a cache line's trip there and back, and so is a theft.
        time = job_time(claims, threads, steal_time=barrier_of_two)
        serial -= work
        barriers += barrier
        in_parallel += time
        jobs.append((num_tasks, time + barrier))
    return Prediction(serial + barriers + in_parallel, serial, barriers, jobs)
