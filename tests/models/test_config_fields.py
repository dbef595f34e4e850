"""Each field of a model's files that changes answers is honoured or refused, and so is each
override."""

import json
from operator import attrgetter

import pytest
import transformers

from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.models.registry import architectures, read_config
from stoker.models.resolve import resolve
from support.checkpoints.tiny import SIZES, qwen3_5
from support.files import CONFIGS, ROOT, outside_file

LLAMA = SIZES | {"model_type": "llama"}
QWEN = json.loads((CONFIGS / "tiny-qwen3-next.json").read_text())
GLM = json.loads((CONFIGS / "tiny-glm5-next.json").read_text())
NESTED = qwen3_5("qwen3_5_moe", nested=True)
EXPORTED = qwen3_5("qwen3_5_moe", nested=False)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


def resolved(folder, config, **settings):
    (folder / "config.json").write_text(json.dumps(config))
    settings = Settings(model=str(folder), load_format="dummy", **settings)
    return resolve(settings, needs_tokenizer=False)


def changed(config, **changes):
    """With these fields of its language model."""
    if "text_config" in config:
        return config | {"text_config": config["text_config"] | changes}
    return config | changes


@pytest.mark.parametrize("base", [LLAMA, EXPORTED, NESTED], ids=["flat", "exported", "nested"])
@pytest.mark.parametrize("in_file", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("in_override", ["rope_scaling", "rope_parameters"])
def test_a_rope_override_wins_wherever_the_file_keeps_its_own(tmp_path, base, in_file, in_override):
    config = changed(base, rope_parameters=None, rope_theta=5e5, max_position_embeddings=1024)
    config = changed(config, **{in_file: {"type": "linear", "factor": 2.0}})
    assert read_config(resolved(tmp_path, config)).context_limit == 2048
    overrides = [{in_override: YARN}, {"text_config": {in_override: YARN}}]
    for each in overrides:
        found = read_config(resolved(tmp_path, config, hf_overrides=each))
        assert (found.rope.rope_type, found.rope.factor, found.rope.rope_theta) == ("yarn", 4, 5e5)
        assert found.context_limit == 4096
    removed = read_config(resolved(tmp_path, config, hf_overrides={in_override: None}))
    assert (removed.rope.rope_type, removed.rope.rope_theta) == ("default", 5e5)


OLMO3 = SIZES | {"model_type": "olmo3", "num_hidden_layers": 4}
BY_TYPE = {"sliding_attention": {"rope_theta": 300}, "full_attention": {"rope_theta": 700}}
KEYED = OLMO3 | {"rope_parameters": BY_TYPE}


@pytest.mark.parametrize(
    "config, overrides, sliding, full",
    [
        (KEYED, {}, ("default", 300), ("default", 700)),
        (KEYED | {"rope_scaling": YARN}, {}, ("default", 300), ("yarn", 700)),
        (KEYED, {"rope_scaling": YARN}, ("default", 300), ("yarn", 700)),
        (KEYED, {"rope_theta": 9}, ("default", 300), ("default", 9)),
        (KEYED, {"rope_parameters": {"sliding_attention": YARN}}, ("yarn", 300), ("default", 700)),
        (KEYED, {"rope_parameters": {"full_attention": YARN}}, ("default", 300), ("yarn", 700)),
        (OLMO3 | {"rope_theta": 9, "rope_scaling": YARN}, {}, ("default", 5e5), ("yarn", 9)),
    ],
)
def test_rope_settings_that_name_no_layer_type_are_the_full_layers(
    tmp_path, config, overrides, sliding, full
):
    found = read_config(resolved(tmp_path, config, hf_overrides=overrides))
    ropes = [found.layer_rope(index) for index in range(4)]
    assert [(rope.rope_type, rope.rope_theta) for rope in ropes] == [sliding] * 3 + [full]


@pytest.mark.parametrize("model_type", ["gemma4_text", "laguna"])
@pytest.mark.parametrize(
    "overrides", [{"rope_theta": 9}, {"rope_parameters": {"full_attention": {"rope_theta": 9}}}]
)
def test_a_rope_override_leaves_the_sliding_layers_whole_heads(tmp_path, model_type, overrides):
    partial = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    config = SIZES | {"model_type": model_type, "num_hidden_layers": 2, "head_dim": 16}
    config["layer_types"] = ["sliding_attention", "full_attention"]
    config["rope_parameters"] = BY_TYPE | {"full_attention": BY_TYPE["full_attention"] | partial}
    found = read_config(resolved(tmp_path, config, hf_overrides=overrides))
    sliding = found.layer_rope(0)
    assert (sliding.rope_theta, sliding.rotary_dim) == (300, 16)
    full = found.layer_rope(1)
    assert (full.rope_theta, full.partial_rotary_factor) == (9, 0.25)


@pytest.mark.parametrize(
    "config, overrides, read",
    [
        (NESTED, {"rope_theta": 7}, lambda found: found.rope.rope_theta),
        (NESTED, {"max_position_embeddings": 7}, lambda found: found.context_limit),
        (QWEN | {"num_local_experts": 8}, {"num_experts": 7}, lambda found: found.num_experts),
        (GLM, {"linear_num_heads": 7}, lambda found: found.linear_num_heads),
        (GLM, {"text_config": {"routed_scaling_factor": 7}}, lambda c: c.routed_scaling_factor),
    ],
)
def test_an_override_takes_effect_under_any_of_its_names(tmp_path, config, overrides, read):
    assert read(read_config(resolved(tmp_path, config))) != 7
    assert read(read_config(resolved(tmp_path, config, hf_overrides=overrides))) == 7


@pytest.mark.parametrize(
    "config, changes",
    [
        (LLAMA, {"is_causal": False}),
        (LLAMA, {"per_layer_config": {"1": {"rope_theta": 10}}}),
        (LLAMA, {"transformers_weights": "other.safetensors"}),
        (LLAMA | {"model_type": "qwen3"}, {"qk_norm": False}),
        (LLAMA | {"model_type": "mistral"}, {"llama_4_scaling": {"beta": 0.1}}),
        (LLAMA | {"model_type": "mistral"}, {"layer_types": ["chunked_attention"] * 2}),
        (OLMO3, {"rope_parameters": {"chunked_attention": {}}}),
        (QWEN, {"output_gate_type": "gelu"}),
        (QWEN, {"attn_output_gate": False}),
        (NESTED, {"linear_allow_neg_eigval": True}),
        (GLM, {"scoring_func": "softmax"}),
        (GLM, {"topk_method": "greedy"}),
        (GLM, {"hidden_act": "gelu"}),
        (GLM, {"mhc": False}),
    ],
    ids=lambda value: next(iter(value)) if len(value) == 1 else value["model_type"],
)
def test_a_field_that_is_not_implemented_is_refused_by_name(tmp_path, config, changes):
    resolved(tmp_path, config)
    with pytest.raises(StartupError, match=f"{next(iter(changes))} .* is not implemented"):
        resolved(tmp_path, changed(config, **changes))


@pytest.mark.parametrize(
    "config, changes, field, value",
    [
        (LLAMA, {"logit_scale": 0.25}, "hparams.logits_scale", 0.25),
        (GLM, {"swiglu_limit": None}, "swiglu_limit", float("inf")),
        (
            GLM,
            {"indexer_types": None, "index_topk_pattern": "FFSF"},
            "indexer_types",
            ("full", "full", "shared", "full"),
        ),
    ],
)
def test_a_field_with_another_spelling(tmp_path, config, changes, field, value):
    assert attrgetter(field)(read_config(resolved(tmp_path, changed(config, **changes)))) == value


# What transformers' configs declare and the forward pass does not depend on.
FOR_TRAINING = {"attention_dropout", "initializer_range", "pretraining_tp", "use_cache"}
FOR_TRAINING |= {"output_router_logits", "router_aux_loss_coef", "router_jitter_noise"}
FOR_TRAINING |= {"resid_pdrop", "embd_pdrop", "hidden_dropout_prob", "attention_probs_dropout_prob"}
FOR_TRAINING |= {"classifier_dropout", "embedding_dropout", "mlp_dropout"}
FOR_TRAINING |= {"initializer_cutoff_factor", "deterministic_flash_attn"}
# These are for the masked-language-model head, which is not run, or repeat the tokenizer's ids.
UNREAD_IN_MODERNBERT = {"decoder_bias", "sparse_prediction", "sparse_pred_ignore_index"}
UNREAD_IN_MODERNBERT |= {"cls_token_id", "sep_token_id"}
TOKEN_IDS = {
    "bos_token_id",
    "pad_token_id",
    "eos_token_id",
}  # `engine/prepare/defaults.py` reads the last
DERIVED_IN_GLM = {"head_dim", "qk_head_dim", "num_key_value_heads"}
# In the Mamba families these choose an algorithm or start a training run. The stored tensors say
# whether there is an MTP layer. transformers declares the rest, and its model never reads them.
UNREAD_IN_MAMBA = {
    "granitemoehybrid": {"mamba_chunk_size"},
    "nemotron_h": {
        "chunk_size",
        "use_mamba_kernels",
        "moe_shared_expert_overlap",
        "num_logits_to_keep",
        "time_step_min",
        "time_step_max",
        "time_step_floor",
        "rescale_prenorm_residual",
        "num_nextn_predict_layers",
        "attention_bias",
        "mamba_proj_bias",
        "expand",
        "hidden_dropout",
        "mamba_ssm_cache_dtype",
        "residual_in_fp32",
    },
}
# The first is the sum of two other fields, and the tensors show whether there is an MTP layer.
DERIVED_IN_MLA = {"qk_head_dim", "num_nextn_predict_layers"}


def language_model_types():
    # transformers has no class for Kimi K2, and reads it as DeepSeek V3.
    model_types = {each.model_type for each in architectures()} - {"kimi_k2"}
    configs = map(transformers.AutoConfig.for_model, model_types)
    return sorted({config.get_text_config().model_type for config in configs})


@pytest.mark.parametrize("model_type", language_model_types())
def test_every_field_that_transformers_declares_is_read(tmp_path, model_type):
    """A field counts as read if a value of the wrong kind is refused."""
    config = transformers.AutoConfig.for_model(model_type)
    declared = config.to_dict().keys() - transformers.PreTrainedConfig().to_dict().keys()
    stated = config.to_dict() | {"use_sliding_window": True, "max_window_layers": 0}
    if model_type in ("qwen2", "qwen3", "qwen2_5_vl_text"):
        stated["layer_types"] = None  # the list would decide in place of `max_window_layers`
        stated["sliding_window"] = 8
    if model_type == "glm4_moe":
        stated["head_dim"] = 128  # the default sizes would rotate an odd number of columns
    if "_vl_" in model_type:  # This language model stands only in a multimodal config.
        stated = {"model_type": model_type.removesuffix("_text"), "text_config": stated}
    resolved(tmp_path, stated, max_model_len=16)
    declared -= UNREAD_IN_MAMBA.get(model_type, set())
    if model_type == "modernbert":
        declared -= UNREAD_IN_MODERNBERT
    unread = set()
    declared.discard("number_of_conv_states")  # transformers derives this for its own cache.
    declared.discard("_sliding_window_pattern")  # transformers saves this, and never reads it.
    for name in declared - FOR_TRAINING - TOKEN_IDS - {"use_sliding_window"}:
        try:
            resolved(tmp_path, changed(stated, **{name: {"wrong": {}}}), max_model_len=16)
        except StartupError:
            continue
        unread.add(name)
    if "kv_lora_rank" in stated and "glm5" not in model_type:
        unread -= DERIVED_IN_MLA
    assert unread == (DERIVED_IN_GLM if "glm5" in model_type else set())


def test_an_infinite_rope_factor_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"rope\.factor"):
        resolved(tmp_path, LLAMA | {"rope_scaling": {"type": "linear", "factor": float("inf")}})


@pytest.mark.parametrize(
    "ours, theirs",
    [
        ("glm-5.3-flash", "glm-5.3-flash-exl3-4bpw"),
        ("qwen3-next-80b", "qwen3-next-80b-a3b-instruct"),
    ],
)
def test_the_benchmarks_configs_mean_what_the_published_ones_do(tmp_path, ours, theirs):
    published = outside_file(f"reference/configs/{theirs}.config.json")
    (tmp_path / "config.json").symlink_to(published)
    got, want = read_config(ROOT / "benchmarks/configs" / ours), read_config(tmp_path)
    want.schemes = want.schemes or got.schemes  # Qwen's is published unquantised
    assert got == want


def test_granite_with_experts_must_choose_some(tmp_path):
    config = json.loads((CONFIGS / "tiny-granite-4.json").read_text())
    with pytest.raises(StartupError, match="num_experts_per_tok"):
        resolved(tmp_path, config | {"num_experts_per_tok": 0})
