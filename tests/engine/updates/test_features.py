"""An update must give a fresh engine's bits with every feature that holds or derives weights."""

import asyncio
import json
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

from stoker import LLM, AsyncLLM, SamplingParams
from stoker.contract.errors import EngineError
from stoker.lora.request import LoRARequest
from support.checkpoints import towers
from support.checkpoints.editing import edit_tensors
from support.checkpoints.encoders import write_encoder, write_modules
from support.checkpoints.mtp import write_with_mtp
from support.checkpoints.quantised import FORMATS, quantise_folder, write_quantisable
from support.checkpoints.tiny import write_hybrid, write_model
from support.images import IMAGE_MARKERS, image_prompt, noise_image
from support.processes import mebibytes, worker_pids
from support.updates import PROMPT, bits, perturbed, save_like, stored_tensors

pytestmark = pytest.mark.full

SMALL = {"max_model_len": 256}


def assert_like_fresh(folder, changed, observe=bits, update=None, **settings):
    """Updates the model in `folder` to the one in `changed`, and then kills its worker."""
    with LLM(changed, **SMALL | settings) as fresh:
        expected = observe(fresh)
    others = set(worker_pids(os.getpid()))
    with LLM(folder, **SMALL | settings) as llm:
        assert observe(llm) != expected
        llm.update_weights(changed if update is None else update)
        assert observe(llm) == expected
        shutil.rmtree(changed)
        os.kill(min(set(worker_pids(os.getpid())) - others), signal.SIGKILL)
        assert observe(llm) == expected


def changed_copy(folder, tmp_path):
    return save_like(folder, tmp_path / "changed", perturbed(stored_tensors(folder), seed=1))


@pytest.mark.parametrize(
    "settings",
    [{"quantization": "int4"}, {"backend": "torch"}, {"enable_step_profile": True}],
    ids=str,
)
def test_with_these_settings(tiny, tmp_path, settings):
    assert_like_fresh(tiny, changed_copy(tiny, tmp_path), **settings)


def test_half_floats_do_not_change_the_dtype(tiny, tmp_path):
    tensors = {name: each.half() for name, each in perturbed(stored_tensors(tiny), 1).items()}
    same_values = {name: each.float() for name, each in tensors.items()}
    assert_like_fresh(tiny, save_like(tiny, tmp_path / "changed", same_values), update=tensors)


def test_dummy_weights_are_replaced(tiny):
    with LLM(tiny, **SMALL) as fresh, LLM(tiny, load_format="dummy", **SMALL) as llm:
        llm.update_weights({"model.norm.weight": stored_tensors(tiny)["model.norm.weight"]})
        assert bits(llm) != bits(fresh)
        llm.collective_rpc("reload_weights")
        assert bits(llm) == bits(fresh)


def test_a_hybrid_keeps_the_mtp_layer_that_a_trainer_lacks(tmp_path):
    write_with_mtp(folder := tmp_path / "model", "tiny-qwen3-next")
    tensors = perturbed(stored_tensors(folder), seed=1)
    trained = {name: each for name, each in tensors.items() if not name.startswith("mtp.")}
    assert len(trained) < len(tensors)
    save_file(trained, save_like(folder, tmp_path / "trained", {}) / "model.safetensors")
    changed = save_like(folder, tmp_path / "changed", trained)
    speculation = {"method": "mtp"}
    assert_like_fresh(folder, changed, update=tmp_path / "trained", speculative_config=speculation)


def test_an_image_is_encoded_again(tmp_path):
    write_hybrid(folder := tmp_path / "model", "tiny-qwen3-vl")
    towers.write_processor(folder)

    def observe(llm):
        prompt = image_prompt(f"See {IMAGE_MARKERS}", noise_image(0, 40, 40))
        params = SamplingParams(max_tokens=2, temperature=0, logprobs=0)
        return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].cumulative_logprob

    assert_like_fresh(folder, changed_copy(folder, tmp_path), observe)


def test_an_encoder_and_its_dense_module(tmp_path):
    width = write_encoder(folder := tmp_path / "model").config.hidden_size
    write_modules(folder, dense=[(width, 8, torch.nn.Tanh)])
    changed = changed_copy(folder, tmp_path)
    dense = "2_Dense/model.safetensors"
    save_file(perturbed(load_file(folder / dense), seed=2), changed / dense)

    def observe(llm):
        return llm.embed("Hello", use_tqdm=False)[0].outputs.embedding

    assert_like_fresh(folder, changed, observe, max_model_len=32)


