"""Gemma's images, which see ahead and so must not be cut, and what is peculiar to its files."""

import json
import random
import re
import subprocess
from typing import NamedTuple

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.gemma4 import image_processing_pil_gemma4 as pil_gemma4

from stoker import LLM, SamplingParams
from stoker.contract.budget import Budget
from stoker.contract.errors import RequestError, StartupError
from stoker.contract.messages import Request, Submit
from stoker.contract.settings import Settings
from stoker.media.processor import ImageProcessor
from stoker.models.registry import read_config
from stoker.tokenizer.tokenizer import Tokenizer
from support.checkpoints import gemma, tiny
from support.checkpoints.editing import copy_model, edit_json, edit_tensors
from support.checkpoints.oracle import oracle_logprobs
from support.checkpoints.quantised import FORMATS, quantise_folder
from support.commands import STOKER
from support.files import CONFIGS, outside_file
from support.images import image_prompt, noise_image
from support.marks import full
from support.worker.in_process import start_worker
from support.worker.ranks import parallel_settings, ranks_in_threads

NAMES = ["tiny-gemma3", "tiny-gemma4-moe", "tiny-gemma4-e", "tiny-gemma4-unified"]
IMAGE, OPENER, CLOSER = 258, 259, 260
MARKERS = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
MAX_SOFT_TOKENS = 30  # more than the tiny models' window
NO_MARKERS = dict.fromkeys(range(256, 263), -100)
FP32 = {"dtype": "float32", "max_model_len": 400}

every_model = pytest.mark.parametrize("name", NAMES)


class Checkpoint(NamedTuple):
    folder: object
    oracle: object
    image_processor: object  # that of transformers

    @property
    def marker(self):
        return "<boi>" if self.oracle.config.model_type == "gemma3" else "<image>"


def write_checkpoint(folder, name):
    oracle = tiny.write_hybrid(folder, name)
    tiny.write_tokenizer(folder, MARKERS.values())
    vision = oracle.config.vision_config
    settings = {"image_mean": [0.2, 0.5, 0.7], "image_std": [0.3, 0.5, 0.9], "do_normalize": True}
    if name == "tiny-gemma3":
        settings["size"] = {"height": vision.image_size, "width": vision.image_size}
        processor = transformers.Gemma3ImageProcessorPil(**settings)
    else:
        settings["max_soft_tokens"] = MAX_SOFT_TOKENS
        sizes = {"patch_size": vision.patch_size, "pooling_kernel_size": vision.pooling_kernel_size}
        if name == "tiny-gemma4-unified":
            # Its own processor needs torchvision, and makes a patch of each token of this tile.
            sizes = {"patch_size": vision.model_patch_size, "pooling_kernel_size": 1}
        processor = transformers.Gemma4ImageProcessorPil(**settings, **sizes)
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))

    if name == "tiny-gemma4-e":  # transformers starts the bounds at infinity.
        names = [each for each in load_file(folder / "model.safetensors") if "vision" in each]
        lows = {each: -0.5 - torch.rand(()) for each in names if each.endswith("put_min")}
        highs = {each: 0.5 + torch.rand(()) for each in names if each.endswith("put_max")}
        assert lows and highs
        edit_tensors(folder, lows | highs)
        oracle = tiny.load_oracle(folder)
    return Checkpoint(folder, oracle, processor)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    checkpoints = {}

    def write(name):
        if name not in checkpoints:
            checkpoints[name] = write_checkpoint(tmp_path_factory.mktemp("gemma"), name)
        return checkpoints[name]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pil_gemma4, "_SUPPORTED_SOFT_TOKENS", (MAX_SOFT_TOKENS,))
        yield write


def image_processor_of(folder):
    return ImageProcessor(folder, Tokenizer(folder), Settings(model=""))


def prepared(checkpoint, text, images):
    """Returns the tokens and the tiles of a text, in which `{}` stands for each image."""
    processor = image_processor_of(checkpoint.folder)
    text = text.replace("{}", checkpoint.marker)
    tokens = Tokenizer(checkpoint.folder).encode(text, add_special_tokens=False)
    tokens, placed = processor.place(tokens, processor.open(images))
    return tokens, processor.image_tiles(tokens, placed, Budget.beside_cache(0))


