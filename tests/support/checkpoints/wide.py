"""Random models that are just wide enough for most of a step to have a task for 64 threads."""

import json

import torch

from support.checkpoints.tiny import CONFIGS, write_hybrid, write_model

DENSE = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1}
DENSE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 64}
EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 256}
HYBRID = EXPERTS | {"hidden_size": 512, "intermediate_size": 1024, "max_position_embeddings": 1024}
QWEN = {"num_attention_heads": 16, "head_dim": 64, "shared_expert_intermediate_size": 256}
QWEN |= {"linear_num_key_heads": 8, "linear_num_value_heads": 16}
QWEN |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "num_hidden_layers": 2}
GLM = {"num_attention_heads": 32, "num_key_value_heads": 32, "q_lora_rank": 128}
GLM |= {"kv_lora_rank": 128, "qk_nope_head_dim": 32, "v_head_dim": 32, "index_head_dim": 32}
GLM |= {"index_topk": 288}


def write_wide(folder, kind):
    if kind == "dense":
        write_model(folder, "llama", dtype=torch.bfloat16, **DENSE)
    elif kind == "moe":
        write_model(folder, "qwen3_moe", dtype=torch.bfloat16, num_experts=8, **DENSE | EXPERTS)
    elif kind == "qwen3-next":
        write_hybrid(folder, "tiny-qwen3-next", dtype=torch.bfloat16, **HYBRID | QWEN)
    else:
        config = json.loads((CONFIGS / "tiny-glm5-next.json").read_text())
        linear = config["text_config"]["linear_attn_config"] | {"num_heads": 16, "head_dim": 64}
        config["vision_config"]["out_hidden_size"] = HYBRID["hidden_size"]
        write_hybrid(
            folder, config, dtype=torch.bfloat16, linear_attn_config=linear, **HYBRID | GLM
        )
