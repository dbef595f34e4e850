"""AutoRound's packings and widths, and the formats that its `extra_config` gives single modules."""

import re
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from stoker.contract.errors import StartupError
from stoker.weights.quant_config import read_schemes
from support.checkpoints.editing import edit_json, edit_tensors
from support.checkpoints.microscaled import MICROSCALED
from support.checkpoints.quantised import FORMATS, Format, quantise_folder
from support.checkpoints.tiny import write_model
from support.marks import full
from support.worker.declaring import decode_module
from support.worker.in_process import assert_same_logprobs
from support.worker.ranks import parallel_settings, ranks_in_threads

WEIGHT = torch.randn(96, 128, generator=torch.Generator().manual_seed(0))
CONFIG = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}


def bit_stream(levels, bits):
    """Packs the last dimension into words, lowest bits first, with no gap between two levels."""
    spread = levels.numpy().astype(np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8) & 1
    data = np.packbits(spread.reshape(len(levels), -1), axis=1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(data).view(np.int32))


def rounded(weight, bits, group, sym):
    """Returns levels of [outputs, groups, inputs], and the scales and zero points of each group."""
    groups, top = weight.float().unflatten(1, (-1, group)), 2**bits - 1
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    scales = ((high - low) / top).half().float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if sym else (-low / scales).round().clamp(1, top)
    return (groups / scales + zeros).round().clamp(0, top), scales, zeros


def pack(weight, bits=4, group=32, sym=False, offset=1):
    levels, scales, zeros = rounded(weight, bits, group, sym)
    stored = {
        "qweight": bit_stream(levels.flatten(1), bits).T,
        "qzeros": bit_stream(zeros[..., 0].T - offset, bits),
        "scales": scales[..., 0].T.half(),
    }
    return stored, ((levels - zeros) * scales).flatten(1)


@pytest.mark.parametrize("sym", [False, True])
@pytest.mark.parametrize("bits", range(2, 9))
def test_every_width_is_decoded_and_stays_packed(tmp_path, monkeypatch, bits, sym):
    monkeypatch.setattr("stoker.weights.formats.UNPACKED_LEVELS", 64 * 128)
    stored, want = pack(WEIGHT, bits, sym=sym)
    layout, got = decode_module(tmp_path, CONFIG | {"bits": bits, "sym": sym}, stored, want.shape)
    assert (layout.bits, layout.zeros) == (8 if bits == 7 else bits, not sym)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    "changes, packer",
    [
        ({"packing_format": "auto_round:auto_gptq"}, pack),
        ({"packing_format": "auto_round"}, partial(pack, offset=0)),
        ({"packing_format": "auto_round:gptqmodel"}, partial(pack, offset=0)),
        ({"packing_format": "auto_round:auto_awq"}, FORMATS["awq"].pack),
        ({"group_size": -1}, partial(pack, group=128)),
        ({"quant_method": "intel/auto-round", "backend": "gptq:exllamav2"}, pack),
        ({"backend": "auto_round:exllamav2"}, partial(pack, offset=0)),
        ({"data_type": "nv_fp", "group_size": 16}, MICROSCALED["nvfp4"].pack),
        ({"data_type": "mx_fp"}, MICROSCALED["mxfp4"].pack),
        ({"data_type": "mx_fp", "bits": 8}, MICROSCALED["mxfp8"].pack),
        ({"data_type": "fp", "bits": 8, "group_size": -1}, FORMATS["fp8 by channel"].pack),
        ({"data_type": "fp", "bits": 8, "group_size": 0}, FORMATS["fp8 by tensor"].pack),
        ({"data_type": "fp", "bits": 8, "group_size": [32, 32]}, None),
    ],
)
def test_every_packing_is_decoded(tmp_path, changes, packer):
    stored, want = packer(WEIGHT) if packer else FORMATS["block fp8"].pack(WEIGHT, side=32)
    stored.pop("weight_zero_point", None)
    _, got = decode_module(tmp_path, CONFIG | {"sym": False} | changes, stored, want.shape)
    np.testing.assert_allclose(got, want, rtol=3e-7)


@pytest.mark.full
@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize(
    "packing, module",
    [("auto_round:auto_gptq", "qlinear_torch_zp"), ("auto_round", "qlinear_torch")],
)
def test_what_auto_round_packs_is_decoded_as_it_decodes_it(tmp_path, packing, module, bits):
    library = pytest.importorskip(f"auto_round_extension.torch.{module}")
    levels, scales, zeros = rounded(WEIGHT, bits, 32, sym=False)
    linear = torch.nn.Linear(128, 96, bias=False)
    linear.weight.data = ((levels - zeros) * scales).flatten(1)
    layer = library.QuantLinear(bits, 32, 128, 96, bias=False)
    layer.device = "cpu"  # as its exporter sets it
    layer.pack(linear, scales[..., 0], zeros[..., 0], device="cpu")
    config = CONFIG | {"bits": bits, "sym": False, "packing_format": packing}
    _, got = decode_module(tmp_path, config, layer.state_dict(), WEIGHT.shape)
    # The library multiplies in fp16.
    np.testing.assert_array_equal(got.astype(np.float16), layer(torch.eye(128)).T)


@pytest.mark.parametrize("layout", ["tp=2", full(""), full("tp=2 ep")])
def test_extra_config_gives_modules_formats_of_their_own(tmp_path, layout):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "head_dim": 16, "num_experts": 4}
    sizes |= {"num_attention_heads": 4, "num_experts_per_tok": 2, "num_hidden_layers": 2}
    write_model(folder := tmp_path / "packed", "qwen3_moe", **sizes)
    twin = shutil.copytree(folder, tmp_path / "twin")
    extra = {
        "gate_proj": {},
        "q_proj": {"bits": 8, "group_size": 64},
        "o_proj": {"bits": 3, "sym": False},
        "up_proj": {"bits": 2, "group_size": 16, "sym": False},
        "down_proj": {"bits": 5},
        "v_proj": {"bits": 6, "sym": False},
    }
    for part, changes in extra.items():
        stated = CONFIG | {"sym": True} | changes
        packer = partial(pack, bits=stated["bits"], group=stated["group_size"], sym=stated["sym"])
        unpacked = quantise_folder(folder, Format({}, packer), re.compile(part).search)
        tensors = load_file(unpacked / "model.safetensors")
        edit_tensors(twin, {name: each for name, each in tensors.items() if part in name})
        shutil.rmtree(unpacked)
    listed = {f".*{part}.*": changes for part, changes in extra.items()}
    listed["model.layers.0.self_attn.k_proj"] = {"bits": 16, "data_type": "float"}
    stated = CONFIG | {"sym": True, "extra_config": listed}
    edit_json(folder / "config.json", quantization_config=stated)
    with ranks_in_threads(folder, dtype="float32", **parallel_settings(layout)) as ranks:
        assert_same_logprobs(ranks[0], twin)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"bits": 1}, "1-bit auto-round"),
        ({"data_type": "mx_int"}, "4-bit 'mx_int'"),
        ({"data_type": "nvfp4_v2"}, "4-bit 'nvfp4_v2'"),
        ({"packing_format": "auto_round:mlx"}, "'auto_round:mlx' packing"),
        (
            {"packing_format": "auto_round:auto_awq", "extra_config": {"a": {"bits": 8}}},
            "8-bit awq",
        ),
        ({"rotation_config": {"block_size": 32}}, "rotation_config"),
    ],
)
def test_what_is_not_implemented_is_named(changes, message):
    with pytest.raises(StartupError, match=f"{message}.* is not implemented"):
        read_schemes(CONFIG | changes)
