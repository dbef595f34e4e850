"""Sleep and pauses from Python."""

import asyncio

import pytest

from stoker import LLM, AsyncEngineArgs, AsyncLLM, SamplingParams
from support.checkpoints.encoders import write_encoder
from support.checkpoints.peft_adapters import request_for, served_logprobs, write_adapter
from support.marks import full

PARAMS = SamplingParams(max_tokens=5, logprobs=0)


def test_a_request_during_sleep_changes_nothing_and_adapters_survive(tiny, tmp_path):
    write_adapter(tmp_path, tiny, merge=False, use_dora=True)
    adapter = request_for(tmp_path)
    with LLM(tiny, enable_sleep_mode=True, enable_lora=True, max_model_len=128) as llm:
        adapted = served_logprobs(llm, adapter)
        assert adapted != served_logprobs(llm, None)
        for level in (0, 1, 2):
            llm.sleep(level, mode="keep")
            seeds = llm._engine._seeds.getstate()
            with pytest.raises(ValueError, match="is asleep"):
                llm.generate("Hello", PARAMS, use_tqdm=False)
            assert llm._engine._seeds.getstate() == seeds
            assert llm.is_sleeping() and llm.is_paused()
            assert llm.wake_up(tags=["weights"]) == (level == 0)
            assert llm.wake_up(tags=["kv_cache"]) and not llm.is_sleeping()
            assert served_logprobs(llm, adapter) == adapted


@pytest.mark.full
def test_an_encoder_sleeps_too(tmp_path):
    write_encoder(tmp_path)
    with LLM(tmp_path) as llm:
        (before,) = llm.embed("Hello", use_tqdm=False)
        llm.sleep(2)
        with pytest.raises(ValueError, match="is asleep"):
            llm.embed("Hello", use_tqdm=False)
        llm.wake_up()
        assert llm.embed("Hello", use_tqdm=False)[0].outputs.embedding == before.outputs.embedding


def test_bad_arguments_and_a_pause(llm):
    for call in (lambda: llm.sleep(3), lambda: llm.sleep(mode="soon"), lambda: llm.wake_up(["kv"])):
        with pytest.raises(ValueError, match=r"(level|mode) must be|tags may hold"):
            call()
    assert not llm.is_paused()
    llm.pause_generation(mode="keep")
    try:
        with pytest.raises(ValueError, match="is paused"):
            llm.generate("Hello", PARAMS, use_tqdm=False)
    finally:
        llm.resume_generation()


@pytest.mark.parametrize("mode", ["keep", full("abort")])
def test_an_async_stream_is_kept_or_aborted(tiny, mode):
    params = SamplingParams(max_tokens=400, ignore_eos=True, seed=0, logprobs=0)

    async def last_output(engine, at_first_token):
        async for result in engine.generate("Hello", params, "rollout"):
            if at_first_token:
                await at_first_token(engine)
                at_first_token = None
            output = result.outputs[0]
        return output

    async def pause_and_sleep(engine):
        await engine.pause_generation(mode=mode)
        assert await engine.is_paused() and not await engine.is_sleeping()
        await engine.sleep(2, mode)
        assert await engine.reset_prefix_cache()
        await engine.reset_encoder_cache()
        assert await engine.wake_up()

    with AsyncLLM.from_engine_args(AsyncEngineArgs(model=str(tiny), max_model_len=512)) as engine:
        whole = asyncio.run(last_output(engine, None))
        output = asyncio.run(last_output(engine, pause_and_sleep))
    if mode == "keep":
        assert output == whole
    else:
        assert output.finish_reason == "abort"
        assert output.logprobs == whole.logprobs[: len(output.token_ids)]
