"""The published layouts and config spellings of the families with experts, and their MTP layers."""

import json
import shutil

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file

from stoker import SamplingParams
from stoker.contract.errors import StartupError
from stoker.contract.messages import Request, Submit
from stoker.models.registry import read_config
from stoker.worker.speculation.draft_runner import ComputeDraftLogits
from support.checkpoints.editing import copy_model, edit_json, edit_tensors
from support.checkpoints.quantised import FORMATS, quantise_folder
from support.checkpoints.tiny import write_hybrid
from support.files import CONFIGS, outside_file
from support.marks import full
from support.worker.drafts import force_drafts, watch_command
from support.worker.in_process import PARAMS, PROMPTS, Replies
from support.worker.ranks import parallel_settings, ranks_in_threads

PROMPT = list(range(3, 60))


def prompt_logprobs(folder, layout="", **settings):
    settings |= {"dtype": "float32"} | parallel_settings(layout)
    with ranks_in_threads(folder, **settings) as (worker, *_):
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        worker.handle(Submit(Request(0, PROMPT, len(PROMPT), params, 1, [])))
        (output,) = worker.run(worker.schedule()).outputs
    return [score.logprob for score in output.prompt_scores]


def tiny_config(tmp_path, name, **changes):
    stated = json.loads((CONFIGS / f"{name}.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stated | changes))
    return read_config(tmp_path)


@pytest.mark.parametrize(
    "name, changes, message",
    [
        ("tiny-glm4-moe", {"n_group": 5}, "n_group must divide"),
        ("tiny-glm4-moe", {"topk_group": 1, "num_experts_per_tok": 4}, "topk_group"),
        ("tiny-glm4-moe", {"scoring_func": "softmax"}, "scoring_func"),
        ("tiny-minimax-m2", {"attn_type_list": [1, 0]}, "attn_type_list"),
        ("tiny-minimax-m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("tiny-mimo-v2-flash", {"swa_num_key_value_heads": 3}, "swa_num_key_value_heads"),
        ("tiny-mimo-v2-flash", {"layer_types": None, "hybrid_layer_pattern": [0]}, "hybrid_layer"),
        ("tiny-laguna", {"moe_apply_router_weight_on_input": True}, "router_weight_on_input"),
        ("tiny-laguna", {"num_attention_heads_per_layer": [4, 5, 8]}, "heads_per_layer"),
        ("tiny-laguna", {"rope_parameters": {"rope_theta": 100}}, "sliding_attention"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(tmp_path, name, changes, message):
    tiny_config(tmp_path, name)
    with pytest.raises(StartupError, match=message):
        tiny_config(tmp_path, name, **changes)


@pytest.mark.parametrize(
    "name", ["gpt-oss-20b", "MiniMax-M2.7", "MiMo-V2-Flash", "Laguna-S-2.1-FP8"]
)
def test_a_published_config_means_what_it_does_to_transformers(tmp_path, name):
    """transformers saves each setting in its own spelling, which the tiny checkpoints also have."""
    stated = json.loads(outside_file(f"reference/configs/families/{name}.json").read_text())
    del stated["quantization_config"]
    stated.pop("auto_map", None)
    (tmp_path / "config.json").write_text(json.dumps(stated))
    got = read_config(tmp_path)
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    declared = type(theirs)().to_dict()
    saved = {key: value for key, value in theirs.to_dict().items() if key in declared}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    want = read_config(tmp_path)

    def meaning(config):
        layers = range(config.num_hidden_layers)
        by_layer = [(config.window(n), config.layer_rope(n).frequencies()) for n in layers]
        shared = ["mlp_layer_types", "swa_num_key_value_heads", "routed_scaling_factor"]
        return config.hparams, by_layer, [getattr(config, each, None) for each in shared]

    assert meaning(got) == meaning(want)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt-oss") / "stacked"
    write_hybrid(folder, "tiny-gpt-oss", hidden_size=64, intermediate_size=64, num_hidden_layers=2)
    return folder


def unstack_gpt_oss(folder, parent="experts"):
    """Gives each expert modules of its own, as llm-compressor does."""
    changes = {}
    for name, stack in load_file(folder / "model.safetensors").items():
        layer, is_stack, kind = name.partition(".experts.")
        if not is_stack:
            continue
        changes[name] = None
        suffix = "bias" if kind.endswith("_bias") else "weight"
        for expert, tensor in enumerate(stack):
            rows = tensor.t()
            modules = {"down": rows} if "down" in kind else {"gate": rows[::2], "up": rows[1::2]}
            for module, own in modules.items():
                changes[f"{layer}.{parent}.{expert}.{module}_proj.{suffix}"] = own.contiguous()
    edit_tensors(folder, changes)


@pytest.mark.parametrize("parent, layout", [("experts", "tp=2"), ("experts.experts", "tp=2 ep")])
def test_gpt_oss_with_modules_for_each_expert(gpt_oss, tmp_path, parent, layout):
    folder = copy_model(gpt_oss, tmp_path)
    unstack_gpt_oss(folder, parent)
    assert prompt_logprobs(folder, layout) == pytest.approx(prompt_logprobs(gpt_oss), abs=1e-4)


def test_bf16_stacks_that_are_read_in_several_runs(tmp_path, monkeypatch):
    folder = tmp_path / "stacked"
    write_hybrid(folder, "tiny-gpt-oss", dtype=torch.bfloat16, hidden_size=150)
    unstacked = copy_model(folder, tmp_path)
    unstack_gpt_oss(unstacked)
    monkeypatch.setattr("stoker.weights.formats.MAPPED_BYTES", 80 * 2 * 56)  # 80 of the 150 rows
    assert prompt_logprobs(folder) == prompt_logprobs(unstacked)


@pytest.mark.parametrize("name", ["awq", full("block fp8"), full("exl3"), full("gptq reordered")])
def test_quantised_gpt_oss_matches_its_twin(gpt_oss, tmp_path, name):
    folder = copy_model(gpt_oss, tmp_path)
    unstack_gpt_oss(folder)
    twin = quantise_folder(folder, FORMATS[name], lambda tensor: ".experts." in tensor)
    assert prompt_logprobs(folder) == pytest.approx(prompt_logprobs(twin), abs=1e-3)


@pytest.mark.parametrize("layout", ["", "tp=2"])
def test_fp8_blocks_that_span_a_ranks_keys_and_values(tmp_path, layout):
    """As in MiMo's full layers, a head's keys are 1.5 blocks and its values are one."""
    folder, block, num_heads = tmp_path / "fp8", 16, 4
    sizes = {"hidden_size": 32, "num_key_value_heads": num_heads, "head_dim": 24, "v_head_dim": 16}
    write_hybrid(folder, "tiny-mimo-v2-flash", **sizes)
    twin = shutil.copytree(folder, tmp_path / "twin")
    names = [f"model.layers.0.self_attn.{each}_proj.weight" for each in "kv"]

    levels = torch.randn(num_heads, 24 + 16, 32).to(torch.float8_e4m3fn)
    scales = torch.rand(num_heads, 3, 2) / 3
    spread = scales.repeat_interleave(block, 1).repeat_interleave(block, 2)[:, : 24 + 16]
    for name, rows, blocks in zip(names, [slice(24), slice(24, 40)], [[0, 1], [2]], strict=True):
        packed = {name: levels[:, rows], f"{name}_scale_inv": scales[:, blocks]}
        edit_tensors(folder, {key: each.flatten(0, 1) for key, each in packed.items()})
        edit_tensors(twin, {name: (levels.float() * spread)[:, rows].flatten(0, 1)})
    scheme = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [block, block]}
    edit_json(folder / "config.json", quantization_config=scheme)
    assert prompt_logprobs(folder, layout) == pytest.approx(prompt_logprobs(twin), abs=1e-4)


# For each family: the changes that make a model of one MTP layer, where that layer is stored, and
# the names of its norms after the attention and at its end.
MTP_LAYERS = {
    "tiny-glm4-moe": (
        {"first_k_dense_replace": 0},
        "model.layers.3",
        ("post_attention_layernorm", "shared_head.norm"),
    ),
    **{
        name: (
            {"first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]},
            f"model.layers.{num_layers}",
            ("post_attention_layernorm", "shared_head.norm"),
        )
        for name, num_layers in [
            ("tiny-deepseek-v3", 3),
            ("tiny-deepseek-v32", 3),
            ("tiny-glm4-moe-lite", 3),
            ("tiny-glm-moe-dsa", 4),
        ]
    },
    "tiny-mimo-v2-flash": (
        {"layer_types": ["sliding_attention"]},
        "model.mtp.layers.0",
        ("pre_mlp_layernorm", "final_layernorm"),
    ),
}


def write_with_mtp(folder, name):
    """Returns `predict(tokens, guesses)`: the logits of the draft's next token, by transformers."""
    changes, layer, (mlp_norm, output_norm) = MTP_LAYERS[name]
    trunk = write_hybrid(folder, name)
    donor = write_hybrid(folder.with_name("donor"), name, num_hidden_layers=1, **changes).model
    stored = load_file(folder.with_name("donor") / "model.safetensors")
    width = donor.config.hidden_size
    join, gains = torch.randn(width, 2 * width) / 8, 1 + 0.3 * torch.randn(2, width)
    own = {
        key.removeprefix("model.layers.0.").replace("post_attention_layernorm", mlp_norm): tensor
        for key, tensor in stored.items()
        if key.startswith("model.layers.0.")
    }
    own |= {"eh_proj.weight": join, "enorm.weight": gains[0], "hnorm.weight": gains[1]}
    own[f"{output_norm}.weight"] = stored["model.norm.weight"]
    edit_tensors(folder, {f"{layer}.{key}": tensor for key, tensor in own.items()})

    def norm(x, gain):
        return torch.rms_norm(x, (width,), gain, donor.config.rms_norm_eps)

    @torch.no_grad()
    def predict(tokens, guesses):
        hidden = trunk.model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
        embedded = trunk.model.embed_tokens(torch.tensor(tokens[1:] + guesses))
        if "mimo" not in name:
            embedded[0] = 0
        while True:
            pair = norm(embedded[: len(hidden)], gains[0]), norm(hidden, gains[1])
            x = torch.cat(pair, -1) @ join.T
            last = donor(inputs_embeds=x[None]).last_hidden_state[0, -1:]
            if len(hidden) == len(embedded):
                return trunk.lm_head(last[0])
            hidden = torch.cat([hidden, last])

    return predict


@pytest.mark.parametrize("name", MTP_LAYERS)
@pytest.mark.parametrize("layout", ["", full("tp=2 ep")])
def test_mtp_matches_a_plain_implementation(tmp_path, name, layout):
    """This covers a prompt in chunks, accepted and rejected drafts, and a prefix from the cache."""
    folder = tmp_path / "model"
    predict = write_with_mtp(folder, name)
    settings = {"dtype": "float32", "max_num_batched_tokens": 24} | parallel_settings(layout)
    params = [replace(PARAMS[0], max_tokens=14)]
    with ranks_in_threads(folder, **settings) as (plain, *_):
        want = Replies(plain, PROMPTS[:1], params)

    config = {"method": "mtp", "num_speculative_tokens": 3, "enable_adaptive_verification": False}
    logits, seen = [], []
    with ranks_in_threads(folder, speculative_config=config, **settings) as (worker, *_):
        watch_command(worker, ComputeDraftLogits, lambda _, rows: logits.append(rows.copy()))
        network = worker.driver.hooks[0].network
        guess = network.guess

        def watched(*arguments):
            logits.clear()
            drafts = guess(*arguments)
            seen.extend((list(each.tokens), draft, logits[:]) for each, draft in drafts.items())
            return drafts

        network.guess = watched
        force_drafts(worker, want.tokens, 0.7)
        cold, warm = (Replies(worker, PROMPTS[:1], params) for _ in range(2))
    assert cold.bits == warm.bits == want.bits and warm.cached[0] >= 32
    assert 0 < cold.accepted < cold.drafted
    for tokens, draft, rows in (seen[0], seen[3], seen[-3]):
        assert rows
        for depth, row in enumerate(rows):
            assert row[0] == pytest.approx(predict(tokens, draft[:depth]).numpy(), abs=1e-3)
