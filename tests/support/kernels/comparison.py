"""Runs one case on a backend and on its torch reference, with guard zones around the outputs."""

import itertools
import math

import numpy as np
import pytest
import torch

from stoker.ops.builds import instruction_sets, load_kernels, rounds_to_bfloat16
from stoker.ops.layouts import Layout, MatrixShape
from stoker.ops.rows import Floats, Part
from stoker.ops.torch import TorchOps
from support.kernels.emulation import EMULATED, ONLY_BUILD, emulated_kernels

DTYPES = ["float32", "bfloat16", "float16"]
# `make test` takes the best build, AVX2 and the portable one, and leaves those between for later.
QUICK_BUILDS = {*instruction_sets()[:1], "avx2", "portable"}
BUILDS = [
    each if each in QUICK_BUILDS else pytest.param(each, marks=pytest.mark.full)
    for each in (*instruction_sets(), *EMULATED)
]
if ONLY_BUILD:
    BUILDS = [ONLY_BUILD]
GUARD = 12345.0
NUM_THREADS = 3  # divides few sizes evenly


def build_kernels(build):
    return emulated_kernels(build) if build in EMULATED else load_kernels(build)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def put(ops, values, dtype="float32"):
    """A table becomes a column slice of a wider buffer, as it often is in a model."""
    values = np.asarray(values, dtype)
    if values.ndim == 2 and dtype == "float32":
        buffer = ops.buffer((len(values), values.shape[1] + 3))[:, 1:-2]
    else:
        buffer = ops.buffer(values.shape, dtype)
    ops.write(buffer, values)
    return buffer


class Guarded:
    def __init__(self, ops, initial):
        self.whole = put(ops, np.pad(initial, [(1, 1), (17, 17)], constant_values=GUARD))
        self.out = self.whole[1:-1, 17:-17]

    def result(self):
        whole = np.array(self.whole.tolist(), np.float32)
        inside = whole[1:-1, 17:-17].copy()
        whole[1:-1, 17:-17] = GUARD
        assert (whole == GUARD).all(), "a kernel wrote outside its output"
        return inside


def stored_bytes(values, dtype):
    return torch.tensor(values).to(getattr(torch, dtype)).view(torch.uint8).numpy()


def matrix(ops, weights, *, gated=False, stored="float32", layout=None):
    """`weights` is [experts, rows, inputs]. Each half is packed in two uneven runs."""
    experts, rows, inputs = weights.shape
    outputs = rows // (1 + gated)
    cuts = list(itertools.pairwise(sorted({0, outputs // 3, outputs, rows - outputs // 2, rows})))
    runs = [[Floats(stored_bytes(each[a:b], stored), stored) for a, b in cuts] for each in weights]
    parts = [[Part(layout or Layout.plain(ops.dtype), outputs, each)] for each in runs]
    return ops.matrix(MatrixShape(outputs, inputs, experts, gated), parts)


def agree(ops, case, *, products=True):
    got, want = case(ops), case(TorchOps(ops.dtype, 1))
    # Dot-product instructions round activations to bfloat16; everything else is fp32 arithmetic.
    is_rounded = ops.dtype == "bfloat16" and rounds_to_bfloat16(getattr(ops, "instruction_set", ""))
    bound = 1e-2 if products and is_rounded else 1e-5
    if products and ops.description.startswith("triton"):  # tensor cores round to the dtype
        bound = {"bfloat16": 2e-2, "float16": 2e-3, "float32": 1e-5}[ops.dtype]
    np.testing.assert_allclose(got, want, rtol=0, atol=bound * max(1.0, np.abs(want).max()))


def weights_with_outliers(*shape):
    """Bell-shaped, with a few values that no window of exponents holds with the rest."""
    weights = normal(*shape) / math.sqrt(shape[-1])
    flat = weights.reshape(-1)
    flat[::1999], flat[7::4001], flat[3::9001] = 0, -1e-12, -40
    return weights
