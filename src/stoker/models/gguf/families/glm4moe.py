"""GLM-4.5 to 4.7, whose MTP layer follows the last one, as it does in safetensors."""

from stoker.models.fields import Json
from stoker.models.gguf.family import (
    APPENDED_MTP_NAMES,
    QK_NORM_NAMES,
    SIGMOID_EXPERT_NAMES,
    GgufFamily,
)


class Glm4Moe(GgufFamily):
    hf_class = "Glm4MoeForCausalLM"
    model_type = "glm4_moe"
    layer_names = (
        GgufFamily.layer_names
        | QK_NORM_NAMES
        | SIGMOID_EXPERT_NAMES
        | APPENDED_MTP_NAMES
        | {"post_attention_norm": "post_attention_layernorm"}
    )

    def config(self) -> Json:
        fields = {
            "attention_bias": self.biases()["attention_bias"],
            "use_qk_norm": self.holds("blk.0.attn_q_norm.weight"),
            "partial_rotary_factor": self.rotated_share,
            "first_k_dense_replace": self.field("leading_dense_block_count", int, 0),
            "n_shared_experts": self.field("expert_shared_count", int, 0),
            "num_nextn_predict_layers": self.num_blocks - self.num_layers,
        }
        return super().config() | self.routing() | fields


FAMILIES = {"glm4moe": Glm4Moe}
