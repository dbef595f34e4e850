"""The cases that only the Triton kernels have. `ops/conformance/` holds those of every backend."""

from __future__ import annotations

from functools import partial

import numpy as np
import pytest
import torch
import triton.language as tl
from safetensors.torch import save_file
from triton.backends.compiler import GPUTarget

from stoker.contract.settings import PAGE_TOKENS
from stoker.manifest.records import Piece
from stoker.ops.interface import (
    Batch,
    Decay,
    Glu,
    ScanConstants,
    Selection,
    StreamMixing,
    delta_state_floats,
    kv_bytes_per_token,
    row_bytes,
    scan_state_floats,
)
from stoker.ops.layouts import MatrixShape
from stoker.ops.torch import TorchOps
from stoker.ops.triton.devices.base import EVERY_ROW
from stoker.ops.triton.kernel import Count, Kernel, Values
from stoker.ops.triton.mixers import indexer
from stoker.ops.triton.numbers import dot, round_weights
from support.checkpoints.quantised import FORMATS
from support.kernels.cases import (
    attend,
    attend_to_latents,
    convolve,
    gated_linear,
    recur,
    sparse_mapping,
)
from support.kernels.comparison import Guarded, agree, matrix, normal, put
from support.kernels.context_parallel import selections
from support.kernels.sequences import PagedSequences
from support.kernels.triton_backend import ON_GPU, TRITON_DTYPES, triton_ops
from support.worker.declaring import load_matrices

pytestmark = pytest.mark.gpu


@pytest.fixture
def ops():
    return triton_ops("float32")


@pytest.fixture(
    params=[
        dtype if dtype == "float16" else pytest.param(dtype, marks=pytest.mark.full)
        for dtype in TRITON_DTYPES
    ]
)
def rounding_ops(request):
    return triton_ops(request.param)


@pytest.mark.parametrize("rows", [3, *(pytest.param(n, marks=pytest.mark.full) for n in (70, 300))])
@pytest.mark.parametrize("gated", [False, True])
def test_linear_with_each_tile_and_split_sums(rounding_ops, rows, gated):
    def case(ops):
        packed = matrix(ops, normal(1, 70 * (1 + gated), 1030) / 30, gated=gated)
        out, bias = Guarded(ops, normal(rows, 70)), put(ops, normal(70 * (1 + gated)))
        ops.linear(out.out, put(ops, normal(rows, 1030)), packed, bias, 0.5, True, Glu(limit=1.5))
        return out.result()

    agree(rounding_ops, case, products=rounding_ops.dtype == "bfloat16")  # float16 loses nothing


@pytest.mark.parametrize("inputs", [48, 530], ids=["fused epilogue", "split sums"])
def test_gelu_with_a_limit(rounding_ops, inputs):
    glu = Glu("gelu_tanh", 1.5)
    agree(rounding_ops, partial(gated_linear, glu=glu, rows=3, outputs=70, inputs=inputs))


def test_add_over_several_tiles(ops):
    x, y = normal(11, 300), normal(11, 300, seed=1)
    total = Guarded(ops, x)
    ops.add(total.out, put(ops, y))
    np.testing.assert_array_equal(total.result(), x + y)


def experts_in(ops, folder, names, width, inner):
    """Gate-and-up and down matrices, whose expert e is in the format names[e], or else plain."""
    torch.manual_seed(0)
    shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    tensors = {}
    for expert, name in enumerate(names):
        for role, shape in shapes.items():
            weight = torch.randn(shape) / shape[1] ** 0.5
            stored = FORMATS[name].pack(weight)[0] if name else {"weight": weight}
            tensors |= {f"{expert}.{role}.{key}": t.contiguous() for key, t in stored.items()}
    save_file(tensors, folder / "model.safetensors")

    def pieces(*roles):
        return [
            Piece(f"{{expert}}.{role}.weight", shapes[role], 0, shapes[role][0]) for role in roles
        ]

    gate_up = MatrixShape(inner, width, len(names), gated=True), pieces("gate", "up")
    down = MatrixShape(width, inner, len(names)), pieces("down")
    return load_matrices(ops, folder, FORMATS[names[0]].config, gate_up, down)


