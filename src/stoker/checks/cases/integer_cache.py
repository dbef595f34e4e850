"""Converts between a KV cache of bf16 and the one of 16-bit integers that may stand in for it.

Both are pages in the reference's order. `csrc/kernels/mixers/integer_cache.h` defines the integers.
"""

from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from stoker.checks.cases.caches import Pages
from stoker.checks.cases.calls import TracedCache, TracedKvCache
from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.backend import Backend
from stoker.ops.layouts import padded
from stoker.ops.native import NativeOps

KEY_LENGTH = 32700
VALUE_BITS = 14
SMALLEST_UNIT = 2.0**-42
SHIFTS = np.arange(0, 8, 2)  # of the four pieces of a unit's exponent


def holds_integers(cache: TracedCache, ops: Backend) -> TypeGuard[TracedKvCache]:
    return (
        isinstance(cache, TracedKvCache)
        and isinstance(ops, NativeOps)
        and ops.caches_integers(cache.fp8, cache.may_round)
    )


def to_integers(cache: TracedKvCache, pages: Pages) -> Pages:
    floats = (pages.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    keys, values = _split(cache, floats)
    sizes = np.linalg.norm(keys, axis=-1) / KEY_LENGTH, np.abs(values).max(-1) / 2**VALUE_BITS
    exponents = np.frexp(np.maximum(np.stack(sizes, -1), SMALLEST_UNIT))[1]
    keys, values = np.ldexp(keys, -exponents[..., :1]), np.ldexp(values, -exponents[..., 1:])
    pieces = ((exponents + 127)[..., None, :] >> SHIFTS[:, None] & 3).reshape(*keys.shape[:2], -1)
    first = keys[..., : pieces.shape[-1]]
    first[:] = np.rint((first - pieces) / 4) * 4 + pieces
    integers: NDArray[np.int16] = np.rint(_join(keys, values, len(pages))).astype(np.int16)
    return integers.view(np.uint8)


def from_integers(cache: TracedKvCache, pages: Pages) -> Pages:
    keys, values = _split(cache, pages.view(np.int16))
    pieces = (keys[..., : 2 * len(SHIFTS)] & 3).reshape(*keys.shape[:2], -1, 2)
    exponents = (pieces << SHIFTS[:, None]).sum(-2, dtype=np.int32) - 127
    with np.errstate(over="ignore"):  # A faulty kernel may have written anything.
        keys = np.ldexp(keys.astype(np.float32), exponents[..., :1])
        values = np.ldexp(values.astype(np.float32), exponents[..., 1:])
    bits = _join(keys, values, len(pages)).view(np.uint32)
    return ((bits + 0x8000) >> 16).astype(np.uint16).view(np.uint8)


def _split(cache: TracedKvCache, elements: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns the keys and the values, each as [token, head, padded dimensions]."""
    tokens = elements.reshape(len(elements) * PAGE_TOKENS, -1)
    keys, values = np.split(tokens, [cache.heads * padded(cache.head_dim)], axis=1)
    shape = len(tokens), cache.heads, -1
    return keys.reshape(shape), values.reshape(shape)


def _join(keys: NDArray[Any], values: NDArray[Any], num_pages: int) -> NDArray[Any]:
    return np.hstack([each.reshape(len(each), -1) for each in (keys, values)]).reshape(
        num_pages, -1
    )
