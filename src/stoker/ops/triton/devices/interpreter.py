"""Runs the kernels without a GPU. Under TRITON_INTERPRET=1, Triton executes them with NumPy."""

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

    def __init__(self, processors: int = 0, tile_scale: int = 4) -> None:
        """The defaults give large tiles and no splits, since the cost here is per operation."""
        hardware = Hardware(GPUTarget("cuda", 120, 32), processors, 99 << 10, tile_scale)
        super().__init__(torch.device("cpu"), hardware)
        _patch_interpreter()
        _patch_bfloat16()

    def run(self, kernel: Kernel, grid: Grid, values: list[Any], warps: int, stages: int) -> None:
        builder = interpreter.interpreter_builder

        def begin_program(*place: int) -> None:
            self.pulse()  # one launch may take minutes here
            type(builder).set_grid_idx(builder, *place)

        builder.set_grid_idx = begin_program
        with warnings.catch_warnings(action="ignore"):  # a GPU overflows without a warning
            kernel.jit[grid](*values)


@functools.cache
def _patch_interpreter() -> None:
    """Patches the interpreter's bugs and its two largest overheads."""
    builder = interpreter.interpreter_builder
    splat = builder.create_splat
    patch_language = interpreter._patch_lang
    patched: set[str] = set()

    def splat_keeping_bools(kind: Any, scalar: Any) -> Any:
        """Keeps a comparison of scalars boolean. Triton would broadcast it as a number."""
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(kind, scalar)

    def patch_once(function: Callable[..., object]) -> SimpleNamespace:
        """Patches the language once for each module. Triton would do so at every call."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
            # Triton 3.6 calls int() on an array of one value, which NumPy 2.4 no longer allows.
            tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())
        return SimpleNamespace(restore=lambda: None)

    builder.create_splat = splat_keeping_bools
    interpreter._patch_lang = patch_once
    # The overflow check redoes all integer arithmetic in 64 bits, and only debug mode reads it.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


@functools.cache
def _patch_bfloat16() -> None:
    """Makes the interpreter convert and multiply bfloat16 as a GPU does.

    It holds bfloat16 as raw bits, which it would multiply as integers and round by truncation. The
    kernels only load, store, convert and take dot products of that type.
    """
    builder = interpreter.interpreter_builder
    plain_cast = builder.cast_impl
    plain_dot = builder.create_dot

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
