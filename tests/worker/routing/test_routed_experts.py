"""The experts that Stoker reports are those that transformers' routers pick."""

import base64
import io
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from stoker import LLM, SamplingParams
from stoker.contract.errors import StartupError
from stoker.contract.messages import Request, Submit
from support.checkpoints import tiny as checkpoints
from support.http.bodies import ASK, CHAT
from support.http.server import restarts, serve
from support.marks import full
from support.processes import wait_for, worker_pids
from support.worker.drafts import force_drafts
from support.worker.in_process import PROMPTS, keep_in_flight, start_worker
from support.worker.on_triton import start_on_triton

ON = {"enable_return_routed_experts": True, "dtype": "float32"}
FLAGS = ("--enable-return-routed-experts", "--dtype", "float32")
PLAIN_TOKENS = dict.fromkeys(range(256, 263), -100)
SHARING = [PROMPTS[0], PROMPTS[0][:50] + PROMPTS[2], PROMPTS[1], PROMPTS[0]]


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """Its second layer has no experts, and its last one has."""
    folder = tmp_path_factory.mktemp("moe")
    changes = checkpoints.QWEN_MOE | {"num_hidden_layers": 4, "mlp_only_layers": [1]}
    return folder, checkpoints.write_model(folder, "qwen3_moe", **changes)


def assert_as_routed(oracle, tokens, got, start=0):
    """transformers passes each layer's choices to its module `experts`, in an order of its own."""
    expected = np.zeros((len(tokens) - 1, *got.shape[1:]), np.int64)

    def record(name, arguments, keywords):
        (chosen,) = (each for each in (*arguments, *keywords.values()) if each.dtype == torch.int64)
        expected[:, int(re.search(r"layers\.(\d+)", name)[1])] = chosen.reshape(-1, got.shape[2])

    hooks = [
        module.register_forward_pre_hook(
            lambda _, *given, n=name: record(n, *given), with_kwargs=True
        )
        for name, module in oracle.named_modules()
        if name.endswith(".experts")
    ]
    with torch.no_grad():
        oracle(torch.tensor([tokens[:-1]]))
    for hook in hooks:
        hook.remove()
    assert expected.any() and got.dtype == np.uint8
    assert got.shape[1] == oracle.config.get_text_config().num_hidden_layers
    np.testing.assert_array_equal(np.sort(got), np.sort(expected[start:]))


def run_and_check(worker, oracle, prompts, *, max_tokens=20, start=0):
    """Returns each request's reply, and the reports."""
    params = SamplingParams(
        max_tokens=max_tokens, logit_bias=PLAIN_TOKENS, routed_experts_prompt_start=start
    )
    for index, prompt in enumerate(prompts):
        worker.handle(Submit(Request(index, prompt, len(prompt), params, index, [])))
    reports = []
    while not worker.is_idle:
        reports.append(worker.run(worker.schedule()))
    replies = []
    for index, prompt in enumerate(prompts):
        outputs = [each for report in reports for each in report.outputs if each.id == index]
        replies.append([token for each in outputs for token in each.tokens])
        layout = outputs[0].routed_experts.layout
        data = b"".join(each.routed_experts.data for each in outputs)
        got = np.frombuffer(data, layout.dtype).reshape(-1, layout.num_layers, layout.top_k)
        assert_as_routed(oracle, prompt + replies[-1], got, start)
    return replies, reports


def test_chunks_shared_pages_and_cache_hits(moe):
    folder, oracle = moe
    worker = start_worker(folder, max_num_batched_tokens=37, **ON)
    replies, _ = run_and_check(worker, oracle, SHARING)
    longer = [SHARING[0] + replies[0] + [7]]
    _, reports = run_and_check(worker, oracle, longer, start=19)
    assert reports[0].admitted == [(0, 80)]
    run_and_check(worker, oracle, longer, start=len(longer[0]))
    run_and_check(worker, oracle, longer, max_tokens=0)


@pytest.mark.parametrize("steps_in_flight", [1, 3])
def test_preemption_and_reused_pages(moe, steps_in_flight):
    folder, oracle = moe
    page_bytes = start_worker(folder, **ON).declaration.manifest.page_bytes
    worker = start_worker(folder, kv_cache_memory_bytes=10 * page_bytes, max_model_len=128, **ON)
    if steps_in_flight > 1:
        keep_in_flight(worker, steps_in_flight)
    _, reports = run_and_check(worker, oracle, PROMPTS, max_tokens=45)
    assert sum(report.preemptions for report in reports)


def test_rejected_drafts_leave_no_trace(moe):
    folder, oracle = moe
    replies, _ = run_and_check(start_worker(folder, **ON), oracle, PROMPTS)
    config = {"method": "ngram", "num_speculative_tokens": 4, "enable_adaptive_verification": False}
    worker = start_worker(folder, config, **ON)
    force_drafts(worker, replies, right=0.7)
    again, reports = run_and_check(worker, oracle, PROMPTS)
    outputs = [output for report in reports for output in report.outputs]
    assert again == replies
    assert 0 < sum(len(each.tokens[1:]) for each in outputs) < sum(each.drafted for each in outputs)


