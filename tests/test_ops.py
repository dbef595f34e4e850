"""The conformance suite: every kernel build against the torch twin, on ragged sizes.

Each case is a function of a backend, run once on each. Outputs sit inside guard zones, and unused
cache memory holds NaN.
"""

import numpy as np
import pytest
import torch

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.backend import Draw
from stoker.ops.interface import Glu, kv_bytes_per_token
from stoker.ops.native import NativeOps
from stoker.ops.torch import TorchOps
from twins import (
    DTYPES,
    Guarded,
    Traffic,
    agree,
    matrix,
    normal,
    put,
    stored_bytes,
    weights_with_outliers,
)


@pytest.mark.parametrize("outputs, inputs", [(8, 8), (12, 24), (37, 50), (112, 96), (160, 304)])
@pytest.mark.parametrize("gated", [False, True])
def test_linear(ops, outputs, inputs, gated):
    weights = weights_with_outliers(1, outputs * (1 + gated), inputs)

    def case(ops):
        packed, results = matrix(ops, weights, gated=gated), []
        for rows in [*range(1, 15), 29]:
            out = Guarded(ops, normal(rows, outputs))
            bias = put(ops, normal(weights.shape[1])) if rows % 2 else None
            ops.linear(out.out, put(ops, normal(rows, inputs)), packed, bias, 0.5, rows % 3 == 0)
            results.append(out.result())
        return np.concatenate(results)

    agree(ops, case)


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_number_of_threads(ops, kernels):
    weights, x = weights_with_outliers(1, 96, 3008), normal(70, 3008)

    def run(ops, size):
        packed, out = matrix(ops, weights, gated=True), ops.buffer((70, 48))
        for row in range(0, 70, size):
            ops.linear(out[row : row + size], x[row : row + size], packed)
        return out

    want = run(NativeOps(ops.dtype, 1, kernels), 70)
    for size in (1, 2, 3, 4, 5, 7, 12, 13, 70):
        assert np.array_equal(run(ops, size), want)
    for threads, size in [(2, 1), (5, 13), (9, 70)]:  # fewer and more than there are tasks
        assert np.array_equal(run(NativeOps(ops.dtype, threads, kernels), size), want)


