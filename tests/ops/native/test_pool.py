"""The thread pool as Python sees it. test_races.py stresses it."""

import numpy as np
import pytest

from stoker.ops.builds import load_kernels

TASK_FLOATS = 8192  # A row this wide is one task of a pointwise op.


def test_a_recording_has_the_claims_of_each_pretended_thread():
    kernels = load_kernels()
    pool = kernels.Pool(2)
    x = np.ones((10, TASK_FLOATS), np.float32)
    pool.start_recording(3)
    assert pool.threads() == 3
    kernels.clear(x).run(pool)
    ((nanoseconds, (job,)),) = pool.stop_recording()
    tasks, in_ranges, serial_nanoseconds, claims = job
    assert (tasks, in_ranges) == (10, True) and not x.any()
    ranges = [(0, 0, 2), (0, 2, 3), (0, 3, 4), (1, 4, 6), (1, 6, 7), (2, 7, 9), (2, 9, 10)]
    assert [claim[:3] for claim in claims] == ranges
    assert nanoseconds >= serial_nanoseconds + sum(claim[3] for claim in claims) > 0

    kernels.clear(x).run(pool)
    assert pool.threads() == 2 and pool.stop_recording() == []


def test_a_barrier_is_timed():
    assert 0 < load_kernels().Pool(2).time_jobs(3) < 60


@pytest.mark.parametrize("clusters", [[], [(0, 0, 1024)], [(1, 0, 0)], [(1, 0, 1025)]])
def test_impossible_clusters_are_refused(clusters):
    with pytest.raises(ValueError, match=r"thread|speed"):
        load_kernels().Pool(clusters)
