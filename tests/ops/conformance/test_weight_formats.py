"""Every weight format, from its stored tensors through each backend, against its oracle."""

import itertools

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from stoker.manifest.records import Piece
from stoker.ops.builds import has_integer_trellis, rounds_to_bfloat16
from stoker.ops.interface import Glu
from stoker.ops.layouts import SPAN, Layout, MatrixShape, padded
from stoker.ops.native import NativeOps
from stoker.ops.rows import Levels, Part, Trellis, decode
from stoker.ops.torch import TorchOps
from support.checkpoints.exl3 import MULTIPLIERS, decode_tiles, random_matrix, rounded_product
from support.checkpoints.exl3 import decode as decode_exl3
from support.checkpoints.quantised import FORMATS
from support.files import ROOT, outside_file
from support.kernels.comparison import Guarded, matrix, normal, put
from support.marks import full
from support.worker.declaring import load_matrices

HADAMARD = np.eye(1)
for _ in range(7):
    HADAMARD = np.kron([[1, 1], [1, -1]], HADAMARD) / 2**0.5


def load(ops, folder, config, modules, shape, pieces):
    tensors = {
        f"{m}.{key}": t.contiguous() for m, each in modules.items() for key, t in each.items()
    }
    save_file(tensors, folder / "model.safetensors")
    (loaded,) = load_matrices(ops, folder, config, (shape, pieces))
    return loaded


def product(ops, packed, x, outputs, size):
    """`size` rows at a time."""
    out, x = Guarded(ops, np.zeros((len(x), outputs))), put(ops, x)
    for row in range(0, len(x), size):
        ops.linear(out.out[row : row + size], x[row : row + size], packed)
    return out.result()


