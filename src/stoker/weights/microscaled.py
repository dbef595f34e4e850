"""NVFP4, MXFP4 and MXFP8: small floats, with a scale of one byte for each 16 or 32 inputs.

A byte holds two 4-bit levels, the first in its low half. The scales of the MX formats are powers of
two. Those of NVFP4 are FP8 values, which one global scale of the module multiplies.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.contract.errors import StartupError
from stoker.ops.layouts import SPAN, Layout, padded
from stoker.ops.rows import Levels, fp8_values
from stoker.weights.formats import Expected, Stored, StoredWeight
from stoker.weights.schemes import MX_GROUP, Scheme

EXPONENT_TYPES = ("U8", "F8_E8M0")
_SCALES_PER_RUN = 1 << 21  # So many are held as fp32 at a time.
_E4M3_VALUES = fp8_values(np.arange(256, dtype=np.uint8))
# These describe activations, which get scales of their own as they arrive, or repeat the shape.
_UNUSED_SUFFIXES = ("input_scale", "input_global_scale", "activation_scale", "weight_shape")


class _Names(NamedTuple):
    levels: str
    scales: str
    global_scale: str


class Microscaled(StoredWeight):
    """One module's weight, or a stack of experts' weights, whose rows then count as one run."""

    layout: Layout

    def __init__(self, stored: Stored, name: str, shape: tuple[int, ...], scheme: Scheme) -> None:
        """`name` and `shape` are those of the weight as floats, with its inputs last."""
        self._stored = stored
        self._format = scheme.format
        self._rows, self._inputs = shape[-2:]
        self._num_rows = math.prod(shape[:-1])
        self._row_bytes = -(-self._inputs * scheme.bits // 8)
        self._num_groups = -(-self._inputs // scheme.group)
        self._names = names = _find_names(stored, name, scheme)
        self.layout = _layout(scheme, self._inputs)

        levels_shape = (*shape[:-1], self._row_bytes)
        scales_shape = (*shape[:-1], self._num_groups)
        if names.levels.endswith("_blocks"):
            levels_shape = (*scales_shape, MX_GROUP // 2)
        # ModelOpt packs gpt-oss's experts along their inputs, and then transposes both tensors.
        scales = stored.get(names.scales)
        transposed_scales = (shape[0], self._num_groups, self._rows)
        self._is_transposed = bool(
            len(shape) == 3 and scales and scales.shape == transposed_scales != scales_shape
        )
        if self._is_transposed:
            levels_shape = shape[0], self._row_bytes, self._rows
            scales_shape = transposed_scales

        is_nvfp4 = scheme.format == "nvfp4"
        self.expected = {
            names.levels: Expected(levels_shape, ("U8",) if scheme.bits == 4 else ("F8_E4M3",)),
            names.scales: Expected(scales_shape, ("F8_E4M3",) if is_nvfp4 else EXPONENT_TYPES),
        }
        if is_nvfp4:
            self.expected[names.global_scale] = self._expected_global_scale(shape)
        stem = _stem(name)
        self.ignored = tuple(stem + suffix for suffix in _UNUSED_SUFFIXES)

    def _expected_global_scale(self, shape: tuple[int, ...]) -> Expected:
        """A stack has one in all, or one for each expert, or one for each half of an expert."""
        counts = (1, shape[0], 2 * shape[0]) if len(shape) == 3 else (1,)
        tensor = self._stored.get(self._names.global_scale)
        fits = tensor is not None and math.prod(tensor.shape) in counts
        return Expected(tensor.shape if tensor and fits else (), ("F32", "BF16", "F16"))

    def read(self, first: int, count: int) -> Iterator[Levels]:
        return self.read_spaced(first, count, 1)

    def read_spaced(self, first: int, count: int, step: int) -> Iterator[Levels]:
        rows_per_run = padded(max(1, _SCALES_PER_RUN // self._num_groups))
        wanted = range(first, first + count * step, step)
        for done in range(0, count, rows_per_run):
            yield self._read_run(wanted[done : done + rows_per_run])

    def _read_run(self, rows: range) -> Levels:
        levels = self._stored[self._names.levels]
        scales = self._stored[self._names.scales]
        places = np.arange(len(rows)) * rows.step
        input_bits = np.arange(self._inputs) * self.layout.bits
        if self._is_transposed:
            expert, first = divmod(rows.start, self._rows)
            data = levels.rows(expert * self._row_bytes, self._row_bytes, self._rows)
            row_bits = 8 * (first + places)
            input_bits = input_bits // 8 * 8 * self._rows + input_bits % 8
            by_group = scales.rows(expert * self._num_groups, self._num_groups, self._rows)
            codes = np.ascontiguousarray(by_group.T[first + places])
        else:
            span = rows[-1] + 1 - rows.start
            data = levels.rows(rows.start, span, self._row_bytes)
            row_bits = 8 * self._row_bytes * places
            codes = scales.rows(rows.start, span, self._num_groups)[:: rows.step]
        is_nvfp4 = self._format == "nvfp4"
        if (codes | 0x80 if is_nvfp4 else codes).max() == 0xFF:
            raise StartupError(f"{self._names.scales} holds a scale that is NaN")
        return Levels(
            data.reshape(-1),
            row_bits=row_bits,
            input_bits=input_bits,
            signed=False,
            scales=_E4M3_VALUES.take(codes) if is_nvfp4 else _powers_of_two(codes),
            zeros=None,
            super_scales=self._global_scales(rows.start + places) if is_nvfp4 else None,
        )

    def _global_scales(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """Returns [rows, 1]. ModelOpt stores the factor, and compressed-tensors its reciprocal."""
        name = self._names.global_scale
        factors = self._stored[name].array().reshape(-1)
        if name.endswith("global_scale"):
            with np.errstate(divide="ignore", over="ignore"):
                factors = 1 / factors
        if not np.isfinite(factors).all():
            raise StartupError(f"{name} does not give a finite scale")
        return np.asarray(factors[rows * len(factors) // self._num_rows, None], np.float32)


def is_microscaled_stack(stored: Stored, name: str) -> bool:
    """Returns whether a stack of experts is stored in 4-bit floats or in MXFP8."""
    stem = _stem(name)
    # Each of these formats, and no other, has unsigned bytes for its levels or for its scales.
    names = name, f"{stem}blocks", f"{stem}weight_packed", f"{stem}weight_scale"
    return any(each in stored and stored[each].dtype in ("U8", "F8_E8M0") for each in names)


def _stem(name: str) -> str:
    """Returns how the names of a weight's tensors begin. A stack is a parameter, and no module."""
    return name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"


