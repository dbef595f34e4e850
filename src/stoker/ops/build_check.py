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
from stoker.ops.rows import Floats, Part

SHAPE = MatrixShape(outputs=72, inputs=176)  # Both end in a part of a strip or of a span.
BATCHES = (53, 13, 1)  # the rows of several tall tiles, of one short tile, and of a decode
LAYOUTS = {
    "bf16": Layout.plain("bfloat16"),
    "int4": Layout.rounded("int4", SHAPE.inputs),
    "int6": Layout.rounded("int6", SHAPE.inputs),
    "int8": Layout.rounded("int8", SHAPE.inputs),
}
# A share of the largest result. Builds differ in whether they round activations, and to what.
TOLERANCE = 0.02
MAX_SECONDS = 20
PASSED = "passed"


def find_fault(kernels: Any, reference: Any) -> str | None:
    """Returns how one build's products are wrong, beside those of another, or None."""
    try:
        verdict = _run_apart(partial(_compare, kernels, reference))
    except OSError as error:
        return f"it could not be run ({error.strerror})"
    return None if verdict == PASSED else verdict


def _compare(kernels: Any, reference: Any) -> str:
    weights, x = np.split(_noise(SHAPE.outputs + BATCHES[0], SHAPE.inputs), [SHAPE.outputs])
    for name, layout in LAYOUTS.items():
        (want,) = _products(reference, layout, weights, [x])
        got, *fewer = _products(kernels, layout, weights, [x[-rows:] for rows in BATCHES])
        if not np.abs(got - want).max() <= TOLERANCE * np.abs(want).max():  # NaN fails too
            return f"a product in {name} is wrong"
        if not all(np.array_equal(each, got[-len(each) :]) for each in fewer):
            return f"a product in {name} depends on its batch"
    return PASSED


def _noise(rows: int, columns: int) -> NDArray[np.float32]:
    """Returns values without a pattern. `numpy.random` takes longer to import than the check."""
    values = np.sin(np.arange(1, rows * columns + 1, dtype=np.float64) ** 2)
    return values.astype(np.float32).reshape(rows, columns)


def _products(
    kernels: Any, layout: Layout, weights: NDArray[np.float32], batches: list[NDArray[np.float32]]
) -> list[NDArray[np.float32]]:
    pool = kernels.Pool(1)
    packer = Packer(kernels, pool, round_activations=True, squeeze=True)
    part = Part(layout, SHAPE.outputs, [Floats(weights.view(np.uint8), "float32")])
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
