"""With 64 real threads, in two NUMA nodes, a reply has the same bits as with one thread."""

import os
import random

import pytest

from stoker import SamplingParams
from stoker.contract.settings import Settings
from stoker.ops.threads import Cluster
from stoker.worker.loop import Worker
from stoker.worker.startup import thread_plan
from support.checkpoints.wide import write_wide
from support.marks import full
from support.worker.in_process import Replies

THREADS = 64
PROMPTS = [random.Random(size).choices(range(3, 256), k=size) for size in (540, 70, 1)]
PARAMS = [SamplingParams(max_tokens=size, logprobs=3, temperature=0) for size in (6, 3, 3)]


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
    write_wide(tmp_path, kind)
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