@pytest.mark.parametrize(
    "name",
    [
        "tiny-qwen3-next",
        *map(full, ["tiny-gpt-oss", "tiny-deepseek-v3", "tiny-nemotron-h", "tiny-glm4-moe"]),
        *map(full, ["tiny-lfm2-moe", "tiny-minimax-m2", "tiny-glm5-next", "tiny-gemma4-moe"]),
    ],
)
def test_other_families(name, tmp_path):
    oracle = checkpoints.write_hybrid(tmp_path, name)
    worker = start_worker(tmp_path, **ON)
    for _ in range(2):
        run_and_check(worker, oracle, SHARING[:2], max_tokens=4)


@pytest.mark.full
def test_on_triton_with_overlapping_steps(moe):
    folder, oracle = moe
    run_and_check(start_on_triton(folder, **ON)[0], oracle, [PROMPTS[2][:5], [9]], max_tokens=3)


def test_a_model_without_experts_is_refused(tiny):
    with pytest.raises(StartupError, match="needs a mixture of experts"):
        start_worker(tiny, **ON)


def decoded(choice):
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))


def test_every_route_with_choices_returns_them(moe):
    folder, oracle = moe
    prompt = PROMPTS[0]
    body = {"max_tokens": 12, "n": 2, "logit_bias": PLAIN_TOKENS, "routed_experts_prompt_start": 3}
    completion = body | {"prompt": prompt, "return_token_ids": True}
    with serve(folder, *FLAGS) as server:
        choices = server.post("/v1/completions", **completion)["choices"]
        job = {"token_ids": prompt, "sampling_params": body}
        for choice in choices + server.post("/inference/v1/generate", **job)["choices"]:
            assert_as_routed(oracle, prompt + choice["token_ids"], decoded(choice), 3)

        chat = ASK[CHAT] | body | {"n": 1, "seed": 1, "return_token_ids": True}
        reply = server.post(CHAT, **chat)
        (choice,) = reply["choices"]
        assert_as_routed(
            oracle, reply["prompt_token_ids"] + choice["token_ids"], decoded(choice), 3
        )
        *earlier, last = (chunk["choices"][0] for chunk in server.events(CHAT, **chat))
        assert last["routed_experts"] == choice["routed_experts"]
        assert not any(each.get("routed_experts") for each in earlier)

        for start in (-1, len(prompt) + 1):
            wrong = completion | {"routed_experts_prompt_start": start}
            error = server.http.post("/v1/completions", json=wrong).json()["error"]
            assert (error["code"], error["param"]) == (400, "routed_experts_prompt_start")


@pytest.mark.full
@pytest.mark.parametrize("layout", [[], ["-tp", "2", "-ep"], ["-pp", "2"], ["-pp", "3"]], ids=str)
def test_ranks_a_pause_and_a_crash(moe, layout):
    folder, oracle = moe
    body = {"prompt": SHARING, "max_tokens": 400, "ignore_eos": True, "return_token_ids": True}
    with (
        serve(folder, *FLAGS, "--enable-control-routes", *layout) as server,
        ThreadPoolExecutor() as pool,
    ):
        running = pool.submit(server.post, "/v1/completions", seed=0, **body)
        wait_for(lambda: server.metric("generation_tokens_total") > 10)
        server.post("/pause?mode=keep")
        server.post("/resume")
        os.kill(worker_pids(server.process.pid)[-1], signal.SIGKILL)
        for prompt, choice in zip(SHARING, running.result()["choices"], strict=True):
            assert_as_routed(oracle, prompt + choice["token_ids"], decoded(choice))
        assert restarts(server) == 1


@pytest.mark.full
def test_python_gets_an_array_that_ends_at_a_stop_string_inside_a_draft(moe):
    folder, oracle = moe
    draft = {
        "model": str(folder),
        "num_speculative_tokens": 5,
        "enable_adaptive_verification": False,
    }
    letters = {"allowed_token_ids": list(b"abcdefghijklmnopqrstuvwxyz"), "seed": 0}
    with LLM(folder, speculative_config=draft, max_model_len=256, **ON) as llm:
        (whole,) = llm.generate("Hello", SamplingParams(**letters), use_tqdm=False)
        for end in (3, 4, 5):
            params = SamplingParams(stop=whole.outputs[0].text[:end], **letters)
            (result,) = llm.generate("Hello", params, use_tqdm=False)
            (output,) = result.outputs
            assert len(output.token_ids) == end
            assert_as_routed(oracle, [*b"Hello", *output.token_ids], output.routed_experts)
