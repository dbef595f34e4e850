"""Random numbers in bulk, and their bytes in each floating-point type."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.contract.settings import Dtype

Floats32 = NDArray[np.float32]
Random = np.random.Generator

POOL_SIZE = 1_000_003  # a prime, so that no row of an array repeats another
FP8_BELOW_TWO = 0xBF  # a mask that clears the highest bit of an e4m3 exponent, and so avoids NaN


def normal(random: Random, shape: tuple[int, ...]) -> Floats32:
    """Returns standard normal values. They are copied from a pool, which is far quicker."""
    start = int(random.integers(POOL_SIZE))
    count = math.prod(shape)
    period = _pool()[start : start + min(count, POOL_SIZE)]
    return np.resize(period, shape)


def to_stored(values: Floats32, dtype: Dtype) -> NDArray[Any]:
    """Returns the values in this type. NumPy lacks bfloat16, so that is truncated to its bits."""
    if dtype == "bfloat16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(dtype)


@functools.cache
def _pool() -> Floats32:
    """Returns the pool twice over, so that a period may start anywhere."""
    return np.tile(np.random.default_rng(0).standard_normal(POOL_SIZE, np.float32), 2)
