"""The conformance suite: every kernel build against the torch twin, on ragged sizes.

Each case is a function of a backend, run once on each. Outputs sit inside guard zones, and unused
cache memory holds NaN.
"""

import itertools
import math

import numpy as np
import pytest
import torch

from emulation import emulated_kernels
from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import Batch, Draw, MatrixShape, StoredRows, kv_bytes_per_token
from stoker.ops.native import NativeOps, instruction_sets, load_kernels
from stoker.ops.torch import TorchOps

DTYPES = ["float32", "bfloat16", "float16"]
BUILDS = [*instruction_sets(), pytest.param("emulated", marks=pytest.mark.full)]
GUARD = 12345.0


@pytest.fixture(params=BUILDS)
def kernels(request):
    return emulated_kernels() if request.param == "emulated" else load_kernels(request.param)


@pytest.fixture(params=DTYPES)
def ops(request, kernels):
    return NativeOps(request.param, 3, kernels)


@pytest.fixture
def plain_ops(kernels):
    return NativeOps("float32", 3, kernels)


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


def matrix(ops, weights, *, gated=False, stored="float32"):
    """`weights` is [experts, rows, inputs]. Each half is packed in two uneven parts."""
    experts, rows, inputs = weights.shape
    outputs = rows // (1 + gated)
    cuts = sorted({0, outputs // 3, outputs, rows - outputs // 2, rows})
    parts = [
        StoredRows(expert, low, stored_bytes(weights[expert, low:high], stored), stored)
        for expert in range(experts)
        for low, high in itertools.pairwise(cuts)
    ]
    return ops.matrix(MatrixShape(outputs, inputs, experts, gated), parts)


def agree(ops, case, *, products=True):
    got, want = case(ops), case(TorchOps(ops.dtype, 1))
    # Dot-product instructions round activations to bfloat16; everything else is fp32 arithmetic.
    rounded = products and ops.dtype == "bfloat16" and "bf16" in ops.description
    scale = max(1.0, np.abs(want).max())
    np.testing.assert_allclose(got, want, rtol=0, atol=(1e-2 if rounded else 1e-5) * scale)


def weights_with_outliers(*shape):
    """Bell-shaped, with a few values that no window of exponents holds with the rest."""
    weights = normal(*shape) / math.sqrt(shape[-1])
    flat = weights.reshape(-1)
    flat[::1999], flat[7::4001], flat[3::9001] = 0, -1e-12, -40
    return weights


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


@pytest.mark.parametrize("stored", DTYPES)
@pytest.mark.parametrize("shape", [(37, 21), (320, 96)])
def test_embedding_returns_every_weight_exactly(ops, stored, shape):
    weights = weights_with_outliers(1, *shape)
    weights[0, 5, :6] = [6e-8, -3e-5, 65504, 1 + 2**-8, 1 + 3 * 2**-11, np.inf]

    def case(ops):
        out = Guarded(ops, np.zeros(shape))
        tokens = put(ops, np.arange(shape[0])[::-1], "int32")
        ops.embed(out.out, tokens, matrix(ops, weights, stored=stored), 2.0)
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
    plain = kernels.Matrix(np.zeros(64 * 256 * 2, np.uint8), bf16, 64, 256, 1, False)
    plain.fill(pool, 0, 0, stored_bytes(weights, "bfloat16"), bf16)
    squeezed = plain.squeezed(pool, np.zeros(64 * 256 * 3 // 2, np.uint8))
    assert (squeezed is not None) == (kind == "bell")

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


def test_gather(plain_ops):
    out, x = Guarded(plain_ops, np.zeros((4, 13))), normal(9, 13)
    plain_ops.gather(out.out, put(plain_ops, x), put(plain_ops, [8, 0, 8, 3], "int32"))
    assert np.array_equal(out.result(), x[[8, 0, 8, 3]])


def attend(ops, heads, kv_heads, head_dim, lengths, chunk, nan_at=()):
    """Feeds sequences `chunk` tokens at a time. Returns outputs and log-sums for every token."""
    width = -(-max(lengths) // PAGE_TOKENS)
    table = np.random.default_rng(0).permutation(len(lengths) * width).reshape(-1, width)
    page_bytes = PAGE_TOKENS * kv_bytes_per_token(kv_heads, head_dim, ops.dtype)
    pages = put(ops, np.full((table.size, page_bytes), 0xFF), "uint8")  # NaN in every dtype
    cache = ops.kv_cache(pages, kv_heads, head_dim)
    q, k, v = (
        normal(len(lengths), max(lengths), n * head_dim, seed=i)
        for i, n in enumerate((heads, kv_heads, kv_heads))
    )
    v[:, list(nan_at)] = np.nan
    results = np.zeros((len(lengths), max(lengths), heads * head_dim + heads), np.float32)
    for start in range(0, max(lengths), chunk):
        spans = {s: range(start, min(n, start + chunk)) for s, n in enumerate(lengths) if n > start}
        owners, positions = np.array([(s, p) for s, span in spans.items() for p in span]).T
        slots = table[owners, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        starts = np.cumsum([0, *map(len, spans.values())])
        batch = Batch(*(put(ops, a, "int32") for a in (positions, slots, starts, table[[*spans]])))
        queries, keys, values = (put(ops, a[owners, positions]) for a in (q, k, v))
        out, sums = (Guarded(ops, np.zeros((len(slots), n))) for n in (heads * head_dim, heads))
        ops.write_cache(cache, keys, values, batch.slots)
        ops.attention(out.out, queries, cache, batch, head_dim**-0.5, sums.out)
        results[owners, positions] = np.hstack([out.result(), sums.result()])
    return results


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
def test_route(plain_ops, experts, top_k, renormalise):
    def case(ops):
        chosen, weights = ops.buffer((33, top_k), "int32"), Guarded(ops, np.zeros((33, top_k)))
        logits = normal(33, experts).round(1)  # with ties
        ops.route(chosen, weights.out, put(ops, logits), renormalise)
        return np.hstack([chosen.tolist(), weights.result()])

    agree(plain_ops, case)


def test_routing_nan_still_names_real_experts(plain_ops):
    chosen, weights = np.full((1, 3), -1, np.int32), plain_ops.buffer((1, 3))
    plain_ops.route(chosen, weights, put(plain_ops, [[np.nan, 1, np.nan, 2, np.nan]]), True)
    assert len({*chosen[0]}) == 3 and {*chosen[0]} <= {*range(5)}


@pytest.mark.parametrize("rows", [1, 5, 60])
@pytest.mark.parametrize("width, inner", [(12, 8), (40, 24), (96, 64)])
def test_moe(ops, rows, width, inner):
    rng = np.random.default_rng(0)
    chosen = np.array([rng.permutation([0, 2, 3, 4, 6])[:3] for _ in range(rows)])  # two are idle

    def case(ops):
        out = Guarded(ops, normal(rows, width))
        gate_up = matrix(ops, weights_with_outliers(7, 2 * inner, width), gated=True)
        down = matrix(ops, weights_with_outliers(7, width, inner))
        routing = put(ops, chosen, "int32"), put(ops, normal(rows, 3))
        workspace = ops.buffer((rows, 3 * (inner + width)))
        x = put(ops, normal(rows, width, seed=1))
        ops.moe(out.out, x, *routing, gate_up, down, workspace, 0.3)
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
    assert plain_ops.sample(put(plain_ops, logits), draws) == twin.sample(put(twin, logits), draws)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_broken_row_gives_no_token_and_spares_its_neighbours(plain_ops, temperature):
    logits = np.zeros((4, 37), np.float32)
    logits[0, 36], logits[1, 3], logits[2], logits[3, 9] = np.nan, np.inf, -np.inf, 99
    for ops in (plain_ops, TorchOps("float32", 1)):
        assert ops.sample(put(ops, logits), [Draw(temperature, 0, 1, 0, 0.5)] * 4) == [
            -1,
            -1,
            -1,
            9,
        ]


@pytest.mark.parametrize("width, best", [(1, 1), (7, 0), (263, 20), (50_001, 5)])
def test_score(plain_ops, width, best):
    def case(ops):
        scores = ops.score(
            put(ops, (4 * normal(6, width)).round(1)), [0, width // 2, width - 1] * 2, best
        )
        assert [len(ids) for ids, _, _ in scores] == [1 + best] * 6
        return scores

    for got, want in zip(case(plain_ops), case(TorchOps("float32", 1)), strict=True):
        assert (got[0], got[2]) == (want[0], want[2])
        np.testing.assert_allclose(got[1], want[1], rtol=0, atol=1e-5)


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
