"""An mmproj gives a GGUF the images of its safetensors twin, and another model's is not used."""

import copy
import json

import numpy as np
import PIL.Image
import pytest
import tokenizers
from msgspec.structs import replace

from stoker import LLM, SamplingParams
from stoker.contract.errors import RequestError, StartupError
from stoker.contract.settings import Settings
from stoker.models.gguf.towers.registry import find_tower
from stoker.models.resolve import resolve
from stoker.text.loading import open_text
from stoker.weights.gguf.container import open_gguf
from stoker.worker.loop import Worker
from stoker.worker.startup.checkpoint_info import read_checkpoint_info
from support.checkpoints import gemma, tiny, towers
from support.checkpoints.editing import edit_json
from support.files import CAT, CONFIGS, SMOLVLM, downloaded
from support.gguf import tiny as tiny_gguf
from support.gguf.llama_cpp import convert
from support.gguf.vocabularies import described, tokenizer_keys
from support.gguf.writing import Blocks, write_gguf
from support.http.mock_hub import hub_in_use
from support.images import noise_image

IDEFICS3_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>"]
WIDTH, INNER, PATCH, SIDE = 16, 24, 4, 16
TOWER = {
    "general.type": "mmproj",
    "clip.projector_type": "idefics3",
    "clip.vision.projection_dim": tiny_gguf.HIDDEN,
    "clip.vision.image_size": SIDE,
    "clip.vision.preproc_image_size": 2 * SIDE,
    "clip.vision.patch_size": PATCH,
    "clip.vision.embedding_length": WIDTH,
    "clip.vision.block_count": 1,
    "clip.vision.attention.head_count": 2,
    "clip.vision.attention.layer_norm_epsilon": 0.125,
    **{f"clip.vision.{name}": values for name, values in towers.STATISTICS.items()},
}
PARAMS = SamplingParams(temperature=0, max_tokens=3, logprobs=0, prompt_logprobs=0)
IMAGES = noise_image(0, 60, 25), noise_image(1, 31, 47)


def image_logprobs(model, images, **options):
    """Returns a prompt's tokens, and the log-probabilities of those and of a short reply."""
    settings = Settings(model=str(model), dtype="float32", max_model_len=512, **options)
    files = resolve(settings)
    prompt = towers.prepare(files, "See " + " and ".join("@" * len(images)) + ". Well?", *images)
    worker = Worker.alone(settings, files)
    prompt.submit(worker, 0, PARAMS)
    _, scores = towers.run_to_the_end(worker)[0][0]
    assert len(prompt.tiles) >= len(images)
    return prompt.tokens, [each.logprob for each in scores]


def assert_same_images(path, folder, images=IMAGES, tolerance=2e-4, **options):
    tokens, found = image_logprobs(path, images, **options)
    expected_tokens, expected = image_logprobs(folder, images)
    assert tokens == expected_tokens
    assert found == pytest.approx(expected, abs=tolerance)


def tower_tensors(*, swaps_mlp=False):
    """Returns a random tower under the mmproj's names, and under those of transformers."""
    up, down = ("down", "up") if swaps_mlp else ("up", "down")
    block = "vision_model.encoder.layers.0"
    modules = {
        "v.patch_embd": ("vision_model.embeddings.patch_embedding", WIDTH, 3, PATCH, PATCH),
        "v.position_embd": ("vision_model.embeddings.position_embedding", 16, WIDTH),
        "v.post_ln": ("vision_model.post_layernorm", WIDTH),
        "mm.model.fc": ("connector.modality_projection.proj", tiny_gguf.HIDDEN, 4 * WIDTH),
        f"v.blk.0.ffn_{up}": (f"{block}.mlp.fc1", INNER, WIDTH),
        f"v.blk.0.ffn_{down}": (f"{block}.mlp.fc2", WIDTH, INNER),
    }
    for each in ("q", "k", "v", "out"):
        modules[f"v.blk.0.attn_{each}"] = f"{block}.self_attn.{each}_proj", WIDTH, WIDTH
    for each in "12":
        modules[f"v.blk.0.ln{each}"] = f"{block}.layer_norm{each}", WIDTH
    random = np.random.default_rng(0)
    stored, twin = {}, {}
    for name, (twin_name, *shape) in modules.items():
        has_bias = name not in ("v.position_embd", "mm.model.fc")
        for suffix, size in [("weight", shape), ("bias", shape[:1])][: 1 + has_bias]:
            values = random.normal(0, 0.3, size).astype(np.float32)
            stored[f"{name}.{suffix}"] = twin[f"model.{twin_name}.{suffix}"] = values
    return stored, twin


