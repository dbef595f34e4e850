"""Rounds weights that are stored as floats to FP8, for `--quantization fp8`."""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from stoker.contract.settings import DTYPE_BYTES
from stoker.ops.layouts import SPAN, Layout, padded
from stoker.ops.rows import Floats, Levels, as_floats, fp8_values

GROUP = 128  # inputs that share a scale, as in checkpoints of FP8 blocks
LARGEST = 448.0  # of e4m3
_WEIGHTS_PER_RUN = 1 << 23
_WEIGHTS_PER_BAND = 1 << 16  # So many pass through all the steps while they are in the L2 cache.


def fp8_layout(inputs: int) -> Layout:
    return Layout("float8", 8, min(GROUP, padded(inputs, SPAN)), "float32")


def round_to_fp8(rows: Floats, layout: Layout) -> Iterator[Levels]:
    """Scales each group's largest weight to 448, and takes the nearest FP8 value of each."""
    inputs = rows.data.shape[1] // DTYPE_BYTES[rows.dtype]
    rows_per_run = padded(max(1, _WEIGHTS_PER_RUN // inputs))
    rows_per_band = max(1, _WEIGHTS_PER_BAND // inputs)
    width = padded(inputs, layout.group)
    for first in range(0, rows.rows, rows_per_run):
        data = rows.data[first : first + rows_per_run]
        levels = np.empty((len(data), width), np.uint8)
        scales = np.empty((len(data), width // layout.group), np.float32)
        for row in range(0, len(data), rows_per_band):
            band = slice(row, row + rows_per_band)
            values = as_floats(data[band], rows.dtype)
            if width > inputs:
                values = np.pad(values, ((0, 0), (0, width - inputs)))
            _round_band(values, levels[band], scales[band])
        yield Levels(
            levels.reshape(-1),
            row_bits=np.arange(len(data)) * 8 * width,
            input_bits=np.arange(inputs) * 8,
            signed=False,
            scales=scales,
            zeros=None,
        )


def _round_band(
    values: NDArray[np.float32], levels: NDArray[np.uint8], scales: NDArray[np.float32]
) -> None:
    """Fills `levels` and `scales`, and overwrites `values`."""
    groups = values.reshape(*scales.shape, -1)
    np.maximum(np.abs(groups).max(axis=2) / LARGEST, np.finfo(np.float32).tiny, out=scales)
    groups /= scales[..., None]
    _nearest_levels().take(values.view("<u2")[:, 1::2], out=levels, mode="clip")


@functools.cache
def _nearest_levels() -> NDArray[np.uint8]:
    """Returns the FP8 for each upper half of an fp32.

    The lower half could only break a tie, and a tie goes away from zero just as it would then.
    """
    sizes = fp8_values(np.arange(127, dtype=np.uint8))
    halves = (np.arange(1 << 15, dtype=np.uint32) << 16).view(np.float32)
    positive = np.searchsorted((sizes[:-1] + sizes[1:]) / 2, halves, side="right").astype(np.uint8)
    return np.concatenate([positive, positive | 0x80])
