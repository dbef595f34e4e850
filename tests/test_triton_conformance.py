"""The whole conformance suite again, with the Triton backend in the place of a kernel build."""

import inspect

import pytest

import test_formats
import test_hybrid_ops
import test_ops
import test_shared_context
from devices import ON_GPU, TRITON_DTYPES, triton_ops
from test_formats import exl3_vectors  # noqa: F401

pytestmark = [pytest.mark.full, pytest.mark.gpu]

# Besides those that ask for a build's `kernels`, these are about the native backend's own ways.
NATIVE_ONLY = {
    "test_a_tape_replays_with_any_row_count_and_stops_for_host_calls",
    "test_arrays_are_never_copied_behind_a_tapes_back",
    "test_pages_beyond_4_gib",  # these two map NumPy arrays; test_triton_kernels.py has its own
    "test_states_beyond_4_gib",
}
if not ON_GPU:  # its 2,200 rows take many minutes; test_triton_kernels.py has levels and waves
    NATIVE_ONLY.add("test_select_tokens_in_several_scans_and_waves")


def applies(name, function):
    fixtures = {*inspect.signature(function).parameters}
    return name not in NATIVE_ONLY and "kernels" not in fixtures and {"ops", "plain_ops"} & fixtures


globals().update(
    (name, function)
    for module in (test_ops, test_hybrid_ops, test_formats, test_shared_context)
    for name, function in vars(module).items()
    if name.startswith("test_") and applies(name, function)
)


@pytest.fixture(params=TRITON_DTYPES)
def ops(request):
    return triton_ops(request.param)


@pytest.fixture
def plain_ops():
    return triton_ops("float32")