def run(worker, prompts, params):
    """Returns each prompt's tokens and scores, its cached tokens, and the count of preemptions."""
    replies = [([], []) for _ in prompts]
    cached, preemptions = {}, 0
    for index, (tokens, tiles) in enumerate(prompts):
        worker.handle(Submit(Request(index, tokens, len(tokens), params, 1, [], image_tiles=tiles)))
    while not worker.is_idle:
        report = worker.run(worker.schedule())
        cached |= dict(report.admitted)
        preemptions += report.preemptions
        for output in report.outputs:
            replies[output.id][0].extend(output.tokens)
            replies[output.id][1].extend([*output.prompt_scores, *output.scores])
    return replies, cached, preemptions


def oracle_inputs(checkpoint, tokens, images):
    config = checkpoint.oracle.config
    pixels = checkpoint.image_processor(images, return_tensors="pt")
    inputs = {name: pixels[name] for name in pixels if not name.startswith("num_")}
    is_image = (torch.tensor([tokens]) == IMAGE).long()
    if config.model_type == "gemma3":
        return inputs | {"token_type_ids": is_image}
    if config.model_type == "gemma4":
        return inputs | {"mm_token_type_ids": is_image}
    # These are the masks of `generate`. A bare forward pass lets the full layers see ahead too.
    masks = checkpoint.oracle.create_masks_for_generate(
        config,
        inputs_embeds=torch.zeros(1, len(tokens), 1),
        attention_mask=None,
        cache=None,
        position_ids=torch.arange(len(tokens))[None],
        mm_token_type_ids=is_image,
    )
    return inputs | {"attention_mask": masks}


def worst_error(worker, checkpoint, text, images, new_tokens):
    prompt, tiles = prepared(checkpoint, text, images)
    params = SamplingParams(
        max_tokens=new_tokens, logprobs=0, prompt_logprobs=0, logit_bias=NO_MARKERS
    )
    ((reply, scores),), _, _ = run(worker, [(prompt, tiles)], params)
    tokens = prompt + reply
    assert len(scores) == len(tokens) - 1 and len(tiles) == len(images)
    inputs = oracle_inputs(checkpoint, tokens[:-1], images)
    want = oracle_logprobs(checkpoint.oracle, tokens[:-1], **inputs)[range(len(scores)), tokens[1:]]
    return (torch.tensor([score.logprob for score in scores]) - want).abs().max()


@every_model
@pytest.mark.parametrize("layout", ["tp=1", "tp=2", full("tp=4 dcp=2"), full("backend=torch")])
def test_images_match_transformers(written, name, layout):
    """The first is scaled up and the second down. A step of 47 rows would end inside each."""
    checkpoint = written(name)
    images = [noise_image(0, 23, 17), noise_image(1, 90, 210), noise_image(2, 64, 64)]
    text = "Here is one, which has some text before it: {}{} And a third: {} Compare them."
    settings = FP32 | parallel_settings(layout) | {"max_num_batched_tokens": 47}
    with ranks_in_threads(checkpoint.folder, **settings) as (worker, *_):
        assert worst_error(worker, checkpoint, text, images, new_tokens=25) < 1e-4


@every_model
@pytest.mark.full
@pytest.mark.gpu
def test_an_image_matches_transformers_on_triton(written, name):
    checkpoint = written(name)
    settings = FP32 | {"max_num_seqs": 1, "kv_cache_memory_bytes": 1 << 24}
    settings |= {"max_num_batched_tokens": 64, "skip_kernel_check": True}
    worker = start_worker(checkpoint.folder, backend="triton", **settings)
    assert worst_error(worker, checkpoint, "A {}?", [noise_image(0, 23, 17)], new_tokens=2) < 1e-4


