"""Images for the families with Qwen's or Pixtral's tower, and the M-RoPE that Qwen's bring."""

import importlib
import json
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file
from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from stoker import LLM, SamplingParams
from stoker.contract.errors import RequestError, StartupError
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Settings
from stoker.layers.rope import ROTARY_AXES
from stoker.models.registry import read_config
from stoker.models.resolve import resolve_without_weights
from stoker.text.loading import open_text
from stoker.worker.speculation.draft_runner import RunDraftStep
from support.checkpoints import tiny, towers
from support.checkpoints.editing import copy_model, edit_json, edit_tensors
from support.checkpoints.mtp import write_with_mtp
from support.checkpoints.oracle import oracle_logprobs
from support.checkpoints.towers import prepare, run_to_the_end
from support.commands import plan_facts
from support.files import outside_file
from support.images import image_prompt, noise_image
from support.marks import full
from support.worker.drafts import force_drafts, watch_command
from support.worker.in_process import start_worker
from support.worker.ranks import parallel_settings, ranks_in_threads

SETTINGS = {
    "qwen3.5": towers.qwen3_5_with_images("qwen3_5"),
    "qwen3.5-moe": towers.qwen3_5_with_images("qwen3_5_moe"),
    "qwen4-exp": "tiny-qwen4-exp",
    "qwen3-vl": "tiny-qwen3-vl",
    "qwen3-vl-moe": "tiny-qwen3-vl-moe",
    "qwen2.5-vl": "tiny-qwen2.5-vl",
    "mistral3": "tiny-mistral3",
    "mistral3-ministral": towers.with_ministral3(),
}
TOWERS = ["qwen3-vl", "qwen2.5-vl", "mistral3"]  # one of each kind
# The first is scaled up. The second has more patches than one run takes, and ragged windows.
IMAGES = noise_image(0, 9, 13), noise_image(1, 165, 110), noise_image(2, 30, 61)
TEXT = "Here is one: @ and here are two more @@. Which of them is the oldest?"
FP32 = {"dtype": "float32", "max_model_len": 512, "max_num_batched_tokens": 100}
PARAMS = SamplingParams(
    max_tokens=20, logprobs=0, logit_bias=dict.fromkeys(range(tiny.START, tiny.VOCABULARY), -100)
)


class Checkpoint(NamedTuple):
    folder: object
    oracle: object
    processor: object


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    checkpoints = {}

    def write(name):
        if name not in checkpoints:
            folder = tmp_path_factory.mktemp("images")
            oracle = tiny.write_hybrid(folder, SETTINGS[name])
            if name == "qwen3-vl-moe":
                towers.transpose_experts(folder)
            checkpoints[name] = Checkpoint(folder, oracle, towers.write_processor(folder))
        return checkpoints[name]

    return write


@pytest.fixture(autouse=True)
def stepwise_oracle(monkeypatch):
    """transformers' chunked recurrence is further from its own decoding than the bound allows."""
    for name in ("qwen3_5", "qwen3_5_moe", "qwen4_exp"):
        module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
        stepwise = module.torch_recurrent_gated_delta_rule
        monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", stepwise)


def worst_error(worker, checkpoint, text=TEXT, images=IMAGES, new_tokens=20):
    folder, oracle, processor = checkpoint
    prompt = prepare(folder, text, *images)
    prompt.submit(worker, 0, replace(PARAMS, prompt_logprobs=0, max_tokens=new_tokens))
    reply, scores = run_to_the_end(worker)[0][0]
    tokens = prompt.tokens + reply
    assert len(reply) == new_tokens and len(scores) == len(tokens) - 1
    inputs = towers.oracle_inputs(processor, oracle.config, tokens[:-1], list(images))
    want = oracle_logprobs(oracle, tokens[:-1], **inputs)[range(len(scores)), tokens[1:]]
    return (torch.tensor([score.logprob for score in scores]) - want).abs().max()


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("backend", ["native", full("torch")])
def test_one_rank_matches_transformers(written, name, backend):
    checkpoint = written(name)
    assert worst_error(start_worker(checkpoint.folder, backend=backend, **FP32), checkpoint) < 1e-4


