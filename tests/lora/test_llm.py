"""Adapters through `LLM`: shared steps, slots, the prefix cache, ranks, and what they survive."""

import asyncio
import os
import shutil
import signal

import pytest
import safetensors.torch
import transformers
from PIL import Image

from stoker import LLM, AsyncLLM, SamplingParams
from stoker.lora.request import LoRARequest
from stoker.sampling_params import BeamSearchParams
from support.checkpoints.peft_adapters import (
    TOKENS,
    edited_copy,
    request_for,
    served_logprobs,
    twin_logprobs,
    write_adapter,
)
from support.checkpoints.tiny import write_hybrid
from support.commands import plan_facts
from support.files import SMOL, downloaded
from support.processes import worker_pids
from support.worker.ranks import parallel_settings

SETTINGS = {"dtype": "float32", "max_model_len": 256, "enable_lora": True, "max_lora_rank": 32}
# A reply is longer than an adapter's turn.
PARAMS = SamplingParams(max_tokens=80, ignore_eos=True, seed=3, logprobs=0)


def replies(llm, requests):
    outputs = llm.generate([TOKENS] * len(requests), PARAMS, lora_request=requests, use_tqdm=False)
    return [(each.outputs[0].token_ids, each.outputs[0].cumulative_logprob) for each in outputs]


@pytest.fixture(scope="module")
def model(tiny, llm):
    others = set(worker_pids(os.getpid()))
    with LLM(tiny, max_loras=2, enable_sleep_mode=True, **SETTINGS) as llm:
        llm.own_workers = lambda: set(worker_pids(os.getpid())) - others
        yield llm


@pytest.fixture(scope="module")
def requests(made):
    return [*(request_for(each.folder) for each in made.values()), None]


@pytest.fixture(scope="module")
def alone(model, requests):
    return [replies(model, [request])[0] for request in requests]


def test_a_requests_bits_do_not_depend_on_the_adapters_beside_it(model, llm, requests, alone):
    assert len({logprob for _, logprob in alone}) == 4
    model.reset_prefix_cache()
    assert replies(model, requests * 2) == alone * 2
    assert replies(model, requests[::-1]) == alone[::-1]
    assert replies(llm, [None]) == alone[-1:]


def test_the_prefix_cache_is_keyed_on_an_adapters_content(model, made, tmp_path):
    def run(request):
        params = SamplingParams(max_tokens=1, logprobs=0, temperature=0)
        (output,) = model.generate([TOKENS], params, lora_request=request, use_tqdm=False)
        return output.num_cached_tokens, output.outputs[0].cumulative_logprob

    model.reset_prefix_cache()
    folder = shutil.copytree(made["plain"].folder, tmp_path / "a")
    request = request_for(folder)
    (_, base), (cached, plain) = run(None), run(request)
    assert cached == 0 and plain != base
    assert run(request_for(made["plain"].folder)) == (32, plain)
    assert run(request_for(edited_copy(folder, tmp_path / "b", lora_alpha=7)))[0] == 0

    shutil.copytree(made["dora"].folder, folder, dirs_exist_ok=True)
    assert run(request) == (32, plain)
    request.load_inplace = True
    cached, dora = run(request)
    assert cached == 0 and dora != plain
    assert run(request_for(made["dora"].folder)) == (32, dora)


def test_an_id_that_is_used_again_for_another_path_gets_that_adapter(model, made):
    for each in made.values():
        served = served_logprobs(model, LoRARequest("same", 10**7, each.folder))
        assert served == pytest.approx(each.logprobs, abs=1e-4)
    assert model.pin_lora(10**7) and model.remove_lora(10**7)
    assert not model.remove_lora(10**7) and 10**7 not in model.list_loras()


def test_adapters_survive_a_crash_and_sleep_without_their_files(model, made, alone, tmp_path):
    request = request_for(shutil.copytree(made["dora"].folder, tmp_path / "a"))
    assert model.add_lora(request)
    shutil.rmtree(tmp_path / "a")
    (worker,) = model.own_workers()
    os.kill(worker, signal.SIGKILL)
    assert replies(model, [request]) == alone[1:2]
    for level, name in ((1, "plain"), (2, "tables")):
        model.sleep(level)
        added = request_for(made[name].folder)
        assert model.add_lora(added)
        model.wake_up()
        assert replies(model, [request, added]) == [alone[1], alone[list(made).index(name)]]