@every_model
def test_an_image_has_the_same_bits_batched_chunked_cached_and_preempted(written, name):
    checkpoint = written(name)
    images = [noise_image(seed, 40, 30) for seed in range(3)]
    prompts = [
        prepared(checkpoint, "Look at this: {} and say what it is.", images[:1]),
        prepared(checkpoint, "Look at this: {} and say what it is.", images[1:2]),
        prepared(checkpoint, "{}{}?", images[1:]),
        prepared(checkpoint, "One: {}", images[:1]),  # A hit on its full pages ends in the image.
    ]
    params = SamplingParams(max_tokens=40, logprobs=2, logit_bias=NO_MARKERS)
    alone = start_worker(checkpoint.folder, max_num_seqs=1, enable_prefix_caching=False)
    want, _, _ = run(alone, prompts, params)
    assert want[0] != want[1]

    chunked = start_worker(checkpoint.folder, max_num_batched_tokens=MAX_SOFT_TOKENS + 1)
    assert run(chunked, prompts, params)[0] == want
    got, cached, _ = run(chunked, prompts, params)
    assert got == want
    tiles = [(tile, cached[index]) for index, (_, own) in enumerate(prompts) for tile in own]
    assert any(tile.start < resumed < tile.end for tile, resumed in tiles)

    drafts = {"method": "ngram", "num_speculative_tokens": 3}
    crowded = start_worker(checkpoint.folder, drafts, max_num_batched_tokens=45)
    crowded.scheduler.cache.pools[0].size = 12
    got, _, preemptions = run(crowded, prompts, params)
    assert got == want and preemptions


@pytest.mark.full
def test_per_layer_embeddings_of_an_image_keep_their_bits_in_a_pipeline(written):
    prompt = image_prompt("What is <image>?", noise_image(0, 40, 30))
    params = SamplingParams(seed=1, max_tokens=6, logprobs=2, ignore_eos=True)
    replies = []
    for stages in (1, 2):
        with LLM(written("tiny-gemma4-e").folder, pipeline_parallel_size=stages, **FP32) as llm:
            replies.append(llm.generate([prompt], params)[0].outputs)
    assert replies[0] == replies[1]


@every_model
@pytest.mark.full
@pytest.mark.parametrize("form", ["int4 in 16s", "block fp8"])
def test_packed_weights_see_an_image_as_their_unpacked_twins_do(written, tmp_path, name, form):
    """The per-layer table and the towers' projections are packed too, where their widths allow."""
    checkpoint = written(name)
    folder = copy_model(checkpoint.folder, tmp_path)
    stored = load_file(folder / "model.safetensors")

    def is_packed(tensor_name):
        fits = form == "block fp8" or stored[tensor_name].shape[1] % 16 == 0
        return fits and not re.search(r"position_embedding|audio|embed_tokens\.", tensor_name)

    twin = quantise_folder(folder, FORMATS[form], is_packed)
    prompts = [prepared(checkpoint, "What is {}?", [noise_image(0, 40, 30)])]
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    replies = (run(start_worker(each, **FP32), prompts, params)[0][0] for each in (folder, twin))
    got, want = ([score.logprob for score in scores] for _, scores in replies)
    assert len(got) > 30 and got == pytest.approx(want, abs=2e-4)