@pytest.mark.parametrize("stored", DTYPES)
@pytest.mark.parametrize("shape", [(37, 21), (320, 96)])
def test_embedding_returns_every_weight_exactly(ops, stored, shape):
    weights = weights_with_outliers(1, *shape)
    weights[0, 5, :6] = [6e-8, -3e-5, 65504, 1 + 2**-8, 1 + 3 * 2**-11, np.inf]

    def case(ops):
        out = Guarded(ops, np.ones((shape[0] + 3, shape[1])))
        tokens = put(ops, [-1, 6, 7 + shape[0], *range(7, 7 + shape[0])][::-1], "int32")
        ops.embed(out.out, tokens, matrix(ops, weights, stored=stored), 2.0, first=7)
        return out.result()

    assert np.array_equal(case(ops), case(TorchOps(ops.dtype, 1)))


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
    plain.fill(pool, 0, stored_bytes(weights, "bfloat16"), bf16)
    assert plain.squeeze_into(pool, np.zeros(64 * 256 * 3 // 2, np.uint8)) == (kind == "bell")

    # The identity reads each weight back through the GEMM, in registers and through memory.
    ops, want = NativeOps("bfloat16", 2, kernels), torch.tensor(weights).bfloat16().float().T
    packed, out = matrix(ops, weights[None]), ops.buffer((256, 64))
    for size in (1, 256):
        for row in range(0, 256, size):
            ops.linear(out[row : row + size], np.eye(256, dtype="f4")[row : row + size], packed)
        np.testing.assert_allclose(out, want, rtol=0, atol=2**-38 * 40)


@pytest.mark.parametrize("width, run", [(8, 8), (36, 12), (48, 24), (1001, 1001)])
def test_rms_norm(plain_ops, width, run):
    def case(ops):
        x = Guarded(ops, 5 * normal(41, width))
        ops.rms_norm(x.out, x.out, put(ops, normal(run)), 1e-2)
        return x.result()

    agree(plain_ops, case)


@pytest.mark.parametrize("head_dim, rotated", [(8, 8), (12, 12), (24, 6), (80, 80)])
def test_rope(plain_ops, head_dim, rotated):
    def case(ops):
        positions = put(ops, [0, 1, 77, 4095, 300_000], "int32")
        angles, x = Guarded(ops, np.zeros((5, rotated))), Guarded(ops, normal(5, 3 * head_dim))
        ops.rope_angles(angles.out, positions, put(ops, 0.7 ** np.arange(rotated // 2)), 1.2)
        ops.rope(x.out, angles.out, head_dim)
        return np.hstack([angles.result(), x.result()])

    agree(plain_ops, case)


@pytest.mark.parametrize("width", [1, 12, 1001])
def test_layer_norm(plain_ops, width):
    def case(ops):
        x = Guarded(ops, 5 * normal(41, width) + 3)
        ops.layer_norm(x.out, x.out, put(ops, normal(width)), put(ops, normal(width, seed=1)), 1e-2)
        return x.result()

    agree(plain_ops, case)


@pytest.mark.parametrize("kind", ["sigmoid", "silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("gate", [0, 1, 37])
def test_activate(plain_ops, kind, gate):
    def case(ops):
        x = Guarded(ops, 3 * normal(9, 37))
        ops.activate(x.out, kind, put(ops, 3 * normal(9, gate, seed=1)) if gate else None)
        return x.result()

    agree(plain_ops, case)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("rows, outputs", [(1, 7), (13, 70), (40, 1536)])
def test_one_gated_matrix_takes_any_activation(ops, activation, rows, outputs):
    def case(ops):
        packed = matrix(ops, normal(1, 2 * outputs, 48) / 4, gated=True)
        out = Guarded(ops, np.zeros((rows, outputs)))
        ops.linear(out.out, put(ops, normal(rows, 48)), packed, glu=Glu(activation, 1.5))
        return out.result()

    agree(ops, case)


@pytest.mark.parametrize("rows, width", [(1, 1), (3, 13), (37, 2048)])
def test_add(plain_ops, rows, width):
    x, y = normal(rows, width), normal(rows, width, seed=1)
    total = Guarded(plain_ops, x)
    plain_ops.add(total.out, put(plain_ops, y))
    np.testing.assert_array_equal(total.result(), x + y)


def test_clear(plain_ops):
    x = Guarded(plain_ops, np.full((3, 13), np.nan))
    plain_ops.clear(x.out)
    assert not x.result().any()


@pytest.mark.parametrize("rows", [1, 13, 120])
def test_linear_by_head(ops, rows):
    def case(ops):
        out = Guarded(ops, np.zeros((rows, 3 * 20)))
        ops.linear(out.out, put(ops, normal(rows, 3 * 12)), matrix(ops, normal(3, 20, 12)))
        return out.result()

    agree(ops, case)


def test_gather(plain_ops):
    out, x = Guarded(plain_ops, np.zeros((4, 13))), normal(9, 13)
    plain_ops.gather(out.out, put(plain_ops, x), put(plain_ops, [8, 0, 8, 3], "int32"))
    assert np.array_equal(out.result(), x[[8, 0, 8, 3]])


def attend(ops, heads, kv_heads, head_dim, lengths, chunk, nan_at=(), fp8=False):
    """Returns outputs and log-sums for every token."""
    traffic, width = Traffic(lengths), heads * head_dim
    page_bytes = PAGE_TOKENS * kv_bytes_per_token(kv_heads, head_dim, ops.dtype, fp8)
    cache = ops.kv_cache(traffic.pages(ops, page_bytes), kv_heads, head_dim, fp8)
    q, k, v = (traffic.inputs(n * head_dim, i) for i, n in enumerate((heads, kv_heads, kv_heads)))
    v[:, list(nan_at)] = np.nan

    def step(out, batch, index):
        ops.write_cache(cache, put(ops, k[index]), put(ops, v[index]), batch.slot_mapping)
        queries = put(ops, q[index])
        ops.attention(out[:, :width], queries, cache, batch, head_dim**-0.5, out[:, width:])

    return traffic.run(ops, chunk, width + heads, step)


@pytest.mark.parametrize("heads", [(1, 1, 8), (6, 2, 24), (2, 1, 80)])
def test_attention_on_an_fp8_cache(plain_ops, heads):
    agree(plain_ops, lambda ops: attend(ops, *heads, lengths=[1, 17, 300], chunk=131, fp8=True))


def test_an_fp8_cache_rounds_as_torch_does_and_saturates(plain_ops):
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    halfway = (levels[1:] + levels[:-1]) / 2
    values = np.concatenate([levels, halfway, halfway * 1.001, halfway * 0.999, [449, 1e9]])
    values = np.concatenate([values, -values])[None]
    traffic, width = Traffic([1]), values.shape[1]
    pages = traffic.pages(plain_ops, PAGE_TOKENS * kv_bytes_per_token(6, 169, "float32", True))
    cache, x = plain_ops.kv_cache(pages, 6, 169, fp8=True), put(plain_ops, values)

    def step(out, batch, index):
        plain_ops.write_cache(cache, x, x, batch.slot_mapping)
        plain_ops.attention(out, x, cache, batch, 0.0)

    want = torch.tensor(x.tolist()).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert np.array_equal(traffic.run(plain_ops, 1, width, step)[0], want)


def test_attention_without_a_mask(ops):
    def case(ops):
        traffic = Traffic([301])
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


def test_attention_has_the_same_bits_however_it_is_chunked_or_shared(ops, kernels):
    shape = {"heads": 6, "kv_heads": 2, "head_dim": 24, "lengths": [790, 33]}
    want = attend(NativeOps(ops.dtype, 1, kernels), **shape, chunk=790)
    for chunk in (1, 7, 255, 257):
        assert np.array_equal(attend(ops, **shape, chunk=chunk), want)


@pytest.mark.parametrize("length", range(33, 40))
def test_nan_never_reaches_an_earlier_page_which_other_requests_may_share(plain_ops, length):
    results = attend(plain_ops, 2, 1, 8, lengths=[length], chunk=length, nan_at=[32])[0]
    assert np.isfinite(results[:32]).all() and np.isnan(results[32:, :16]).all()


@pytest.mark.parametrize("experts, top_k", [(1, 1), (5, 2), (12, 12), (70, 8)])
@pytest.mark.parametrize("renormalise", [False, True])
@pytest.mark.parametrize("sigmoid", [False, True])
def test_route(plain_ops, experts, top_k, renormalise, sigmoid):
    def case(ops):
        chosen, weights = ops.buffer((33, top_k), "int32"), Guarded(ops, np.zeros((33, top_k)))
        logits = normal(33, experts).round(1)  # with ties
        bias = put(ops, normal(experts)) if sigmoid else None
        ops.route(chosen, weights.out, put(ops, logits), renormalise, bias)
        return np.hstack([chosen.tolist(), weights.result()])

    agree(plain_ops, case)


def test_routing_nan_still_names_real_experts(plain_ops):
    chosen, weights = put(plain_ops, [[-1] * 3], "int32"), plain_ops.buffer((1, 3))
    plain_ops.route(chosen, weights, put(plain_ops, [[np.nan, 1, np.nan, 2, np.nan]]), True)
    assert len(named := {*chosen[0].tolist()}) == 3 and named <= {*range(5)}


@pytest.mark.parametrize("rows", [1, 5, 60])
@pytest.mark.parametrize("width, inner", [(12, 8), (40, 24), (96, 64)])
@pytest.mark.parametrize("first, activation", [(0, "silu"), (3, "silu"), (0, "gelu_tanh")])
def test_moe(ops, rows, width, inner, first, activation):
    rng = np.random.default_rng(0)
    chosen = np.array([rng.permutation([0, 2, 3, 4, 6])[:3] for _ in range(rows)])  # two are idle

    def case(ops):
        out = Guarded(ops, normal(rows, width))
        gate_up = matrix(ops, weights_with_outliers(7, 2 * inner, width), gated=True)
        down = matrix(ops, weights_with_outliers(7, width, inner))
        routing = put(ops, chosen, "int32"), put(ops, normal(rows, 3))
        workspace = ops.buffer((rows, 3 * (inner + width)))
        x = put(ops, normal(rows, width, seed=1))
        ops.moe(out.out, x, *routing, gate_up, down, workspace, 0.3, first, Glu(activation, 1.5))
        return out.result()

    agree(ops, case)


@pytest.mark.parametrize("width", [1, 7, 263, 5001])
def test_sample(plain_ops, width):
    rng = np.random.default_rng(width)
    logits = (3 * normal(300, width)).round(1)  # with ties
    logits[:, 1::5] = -np.inf
    options = ([0, 0.3, 1, 50], [0, 0, 1, 3, 40], [1, 1, 1e-6, 0.31, 0.93], [0, 0, 0.05, 1])
    draws = [
        Draw(*(values[rng.integers(len(values))] for values in options), rng.random())
        for _ in logits
    ]
    twin = TorchOps("float32", 1)
    got, want = (ops.read(ops.sample(put(ops, logits), draws))() for ops in (plain_ops, twin))
    assert got == want


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_broken_row_gives_no_token_and_spares_its_neighbours(plain_ops, temperature):
    logits = np.zeros((4, 37), np.float32)
    logits[0, 36], logits[1, 3], logits[2], logits[3, 9] = np.nan, np.inf, -np.inf, 99
    for ops in (plain_ops, TorchOps("float32", 1)):
        tokens = ops.sample(put(ops, logits), [Draw(temperature, 0, 1, 0, 0.5)] * 4)
        assert tokens.tolist() == [-1, -1, -1, 9]


@pytest.mark.parametrize("width, best", [(1, 1), (7, 0), (263, 20), (50_001, 5)])
def test_score(plain_ops, width, best):
    def case(ops):
        tokens = put(ops, [0, width // 2, width - 1, 0, -1, width], "int32")
        scores = ops.score(put(ops, (4 * normal(6, width)).round(1)), tokens, best)
        assert scores.ids.shape == (6, 1 + best) and scores.ids[4:, 0].tolist() == [0, width - 1]
        return [ops.read(each)() for each in scores]

    got, want = case(plain_ops), case(TorchOps("float32", 1))
    assert (got[0], got[2]) == (want[0], want[2])
    np.testing.assert_allclose(got[1], want[1], rtol=0, atol=1e-5)


def test_reading_gives_what_a_buffer_held_when_it_was_asked(plain_ops):
    read = plain_ops.read(buffer := put(plain_ops, [1, 2], "int32"))
    plain_ops.write(buffer, [3, 4])
    assert read() == [1, 2]


def test_reweigh(plain_ops):
    for ops in (plain_ops, TorchOps("float32", 1)):
        logits = put(ops, [4, -4, 1, 8])
        ops.reweigh(logits, np.array([0, 1, 3]), 2.0, np.array([1, 0, -np.inf], np.float32))
        assert logits.tolist() == [3, -8, 1, -np.inf]


def test_a_tape_replays_with_any_row_count_and_stops_for_host_calls(plain_ops):
    ops, seen = plain_ops, []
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


def test_arrays_are_never_copied_behind_a_tapes_back(plain_ops):
    out = plain_ops.buffer((2, 4))
    with pytest.raises(TypeError):
        plain_ops.gather(out, np.ones((2, 4), np.float64), np.zeros(2, np.int32))
    with pytest.raises(ValueError, match="widths"):
        plain_ops.gather(out, np.ones((2, 5), np.float32), np.zeros(2, np.int32))
