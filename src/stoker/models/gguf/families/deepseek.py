"""DeepSeek V3 and V3.2. Kimi K2 and GLM-4.7-Flash are converted as V3."""

from typing import ClassVar

from stoker.contract.errors import StartupError
from stoker.models.fields import Json
from stoker.models.gguf.family import APPENDED_MTP_NAMES, SIGMOID_EXPERT_NAMES, Names
from stoker.models.gguf.hybrid import HybridFamily
from stoker.weights.gguf.views import Views

_SIGMOID = 2  # among the values of `expert_gating_func`

_INDEXER_NAMES: Names = {
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
}


class DeepseekV3(HybridFamily):
    hf_class = "DeepseekV3ForCausalLM"
    model_type = "deepseek_v3"
    other_model_types = ("kimi_k2", "glm4_moe_lite")

    layer_names: ClassVar[Names] = {
        **HybridFamily.layer_names,
        **SIGMOID_EXPERT_NAMES,
        **APPENDED_MTP_NAMES,
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        # The first files have the up-projection whole. Later ones have it as the two stacks of
        # heads that absorbed MLA multiplies by, and the layer takes either.
        "attn_kv_b": "self_attn.kv_b_proj",
        "attn_k_b": "self_attn.k_b_proj",
        "attn_v_b": "self_attn.v_b_proj",
    }

    @property
    def rotary_dim(self) -> int:
        return self.head_width("rope.dimension_count")

    def config(self) -> Json:
        self._check_gating()
        # Where the up-projection is split, the plain keys give the sizes of the latent instead.
        suffix = "_mla" if self.has("attention.key_length_mla") else ""
        is_dense = self.has_in_layers("ffn_down.weight")
        config = super().config() | self.routing()
        del config["head_dim"]
        return config | {
            "num_key_value_heads": self.num_heads,
            "q_lora_rank": self.field("attention.q_lora_rank", int, 0),
            "kv_lora_rank": self.count("attention.kv_lora_rank"),
            "qk_nope_head_dim": self.count(f"attention.key_length{suffix}") - self.rotary_dim,
            "qk_rope_head_dim": self.rotary_dim,
            "v_head_dim": self.count(f"attention.value_length{suffix}"),
            "attention_bias": self.has_in_any_layer("attn_kv_a_mqa.bias"),
            "mlp_layer_types": ["dense" if each else "sparse" for each in is_dense],
            "n_shared_experts": self.field("expert_shared_count", int, 0),
        }

    def _check_gating(self) -> None:
        """Not every file states its gating, but only sigmoid routing has a bias."""
        has_bias = self.has_in_any_layer("exp_probs_b.bias")
        if not has_bias or self.field("expert_gating_func", int, 0) not in (0, _SIGMOID):
            raise StartupError(
                "of the models with MLA, only those that route as DeepSeek V3 does are "
                "implemented; DeepSeek V2 and Mistral Large 3 are not"
            )

    def rope_parameters(self) -> Json:
        """The file has a tenth of `mscale_all_dim`. It lacks `mscale`, which equals that."""
        rope = super().rope_parameters()
        if tenth := self.number("rope.scaling.yarn_log_multiplier", 0.0):
            rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * tenth, 6))
        return rope

    def restore_layer(self, index: int, tensors: Views) -> None:
        super().restore_layer(index, tensors)
        if "attn_k_b.weight" not in tensors:
            return
        tensors.pop("attn_kv_b.weight", None)
        # ik_llama.cpp's converter keeps the whole matrix too, and has no axis for the heads.
        for name in ("attn_k_b.weight", "attn_v_b.weight"):
            tensors[name] = tensors[name].reshape(self.num_heads, -1, tensors[name].shape[-1])


class DeepseekV32(DeepseekV3):
    hf_class = "DeepseekV32ForCausalLM"
    model_type = "deepseek_v32"
    layer_names = DeepseekV3.layer_names | _INDEXER_NAMES

    def config(self) -> Json:
        return super().config() | {
            "index_n_heads": self.count("attention.indexer.head_count"),
            "index_head_dim": self.count("attention.indexer.key_length"),
            "index_topk": self.count("attention.indexer.top_k"),
        }


FAMILIES = {"deepseek2": DeepseekV3, "deepseek32": DeepseekV32}
