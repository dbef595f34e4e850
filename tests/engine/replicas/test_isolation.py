"""The search for a request that crashes the worker, against a pretend worker."""

import hypothesis.strategies as st
from hypothesis import given

from stoker.engine.replicas.isolation import MAX_CRASHES_WITHOUT_PROGRESS, Isolation


def search(count, crashes):
    """Runs each lane's step until none crashes. Returns culprits, lanes and restarts."""
    isolation, live, blamed = Isolation(), set(range(count)), set()
    for restarts in range(100):
        lanes = {}
        for each in sorted(live):
            lanes.setdefault(isolation.lanes.get(each, 0), set()).add(each)
        step = next(filter(crashes, lanes.values()), None)
        if step is None:
            return blamed, list(lanes.values()), restarts
        if (culprit := isolation.record_crash([(each, 0, 5) for each in step], live)) is not None:
            live.remove(culprit)
            blamed.add(culprit)
    raise AssertionError("the search did not end")


@given(count=st.integers(1, 64), data=st.data())
def test_exactly_the_culprits_fail_and_the_rest_batch_again(count, data):
    culprits = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=3))
    blamed, lanes, restarts = search(count, culprits.intersection)
    assert blamed == culprits and len(lanes) <= 1 and restarts <= 5 * len(culprits)


@given(count=st.integers(2, 64), data=st.data())
def test_requests_that_crash_only_together_are_parted_and_nobody_fails(count, data):
    pair = data.draw(st.sets(st.integers(0, count - 1), min_size=2, max_size=2))
    blamed, _, restarts = search(count, pair.issubset)
    assert not blamed and restarts <= 4


def test_a_lone_request_that_gets_further_each_time_is_never_blamed():
    isolation = Isolation()
    assert {isolation.record_crash([(1, 3 * n, 1)], {1}) for n in range(100)} == {None}


def test_one_that_crashes_here_and_there_and_gets_no_further_is():
    isolation = Isolation()
    culprits = [
        isolation.record_crash([(1, 900 - 300 * (n % 3), 9)], {1})
        for n in range(MAX_CRASHES_WITHOUT_PROGRESS)
    ]
    assert culprits == [None] * (MAX_CRASHES_WITHOUT_PROGRESS - 1) + [1]


def test_a_request_in_two_steps_in_flight_counts_once_and_as_alone():
    isolation = Isolation()
    steps = [[(1, at, 1), (1, at + 1, 1)] for at in (5, 50, 50, 50)]
    assert [isolation.record_crash(step, {1}) for step in steps] == [None, None, None, 1]
