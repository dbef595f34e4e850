"""The ops behind context parallelism, with every rank's part played in this process."""

import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given, settings

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import Selection, kv_bytes_per_token, row_bytes
from stoker.ops.native import NativeOps
from stoker.ops.torch import TorchOps
from support.kernels.comparison import agree, put
from support.kernels.context_parallel import batch_on_rank, selections
from support.kernels.sequences import PagedSequences


@settings(max_examples=60)
@given(
    ranks=st.integers(2, 4),
    pool=st.sampled_from([1, 4, 16]),
    budget=st.integers(1, 9),
    lengths=st.lists(st.integers(1, 150), min_size=1, max_size=4),
    chunk=st.sampled_from([1, 7, 33, 150]),
)
def test_merged_candidates_give_one_ranks_selection(ranks, pool, budget, lengths, chunk):
    case = pool, budget, lengths, chunk
    ops = NativeOps("float32", 2)
    assert selections(ops, ranks, *case) == selections(ops, 1, *case)


@pytest.mark.parametrize("ranks, pool, budget", [(2, 4, 3), (3, 1, 20)])
def test_merging_candidates(plain_ops, ranks, pool, budget):
    case = ranks, pool, budget, [1, 17, 90], 37
    assert selections(plain_ops, *case) == selections(TorchOps("float32", 1), *case)


def attend(ops, ranks, *, sparse, one_by_one=False):
    traffic, heads, dim = PagedSequences([1, 19, 700]), 3, 20
    width, size = (
        heads * dim,
        row_bytes(dim, ops.dtype) if sparse else kv_bytes_per_token(1, dim, ops.dtype),
    )
    pages = [traffic.pages(ops, PAGE_TOKENS * size) for _ in range(ranks)]
    caches = [ops.row_cache(each, dim) if sparse else ops.kv_cache(each, 1, dim) for each in pages]
    inputs = [traffic.inputs(n, seed) for seed, n in enumerate((width, dim, dim))]

    def step(out, batch, index):
        q, k, v = (put(ops, each[index]) for each in inputs)
        parts, sums = (put(ops, np.zeros((len(out), ranks * n))) for n in (width, heads))
        for rank, cache in enumerate(caches):
            local, _ = batch_on_rank(ops, traffic, index, batch, rank, ranks)
            part, log_sums = parts[:, rank * width :][:, :width], sums[:, rank * heads :][:, :heads]
            if sparse:
                every = put(ops, np.tile(np.arange(700), (len(out), 1)), "int32")
                selection = Selection(every, local.positions.reshape(-1, 1))
                ops.write_rows(cache, k, local.slot_mapping)
                ops.sparse_attention(part, q, cache, selection, local, 0.3, log_sums)
            else:
                ops.write_cache(cache, k, v, local.slot_mapping)
                ops.attention(part, q, cache, local, 0.3, log_sums)
        if not one_by_one:
            return ops.merge_attention(out, parts, sums, heads)
        for rank in range(ranks):
            part = parts[:, rank * width :][:, :width]
            ops.merge_attention(part, part, sums, heads, rank)
            out += part
        return None

    return traffic.run(ops, 233, width, step)


@pytest.mark.parametrize("sparse", [False, True])
def test_merged_attention_is_one_ranks(plain_ops, sparse):
    agree(plain_ops, lambda ops: attend(ops, 3, sparse=sparse))
    want = attend(plain_ops, 1, sparse=sparse)
    for ranks, one_by_one in (2, False), (3, True):
        got = attend(plain_ops, ranks, sparse=sparse, one_by_one=one_by_one)
        np.testing.assert_allclose(got, want, atol=1e-5)