def write_mmproj(path, name="Seer", changes=(), **options):
    metadata = TOWER | ({"general.name": name} if name else {}) | dict(changes)
    return write_gguf(path, "clip", metadata, tower_tensors(**options)[0])


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Returns a GGUF that has the tokens for images, one that lacks them, and the former's twin."""
    folder = tmp_path_factory.mktemp("mmproj")
    stored, tensors = tiny_gguf.llama_tensors()
    stored = {name: t.decoded() if isinstance(t, Blocks) else t for name, t in stored.items()}
    tower = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "patch_size": PATCH, "image_size": SIDE}
    config = {"text_config": tiny_gguf.CONFIG, "vision_config": tower | {"layer_norm_eps": 0.125}}
    tensors |= tower_tensors()[1]
    twin = tiny_gguf.write_twin(folder / "twin", tensors, model_type="idefics3", **config)
    sizes = {"max_image_size": {"longest_edge": SIDE}, "size": {"longest_edge": 2 * SIDE}}
    settings = sizes | towers.STATISTICS | {"image_seq_len": 4}
    (twin / "preprocessor_config.json").write_text(json.dumps(settings))
    paths = []
    for markers in ([], IDEFICS3_TOKENS):
        tiny.write_tokenizer(twin, markers)
        fields = described(tokenizers.Tokenizer.from_file(str(twin / "tokenizer.json")))
        metadata = tokenizer_keys(model="gpt2", pre="gpt-2", **fields) | {"general.name": "Seer"}
        path = folder / f"{len(markers)}.gguf"
        paths.append(write_gguf(path, "llama", tiny_gguf.METADATA | metadata, stored))
    return paths[1], paths[0], twin


@pytest.fixture
def model(originals, tmp_path):
    (tmp_path / "seer-2b-Q4_K_M.gguf").symlink_to(originals[0])
    return tmp_path / "seer-2b-Q4_K_M.gguf"


def used(model, **settings):
    """Returns the name of the mmproj that is used, or else the reason for a refused image."""
    settings = Settings(model=str(model), **settings)
    files = resolve(settings)
    try:
        assert open_text(files, settings)[1].tiling
    except RequestError as error:
        assert files.shards == files.gguf.files
        return str(error)
    assert set(files.stamps) == {*files.gguf.files, *files.mmproj.files}
    return files.mmproj.files[0]


@pytest.mark.parametrize("swaps_mlp", [False, True])
def test_an_mmproj_beside_the_model_gives_the_twins_images(originals, model, swaps_mlp):
    write_mmproj(model.with_name("mmproj-F32.gguf"), swaps_mlp=swaps_mlp)
    assert_same_images(model, originals[2])