def assert_decodes(ops, folder, config, stored, want, tolerance=0.0):
    """The identity reads each weight back through the GEMM, by one row and by many."""
    rows, inputs = want.shape
    for backend in (ops, TorchOps("float32", 1)):
        whole = [Piece("m.weight", (rows, inputs), 0, rows)]
        packed = load(backend, folder, config, {"m": stored}, MatrixShape(rows, inputs), whole)
        for size in (15 if "interpreted" in backend.description else 1, inputs):
            got = product(backend, packed, np.eye(inputs), rows, size)
            np.testing.assert_allclose(got.T, want.float(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("stored_as", [torch.bfloat16, torch.float32])
def test_a_format_decodes_as_its_oracle_does(plain_ops, tmp_path, name, stored_as):
    stored, want = FORMATS[name].pack(torch.tensor(normal(40, 160)).to(stored_as))
    tolerance = 1e-5 if name == "exl3" else 0
    assert_decodes(plain_ops, tmp_path, FORMATS[name].config, stored, want, tolerance)


@pytest.mark.parametrize("name", ["int4 by channel", "int8", "fp8 by tensor", "block fp8", "exl3"])
def test_ragged_sizes_decode(plain_ops, tmp_path, name):
    stored, want = FORMATS[name].pack(torch.tensor(normal(131, 77)))
    tolerance = 1e-5 if name == "exl3" else 0
    assert_decodes(plain_ops, tmp_path, FORMATS[name].config, stored, want, tolerance)


GPTQ = {"quant_method": "gptq", "group_size": 32}
LIBRARY_CASES = {
    "awq": {"quant_method": "awq", "group_size": 32, "version": "GEMM"},
    "gptq4": GPTQ,
    "gptq4 by channel": GPTQ | {"group_size": -1},
    "gptq4 reordered": GPTQ | {"desc_act": True},
    "gptq8": GPTQ | {"dynamic": {"+:.*m": {"bits": 8}}},
    "gptq8 reordered": GPTQ | {"bits": 8},  # the tensors decide, whatever desc_act says
    "compressed reordered": FORMATS["int4"].config,
}


@pytest.mark.parametrize("name", LIBRARY_CASES)
def test_stored_answers_of_the_formats_own_libraries(plain_ops, tmp_path, name):
    vectors = load_file(ROOT / "tests/vectors/vectors.safetensors")
    stored = {key.split(".")[1]: t for key, t in vectors.items() if key.startswith(f"{name}.")}
    assert_decodes(plain_ops, tmp_path, LIBRARY_CASES[name], stored, stored.pop("decoded"))


@pytest.fixture(scope="module")
def exl3_vectors():
    return load_file(outside_file("reference/configs/exl3-vectors.safetensors"))


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("codebook", ["3inst", "mcg", "mul1"])
def test_exl3_tiles(plain_ops, tmp_path, exl3_vectors, bits, codebook):
    stored = {"trellis": exl3_vectors[f"tile.k{bits}.trellis"].expand(8, 8, -1)}
    stored |= {"suh": torch.ones(128).half(), "svh": torch.ones(128).half()}
    stored |= {} if codebook == "3inst" else {codebook: torch.zeros((), dtype=torch.int32)}
    tiles = exl3_vectors[f"tile.k{bits}.{codebook}"].double().numpy()
    want = torch.tensor(HADAMARD @ np.tile(tiles, (8, 8)) @ HADAMARD).T  # values reach 200
    assert_decodes(plain_ops, tmp_path, {"quant_method": "exl3"}, stored, want, 5e-5)


def test_exl3_linear(plain_ops, tmp_path, exl3_vectors):
    stored = {key: exl3_vectors[f"linear.{key}"] for key in ("trellis", "suh", "svh", "mcg")}
    want = exl3_vectors["linear.expected_in_by_out"].T
    assert_decodes(plain_ops, tmp_path, {"quant_method": "exl3"}, stored, want, 1e-4)


def test_exl3_signs_of_older_files(plain_ops, tmp_path):
    stored, want = FORMATS["exl3"].pack(torch.tensor(normal(128, 256)))
    for side in ("su", "sv"):
        scales = stored.pop(f"{side}h")
        want = want / (scales.abs() if side == "su" else scales.abs()[:, None])
        stored[side] = ((scales < 0).view(-1, 16) << torch.arange(16)).sum(1).short()
    assert_decodes(plain_ops, tmp_path, {"quant_method": "exl3"}, stored, want, 2e-5)


@pytest.mark.parametrize("codebook", ["3inst", "mcg", "mul1"])
def test_exl3_rounds_nearly_every_state_as_float16_does(plain_ops, codebook):
    """One value rounded the other way would be off by 1e-4 or more."""
    data, ones = (
        np.random.default_rng(0).integers(0, 256, (8, 256 * 256), "u1"),
        np.ones(4096, "f4"),
    )
    rows, layout = Trellis(data, ones[:128], ones, 0, 4096), Layout("trellis", 8, codebook=codebook)
    packed = plain_ops.matrix(MatrixShape(4096, 128), [[Part(layout, 4096, [rows])]])
    got, want = (
        product(plain_ops, packed, HADAMARD, 4096, 128),
        HADAMARD @ decode(rows, layout, None).T,
    )
    assert np.abs((got - want).reshape(-1, 128) @ HADAMARD).max() < 2e-5


def rounded(x, largest):
    spans = np.pad(x, [(0, 0), (0, -x.shape[1] % SPAN)]).reshape(len(x), -1, SPAN)
    top = np.maximum(np.abs(spans).max(-1, keepdims=True), np.float32(1e-30))
    return ((spans * (largest / top).astype(float)).round() * top / largest).reshape(len(x), -1)[
        :, : x.shape[1]
    ]


@pytest.mark.parametrize("name", FORMATS)
def test_products_match_the_twin_with_the_same_bits_in_any_batch(kernels, tmp_path, name):
    ops, form, x = NativeOps("bfloat16", 3, kernels), FORMATS[name], normal(61, 192)
    x[3, :70], x[4], x[5] = 0, 5, -5  # empty spans, and the largest sums
    stored, weight = form.pack(torch.tensor(normal(136, 192)))
    packed = load(
        ops,
        tmp_path,
        form.config,
        {"m": stored},
        MatrixShape(136, 192),
        [Piece("m.weight", (136, 192), 0, 136)],
    )
    got, weight = product(ops, packed, x, 136, 61), weight.numpy()
    for size in (1, 2, 3, 5, 7, 13):
        assert np.array_equal(product(ops, packed, x, 136, size), got)
    integer = "portable" not in ops.description and not ({"fp8", "exl3"} & {*name.split()})
    if integer:
        order = np.argsort(np.asarray(stored.get("g_idx", range(192))), stable=True)
        x, weight = rounded(x[:, order], 32767 if "int8" in name else 127), weight[:, order]
    np.testing.assert_allclose(got, x @ weight.T, rtol=0, atol=1e-3)


def trellis_experts(ops, stored, outputs, inputs):
    """Returns two equal experts, since only experts are multiplied as integers."""
    codebook = next((name for name in MULTIPLIERS if name in stored), "3inst")
    data = stored["trellis"].flatten(1).view(torch.uint8).numpy()
    rows = Trellis(data, stored["suh"].float().numpy(), stored["svh"].float().numpy(), 0, outputs)
    layout = Layout("trellis", stored["trellis"].shape[-1] // 16, codebook=codebook)
    return ops.matrix(MatrixShape(outputs, inputs, 2), [[Part(layout, outputs, [rows])]] * 2)


def expert_product(ops, packed, x, outputs, size):
    first, second = np.hsplit(product(ops, packed, np.hstack([x, x]), 2 * outputs, size), 2)
    assert np.array_equal(first, second, equal_nan=True)
    return first


def test_exl3_experts_are_not_rounded_in_float16(kernels):
    ops, x = NativeOps("float16", 1, kernels), normal(3, 256)
    stored, weight = random_matrix(torch.randn(128, 256))
    got = expert_product(ops, trellis_experts(ops, stored, 128, 256), x, 128, 3)
    want = x @ weight.numpy().T
    np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * want.std())


@pytest.mark.parametrize(
    "bits, codebook, inputs",
    [
        *itertools.product([3, 4], MULTIPLIERS, [250]),
        *(full(*case) for case in itertools.product([1, 2, 5, 6, 7, 8], MULTIPLIERS, [250])),
        full(4, "mcg", 4096),
    ],
)
def test_exl3_in_16_bits_has_the_same_bits_in_any_batch(kernels, bits, codebook, inputs):
    ops, x = NativeOps("bfloat16", 3, kernels), normal(29, inputs)
    stored, weight = random_matrix(torch.randn(256, padded(inputs, 128)), bits, codebook)
    packed = trellis_experts(ops, stored, 200, inputs)
    got = expert_product(ops, packed, x, 200, len(x))
    for size in (1, 2, 3, 5, 12):
        assert np.array_equal(expert_product(ops, packed, x, 200, size), got)
    exact = x @ weight[:200, :inputs].numpy().T
    # Rounding both the weights and the activations to bf16 would cost 0.0024.
    assert np.linalg.norm(got - exact) < 0.0027 * np.linalg.norm(exact)
    want = (
        rounded_product(x, stored)[:, :200] if has_integer_trellis(ops.instruction_set) else exact
    )
    np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * exact.std())


@pytest.mark.parametrize("codebook", MULTIPLIERS)
def test_exl3_sums_stay_exact_at_their_largest(kernels, codebook):
    """Every weight is the largest that a repeating byte gives, and every rotated input is alike."""
    ops, ones = NativeOps("bfloat16", 1, kernels), torch.ones(128)
    tiles = (torch.arange(256) * 0x0101).short()[:, None].expand(-1, 128).contiguous()
    largest = tiles[decode_tiles(tiles, codebook)[:, 0, 0].abs().argmax()]
    stored = {"trellis": largest.expand(8, 8, -1).contiguous(), "suh": ones, "svh": ones}
    stored[codebook] = None
    x = np.eye(1, 128).repeat(3, 0) + normal(3, 128) / 1000
    packed = trellis_experts(ops, stored, 128, 128)
    got = expert_product(ops, packed, x, 128, 3)
    assert np.array_equal(expert_product(ops, packed, x, 128, 1), got)
    want = x @ decode_exl3(stored["trellis"], ones, ones, codebook).numpy()
    np.testing.assert_allclose(got, want, rtol=0, atol=0.01 * np.abs(want).max())


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("size", [1, 3])
def test_exl3_keeps_a_broken_activation_to_its_row(kernels, poison, size):
    ops, x = NativeOps("bfloat16", 1, kernels), normal(3, 256)
    x[1, 140], x[2] = poison, 0
    packed = trellis_experts(ops, random_matrix(torch.randn(128, 256))[0], 128, 256)
    got = expert_product(ops, packed, x, 128, size)
    assert np.isfinite(got).sum(1).tolist() == [128, 0, 128] and not got[2].any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("group, inputs", [(8, 77), (32, 77), (128, 300), (4096, 4096)])
def test_fp8_experts_keep_every_level_in_any_batch(kernels, dtype, group, inputs):
    """The first outputs have zeros and subnormals, which the others' lines lack."""
    ops, x, random = NativeOps(dtype, 3, kernels), normal(37, inputs), np.random.default_rng(0)
    data = random.integers(8, 127, (85, inputs), np.uint8)
    data[:20] = random.integers(0, 12, (20, inputs))
    data |= random.integers(0, 2, data.shape, np.uint8) << 7
    scales = random.uniform(0.5, 2, (85, -(-inputs // group))).astype(np.float32)
    rows = Levels(
        data.ravel(), 8 * inputs * np.arange(85), 8 * np.arange(inputs), False, scales, None
    )
    part = Part(Layout("float8", 8, group), 85, [rows])
    packed = ops.matrix(MatrixShape(85, inputs, 2), [[part]] * 2)
    got = expert_product(ops, packed, x, 85, len(x))
    for size in (1, 2, 3, 4, 5, 6, 7, 8, 9, 17):
        assert np.array_equal(expert_product(ops, packed, x, 85, size), got)
    if dtype == "bfloat16" and group >= SPAN and rounds_to_bfloat16(ops.instruction_set):
        x = torch.tensor(x).bfloat16().float().numpy()
    levels = torch.tensor(data).view(torch.float8_e4m3fn).double().numpy()
    want = x @ (levels * scales.repeat(group, 1)[:, :inputs]).T
    assert (np.abs(got - want) < 2e-5 * want.std(0)).all()


@pytest.mark.parametrize("name", ["int4", "int8"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_broken_activation_is_not_rounded_away(kernels, name, poison):
    ops, x = NativeOps("bfloat16", 1, kernels), normal(3, 70)
    x[1, 40] = poison
    packed = matrix(ops, normal(1, 20, 70), layout=Layout(name, int(name[-1]), SPAN, "bfloat16"))
    assert np.isfinite(product(ops, packed, x, 20, 3)).sum(1).tolist() == [20, 0, 20]


@pytest.mark.parametrize("first", ["int4", "gptq reordered", "exl3", "block fp8"])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
def test_pieces_in_different_layouts_make_one_matrix(plain_ops, tmp_path, first, gated, mixed):
    form, values = FORMATS[first], torch.tensor(normal(2, 200, 64)) / 8
    (a, one), (b, other) = form.pack(values[0]), form.pack(values[1])
    if mixed:
        b, other = {"weight": values[1]}, values[1]
    pieces = [Piece("a.weight", (200, 64), 110, 37), Piece("b.weight", (200, 64), 3, 37)]
    shape, x = MatrixShape(74 // (1 + gated), 64, gated=gated), normal(9, 64)
    packed = load(plain_ops, tmp_path, form.config, {"a": a, "b": b}, shape, pieces)
    out, bias = Guarded(plain_ops, np.zeros((9, shape.outputs))), normal(74)
    plain_ops.linear(
        out.out, put(plain_ops, x), packed, put(plain_ops, bias), 0.5, glu=Glu(limit=1)
    )
    want = torch.tensor(x) @ torch.cat([one[110:147], other[3:40]]).T + torch.tensor(bias)
    if gated:
        want = torch.nn.functional.silu(want[:, :37].clamp(max=1)) * want[:, 37:].clamp(-1, 1)
    np.testing.assert_allclose(out.result(), want / 2, rtol=0, atol=1e-5)