def test_dora_follows_the_new_base(tiny, tmp_path):
    import peft

    from support.checkpoints.tiny import load_oracle

    config = peft.LoraConfig(r=4, use_dora=True, init_lora_weights=False)
    peft.get_peft_model(load_oracle(tiny), config).save_pretrained(tmp_path / "adapter")
    adapter = LoRARequest("dora", 1, str(tmp_path / "adapter"))

    def observe(llm):
        params = SamplingParams(max_tokens=3, temperature=0, logprobs=0)
        (output,) = llm.generate([PROMPT], params, use_tqdm=False, lora_request=adapter)
        return output.outputs[0].cumulative_logprob

    assert_like_fresh(tiny, changed_copy(tiny, tmp_path), observe, enable_lora=True)


def test_a_quantised_checkpoint_takes_only_its_own_format(tmp_path):
    folder = write_quantisable(tmp_path / "model", "llama")
    twin = quantise_folder(folder, FORMATS["gptq"], lambda name: "_proj" in name)
    bias = "model.layers.0.mlp.up_proj.bias"
    outputs = json.loads((folder / "config.json").read_text())["intermediate_size"]
    edit_tensors(folder, {bias: torch.zeros(outputs)})
    scales = {name: 1.5 * each for name, each in stored_tensors(folder).items() if "scales" in name}
    assert_like_fresh(folder, save_like(folder, tmp_path / "changed", scales))
    with LLM(folder, **SMALL) as llm:
        before = bits(llm)
        with pytest.raises(ValueError, match="is quantised in this model"):
            llm.update_weights(twin)
        # Only loading finds this fault, once the old weights have been freed.
        with pytest.raises(EngineError, match=r"changed nothing.*bias is not zero"):
            llm.update_weights(scales | {bias: torch.ones(outputs)})
        assert bits(llm) == before


def test_lost_files_stop_the_engine_and_never_bring_back_old_weights(tiny, tmp_path):
    others = set(worker_pids(os.getpid()))
    with LLM(tiny, weight_transfer_config={"staging_dir": tmp_path}, **SMALL) as llm:
        llm.update_weights(perturbed(stored_tensors(tiny), seed=1))
        next(tmp_path.rglob("given-*")).unlink()
        os.kill(*set(worker_pids(os.getpid())) - others, signal.SIGKILL)
        with pytest.raises(EngineError, match=r"which holds the updated .* is missing"):
            bits(llm)


def test_memory_and_disk_stay_bounded(tmp_path):
    write_model(tmp_path / "model", hidden_size=512, intermediate_size=4096, dtype=torch.bfloat16)
    tensors = stored_tensors(tmp_path / "model")
    size = sum(each.nbytes for each in tensors.values())
    abandoned = tmp_path / "staging/stoker-weights-dead"
    abandoned.mkdir(parents=True)
    (abandoned / "lock").write_text("left by a server that was killed")
    others = set(worker_pids(os.getpid()))
    config = {"staging_dir": tmp_path / "staging"}
    with LLM(tmp_path / "model", weight_transfer_config=config, **SMALL) as llm:
        (worker,) = set(worker_pids(os.getpid())) - others
        resident = []
        for _ in range(8):
            llm.update_weights(tensors)
            bits(llm)
            resident.append(mebibytes(worker))
        files = filter(os.path.isfile, (tmp_path / "staging").rglob("*"))
        assert sum(path.stat().st_size for path in files) == size
    assert (resident[-1] - resident[0]) * 2**20 < size / 2


def test_async_llm_updates_under_a_running_request(tiny):
    async def last_output(llm, prompt, max_tokens, during=None):
        params = SamplingParams(max_tokens=max_tokens, temperature=0, logprobs=0, ignore_eos=True)
        async for output in llm.generate({"prompt_token_ids": prompt}, params, str(max_tokens)):
            if during:
                await during()
                during = None
            reply = output.outputs[0]
        return reply

    async def main(llm):
        async def update():
            await llm.update_weights(perturbed(stored_tensors(tiny), seed=1), weight_version="2")

        whole = await last_output(llm, PROMPT, 8000, update)
        again = await last_output(llm, PROMPT + list(whole.token_ids[:-1]), 1)
        assert again.logprobs[0] == whole.logprobs[-1]
        assert await llm.get_weight_version() == "2"

    with AsyncLLM(tiny, max_model_len=8192) as llm:
        asyncio.run(main(llm))
