"""Paged attention against the torch reference. Unused cache memory holds NaN."""

import numpy as np
import pytest
import torch

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import kv_bytes_per_token
from support.kernels.cases import attend
from support.kernels.comparison import agree, normal, put
from support.kernels.sequences import PagedSequences


@pytest.mark.parametrize("heads", [(1, 1, 8), (6, 2, 24), (2, 1, 80)])
def test_attention_on_an_fp8_cache(plain_ops, heads):
    agree(plain_ops, lambda ops: attend(ops, *heads, lengths=[1, 17, 300], chunk=131, fp8=True))


def test_an_fp8_cache_rounds_as_torch_does_and_saturates(plain_ops):
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    halfway = (levels[1:] + levels[:-1]) / 2
    values = np.concatenate([levels, halfway, halfway * 1.001, halfway * 0.999, [449, 1e9]])
    values = np.concatenate([values, -values])[None]
    traffic, width = PagedSequences([1]), values.shape[1]
    pages = traffic.pages(plain_ops, PAGE_TOKENS * kv_bytes_per_token(6, 169, "float32", True))
    cache, x = plain_ops.kv_cache(pages, 6, 169, fp8=True), put(plain_ops, values)

    def step(out, batch, index):
        plain_ops.write_cache(cache, x, x, batch.slot_mapping)
        plain_ops.attention(out, x, cache, batch, 0.0)

    want = torch.tensor(x.tolist()).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert np.array_equal(traffic.run(plain_ops, 1, width, step)[0], want)


def test_attention_without_a_mask(ops):
    def case(ops):
        traffic = PagedSequences([301])
        pages = traffic.pages(ops, PAGE_TOKENS * kv_bytes_per_token(2, 12, ops.dtype))
        cache = ops.kv_cache(pages, 2, 12)
        q, k, v = (put(ops, normal(301, 24, seed=seed)) for seed in range(3))

        def step(out, batch, index):
            ops.write_cache(cache, k, v, batch.slot_mapping)
            ops.attention(
                out, q, cache, batch._replace(positions=put(ops, [300] * 301, "int32")), 1
            )

        return traffic.run(ops, 301, 24, step)

    agree(ops, case)


@pytest.mark.parametrize("heads", [(1, 1, 8), (6, 2, 12), (4, 4, 24), (7, 1, 64), (2, 1, 80)])
def test_attention(ops, heads):
    agree(ops, lambda ops: attend(ops, *heads, lengths=[1, 17, 300, 530], chunk=131))


def test_attention_with_more_heads_in_a_group_than_a_block_holds(ops):
    agree(ops, lambda ops: attend(ops, 100, 1, 8, lengths=[19, 3], chunk=5))


@pytest.mark.parametrize("length", range(33, 40))
def test_nan_never_reaches_an_earlier_page_which_other_requests_may_share(plain_ops, length):
    results = attend(plain_ops, 2, 1, 8, lengths=[length], chunk=length, nan_at=[32])[0]
    assert np.isfinite(results[:32]).all() and np.isnan(results[32:, :16]).all()
