"""Reads an update's tensor a few megabytes at a time, and refuses values that spoil a model."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stoker.contract.errors import RequestError, short_repr
from stoker.contract.model_files import TensorPlace
from stoker.contract.settings import Dtype
from stoker.ops.rows import as_floats
from stoker.weights.checkpoint import FLOAT_TYPES, ITEM_BYTES

BLOCK_BYTES = 4 << 20
_FLOAT16_OVERFLOW = 65520  # the least value that is rounded to infinity
# Gemma 4's towers clamp activations to these bounds, which are infinite if they do not.
_MAY_BE_INFINITE = re.compile(r".*\.(input|output)_(min|max)")


def checked_blocks(name: str, place: TensorPlace, dtype: Dtype) -> Iterator[bytes]:
    """Yields the tensor's bytes, with float64 rounded to fp32. `dtype` is the model's own."""
    with Path(place.file).open("rb") as file:
        file.seek(place.offset)
        for left in range(place.size, 0, -BLOCK_BYTES):
            block = file.read(min(left, BLOCK_BYTES))
            if len(block) < min(left, BLOCK_BYTES):
                raise RequestError(f"{place.file} is truncated: it ends inside {name}")
            if place.dtype == "F64":
                with np.errstate(over="ignore"):
                    block = np.frombuffer(block, "<f8").astype("<f4").tobytes()
            largest = _largest_magnitude(block, "F32" if place.dtype == "F64" else place.dtype)
            if np.isnan(largest) or (np.isinf(largest) and not _MAY_BE_INFINITE.fullmatch(name)):
                raise RequestError(f"{short_repr(name, 200)} holds a value that is not finite")
            if dtype == "float16" and len(place.shape) > 1 and largest >= _FLOAT16_OVERFLOW:
                raise RequestError(
                    f"{short_repr(name, 200)} holds {largest:g}, which is too large for float16"
                )
            yield block


def _largest_magnitude(block: bytes, dtype: str) -> float:
    """Without its sign, a float's bits sort as its value does, and NaN sorts last of all."""
    if dtype == "F8_E4M3":
        return np.nan if (np.frombuffer(block, np.uint8) & 0x7F).max() == 0x7F else 0
    if dtype not in FLOAT_TYPES:
        return 0
    item_bytes = ITEM_BYTES[dtype]
    magnitudes = np.frombuffer(block, f"<u{item_bytes}") & ((1 << (8 * item_bytes - 1)) - 1)
    return float(as_floats(magnitudes.max(keepdims=True).view(np.uint8), FLOAT_TYPES[dtype])[0])
