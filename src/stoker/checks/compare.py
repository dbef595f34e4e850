"""Compares a backend's results with the reference's, and with its own from another run."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.checks.cases.calls import Call, TracedCache, TracedMatrix
from stoker.checks.cases.case import CACHE_WRITERS, Case, Inputs
from stoker.checks.cases.integer_cache import holds_integers
from stoker.checks.cases.weights import random_experts
from stoker.checks.runner import Outcome, Placed, Runner, Weights
from stoker.ops.backend import Backend
from stoker.ops.builds import has_integer_trellis, rounds_to_bfloat16
from stoker.ops.layouts import INTEGER_PRODUCTS
from stoker.ops.native import NativeOps

WRONG = 1.0  # the error of a wrong integer or NaN, and the most that is reported
OUTLIER_ALLOWANCE = 10  # one element may be off by this many times the tolerance

# Each tolerance is about three times the error that sound kernels show.
EXACT_TOLERANCE = 1e-4  # fp32 arithmetic, in another order
ROUNDING_TOLERANCES = {"float32": 0.0, "float16": 1e-3, "bfloat16": 8e-3, "int8": 2e-2, "fp8": 2e-2}
INTEGER_ATTENTION_TOLERANCE = 2e-3  # over a cache of 16-bit integers
TRELLIS_TWIN_TOLERANCE = 5e-4  # a value near a boundary may be rounded the other way
ROUNDING_OPS = {
    "linear",
    "linear_pair",
    "moe",
    "attention",
    "encoder_attention",
    "sparse_attention",
    "latent_attention",
    "indexed_attention",
    "delta_rule",
    "selective_scan",
}


class Comparison(NamedTuple):
    """The result of one case."""

    error: float
    tolerance: float
    is_repeatable: bool  # whether every replay gave the same bits
    inputs: Inputs
    placed: Placed  # on the backend, ready to run again

    @property
    def fault(self) -> str | None:
        """Says how the op failed, in words that follow its name. It is None if the op passed."""
        if self.error > self.tolerance:
            allowed = f"{self.tolerance:g} is allowed"
            return f"differs from its reference by {self.error:.2g}, where {allowed}"
        return None if self.is_repeatable else "gives other bits when it runs again"


class Comparer:
    """Runs cases on a backend and on a reference, and `replays` more times on the backend."""

    def __init__(self, backend: Runner, reference: Runner, replays: int) -> None:
        self.backend = backend
        self._reference = reference
        self._replays = replays
        self._weights: Weights = {}

    def compare(self, case: Case) -> Comparison:
        call = case.call
        backend = self.backend
        reference = self._reference
        weights = {
            matrix: self._weights.get(matrix) or random_experts(matrix)
            for matrix in call.arguments_of(TracedMatrix)
        }
        self._load(weights)
        inputs = case.make_inputs(backend.ops.dtype)
        placed = backend.place_for(case, inputs)
        got = backend.run(call, placed, inputs)
        is_repeatable = all(
            _have_same_bits(got, backend.run(call, placed, inputs)) for _ in range(self._replays)
        )
        want = reference.run(call, reference.place_for(case, inputs), inputs)
        error = max(_error(*pair) for pair in zip(got, want, strict=True))
        return Comparison(
            error=error,
            tolerance=tolerance(backend.ops, call, reference),
            is_repeatable=is_repeatable,
            inputs=inputs,
            placed=placed,
        )

    def _load(self, weights: Weights) -> None:
        self._weights = weights
        self.backend.load(weights)
        self._reference.load(weights)


def rounds_trellis(ops: Backend) -> bool:
    """Returns whether a backend multiplies EXL3's experts as integers."""
    is_x86 = isinstance(ops, NativeOps) and has_integer_trellis(ops.instruction_set)
    return is_x86 and ops.dtype == "bfloat16"


def tolerance(ops: Backend, call: Call, reference: Runner) -> float:
    """Returns the largest error that the roundings in this call explain."""
    if call.op in CACHE_WRITERS:  # a value near a boundary may be rounded the other way
        (cache,) = call.arguments_of(TracedCache)
        return max(EXACT_TOLERANCE, ROUNDING_TOLERANCES["fp8" if cache.fp8 else ops.dtype])
    if call.op not in ROUNDING_OPS:
        return EXACT_TOLERANCE
    matrices = call.arguments_of(TracedMatrix)
    rounding = ROUNDING_TOLERANCES[_operand_type(ops, matrices)]
    if rounds_trellis(ops) and any(matrix.has_trellis_experts for matrix in matrices):
        has_twin = reference.rounds_trellis and all(each.kinds == {"trellis"} for each in matrices)
        left = TRELLIS_TWIN_TOLERANCE if has_twin else ROUNDING_TOLERANCES["bfloat16"]
        rounding = max(rounding, left)
    # A gate multiplies two rounded sums, and a softmax magnifies the rounding of its scores.
    if any(matrix.shape.gated for matrix in matrices) or call.op.endswith("attention"):
        rounding *= 2
    if any(holds_integers(cache, ops) for cache in call.arguments_of(TracedCache)):
        rounding = max(rounding, INTEGER_ATTENTION_TOLERANCE)
    return max(EXACT_TOLERANCE, rounding)


def _operand_type(ops: Backend, matrices: list[TracedMatrix]) -> str:
    """Returns the coarsest type that the backend rounds activations to in this product."""
    if not isinstance(ops, NativeOps):
        return ops.dtype
    if ops.dtype != "float32" and any(matrix.kinds & INTEGER_PRODUCTS for matrix in matrices):
        return "int8"
    is_rounded = ops.dtype == "bfloat16" and rounds_to_bfloat16(ops.instruction_set)
    return "bfloat16" if is_rounded else "float32"


def _error(got: Outcome, want: Outcome) -> float:
    """Returns the relative RMS error of the elements that either side changed.

    One bad element among millions would vanish in that. So each element's own relative error counts
    too, divided by `OUTLIER_ALLOWANCE`.
    """
    if np.array_equal(got.after, want.after):
        return 0.0
    if got.after.shape != want.after.shape or want.after.dtype.kind != "f":
        return WRONG
    got_values = got.after
    want_values = want.after
    if want.before is not None:
        changed = (got_values != want.before) | (want_values != want.before)
        got_values = got_values[changed]
        want_values = want_values[changed]
    finite = np.isfinite(want_values)
    if not np.array_equal(got_values[~finite], want_values[~finite]):
        return WRONG
    with np.errstate(all="ignore"):
        sizes = np.abs(want_values[finite])
        differences = np.abs(got_values[finite] - want_values[finite])
        typical = _rms(sizes)
        overall = _rms(differences) / typical
        worst = (differences / (sizes + typical)).max() / OUTLIER_ALLOWANCE
    error = float(max(overall, worst))
    return error if error < WRONG else WRONG


def _rms(values: NDArray[Any]) -> Any:
    return np.sqrt(np.square(values).mean(dtype=np.float64)).astype(np.float32)


def _have_same_bits(first: list[Outcome], second: list[Outcome]) -> bool:
    return all(
        one.after.tobytes() == other.after.tobytes()
        for one, other in zip(first, second, strict=True)
    )
