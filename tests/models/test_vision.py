"""Images end to end: the towers against transformers, and the caches that images pass through."""

import base64
import io
import json

import openai
import PIL.Image
import pytest
import torch
import transformers
from safetensors.torch import load_file

from stoker import LLM, SamplingParams
from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.models.resolve import resolve
from stoker.text.loading import open_text
from stoker.worker.loop import Worker
from support.checkpoints.editing import copy_model, edit_json, edit_tensors
from support.checkpoints.oracle import logprob_errors
from support.checkpoints.tiny import SIZES, load_oracle, write_hybrid
from support.files import CAT, SMOLVLM, downloaded
from support.http.server import serve
from support.images import IMAGE_MARKERS, image_prompt, noise_image
from support.marks import full
from support.worker.in_process import PROMPTS, Replies, start_worker

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=2)


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    write_hybrid(folder, "tiny-glm5-next", max_position_embeddings=4096)
    return folder


def glm_oracle(folder, epsilon=1e-6):
    """Each block's two norms were trained with 1e-6, though config.json says 1e-5."""
    oracle = load_oracle(folder)
    for block in oracle.model.visual.blocks:
        block.norm1.variance_epsilon = block.norm2.variance_epsilon = epsilon
    return oracle


def test_the_block_norms_of_glms_tower_have_the_trained_epsilon(glm, tmp_path):
    """The patches are made so faint that an epsilon matters."""
    folder = copy_model(glm, tmp_path)
    stored = load_file(folder / "model.safetensors")
    edit_tensors(folder, {name: t / 1000 for name, t in stored.items() if "patch_embed" in name})
    image = noise_image(0, 112, 112)
    inputs = transformers.Glm5NextImageProcessorPil()([image], return_tensors="pt")
    with LLM(folder, dtype="float32") as llm:
        trained, stated = (
            torch.cat(
                logprob_errors(
                    llm, glm_oracle(folder, each), image_prompt(IMAGE_MARKERS, image), 4, **inputs
                )
            ).max()
            for each in (1e-6, 1e-5)
        )
    assert trained < 1e-4 and stated > 1e-3


@pytest.mark.parametrize("backend", ["native", full("torch")])
def test_glm_with_images_matches_transformers(glm, backend):
    # The first is scaled up, and the second has more patches than go through a block at once.
    images = [noise_image(0, 50, 30), noise_image(1, 510, 430)]
    inputs = transformers.Glm5NextImageProcessorPil()(images, return_tensors="pt")
    asked = image_prompt(
        f"Here is one: {IMAGE_MARKERS} and another {IMAGE_MARKERS}. Compare them.", *images
    )
    oracle = glm_oracle(glm)
    with LLM(glm, dtype="float32", backend=backend, max_num_batched_tokens=100) as llm:
        assert torch.cat(logprob_errors(llm, oracle, asked, 20, **inputs)).max() < 1e-4


def write_smolvlm(folder, side=24):
    """Returns the oracle, and the settings of the image processor."""
    tower = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 2}
    tower |= {"num_hidden_layers": 2, "patch_size": 4, "image_size": side, "initializer_range": 0.2}
    text = SIZES | {"model_type": "llama", "initializer_range": 0.15, "pad_token_id": 0}
    settings = {"model_type": "idefics3", "scale_factor": 3, "image_token_id": 0}
    oracle = write_hybrid(folder, settings | {"vision_config": tower, "text_config": text})
    sizes = {"max_image_size": {"longest_edge": side}, "size": {"longest_edge": 2 * side}}
    sizes |= {"image_mean": [0.2, 0.5, 0.7], "image_std": [0.3, 0.5, 0.9]}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes))
    (folder / "processor_config.json").write_text('{"image_seq_len": 4}')
    return oracle, sizes


@pytest.mark.parametrize("side", [24, 26])  # Patches leave a margin of 26, as of SmolVLM-2B's 384.
def test_a_tiny_smolvlm_matches_transformers(tmp_path, side):
    oracle, sizes = write_smolvlm(tmp_path, side)
    image = noise_image(0, 60, 25)
    inputs = transformers.Idefics3ImageProcessorPil(**sizes)([image], return_tensors="pt")
    with LLM(tmp_path, dtype="float32", max_num_batched_tokens=7) as llm:
        found = logprob_errors(llm, oracle, image_prompt("What is <|image|>?", image), 9, **inputs)
    assert torch.cat(found).max() < 1e-4


@pytest.mark.parametrize("setting", ["patch_size", "merge_size", "patch_expand_factor"])
def test_a_processor_that_does_not_fit_the_tower_is_refused_at_the_start(glm, tmp_path, setting):
    folder = copy_model(glm, tmp_path)
    (folder / "preprocessor_config.json").write_text(json.dumps({setting: 7}))
    with pytest.raises(ValueError, match=setting):
        LLM(folder)


