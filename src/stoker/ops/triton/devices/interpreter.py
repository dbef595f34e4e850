"""Running the kernels without a GPU: under TRITON_INTERPRET=1, Triton runs them on NumPy."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from stoker.ops.triton.devices.base import Device, Grid
from stoker.ops.triton.kernel import Hardware, Kernel


class Interpreter(Device):
    name = "interpreted on the CPU"

    def __init__(self, processors: int = 0, stretch: int = 4) -> None:
        """It pays for each operation and hardly for its size, so it likes large tiles unsplit."""
        hardware = Hardware(GPUTarget("cuda", 120, 32), processors, 99 << 10, stretch)
        super().__init__(torch.device("cpu"), hardware)
        _mend_triton()
        _mend_bfloat16()

    def run(self, kernel: Kernel, grid: Grid, values: list[Any], warps: int, stages: int) -> None:
        builder = interpreter.interpreter_builder

        def begin_program(*place: int) -> None:
            self.pulse()  # one launch may take minutes here
            type(builder).set_grid_idx(builder, *place)

        builder.set_grid_idx = begin_program
        with warnings.catch_warnings(action="ignore"):  # a card overflows in silence
            kernel.jit[grid](*values)


@functools.cache
def _mend_triton() -> None:
    builder = interpreter.interpreter_builder
    splat, patch_language = builder.create_splat, interpreter._patch_lang
    patched: set[str] = set()

    def keep_truth(kind: Any, scalar: Any) -> Any:
        """It labels a comparison of scalars with their type, and so would spread it as numbers."""
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(kind, scalar)

    def patch_once(function: Callable[..., object]) -> SimpleNamespace:
        """It would search and patch the whole language at every call within a kernel."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
            # Triton 3.6 calls int() on an array of one value, which NumPy 2.4 no longer allows.
            tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())
        return SimpleNamespace(restore=lambda: None)

    builder.create_splat, interpreter._patch_lang = keep_truth, patch_once
    # It redoes all integer arithmetic in 64 bits, for a check that only its debug mode reads.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


@functools.cache
def _mend_bfloat16() -> None:
    """It holds bfloat16 as bits, which it multiplies as integers and rounds by cutting off.

    Kernels only load, store, convert and take products of that type.
    """
    builder = interpreter.interpreter_builder
    plain_cast, plain_dot = builder.cast_impl, builder.create_dot

    def widened(x: Any) -> Any:
        if x.dtype.scalar != tl.bfloat16:
            return x
        bits = x.data.view(np.uint16).astype(np.uint32) << 16
        return interpreter.TensorHandle(bits.view(np.float32), tl.float32)

    def cast(x: Any, kind: Any) -> Any:
        if kind.scalar != tl.bfloat16:
            return plain_cast(widened(x), kind)
        rounded = torch.from_numpy(x.data.astype(np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    builder.cast_impl = cast
    builder.create_dot = lambda a, b, *rest: plain_dot(widened(a), widened(b), *rest)