def test_the_models_own_mmproj_is_found_among_others(model, caplog):
    write_mmproj(model.with_name("mmproj-BF16.gguf"), "Other")
    write_mmproj(model.with_name("mmproj-other-F16.gguf"), "Other")
    write_mmproj(model.with_name("mmproj-Q8_0.gguf"))
    write_mmproj(model.with_name("Model.MMPROJ-f16.GGUF"), "seer")
    assert used(model) == "Model.MMPROJ-f16.GGUF"
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"clip.vision.projection_dim": 64}, "64 wide, and not 256"),
        ({"clip.projector_type": "gemma3"}, "not one for a 'llama' model"),
        ({"clip.projector_type": "resampler"}, "'resampler' is not supported"),
        ({"clip.has_vision_encoder": False}, "holds no vision tower"),
        ({"clip.vision.block_count": 1 << 30}, "too few tensors"),
        ({"clip.vision.patch_size": 0}, "clip.vision.patch_size"),
        ({"clip.vision.image_size": 20}, "does not divide evenly"),
    ],
)
def test_an_mmproj_that_does_not_fit_turns_images_off(model, changes, reason):
    path = write_mmproj(model.with_name("mmproj-F16.gguf"), changes=changes)
    refusal = used(model)
    assert "'mmproj-F16.gguf' is not used" in refusal and reason in refusal
    assert str(model.parent) not in refusal
    with pytest.raises(StartupError, match=f"--mmproj .*{reason}"):
        used(model, mmproj=str(path))


def test_a_truncated_mmproj_costs_only_the_images(model):
    path = write_mmproj(model.with_name("mmproj-F16.gguf"))
    path.write_bytes(path.read_bytes()[:-999])
    assert "'mmproj-F16.gguf' is not used" in used(model)


def test_a_text_model_of_the_same_width_gets_no_tower(originals, tmp_path):
    (tmp_path / "text.gguf").symlink_to(originals[1])
    write_mmproj(tmp_path / "mmproj-F16.gguf")
    assert "has no token <fake_token_around_image>" in used(tmp_path / "text.gguf")


@pytest.mark.parametrize("name", ["Other", None])
def test_an_mmproj_that_is_named_after_another_model_needs_the_flag(model, name):
    path = write_mmproj(model.with_name("mmproj-other-2b-f16.gguf"), name)
    assert "--mmproj takes it even so" in used(model)
    assert used(model, mmproj=path.name) == path.name


def test_an_mmproj_without_a_name_may_have_part_of_the_models_in_its_files(model):
    larger = model.rename(model.with_name("seer-12b-it-q4_0.gguf"))
    write_mmproj(model.with_name("mmproj-model-f16-2B.gguf"), None)
    assert "--mmproj takes it even so" in used(larger)
    write_mmproj(model.with_name("mmproj-model-f16-12B.gguf"), None)
    assert used(larger) == "mmproj-model-f16-12B.gguf"


def test_more_heads_than_a_tower_is_wide_are_refused(tmp_path):
    changes = {"clip.projector_type": "pixtral", "clip.vision.attention.head_count": 2 * WIDTH}
    tower = find_tower(open_gguf(write_mmproj(tmp_path / "mmproj.gguf", changes=changes)))
    with pytest.raises(StartupError, match="does not divide into 32 heads"):
        tower.tensors()


@pytest.mark.parametrize("file_name", ["mmproj-model-f16.gguf", "Seer-2B.mmproj-Q8_0.gguf"])
def test_an_mmproj_that_only_states_another_name_is_used_with_a_warning(model, caplog, file_name):
    write_mmproj(model.with_name(file_name), "Base")
    assert used(model) == file_name
    assert "which is of 'Base', though the model is 'Seer'" in caplog.text


def test_the_flag_names_a_file_anywhere(originals, model, tmp_path_factory):
    path = write_mmproj(tmp_path_factory.mktemp("elsewhere") / "tower.bin")
    assert "not supported" in used(model)
    assert_same_images(model, originals[2], mmproj=str(path))
    with pytest.raises(StartupError, match=r"--mmproj .* is missing"):
        used(model, mmproj="absent.gguf")
    with pytest.raises(StartupError, match="only for a GGUF"):
        used(originals[2], mmproj=str(path))


def test_language_model_only_leaves_the_mmproj_alone(model):
    write_mmproj(model.with_name("mmproj-F16.gguf"))
    assert "mmproj" not in used(model, language_model_only=True)


