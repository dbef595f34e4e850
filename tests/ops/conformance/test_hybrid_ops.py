"""The hybrid models' kernels against the torch reference, on ragged sizes."""

import numpy as np
import pytest

from stoker.ops.interface import Selection, StreamMixing, row_bytes
from support.kernels.cases import attend_sparsely, convolve, recur, select
from support.kernels.comparison import Guarded, agree, normal, put
from support.kernels.sequences import PagedSequences
from support.kernels.triton_backend import ON_GPU


@pytest.mark.parametrize("width, length", [(7, 1), (40, 2), (1100, 4)])
def test_convolve(plain_ops, width, length):
    agree(plain_ops, lambda ops: convolve(ops, width, length, chunk=5))


@pytest.mark.parametrize("shape", [(1, 1, 8, 8), (2, 6, 12, 24), (3, 3, 21, 70), (1, 2, 128, 128)])
@pytest.mark.parametrize("per_channel, floor", [(False, 0.0), (True, -5.0), (True, 0.0)])
def test_delta_rule(plain_ops, shape, per_channel, floor):
    agree(plain_ops, lambda ops: recur(ops, *shape, per_channel, floor, chunk=40))


@pytest.mark.parametrize("shape", [(1, 8, 4, 8), (5, 24, 1, 3), (32, 40, 2, 70), (13, 16, 16, 32)])
def test_select_tokens(ops, shape):
    agree(ops, lambda ops: select(ops, *shape, [1, 14, 200], chunk=37), products=False)


def test_select_tokens_in_several_scans_and_waves(backend, plain_ops):
    if backend == "triton" and not ON_GPU:  # ops/triton/test_kernels.py has a smaller case
        pytest.skip("2,200 rows take the interpreter many minutes")
    agree(plain_ops, lambda ops: select(ops, 2, 4, 1, 5, [2200], chunk=2200))


@pytest.mark.parametrize("heads, rank", [(1, 8), (7, 40), (17, 200)])
@pytest.mark.parametrize("fp8", [False, True])
def test_sparse_attention(ops, heads, rank, fp8):
    agree(ops, lambda ops: attend_sparsely(ops, heads, rank, 131, fp8=fp8))


@pytest.mark.parametrize("dim, pool", [(8, 4), (21, 2), (128, 16)])
def test_pool_keys(plain_ops, dim, pool):
    def case(ops):
        """Attending to one row alone reads it back."""
        traffic = PagedSequences([75])
        cache = ops.row_cache(traffic.pages(ops, 16 // pool * row_bytes(dim, "float32")), dim, pool)
        keys, gates, biases = traffic.inputs(dim), 4 * traffic.inputs(dim, 1), normal(pool, dim)
        tails = traffic.states(ops, 2 * pool * dim)
        for batch, index in traffic.steps(ops, 7):
            inputs = (put(ops, x) for x in (keys[index], gates[index], biases))
            ops.pool_keys(cache, *inputs, tails, batch)
        pools = np.arange(75 // pool)[:, None]
        batch, _ = next(traffic.steps(ops, len(pools)))
        selection = Selection(put(ops, pools, "int32"), put(ops, 0 * pools, "int32"))
        out = Guarded(ops, np.zeros((len(pools), dim)))
        ops.sparse_attention(out.out, out.out * 0, cache, selection, batch, 1.0)
        return out.result()

    agree(plain_ops, case)


@pytest.mark.parametrize("count, width, rounds", [(1, 8, 1), (3, 21, 2), (4, 100, 20)])
def test_streams(plain_ops, count, width, rounds):
    def case(ops):
        mix = Guarded(ops, 3 * normal(9, count * (count + 2)))
        streams = Guarded(ops, normal(9, count * width))
        read, mean = (Guarded(ops, np.zeros((9, width))) for _ in range(2))
        constants = put(ops, normal(count * (count + 2))), put(ops, [0.5, 1, 2]), 0.1, 0.01
        ops.weigh_streams(mix.out, streams.out, StreamMixing(*constants, rounds))
        ops.read_streams(read.out, streams.out, mix.out)
        ops.read_streams(mean.out, streams.out)
        ops.write_streams(streams.out, put(ops, normal(9, width)), mix.out)
        return np.hstack([each.result() for each in (mix, streams, read, mean)])

    agree(plain_ops, case)
