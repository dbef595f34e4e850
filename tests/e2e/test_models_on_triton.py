"""Serving whole models on the Triton backend, against transformers."""

import random
from functools import partial

import pytest
import torch

from stoker import LLM
from support.checkpoints import real_layout
from support.checkpoints.oracle import logprob_errors, oracle_logprobs
from support.checkpoints.tiny import load_oracle, write_hybrid
from support.faults import actions, conditions
from support.faults.injection import serve_faulty
from support.http.server import complete, restarts, serve
from support.kernels.triton_backend import ON_GPU, TRITON_DTYPES
from support.worker.ranks import DIVISIBLE_GLM

pytestmark = [pytest.mark.full, pytest.mark.gpu]
PROMPT = random.Random(0).choices(range(250), k=150)  # the small GLM attends to 131 at most


@pytest.mark.parametrize("dtype", TRITON_DTYPES)
@pytest.mark.parametrize(
    "name, pack",
    [
        ("small-qwen3-next", real_layout.int4),
        ("small-glm5-next", real_layout.int4),
        ("small-glm5-next", real_layout.exl3),
    ],
)
def test_a_small_quantised_hybrid_is_close_to_transformers(tmp_path, name, pack, dtype):
    """The tokenizer is made here, so that no network is needed."""
    write_hybrid(tmp_path, name, dtype=torch.bfloat16)
    real_layout.pack_experts(tmp_path, pack)
    flags = "--backend", "triton", "--dtype", dtype, "--max-model-len", "256"
    flags += "--kv-cache-memory-bytes", str(64 << 20)  # which leaves room on a GPU for other tests
    with serve(tmp_path, *flags, "--language-model-only", "--skip-kernel-check") as server:
        assert "triton (" in server.log
        server.http.timeout = 1800
        (choice,) = server.post(
            "/v1/completions",
            prompt=PROMPT,
            max_tokens=16,
            ignore_eos=True,
            seed=1,
            logprobs=0,
            prompt_logprobs=0,
            return_token_ids=True,
            logit_bias=dict.fromkeys(range(258, 263), -100),
        )["choices"]
    tokens = PROMPT + choice["token_ids"]
    got = [
        each[str(t)]["logprob"]
        for each, t in zip(choice["prompt_logprobs"][1:], PROMPT[1:], strict=True)
    ]
    got = torch.tensor(got + choice["logprobs"]["token_logprobs"])
    rows = oracle_logprobs(load_oracle(tmp_path / "unpacked"), tokens[:-1])
    error = (got - rows[range(len(rows)), tokens[1:]]).abs()
    print(
        f"{name}, {pack.__name__}, {dtype}: median {error.median():.1e}, "
        f"mean {error.mean():.1e}, decoded {error[-16:].mean():.1e}, worst {error.max():.1e}"
    )
    # In 16 bits a near tie between experts or pools may fall the other way for a single token.
    bound = 0.19 if dtype == "bfloat16" else 0.02
    assert error.mean() < bound and error[-16:].mean() < bound
    noise = 0.02 if dtype == "bfloat16" else 5e-4  # which tips those ties
    assert error.median() < noise
    if dtype == "float32":
        assert error.max() < 0.02


@pytest.mark.whole_gpu
@pytest.mark.skipif(not ON_GPU, reason="it needs a GPU")
def test_a_cache_that_is_sized_by_a_trial_on_the_gpu(tmp_path):
    oracle = write_hybrid(tmp_path, "tiny-glm5-next", **DIVISIBLE_GLM)
    with LLM(tmp_path, backend="triton", dtype="float32", max_model_len=256) as llm:
        assert torch.cat(logprob_errors(llm, oracle, PROMPT[:45], 5)).max() < 1e-4


@pytest.mark.whole_gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("merge", ["a2a", "ag_rs"])
def test_a_tiny_glm_under_tensor_expert_and_context_parallelism(tmp_path, merge, dtype):
    if torch.cuda.device_count() == 1:
        pytest.skip("it needs two GPUs")
    oracle = write_hybrid(tmp_path, "tiny-glm5-next", dtype=getattr(torch, dtype), **DIVISIBLE_GLM)
    layout = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    layout["skip_kernel_check"] = not ON_GPU
    layout |= {"decode_context_parallel_size": 2, "dcp_comm_backend": merge}
    with LLM(tmp_path, backend="triton", dtype=dtype, max_model_len=256, **layout) as llm:
        error = torch.cat(logprob_errors(llm, oracle, PROMPT[:45], 5))
    print(f"median error {error.median():.1e}, worst {error.max():.1e}")
    assert error.max() < (1e-4 if dtype == "float32" else 0.02)


@pytest.mark.whole_gpu
def test_a_pipeline_of_overlapping_steps(tiny_and_oracle):
    if torch.cuda.device_count() == 1:
        pytest.skip("it needs two GPUs")
    settings = {"backend": "triton", "dtype": "float32", "max_num_batched_tokens": 8}
    settings["skip_kernel_check"] = not ON_GPU
    with LLM(tiny_and_oracle[0], max_model_len=64, pipeline_parallel_size=2, **settings) as llm:
        assert torch.cat(logprob_errors(llm, tiny_and_oracle[1], PROMPT[:20], 6)).max() < 1e-4


@pytest.mark.whole_gpu
def test_a_device_fault_costs_only_a_restart(tiny, tmp_path):
    """A GPU reports a fault when the host next waits for it, which is for the sampled ids."""
    flags = "--backend", "triton", "--dtype", "float32", "--enforce-eager", "--skip-kernel-check"
    body = {"prompt": [1, 2, 3], "max_tokens": 5, "temperature": 0, "ignore_eos": True}
    message = "CUDA error: an illegal memory access was encountered"
    fault = partial(actions.fail_next_op, op="sample", error="RuntimeError", arguments=[message])
    with serve_faulty(tiny, tmp_path, *flags) as server:
        usual = complete(server, body)
        server.faults.on_step(fault, when=partial(conditions.decoding_at, position=5), once=True)
        assert complete(server, body) == usual and len(usual[0]["ids"]) == 5
        assert restarts(server) == 1 and "illegal memory access" in server.log


def test_a_stream_goes_on_after_its_worker_is_killed(tiny, tmp_path):
    flags = "--backend", "triton", "--dtype", "float32", "--enforce-eager", "--skip-kernel-check"
    flags += "--kv-cache-memory-bytes", str(1 << 20)
    body = {"prompt": [1, 2, 3], "max_tokens": 6, "temperature": 0, "ignore_eos": True}
    with serve_faulty(tiny, tmp_path, *flags) as server:
        usual = complete(server, body)
        server.faults.on_step(
            actions.kill, when=partial(conditions.decoding_at, position=6), once=True
        )
        assert complete(server, body) == usual and len(usual[0]["ids"]) == 6
        assert restarts(server) == 1 and "signal 9" in server.log
