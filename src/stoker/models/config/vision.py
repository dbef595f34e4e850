"""Vision towers: `vision_config`, and how the image processor's files say to normalise pixels."""

from typing import Any

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.model_files import ModelFiles
from stoker.layers.rope import Positive
from stoker.models.config import unsupported
from stoker.models.config.common import Count, VisionConfig, stated

_CLIP = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}


class GlmVisionConfig(VisionConfig, kw_only=True):
    hidden_size: Count = 1024
    intermediate_size: Count = 4096
    patch_size: Count = 14
    temporal_patch_size: Count = 2
    out_hidden_size: Count = 1536
    projection_intermediate_size: Count = 10240
    attention_bias: bool = True
    rms_norm_eps: float = 1e-5
    swiglu_limit: Positive = 10.0
    rope_theta: Positive = 10000.0
    hidden_act: str = "silu"


class SiglipConfig(VisionConfig, kw_only=True):
    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 16
    patch_size: Count = 32
    image_size: Count = 224
    layer_norm_eps: float = 1e-6
    hidden_act: str = "gelu_pytorch_tanh"


class _Processor(msgspec.Struct):
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    do_rescale: bool = True
    do_normalize: bool = True
    rescale_factor: float = 1 / 255
    max_image_tokens: Count = 8000
    max_image_size: dict[str, Count] = {}
    patch_size: Count = 14
    merge_size: Count = 2
    image_seq_len: Count = 169


def vision_config(files: ModelFiles, model_type: str, text_width: int) -> VisionConfig | None:
    if model_type not in ("glm5_next", "idefics3"):
        return None
    raw = files.config
    fields = stated(msgspec.convert(raw.get("vision_config") or {}, dict[str, Any]))
    processor = _read_processor(files, _CLIP if model_type == "glm5_next" else {})
    scale = processor.rescale_factor if processor.do_rescale else 1
    spreads = [*zip(processor.image_mean, processor.image_std, strict=True)]
    spreads = spreads if processor.do_normalize else [(0, 1)] * 3
    fields["gains"] = [scale / spread for _, spread in spreads]
    fields["offsets"] = [-mean / spread for mean, spread in spreads]
    fields["most_tokens"] = processor.max_image_tokens
    if model_type == "idefics3":
        return _siglip(fields | {"merge": raw.get("scale_factor", 2)}, processor)

    unsupported.check_fields(files.image_settings(), unsupported.GLM_IMAGES)
    fields |= stated(msgspec.convert(fields.get("rope_parameters", {}), dict[str, Any]))
    fields["num_hidden_layers"] = fields.get("num_hidden_layers") or fields.get("depth", 24)
    fields["num_attention_heads"] = fields.get("num_attention_heads") or fields.get("num_heads", 16)
    fields["merge"] = fields.get("spatial_merge_size", 2)
    config = msgspec.convert(fields, GlmVisionConfig, strict=False)
    if config.hidden_act.lower() not in ("silu", "swish"):
        raise StartupError(f"the vision tower's {short_repr(config.hidden_act)} is not implemented")
    if config.hidden_size % (4 * config.num_attention_heads):
        raise StartupError("the vision tower's heads must be a multiple of 4 wide")
    if config.out_hidden_size != text_width:
        raise StartupError("the vision tower's out_hidden_size differs from hidden_size")
    if (processor.patch_size, processor.merge_size) != (config.patch_size, config.merge):
        raise StartupError("the processor's patch_size or merge_size is not the vision tower's")
    return config


def _siglip(fields: dict[str, Any], processor: _Processor) -> SiglipConfig:
    config = msgspec.convert(fields, SiglipConfig, strict=False)
    tokens, left_over = divmod(config.image_size, config.patch_size * config.merge)
    config.most_tokens = tokens**2
    if config.hidden_act.lower() not in ("gelu_pytorch_tanh", "gelu"):
        raise StartupError(f"the vision tower's {short_repr(config.hidden_act)} is not implemented")
    if left_over or config.hidden_size % config.num_attention_heads:
        raise StartupError("the vision tower's image_size or hidden_size does not divide evenly")
    if processor.max_image_size.get("longest_edge", 364) != config.image_size:
        raise StartupError("the vision tower's image_size is not the processor's max_image_size")
    if processor.image_seq_len != config.most_tokens:
        raise StartupError(f"the processor's image_seq_len is not the tower's {config.most_tokens}")
    return config


def _read_processor(files: ModelFiles, defaults: dict[str, Any]) -> _Processor:
    try:
        return msgspec.convert(defaults | files.image_settings(), _Processor, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"the image processor's settings beside it: {error}") from None
