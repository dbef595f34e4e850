"""A model on several ranks against the same model on one."""

import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace

from stoker import LLM, SamplingParams
from stoker.contract.messages import Request, Submit
from stoker.schedule.cache.policy import Hit
from stoker.schedule.sequence import Sequence
from stoker.worker.startup.machine import physical_cores
from support.checkpoints.quantised import FORMATS, quantise_folder
from support.checkpoints.tiny import qwen3_5, write_hybrid, write_model
from support.faults import actions, conditions
from support.faults.injection import serve_faulty
from support.http.server import complete, serve
from support.images import IMAGE_MARKERS, image_prompt, noise_image
from support.marks import full
from support.processes import children, is_asleep, wait_for
from support.worker.ranks import DIVISIBLE_GLM, DIVISIBLE_QWEN, parallel_settings, ranks_in_threads

PARAMS = SamplingParams(
    seed=3,
    max_tokens=9,
    ignore_eos=True,
    logprobs=2,
    logit_bias=dict.fromkeys(range(258, 263), -100),
)
SCORED = replace(PARAMS, prompt_logprobs=0)
PROMPTS = [random.Random(n).choices(range(250), k=n) for n in (150, 1, 37)]
MOE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "head_dim": 8}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    biases = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    write_model(root / "llama", num_hidden_layers=4, **biases)
    write_model(root / "moe", "qwen3_moe", **MOE)
    write_model(root / "stacked", "granitemoe", num_local_experts=5, num_key_value_heads=4)
    write_hybrid(root / "qwen", "tiny-qwen3-next", **DIVISIBLE_QWEN)
    write_hybrid(root / "qwen3.5", qwen3_5("qwen3_5", nested=False), **DIVISIBLE_QWEN)
    write_hybrid(root / "glm", "tiny-glm5-next", **DIVISIBLE_GLM, max_position_embeddings=327680)
    return root


def scores(worker, prompts=PROMPTS, params=SCORED):
    found = [[] for _ in prompts]
    for index, tokens in enumerate(prompts):
        worker.handle(Submit(Request(index, tokens, len(tokens), params, 0, [])))
    while not worker.is_idle:
        for output in worker.run(worker.schedule()).outputs:
            found[output.id] += output.prompt_scores + output.scores
    return found


def flat(found):
    return [score.logprob for each in found for score in each]


def assert_matches_one_rank(folder, text):
    with ranks_in_threads(folder, dtype="float32") as (one,):
        want = flat(scores(one))
    with ranks_in_threads(
        folder, dtype="float32", max_num_batched_tokens=50, **parallel_settings(text)
    ) as workers:
        assert flat(scores(workers[0])) == pytest.approx(want, abs=1e-4)


@pytest.mark.parametrize(
    "name, text",
    [
        *(("llama", text) for text in ("tp=2", "tp=4", "tp=4 dcp=2")),
        *(("moe", text) for text in ("tp=2", "tp=4 ep")),
        *(("stacked", text) for text in ("tp=4", "tp=2 ep")),
        ("qwen3.5", "tp=2"),
        *(
            (name, text)
            for name in ("qwen", "glm")
            for text in (
                "tp=2",
                "tp=4",
                "tp=2 ep dcp=2",
                "tp=2 dcp=2 merge=ag_rs",
                "tp=4 ep dcp=2",
                "tp=4 ep dcp=4 merge=ag_rs",
            )
        ),
    ],
)
def test_a_layout_matches_one_rank(models, name, text):
    assert_matches_one_rank(models / name, text)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_divides(tmp_path, name):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "mlp_only_layers": [0]}
    folder = tmp_path / "packed"
    write_model(folder, "qwen3_moe", **MOE | sizes | {"moe_intermediate_size": 256})
    quantise_folder(folder, FORMATS[name], lambda name: "embed" not in name and "gate." not in name)
    assert_matches_one_rank(folder, "tp=2")


def logprobs(results):
    tables = [t for r in results for t in (r.prompt_logprobs or [0])[1:] + r.outputs[0].logprobs]
    return [entry.logprob for table in tables for entry in table.values()]


