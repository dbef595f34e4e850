"""What the families with MLA and RoPE need beyond the checks of test_families.py."""

import json
import random

import pytest

from stoker import LLM
from stoker.contract.errors import RequestError, StartupError
from stoker.models.registry import read_config
from support.checkpoints.editing import copy_model, edit_json
from support.checkpoints.latent import publish_as_kimi
from support.checkpoints.quantised import FORMATS, quantise_folder
from support.checkpoints.tiny import write_hybrid
from support.commands import plan_facts
from support.files import CONFIGS, outside_file
from support.images import image_prompt, noise_image
from support.marks import full
from support.worker.in_process import reply_scores

PROMPT = random.Random(0).choices(range(250), k=60)
# A head's 24 + 8 rows of q_b_proj are sorted apart, and several heads share a block's scales.
QUANTISABLE = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32}
QUANTISABLE |= {"q_lora_rank": 64, "kv_lora_rank": 32, "qk_nope_head_dim": 24, "v_head_dim": 16}
QUANTISABLE |= {"qk_rope_head_dim": 8, "index_head_dim": 16, "index_n_heads": 32}
QUANTISABLE |= {"num_hidden_layers": 2}


def logprobs(folder, **settings):
    return [
        score.logprob for score in reply_scores(folder, [[PROMPT]], dtype="float32", **settings)
    ]


@pytest.fixture(scope="module")
def quantisable(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantisable")
    write_hybrid(folder, "tiny-deepseek-v32", **QUANTISABLE)
    return folder


@pytest.mark.parametrize(
    "name",
    ["block fp8", "int4", *map(full, ["int4 with zeros", "awq", "gptq reordered", "exl3"])],
)
def test_quantised_attention_matches_its_unpacked_twin(quantisable, tmp_path, name):
    folder = copy_model(quantisable, tmp_path)
    twin = quantise_folder(folder, FORMATS[name], lambda tensor: ".self_attn." in tensor)
    assert logprobs(folder) == pytest.approx(logprobs(twin), abs=2e-4)


def test_an_fp8_cache_changes_answers_only_a_little(tmp_path):
    write_hybrid(tmp_path, "tiny-deepseek-v3", num_hidden_layers=1)
    exact, rounded = (logprobs(tmp_path, kv_cache_dtype=each) for each in ("auto", "fp8_ds_mla"))
    assert rounded != exact and rounded[0] == pytest.approx(exact[0], abs=0.05)


def test_sharing_selections_may_be_asked_of_a_checkpoint_that_has_every_indexer(tmp_path):
    write_hybrid(tmp_path, "tiny-glm-moe-dsa", index_topk_freq=1)
    unshared = logprobs(tmp_path)
    edit_json(tmp_path / "config.json", indexer_types=None, index_topk_pattern="FSFS")
    assert read_config(tmp_path).stage_starts == [0, 2]
    assert logprobs(tmp_path) != unshared


def test_kimi_loads_as_published_and_as_transformers_saves_it(tmp_path):
    write_hybrid(tmp_path, "tiny-kimi-k25")
    saved = logprobs(tmp_path)
    publish_as_kimi(tmp_path)
    assert logprobs(tmp_path) == saved


def test_kimi_k2_is_read_as_deepseek_v3_even_without_a_list_of_architectures(tmp_path):
    config = json.loads((CONFIGS / "tiny-deepseek-v3.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    want = read_config(tmp_path)
    for architectures in (config["architectures"], None):
        edit_json(tmp_path / "config.json", model_type="kimi_k2", architectures=architectures)
        assert read_config(tmp_path) == want


@pytest.mark.full
def test_kimi_refuses_an_image(tmp_path):
    write_hybrid(tmp_path, "tiny-kimi-k25")
    publish_as_kimi(tmp_path)
    prompt = image_prompt("What is this?", noise_image(0, 8, 8))
    with LLM(tmp_path, max_model_len=128) as llm, pytest.raises(RequestError, match="Images"):
        llm.generate([prompt], use_tqdm=False)


@pytest.mark.parametrize(
    "name, changes",
    [
        ("tiny-deepseek-v3", {"scoring_func": "softmax"}),
        ("tiny-deepseek-v3", {"topk_method": "group_limited_greedy"}),
        ("tiny-deepseek-v3", {"moe_layer_freq": 2}),
        ("tiny-deepseek-v3", {"n_group": 5}),
        ("tiny-deepseek-v32", {"indexer_rope_interleave": True}),
        ("tiny-deepseek-v32", {"index_topk_freq": 4}),
        ("tiny-deepseek-v32", {"index_head_dim": 4}),
        ("tiny-deepseek-v32", {"q_lora_rank": None}),
        ("tiny-glm-moe-dsa", {"rope_interleave": False}),
        ("tiny-glm-moe-dsa", {"indexer_types": ["shared", "full", "full", "full"]}),
        ("tiny-glm4-moe-lite", {"partial_rotary_factor": 0.5}),
    ],
    ids=str,
)
def test_a_field_that_cannot_be_served_is_refused_by_name(tmp_path, name, changes):
    config = json.loads((CONFIGS / f"{name}.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(StartupError) as refusal:
        read_config(tmp_path)
    assert next(iter(changes)) in str(refusal.value).removeprefix(str(tmp_path))


@pytest.mark.full
@pytest.mark.parametrize(
    "name, flags, expected",
    [
        ("Kimi-K2.5", "", 61 * 2 * (512 + 64)),
        ("Kimi-K2.5", "--kv-cache-dtype fp8 -dcp 8", 61 * 656 / 8),
        ("GLM-5.2-FP8", "--kv-cache-dtype fp8_ds_mla", 78 * 656 + 21 * 2 * 128),
    ],
)
def test_a_token_takes_a_latent_a_rotary_key_and_any_indexers_key(name, flags, expected):
    path = outside_file(f"reference/configs/families/{name}.json")
    facts = plan_facts(path, f"--device-memory 141GiB -tp 8 --max-model-len 4096 {flags}")
    assert facts["ranks"][0]["cache_per_token"] == expected
