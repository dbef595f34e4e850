"""Calls from the front to the workers, and `LLM.reset_prefix_cache`, which is built on them."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker import LLM, SamplingParams
from stoker.contract.errors import EngineError
from stoker.contract.messages import CallResult, ResetPrefixCache
from stoker.contract.settings import Settings
from stoker.engine.engine import Engine
from stoker.engine.replicas import replica
from stoker.engine.replicas.calls import PendingCall
from support.processes import wait_for

PROMPT = list(range(129))
ONE_TOKEN = SamplingParams(max_tokens=1)


def num_cached_tokens(llm, prompt=PROMPT):
    return llm.generate([prompt], ONE_TOKEN, use_tqdm=False)[0].num_cached_tokens


def worker_pid(engine):
    return engine.replicas[0]._ranks._processes[0]._process.pid


def pump_until(engine, condition):
    wait_for(lambda: engine.poll() or condition())


@pytest.fixture
def engine(tiny):
    started = Engine(Settings(model=str(tiny), max_model_len=512))
    try:
        started.wait_until_ready()
        yield started
    finally:
        started.close()


def test_a_reset_empties_every_replica_and_the_routers_memory(tiny):
    prompts = [PROMPT, PROMPT[::-1]]
    with LLM(tiny, data_parallel_size=2, max_model_len=512) as llm:
        llm.generate(prompts, ONE_TOKEN, use_tqdm=False)
        assert [num_cached_tokens(llm, prompt) for prompt in prompts] == [128, 128]
        assert llm.reset_prefix_cache() is True
        assert [num_cached_tokens(llm, prompt) for prompt in prompts] == [0, 0]

        # The second prompt was on the second replica. A router that has forgotten picks the first.
        assert llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True) is True
        engine, loads = llm._engine, []
        engine.observer.started = lambda _: loads.append([len(r.live) for r in engine.replicas])
        num_cached_tokens(llm, prompts[1])
        assert loads == [[1, 0]]


def test_a_reset_outlives_a_worker_that_is_killed_before_it_replies(tiny):
    with ThreadPoolExecutor(1) as thread, LLM(tiny, max_model_len=512) as llm:
        assert [num_cached_tokens(llm), num_cached_tokens(llm)] == [0, 128]
        pid = worker_pid(llm._engine)
        os.kill(pid, signal.SIGSTOP)
        reset = thread.submit(llm.reset_prefix_cache)
        wait_for(lambda: llm._engine.replicas[0].calls)
        os.kill(pid, signal.SIGKILL)
        assert reset.result(60) is True
        assert [num_cached_tokens(llm), num_cached_tokens(llm)] == [0, 128]
    with pytest.raises(RuntimeError, match="shut down"):
        llm.reset_prefix_cache()


def test_a_reset_is_refused_while_a_request_runs(tiny):
    with LLM(tiny, max_model_len=32768) as llm:
        engine = llm._engine  # its thread is idle, so this one may drive it
        endless = SamplingParams(max_tokens=None, ignore_eos=True)
        choices = engine.submit([engine.prompt_checker.check(PROMPT, endless)], notify=lambda: None)
        pump_until(engine, lambda: choices[0].tokens)
        results = engine.start_call(ResetPrefixCache)
        pump_until(engine, results.done)
        assert results.result() == [False]
        engine.abort(choices)
        assert num_cached_tokens(llm) == 128


def test_an_awaited_call_gives_its_results_and_a_cancelled_one_leaves_nothing(engine):
    async def scenario():
        asyncio.get_running_loop().add_reader(engine.fileno(), engine.poll)
        os.kill(worker_pid(engine), signal.SIGSTOP)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.call(ResetPrefixCache), 0.05)
        await asyncio.sleep(0)
        assert not engine.replicas[0].calls
        os.kill(worker_pid(engine), signal.SIGCONT)
        assert await asyncio.wait_for(engine.call(ResetPrefixCache), 60) == [True]

    asyncio.run(scenario())
    pending = engine.start_call(ResetPrefixCache)
    engine.close()
    with pytest.raises(EngineError, match="shut down"):
        pending.result(0)


def test_a_call_fails_if_two_workers_die_on_it_or_none_can_be_restarted(engine, monkeypatch):
    send = replica.Ranks.send

    def kill_instead(ranks, *messages):
        os.kill(worker_pid(engine), signal.SIGKILL)

    monkeypatch.setattr(replica.Ranks, "send", kill_instead)
    results = engine.start_call(ResetPrefixCache)
    pump_until(engine, results.done)
    with pytest.raises(EngineError, match=r"crashed twice during ResetPrefixCache.*signal 9"):
        results.result()

    monkeypatch.setattr(replica.Ranks, "send", send)
    results = engine.start_call(ResetPrefixCache)  # it waits for the restart
    pump_until(engine, results.done)
    assert results.result() == [True]

    monkeypatch.setattr(replica.Ranks, "send", kill_instead)
    monkeypatch.setattr(replica, "BACKOFF", ())
    results = engine.start_call(ResetPrefixCache)
    pump_until(engine, results.done)
    with pytest.raises(EngineError, match="The engine has stopped"):
        results.result()


def test_a_worker_that_hangs_on_a_call_is_replaced(tiny):
    with LLM(tiny, max_model_len=512, step_timeout=2) as llm:
        hung = worker_pid(llm._engine)
        os.kill(hung, signal.SIGSTOP)
        assert llm.reset_prefix_cache() is True
        assert worker_pid(llm._engine) != hung


def test_results_are_in_the_order_of_the_replicas_that_remain():
    call = PendingCall(ResetPrefixCache(7), ["first", "leaving", "last"])
    call.add_reply("last", CallResult(7, result=False))
    call.add_reply("first", CallResult(7, result=True))
    assert not call.future.done()
    call.remove_replica("leaving")
    assert call.future.result(0) == [True, False]


def test_an_error_in_one_reply_fails_the_call():
    call = PendingCall(ResetPrefixCache(7), ["first", "last"])
    call.add_reply("first", CallResult(7, error="no memory"))
    with pytest.raises(EngineError, match="ResetPrefixCache failed in the worker: no memory"):
        call.future.result(0)
