"""The backends under test. `ops` has every dtype, and `plain_ops` only float32."""

import pytest

from stoker.ops.native import NativeOps, instruction_sets
from support.kernels.comparison import DTYPES, NUM_THREADS, build_kernels
from support.kernels.emulation import EMULATED
from support.kernels.triton_backend import triton_ops

BACKENDS = [
    *instruction_sets(),
    *(pytest.param(build, marks=pytest.mark.full) for build in EMULATED),
    pytest.param("triton", marks=[pytest.mark.full, pytest.mark.gpu]),
]


def make_ops(backend, dtype):
    if backend == "triton":
        return triton_ops(dtype)
    return NativeOps(dtype, NUM_THREADS, build_kernels(backend))


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The name of each build of the C++ kernels, and then "triton"."""
    return request.param


@pytest.fixture(params=DTYPES)
def ops(request, backend):
    return make_ops(backend, request.param)


@pytest.fixture
def plain_ops(backend):
    return make_ops(backend, "float32")
