"""Rounds weights that are stored as floats to FP8, for `--quantization fp8`."""

import functools
import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from stoker.contract.settings import DTYPE_BYTES
from stoker.ops.layouts import SPAN, Layout, padded
from stoker.ops.rows import Floats, Levels, as_floats, fp8_values

_GROUP = 128  # inputs that share a scale, as in checkpoints of FP8 blocks
_LARGEST = 448.0  # of e4m3
_WEIGHTS_PER_RUN = 1 << 23
_WEIGHTS_PER_BAND = 1 << 17  # So many pass through all the steps while they are in the L2 cache.
_MOST_THREADS = 8  # Each needs the GIL between two steps, so more would mostly wait.


def fp8_layout(inputs: int) -> Layout:
    return Layout("float8", 8, min(_GROUP, padded(inputs, SPAN)), "float32")


def round_to_fp8(rows: Floats, layout: Layout) -> Iterator[Levels]:
    """Scales each group's largest weight to 448, and takes the nearest FP8 value of each."""
    inputs = rows.data.shape[1] // DTYPE_BYTES[rows.dtype]
    rows_per_run = padded(max(1, _WEIGHTS_PER_RUN // inputs))
    for first in range(0, rows.rows, rows_per_run):
        run = rows._replace(data=rows.data[first : first + rows_per_run])
        yield _round_run(run, inputs, layout.group)


def _round_run(rows: Floats, inputs: int, group: int) -> Levels:
    """Threads share out the bands of rows, as NumPy works without the GIL."""
    from concurrent.futures import ThreadPoolExecutor  # Other starts have no need of it.

    width = padded(inputs, group)
    levels = np.empty((rows.rows, width), np.uint8)
    scales = np.empty((rows.rows, width // group), np.float32)
    rows_per_band = max(1, _WEIGHTS_PER_BAND // inputs)

    def round_band(first: int) -> None:
        band = slice(first, first + rows_per_band)
        values = as_floats(rows.data[band], rows.dtype)
        if width > inputs:
            values = np.pad(values, ((0, 0), (0, width - inputs)))
        _round_groups(values.reshape(-1, group), levels[band].reshape(-1), scales[band].reshape(-1))

    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1), "stoker-rounding") as threads:
        list(threads.map(round_band, range(0, rows.rows, rows_per_band)))
    return Levels(
        levels.reshape(-1),
        row_bits=np.arange(rows.rows) * 8 * width,
        input_bits=np.arange(inputs) * 8,
        signed=False,
        scales=scales,
        zeros=None,
    )


def _round_groups(
    groups: NDArray[np.float32], levels: NDArray[np.uint8], scales: NDArray[np.float32]
) -> None:
    """Fills the flat `levels` and `scales`, and overwrites `groups`, which is [groups, inputs]."""
    # Magnitudes sort as their bits do, and this finds the largest four times as fast as `max`.
    sizes = np.abs(groups).reshape(-1).view(np.int32)
    largest = np.maximum.reduceat(sizes, np.arange(0, groups.size, groups.shape[1]))
    np.maximum(largest.view(np.float32) / _LARGEST, np.finfo(np.float32).tiny, out=scales)
    groups /= scales[:, None]
    upper_halves = groups.reshape(-1).view("<u2")[1::2]
    _nearest_levels().take(upper_halves, out=levels, mode="wrap")  # "raise" would copy `levels`.


@functools.cache
def _nearest_levels() -> NDArray[np.uint8]:
    """Returns the FP8 for each upper half of an fp32.

    The lower half could only break a tie, and a tie goes away from zero just as it would then.
    """
    sizes = fp8_values(np.arange(127, dtype=np.uint8))
    halves = (np.arange(1 << 15, dtype=np.uint32) << 16).view(np.float32)
    positive = np.searchsorted((sizes[:-1] + sizes[1:]) / 2, halves, side="right").astype(np.uint8)
    return np.concatenate([positive, positive | 0x80])
