"""GLM-4.7-Flash: DeepSeek V3's decoder, with other defaults."""

from stoker.models.config import Architecture
from stoker.models.families.deepseek_v3 import DeepseekV3Config
from stoker.models.fields import Count, CountOrZero


class Glm4MoeLiteConfig(DeepseekV3Config, kw_only=True):
    max_position_embeddings: Count = 202752
    rms_norm_eps: float = 1e-5
    q_lora_rank: CountOrZero = 768
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    first_k_dense_replace: CountOrZero = 1
    moe_intermediate_size: Count = 1536
    n_routed_experts: Count = 64
    num_experts_per_tok: Count = 4
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: float = 1.8


ARCHITECTURES = [Architecture("Glm4MoeLiteForCausalLM", "glm4_moe_lite", Glm4MoeLiteConfig.read)]
