"""The table of families, each of which gets every check in tests/models/test_families.py."""

from collections.abc import Callable
from typing import NamedTuple

from support.checkpoints import gemma, latent, tiny, towers
from support.files import CONFIGS, GRANITE, SMOL


class Family(NamedTuple):
    """A tiny random checkpoint of one family, and the real files that stand for that family."""

    # This names a file in tests/configs, such as "tiny-gemma4". Any other name is a `model_type`,
    # which gets transformers' defaults, `tiny.SIZES` and four layers.
    name: str
    published: str = ""  # a checkpoint on the Hub
    # Bounds on that checkpoint's mean error in nats, where the CPU keeps activations exact and
    # where it rounds them to bf16.
    bounds: tuple[float, float] = (0, 0)
    changes: dict | None = None  # to the tiny checkpoint's config
    real_configs: tuple[str, ...] = ()  # files in the outside folder reference/configs/families
    # `rewrite(folder)` gives the saved tensors their published layout, if transformers' is another.
    rewrite: Callable | None = None
    also: tuple[str, ...] = ()  # further model types that this line stands for
    layouts: tuple[str, ...] = ("tp=2", "tp=4", "tp=4 dcp=2")  # of ranks; the first is not `full`


def is_config_file(family):
    return (CONFIGS / f"{family.name}.json").exists()


def write_family(folder, family):
    """Writes the family's tiny checkpoint, and returns its oracle."""
    changes = family.changes or {}
    if is_config_file(family):
        oracle = tiny.write_hybrid(folder, family.name, **changes)
    else:
        oracle = tiny.write_model(folder, family.name, **{"num_hidden_layers": 4} | changes)
    if family.rewrite:
        family.rewrite(folder)
    return oracle


MINISTRAL3 = {
    "head_dim": 20,
    "rope_parameters": {
        **{"rope_type": "yarn", "rope_theta": 900.0, "factor": 32.0},
        **{"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.3},
        **{"mscale": 1.0, "mscale_all_dim": 1.0},
    },
}
PHI3 = {"hidden_size": 64, "sliding_window": 37, "partial_rotary_factor": 0.75}
WINDOW = {"use_sliding_window": True, "sliding_window": 19}
ALTERNATING = ["sliding_attention", "full_attention"] * 2
ROPE_BY_LAYER_TYPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    "full_attention": {
        "rope_type": "yarn",
        "rope_theta": 7000.0,
        "factor": 8.0,
        "original_max_position_embeddings": 128,
    },
}
EXPERT_LAYOUTS = ("tp=2", "tp=4 ep", "tp=4 dcp=2")
LFM2 = {"full_attn_idxs": [2], "block_multiple_of": 20, "block_ffn_dim_multiplier": 1.3}
LFM2 |= {"conv_L_cache": 5, "conv_bias": True, "norm_eps": 1e-3}

FAMILIES = [
    Family("llama", SMOL, (0.008, 0.02)),
    Family("mistral", changes={"sliding_window": None}),
    Family("ministral3", changes=MINISTRAL3),
    Family("phi3", changes=PHI3, real_configs=("Phi-3-mini-128k-instruct.json",)),
    Family("mistral", changes={"sliding_window": 21}),
    Family("ministral", changes={"head_dim": 12, "sliding_window": 21, "layer_types": ALTERNATING}),
    Family("qwen2"),
    Family("qwen2", changes=WINDOW | {"max_window_layers": 3}),
    Family("qwen3", changes=WINDOW | {"head_dim": 16, "layer_types": ALTERNATING}),
    Family("qwen3_moe", changes=WINDOW | tiny.QWEN_MOE),
    Family("smollm3", changes=WINDOW | {"no_rope_layer_interval": 2}),
    Family("olmo3", changes={"sliding_window": 33, "rope_parameters": ROPE_BY_LAYER_TYPE}),
    Family("tiny-muse-glimmer", real_configs=("Muse-Glimmer-30B.json",)),
    Family("qwen3", changes={"head_dim": 16}),
    Family("qwen3_moe", changes=tiny.QWEN_MOE),
    Family("tiny-qwen4-exp", real_configs=("Qwen3.8-Flash-Next-NVFP4.json",)),
    Family("tiny-qwen2.5-vl", real_configs=("Qwen2.5-VL-7B.json",)),
    Family("tiny-qwen3-vl", real_configs=("Qwen3-VL-32B-Instruct.json",)),
    Family("tiny-qwen3-vl-moe", rewrite=towers.transpose_experts),
    Family("tiny-mistral3", rewrite=towers.add_pixtral_tokens),
    Family("gemma3_text", changes=gemma.TEXT_ONLY_GEMMA3),
    Family("tiny-gemma3", real_configs=("gemma-3-27b.json",), rewrite=gemma.publish_gemma3),
    Family(
        "tiny-gemma4-moe",
        real_configs=("gemma-4-26B-A4B.json", "Gemma-4-31B-IT-NVFP4.json"),
        rewrite=gemma.publish_gemma4_moe,
        also=("gemma4_text",),
        layouts=("tp=2", "tp=2 ep", "tp=4 dcp=2"),
    ),
    Family("tiny-gemma4-e", rewrite=gemma.publish_gemma4_e),
    Family("tiny-gemma4-unified", also=("gemma4_unified_text",)),
    Family("tiny-gpt-oss", real_configs=("gpt-oss-20b.json",), layouts=EXPERT_LAYOUTS),
    Family("tiny-glm4-moe", layouts=EXPERT_LAYOUTS),
    Family("tiny-minimax-m2", real_configs=("MiniMax-M2.7.json",), layouts=EXPERT_LAYOUTS),
    Family("tiny-mimo-v2-flash", real_configs=("MiMo-V2-Flash.json",), layouts=EXPERT_LAYOUTS),
    Family("tiny-laguna", real_configs=("Laguna-S-2.1-FP8.json",), layouts=EXPERT_LAYOUTS),
    Family("granitemoe", GRANITE, (0.03, 0.045), tiny.GRANITE_MOE),
    Family("granite", "ibm-granite/granite-3.3-2b-instruct", (0.02, 0.02), tiny.MULTIPLIERS),
    Family(
        "tiny-nemotron-h",
        changes={"mlp_bias": True},
        real_configs=(
            "NVIDIA-Nemotron-3-Super-120B-A12B-FP8.json",
            "NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4.json",
        ),
        layouts=("tp=2", "tp=4 ep dcp=2"),
    ),
    Family("tiny-granite-4", layouts=("tp=2", "tp=4 ep dcp=2")),
    Family("lfm2", changes=LFM2),
    Family("tiny-lfm2-moe", layouts=("tp=2", "tp=4 ep dcp=2")),
    Family("smollm3", "HuggingFaceTB/SmolLM3-3B", (0.02, 0.02)),
    Family("olmo2", "allenai/OLMo-2-0425-1B-Instruct", (0.02, 0.02)),
    Family("tiny-deepseek-v3", layouts=latent.LAYOUTS),
    Family("tiny-deepseek-v32", real_configs=("DeepSeek-V3.2.json",), layouts=latent.LAYOUTS),
    Family("tiny-glm-moe-dsa", real_configs=("GLM-5.2-FP8.json",), layouts=latent.LAYOUTS),
    Family("tiny-glm4-moe-lite"),
    Family("tiny-kimi-k25", real_configs=("Kimi-K2.5.json",), rewrite=latent.publish_as_kimi),
]
