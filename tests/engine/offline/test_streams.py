"""`AsyncLLM` and `LLMEngine` stream what `LLM` returns, through aborts and crashes."""

import asyncio
import contextlib
from collections import defaultdict

import pytest

from stoker import AsyncEngineArgs, AsyncLLM, LLMEngine, PoolingParams, SamplingParams
from stoker.sampling_params import RequestOutputKind as Kind
from stoker.v1.engine.exceptions import EngineDeadError
from stoker.v1.metrics.reader import Counter, Gauge, Histogram
from support.checkpoints import encoders
from support.processes import is_running, wait_for

SAMPLED = {"n": 2, "seed": 3, "max_tokens": 30, "logprobs": 1, "prompt_logprobs": 0, "stop": "ab"}
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(tiny):
    args = AsyncEngineArgs(tiny, dtype="float32", max_model_len=30000)
    with AsyncLLM.from_engine_args(args) as started:
        yield started


def worker_of(engine):
    return engine._engine.replicas[0]._ranks._processes[0]


async def collect(stream):
    return [output async for output in stream]


def check_stream(outputs, kind, whole):
    """`whole` is what `LLM` returns for the same request."""
    assert [each.finished for each in outputs] == [False] * (len(outputs) - 1) + [True]
    assert outputs[0].prompt_logprobs == whole.prompt_logprobs
    if kind is Kind.DELTA:
        assert all(each.prompt_logprobs is None for each in outputs[1:])
        for choice in whole.outputs:
            parts = [
                part for each in outputs for part in each.outputs if part.index == choice.index
            ]
            assert "".join(part.text for part in parts) == choice.text
            assert [token for part in parts for token in part.token_ids] == choice.token_ids
            assert [table for part in parts for table in part.logprobs] == choice.logprobs
            assert [part.finish_reason for part in parts if part.finished()] == [
                choice.finish_reason
            ]
            assert parts[-1].cumulative_logprob == choice.cumulative_logprob
        return
    assert outputs[-1].outputs == whole.outputs
    assert kind is Kind.CUMULATIVE or len(outputs) == 1
    for each in outputs:
        for part, choice in zip(each.outputs, whole.outputs, strict=True):
            assert choice.text.startswith(part.text) and len(part.logprobs) == len(part.token_ids)


@pytest.mark.parametrize("kind", Kind)
def test_each_kind_of_stream_adds_up_to_the_whole_reply(engine, llm, kind):
    prompts = ["a", "Once upon a time", "é"]
    params = SamplingParams(**SAMPLED, output_kind=kind)
    wholes = llm.generate(prompts, params, use_tqdm=False)

    async def read_all():
        return await asyncio.gather(*(collect(engine.generate(p, params, p)) for p in prompts))

    stepped = defaultdict(list)
    for prompt in prompts:
        llm.llm_engine.add_request(prompt, prompt, params)
    while llm.llm_engine.has_unfinished_requests():
        for output in llm.llm_engine.step():
            stepped[output.request_id].append(output)
    for prompt, whole, outputs in zip(prompts, wholes, asyncio.run(read_all()), strict=True):
        assert {(each.request_id, each.prompt) for each in outputs} == {(prompt, prompt)}
        check_stream(outputs, kind, whole)
        check_stream(stepped[prompt], kind, whole)


def test_a_step_adds_one_token_and_an_aborted_request_gives_no_more(llm):
    stepper = llm.llm_engine
    for request_id in ("kept", "dropped"):
        stepper.add_request(request_id, "a", SamplingParams(max_tokens=3, ignore_eos=True))
    with pytest.raises(ValueError, match="no tokens"):
        stepper.add_request("bad", "", SamplingParams())
    assert stepper.get_num_unfinished_requests() == 2
    stepper.abort_request(["dropped", "unknown"])
    steps = [stepper.step() for _ in range(4)]
    lengths = [
        [(each.request_id, len(each.outputs[0].token_ids)) for each in step] for step in steps
    ]
    assert lengths == [[("kept", 1)], [("kept", 2)], [("kept", 3)], []]


