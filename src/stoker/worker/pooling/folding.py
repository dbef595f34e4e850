"""Pools one input's rows on the host, as its chunks arrive."""

import math

import numpy as np

from stoker.contract.pooling import SequencePooling
from stoker.worker.pooling.runner import Floats


class Fold:
    """Rows are added strictly in order, so where the chunks end changes no bit."""

    def __init__(self, kind: SequencePooling) -> None:
        self._kind = kind
        self._total: Floats | None = None  # [1, width]
        self._weight = 0

    def add(self, rows: Floats, first_position: int) -> None:
        if self._kind == "WEIGHTED_MEAN":  # A row weighs its position, counted from 1.
            weights = np.arange(1, len(rows) + 1) + first_position
            rows = rows * weights.astype(np.float32)[:, None]
            self._weight += int(weights.sum())
        else:
            self._weight += len(rows)
        if self._total is not None:
            rows = np.concatenate([self._total, rows])
        # Unlike `reduce`, `accumulate` has a defined order.
        combine = np.maximum if self._kind == "MAX" else np.add
        self._total = combine.accumulate(rows)[-1:].copy()

    def result(self) -> Floats:
        assert self._total is not None
        divisors = {"MAX": 1, "MEAN_SQRT_LEN": math.sqrt(self._weight)}
        vector: Floats = self._total[0] / np.float32(divisors.get(self._kind, self._weight))
        return vector
