"""GLM-5.3-Flash."""

import math
from typing import ClassVar

from stoker.contract.errors import StartupError
from stoker.models.fields import Json
from stoker.models.gguf.families.deepseek import DeepseekV32
from stoker.models.gguf.family import Names
from stoker.models.gguf.hybrid import LINEAR_ATTENTION, convolution_weight, restore_decay_rates
from stoker.weights.gguf.views import Views

# These are bare parameters, to whose names the converter has added ".weight".
_PARAMETER_NAMES: Names = {
    **{
        f"{connection}_{part}.weight": f"{connection}_{part}"
        for connection in ("hc_attn", "hc_ffn")
        for part in ("fn", "base", "scale")
    },
    "indexer_compressor_gate.weight": "self_attn.indexer.index_kpool_compress_gate",
    "indexer_compressor_ape.weight": "self_attn.indexer.index_kpool_compress_ape",
}


class Glm5Next(DeepseekV32):
    hf_class = "Glm5NextForCausalLM"
    model_type = "glm5_next_text"

    layer_names: ClassVar[Names] = {
        **DeepseekV32.layer_names,
        **_PARAMETER_NAMES,
        **{f"ssm_conv1d_{each}": f"self_attn.{each}_conv1d" for each in "qkv"},
        **{f"ssm_{each}": f"self_attn.{each}_proj" for each in ("f_a", "f_b", "g_a", "g_b")},
        "ssm_beta": "self_attn.b_proj",
        "ssm_a": "self_attn.A_log",
        "ssm_dt.bias": "self_attn.dt_bias",
        "ssm_norm": "self_attn.o_norm",
    }

    @property
    def rotary_dim(self) -> int:
        size: int = self.field("rope.dimension_count", int, 0)
        return size

    def config(self) -> Json:
        has_indexer = self.has_in_layers("indexer.attn_k.weight")
        has_indexer = self.field("attention.indexer.types", list[bool], has_indexer)
        selects_tail = self.field("attention.indexer.kpool_select_tail", bool, True)
        config = super().config()
        del config["rope_parameters"]
        return config | {
            "layer_types": self.attention_or(LINEAR_ATTENTION),
            "swiglu_limit": self._swiglu_limit(),
            "linear_num_heads": self.num_heads,
            "linear_head_dim": self.count("kda.head_dim"),
            "linear_conv_kernel_dim": self.count("ssm.conv_kernel"),
            "linear_lower_bound": self.number("kda.gate_lower_bound", None),
            "indexer_types": ["full" if each else "shared" for each in has_indexer],
            "index_kpool": self.count("attention.indexer.kpool"),
            "index_kpool_always_select_tail": selects_tail,
            "hc_mult": self.count("hyper_connection.count"),
            "hc_eps": self.number("hyper_connection.epsilon"),
            "hc_sinkhorn_iters": self.count("hyper_connection.sinkhorn_iterations"),
        }

    def _swiglu_limit(self) -> float | None:
        """The file has a limit for each layer's experts, and another for its other MLP."""
        limits: set[float] = set()
        for key in ("swiglu_clamp_exp", "swiglu_clamp_shexp"):
            stated = self.field(key, float | list[float], [])
            limits.update(stated if isinstance(stated, list) else [stated])
        if len(limits) > 1:
            raise StartupError("a SwiGLU limit that differs by layer is not implemented")
        return next((limit for limit in limits if 0 < limit < math.inf), None)

    def qkv_rows(self, index: int) -> list[int]:
        """Only a recurrent layer can have these fused."""
        return [self.num_heads * self.count("kda.head_dim")] * 3

    def restore_layer(self, index: int, tensors: Views) -> None:
        super().restore_layer(index, tensors)
        if "ssm_a" in tensors:
            restore_decay_rates(tensors)
            for name in (f"ssm_conv1d_{each}.weight" for each in "qkv"):
                tensors[name] = convolution_weight(tensors[name])
        # llama-quantize takes this small table for a matrix.
        if biases := tensors.get("indexer_compressor_ape.weight"):
            tensors["indexer_compressor_ape.weight"] = biases.decoded()


FAMILIES = {"glm5-next": Glm5Next}
