"""What only the C++ attention has: shared reads, a softmax in two forms, and an integer cache."""

import numpy as np
import pytest

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import AttentionOptions, kv_bytes_per_token
from stoker.ops.native import NativeOps
from stoker.ops.torch import TorchOps
from support.kernels.comparison import normal, put
from support.kernels.sequences import PagedSequences
from support.kernels.shared_prefixes import FAMILIES, HEADS, attend_to_family

# Each is a dtype, and whether the cache may hold integers.
ARITHMETICS = [("float32", False), ("bfloat16", False), ("bfloat16", True)]
OPTIONS = {
    "short window": AttentionOptions(window=300),
    "long window": AttentionOptions(window=1000),
    "sinks and a cap": AttentionOptions(sinks=3 * normal(HEADS), soft_cap=2.0),
    "context parallel": AttentionOptions(rank=1, num_ranks=2),
}


def attend(ops, q, k, v, chunk, may_round=False, window=None):
    """Runs one sequence that has one KV head."""
    traffic, dim = PagedSequences([len(q)]), k.shape[1]
    pages = traffic.pages(ops, PAGE_TOKENS * kv_bytes_per_token(1, dim, ops.dtype))
    cache = ops.kv_cache(pages, 1, dim, may_round=may_round)

    def step(out, batch, index):
        queries, keys, values = (put(ops, each[index[1]]) for each in (q, k, v))
        ops.write_cache(cache, keys, values, batch.slot_mapping)
        ops.attention(out, queries, cache, batch, dim**-0.5, None, AttentionOptions(window))

    return traffic.run(ops, chunk, q.shape[1], step)[0]


def inputs(tokens, dim):
    return normal(tokens, 3 * dim), normal(tokens, dim, seed=1), normal(tokens, dim, seed=2)


def with_extreme_scores(tokens):
    """Returns inputs whose scores reach hundreds, of either sign, in some queries' segments."""
    q, k, v = inputs(tokens, 16)
    q[:, ::16] = np.resize([0, 4, -4, 16, -16, 64, -64], (tokens, 3))
    k[:, 0] = np.repeat([8, 0, 16, -8], 200)[:tokens]
    return q, k, v


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.mark.parametrize(("dtype", "may_round"), ARITHMETICS)
@pytest.mark.parametrize("name", FAMILIES)
def test_sharing_a_prefix_changes_no_bit(kernels, name, dtype, may_round):
    members = FAMILIES[name]
    want = attend_to_family(NativeOps(dtype, 1, kernels), members, may_round=may_round, alone=True)
    for threads in (1, 3):
        got = attend_to_family(NativeOps(dtype, threads, kernels), members, may_round=may_round)
        assert np.array_equal(got, want)


@pytest.mark.parametrize("may_round", [False, True])
@pytest.mark.parametrize("name", OPTIONS)
def test_options_over_a_shared_prefix_keep_their_bits(kernels, name, may_round):
    one, many = NativeOps("bfloat16", 1, kernels), NativeOps("bfloat16", 5, kernels)
    options = OPTIONS[name]
    for members in FAMILIES["branches"], FAMILIES["samples"]:
        want = attend_to_family(one, members, options, may_round=may_round, alone=True)
        assert np.array_equal(attend_to_family(many, members, options, may_round=may_round), want)


@pytest.mark.parametrize(("dtype", "may_round"), ARITHMETICS)
def test_rejected_drafts_leave_no_trace(kernels, dtype, may_round):
    ops, (q, k, v) = NativeOps(dtype, 2, kernels), inputs(40, 24)
    traffic = PagedSequences([40])
    pages = traffic.pages(ops, PAGE_TOKENS * kv_bytes_per_token(1, 24, dtype))
    cache = ops.kv_cache(pages, 1, 24, may_round=may_round)
    ((whole, _),) = traffic.steps(ops, 40)

    def step(out, batch, index):
        (position,) = index[1]
        slots = whole.slot_mapping[position : position + 4]
        drafts = put(ops, 1000 * normal(len(slots), 24, seed=position))
        ops.write_cache(cache, drafts, drafts, slots)
        queries, keys, values = (put(ops, each[index[1]]) for each in (q, k, v))
        ops.write_cache(cache, keys, values, batch.slot_mapping)
        ops.attention(out, queries, cache, batch, 24**-0.5)

    got = traffic.run(ops, 1, q.shape[1], step)[0]
    assert np.array_equal(got, attend(ops, q, k, v, 40, may_round))


