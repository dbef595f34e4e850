"""A Triton kernel, and its variants: the specialisations of it that get compiled.

Triton's own dispatch specialises on the values of integers and the sizes of tensors, so a new batch
size could start a compilation in the middle of serving. Here, each parameter's annotation says what
a variant may depend on, so that a dry run finds every variant before the server starts.
"""

import inspect
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.errors import TritonError
from triton.language import tensor

from stoker.contract.errors import StartupError, size_text
from stoker.ops.triton.miscompiles import known_fault

# The annotations of a kernel's parameters. Modules of kernels use `from __future__ import
# annotations`, so that these aliases can be told apart by name.
Values = tensor  # a tensor or None; a variant knows whether all its rows are 16-byte aligned
Indices = tensor  # a tensor of any dtype, or None; no alignment is assumed
Size = tensor  # an integer that is fixed for a model; a variant knows whether 16 divides it
Count = tensor  # an integer that may change from step to step
Real = tensor  # an fp32 scalar

ALIGNMENT = 16
# A parameter `x_stride` receives x.stride(0), and `x_step` receives x.stride(1).
STRIDES = {"stride": 0, "step": 1}
TYPES = {
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.int8: "*i8",
    torch.uint8: "*u8",
}

F = TypeVar("F", bound=Callable[..., Any])


class Hardware(NamedTuple):
    """What launches and compilation need to know about a GPU."""

    target: GPUTarget
    processors: int  # streaming multiprocessors, or AMD's compute units
    shared_bytes: int  # the shared memory that one program may use
    tile_scale: int = 1  # multiplies both sides of a GEMM tile; above 1 only when interpreted

    @property
    def stages(self) -> int:
        """The depth of software pipelining. AMD's GPUs have no asynchronous copy to use more."""
        return 3 if self.target.backend == "cuda" else 2


def inline(function: F) -> F:
    """Decorates a device function, which kernels call."""
    return cast(F, triton.jit(function))


class Kernel:
    """Decorates a kernel, which is launched on a grid."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.name = function.__name__.lstrip("_")
        self.jit = triton.jit(function)
        parameters = inspect.signature(function).parameters
        self._kinds = {name: each.annotation for name, each in parameters.items()}
        self._strides = {
            f"{name}_{suffix}": (name, dimension)
            for name in parameters
            for suffix, dimension in STRIDES.items()
            if f"{name}_{suffix}" in parameters
        }
        self._given = [name for name in parameters if name not in self._strides]

    def bind(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> list[Any]:
        """Returns a value for every parameter, in order, with the strides filled in."""
        values = dict(zip(self._given, arguments, strict=False)) | named
        assert len(arguments) + len(named) == len(values) == len(self._given), self.name
        for name, (owner, dimension) in self._strides.items():
            values[name] = 0 if values[owner] is None else values[owner].stride(dimension)
        return [values[name] for name in self._kinds]

    def variant(self, values: list[Any], warps: int, stages: int) -> "Variant":
        return Variant(self, tuple(map(_trait, self._kinds.values(), values)), warps, stages)


class _Source(ASTSource):  # type: ignore[misc]
    """Lets one thread at a time parse a kernel: `ast.parse` is not safe in early Python 3.11."""

    _lock = threading.RLock()

    def hash(self) -> Any:
        with self._lock:
            return super().hash()

    def make_ir(self, *arguments: Any) -> Any:
        with self._lock:
            return super().make_ir(*arguments)


class Variant(NamedTuple):
    """All that the compiled code of a launch depends on."""

    kernel: Kernel
    traits: tuple[tuple[str, Any], ...]  # for each parameter, as `_trait` returns it
    warps: int
    stages: int

    @property
    def depends_on_model_width(self) -> bool:
        """Whether a tile holds one of the model's dimensions whole, and so may not fit a GPU.

        By convention, such a kernel calls that side of its tile `BLOCK`. Other tiles fit every GPU.
        """
        return "BLOCK" in self.kernel.jit.arg_names

    def compile(self, hardware: Hardware) -> CompiledKernel:
        """Returns the most deeply pipelined form that fits the GPU and is not miscompiled.

        This needs no GPU. Triton keeps the result on disk.
        """
        signature = {}
        constants = {}
        hints = {}
        for index, (kind, detail) in enumerate(self.traits):
            name = self.kernel.jit.arg_names[index]
            signature[name] = kind
            if kind == "constexpr":
                constants[name] = detail
            elif detail:
                hints[index,] = [["tt.divisibility", ALIGNMENT]]
        source = _Source(self.kernel.jit, signature, constants, hints)
        stages = self.stages
        while True:
            options = {"num_warps": self.warps, "num_stages": stages, "enable_fp_fusion": True}
            try:
                compiled = triton.compile(source, hardware.target, options)
            except (
                TritonError,
                RuntimeError,
            ) as error:  # Triton's message does not name the variant
                cause = " ".join(str(error).split())
                raise StartupError(
                    f"Triton {triton.__version__} cannot compile {self} for this GPU: {cause}"
                ) from error
            needed = compiled.metadata.shared
            if needed > hardware.shared_bytes:
                if stages == 1:
                    raise StartupError(
                        f"this model's shape is too wide for this GPU: {self} needs "
                        f"{size_text(needed)} of shared memory, and there is "
                        f"{size_text(hardware.shared_bytes)}"
                    )
                stages -= 1  # a shallower pipeline takes less shared memory
            elif fault := known_fault(compiled):
                if stages == 1:
                    raise StartupError(
                        f"Triton {triton.__version__} miscompiles {self} for this GPU: {fault}; "
                        "Triton 3.9 and later do not"
                    )
                stages = 1
            else:
                return compiled

    def __str__(self) -> str:
        named = zip(self.kernel.jit.arg_names, self.traits, strict=True)
        constants = [f"{name}={value}" for name, (_, value) in named if name.isupper()]
        return f"{self.kernel.name}({', '.join(constants)})"


def _trait(kind: str, value: Any) -> tuple[str, Any]:
    """Returns ("constexpr", the value), or else Triton's type and whether the value is aligned."""
    if kind == "constexpr" or value is None:
        return "constexpr", value
    if kind == "Real":
        return "fp32", False
    if kind in ("Size", "Count"):
        integer_type = "i32" if abs(value) < 2**31 else "i64"
        return integer_type, kind == "Size" and value % ALIGNMENT == 0
    # Allocations are aligned. Counting the strides makes every slice of rows the same variant.
    offsets = value.storage_offset(), *value.stride()[:-1]
    aligned = kind == "Values" and all(each * value.itemsize % ALIGNMENT == 0 for each in offsets)
    return TYPES[value.dtype], aligned