def test_dora_follows_an_update_of_the_weights(model, tiny, made, requests, alone, tmp_path):
    name = "model.layers.0.self_attn.v_proj.weight"
    tensors = safetensors.torch.load_file(tiny / "model.safetensors")
    updated = shutil.copytree(tiny, tmp_path / "updated")
    changed = {name: 2 * tensors[name]}
    safetensors.torch.save_file(tensors | changed, updated / "model.safetensors")
    assert replies(model, requests[1:2]) == alone[1:2]
    model.update_weights(changed)
    after = replies(model, requests[1:2])
    model.update_weights({name: tensors[name]})
    with LLM(updated, **SETTINGS) as fresh:
        assert after == replies(fresh, requests[1:2]) != alone[1:2]
    assert replies(model, requests[1:2]) == alone[1:2]


@pytest.mark.full
@pytest.mark.parametrize("layout", ["tp=2 pp=2", "data_parallel_size=2"])
def test_several_ranks_with_fewer_slots_than_adapters(tiny, made, requests, layout):
    with LLM(tiny, **SETTINGS, **parallel_settings(layout)) as llm:
        for request, each in zip(requests, made.values(), strict=False):
            assert served_logprobs(llm, request) == pytest.approx(each.logprobs, abs=1e-4)
        alone = [replies(llm, [request])[0] for request in requests]
        assert replies(llm, requests) == alone


@pytest.mark.full
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculation_changes_no_bit(tiny, requests, alone, method):
    config = {"method": method, "num_speculative_tokens": 3}
    config |= {"model": str(tiny)} if method == "draft_model" else {}
    with LLM(tiny, speculative_config=config, **SETTINGS) as llm:
        assert replies(llm, requests) == alone
        assert replies(llm, requests[::-1]) == alone[::-1]  # Now each hits its own cached pages.


@pytest.mark.full
def test_a_speculating_hybrid_with_fewer_slots_than_adapters(tmp_path):
    requests = [None]
    for seed in range(3):
        base = write_hybrid(tmp_path / "base", "tiny-qwen3-next")
        config = {"target_modules": ["in_proj_qkvz", "q_proj"], "use_dora": seed == 1}
        write_adapter(tmp_path / str(seed), None, model=base, seed=seed, **config)
        requests.append(request_for(tmp_path / str(seed)))
    drafts = {"method": "ngram", "num_speculative_tokens": 2}
    with LLM(tmp_path / "base", max_loras=2, speculative_config=drafts, **SETTINGS) as llm:

        def best_beams(requests):
            prompts = [{"prompt_token_ids": TOKENS}] * len(requests)
            outputs = llm.beam_search(prompts, BeamSearchParams(2, 4), lora_request=requests)
            return [each.sequences[0].cum_logprob for each in outputs]

        alone = [replies(llm, [request])[0] for request in requests]
        assert replies(llm, requests * 3) == alone * 3
        beams = [best_beams([request])[0] for request in requests]
        assert best_beams(requests) == beams
    assert len(set(beams)) == len({logprob for _, logprob in alone}) == 4


@pytest.mark.full
def test_requests_that_are_kept_during_sleep_keep_their_adapters(tiny, requests):
    """The base is quantised as it loads, and again as it wakes from level 2."""

    async def check(llm):
        has_begun = asyncio.Event()

        async def reply(number, request):
            prompt = {"prompt_token_ids": TOKENS}
            async for output in llm.generate(prompt, PARAMS, str(number), lora_request=request):
                has_begun.set()
                completion = output.outputs[0]
            return completion.token_ids, completion.cumulative_logprob

        alone = [await reply(0, request) for request in requests]
        for level in (1, 2):
            has_begun.clear()
            together = asyncio.gather(*(reply(*each) for each in enumerate(requests * 2)))
            await has_begun.wait()
            await llm.sleep(level, mode="keep")
            assert not together.done()
            await llm.wake_up()
            assert await together == alone * 2

    settings = SETTINGS | {"dtype": "auto", "quantization": "int8", "max_num_seqs": 3}
    llm = AsyncLLM(tiny, enable_sleep_mode=True, **settings)
    try:
        asyncio.run(check(llm))
    finally:
        llm.shutdown()


def test_an_adapter_as_the_model(made, tmp_path):
    """Its rank is over the default limit."""
    folder, expected = made["tables"]
    with LLM(folder, dtype="float32", max_model_len=64) as llm:
        assert served_logprobs(llm, None) == pytest.approx(expected, abs=1e-4)
    assert plan_facts(folder)["lora_slots"] == 1
    lost = edited_copy(folder, tmp_path / "a", base_model_name_or_path="/no/base")
    with pytest.raises(ValueError, match="is a LoRA adapter, and its base '/no/base' cannot"):
        plan_facts(lost)