@pytest.mark.parametrize("name", [each if each == "qwen3-vl" else full(each) for each in SETTINGS])
@pytest.mark.parametrize("layout", ["tp=2", full("tp=4 dcp=2")])
def test_several_ranks_match_transformers(written, name, layout):
    if name.startswith("qwen3.5") and layout != "tp=2":
        pytest.skip("the recurrence has two key heads")
    checkpoint = written(name)
    with ranks_in_threads(checkpoint.folder, **FP32, **parallel_settings(layout)) as (worker, *_):
        assert worst_error(worker, checkpoint) < 1e-4


@pytest.mark.full
@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3.5", *TOWERS])
def test_triton_matches_transformers(written, name):
    checkpoint = written(name)
    settings = FP32 | {"max_num_seqs": 1, "max_num_batched_tokens": 32, "max_model_len": 64}
    settings |= {"kv_cache_memory_bytes": 1 << 22, "skip_kernel_check": True}
    worker = start_worker(checkpoint.folder, backend="triton", **settings)
    assert worst_error(worker, checkpoint, "A @?", [noise_image(0, 41, 30)], new_tokens=2) < 1e-4


@pytest.mark.full
def test_deepstack_and_mrope_reach_every_stage(written):
    folder = written("qwen3-vl").folder
    text = TEXT.replace("@", "<|vision_start|><|image|><|vision_end|>")
    replies = []
    for stages in (1, 3):
        with LLM(folder, pipeline_parallel_size=stages, **FP32) as llm:
            (result,) = llm.generate([image_prompt(text, *IMAGES)], replace(PARAMS, seed=1))
            replies.append(result.outputs)
    assert replies[0] == replies[1]


@pytest.mark.parametrize("name", ["qwen3.5", full("qwen4-exp"), *TOWERS])
def test_the_bits_hold_batched_chunked_cached_preempted_resumed_and_speculated(written, name):
    folder = written(name).folder
    sizes = [(50, 30), (30, 50), (70, 64)]
    text = f"{'Look. ' * 4}@{' And now?' * 5}"
    prompts = [prepare(folder, text, noise_image(0, *size)) for size in sizes]
    prompts.append(prepare(folder, "There is no image here."))
    params = replace(PARAMS, max_tokens=50)

    def run(worker):
        for index, prompt in enumerate(prompts):
            prompt.submit(worker, index, params)
        return run_to_the_end(worker)

    alone = start_worker(folder, max_num_seqs=1, enable_prefix_caching=False)
    want, _ = run(alone)
    chunked = start_worker(folder, max_num_batched_tokens=13)
    assert run(chunked)[0] == want
    cached, reports = run(chunked)
    hits = dict(pair for report in reports for pair in report.admitted)
    assert cached == want and all(hits[n] > prompts[n].tiles[0].start for n in range(3))

    # A restarted worker gets the reply so far as part of the request.
    prompts[0].submit(alone, 0, params, output=want[0][0][:30])
    assert run_to_the_end(alone)[0][0] == (want[0][0][30:], want[0][1][30:])

    drafts = {"method": "ngram", "num_speculative_tokens": 4, "enable_adaptive_verification": False}
    crowded = start_worker(folder, drafts, max_num_batched_tokens=37)
    crowded.scheduler.cache.pools[0].size = 17
    force_drafts(crowded, {index: tokens for index, (tokens, _) in want.items()}, 0.7)
    got, reports = run(crowded)
    assert got == want and any(report.preemptions for report in reports)
    assert any(len(output.tokens) > 1 for report in reports for output in report.outputs)


def test_an_mtp_layer_gets_the_targets_rotary_positions(tmp_path):
    write_with_mtp(tmp_path, SETTINGS["qwen3.5"])
    processor = towers.write_processor(tmp_path)
    oracle, image = tiny.load_oracle(tmp_path), noise_image(0, 50, 30)
    prompt = prepare(tmp_path, "Look: @ What is it?", image)
    tokens = prompt.tokens + [7] * (PARAMS.max_tokens + 3)
    inputs = towers.oracle_inputs(processor, oracle.config, tokens, [image])
    want, _ = oracle.model.get_rope_index(torch.tensor([tokens]), **inputs)

    drafts = {"method": "mtp", "num_speculative_tokens": 3, "enable_adaptive_verification": False}
    plain, drafting = (start_worker(tmp_path, each) for each in (None, drafts))
    commands = []
    watch_command(drafting, RunDraftStep, lambda command, _: commands.append(command))
    for worker in (plain, drafting):
        prompt.submit(worker, 0, PARAMS)
    assert run_to_the_end(plain)[0] == run_to_the_end(drafting)[0]
    assert {command.takes_own_rows for command in commands} == {False, True}
    for command in commands:
        (chunk,) = command.step.chunks
        got = [command.step.row_inputs[axis] for axis in ROTARY_AXES]
        assert got == want[:, 0, chunk.start : chunk.end].tolist()


