"""One description for all the families that the shared decoder runs."""

from typing import Annotated, Any

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.layers.rope import Positive, Rope
from stoker.models.config import unsupported
from stoker.models.config.common import Count, ModelConfig, check_kinds, stated
from stoker.models.config.overrides import rope_parameters


class DecoderConfig(ModelConfig, kw_only=True):
    num_key_value_heads: Count
    head_dim: Count
    rope: Rope
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    mlp_bias: bool = False

    num_experts: Annotated[int, msgspec.Meta(ge=0)] = 0
    num_experts_per_tok: Count = 1
    moe_intermediate_size: Count | None = None  # None: `intermediate_size`
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] = ()
    shared_expert_intermediate_size: Annotated[int, msgspec.Meta(ge=0)] = 0

    full_attention_interval: Count = 1
    linear_num_key_heads: Count = 1
    linear_num_value_heads: Count = 1
    linear_key_head_dim: Count = 1
    linear_value_head_dim: Count = 1
    linear_conv_kernel_dim: Count = 1
    output_gate_type: str = "silu"  # or sigmoid, on the output of the recurrence

    window_ends_context: bool = False  # whether a `sliding_window` lowers the context limit

    attention_multiplier: float | None = None  # None: head_dim ** -0.5
    residual_multiplier: float = 1.0

    # Fixed by the family, not by the file.
    qkv_bias: bool = False  # a bias on queries, keys and values alone
    head_norm: bool = False
    moe_module: str = "mlp"
    hybrid: bool = False  # Qwen3-Next's blocks: recurrence, gated attention, norms counted from one

    @property
    def rotated_dim(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor)

    @property
    def context_limit(self) -> int:
        if self.sliding_window and self.window_ends_context:
            return min(self.sliding_window, self._rope_limit)
        return self._rope_limit

    @property
    def _rope_limit(self) -> int:
        """As in vLLM, linear scaling multiplies the stated limit. YaRN is often added to a config
        without raising that limit, so it counts from the original one."""
        positions, rope = self.max_position_embeddings, self.rope
        if rope.rope_type == "linear":
            return max(positions, int(positions * rope.factor))
        if rope.rope_type == "yarn":
            return max(positions, int(rope.original_max_position_embeddings * rope.factor))
        return positions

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
_HYBRID = (
    _QWEN
    | {"attention_bias": False, "head_dim": 256, "num_key_value_heads": 2}
    | {"partial_rotary_factor": 0.25, "layer_types": [], "full_attention_interval": 4}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "output_gate_type": "silu"}
)
_HYBRID_MOE = (
    _HYBRID
    | {"intermediate_size": 5632}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
)
_HYBRID_TRAITS = {"head_norm": True, "hybrid": True}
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
    "Qwen3NextForCausalLM": Family(
        "qwen3_next",
        _HYBRID_MOE
        | {"num_experts": 512, "num_experts_per_tok": 10}
        | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
        _HYBRID_TRAITS,
    ),
    "Qwen3_5ForCausalLM": Family(
        "qwen3_5_text", _HYBRID | {"num_key_value_heads": 4}, _HYBRID_TRAITS
    ),
    "Qwen3_5MoeForCausalLM": Family(
        "qwen3_5_moe_text",
        _HYBRID_MOE | {"num_experts": 256, "num_experts_per_tok": 8, "norm_topk_prob": True},
        _HYBRID_TRAITS,
    ),
    "GraniteMoeForCausalLM": Family(
        "granitemoe",
        {"attention_bias": False, "num_experts": 8, "num_experts_per_tok": 2}
        | {"attention_multiplier": 1.0, "embedding_multiplier": 1.0}
        | {"residual_multiplier": 1.0, "logits_scaling": 1.0},
        {"norm_topk_prob": True, "moe_module": "block_sparse_moe"},
    ),
}


