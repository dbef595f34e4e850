"""`--model-impl transformers` serves decoders that have no family, on Stoker's paged cache."""

import random

import pytest
import torch

from stoker import LLM
from stoker.contract.errors import StartupError
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Settings
from stoker.models.registry import architecture_of_type
from stoker.worker.transformers.module import CausalLm, read_hf_config
from stoker.worker.transformers.probes import check_rows_stand_alone
from support.checkpoints.editing import edit_json, edit_tensors
from support.checkpoints.oracle import logprob_errors
from support.checkpoints.tiny import write_model
from support.commands import plan_facts
from support.http.server import serve
from support.marks import full
from support.worker.in_process import PROMPTS, Replies, start_worker

SETTINGS = {"model_impl": "transformers", "dtype": "float32"}
PROMPT = random.Random(0).choices(range(250), k=290)
CAPS = {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}
CHANGES = {
    "cohere2": {"sliding_window": 21, "num_hidden_layers": 4, "logit_scale": 0.5},
    "gpt2": {},
    "gemma2": {"sliding_window": 40, "head_dim": 10} | CAPS,
    "mixtral": {"num_local_experts": 3, "sliding_window": 33},
    "gpt_neox": {},
    "starcoder2": {},
    "opt": {"word_embed_proj_dim": 24, "ffn_dim": 40},
}


def write(folder, model_type):
    assert architecture_of_type(model_type) is None
    oracle = write_model(folder, model_type, **CHANGES[model_type])
    oracle.set_attn_implementation("eager")  # The default leaves Gemma 2's soft cap out.
    return oracle


@pytest.mark.parametrize("model_type", CHANGES)
def test_a_batch_in_chunks_and_from_the_cache_matches_transformers(tmp_path, model_type):
    oracle = write(tmp_path, model_type)
    worker = start_worker(tmp_path, max_num_batched_tokens=25, **SETTINGS)
    for replies in (Replies(worker), warm := Replies(worker)):
        for prompt, tokens, scores in zip(PROMPTS, replies.tokens, replies.scores, strict=True):
            with torch.no_grad():
                logits = oracle(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
            want = logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()
            assert [score.logprob for score in scores] == pytest.approx(want, abs=1e-4)
    assert warm.cached[0] == 64


@pytest.mark.parametrize("backend", [full("torch"), full("triton")])
def test_on_the_other_backends(tmp_path, backend):
    oracle = write(tmp_path, "gemma2")
    sizes = {"max_model_len": 128, "max_num_batched_tokens": 32, "kv_cache_memory_bytes": 1 << 22}
    with LLM(tmp_path, backend=backend, **sizes, **SETTINGS) as llm:
        assert torch.cat(logprob_errors(llm, oracle, PROMPT[:60], 3)).max() < 1e-4


@pytest.mark.full
def test_the_server_says_that_it_is_the_slower_path(tmp_path):
    write(tmp_path, "gpt2")
    with serve(tmp_path, "--model-impl", "transformers") as server:
        reply = server.post("/v1/completions", prompt="a", max_tokens=4, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 4 and "the slower path" in server.log


def test_an_unknown_architecture_names_the_flag_and_plan_takes_it(tmp_path):
    oracle = write(tmp_path, "gpt2")
    with pytest.raises(StartupError, match=r"GPT2LMHeadModel.*--model-impl transformers"):
        start_worker(tmp_path)
    facts = plan_facts(tmp_path, "--model-impl transformers --dtype float32")
    assert facts["weight_bytes_per_rank"] == sum(each.nbytes for each in oracle.parameters())


@pytest.mark.parametrize(
    "model_type, changes, cause",
    [
        ("mamba", {}, "does not use transformers' attention interface"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "affect one another|cannot trace"),
        (
            "llama4_text",
            {"attention_chunk_size": 16, "num_local_experts": 2, "intermediate_size_mlp": 8},
            "neither causal nor a sliding window|cannot trace",
        ),
    ],
)
def test_a_model_that_needs_more_than_attention_is_refused(tmp_path, model_type, changes, cause):
    write_model(tmp_path, model_type, **changes)
    with pytest.raises(StartupError, match=cause):
        start_worker(tmp_path, **SETTINGS)


def test_a_convolution_between_tokens_is_found_by_trying(tmp_path):
    write_model(tmp_path, "lfm2", layer_types=["conv", "full_attention"])
    files = ModelFiles.of(tmp_path)
    model = CausalLm(read_hf_config(files), torch.float32, files)
    with pytest.raises(StartupError, match="affect one another outside attention"):
        check_rows_stand_alone(model, vocab_size=250)


def test_remote_code_is_never_run(tmp_path):
    write(tmp_path, "gpt2")
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    edit_json(tmp_path / "config.json", auto_map=classes)
    start_worker(tmp_path, **SETTINGS)
    edit_json(tmp_path / "config.json", model_type="mine")
    with pytest.raises(StartupError, match="is never run"):
        start_worker(tmp_path, **SETTINGS)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "tensor, cause", [(None, "missing"), (torch.ones(3), "of the wrong shape")]
)
def test_a_faulty_tensor_is_named(tmp_path, tensor, cause):
    write(tmp_path, "starcoder2")
    edit_tensors(tmp_path, {"model.norm.weight": tensor})
    with pytest.raises(StartupError, match=f"{cause}: .*model.norm.weight"):
        start_worker(tmp_path, **SETTINGS)


@pytest.mark.parametrize("changes", [{"tensor_parallel_size": 2}, {"quantization": "int4"}])
def test_what_only_a_family_can_do_is_refused(changes):
    with pytest.raises(StartupError, match="--model-impl transformers does not work with"):
        Settings(model="", **SETTINGS, **changes)