@pytest.mark.parametrize(("dtype", "may_round"), ARITHMETICS)
@pytest.mark.parametrize("window", [None, 290])
def test_extreme_scores_have_the_same_bits_in_any_chunks(kernels, dtype, may_round, window):
    case, options = with_extreme_scores(790), {"may_round": may_round, "window": window}
    want = attend(NativeOps(dtype, 1, kernels), *case, chunk=790, **options)
    assert np.isfinite(want).all()
    for threads, chunk in (2, 3), (16, 131):
        assert np.array_equal(
            attend(NativeOps(dtype, threads, kernels), *case, chunk, **options), want
        )


def test_extreme_scores_neither_overflow_nor_vanish(kernels):
    """A score of 256 is itself rounded by 2e-5 in fp32."""
    case = with_extreme_scores(790)
    got = attend(NativeOps("float32", 2, kernels), *case, chunk=400)
    np.testing.assert_allclose(got, attend(TorchOps("float32", 1), *case, chunk=400), atol=3e-4)


def usual(q, k, v):
    pass


def outlying_channels(q, k, v):
    k[:, 3] += 12
    v[:, 5] *= 20


def keys_in_the_hundreds(q, k, v):
    """Qwen2's first layer has such biases."""
    k[:, 1:5] += [300, -120, 180, 60]
    q[:, 2 :: k.shape[1]] += 15


def a_sink_with_a_small_value(q, k, v):
    q[:, :: k.shape[1]] = 4
    k[0, 0] = 2 * k.shape[1] ** 0.5
    v[0] *= 0.01


def equal_and_largest(q, k, v):
    """The integer sums are as large as they can be."""
    q[:], k[:], v[:] = -0.25, -0.25, -1.99


@pytest.mark.parametrize("dim", [6, 24, 64, 256])
@pytest.mark.parametrize(
    "change",
    [usual, outlying_channels, keys_in_the_hundreds, a_sink_with_a_small_value, equal_and_largest],
)
def test_an_integer_cache_is_more_accurate_than_one_of_bf16(kernels, change, dim):
    ops = NativeOps("bfloat16", 2, kernels)
    case = inputs(300, dim)
    change(*case)
    plain = attend(ops, *case, chunk=300)
    rounded = attend(ops, *case, chunk=300, may_round=True)
    if ops.caches_integers(fp8=False, may_round=True):
        exact = attend(NativeOps("float32", 2, kernels), *case, chunk=300)
        assert rms(rounded - exact) < rms(plain - exact) / 2
    else:
        assert np.array_equal(rounded, plain)


@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
def test_an_integer_cache_keeps_a_nan_and_keeps_it_from_earlier_pages(kernels, operand):
    case = inputs(40, 24)
    case[operand][32, 7] = np.nan
    got = attend(NativeOps("bfloat16", 2, kernels), *case, chunk=40, may_round=True)
    assert np.isfinite(got[:32]).all() and np.isnan(got[32:, 7]).all()


def test_an_integer_cache_of_zeros_gives_zeros(kernels):
    zeros = np.zeros((20, 16), np.float32)
    assert not attend(
        NativeOps("bfloat16", 1, kernels), zeros, zeros, zeros, 20, may_round=True
    ).any()


def test_float32_is_never_rounded(kernels):
    ops, case = NativeOps("float32", 2, kernels), inputs(40, 24)
    assert np.array_equal(attend(ops, *case, 40, may_round=True), attend(ops, *case, 40))