def test_an_image_has_the_same_bits_chunked_or_cached_and_is_never_taken_for_another(glm):
    text = f"{'Look. ' * 20}{IMAGE_MARKERS}{' And now?' * 10}"
    same_size = noise_image(0, 280, 140), noise_image(1, 280, 140), noise_image(0, 140, 280)
    prompts = [image_prompt(text, image) for image in same_size]
    with LLM(glm, enable_prefix_caching=False, max_num_seqs=1) as llm:
        want = [result.outputs for result in llm.generate(prompts, GREEDY)]
    assert want[0] != want[1] != want[2] != want[0]
    for budget in (1, 131):
        with LLM(glm, max_num_batched_tokens=budget) as llm:
            cold, warm = llm.generate(prompts, GREEDY), llm.generate(prompts, GREEDY)
        assert [r.outputs for r in cold] == [r.outputs for r in warm] == want
        assert max(result.num_cached_tokens for result in cold) <= 121
        assert all(r.num_cached_tokens >= len(r.prompt_token_ids) - 64 for r in warm)


def data_url(image, kind="PNG"):
    image.save(data := io.BytesIO(), kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data.getvalue()).decode()}"


def question(text, *urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def test_images_over_http_within_the_limit(glm):
    good = data_url(noise_image(0, 112, 140), "JPEG")
    with serve(glm, "--limit-mm-per-prompt", '{"image": 2, "video": 0}') as server:

        def ask(*urls):
            body = {"messages": question("?", *urls), "max_tokens": 2}
            return server.http.post("/v1/chat/completions", json=body)

        assert "At most 2" in ask(good, good, good).text
        assert ask(good[: len(good) // 2]).status_code == 400
        one, two = (ask(*[good] * n).json()["usage"]["prompt_tokens"] for n in (1, 2))
        assert 20 + 2 <= two - one <= 20 + 3


@pytest.mark.full
@pytest.mark.parametrize("split", [False, True])
def test_smolvlm_gives_transformers_answer_about_a_cat(tmp_path, split):
    """As published it cuts the picture into 13 tiles, which takes transformers a minute."""
    for file in downloaded(SMOLVLM).iterdir():
        small = file.stat().st_size < 1 << 20
        target = tmp_path / file.name
        target.write_bytes(file.read_bytes()) if small else target.symlink_to(file)
    edit_json(tmp_path / "preprocessor_config.json", do_image_splitting=split)
    text, processor = "Describe this picture.", transformers.AutoProcessor.from_pretrained(tmp_path)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}
    rendered = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=rendered, images=[PIL.Image.open(CAT)], return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    made = load_oracle(tmp_path).generate(**inputs, max_new_tokens=24, do_sample=False)[0, length:]
    want = processor.decode(made, skip_special_tokens=True)

    url = f"data:image/jpeg;base64,{base64.b64encode(CAT.read_bytes()).decode()}"
    with (
        serve(tmp_path) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client,
    ):
        reply = client.chat.completions.create(
            model="m", messages=question(text, url), temperature=0, max_tokens=24
        )
    print(f"SmolVLM: {want!r}")
    assert reply.usage.prompt_tokens == length
    assert reply.choices[0].message.content == want and "cat" in want


@pytest.mark.parametrize(
    "name",
    [
        "smolvlm",
        "tiny-qwen3-vl",
        "tiny-mistral3",
        full("tiny-qwen2.5-vl"),
        full("tiny-glm5-next"),
        full("tiny-muse-glimmer"),
        full("tiny-gemma3"),
        full("tiny-gemma4-e"),
        full("tiny-gemma4-unified"),
    ],
)
def test_language_model_only_reads_no_setting_of_the_tower_or_the_processor(tmp_path, name):
    """The tower's tensors stay in the checkpoint, and a text keeps its bits."""
    if name == "smolvlm":
        write_smolvlm(tmp_path)
    else:
        write_hybrid(tmp_path, name)
    settings = {"dtype": "float32", "max_model_len": 256}
    want = Replies(start_worker(tmp_path, **settings), PROMPTS[:1])

    processor = {"size": {"height": 512, "width": 512}, "image_std": [0, 0, 0]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    edit_json(tmp_path / "config.json", vision_config={"patch_size": -1})
    with pytest.raises(StartupError):
        resolve(Settings(model=str(tmp_path), **settings))
    text_only = Settings(model=str(tmp_path), language_model_only=True, **settings)
    files = resolve(text_only)
    open_text(files, text_only)
    assert Replies(Worker.alone(text_only, files), PROMPTS[:1]).bits == want.bits
