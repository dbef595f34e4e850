"""Gemma 3 and Gemma 4. A file does not tell Gemma 4 Unified apart, whose decoder is the same."""

from stoker.contract.errors import StartupError
from stoker.models.fields import Json
from stoker.models.gguf.family import (
    QK_NORM_NAMES,
    SANDWICH_NORM_NAMES,
    GgufFamily,
    constant_like,
)
from stoker.models.overrides import FULL_ATTENTION
from stoker.models.windowed import SLIDING_ATTENTION
from stoker.weights.gguf.views import Views

FULL_LAYER_INTERVAL = 6
LAYERS_OF_27B = 62


class Gemma(GgufFamily):
    layer_names = GgufFamily.layer_names | QK_NORM_NAMES | SANDWICH_NORM_NAMES

    def config(self) -> Json:
        window = self.field("attention.sliding_window", int, 0)
        return super().config() | {
            "attention_bias": self.biases()["attention_bias"],
            "sliding_window": window,
            "layer_types": self.layer_types(FULL_LAYER_INTERVAL) if window else None,
            "final_logit_softcapping": self.number("final_logit_softcapping", 0.0) or None,
        }

    def rope_parameters(self) -> Json:
        """Scaling and `rope_freqs` hold only for the full layers."""
        sliding = {"rope_type": "default", "rope_theta": self.number("rope.freq_base_swa", 10000.0)}
        return {FULL_ATTENTION: super().rope_parameters(), SLIDING_ATTENTION: sliding}


class Gemma3(Gemma):
    hf_class = "Gemma3ForCausalLM"
    model_type = "gemma3_text"

    def config(self) -> Json:
        # The file lacks the scalar. Like llama.cpp, this knows the one exception by its depth.
        is_27b = self.num_layers == LAYERS_OF_27B
        scalar = self.hidden_size // max(1, self.num_heads) if is_27b else self.head_dim
        return super().config() | {"query_pre_attn_scalar": scalar}

    def restore_model(self, tensors: Views) -> None:
        super().restore_model(tensors)
        _subtract_one_from_norms(tensors)

    def restore_layer(self, index: int, tensors: Views) -> None:
        super().restore_layer(index, tensors)
        _subtract_one_from_norms(tensors)


class Gemma3Embedder(Gemma3):
    """Every Gemma 3 without a head is converted under this name, whether it is causal or not."""

    def config(self) -> Json:
        # Older files do not say which. Only a causal model pools its last token.
        if not self.field("attention.causal", bool, self.pooling_type() == "LAST"):
            raise StartupError("EmbeddingGemma's bidirectional attention is not implemented")
        return super().config()


class Gemma4(Gemma):
    hf_class = "Gemma4ForCausalLM"
    model_type = "gemma4_text"
    other_model_types = ("gemma4_unified",)
    model_names = Gemma.model_names | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    layer_names = Gemma.layer_names | {
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp.weight": "router.proj.weight",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate_exps": "experts.{expert}.gate_proj",
        "ffn_up_exps": "experts.{expert}.up_proj",
        "ffn_down_exps": "experts.{expert}.down_proj",
    }

    def config(self) -> Json:
        widths = self.per_layer("feed_forward_length")
        per_layer_width = self.field("embedding_length_per_layer_input", int, 0)
        per_layer_table = self.shape("per_layer_token_embd.weight")
        if per_layer_width and not per_layer_table:
            raise StartupError("it lacks its per-layer embeddings; convert it without --no-ple")
        fields = {
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "num_kv_shared_layers": self.field("attention.shared_kv_layers", int, 0),
            "hidden_size_per_layer_input": per_layer_width,
            "vocab_size_per_layer_input": per_layer_table[0] if per_layer_table else None,
            "pad_token_id": self.gguf.get("tokenizer.ggml.padding_token_id", int, 0),
            # The file does not say. In all but the E models, an image's tokens see one another.
            "use_bidirectional_attention": None if per_layer_width else "vision",
        }
        return super().config() | fields | self._heads() | self._experts()

    def qkv_rows(self, index: int) -> list[int]:
        is_full = self._layer_types[index] == FULL_ATTENTION
        head_dim = self.head_dim if is_full else self._sliding_head_dim
        return [self.num_heads * head_dim, *[self._kv_heads[index] * head_dim] * 2]

    def restore_layer(self, index: int, tensors: Views) -> None:
        super().restore_layer(index, tensors)
        tensors.setdefault(
            "layer_output_scale.weight", constant_like(tensors["attn_norm.weight"], 1.0, size=1)
        )
        # With NVFP4, the converter has multiplied each expert's scale into its global one.
        if router := tensors.get("ffn_gate_inp.weight"):
            ones = constant_like(router, 1.0, size=self.num_experts)
            tensors.setdefault("ffn_down_exps.scale", ones)

    @property
    def _layer_types(self) -> list[str]:
        types = self.layer_types(FULL_LAYER_INTERVAL)
        if FULL_ATTENTION not in types:
            raise StartupError("it has no layer with full attention")
        return types

    @property
    def _sliding_head_dim(self) -> int:
        return self.head_width("attention.key_length_swa")

    @property
    def _kv_heads(self) -> list[int]:
        return self.per_layer("attention.head_count_kv", self.num_heads)

    def _heads(self) -> Json:
        """The usual keys describe the full layers in a GGUF, and the sliding ones in a config."""
        types = self._layer_types
        kv_heads = self._kv_heads
        first_full = types.index(FULL_ATTENTION)
        first_sliding = types.index(SLIDING_ATTENTION) if SLIDING_ATTENTION in types else 0
        full_heads = {"head_dim": self.head_dim, "num_key_value_heads": kv_heads[first_full]}
        values = (f"blk.{first_full}.{module}.weight" for module in ("attn_v", "attn_qkv"))
        return {
            "head_dim": self._sliding_head_dim,
            "num_key_value_heads": kv_heads[first_sliding],
            "per_layer_config": {
                str(index): full_heads for index, kind in enumerate(types) if kind == FULL_ATTENTION
            },
            "attention_k_eq_v": not any(map(self.holds, values)),
        }

    def _experts(self) -> Json:
        if not self.holds("blk.0.ffn_gate_inp.weight"):
            return {}
        return {
            "enable_moe_block": True,
            "num_experts": self.num_experts,
            "top_k_experts": self.count("expert_used_count"),
            "moe_intermediate_size": self.expert_size,
        }


def _subtract_one_from_norms(tensors: Views) -> None:
    tensors |= {name: view - 1 for name, view in tensors.items() if name.endswith("norm.weight")}


FAMILIES = {"gemma3": Gemma3, "gemma-embedding": Gemma3Embedder, "gemma4": Gemma4}
