"""Writes random checkpoints in a model's real layout, with SmolLM2's tokenizer and packed experts.

`tests/make_model.py` is the command for this.
"""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.checkpoints.exl3 import random_matrix

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKERS = {  # config field: (SmolLM2's unused token, GLM's name for it)
    "image_token_id": ("<jupyter_start>", "<|image|>"),
    "video_token_id": ("<jupyter_text>", "<|video|>"),
    "image_start_token_id": ("<jupyter_code>", "<|begin_of_image|>"),
    "image_end_token_id": ("<jupyter_output>", "<|end_of_image|>"),
    "video_start_token_id": ("<jupyter_script>", "<|begin_of_video|>"),
    "video_end_token_id": ("<empty_output>", "<|end_of_video|>"),
}
GROUP = 32


def build(source, out):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    settings = json.loads(source.read_text())
    text = settings.get("text_config", settings)
    text.update(
        vocab_size=len(tokenizer),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    tokenizer.save_pretrained(out)
    seeing = "vision_config" in settings
    if seeing:
        for field, (unused, marker) in MARKERS.items():
            settings[field] = tokenizer.get_vocab()[unused]
            for file in out.glob("tokenizer*.json"):
                file.write_bytes(file.read_bytes().replace(unused.encode(), marker.encode()))
    (out / "config.json").write_text(json.dumps(settings))
    builder = (
        transformers.AutoModelForImageTextToText if seeing else transformers.AutoModelForCausalLM
    )
    model = builder.from_config(transformers.AutoConfig.from_pretrained(out), dtype=torch.bfloat16)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor.add_(0.2 * torch.randn(tensor.shape))
    model.save_pretrained(out)


def int4(weight):
    """The stored tensors of one linear layer, and the [out, in] weight that they stand for."""
    from compressed_tensors.compressors import pack_to_int32

    groups = weight.float().unflatten(1, (-1, GROUP))
    scale = (groups.abs().amax(-1, keepdim=True) / 7.5).bfloat16()
    levels = (groups / scale).round().clamp(-8, 7)
    stored = {
        "weight_packed": pack_to_int32(levels.flatten(1).to(torch.int8), 4).contiguous(),
        "weight_scale": scale.squeeze(-1),
        "weight_shape": torch.tensor(weight.shape),
    }
    return stored, (levels * scale).flatten(1)


def exl3(weight):
    """As `int4`, with GLM's width and codebook. Only the weight's shape and spread are kept."""
    return random_matrix(weight, bits=4, codebook="mcg")


INT4_WEIGHTS = {
    "num_bits": 4,
    "type": "int",
    "symmetric": True,
    "strategy": "group",
    "group_size": GROUP,
}
QUANTIZATION_CONFIGS = {
    int4: {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4_WEIGHTS}},
        "ignore": [
            "lm_head",
            "re:.*(_attn|shared_expert|visual).*",
            r"re:.*mlp\.(gate|gate_proj|up_proj|down_proj)$",
        ],
    },
    exl3: {
        "quant_method": "exl3",
        "bits": 4,
        "codebook": "mcg",
        "head_bits": 16,
        "scope": "glm53_routed_experts_only",
    },
}


def pack_experts(out, pack):
    shutil.rmtree(out / "unpacked", ignore_errors=True)
    shutil.copytree(
        out, out / "unpacked", ignore=shutil.ignore_patterns("*.safetensors", "unpacked")
    )
    twin = load_file(out / "model.safetensors")
    packed = dict(twin)
    for name in sorted(name for name in twin if ".experts." in name):
        stored, twin[name] = pack(packed.pop(name))
        packed.update({name.removesuffix("weight") + key: tensor for key, tensor in stored.items()})
    save_file(twin, out / "unpacked/model.safetensors", {"format": "pt"})
    save_file(packed, out / "packed.safetensors", {"format": "pt"})
    (out / "packed.safetensors").replace(out / "model.safetensors")
    settings = json.loads((out / "config.json").read_text())
    settings["quantization_config"] = QUANTIZATION_CONFIGS[pack]
    (out / "config.json").write_text(json.dumps(settings, indent=2))
