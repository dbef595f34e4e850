"""The contents of a cache as bytes, so that reading and writing it can be checked separately.

Pages are [pages, bytes] in the reference's layout, which the Triton backend shares. The native
backend orders a page of keys and values differently, as `native_page_order` states.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checks.cases.calls import TracedCache, TracedKvCache
from stoker.checks.cases.values import FP8_BELOW_TWO, Floats32, to_stored
from stoker.contract.settings import PAGE_TOKENS, Dtype
from stoker.ops.interface import FP8_SCALED, kv_bytes_per_token, row_bytes
from stoker.ops.layouts import BLOCK_SIDE, padded
from stoker.ops.rows import as_floats, fp8_values

Pages = NDArray[np.uint8]


def page_bytes(cache: TracedCache, dtype: Dtype) -> int:
    if isinstance(cache, TracedKvCache):
        return PAGE_TOKENS * kv_bytes_per_token(
            cache.heads, cache.head_dim, dtype, cache.fp8, cache.value_dim
        )
    return PAGE_TOKENS // cache.pool * row_bytes(cache.width, dtype, cache.fp8)


def value_shape(cache: TracedCache, pages: int) -> tuple[int, int]:
    """Returns the shape of so many pages' values, with a row for each token or pool."""
    if isinstance(cache, TracedKvCache):
        return pages * PAGE_TOKENS, cache.heads * (cache.head_dim + cache.value_dim)
    return pages * PAGE_TOKENS // cache.pool, cache.width


def _is_value(cache: TracedCache) -> NDArray[np.bool_]:
    """Returns, for each element of a stored row before its scales, whether it is no padding."""
    if isinstance(cache, TracedKvCache):
        widths = [cache.head_dim] * cache.heads + [cache.value_dim] * cache.heads
    else:
        widths = [cache.width]
    return np.concatenate([np.arange(padded(width)) < width for width in widths])


def encode(cache: TracedCache, dtype: Dtype, values: Floats32) -> Pages:
    """Returns pages that hold these values, or for FP8 arbitrary ones made from their bits."""
    rows, width = values.shape
    stored: NDArray[Any]
    if cache.fp8:
        stored = values.view(np.uint32).astype(np.uint8) & FP8_BELOW_TWO
    else:
        stored = to_stored(values, dtype)
    is_value = _is_value(cache)
    if not is_value.all():
        unpadded = stored
        stored = np.zeros((rows, len(is_value)), unpadded.dtype)
        stored[:, is_value] = unpadded
    stored = stored.view(np.uint8)
    if cache.fp8 and not isinstance(cache, TracedKvCache):
        scales = np.resize(np.array([1, 2, 0.5], np.float32), (rows, -(-width // FP8_SCALED)))
        stored = np.hstack([stored, scales.view(np.uint8)])
    return stored.reshape(-1, page_bytes(cache, dtype))


def decode(cache: TracedCache, dtype: Dtype, pages: Pages) -> Floats32:
    """Returns the values that these pages hold, in the shape that `value_shape` gives."""
    rows, width = value_shape(cache, len(pages))
    stored = pages.reshape(rows, -1)
    columns = np.flatnonzero(_is_value(cache))
    if not cache.fp8:
        return as_floats(stored, dtype).take(columns, axis=1)
    values = fp8_values(stored.take(columns, axis=1))
    if not isinstance(cache, TracedKvCache):
        scales = stored[:, padded(width) :].copy().view(np.float32)
        values *= scales.repeat(FP8_SCALED, axis=1)[:, :width]
    return values


def native_page_order(cache: TracedKvCache, dtype: Dtype) -> NDArray[Any]:
    """Returns, for each element of a native page, its place in a page of the reference.

    A native page is [head, key or value, 16 dimensions, block]. A block is [input, output]: a
    key's inputs are dimensions, and a value's are tokens. See `csrc/kernels/mixers/kv_cache.h`.
    """
    places = np.arange(PAGE_TOKENS * len(_is_value(cache))).reshape(PAGE_TOKENS, -1)
    keys, values = np.split(places, [cache.heads * padded(cache.head_dim)], axis=1)
    shape = (PAGE_TOKENS, cache.heads, -1, BLOCK_SIDE)
    key_blocks = keys.reshape(shape).transpose(1, 2, 3, 0)
    value_blocks = values.reshape(shape).transpose(1, 2, 0, 3)
    blocks = np.concatenate([key_blocks, value_blocks], axis=1)
    if dtype == "bfloat16" and not cache.fp8:  # each two inputs lie side by side
        blocks = blocks.reshape(-1, 2, BLOCK_SIDE).transpose(0, 2, 1)
    return blocks.reshape(-1)


def reorder(pages: Pages, order: NDArray[Any]) -> Pages:
    """Returns the pages with the elements of each in this order."""
    element_bytes = pages.shape[1] // len(order)
    elements = pages.view(f"u{element_bytes}")
    return np.take(elements, order, axis=1).view(np.uint8)
