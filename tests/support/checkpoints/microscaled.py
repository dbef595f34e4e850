"""Weights in NVFP4, MXFP4 and MXFP8, with what their makers' libraries decode them to."""

import json
import shutil
from functools import partial

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.checkpoints.editing import edit_json, edit_tensors
from support.checkpoints.quantised import Format, blocks
from support.checkpoints.tiny import write_hybrid


def compressed(preset, storage):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    args = scheme.weights
    library = BaseCompressor.get_value_from_registry(storage)

    def pack(weight):
        weight = weight.float()
        stored = {"weight": weight}
        overall = None
        if "nvfp4" in storage:
            overall = stored["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
            stored["input_global_scale"] = torch.ones(1)
        cut = blocks(weight, 1, args.group_size)
        scale, _ = calculate_qparams(cut.amin((1, 3)), cut.amax((1, 3)), args, global_scale=overall)
        stored = library.compress(stored | {"weight_scale": scale}, scheme)
        if overall is None:
            return stored, library.decompress(stored, scheme)["weight"].float()
        # The library's own `decompress` would round the products to bf16.
        levels = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, dtype=torch.float32)
        scales = stored["weight_scale"].float()
        return stored, dequantize(levels, scales, args=args, global_scale=overall)

    group = json.loads(scheme.model_dump_json())
    config = {"quant_method": "compressed-tensors", "format": storage}
    return Format(config | {"config_groups": {"group_0": group}}, pack)


NVFP4 = compressed("NVFP4", "nvfp4-pack-quantized")
MXFP4 = compressed("MXFP4", "mxfp4-pack-quantized")
MXFP8 = compressed("MXFP8", "mxfp8-quantized")


def under_modelopts_names(weight, form):
    stored, decoded = form.pack(weight)
    renamed = {"weight": stored["weight_packed"], "weight_scale": stored["weight_scale"]}
    if "weight_global_scale" in stored:
        renamed["weight_scale_2"] = 1 / stored["weight_global_scale"].squeeze()
        renamed["input_scale"] = torch.tensor(1.0)
    return renamed, decoded


def modelopt_fp8(weight, block=None):
    """One scale in all, as a scalar, or [row block, 1, input block, 1]."""
    cut = blocks(weight.float(), *block or weight.shape)
    scales = cut.abs().amax((1, 3), keepdim=True) / 448
    levels = (cut / scales).to(torch.float8_e4m3fn)
    levels, decoded = (
        each.flatten(2).flatten(0, 1)[: len(weight), : weight.shape[1]]
        for each in (levels, levels.float() * scales)
    )
    return {"weight": levels, "weight_scale": scales if block else scales.squeeze()}, decoded


def modelopt_fp8_by_channel(weight):
    stored, decoded = modelopt_fp8(weight, block=(1, weight.shape[1]))
    return stored | {"weight_scale": stored["weight_scale"].flatten()}, decoded


def modelopt_int8(weight, group=None):
    """The scales are [outputs], or [outputs, groups]."""
    groups = weight.float().unflatten(1, (-1, group or weight.shape[1]))
    scales = groups.abs().amax(2, keepdim=True) / 127
    levels = (groups / scales).round()
    stored = {"weight": levels.flatten(1).char(), "weight_scale": scales.squeeze(2).squeeze(1)}
    return stored, (levels * scales).flatten(1)


def modelopt(algorithm, pack, **fields):
    return Format({"quant_method": "modelopt", "quant_algo": algorithm} | fields, pack)


MICROSCALED = {
    "nvfp4": NVFP4,
    "mxfp4": MXFP4,
    "mxfp8": MXFP8,
    "modelopt nvfp4": modelopt("NVFP4", partial(under_modelopts_names, form=NVFP4)),
    "modelopt mxfp4": modelopt("W4A8_MXFP4_FP8", partial(under_modelopts_names, form=MXFP4)),
    "modelopt mxfp8": modelopt("MXFP8", MXFP8.pack),
    "modelopt fp8": modelopt("FP8", modelopt_fp8),
    "modelopt block fp8": modelopt("fp8_pb_wo", partial(modelopt_fp8, block=(128, 128))),
    "modelopt small block fp8": modelopt(
        "FP8_PB_WO", partial(modelopt_fp8, block=(32, 32)), group_size=32
    ),
    "modelopt channel fp8": modelopt("FP8_PER_CHANNEL_PER_TOKEN", modelopt_fp8_by_channel),
    "modelopt channel int8": modelopt("W8A16", modelopt_int8),
    "modelopt group int8": modelopt("INT8_PB_WO", partial(modelopt_int8, group=16), group_size=16),
}


def write_gpt_oss(folder, maker="openai"):
    """Writes a tiny gpt-oss with experts in 4 bits, and returns the folder of its unpacked twin."""
    write_hybrid(folder, "tiny-gpt-oss", hidden_size=96, intermediate_size=64, num_hidden_layers=2)
    twin = shutil.copytree(folder, folder.with_name(folder.name + "-unpacked"))
    pack = _openai_stack if maker == "openai" else _modelopt_stack
    packed, unpacked = {}, {}
    for name, stack in load_file(folder / "model.safetensors").items():
        if stack.dim() == 3:
            stored, decoded = pack(stack)
            unpacked[name], packed[name] = decoded.contiguous(), None
            packed |= {name + suffix: each.contiguous() for suffix, each in stored.items()}
    edit_tensors(folder, packed)
    edit_tensors(twin, unpacked)
    config = (
        {"quant_method": "mxfp4"} if maker == "openai" else MICROSCALED["modelopt nvfp4"].config
    )
    edit_json(folder / "config.json", quantization_config=config)
    return twin


def _openai_stack(stack):
    experts = [MXFP4.pack(expert.T.contiguous())[0] for expert in stack]
    levels = torch.stack([each["weight_packed"] for each in experts]).unflatten(-1, (-1, 16))
    scales = torch.stack([each["weight_scale"] for each in experts])
    decoded = convert_moe_packed_tensors(levels, scales, dtype=torch.float32)
    return {"_blocks": levels, "_scales": scales}, decoded


def _modelopt_stack(stack):
    """ModelOpt packs along the inputs, and transposes the levels and the scales back."""
    num_experts, inputs, outputs = stack.shape
    stored, decoded = MICROSCALED["modelopt nvfp4"].pack(stack.mT.reshape(-1, inputs))

    def stacked(rows):
        return rows.view(num_experts, outputs, -1).mT

    tensors = {"": stacked(stored["weight"]), "_weight_scale": stacked(stored["weight_scale"])}
    scalars = {f"_{suffix}": stored[suffix] for suffix in ("weight_scale_2", "input_scale")}
    return tensors | scalars, stacked(decoded)