def _find_names(stored: Stored, name: str, scheme: Scheme) -> _Names:
    """Each tensor has the name under which it is stored, or else the one that its maker gives."""
    stem = _stem(name)
    if f"{stem}blocks" in stored:  # as OpenAI stores gpt-oss
        return _Names(f"{stem}blocks", f"{stem}scales", "")

    def first_stored(*names: str) -> str:
        return next((each for each in names if each in stored), names[0])

    levels = [name, f"{stem}weight_packed"]
    global_scales = [f"{stem}weight_scale_2", f"{stem}weight_global_scale"]
    if scheme.method in ("compressed-tensors", "auto-round"):  # They use the second names.
        global_scales.reverse()
        if scheme.bits == 4:
            levels.reverse()
    return _Names(
        levels=first_stored(*levels),
        scales=first_stored(f"{stem}weight_scale", f"{stem}weight_scale_inv"),
        global_scale=first_stored(*global_scales),
    )


def _layout(scheme: Scheme, inputs: int) -> Layout:
    if scheme.format == "mxfp8":  # The FP8 kernels take floats, and bf16 has every such scale.
        return Layout("float8", 8, scheme.group, "bfloat16")
    if scheme.format == "mxfp4":
        return Layout("fp4", 4, scheme.group, "e8m0")
    whole_row = padded(inputs, max(SPAN, scheme.group))
    return Layout("fp4", 4, scheme.group, "e4m3", super_group=whole_row, super_dtype="float32")


def _powers_of_two(codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Returns 2 ** (code - 127). A code is the exponent of an fp32, but 0 gives a subnormal one."""
    bits = np.left_shift(codes, 23, dtype=np.uint32, order="C")
    return np.asarray(np.maximum(bits, 1 << 22, out=bits).view(np.float32))
