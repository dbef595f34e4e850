"""The Mamba-2 and convolution families, in the forms that test_families.py does not cover."""

import json
import math
import random

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from stoker import LLM
from stoker.contract.errors import StartupError
from stoker.models.registry import read_config
from support.checkpoints.editing import edit_tensors
from support.checkpoints.oracle import logprob_errors
from support.checkpoints.quantised import FORMATS, quantise_folder
from support.checkpoints.tiny import write_hybrid
from support.files import CONFIGS
from support.marks import full
from support.worker.in_process import PARAMS, PROMPTS, Replies, start_worker
from support.worker.ranks import parallel_settings, ranks_in_threads

NEMOTRON, GRANITE, LFM2_MOE = "tiny-nemotron-h", "tiny-granite-4", "tiny-lfm2-moe"
PROMPT = random.Random(0).choices(range(250), k=150)
SHORT = [replace(each, max_tokens=6) for each in PARAMS]

VARIANTS = {
    "Nemotron-H with plain experts, and Mamba last": (
        NEMOTRON,
        {
            "hybrid_override_pattern": "-MME*M",
            "moe_latent_size": None,
            "norm_topk_prob": False,
            "n_groups": 4,
            "mamba_num_heads": 8,
            "use_conv_bias": False,
            "use_bias": True,
            "time_step_limit": [0.0, math.inf],
        },
    ),
    "Granite with RoPE and no experts": (
        GRANITE,
        {
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "position_embedding_type": "rope",
            "rope_theta": 500.0,
            "attention_bias": True,
            "mamba_n_groups": 2,
            "mamba_proj_bias": True,
            "time_step_limit": [0.05, 0.1],
        },
    ),
    "Granite with no Mamba layer": (
        GRANITE,
        {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"},
    ),
    "Granite with no attention": (GRANITE, {"layer_types": ["mamba"] * 3}),
    "LFM2-MoE with no bias": (LFM2_MOE, {"use_expert_bias": False, "norm_topk_prob": False}),
}


def logprobs(replies):
    return [score.logprob for scores in replies.scores for score in scores]


def config_of(folder, name, **changes):
    stated = json.loads((CONFIGS / f"{name}.json").read_text())
    (folder / "config.json").write_text(json.dumps(stated | changes))
    return read_config(folder)


@pytest.mark.parametrize("variant", [full(name) for name in VARIANTS])
def test_a_variant_matches_transformers_and_itself_on_two_ranks(tmp_path, variant):
    name, changes = VARIANTS[variant]
    oracle = write_hybrid(tmp_path, name, **changes)
    oracle.config.use_cache = False  # transformers' cache fails on some orders of layers.
    with LLM(tmp_path, dtype="float32", max_num_batched_tokens=64) as llm:
        assert torch.cat(logprob_errors(llm, oracle, PROMPT, 10)).max() < 1e-4
    want = Replies(start_worker(tmp_path, dtype="float32"), params=SHORT)
    with ranks_in_threads(tmp_path, dtype="float32", **parallel_settings("tp=2")) as (worker, *_):
        assert logprobs(Replies(worker, params=SHORT)) == pytest.approx(logprobs(want), abs=1e-4)


@pytest.mark.parametrize(
    "name, published",
    [
        (
            NEMOTRON,
            ["backbone.embeddings.weight", "backbone.layers.1.mixer.experts.0.up_proj.weight"],
        ),
        (GRANITE, ["model.layers.0.block_sparse_moe.input_linear.weight"]),
        (LFM2_MOE, ["model.layers.1.feed_forward.experts.0.w1.weight"]),
    ],
)
def test_the_published_layout_and_that_of_transformers_modules_are_one_model(
    tmp_path, name, published
):
    oracle = write_hybrid(tmp_path, name)
    stored = load_file(tmp_path / "model.safetensors")
    assert stored.keys() >= set(published)
    want = Replies(start_worker(tmp_path), params=SHORT)
    edit_tensors(tmp_path, dict.fromkeys(stored) | oracle.state_dict())
    assert Replies(start_worker(tmp_path), params=SHORT).bits == want.bits


@pytest.mark.parametrize("name", [NEMOTRON, GRANITE, LFM2_MOE])
def test_a_second_turn_reuses_all_but_64_tokens(tmp_path, name):
    write_hybrid(tmp_path, name)
    warm = start_worker(tmp_path, max_model_len=1024)
    cold = start_worker(tmp_path, max_model_len=1024, enable_prefix_caching=False)
    history = []
    for turn, reply_length in enumerate([100, 7, 33]):
        prompt = history + random.Random(turn).choices(range(250), k=170)
        params = [replace(PARAMS[1], max_tokens=reply_length)]
        got = Replies(warm, [prompt], params)
        assert got.cached[0] >= len(history) - 64
        assert got.bits == Replies(cold, [prompt], params).bits
        history = prompt + got.tokens[0]


@pytest.mark.full
@pytest.mark.parametrize("form", ["int4", "block fp8", "awq", "gptq reordered", "exl3"])
@pytest.mark.parametrize("name", [NEMOTRON, GRANITE, LFM2_MOE])
def test_a_quantised_checkpoint_matches_its_twin(tmp_path, name, form):
    """Mamba's projection has five fields, whose rows no format's blocks or words line up with."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64}
    sizes |= {"mamba_head_dim": 16, "mamba_d_head": 48, "ssm_state_size": 17, "mamba_d_state": 9}
    write_hybrid(tmp_path / "model", name, **sizes)
    twin = quantise_folder(
        tmp_path / "model", FORMATS[form], lambda each: "in_proj" in each or "out_proj" in each
    )
    got, want = (
        Replies(start_worker(folder, dtype="float32"), PROMPTS[:1], SHORT)
        for folder in (tmp_path / "model", twin)
    )
    assert logprobs(got) == pytest.approx(logprobs(want), abs=2e-3)


@pytest.mark.parametrize("name", [NEMOTRON, GRANITE])
@pytest.mark.parametrize("infinity", [math.inf, {"__float__": "Infinity"}], ids=str)
def test_an_infinite_limit_is_read_in_both_spellings(tmp_path, name, infinity):
    config = config_of(tmp_path, name, time_step_limit=[0.5, infinity])
    assert config.step_limits == (0.5, math.inf)


@pytest.mark.parametrize(
    "name, changes",
    [
        (NEMOTRON, {"hybrid_override_pattern": "MG*"}),
        (NEMOTRON, {"layers_block_type": ["mamba", "sliding_attention"]}),
        (NEMOTRON, {"mlp_hidden_act": "silu"}),
        (NEMOTRON, {"mamba_hidden_act": "gelu"}),
        (NEMOTRON, {"sliding_window": 64}),
        (NEMOTRON, {"n_shared_experts": 2}),
        (NEMOTRON, {"n_groups": 3}),
        (NEMOTRON, {"time_step_limit": [0.2, 0.1]}),
        (NEMOTRON, {"time_step_limit": [0.0, math.nan]}),
        (GRANITE, {"mamba_d_head": 31}),
        (GRANITE, {"mamba_n_groups": 3}),
        (GRANITE, {"position_embedding_type": "alibi"}),
        (LFM2_MOE, {"layer_types": ["conv", "sliding_attention", "conv"]}),
    ],
    ids=str,
)
def test_a_field_that_cannot_be_served_is_refused_by_name(tmp_path, name, changes):
    config_of(tmp_path, name)
    with pytest.raises(StartupError, match=rf"config\.json: .*{next(iter(changes))}"):
        config_of(tmp_path, name, **changes)
