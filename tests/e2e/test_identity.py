"""The same request gives the same bits, whatever else is going on."""

import random

import pytest
import torch
from msgspec.structs import replace

from stoker import LLM, SamplingParams
from stoker.contract.messages import Request, Submit
from stoker.contract.settings import Settings
from stoker.engine.engine import Observer
from stoker.ops.builds import choose_build
from stoker.worker.loop import Worker
from support.checkpoints.tiny import write_hybrid, write_model
from support.files import SMOL, downloaded
from support.marks import full

WIDE = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 32, "num_attention_heads": 6}
MOE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
LENGTH = {"max_tokens": 40, "ignore_eos": True}
IMAGE = 258  # GLM's placeholder, which a prompt of tokens may not hold
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1, "frequency_penalty": 0.2}


def tokens(seed, count):
    return random.Random(seed).choices(range(3, 256), k=count)


PROMPTS = [tokens(0, 300), tokens(0, 300)[:64] + tokens(1, 17), tokens(2, 32), tokens(3, 1)]
PARAMS = [
    SamplingParams(seed=seed, logprobs=3, logit_bias={IMAGE: -100}, **LENGTH, **sampling)
    for seed, sampling in enumerate([SAMPLED, {"temperature": 0}, SAMPLED, {"top_k": 20}])
]


@pytest.fixture(
    scope="module",
    params=[
        "dense bf16",
        "dense fp16",
        full("moe bf16"),
        "moe fp32",
        "qwen3-next bf16",
        "glm5-next bf16",
        full("glm5-next fp32"),
        full("dense int4"),
        "dense int4 auto",  # On AVX2, its cache holds integers.
        "qwen3-next int8",
        "glm5-next int4",
        full("real"),
    ],
)
def settings(request, tmp_path_factory):
    if request.param == "real":
        return {"model": downloaded(SMOL)}
    kind, dtype, *cache = request.param.split()
    folder = tmp_path_factory.mktemp(kind)
    if kind.endswith("next"):
        write_hybrid(folder, f"tiny-{kind}", dtype=torch.bfloat16)
    else:
        family = {"dense": ("llama", WIDE), "moe": ("qwen3_moe", WIDE | MOE)}[kind]
        write_model(folder, family[0], dtype=torch.bfloat16, **family[1])
    if dtype.startswith("int"):
        return {
            "model": folder,
            "quantization": dtype,
            "kv_cache_dtype": "auto" if cache else "fp8",
        }
    names = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
    return {"model": folder, "dtype": names[dtype]}


def generate(llm, prompts=PROMPTS, params=PARAMS):
    return llm.generate(prompts, params, use_tqdm=False)


def bits(results):
    return [(result.outputs[0].token_ids, result.outputs[0].logprobs) for result in results]


@pytest.fixture(scope="module")
def alone(settings):
    with LLM(**settings, enable_prefix_caching=False, max_num_seqs=1) as llm:
        assert f"({choose_build().name}," in llm._engine.capacity.backend
        results = generate(llm)
    assert [result.num_cached_tokens for result in results] == [0] * 4
    return bits(results)


@pytest.fixture(scope="module")
def shared_llm(settings):
    with LLM(**settings) as llm:
        yield llm


@pytest.fixture
def cold_llm(shared_llm):
    """The model with its default limits, and nothing in its prefix cache."""
    assert shared_llm.reset_prefix_cache()
    return shared_llm


def test_in_a_crowd(cold_llm, alone):
    crowd = [tokens(10 + n, 1 + 3 * n) for n in range(40)]
    others = [SamplingParams(max_tokens=5 + n, logprobs=n % 4 or None) for n in range(40)]
    results = generate(
        cold_llm, crowd[:30] + PROMPTS + crowd[30:], others[:30] + PARAMS + others[30:]
    )
    assert bits(results[30:34]) == alone


def test_from_the_prefix_cache(cold_llm, alone):
    cold, warm = generate(cold_llm), generate(cold_llm)
    reused = [[result.num_cached_tokens for result in results] for results in (cold, warm)]
    if cold_llm._engine.capacity.state_bytes:
        assert reused == [[0, 0, 0, 0], [272, 64, 0, 0]]
    else:
        assert reused == [[0, 64, 0, 0], [288, 80, 16, 0]]
    assert bits(cold) == bits(warm) == alone


@pytest.mark.parametrize("budget", [1, full(3), full(15), full(16), 17, full(131)])
def test_under_any_token_budget(settings, alone, budget):
    with LLM(**settings, max_num_batched_tokens=budget) as llm:
        assert bits(generate(llm)) == alone


def test_on_one_thread(settings, alone, monkeypatch):
    monkeypatch.setenv("STOKER_THREADS", "1")
    with LLM(**settings) as llm:
        assert bits(generate(llm)) == alone


class Preemptions(Observer):
    count = 0

    def stepped(self, report):
        self.count += report.preemptions


@pytest.mark.parametrize("caching", [False, True])
def test_after_preemption(settings, shared_llm, alone, caching):
    page_bytes = shared_llm._engine.capacity.cache_bytes // shared_llm._engine.capacity.pages
    scoring = [replace(params, prompt_logprobs=1) for params in PARAMS]
    with LLM(
        **settings, kv_cache_memory_bytes=28 * page_bytes, enable_prefix_caching=caching
    ) as llm:
        llm._engine.observer = preemptions = Preemptions()
        plain, scored = generate(llm), generate(llm, params=scoring)
    assert preemptions.count >= 2
    assert bits(plain) == bits(scored) == alone
    assert [len(result.prompt_logprobs) for result in scored] == list(map(len, PROMPTS))


def test_a_generated_token_scores_the_same_in_a_prompt_cold_or_warm(cold_llm, alone):
    wholes = [prompt + made for prompt, (made, _) in zip(PROMPTS, alone, strict=True)]
    for _ in range(2):
        results = generate(cold_llm, wholes, SamplingParams(max_tokens=0, prompt_logprobs=3))
        assert [r.prompt_logprobs[-40:] for r in results] == [tables for _, tables in alone]


def test_a_request_resumes_from_tokens_already_made(tiny):
    def finish(known):
        worker = Worker.alone(Settings(model=""), tiny)
        worker.handle(Submit(Request(0, PROMPTS[1] + known, len(PROMPTS[1]), PARAMS[0], 5, [])))
        made = list(known)
        while not worker.scheduler.is_idle:
            made += [t for output in worker.run(worker.schedule()).outputs for t in output.tokens]
        return made

    whole = finish([])
    assert len(whole) == 40
    assert finish(whole[:23]) == whole