@pytest.mark.full
def test_lora_target_modules_applies_only_those(tiny, tmp_path, caplog):
    twin = write_adapter(tmp_path / "a", tiny, target_modules=["q_proj", "up_proj"])

    def with_more(tensors):
        more = {k.replace("up_", "gate_"): v for k, v in tensors.items() if "up_proj" in k}
        return tensors | more

    request = request_for(edited_copy(tmp_path / "a", tmp_path / "b", with_more))
    with LLM(tiny, lora_target_modules=["qkv_proj", "up_proj"], **SETTINGS) as llm:
        assert served_logprobs(llm, request) == pytest.approx(twin_logprobs(twin), abs=1e-4)
    assert "is not applied to 2 modules" in caplog.text


def test_plan_counts_the_slots_and_refuses_what_serve_would(tiny, made):
    plain, one, four = (
        plan_facts(tiny, flags) for flags in ("", "--enable-lora", "--enable-lora --max-loras 4")
    )
    assert plain["lora_bytes_per_rank"] == 0 < one["lora_bytes_per_rank"]
    added = four["lora_bytes_per_rank"] - one["lora_bytes_per_rank"]
    assert four["ranks"][0]["workspace"] - one["ranks"][0]["workspace"] == added > 0
    modules = f"--lora-modules big={made['tables'].folder}"
    assert plan_facts(tiny, f"{modules} --max-lora-rank 32")["fits"]
    for flags, cause in (
        ("", "'big' cannot be loaded: .* over the 16 of --max-lora-rank"),
        ("--max-lora-rank 32 --no-enable-lora-embedding-modules", "needs --enable-lora-embedding"),
        ("--lora-target-modules nothing", "names no module of this model"),
        ("--served-model-name big", "has the name of the served model"),
    ):
        with pytest.raises(ValueError, match=cause):
            plan_facts(tiny, f"{modules} {flags}")


@pytest.mark.full
def test_dora_fails_alone_if_the_bases_files_have_gone(tiny, made, requests, alone, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    plain, dora = requests[:2]
    with LLM(base, **SETTINGS) as llm:
        llm.add_lora(dora)
        (base / "model.safetensors").unlink()
        (output,) = llm.generate([TOKENS], PARAMS, lora_request=dora, use_tqdm=False)
        assert (output.outputs[0].finish_reason, output.outputs[0].token_ids) == ("error", [])
        with pytest.raises(ValueError, match="which have changed or gone"):
            llm.add_lora(request_for(made["tables"].folder))
        assert replies(llm, [plain]) == alone[:1]


@pytest.mark.full
def test_prompts_with_images_get_their_default_adapter(tmp_path):
    oracle = write_hybrid(tmp_path / "base", "tiny-qwen3-vl")
    write_adapter(tmp_path / "a", None, model=oracle, target_modules=["o_proj"])
    seeing = {
        "prompt": "<|vision_start|><|image|><|vision_end|>",
        "multi_modal_data": {"image": Image.new("RGB", (64, 64), "red")},
    }

    def logprobs(llm, request):
        outputs = llm.generate([seeing, "text"], PARAMS, lora_request=request, use_tqdm=False)
        return [each.outputs[0].cumulative_logprob for each in outputs]

    with LLM(tmp_path / "base", default_mm_loras={"image": tmp_path / "a"}, **SETTINGS) as llm:
        by_default, asked_for = logprobs(llm, None), logprobs(llm, request_for(tmp_path / "a"))
    assert by_default[0] == asked_for[0] and by_default[1] != asked_for[1]


@pytest.mark.full
@pytest.mark.parametrize(
    "backend, use_dora", [("native", False), ("native", True), ("torch", True)]
)
def test_a_real_model(tmp_path, backend, use_dora):
    """The twin is merged and run in float64, since the first token magnifies any rounding."""
    folder = downloaded(SMOL)
    adapted = write_adapter(tmp_path, folder, r=16, lora_alpha=2, use_dora=use_dora, merge=False)
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode("Paris is in France. " * 3)
    expected = twin_logprobs(adapted.double().merge_and_unload(), tokens)
    with LLM(folder, backend=backend, **SETTINGS) as llm:
        served = served_logprobs(llm, request_for(tmp_path), tokens)
    assert served == pytest.approx(expected, abs=1e-4)
