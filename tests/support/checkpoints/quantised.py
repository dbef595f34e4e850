"""Quantising a weight into each checkpoint format, with the weight that the result stands for.

compressed-tensors and block FP8 are decoded by their own libraries. AWQ and GPTQ are packed here;
`vectors` holds their libraries' answers.
"""

import json
import math
import shutil
from functools import partial
from typing import NamedTuple

import torch
from compressed_tensors.compressors import NaiveQuantizationCompressor, PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file
from torch.nn.functional import pad
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from stoker.weights.checkpoint import ITEM_BYTES
from support.checkpoints.editing import edit_json, edit_tensors
from support.checkpoints.exl3 import random_matrix
from support.checkpoints.tiny import write_hybrid, write_model

QUANTISABLE_SIZES = {"hidden_size": 64, "intermediate_size": 96}
QUANTISABLE_MOE = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "head_dim": 16,
}


class Format(NamedTuple):
    config: dict
    pack: object  # weight -> (stored tensors by suffix, the weight that they stand for)


def blocks(weight, rows, inputs):
    """[block row, row, block column, column], padded with zeros."""
    whole = pad(weight, (0, -weight.shape[1] % inputs, 0, -len(weight) % rows))
    return whole.view(-1, rows, whole.shape[1] // inputs, inputs)


def compressed(storage, **weights):
    args = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    library = PackedQuantizationCompressor if "pack" in storage else NaiveQuantizationCompressor

    def pack(weight):
        block = args.block_structure or (1, args.group_size or weight.shape[1])
        cut = blocks(weight.float(), *weight.shape if args.strategy == "tensor" else block)
        scale, zero = calculate_qparams(cut.amin((1, 3)), cut.amax((1, 3)), args)
        if args.strategy == "tensor":
            scale, zero = scale.view(1), zero.view(1)
        scale = scale.to(weight.dtype)
        stored = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        stored = library.compress(stored, scheme)
        return stored, library.decompress(stored | {"weight_scale": scale.float()}, scheme)[
            "weight"
        ]

    group = json.loads(scheme.model_dump_json())
    config = {"quant_method": "compressed-tensors", "format": storage}
    return Format(config | {"config_groups": {"group_0": group}}, pack)


def block_fp8(weight, side):
    cut = blocks(weight.float(), side, side)
    scales = cut.abs().amax((1, 3), keepdim=True) / 448
    levels = (cut / scales).to(torch.float8_e4m3fn).flatten(2).flatten(0, 1)
    decoded = Fp8Dequantize(None)._dequantize_one(levels, scales[:, 0, :, 0], torch.float32)
    inside = slice(len(weight)), slice(weight.shape[1])
    return {"weight": levels[inside], "weight_scale_inv": scales[:, 0, :, 0]}, decoded[inside]


def words(levels, bits, order=None):
    """Packs along the last dimension."""
    fields = pad(levels.long(), (0, -levels.shape[-1] % (32 // bits))).unflatten(
        -1, (-1, 32 // bits)
    )
    return (fields[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1).int()


def transposed(weight, method, bits=4, group=32, reordered=False):
    inputs, top = weight.shape[1], 2**bits - 1
    groups = (torch.randperm(inputs) if reordered else torch.arange(inputs)) // group
    members = [weight[:, groups == index].float() for index in range(-(-inputs // group))]
    low = torch.stack([each.amin(1).clamp(max=0) for each in members])
    high = torch.stack([each.amax(1).clamp(min=0) for each in members])
    scales = ((high - low) / top).half()
    zeros = (-low / scales).round().clamp(0, top)
    levels = (weight.T / scales[groups].float() + zeros[groups]).round().clamp(0, top)
    decoded = ((levels - zeros[groups]) * scales[groups]).T
    if method == "awq":
        pack = partial(words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
        return {"qweight": pack(levels), "qzeros": pack(zeros), "scales": scales}, decoded
    stored = {"qweight": words(levels.T, bits).T, "scales": scales, "g_idx": groups.int()}
    return stored | {"qzeros": words((zeros - int(method == "gptq")) % 2**bits, bits)}, decoded


def gptq(bits, group, reordered=False, packing="gptq"):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": reordered}
    pack = partial(transposed, method=packing, bits=bits, group=group, reordered=reordered)
    return Format(config | {"checkpoint_format": packing}, pack)


def exl3(weight, **options):
    """A random trellis with the weight's spread, padded as EXL3 pads it."""
    whole = torch.randn([-(-side // 128) * 128 for side in weight.shape]) * weight.float().std()
    stored, decoded = random_matrix(whole.nan_to_num(0.1), **options)
    return stored, decoded[: len(weight), : weight.shape[1]]


PACKED, GROUPS = "pack-quantized", {"strategy": "group", "group_size": 32}
FORMATS = {
    "int4": compressed(PACKED, num_bits=4, **GROUPS),
    "int4 with zeros": compressed(PACKED, num_bits=4, symmetric=False, **GROUPS),
    "int4 in 16s": compressed(PACKED, num_bits=4, strategy="group", group_size=16),
    "int4 by channel": compressed(PACKED, num_bits=4, symmetric=False, strategy="channel"),
    "int8 packed": compressed(PACKED, num_bits=8, **GROUPS),
    "int8 packed with zeros": compressed(PACKED, num_bits=8, symmetric=False, **GROUPS),
    "int8": compressed("int-quantized", strategy="channel"),
    "int8 by tensor with zeros": compressed("int-quantized", strategy="tensor", symmetric=False),
    "fp8 by channel": compressed("float-quantized", type="float", strategy="channel"),
    "fp8 by tensor": compressed("float-quantized", type="float", strategy="tensor"),
    "fp8 by block": compressed(
        "float-quantized", type="float", strategy="block", block_structure=[16, 32]
    ),
    "block fp8": Format(
        {"quant_method": "fp8", "weight_block_size": [64, 64]}, partial(block_fp8, side=64)
    ),
    "awq": Format({"quant_method": "awq", "group_size": 32}, partial(transposed, method="awq")),
    "gptq": gptq(4, 64),
    "gptq reordered": gptq(4, 32, reordered=True),
    "gptq v2 int8": gptq(8, 32, packing="gptq_v2"),
    "exl3": Format({"quant_method": "exl3"}, exl3),
}


def quantise_folder(folder, form, chosen):
    """Packs the 2-D weights that `chosen` accepts. Returns the folder of the unpacked twin."""
    torch.manual_seed(0)
    twin = shutil.copytree(folder, folder.with_name(folder.name + "-unpacked"))
    packed, unpacked = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if weight.dim() == 2 and name.endswith(".weight") and chosen(name):
            stored, decoded = form.pack(weight)
            unpacked[name], packed[name] = decoded.contiguous(), None
            packed |= {name[: -len("weight")] + key: t.contiguous() for key, t in stored.items()}
    assert packed
    edit_tensors(folder, packed)
    edit_tensors(twin, unpacked)
    edit_json(folder / "config.json", quantization_config=form.config)
    return twin


def write_quantisable(folder, family):
    if family == "glm":
        sizes = {"moe_intermediate_size": 32, "intermediate_size": 64, "q_lora_rank": 32}
        sizes |= {"kv_lora_rank": 32, "v_head_dim": 16}
        write_hybrid(
            folder, "tiny-glm5-next", **sizes, linear_attn_config={"num_heads": 8, "head_dim": 32}
        )
    elif family == "qwen3_next":
        write_hybrid(folder, "tiny-qwen3-next")
    else:
        write_model(
            folder, family, **QUANTISABLE_SIZES, **QUANTISABLE_MOE if family == "qwen3_moe" else {}
        )
    return folder


def write_sparse_shards(folder, listing, shards=120):
    tensors = [
        (group["prefix"].format(L=layer, E=expert) + name, entry)
        for group in listing["groups"]
        for layer in group.get("L", [0])
        for expert in range(group.get("E_count", 1))
        for name, entry in group["tensors"].items()
    ]
    files = {}
    for shard in range(shards):
        header, end, path = {}, 0, folder / f"model-{shard:05}.safetensors"
        for name, entry in tensors[shard::shards]:
            size = math.prod(entry["shape"]) * ITEM_BYTES[entry["dtype"]]
            header[name], files[name] = entry | {"data_offsets": [end, end + size]}, path.name
            end += size
        text = json.dumps(header).encode()
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


UP_PROJ = "model.layers.0.mlp.up_proj"