@pytest.mark.parametrize(
    "name, text",
    [
        ("glm", "tp=2 ep dcp=2"),
        ("glm", "pp=2"),
        full("glm", "tp=2 pp=2 ep dcp=2"),
        full("glm", "tp=2 ep dcp=2 backend=torch"),
        full("glm", "tp=4 dcp=4 merge=ag_rs backend=torch"),
        full("qwen", "pp=4"),
        full("llama", "pp=3"),
    ],
)
def test_processes_match_one_rank(models, name, text):
    prompts = list(PROMPTS)
    if name == "glm":
        prompts.append(image_prompt(f"See {IMAGE_MARKERS}.", noise_image(0, 200, 90)))
    with LLM(models / name, dtype="float32") as llm:
        want = logprobs(llm.generate(prompts, SCORED))
    with LLM(
        models / name, dtype="float32", max_num_batched_tokens=20, **parallel_settings(text)
    ) as llm:
        for _ in range(2):
            assert logprobs(llm.generate(prompts, SCORED)) == pytest.approx(want, abs=1e-4)


@pytest.mark.parametrize("name", ["qwen", "glm"])
def test_bits_do_not_depend_on_batching_caching_or_preemption(models, name):
    settings, params = parallel_settings("tp=4 ep dcp=2"), replace(PARAMS, max_tokens=40)
    with ranks_in_threads(models / name, enable_prefix_caching=False, **settings) as workers:
        want = [scores(workers[0], [each], params)[0] for each in PROMPTS]
    with ranks_in_threads(models / name, max_num_batched_tokens=31, **settings) as (worker, *_):
        assert scores(worker, PROMPTS, params) == want
        worker.handle(Submit(Request(9, PROMPTS[0], 150, params, 0, [])))
        assert worker.run(worker.schedule()).admitted[0][1] >= 150 - 64
        worker.scheduler.finish(9)
        assert scores(worker, PROMPTS, params) == want
    with ranks_in_threads(models / name, **settings) as (worker, *_):
        worker.scheduler.cache.pools[0].size = 8  # the prompts fill it, and their replies need more
        assert scores(worker, PROMPTS, params) == want


def test_a_pipeline_keeps_steps_in_flight_and_one_ranks_bits(models):
    prompts, params = PROMPTS * 3, replace(PARAMS, max_tokens=40)
    with LLM(models / "qwen") as llm:
        want = [result.outputs for result in llm.generate(prompts, params)]
    small = {"max_num_batched_tokens": 31, "kv_cache_memory_bytes": 20 * 16 * 64}
    with LLM(models / "qwen", pipeline_parallel_size=2, **small) as llm:
        assert [result.outputs for result in llm.generate(prompts, params)] == want


def test_a_decode_at_position_174807_beside_a_chunk_of_2047_on_a_shared_context(models):
    position, one = 174_807, replace(PARAMS, max_tokens=1)
    tokens = random.Random(0).choices(range(250), k=position + 1)
    settings = {"dtype": "float32", "max_num_batched_tokens": 2048, "enable_prefix_caching": False}

    def step(text, *, deep=True, beside=True):
        with ranks_in_threads(models / "glm", **settings, **parallel_settings(text)) as workers:
            scheduler, ranks = workers[0].scheduler, len(workers)
            if deep:  # as if it had been prefilled
                sequence = Sequence(Request(0, tokens, len(tokens), one, 0, []), 16 * ranks)
                pages = position // (16 * ranks) + 1
                scheduler.cache.admit(sequence, Hit(0, 0))
                sequence.num_computed_tokens = position
                scheduler.running[0] = sequence
                for rank, worker in enumerate(workers):
                    worker.executor.runner.states.clear(sequence.state_slot)
                    for seed, buffer in enumerate(worker.executor.runner.states._buffers):
                        shape = pages * ranks, buffer.shape[1]
                        buffer[:pages] = np.random.default_rng(seed).normal(size=shape)[rank::ranks]
            if beside:
                workers[0].handle(Submit(Request(1, tokens[:2047], 2047, one, 0, [])))
            plan = scheduler.schedule()
            assert plan.num_tokens == deep + 2047 * beside
            return [output.scores for output in workers[0].run(plan).outputs]

    shared = "tp=2 ep dcp=2"
    together = step(shared)
    assert len(flat(together)) == 2
    assert together == step(shared, beside=False) + step(shared, deep=False)
    assert flat(together) == pytest.approx(flat(step("")), abs=1e-4)