QUICK_FORMATS = "int4", "exl3", "gptq reordered", "block fp8"


@pytest.mark.parametrize(
    "name, rows, width",
    [(name, 3, 64) for name in QUICK_FORMATS]
    + [
        pytest.param(name, 2, 576, marks=pytest.mark.full) for name in FORMATS
    ]  # whose sums are split
    + [
        pytest.param(name, rows, 64, marks=pytest.mark.full)
        for name in QUICK_FORMATS
        for rows in (40, 300)
    ],
)
def test_experts_in_every_layout_beside_a_plain_one(rounding_ops, tmp_path, name, rows, width):
    rng = np.random.default_rng(0)
    chosen = np.array([rng.permutation(4)[:3] for _ in range(rows)])  # 0 is another rank's

    def case(ops):
        out, x = Guarded(ops, normal(rows, width)), put(ops, normal(rows, width, seed=1))
        routing = put(ops, chosen, "int32"), put(ops, normal(rows, 3))
        matrices = experts_in(ops, tmp_path, [name, None, name], width, 64)
        ops.moe(
            out.out,
            x,
            *routing,
            *matrices,
            ops.buffer((rows, 3 * (64 + width))),
            0.7,
            1,
            glu=Glu(limit=1.5),
            gate_up_bias=put(ops, normal(3 * 2 * 64)),
            down_bias=put(ops, normal(3 * width, seed=1)),
        )
        return out.result()

    agree(rounding_ops, case)


@pytest.mark.parametrize("fp8", [pytest.param(False, marks=pytest.mark.full), True])
def test_attention_with_split_decodes_beside_a_prompt(rounding_ops, fp8):
    agree(rounding_ops, lambda ops: attend(ops, 3, 1, 24, [1, 151], 150, fp8=fp8))


@pytest.mark.parametrize("normed, pairs", [(True, 3), (False, 10), (True, 0)])
def test_fused_norm_rope_and_cache_write(ops, normed, pairs):
    def case(ops):
        traffic = PagedSequences([9])
        pages = traffic.pages(ops, PAGE_TOKENS * kv_bytes_per_token(2, 20, ops.dtype))
        cache, heads = ops.kv_cache(pages, 2, 20), Guarded(ops, normal(9, 6 * 20))
        norms = [put(ops, normal(20, seed=seed)) for seed in range(2 * normed)]
        angles = put(ops, normal(9, 2 * pairs)) if pairs else None

        def step(out, batch, index):
            values = put(ops, normal(9, 40))
            ops.rotate_and_cache(
                cache, heads.out, values, batch.slot_mapping, 20, angles, norms, 0.1
            )
            ops.attention(out, heads.out[:, :80], cache, batch, 0.2)

        return np.hstack([traffic.run(ops, 9, 80, step)[0], heads.result()[:, :80]])

    agree(ops, case)


def test_fused_entry_to_the_streams(ops):
    def case(ops):
        mix, out, zeros = (Guarded(ops, normal(2, width)) for width in (15, 1030, 1030))
        mixing = StreamMixing(put(ops, normal(15)), put(ops, [0.5, 1, 2]), 0.1, 0.01, 3)
        ops.enter_streams(out.out, zeros.out, mix.out, put(ops, normal(2, 3 * 1030)), mixing)
        return np.hstack([each.result() for each in (mix, out, zeros)])

    agree(ops, case)


@pytest.mark.parametrize("by_channel, floor", [(False, 0.0), (True, -5.0)])
def test_recurrence_in_chunks_and_then_in_steps(rounding_ops, by_channel, floor):
    agree(
        rounding_ops,
        lambda ops: recur(ops, 1, 2, 12, 24, by_channel, floor, 19, lengths=[1, 21]),
        products=rounding_ops.dtype == "bfloat16",
    )


@pytest.mark.parametrize(
    "lengths, chunk", [([1, 11], 9), pytest.param([2, 140], 135, marks=pytest.mark.full)]
)
def test_convolution_with_each_tile(ops, lengths, chunk):
    agree(ops, lambda ops: convolve(ops, 40, 3, chunk, lengths=lengths))


