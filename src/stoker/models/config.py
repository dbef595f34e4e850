"""config.json, read into one description that every decoder family shares."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from stoker.contract.errors import StartupError, brief
from stoker.contract.files import read_json
from stoker.layers.rope import Positive, Rope

Count = Annotated[int, msgspec.Meta(gt=0)]


class DecoderConfig(msgspec.Struct, kw_only=True):
    """Fields have config.json's names, and transformers' defaults where it has common ones."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Count
    max_position_embeddings: Count
    rope: Rope
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    sliding_window: Count | None = None
    attention_bias: bool = False
    mlp_bias: bool = False

    num_experts: Annotated[int, msgspec.Meta(ge=0)] = 0
    num_experts_per_tok: Count = 1
    moe_intermediate_size: Count | None = None  # None: `intermediate_size`
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] = []

    attention_multiplier: float | None = None  # None: head_dim ** -0.5
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0

    # Fixed by the family, not by the file.
    qkv_bias: bool = False  # a bias on queries, keys and values alone
    head_norm: bool = False
    moe_module: str = "mlp"

    @property
    def context_limit(self) -> int:
        """YaRN is often added to a config without raising the limit that it states."""
        stretched = self.rope.original_max_position_embeddings * self.rope.factor
        return max(self.max_position_embeddings, int(stretched) * (self.rope.rope_type == "yarn"))

    def has_experts(self, layer: int) -> bool:
        sparse = layer not in self.mlp_only_layers and (layer + 1) % self.decoder_sparse_step == 0
        return self.num_experts > 0 and sparse


class _Sizes(msgspec.Struct):
    """The fields that other fields' defaults are worked out from."""

    hidden_size: Count
    num_attention_heads: Count
    num_hidden_layers: Count
    max_position_embeddings: Count


class Family(msgspec.Struct):
    model_type: str
    options: dict[str, Any]  # the fields that it reads beyond the common ones, with defaults
    traits: dict[str, Any] = {}


_COMMON = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "max_position_embeddings", "rms_norm_eps"),
    "tie_word_embeddings",
)
_QWEN = {"max_position_embeddings": 32768}
FAMILIES = {
    "LlamaForCausalLM": Family("llama", {"attention_bias": False, "mlp_bias": False}),
    "MistralForCausalLM": Family(
        "mistral", {"max_position_embeddings": 131072, "num_key_value_heads": 8}
    ),
    "Qwen2ForCausalLM": Family("qwen2", _QWEN, {"qkv_bias": True}),
    "Qwen3ForCausalLM": Family(
        "qwen3", _QWEN | {"attention_bias": False, "head_dim": 128}, {"head_norm": True}
    ),
    "Qwen3MoeForCausalLM": Family(
        "qwen3_moe",
        _QWEN
        | {"attention_bias": False, "num_key_value_heads": 4, "intermediate_size": 6144}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
        | {"norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": []},
        {"head_norm": True},
    ),
    "GraniteMoeForCausalLM": Family(
        "granitemoe",
        {"attention_bias": False, "num_experts": 8, "num_experts_per_tok": 2}
        | {"attention_multiplier": 1.0, "embedding_multiplier": 1.0}
        | {"residual_multiplier": 1.0, "logits_scaling": 1.0},
        {"norm_topk_prob": True, "moe_module": "block_sparse_moe"},
    ),
}


def read_config(folder: Path, max_model_len: int | None = None) -> DecoderConfig:
    """Refuses a model that cannot be served, or not at this length."""
    path = folder / "config.json"
    raw = read_json(path)
    try:
        config = _interpret(raw)
    except (StartupError, msgspec.ValidationError) as error:
        raise StartupError(f"{path}: {error}") from None
    limit, window = config.context_limit, config.sliding_window
    if window is not None and window < min(limit, max_model_len or limit):
        raise StartupError(
            f"this model uses a sliding window of {window} tokens, which is not implemented; "
            f"--max-model-len {window} stays inside the window and works"
        )
    if max_model_len is not None and max_model_len > limit:
        raise StartupError(
            f"--max-model-len {max_model_len} is more than the model's {limit} positions; "
            f"use --max-model-len {limit}"
        )
    return config