def decoder_config(raw: dict[str, Any], model_type: str) -> DecoderConfig:
    family = next((each for each in FAMILIES.values() if each.model_type == model_type), None)
    if family is None:
        raise StartupError(f"a language model of type {short_repr(model_type)} is not supported")
    given = stated(raw)
    if "num_local_experts" in given:
        given["num_experts"] = given["num_local_experts"]
    fields: dict[str, Any] = {"max_position_embeddings": 2048} | family.options
    fields |= {name: given[name] for name in (*_COMMON, *family.options) if name in given}
    sizes = msgspec.convert(fields, _Sizes, strict=False)
    heads = sizes.num_attention_heads
    fields = {"num_key_value_heads": heads, "head_dim": sizes.hidden_size // heads} | fields
    fields["rope"] = _rope_fields(given, sizes.max_position_embeddings)
    share = fields["rope"].get("partial_rotary_factor", fields.get("partial_rotary_factor", 1))
    if share != 1 and "partial_rotary_factor" not in family.options:
        raise StartupError("partial_rotary_factor is not implemented for this architecture")
    fields["partial_rotary_factor"] = share
    fields["sliding_window"] = _sliding_window(raw, family, sizes.num_hidden_layers)
    # These families have no window in transformers, but vLLM applies one that the file states. The
    # two agree inside it, so such a model is served that far.
    fields["window_ends_context"] = model_type in ("llama", "granitemoe")
    if model_type in ("llama", "mistral") and "logit_scale" in given:  # only vLLM reads it
        fields["logits_scaling"] = 1 / _field(given, "logit_scale", Positive)
    config = msgspec.convert(fields | family.traits, DecoderConfig, strict=False)
    config.output_gate_type = config.output_gate_type.strip().lower()

    if config.num_attention_heads % config.num_key_value_heads:
        raise StartupError("num_attention_heads must be a multiple of num_key_value_heads")
    if fields["rope"].get("rope_dim") not in (None, 0, config.rotated_dim):
        raise StartupError("rope_dim is not implemented; state partial_rotary_factor instead")
    if config.rotated_dim % 2 or not config.rotated_dim:
        raise StartupError(f"rotary positions need an even width, not {config.rotated_dim}")
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise StartupError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    if config.hybrid:
        kinds, layers = ("linear_attention", "full_attention"), config.num_hidden_layers
        config.layer_types = config.layer_types or tuple(
            kinds[(n + 1) % config.full_attention_interval == 0] for n in range(layers)
        )
        check_kinds("layer_types", config.layer_types, layers, kinds)
    if 0 < config.num_experts < config.num_experts_per_tok:
        raise StartupError("num_experts_per_tok exceeds the number of experts")
    return config


def _rope_fields(given: dict[str, Any], positions: int) -> dict[str, Any]:
    for name in ("rope_scaling", "rope_parameters"):
        rope = given.get(name) or {}
        if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
            raise StartupError("RoPE settings must be one object that holds for every layer")
    original = "original_max_position_embeddings"
    defaults = {"rope_type": "default", "rope_theta": 10000.0, original: positions}
    fields: dict[str, Any] = defaults | rope_parameters(given)
    if (kind := fields["rope_type"]) not in ("default", "linear", "llama3", "yarn"):
        raise StartupError(f"RoPE scaling of type {short_repr(kind)} is not implemented")
    unsupported.check_fields(fields, unsupported.ROPE)
    if kind == "yarn" and "factor" not in fields:
        fields["factor"] = positions / msgspec.convert(fields[original], Positive)
    if kind != "default" and "factor" not in fields:
        raise StartupError(f"RoPE scaling of type {kind} needs a factor")
    return fields


def _sliding_window(raw: dict[str, Any], family: Family, layers: int) -> Any:
    """The window, if any layer really uses it. Most Qwen files state one that is switched off."""
    is_qwen = family.model_type.startswith("qwen")
    if family.traits.get("hybrid") or (is_qwen and not raw.get("use_sliding_window")):
        return None
    if family.model_type != "qwen3_moe":  # whose every layer has the window
        kinds = _field(raw, "layer_types", list[str] | None)
        # transformers gives a Mistral with `layer_types` to another class, which reads that list.
        if kinds and "sliding_attention" not in kinds:
            return None
        if is_qwen and not kinds and _field(raw, "max_window_layers", int, 28) >= layers:
            return None
    # vLLM applies a stated window to every family, and takes 0 for none.
    usual = 4096 if is_qwen or family.model_type == "mistral" else None
    return raw.get("sliding_window", usual) or None


def _field(raw: dict[str, Any], name: str, kind: Any, default: Any = None) -> Any:
    try:
        return msgspec.convert(raw.get(name, default), kind, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{name}: {error}") from None