def test_selection_across_ranks(ops):
    case = 2, 2, 3, [19], 11
    assert selections(ops, *case) == selections(TorchOps("float32", 1), *case)


def one_row_each(ops, positions, table):
    rows = np.arange(len(positions))
    arrays = positions, 0 * rows, [*rows, len(rows)], table, rows
    return Batch(*(put(ops, array, "int32") for array in arrays))


def test_selection_from_a_long_context_in_levels_and_waves(ops, monkeypatch):
    monkeypatch.setattr(indexer, "SPAN", 64)
    monkeypatch.setattr(indexer, "SCORE_BYTES", 4000)
    positions, table = [1000, 2, 519], np.random.default_rng(0).integers(0, 9, (3, 63))

    def case(ops):
        cache = ops.row_cache(ops.buffer((9, 8 * row_bytes(5, "float32")), "uint8"), 5, 2)
        ops.write_rows(cache, put(ops, normal(72, 5).round()), put(ops, range(72), "int32"))
        chosen = Selection(*(put(ops, np.zeros((3, width)), "int32") for width in (41, 1)))
        inputs, offers = (put(ops, normal(3, n).round()) for n in (15, 3)), ops.buffer((3, 40))
        ops.select_tokens(chosen, *inputs, cache, one_row_each(ops, positions, table), offers)
        return [each.tolist() for each in (*chosen, offers)]

    assert case(ops) == case(TorchOps("float32", 1))


def test_the_widest_heads_in_the_slices_that_amds_cards_take(rounding_ops):
    if not ON_GPU:
        device = rounding_ops.device
        device.hardware = device.hardware._replace(target=GPUTarget("hip", "gfx1201", 32))
    agree(rounding_ops, lambda ops: attend(ops, 2, 1, 400, [1, 5], 5))


def test_sparse_attention_in_the_slices_that_amds_cards_take(rounding_ops):
    if not ON_GPU:
        device = rounding_ops.device
        device.hardware = device.hardware._replace(target=GPUTarget("hip", "gfx1201", 32))

    def case(ops):
        pages = put(ops, np.zeros((2, PAGE_TOKENS * row_bytes(400, ops.dtype, True))), "uint8")
        cache, out = ops.row_cache(pages, 400, fp8=True), Guarded(ops, np.zeros((1, 1200)))
        ops.write_rows(cache, put(ops, normal(32, 400)), put(ops, np.arange(32), "int32"))
        chosen = Selection(put(ops, [range(5, 26)], "int32"), put(ops, [[20]], "int32"))
        batch = batch_of(ops, [31], [15], [0, 1], [[1, 0]], [0])
        ops.sparse_attention(out.out, put(ops, normal(1, 1200)), cache, chosen, batch, 0.05)
        return out.result()

    agree(rounding_ops, case)


@pytest.mark.full
def test_latent_attention_in_the_slices_that_amds_cards_take(ops):
    if not ON_GPU:
        ops.device.hardware = ops.device.hardware._replace(target=GPUTarget("hip", "gfx1201", 32))
    agree(ops, lambda ops: attend_to_latents(ops, (2, 400, 24), [19], chunk=18, fp8=True))


@pytest.mark.parametrize("fp8", [False, True])
def test_sparse_attention_with_splits_and_an_empty_row(rounding_ops, fp8):
    def case(ops):
        pages = put(ops, np.full((12, PAGE_TOKENS * row_bytes(136, ops.dtype, fp8)), 255), "uint8")
        cache, out = ops.row_cache(pages, 136, fp8=fp8), Guarded(ops, np.ones((2, 3 * 137)))
        ops.write_rows(cache, put(ops, normal(170, 136)), put(ops, range(170), "int32"))
        chosen = put(ops, [[*range(20, 170), 10**9]] * 2, "int32"), put(ops, [[149], [-1]], "int32")
        batch = one_row_each(ops, [169, -1], [range(12)] * 2)
        queries, results, log_sums = put(ops, normal(2, 408)), out.out[:, 3:], out.out[:, :3]
        ops.sparse_attention(results, queries, cache, Selection(*chosen), batch, 0.1, log_sums)
        assert log_sums[1].tolist() == [-np.inf] * 3
        return np.nan_to_num(out.result(), nan=np.nan, neginf=0)

    agree(rounding_ops, case)