def test_only_the_best_mmproj_is_downloaded_and_only_when_it_is_needed(model, monkeypatch):
    for kind in ("F32", "F16", "Q8_0"):
        write_mmproj(model.with_name(f"mmproj-{kind}.gguf"))
    with hub_in_use(model.with_name("cache"), monkeypatch) as hub:
        hub.push("owner/seer", model.parent)
        assert read_checkpoint_info(Settings(model="owner/seer:Q4_K_M")).files.mmproj
        assert hub.downloads == []
        used("owner/seer:Q4_K_M", language_model_only=True)
        assert hub.downloads == [model.name]
        assert used("owner/seer:Q4_K_M") == "mmproj-F16.gguf"
        assert hub.downloads == [model.name, "mmproj-F16.gguf"]
        hub.requests.clear()
        assert used("owner/seer:Q4_K_M") == "mmproj-F16.gguf"
        assert hub.requests == []


QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
GEMMA4_TOKENS = ["<|image|>", "<|image>", "<image|>"]
QWEN25_PIXELS = {"min_pixels": 4 * 64, "max_pixels": 16384 * 64}
QWEN3_PIXELS = {"min_pixels": 64 * 64, "max_pixels": 16384 * 64}
GEMMA4_TOWER = {"pooling_kernel_size": 3, "rms_norm_eps": 1e-6, "position_embedding_size": 120}
GEMMA4_TOWER |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
GEMMA4_PIXELS = {"do_normalize": True}
MUSE_TOWER = {"rope_parameters": {"rope_type": "axial", "rope_theta": 1e4}, "num_hidden_layers": 5}
# Each has a config, its tokens for images, changes to its tower, and the processor's settings.
# Where an mmproj has no key for a setting, the checkpoint gets the published value.
CASES = {
    "qwen2.5-vl": ("tiny-qwen2.5-vl", QWEN_TOKENS, {"window_size": 112}, QWEN25_PIXELS),
    "qwen3-vl": ("tiny-qwen3-vl", QWEN_TOKENS, {"deepstack_visual_indexes": [0, 2]}, QWEN3_PIXELS),
    "qwen3-vl-moe": (
        "tiny-qwen3-vl-moe",
        QWEN_TOKENS,
        {"temporal_patch_size": 2, "hidden_act": "gelu_pytorch_tanh"},
        {"min_pixels": 64 * 12**2, "max_pixels": 16384 * 12**2},
    ),
    "qwen3.5": (towers.qwen3_5_with_images("qwen3_5"), QWEN_TOKENS, {}, QWEN3_PIXELS),
    "qwen3.5-moe": (towers.qwen3_5_with_images("qwen3_5_moe"), QWEN_TOKENS, {}, QWEN3_PIXELS),
    "qwen4-exp": ("tiny-qwen4-exp", QWEN_TOKENS, {}, QWEN3_PIXELS),
    "glm5": (
        "tiny-glm5-next",
        ["<|image|>", "<|begin_of_image|>", "<|end_of_image|>"],
        {"image_size": 448},
        {"min_image_tokens": 5, "max_image_tokens": 30},
    ),
    **{
        name: (
            config,
            ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
            {"rope_theta": 1e4, "image_size": 40, "num_hidden_layers": 3},
            {"size": {"longest_edge": 40}},
        )
        for name, config in (
            ("mistral3", "tiny-mistral3"),
            ("ministral3", towers.with_ministral3()),
        )
    },
    "gemma3": (
        "tiny-gemma3",
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        {},
        {"image_seq_length": 25},
    ),
    "gemma4-moe": ("tiny-gemma4-moe", GEMMA4_TOKENS, GEMMA4_TOWER, GEMMA4_PIXELS),
    "gemma4-e": ("tiny-gemma4-e", GEMMA4_TOKENS, GEMMA4_TOWER, GEMMA4_PIXELS),
    "gemma4-unified": ("tiny-gemma4-unified", GEMMA4_TOKENS, {"rms_norm_eps": 1e-6}, GEMMA4_PIXELS),
    "muse": (
        "tiny-muse-glimmer",
        ["<|patch|>", "<|image_start|>", "<|image_end|>"],
        MUSE_TOWER,
        {},
    ),
}
TEXT_CHANGES = {
    "gemma3": {"num_hidden_layers": 7, "sliding_window_pattern": 6, "query_pre_attn_scalar": 12},
    "gemma4-e": {"pad_token_id": 0},  # The test's file has no tokenizer to state another.
    "glm5": {"indexer_types": ["full", "full", "full", "shared"], "mla_use_nope": True},
    "muse": {"post_norm_eps": 1e-8},
    "qwen3-vl-moe": {"mlp_only_layers": []},
    "qwen4-exp": {"ple_layer_ids": [3]},
}
WITH_MTP = ("qwen3.5", "qwen4", "glm5")  # how those cases' names begin