@pytest.mark.parametrize(
    "name, text, cause",
    [
        (
            "llama",
            "tp=3",
            "3 cannot divide the model's 4 attention heads, 2 KV heads; .*: 1, 2, 4$",
        ),
        ("llama", "tp=2 dcp=2", "size 2 must divide .* is 1 with 2 KV head.*work: 1$"),
        ("llama", "pp=5", "sizes up to 4 work"),
        ("llama", "merge=ring", "a2a or ag_rs"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_with_those_that_do(models, name, text, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(models / name, **parallel_settings(text))


def test_a_size_that_cuts_a_quantisation_group_is_refused(tmp_path):
    write_model(folder := tmp_path / "packed", hidden_size=64, intermediate_size=128)
    quantise_folder(folder, FORMATS["int4"], lambda name: "layers" in name)
    with pytest.raises(ValueError, match=r"64 inputs in quantisation groups of 32; .*: 1, 2$"):
        LLM(folder, tensor_parallel_size=4)


def test_without_torch_the_error_names_the_extra(models, tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    command = [sys.executable, "-m", "stoker", "serve", models / "llama", "--port", "0", "-pp", "2"]
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert ended.returncode and "pip install 'stoker[distributed]'" in ended.stderr
    assert "Traceback" not in ended.stderr


@pytest.mark.parametrize(
    "text, rank, fault",
    [
        ("-tp 2 -ep -dcp 2", 1, signal.SIGKILL),
        full("-tp 2 -ep -dcp 2", 1, signal.SIGSTOP),
        full("-tp 2", 0, signal.SIGSEGV),
        full("-pp 2", 1, signal.SIGKILL),
        full("-pp 2 -tp 2", 2, signal.SIGSTOP),
    ],
)
def test_losing_a_rank_changes_no_text_and_the_report_names_it(models, text, rank, fault):
    body = {"prompt": PROMPTS[0], "max_tokens": 400, "seed": 1, "ignore_eos": True, "n": 2}
    body["logit_bias"] = PARAMS.logit_bias
    with serve(models / "glm", *text.split(), "--step-timeout", "2") as server:
        want = server.post("/v1/completions", **body)["choices"]
        ranks, made = children(server.process.pid), server.metric("generation_tokens_total")
        with ThreadPoolExecutor() as threads:
            reply = threads.submit(server.post, "/v1/completions", **body)
            wait_for(lambda: server.metric("generation_tokens_total") > made)
            os.kill(ranks[rank], fault)
            assert reply.result()["choices"] == want
        assert server.log.count("Worker crash") == 1 and f"crash: rank {rank} " in server.log


def test_ranks_get_cores_of_their_own_and_sleep_when_idle(models):
    if len(physical_cores()) < 2:
        pytest.skip("this machine has one core")
    with serve(models / "llama", "-tp", "2") as server:
        first, second = map(os.sched_getaffinity, ranks := children(server.process.pid))
        server.post("/v1/completions", prompt="a", max_tokens=2)
        wait_for(lambda: all(map(is_asleep, ranks)))
    assert first and second and not first & second


def test_the_report_names_a_rank_that_hangs_at_work(models, tmp_path):
    with serve_faulty(models / "llama", tmp_path, "-tp", "2", "--step-timeout", "2") as server:
        body = {"prompt": "Once", "seed": 1}
        want, second = complete(server, body), children(server.process.pid)[1]
        server.faults.on_step(actions.hang, when=conditions.decoding, pids=[second], once=True)
        assert complete(server, body) == want
        assert "Worker crash: rank 1 made no progress" in server.log
