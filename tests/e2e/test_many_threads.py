"""With 64 real threads, in two NUMA nodes, a reply has the same bits as with one thread."""

import json
import os
import random

import pytest
import torch

from stoker import SamplingParams
from stoker.contract.settings import Settings
from stoker.ops.threads import Cluster
from stoker.worker.loop import Worker
from stoker.worker.startup import thread_plan
from support.checkpoints.tiny import CONFIGS, write_hybrid, write_model
from support.marks import full
from support.worker.in_process import Replies

THREADS = 64
# At these widths most of a step is in jobs that have a task for every thread.
DENSE = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1}
DENSE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 64}
EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 256}
HYBRID = EXPERTS | {"hidden_size": 512, "intermediate_size": 1024, "max_position_embeddings": 1024}
QWEN = {"num_attention_heads": 16, "head_dim": 64, "shared_expert_intermediate_size": 256}
QWEN |= {"linear_num_key_heads": 8, "linear_num_value_heads": 16}
QWEN |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "num_hidden_layers": 2}
GLM = {"num_attention_heads": 32, "num_key_value_heads": 32, "q_lora_rank": 128}
GLM |= {"kv_lora_rank": 128, "qk_nope_head_dim": 32, "v_head_dim": 32, "index_head_dim": 32}
GLM |= {"index_topk": 288}

PROMPTS = [random.Random(size).choices(range(3, 256), k=size) for size in (540, 70, 1)]
PARAMS = [SamplingParams(max_tokens=size, logprobs=3, temperature=0) for size in (6, 3, 3)]


def write(folder, kind):
    if kind == "dense":
        write_model(folder, "llama", dtype=torch.bfloat16, **DENSE)
    elif kind == "moe":
        write_model(folder, "qwen3_moe", dtype=torch.bfloat16, num_experts=8, **DENSE | EXPERTS)
    elif kind == "qwen3-next":
        write_hybrid(folder, "tiny-qwen3-next", dtype=torch.bfloat16, **HYBRID | QWEN)
    else:
        config = json.loads((CONFIGS / "tiny-glm5-next.json").read_text())
        linear = config["text_config"]["linear_attn_config"] | {"num_heads": 16, "head_dim": 64}
        config["vision_config"]["out_hidden_size"] = HYBRID["hidden_size"]
        write_hybrid(
            folder, config, dtype=torch.bfloat16, linear_attn_config=linear, **HYBRID | GLM
        )


def share_of_time_in_large_jobs(worker):
    pool = worker.ops._pool
    worker.scheduler.cache.reset()
    pool.start_recording(THREADS)
    Replies(worker, PROMPTS, PARAMS)
    jobs = [job for launch in pool.stop_recording() for job in launch[1]]
    times = [(job[0], sum(claim[3] for claim in job[3])) for job in jobs]
    return sum(time for tasks, time in times if tasks >= THREADS) / sum(time for _, time in times)


@pytest.mark.parametrize(
    "kind, quantization",
    [
        ("dense", None),
        full("dense", "int4"),
        full("moe", None),
        full("moe", "int4"),
        full("qwen3-next", None),
        full("qwen3-next", "int8"),
        full("glm5-next", None),
        full("glm5-next", "int4"),
    ],
)
def test_64_threads_give_the_bits_of_one(tmp_path, monkeypatch, kind, quantization):
    write(tmp_path, kind)
    settings = Settings(model="", quantization=quantization, max_model_len=600, max_num_seqs=4)
    monkeypatch.setenv("STOKER_THREADS", "1")
    alone = Worker.alone(settings, tmp_path)
    want = Replies(alone, PROMPTS, PARAMS).bits
    assert share_of_time_in_large_jobs(alone) > 0.5

    cpus = frozenset(os.sched_getaffinity(0))
    clusters = [Cluster(32, cpus, 0), Cluster(24, cpus, 1), Cluster(8, cpus, 1, speed=0.5)]
    plan = thread_plan.plan_threads(THREADS)._replace(clusters=clusters, nodes=[0, 1])
    monkeypatch.setattr(thread_plan, "plan_threads", lambda threads: plan)
    crowd = Worker.alone(settings, tmp_path)
    assert len(set(crowd.ops._pool.thread_ids())) == THREADS
    assert Replies(crowd, PROMPTS, PARAMS).bits == want