def restore_layer_types(folder):
    """The converter knows only the published names of the layers' types."""
    published = json.loads((CONFIGS / "tiny-qwen4-exp.json").read_text())["text_config"]
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"layer_types": published["layer_types"]})


PUBLISH = {
    "qwen3-vl-moe": towers.transpose_experts,
    "qwen4-exp": restore_layer_types,
    "gemma3": gemma.rename_as_gemma3,
    "gemma4-e": gemma.publish_gemma4_e,
}


def write_checkpoint(folder, case):
    config, markers, tower, processor = copy.deepcopy(CASES[case])
    if isinstance(config, str):
        config = json.loads((CONFIGS / f"{config}.json").read_text())
    config["vision_config"] |= tower
    tiny.write_hybrid(folder, config, **TEXT_CHANGES.get(case, {}))
    PUBLISH.get(case, lambda folder: None)(folder)
    tiny.write_tokenizer(folder, [*markers, "<unused0>", "<unused1>"])
    saved = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in saved.items() if not key.endswith("_token_id")}
    ends = {key: saved[key] for key in ("bos_token_id", "eos_token_id") if key in saved}
    (folder / "config.json").write_text(json.dumps(kept | ends))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | towers.STATISTICS))
    return folder


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_each_converted_tower_matches_its_twin(tmp_path, case):
    folder = write_checkpoint(tmp_path / "model", case)
    path = convert(folder, *["--no-mtp"] * case.startswith(WITH_MTP))
    convert(folder, "--mmproj", path=tmp_path / "mmproj-f32.gguf")
    images = IMAGES[:1] if "gemma4" in case else IMAGES  # Gemma 4 makes 280 tokens of each.
    tolerance = 2e-3 if case == "gemma3" else 2e-4  # Its projection is always rounded to float16.
    assert_same_images(path, folder, images, tolerance, tokenizer=str(folder))


@pytest.mark.full
def test_smolvlm_from_its_ggufs_alone_describes_a_cat_as_from_its_folder(tmp_path):
    """The processor makes five tiles, to save time. One mmproj is exact and one quantised."""
    folder = tmp_path / "smolvlm"
    folder.mkdir()
    for file in downloaded(SMOLVLM).iterdir():
        target = folder / file.name
        is_small = file.stat().st_size < 1 << 20
        target.write_bytes(file.read_bytes()) if is_small else target.symlink_to(file)
    edit_json(folder / "preprocessor_config.json", size={"longest_edge": 1024})
    path = convert(folder, outtype="bf16", vocabulary=True)
    for kind in ("bf16", "q8_0"):
        convert(folder, "--mmproj", outtype=kind, path=tmp_path / f"mmproj-{kind}.gguf")
    image = {"type": "image_pil", "image_pil": PIL.Image.open(CAT)}
    turns = [{"role": "user", "content": [image, {"type": "text", "text": "What animal is it?"}]}]

    def answer(model, **options):
        with LLM(model, max_model_len=512, **options) as llm:
            return llm.chat(turns, replace(PARAMS, max_tokens=20, prompt_logprobs=None))[0]

    found, expected = answer(path), answer(folder)
    assert found.prompt_token_ids == expected.prompt_token_ids
    assert found.outputs[0].token_ids == expected.outputs[0].token_ids
    assert found.outputs[0].finish_reason == "stop"
    assert "cat" in answer(path, mmproj="mmproj-q8_0.gguf").outputs[0].text.lower()