def test_a_broken_row_of_an_fp8_cache_reads_as_broken(ops):
    cache = ops.row_cache(
        ops.buffer((1, PAGE_TOKENS * row_bytes(8, "float32", True)), "uint8"), 8, fp8=True
    )
    ops.write_rows(cache, put(ops, [[1] * 8, [1] * 7 + [np.nan]]), put(ops, [0, 1], "int32"))
    chosen = Selection(put(ops, [[0], [1]], "int32"), put(ops, [[0], [0]], "int32"))
    out, batch = ops.buffer((2, 8)), one_row_each(ops, [0, 1], [[0], [0]])
    ops.sparse_attention(out, put(ops, np.ones((2, 8))), cache, chosen, batch, 1.0)
    assert out[0].tolist() == [1] * 8 and out[1].isnan().all()


def touch_every_cache(ops, batch, pages, states):
    """Runs each op that follows an index. `pages(bytes)` and `states(floats)` give memory."""
    rows, results = len(batch.positions), []

    def x(width):
        return put(ops, normal(24, width)[:rows])

    def out(width):
        results.append(put(ops, np.zeros((rows, width))))
        return results[-1]

    cache = ops.kv_cache(pages(PAGE_TOKENS * kv_bytes_per_token(1, 8, "float32")), 1, 8)
    ops.write_cache(cache, x(8), x(8), batch.slot_mapping)
    ops.attention(out(16), x(16), cache, batch, 0.3)
    latents = ops.row_cache(pages(PAGE_TOKENS * row_bytes(8, "float32")), 8)
    pools = ops.row_cache(pages(PAGE_TOKENS // 4 * row_bytes(8, "float32")), 8, 4)
    chosen = Selection(*(put(ops, np.full((rows, width), 10**9), "int32") for width in (7, 1)))
    ops.write_rows(latents, x(8), batch.slot_mapping)
    ops.pool_keys(pools, x(8), x(8), put(ops, normal(4, 8)), states(64), batch)
    ops.average_keys(pools, x(8), x(4), put(ops, normal(8)), 0.1, states(12), batch)
    ops.select_tokens(chosen, x(16), x(2), pools, batch)
    ops.indexed_attention(out(16), x(16), cache, chosen, batch, 0.3)
    ops.sparse_attention(out(16), x(16), latents, chosen, batch, 0.3)
    for selection in (None, chosen):
        ops.latent_attention(out(16), x(16), latents, x(16), latents, batch, 0.3, selection)
    ops.write(mixed := out(24), normal(24, 24)[:rows])
    ops.convolve(mixed, put(ops, normal(3, 24)), states(72), batch)
    decay = Decay(put(ops, [0.5]), put(ops, [0.1]), 0.0)
    ops.delta_rule(out(8), mixed, x(1), x(1), decay, 8, states(delta_state_floats(1, 8, 8)), batch)
    constants = ScanConstants(decay.rates, decay.biases, decay.rates, 0.0, np.inf)
    ops.selective_scan(out(8), mixed, x(1), constants, 8, states(scan_state_floats(1, 8, 8)), batch)
    return np.hstack([each.tolist() for each in results])


class Memory:
    """Two pages and two states of each kind that is asked for."""

    def __init__(self, ops):
        self.ops, self.made = ops, []

    def pages(self, size):
        self.made.append(put(self.ops, np.zeros((2, size)), "uint8"))
        return self.made[-1]

    def states(self, floats):
        self.made.append(put(self.ops, np.zeros((2, floats))))
        return self.made[-1]

    def contents(self):
        return [each.tolist() for each in self.made]


def batch_of(ops, positions, slots, starts, table, state_slots):
    return Batch(
        *(put(ops, each, "int32") for each in (positions, slots, starts, table, state_slots))
    )


def test_the_rows_that_pad_a_graph_change_nothing(ops):
    """They and the sequences after the last hold what an earlier step left there."""

    def run(rows, live):
        memory, positions = Memory(ops), [0, 1, 2, 3, 4, 3, 7, 2][:rows]
        batch = batch_of(ops, positions, positions, [0, 5, 2, 8], [[0]] * 3, [1, 1, 0])
        ops.device.live.fill_(live)
        results = touch_every_cache(ops, batch, memory.pages, memory.states)
        return results[:5].tolist(), memory.contents()

    assert run(8, live=5) == run(5, live=EVERY_ROW)


@pytest.mark.parametrize("wild", [2**31 - 1, -7])
def test_wild_indices_are_never_followed(ops, wild):
    memory = Memory(ops)
    batch = batch_of(ops, [3, 200], [wild, wild], [0, 1, 2], [[wild]] * 2, [wild] * 2)
    assert np.isfinite(touch_every_cache(ops, batch, memory.pages, memory.states)).all()
    assert not any(np.any(each) for each in memory.contents())


def test_the_run_before_a_capture_touches_nothing_whatever_the_batch_holds(ops):
    memory = Memory(ops)
    batch = batch_of(ops, [3], [3], [-1130113270, -1138501878], [[0]], [0])  # bits of weights
    ops.device.live.fill_(0)
    touch_every_cache(ops, batch, memory.pages, memory.states)
    ops.device.live.fill_(EVERY_ROW)
    assert not any(np.any(each) for each in memory.contents())


@pytest.mark.full
@pytest.mark.skipif(ON_GPU, reason="a card cannot map memory without having it")
def test_pages_and_states_beyond_4_gib(ops):
    def run(spacing):
        def pages(size):
            return torch.from_numpy(sparse_mapping(2 * spacing + 2, size))

        def states(floats):
            return pages(2**8).view(torch.float32).view(2, -1)[:, :floats]

        positions, first = np.arange(18), 2 * spacing
        slots, table = first * PAGE_TOKENS + positions, [[first, first + 1]]
        return touch_every_cache(
            ops, batch_of(ops, positions, slots, [0, 18], table, [1]), pages, states
        )

    assert np.array_equal(run(2**26 - 1), run(8))


@Kernel
def _round_by_hand(out: Values, x: Values) -> None:
    place = tl.arange(0, 256)
    tl.store(out + place, round_weights(tl.load(x + place), tl.bfloat16, True))


def test_rounding_to_bfloat16_by_hand(ops):
    x, out = put(ops, normal(256) * 10.0 ** np.arange(-8, 8).repeat(16)), ops.buffer((128,))
    ops._launch(_round_by_hand, (1,), out.view(torch.bfloat16), x)
    assert torch.equal(out.view(torch.bfloat16), x.bfloat16())


@Kernel
def _square(out: Values, x: Values) -> None:
    place = 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)
    rounded = tl.load(x + place).to(tl.bfloat16)
    tl.store(out + place, dot(rounded, rounded))


def test_a_product_in_bfloat16_rounds_to_nearest_even(ops):
    x, out = put(ops, [1 + 2**-8, 1 + 3 * 2**-8, *normal(254)]), ops.buffer((256,))
    ops._launch(_square, (1,), out, x)
    rounded = x.view(16, 16).bfloat16().double()
    assert (out.view(16, 16) - rounded @ rounded).abs().max() < 1e-5


@Kernel
def _copy(out: Values, x: Values, shift: Count) -> None:
    tl.store(out + tl.program_id(0), tl.load(x + tl.program_id(0) + shift))


@pytest.mark.skipif(ON_GPU, reason="it checks the interpreter")
def test_the_sanitiser_sees_illegal_accesses_and_races(ops):
    x = put(ops, np.arange(9))
    ops._launch(_copy, (4,), x[:4], x[4:], 1)
    with pytest.raises(Exception, match="illegal access"):
        ops._launch(_copy, (4,), x[:4], x[4:], 2)
    with pytest.raises(AssertionError, match="race"):
        ops._launch(_copy, (4,), x, x, 1)
