"""What only the native backend has: tapes, and bfloat16 weights that are held in 12 bits."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from stoker.ops import packing
from stoker.ops.layouts import MatrixShape
from stoker.ops.native import NativeOps
from support.kernels import layouts
from support.kernels.comparison import matrix, normal, put, stored_bytes, weights_with_outliers


@pytest.mark.parametrize("kind", ["bell", "sparse", "wide"])
def test_bfloat16_is_squeezed_only_when_few_values_are_outliers(kernels, kind):
    weights = weights_with_outliers(64, 256)
    if kind == "sparse":
        weights[:, ::2] = 0
    if kind == "wide":
        weights *= np.exp2(8 * normal(64, 256))
    bf16, pool = kernels.Dtype.bfloat16, kernels.Pool(2)
    plain = kernels.Matrix(bf16, 64, 256, False)
    plain.place(np.zeros(plain.bytes, np.uint8))
    plain.fill(pool, 0, stored_bytes(weights, "bfloat16"), bf16, None, None)
    smaller = np.zeros(64 * 256 * 3 // 2, np.uint8)
    assert plain.squeeze_into(pool, smaller, False) == (kind == "bell")

    # The identity reads each weight back through the GEMM, in registers and through memory.
    ops, want = NativeOps("bfloat16", 2, kernels), torch.tensor(weights).bfloat16().float().T
    packed, out = matrix(ops, weights[None]), ops.buffer((256, 64))
    for size in (1, 256):
        for row in range(0, 256, size):
            ops.linear(out[row : row + size], np.eye(256, dtype="f4")[row : row + size], packed)
        np.testing.assert_allclose(out, want, rtol=0, atol=2**-38 * 40)


def test_a_backend_that_does_not_squeeze_keeps_16_bits(kernels):
    for squeeze, bits in [(True, 12), (False, 16)]:
        ops = NativeOps("bfloat16", 1, kernels, squeeze=squeeze)
        matrix(ops, weights_with_outliers(1, 64, 256))
        assert ops.packed_bytes == 64 * 256 * bits // 8


@pytest.mark.parametrize("outputs, inputs, gated", [(150, 531, False), (704, 2816, True)])
def test_a_matrix_in_one_stream_gives_the_bits_of_one_in_four(
    kernels, monkeypatch, outputs, inputs, gated
):
    weights = weights_with_outliers(1, outputs << gated, inputs)
    monkeypatch.setattr(packing, "MIN_STREAMED_BYTES", 0)

    def products(one_stream):
        monkeypatch.setattr(kernels, "prefers_one_stream", lambda: one_stream)
        ops = NativeOps("bfloat16", 3, kernels)
        packed = matrix(ops, weights, gated=gated)
        for rows in (1, 2, 5, 12, 13):
            out = ops.buffer((rows, outputs))
            ops.linear(out, normal(rows, inputs), packed)
            yield out

    np.testing.assert_array_equal(np.vstack([*products(True)]), np.vstack([*products(False)]))


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0", "MXFP4"])
def test_levels_in_one_stream_give_the_bits_of_levels_in_four(kernels, monkeypatch, name):
    shape = MatrixShape(150, 768, gated=True)
    monkeypatch.setattr(packing, "MIN_STREAMED_BYTES", 0)

    def products(one_stream):
        monkeypatch.setattr(kernels, "prefers_one_stream", lambda: one_stream)
        ops = NativeOps("bfloat16", 3, kernels)
        packed = layouts.packed(ops, name, shape)
        for rows in (1, 2, 6, 7):
            out = ops.buffer((rows, shape.outputs))
            ops.linear(out, normal(rows, shape.inputs), packed)
            yield out

    np.testing.assert_array_equal(np.vstack([*products(True)]), np.vstack([*products(False)]))


def test_a_tape_replays_with_any_row_count_and_stops_for_host_calls(plain_native_ops):
    ops, seen = plain_native_ops, []
    x, y = put(ops, np.ones((6, 4))), put(ops, np.zeros((6, 4)))
    double = matrix(ops, 2 * np.eye(4, dtype=np.float32)[None])

    def forward(rows):
        ops.linear(y[:rows], x[:rows], double)
        ops.host_call(lambda rows: seen.append((rows, y[0, 0])), rows)
        ops.linear(x[:rows], y[:rows], double)

    replay = ops.capture(forward, 6)
    assert not seen and not y.any()
    replay(2)
    replay(3)
    assert seen == [(2, 2), (3, 8)]
    assert x[:, 0].tolist() == [16, 16, 4, 1, 1, 1]
    with pytest.raises(ValueError, match="more rows"):
        replay(7)


def test_arrays_are_never_copied_behind_a_tapes_back(plain_native_ops):
    out = plain_native_ops.buffer((2, 4))
    with pytest.raises(TypeError):
        plain_native_ops.gather(out, np.ones((2, 4), np.float64), np.zeros(2, np.int32))
    with pytest.raises(ValueError, match="widths"):
        plain_native_ops.gather(out, np.ones((2, 5), np.float32), np.zeros(2, np.int32))


def test_a_process_can_fork_with_more_untouched_arenas_than_the_machine_has_memory():
    program = """
import os
from stoker.ops.packing import ARENA_BYTES, zero_pages

memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
arenas = [zero_pages(ARENA_BYTES, huge=True) for _ in range(3 * memory // ARENA_BYTES)]
if os.fork() == 0:
    os._exit(0)
os.wait()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
