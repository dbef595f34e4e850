"""Several replicas behind one front."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from stoker import LLM, SamplingParams
from support.faults import actions
from support.faults.injection import IMPATIENT, serve_faulty
from support.http.server import complete, in_flight
from support.processes import children, wait_for


def scale(server, size, **more):
    return server.http.post("/scale_elastic_ep", json={"new_data_parallel_size": size, **more})


def is_scaling(server):
    return server.post("/is_scaling_elastic_ep")["is_scaling_elastic_ep"]


def body(seed, tokens=60):
    return {"prompt": f"{seed}", "seed": seed, "max_tokens": tokens, "ignore_eos": True}


def test_prompts_go_where_their_prefix_is_and_a_crowd_spreads(tiny):
    prompts = [random.Random(n).choices(range(250), k=400) for n in range(4)]
    one = SamplingParams(max_tokens=1)
    with LLM(tiny, data_parallel_size=2) as llm:
        replicas, held = llm._engine.replicas, []
        llm._engine.observer.stepped = lambda report: held.append([len(r.live) for r in replicas])
        llm.generate(prompts, one)
        assert held[0] == [2, 2]
        seats = map(llm._engine.fleet.rank_info, replicas)
        assert [(s.local_rank, s.num_local_ranks, s.starting) for s in seats] == [
            (0, 2, 1),
            (1, 2, 1),
        ]
        for each in prompts:
            assert llm.generate([[*each, 1]], one)[0].num_cached_tokens == 400
        held.clear()
        llm.generate([[*prompts[0], n] for n in range(20)], one)
        assert min(held[0]) >= 8


def test_scaling_up_and_down_under_load_loses_nothing(tiny, tmp_path):
    with serve_faulty(tiny, tmp_path) as server, ThreadPoolExecutor(7) as threads:
        want, done = [complete(server, body(seed)) for seed in range(6)], threading.Event()

        def client(seed):
            while not done.is_set():
                assert complete(server, body(seed)) == want[seed]

        clients = [threads.submit(client, seed) for seed in range(6)]
        try:
            growing = threads.submit(scale, server, 2)
            wait_for(lambda: is_scaling(server))
            assert scale(server, 1).status_code == 409
            assert growing.result().json() == {"message": "Scaled to 2 data parallel engines"}
            first, second = children(server.process.pid)
            mark = server.faults.folder / "second"
            server.faults.on_step(partial(actions.touch, path=str(mark)), pids=[second], once=True)
            wait_for(mark.exists)
            assert scale(server, 1).is_success and not is_scaling(server)
            assert children(server.process.pid) == [first]
        finally:
            done.set()
        assert [each.result() for each in clients] == [None] * 6
        assert [scale(server, size).status_code for size in (0, 10**6, "two")] == [400] * 3


def test_requests_move_when_a_drain_runs_out_or_a_replica_is_given_up(tiny, tmp_path):
    with (
        serve_faulty(tiny, tmp_path, "-dp", "2", command=IMPATIENT) as server,
        ThreadPoolExecutor() as threads,
    ):
        want = [complete(server, body(seed)) for seed in range(2)]
        with server.faults.held():
            replies = [threads.submit(complete, server, body(seed)) for seed in range(2)]
            wait_for(lambda: in_flight(server) == 2)
            assert scale(server, 1, drain_timeout=1).is_success
        assert [reply.result() for reply in replies] == want

        assert scale(server, 2).is_success
        server.faults.at_start(partial(actions.exit_with, status=3))
        with server.faults.held():
            replies = [threads.submit(complete, server, body(seed)) for seed in range(2)]
            wait_for(lambda: in_flight(server) == 2)
            os.kill(children(server.process.pid)[0], signal.SIGKILL)
        assert [reply.result() for reply in replies] == want
        assert "A replica is given up" in server.log
        refused = scale(server, 2)
        assert refused.status_code == 500 and "exited with status 3" in refused.text
        assert complete(server, body(0)) == want[0] and server.http.get("/health").is_success


@pytest.mark.full
def test_a_replica_that_hangs_while_joining_is_given_up(tiny, tmp_path):
    with serve_faulty(tiny, tmp_path, "--step-timeout", "1") as server:
        server.faults.at_start(partial(actions.send_signal, name="SIGSTOP"))
        refused = scale(server, 2)
        assert refused.status_code == 500 and "made no progress" in refused.text
        assert not is_scaling(server) and scale(server, 1).is_success
