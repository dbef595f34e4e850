"""MaxSim of long inputs."""

import tracemalloc

import numpy as np
import pytest

from stoker.contract.pooling import Pooled
from stoker.worker.sampling.max_sim import max_sim


def test_long_inputs_are_scored_without_holding_every_product():
    query, document = np.random.default_rng(0).standard_normal((2, 5000, 4), np.float32)
    tracemalloc.start()
    try:
        found = max_sim(*(Pooled(each.tobytes(), each.shape) for each in (query, document)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert found == pytest.approx(sum(float((document @ row).max()) for row in query), rel=1e-5)
    assert peak < 32 << 20  # All of them take 100 MB.
