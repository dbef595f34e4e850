"""The language model of GLM-5.3-Flash."""

import math
from typing import Annotated, Any

import msgspec

from stoker.contract.errors import StartupError
from stoker.contract.settings import PAGE_TOKENS
from stoker.layers.rope import Positive
from stoker.models.config.common import Count, ModelConfig, check_kinds, stated
from stoker.models.config.overrides import LINEAR_ATTENTION_FIELDS

USUAL_LOWER_BOUND = -5.0  # of the recurrence's log-decays
_SPARSE = ("deepseek_sparse_attention", "indexed_attention", "full_attention")  # all one kind


class GlmConfig(ModelConfig, kw_only=True):
    max_position_embeddings: Count = 1048576
    rms_norm_eps: float = 1e-5
    swiglu_limit: Positive = 10.0
    mlp_layer_types: tuple[str, ...] = ()
    indexer_types: tuple[str, ...] = ()

    n_routed_experts: Count = 288
    n_shared_experts: Annotated[int, msgspec.Meta(ge=0)] = 1
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 2048
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 2.5
    n_group: Count = 1
    topk_group: Count = 1

    linear_num_heads: Count = 64
    linear_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4
    linear_lower_bound: Annotated[float, msgspec.Meta(lt=0)] | None = USUAL_LOWER_BOUND

    q_lora_rank: Count = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 256
    qk_rope_head_dim: int = 0
    v_head_dim: Count = 256
    index_n_heads: Count = 32
    index_head_dim: Count = 128
    index_topk: Count = 2048
    index_kpool: Count = 16
    index_kpool_always_select_tail: bool = True

    hc_mult: Annotated[int, msgspec.Meta(ge=1, le=16)] = 4
    hc_eps: float = 1e-6
    hc_sinkhorn_iters: Count = 20

    def fresh_layers(self) -> list[int]:
        """Those from which on no layer reads a selection that was made before."""
        layers = range(self.num_hidden_layers)
        indexers = [(n, self.indexer_types[n]) for n in layers if not self.is_recurrent(n)]
        return [n for n in layers if next((k for at, k in indexers if at >= n), "") != "shared"]


class _IndexerSchedule(msgspec.Struct):
    """Other ways to state `indexer_types`: a pattern such as FSSF, or else a period."""

    index_topk_pattern: str | list[str] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    def types(self, layers: int) -> tuple[str, ...]:
        if self.index_topk_pattern is not None:
            letters = {"F": "full", "S": "shared"}
            return tuple(letters.get(each, each) for each in self.index_topk_pattern)
        period, first = max(1, self.index_topk_freq), self.index_skip_topk_offset - 1
        return tuple("shared" if max(0, n - first) % period else "full" for n in range(layers))


def _lower_bound(raw: dict[str, Any], linear: dict[str, Any]) -> Any:
    """Null means no bound, unless a `linear_attn_config` leaves its `safe_gate` on."""
    bound = linear.get("gate_lower_bound", raw.get("linear_lower_bound", USUAL_LOWER_BOUND))
    is_safe = raw.get("linear_attn_config") is not None and linear.get("safe_gate", True)
    return USUAL_LOWER_BOUND if bound is None and is_safe else bound


def glm_config(raw: dict[str, Any]) -> GlmConfig:
    # `ModelConfig` has these for other families. GLM reads none of them from the file.
    unread = ("sliding_window", "embedding_multiplier", "logits_scaling", "vision", "schemes")
    fields = {name: value for name, value in stated(raw).items() if name not in unread}
    linear = msgspec.convert(fields.get("linear_attn_config", {}), dict[str, Any])
    fields |= stated({ours: linear.get(name) for ours, name in LINEAR_ATTENTION_FIELDS.items()})
    fields["linear_lower_bound"] = _lower_bound(raw, linear)
    if "num_local_experts" in fields:
        fields["n_routed_experts"] = fields["num_local_experts"]
    if "swiglu_limit" in raw and raw["swiglu_limit"] is None:  # vLLM then does not clamp
        fields["swiglu_limit"] = math.inf
    config = msgspec.convert(fields, GlmConfig, strict=False)

    layers = range(config.num_hidden_layers)
    if not config.layer_types:
        config.layer_types = tuple(_SPARSE[0] if n % 4 == 3 else "linear_attention" for n in layers)
    if not config.mlp_layer_types:
        config.mlp_layer_types = tuple("dense" if n < 3 else "sparse" for n in layers)
    if not config.indexer_types:
        schedule = msgspec.convert(fields, _IndexerSchedule, strict=False)
        config.indexer_types = schedule.types(len(layers))
    check_kinds("layer_types", config.layer_types, len(layers), ("linear_attention", *_SPARSE))
    check_kinds("mlp_layer_types", config.mlp_layer_types, len(layers), ("dense", "sparse"))
    check_kinds("indexer_types", config.indexer_types, len(layers), ("full", "shared"))
    indexers = [config.indexer_types[n] for n in layers if not config.is_recurrent(n)]
    faults = {
        "the first sparse layer has no indexer to share": indexers[:1] == ["shared"],
        "qk_rope_head_dim above 0 is not implemented": config.qk_rope_head_dim,
        "routing within groups (n_group) is not implemented": config.topk_group < config.n_group,
        "num_experts_per_tok exceeds the number of experts": (
            config.num_experts_per_tok > config.n_routed_experts
        ),
        f"index_kpool must divide index_topk and the page's {PAGE_TOKENS} tokens": (
            config.index_topk % config.index_kpool or PAGE_TOKENS % config.index_kpool
        ),
        "index_kpool_always_select_tail must be true": not config.index_kpool_always_select_tail,
    }
    for fault, found in faults.items():
        if found:
            raise StartupError(fault)
    return config