def tiling_of(folder):
    return open_text(ModelFiles.of(folder), Settings(model=""))[1].tiling


def random_sizes():
    chance = random.Random(0)
    sizes = [[round(2 ** chance.uniform(0, 11)) for _ in "xy"] for _ in range(3000)]
    return [size for size in sizes if max(size) <= 200 * min(size)]


def test_qwens_images_are_resized_as_in_transformers(written):
    tiling = tiling_of(written("qwen3-vl").folder)
    for width, height in random_sizes():
        new_height, new_width = smart_resize(height, width, 8, 4 * 64, 400 * 64)
        assert tiling._grid((width, height)) == (new_width // 8, new_height // 8)
    with pytest.raises(RequestError, match="200 times"):
        tiling.expand((2010, 10))


def test_pixtrals_images_are_resized_as_in_transformers_and_their_rows_are_marked(written):
    tiling = tiling_of(written("mistral3").folder)
    for width, height in random_sizes():
        image = np.broadcast_to(0, (3, height, width))
        new_height, new_width = get_resize_output_image_size(image, 77, 8, "channels_first")
        assert tiling._grid((width, height)) == (max(1, new_width // 8), max(1, new_height // 8))
    image, row_end, image_end = range(tiny.END + 1, tiny.END + 4)
    assert tiling.expand((20, 9)) == [image] * 3 + [row_end] + [image] * 3 + [image_end]


@pytest.mark.parametrize(
    "name, place, changes",
    [
        ("qwen3.5", "vision_config", {"deepstack_visual_indexes": [0]}),
        ("qwen3-vl", "vision_config", {"hidden_act": "relu"}),
        ("qwen3-vl", "vision_config", {"out_hidden_size": 8}),
        ("qwen3-vl", "rope_parameters", {"mrope_interleaved": False}),
        ("qwen3-vl", "processor", {"merge_size": 1}),
        ("qwen3-vl", "processor", {"do_resize": False}),
        ("qwen2.5-vl", "rope_parameters", {"mrope_section": [1, 1, 1]}),
        ("qwen2.5-vl", "vision_config", {"window_size": 7}),
        ("mistral3", "config", {"vision_feature_layer": -2}),
        ("mistral3", "config", {"projector_hidden_act": "relu"}),
        ("mistral3", "processor", {"patch_size": 5}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value,
)
def test_a_setting_that_does_not_fit_is_refused_by_name(written, tmp_path, name, place, changes):
    folder = copy_model(written(name).folder, tmp_path)
    config = json.loads((folder / "config.json").read_text())
    if place == "processor":
        edit_json(folder / "preprocessor_config.json", **changes)
    else:
        (config | config["text_config"] | {"config": config})[place].update(changes)
        (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=next(iter(changes))):
        read_config(folder)


def test_a_chat_takes_images_and_refuses_video(written):
    def turn(part):
        return [{"role": "user", "content": [part, {"type": "text", "text": "What is it?"}]}]

    with LLM(written("qwen2.5-vl").folder) as llm:
        (result,) = llm.chat(turn({"type": "image_pil", "image_pil": IMAGES[2]}), PARAMS)
        with pytest.raises(ValueError, match="video_url"):
            llm.chat(turn({"type": "video_url", "video_url": {"url": "data:,"}}), PARAMS)
    image, _, start, end = range(tiny.END + 1, tiny.END + 5)
    first = result.prompt_token_ids.index(start)
    assert result.prompt_token_ids[first : first + 34] == [start, *[image] * 32, end]


def test_plan_counts_the_tower_of_qwen3_6(tmp_path):
    """A lone config has no processor's settings, so the published limit on pixels is assumed."""
    config = outside_file("reference/configs/families/Qwen3.6-27B-NVFP4.json").read_text()
    path = tmp_path / "unquantised.json"
    path.write_text(json.dumps(json.loads(config) | {"quantization_config": None}))
    seeing, blind = (plan_facts(path, flags) for flags in ("", "--language-model-only"))
    assert 0.9e9 < seeing["weight_bytes_per_rank"] - blind["weight_bytes_per_rank"] < 0.95e9
    _, files = resolve_without_weights(Settings(model=str(path)))
    assert read_config(files).vision.max_tokens == 16384


def strip_tower(folder):
    stored = load_file(folder / "model.safetensors")
    edit_tensors(folder, {name: None for name in stored if "visual." in name})


def spoil_tower(folder):
    edit_tensors(
        folder, {"model.visual.merger.linear_fc1.weight": torch.zeros(3, dtype=torch.uint8)}
    )


def remove_processor(folder):
    (folder / "preprocessor_config.json").unlink()


def spoil_processor(folder):
    (folder / "preprocessor_config.json").write_text("{")


def resize_processor(folder):
    edit_json(folder / "preprocessor_config.json", patch_size=14)


def test_a_checkpoint_that_has_lost_its_tower_names_the_flag_that_serves_it(written, tmp_path):
    folder = copy_model(written("qwen3-vl").folder, tmp_path)
    strip_tower(folder)
    with pytest.raises(StartupError, match="--language-model-only"):
        start_worker(folder)
    assert start_worker(folder, language_model_only=True).images is None


@pytest.mark.parametrize(
    "damage, cause",
    [
        (strip_tower, "the checkpoint has none"),
        (resize_processor, "patch_size"),
        full(spoil_tower, "merger.linear_fc1"),
        full(remove_processor, "no preprocessor_config.json"),
        full(spoil_processor, "preprocessor_config.json"),
    ],
)
def test_qwen3_5_serves_text_without_a_usable_tower(written, tmp_path, caplog, damage, cause):
    folder = copy_model(written("qwen3.5").folder, tmp_path)
    prompt = prepare(folder, "Only a text.")
    whole = start_worker(folder)
    prompt.submit(whole, 0, replace(PARAMS, temperature=0))
    want, _ = run_to_the_end(whole)[0][0]
    text_bytes = plan_facts(folder, "--language-model-only")["weight_bytes_per_rank"]

    damage(folder)
    planned_bytes = plan_facts(folder, "")["weight_bytes_per_rank"]
    assert planned_bytes == pytest.approx(text_bytes, abs=32)  # M-RoPE's frequencies may remain.
    with LLM(folder) as llm:
        (result,) = llm.generate("Only a text.", replace(PARAMS, temperature=0))
        with pytest.raises(RequestError, match=f"Images are turned off: .*{cause}"):
            llm.generate(image_prompt("<|image|>", IMAGES[0]), PARAMS)
    assert list(result.outputs[0].token_ids) == want
    (line,) = (each for each in caplog.messages if "Images are turned off" in each)
    assert cause in line


def test_leaving_out_qwen3_5s_tower_hides_no_fault_of_the_language_model(written, tmp_path):
    folder = copy_model(written("qwen3.5").folder, tmp_path)
    strip_tower(folder)
    edit_tensors(folder, {"model.language_model.layers.0.input_layernorm.weight": None})
    with pytest.raises(StartupError, match=r"missing: .*layers.0.input_layernorm"):
        start_worker(folder)


def test_a_config_may_leave_out_the_tower(written, tmp_path):
    folder = copy_model(written("qwen3.5").folder, tmp_path)
    prompt = prepare(folder, "M-RoPE changes no bit of a text.")
    edit_json(folder / "config.json", language_model_only=True)
    workers = start_worker(written("qwen3.5").folder), start_worker(folder)
    assert workers[0].images and not workers[1].images
    for worker in workers:
        prompt.submit(worker, 0, PARAMS)
    assert run_to_the_end(workers[0])[0] == run_to_the_end(workers[1])[0]
    with pytest.raises(RequestError, match="not supported"):
        prepare(folder, "@", IMAGES[0])