def test_an_abort_ends_only_that_stream(engine):
    async def scenario():
        aborted, other = (engine.generate("a", ENDLESS, name) for name in ("aborted", "other"))
        await anext(aborted), await anext(other)
        await engine.abort("aborted")
        last = (await collect(aborted))[-1]
        assert last.finished and last.outputs[0].finish_reason == "abort"
        assert engine.get_num_unfinished_requests() == 1
        await other.aclose()

        # This abort comes while the grammar is still being checked.
        params = SamplingParams(max_tokens=None, structured_outputs={"regex": "a{20000}"})
        reader = asyncio.create_task(collect(engine.generate("a", params, "early")))
        await asyncio.sleep(0)
        await engine.abort(["early"])
        assert (await reader)[-1].outputs[0].finish_reason == "abort"

    asyncio.run(scenario())
    assert engine.get_num_unfinished_requests() == 0


def test_a_reader_that_leaves_ends_its_request(engine):
    async def scenario():
        for delay in (0, 0.0002, 0.001, 0.02):
            reader = asyncio.create_task(collect(engine.generate("a", ENDLESS, "cancelled")))
            await asyncio.sleep(delay)
            reader.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await reader
        async for _ in engine.generate("a", ENDLESS, "left"):
            break

    asyncio.run(scenario())
    asyncio.run(engine.check_health())
    assert engine.get_num_unfinished_requests() == 0


def test_a_bad_request_raises_in_its_reader(engine):
    for arguments, cause in [
        (("", SamplingParams(), "id"), "no tokens"),
        (("a", {"max_tokens": 1}, "id"), "sampling_params"),
        (("a", SamplingParams(), 7), "request_id"),
    ]:
        with pytest.raises(ValueError, match=cause):
            asyncio.run(collect(engine.generate(*arguments)))
    assert engine.is_running


def test_a_stream_goes_on_after_a_crash(engine):
    fields = {"seed": 1, "max_tokens": 400, "ignore_eos": True, "output_kind": Kind.DELTA}

    async def tokens(kill):
        made = []
        async for output in engine.generate("a", SamplingParams(**fields), "id"):
            if kill and not made:
                worker_of(engine).kill()
            made += output.outputs[0].token_ids
        return made

    first_worker = worker_of(engine)
    assert asyncio.run(tokens(kill=True)) == asyncio.run(tokens(kill=False))
    assert worker_of(engine) is not first_worker


def test_a_shutdown_ends_the_streams_and_the_worker(tiny):
    engine = AsyncLLM(tiny, max_model_len=30000)
    pid = worker_of(engine)._process.pid

    async def scenario():
        reader = asyncio.create_task(collect(engine.generate("a", ENDLESS, "id")))
        await asyncio.sleep(0.02)
        engine.shutdown()
        for call in (reader, engine.check_health(), collect(engine.generate("a", ENDLESS, "id"))):
            with pytest.raises(EngineDeadError, match="shut down"):
                await call

    asyncio.run(scenario())
    assert engine.errored and not is_running(pid)


def test_the_engine_pools_keeps_metrics_and_ends_with_its_object(tmp_path):
    encoders.write_encoder(tmp_path)
    encoders.write_modules(tmp_path)
    stepper = LLMEngine(tmp_path, served_model_name="mine", disable_log_stats=False)
    stepper.add_request("id", "abc", PoolingParams())
    (output,) = stepper.step()
    assert (output.request_id, output.outputs.data.shape) == ("id", (48,))
    assert not stepper.has_unfinished_requests()
    assert stepper.model_config.runner_type == "pooling" and "embed" in stepper.supported_tasks

    labels = {"model_name": "mine", "engine": "0"}
    metrics = {metric.name: metric for metric in stepper.get_metrics()}
    assert metrics["vllm:prompt_tokens"] == Counter("vllm:prompt_tokens", labels, 5)
    assert metrics["vllm:num_requests_waiting"] == Gauge("vllm:num_requests_waiting", labels, 0)
    for name in ("vllm:request_prompt_tokens", "vllm:iteration_tokens_total"):
        histogram = metrics[name]
        assert isinstance(histogram, Histogram) and (histogram.count, histogram.sum) == (1, 5)
        assert [histogram.buckets[bound] for bound in ("2.0", "5.0", "+Inf")] == [0, 1, 1]

    pid = worker_of(stepper)._process.pid
    del stepper
    wait_for(lambda: not is_running(pid))
