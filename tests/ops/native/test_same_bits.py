"""The C++ kernels give the same bits in any batch, in any chunks and on any number of threads."""

import numpy as np

from stoker.ops.native import NativeOps
from support.kernels.cases import attend, attend_sparsely, convolve, recur, scan
from support.kernels.comparison import matrix, normal, weights_with_outliers


def test_the_same_bits_however_a_sequence_is_chunked_or_shared(native_ops, kernels):
    def cases(ops, chunk):
        return (
            convolve(ops, 40, 4, chunk),
            recur(ops, 2, 4, 12, 24, True, -5.0, chunk),
            scan(ops, 2, 26, 70, 19, chunk),
            attend_sparsely(ops, 7, 40, chunk),
        )

    want = cases(NativeOps(native_ops.dtype, 1, kernels), 230)
    for chunk in (1, 33):
        assert all(map(np.array_equal, cases(native_ops, chunk), want))


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_number_of_threads(native_ops, kernels):
    weights, x = weights_with_outliers(1, 96, 3008), normal(70, 3008)

    def run(ops, size):
        packed, out = matrix(ops, weights, gated=True), ops.buffer((70, 48))
        for row in range(0, 70, size):
            ops.linear(out[row : row + size], x[row : row + size], packed)
        return out

    want = run(NativeOps(native_ops.dtype, 1, kernels), 70)
    for size in (1, 2, 3, 4, 5, 7, 12, 13, 70):
        assert np.array_equal(run(native_ops, size), want)
    for threads, size in [(2, 1), (5, 13), (9, 70)]:  # fewer and more than there are tasks
        assert np.array_equal(run(NativeOps(native_ops.dtype, threads, kernels), size), want)


def test_attention_has_the_same_bits_however_it_is_chunked_or_shared(native_ops, kernels):
    shape = {"heads": 6, "kv_heads": 2, "head_dim": 24, "lengths": [790, 33]}
    want = attend(NativeOps(native_ops.dtype, 1, kernels), **shape, chunk=790)
    for chunk in (1, 7, 255, 257):
        assert np.array_equal(attend(native_ops, **shape, chunk=chunk), want)