@pytest.mark.full
@pytest.mark.parametrize("name", ["tiny-gemma3", "tiny-gemma4-e"])
def test_doctor_checks_the_towers_ops(written, name):
    command = [*STOKER, "doctor", str(written(name).folder), "--max-model-len", "64", "--json"]
    command += ["--max-num-batched-tokens", "40", "--max-num-seqs", "2"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    checked = {each["op"] for each in report["ops"] if each["ok"]}
    assert report["ok"] and "read_streams" in checked
    assert ({"clamp", "rescale"} <= checked) == (name == "tiny-gemma4-e")


@pytest.mark.parametrize("name", ["tiny-gemma3", full("tiny-gemma4-moe")])
def test_a_chats_image_is_expanded_where_it_stands_and_a_typed_marker_is_not(written, name):
    checkpoint = written(name)
    image = noise_image(0, 40, 30)
    parts = [{"type": "text", "text": checkpoint.marker}, {"type": "image_pil", "image_pil": image}]
    with LLM(checkpoint.folder) as llm:
        (result,) = llm.chat([{"role": "user", "content": parts}], SamplingParams(max_tokens=1))
        audio = {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}
        with pytest.raises(ValueError, match="audio"):
            llm.chat([{"role": "user", "content": [audio]}])
    expansion, _ = prepared(checkpoint, "{}", [image])
    before = [tiny.START, *f"user: {checkpoint.marker}\n".encode()]
    assert result.prompt_token_ids[: len(before) + len(expansion)] == before + expansion


def test_an_image_that_no_step_can_hold_is_refused_and_text_is_not(written):
    params = SamplingParams(max_tokens=2, ignore_eos=True)
    with LLM(written("tiny-gemma3").folder, max_num_batched_tokens=24) as llm:
        with pytest.raises(ValueError, match="--max-num-batched-tokens 25 or more"):
            llm.generate([image_prompt("<boi>", noise_image(0, 9, 9))], params)
        assert len(llm.generate(["Hello"], params)[0].outputs[0].token_ids) == 2


@pytest.mark.parametrize(
    "text",
    ["<boi>", "user\n<boi>What?", "a\n\n<boi>\n\n\nb", "<boi><boi>\n<boi> <boi>\n"],
    ids=["alone", "after a break", "between breaks", "in a row"],
)
def test_gemma_3s_line_breaks_join_those_beside_an_image(written, tmp_path, text):
    folder = copy_model(written("tiny-gemma3").folder, tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(["\n\n", "\n\n\n"])
    backend.save(str(folder / "tokenizer.json"))
    theirs = transformers.Gemma3Processor(
        written("tiny-gemma3").image_processor,
        transformers.TokenizersBackend(tokenizer_object=backend, extra_special_tokens=MARKERS),
        image_seq_length=25,
    )
    images = [noise_image(0, 9, 9)] * text.count("<boi>")
    (want,) = theirs(text=text, images=images)["input_ids"]

    ours = image_processor_of(folder)
    tokens = backend.encode(text).ids
    for given, are_ids in [(tokens, False), (tokens, True), (want, True)]:
        got, placed = ours.place(given, ours.open(images), may_be_expanded=are_ids)
        assert got == want
        tiles = ours.image_tiles(got, placed, Budget.beside_cache(0))
        assert [got[tile.start - 1 : tile.end + 1] for tile in tiles] == [
            [OPENER, *[IMAGE] * 25, CLOSER]
        ] * len(images)


@pytest.mark.parametrize("budget", [70, 280, 1120])
def test_gemma_4_scales_an_image_to_transformers_size(tmp_path, budget):
    tiny.write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "gemma4", "vision_config": {}}')
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"max_soft_tokens": budget}))
    tiling = image_processor_of(tmp_path).tiling
    numbers = random.Random(0)
    sizes = [(round(2 ** numbers.uniform(0, 13)), numbers.randint(1, 4000)) for _ in range(2000)]
    sizes += [(48 * columns, 48 * rows) for columns in range(1, 41) for rows in range(1, 41)]
    for width, height in sizes + [size[::-1] for size in sizes]:
        want = pil_gemma4.get_aspect_ratio_preserving_size(height, width, 16, 9 * budget, 3)
        assert tiling._in_tokens((width, height)) == (want[1] // 48, want[0] // 48)


def test_an_image_beyond_the_table_of_positions_is_refused(written, tmp_path):
    folder = copy_model(written("tiny-gemma4-unified").folder, tmp_path)
    edit_json(folder / "preprocessor_config.json", max_soft_tokens=70)
    tiling = image_processor_of(folder).tiling
    assert len(tiling.expand((100, 100))) == 64 + 2
    with pytest.raises(RequestError, match="positions for only 31"):
        tiling.expand((1000, 10))


def test_a_gemma_4_without_a_tower_serves_text_and_refuses_images(written, tmp_path):
    folder = copy_model(written("tiny-gemma4-moe").folder, tmp_path, vision_config=None)
    stored = load_file(folder / "model.safetensors")
    edit_tensors(folder, {name: None for name in stored if "vision" in name})
    assert start_worker(folder).declaration.model.tower is None
    with pytest.raises(RequestError, match="Images are not supported"):
        image_processor_of(folder).open([noise_image(0, 9, 9)])


@pytest.mark.parametrize(
    "name, layout",
    [
        ("tiny-gemma3", "published"),
        ("tiny-gemma3", "as in memory"),
        ("tiny-gemma3", "of transformers 4.52"),
        ("tiny-gemma4-unified", "as in memory"),
    ],
)
def test_every_layout_of_tensors_gives_the_same_reply(written, tmp_path, name, layout):
    checkpoint = written(name)
    folder = copy_model(checkpoint.folder, tmp_path)
    saved_names = load_file(folder / "model.safetensors").keys()
    if layout == "published":
        gemma.publish_gemma3(folder)
    else:
        edit_tensors(folder, dict.fromkeys(saved_names) | checkpoint.oracle.state_dict())
    if layout == "of transformers 4.52":
        gemma.rename_tensors(folder, lambda each: each.replace("_tower.", "_tower.vision_model."))
    assert load_file(folder / "model.safetensors").keys() != saved_names
    prompts = [prepared(checkpoint, "{}", [noise_image(0, 9, 9)])]
    params = SamplingParams(max_tokens=2, logprobs=2)
    got, want = (run(start_worker(each), prompts, params) for each in (folder, checkpoint.folder))
    assert got == want


@pytest.mark.parametrize(
    "name, part, changes",
    [
        ("tiny-gemma3", "text_config", {"use_bidirectional_attention": True}),
        ("tiny-gemma3", "text_config", {"hidden_activation": "silu"}),
        ("tiny-gemma3", "config", {"mm_tokens_per_image": 9}),
        ("tiny-gemma3", "processor", {"do_pan_and_scan": True}),
        ("tiny-gemma3", "processor", {"size": {"height": 30, "width": 60}}),
        ("tiny-gemma3", "processor", {"image_seq_length": 256}),
        ("tiny-gemma4-moe", "text_config", {"use_bidirectional_attention": "all"}),
        ("tiny-gemma4-moe", "text_config", {"top_k_experts": 8}),
        ("tiny-gemma4-moe", "text_config", {"num_global_key_value_heads": 3}),
        ("tiny-gemma4-moe", "text_config", {"per_layer_config": {"1": {"head_dim": 20}}}),
        ("tiny-gemma4-moe", "text_config", {"per_layer_config": {"1": {"sliding_window": 5}}}),
        ("tiny-gemma4-moe", "vision_config", {"hidden_activation": "silu"}),
        ("tiny-gemma4-moe", "vision_config", {"head_dim": 10}),
        ("tiny-gemma4-moe", "processor", {"pooling_kernel_size": 2}),
        ("tiny-gemma4-moe", "processor", {"do_resize": False}),
        ("tiny-gemma4-e", "text_config", {"num_kv_shared_layers": 4}),
        ("tiny-gemma4-e", "text_config", {"vocab_size_per_layer_input": 100}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value,
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, name, part, changes):
    config = json.loads((CONFIGS / f"{name}.json").read_text())
    config["text_config"]["vocab_size"] = tiny.VOCABULARY
    (tmp_path / "config.json").write_text(json.dumps(config))
    read_config(tmp_path)
    processor = {}
    (config | {"config": config, "processor": processor})[part].update(changes)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    with pytest.raises(StartupError, match=rf"config\.json: .*{next(iter(changes))}"):
        read_config(tmp_path)


@pytest.mark.parametrize("name", ["gemma-3-27b.json", "gemma-4-26B-A4B.json"])
def test_a_real_config_means_what_transformers_makes_of_it(tmp_path, name):
    """transformers saves every default, and has newer forms for RoPE and for the heads."""
    (tmp_path / "config.json").symlink_to(outside_file(f"reference/configs/families/{name}"))
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    got, want = read_config(tmp_path), read_config(tmp_path / "saved")
    if "gemma-4" in name:
        want.per_layer_config = {}
    assert got == want and got.context_limit == got.max_position_embeddings


@pytest.mark.parametrize("adds_bos", [True, False], ids=["gemma3", "gemma4"])
def test_the_tokenizers_file_decides_on_bos_as_in_transformers(tmp_path, adds_bos):
    """`add_bos_token` in tokenizer_config.json counts for nothing beside a tokenizer.json."""
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", "a", "b", "▁a", "ab"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = transformers.GemmaTokenizer(vocabulary, [("▁", "a"), ("a", "b")]).backend_tokenizer
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<bos> $A" if adds_bos else "$A", special_tokens=[("<bos>", 2)]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "GemmaTokenizer", "add_bos_token": not adds_bos}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"bos_token": "<bos>"}))
    model_type = "gemma3" if adds_bos else "gemma4"
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    ours, theirs = Tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in ["ab a", "  a é\n", "<bos>a<eos> b"]:
        tokens = ours.encode(text, add_special_tokens=True)
        assert tokens == theirs(text).input_ids
        assert ours.decode(tokens) == (f"<bos>{text}" if adds_bos else text)
