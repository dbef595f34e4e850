"""The quick check of a build of the C++ kernels that has never run on hardware.

What sets one instruction set apart from the next is in its matrix products, so a few small ones are
compared. They run in a forked process, whose death by an illegal instruction harms nothing.
"""

import contextlib
import faulthandler
import os
import resource
import signal
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from stoker.ops.layouts import Layout, MatrixShape
from stoker.ops.packing import Packer
from stoker.ops.rows import Floats, Levels, Part

# It ends in a part of a strip and of a span. Its panels are whole, or it would not be squeezed.
SHAPE = MatrixShape(outputs=80, inputs=176)
BATCHES = (53, 13, 1)  # the rows of several tall tiles, of one short tile, and of a decode
SQUEEZED = "squeezed bf16"
# Each takes its own path through AMX or i8mm.
LAYOUTS = {
    "bf16": Layout.plain("bfloat16"),
    SQUEEZED: Layout.plain("bfloat16"),
    "fp8": Layout("float8", bits=8, group=64),
    "int4": Layout.rounded("int4", SHAPE.inputs),
    "int6": Layout.rounded("int6", SHAPE.inputs),
    "int8": Layout.rounded("int8", SHAPE.inputs),
}
# A share of the largest result. Builds differ in whether they round activations, and to what.
TOLERANCE = 0.02
MAX_SECONDS = 20
PASSED = "passed"


class _RoundingPacker(Packer):
    """Gives a dense FP8 matrix the kernel of experts, which is the one that uses AMX."""

    def _may_round(self, shape: MatrixShape, kind: str) -> bool:
        return True


def find_fault(kernels: Any, reference: Any) -> str | None:
    """Returns how one build's products are wrong, beside those of another, or None."""
    try:
        verdict = _run_apart(partial(_compare, kernels, reference))
    except OSError as error:
        return f"it could not be run ({error.strerror})"
    return None if verdict == PASSED else verdict


def _compare(kernels: Any, reference: Any) -> str:
    weights, x = np.split(_noise(SHAPE.outputs + BATCHES[0], SHAPE.inputs), [SHAPE.outputs])
    for name in LAYOUTS:
        (want,) = _products(reference, name, weights, [x])
        got, *fewer = _products(kernels, name, weights, [x[-rows:] for rows in BATCHES])
        if not np.abs(got - want).max() <= TOLERANCE * np.abs(want).max():  # NaN fails too
            return f"a product in {name} is wrong"
        if not all(np.array_equal(each, got[-len(each) :]) for each in fewer):
            return f"a product in {name} depends on its batch"
    return PASSED


def _noise(rows: int, columns: int) -> NDArray[np.float32]:
    """Returns values without a pattern. `numpy.random` takes longer to import than the check."""
    values = np.sin(np.arange(1, rows * columns + 1, dtype=np.float64) ** 2)
    return values.astype(np.float32).reshape(rows, columns)


def _rows(layout: Layout, weights: NDArray[np.float32]) -> Floats | Levels:
    """The kernels round floats to any layout but FP8, whose levels are made up from them here."""
    if layout.kind != "float8":
        return Floats(weights.view(np.uint8), "float32")
    levels = (np.abs(weights) * 126).astype(np.uint8)  # 127 would be NaN.
    levels[weights < 0] |= 0x80
    row_bits = np.arange(SHAPE.outputs) * 8 * SHAPE.inputs
    input_bits = np.arange(SHAPE.inputs) * 8
    scales = 2 + weights[:, :: layout.group]
    return Levels(levels.ravel(), row_bits, input_bits, signed=False, scales=scales, zeros=None)


def _products(
    kernels: Any, name: str, weights: NDArray[np.float32], batches: list[NDArray[np.float32]]
) -> list[NDArray[np.float32]]:
    pool = kernels.Pool(1)
    packer = _RoundingPacker(kernels, pool, round_activations=True, squeeze=name == SQUEEZED)
    part = Part(LAYOUTS[name], SHAPE.outputs, [_rows(LAYOUTS[name], weights)])
    matrix = packer.assemble(SHAPE, packer.pack(SHAPE, [[part]]))
    glu = kernels.Glu(kernels.GluActivation["silu"], np.inf, 1, 0)  # unused without a gate
    results = [np.zeros((len(x), SHAPE.outputs), np.float32) for x in batches]
    for out, x in zip(results, batches, strict=True):
        kernels.linear(out, x, matrix, None, 1, False, glu, None).run(pool)
    return results


def _run_apart(work: Callable[[], str]) -> str:
    """Returns what `work` returns in a forked process, or else how that process ended."""
    reader, writer = os.pipe()
    with os.fdopen(reader) as verdicts:
        try:
            with warnings.catch_warnings():
                # Python warns of forking beside other threads, whose locks the child never takes.
                warnings.simplefilter("ignore", DeprecationWarning)
                child = os.fork()
            if child == 0:
                _report(work, writer)
        finally:
            os.close(writer)
        verdict = verdicts.read()
    status = 0
    with contextlib.suppress(ChildProcessError):  # There is no status if SIGCHLD is ignored.
        status = os.waitpid(child, 0)[1]
    if os.WIFSIGNALED(status):
        number = os.WTERMSIG(status)
        return "it hung" if number == signal.SIGALRM else f"it crashed ({signal.strsignal(number)})"
    return verdict or "it crashed"


def _report(work: Callable[[], str], writer: int) -> NoReturn:
    """Runs in the child, which must leave no traceback or core file, and must not hang."""
    try:
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        signal.alarm(MAX_SECONDS)
        os.write(writer, work().encode())
    except Exception as error:
        os.write(writer, f"it raised {error!r}".encode())
    finally:
        os._exit(0)