def _interpret(raw: dict[str, Any]) -> DecoderConfig:
    family = _family(raw)
    given = {name: value for name, value in raw.items() if value is not None}
    if "num_local_experts" in given:
        given["num_experts"] = given["num_local_experts"]
    if "quantization_config" in given:
        raise StartupError("quantised checkpoints (quantization_config) are not implemented")
    if str(given.get("hidden_act", "silu")).strip().lower() not in ("silu", "swish"):
        raise StartupError(f"hidden_act {brief(given['hidden_act'])} is not implemented, only silu")

    fields = {"max_position_embeddings": 2048} | family.options
    fields |= {name: given[name] for name in (*_COMMON, *family.options) if name in given}
    sizes = msgspec.convert(fields, _Sizes, strict=False)
    heads = sizes.num_attention_heads
    fields = {"num_key_value_heads": heads, "head_dim": sizes.hidden_size // heads} | fields
    fields["rope"] = _rope_fields(given, sizes.max_position_embeddings)
    fields["sliding_window"] = _sliding_window(raw, family, sizes.num_hidden_layers)
    config = msgspec.convert(fields | family.traits, DecoderConfig, strict=False)

    if config.num_attention_heads % config.num_key_value_heads:
        raise StartupError("num_attention_heads must be a multiple of num_key_value_heads")
    if config.head_dim % 2:
        raise StartupError(f"rotary positions need an even head_dim, not {config.head_dim}")
    if 0 < config.num_experts < config.num_experts_per_tok:
        raise StartupError("num_experts_per_tok exceeds the number of experts")
    return config


def _family(raw: dict[str, Any]) -> Family:
    names = raw.get("architectures")
    for name, family in FAMILIES.items():
        if name in names if isinstance(names, list) else raw.get("model_type") == family.model_type:
            return family
    raise StartupError(
        f"the architecture {brief(names or raw.get('model_type'))} is not supported; "
        f"these are: {', '.join(FAMILIES)}"
    )


def _rope_fields(given: dict[str, Any], positions: int) -> dict[str, Any]:
    """Older files keep the base at the top level and the rest under `rope_scaling`."""
    stated = given.get("rope_scaling") or given.get("rope_parameters") or {}
    if not isinstance(stated, dict) or any(isinstance(value, dict) for value in stated.values()):
        raise StartupError("RoPE settings must be one object that holds for every layer")
    stated = {name: value for name, value in stated.items() if value is not None}
    kind = stated.get("rope_type", stated.get("type", "default"))
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise StartupError(f"RoPE scaling of type {brief(kind)} is not implemented")
    if (given | stated).get("partial_rotary_factor", 1) != 1:
        raise StartupError("partial_rotary_factor is not implemented for this architecture")
    original = "original_max_position_embeddings"
    # Adding `rope_scaling` to a newer file must not lose the base that it keeps elsewhere.
    newer = msgspec.convert(given.get("rope_parameters", {}), dict[str, Any])
    theta = given.get("rope_theta") or newer.get("rope_theta") or 10000.0
    fields = {"rope_theta": theta} | stated | {"rope_type": kind}
    fields[original] = (stated | given).get(original, positions)
    if kind == "yarn" and "factor" not in fields:
        fields["factor"] = positions / msgspec.convert(fields[original], Positive)
    if kind != "default" and "factor" not in fields:
        raise StartupError(f"RoPE scaling of type {kind} needs a factor")
    return fields


def _sliding_window(raw: dict[str, Any], family: Family, layers: int) -> Any:
    """The window, if any layer really uses it. Most Qwen files state one that is switched off."""
    if family.model_type == "mistral":
        return raw.get("sliding_window", 4096)
    if not family.model_type.startswith("qwen") or not raw.get("use_sliding_window"):
        return None
    if family.model_type != "qwen3_moe":
        kinds = msgspec.convert(raw.get("layer_types"), list[str] | None)
        first = msgspec.convert(raw.get("max_window_layers", 28), int)
        if "sliding_attention" not in kinds if kinds else first >= layers:
            return None
    return raw.get("sliding_window", 4096)
