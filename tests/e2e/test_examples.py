"""Each script in examples/ runs on a tiny model, and prints what another route to it gives."""

import ast
import json
import re
import runpy
import sys
from collections import defaultdict

import PIL.Image
import pytest
import torch

from stoker import LLM, LLMEngine, SamplingParams
from stoker.engine.offline.settings import read_settings
from support.checkpoints import encoders, towers
from support.checkpoints.peft_adapters import write_adapter
from support.checkpoints.tiny import END, START, load_oracle, write_hybrid
from support.files import CAT, ROOT
from support.images import image_prompt
from support.updates import perturbed, save_like, stored_tensors

EXAMPLES = ROOT / "examples"
FRANCE = "The capital of France is"


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, dtype="float32", kv_cache_memory_bytes=2**23) as model:
        yield model


@pytest.fixture
def shared_worker(llm, monkeypatch):
    """Spares a script the start of a worker. It must ask for the very settings of `llm`."""

    def share(client, model, arguments):
        assert read_settings(model, arguments) == llm._engine.settings
        client._share(llm)

    llm.reset_prefix_cache()
    for client_class in (LLM, LLMEngine):
        monkeypatch.setattr(client_class, "_start", share)


@pytest.fixture
def printed(request, capsys, monkeypatch):
    """Runs the script that the test is named after, and gives each label's printed values."""

    def run(model, *words):
        script = EXAMPLES / f"{request.node.name.removeprefix('test_')}.py"
        flags = ["--model", model, "--dtype", "float32", "--kv-cache-memory-bytes", "8M"]
        monkeypatch.setattr(sys, "argv", list(map(str, [script, *words, *flags])))
        runpy.run_path(str(script), run_name="__main__")
        values = defaultdict(list)
        for line in capsys.readouterr().out.removesuffix("\n").split("\n"):
            label, _, value = line.partition(": ")
            values[label].append(ast.literal_eval(value))
        return dict(values)

    return run


@pytest.fixture
def oracle(tiny_and_oracle):
    return tiny_and_oracle[1]


def byte_tokens(prompt):
    """A tiny model's tokens are bytes, and the two markers of its chat template."""
    markers = {"<s>": [START], "</s>": [END]}
    parts = re.split("(</?s>)", prompt)
    return torch.tensor([[token for part in parts for token in markers.get(part, part.encode())]])


def text_of(tokens):
    return bytes(token for token in tokens if token < START).decode(errors="replace")


def greedy_tokens(model, prompt, count):
    tokens = byte_tokens(prompt)
    return model.generate(tokens, max_new_tokens=count, do_sample=False)[0, tokens.shape[1] :]


def is_greedy(text, model, prompt, count=12):
    """A reply leaves out a last character whose bytes are not all there."""
    expected = text_of(greedy_tokens(model, prompt, count))
    return expected in (text, text + "\ufffd")


def test_every_script_has_a_test():
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} <= globals().keys()


def test_generate(printed, tiny, oracle):
    said = printed(tiny)
    assert len(said["Text"]) == 3
    assert all(map(is_greedy, said["Text"], [oracle] * 3, said["Prompt"]))


def test_chat(printed, shared_worker, tiny, oracle):
    said = printed(tiny)
    assert said["Prompt"][1] == (
        "<s>system: Answer briefly.</s><s>user: Name a blue fruit.</s><s>assistant: "
    )
    for text, prompt in zip(said["Text"], said["Prompt"], strict=True):
        assert is_greedy(text, oracle, prompt, 24)


def test_chat_with_tools(printed, shared_worker, tiny, oracle):
    said = {label: value for label, (value,) in printed(tiny).items()}
    assert said["Result"].endswith(f"degrees in {json.loads(said['Arguments'])['city']}.")
    assert said["Result"] in said["Prompt"]
    assert is_greedy(said["Text"], oracle, said["Prompt"], 32)


def test_structured_outputs(printed, shared_worker, tiny):
    said = {label: value for label, (value,) in printed(tiny).items()}
    assert said["Choice"] in ("good", "bad")
    assert re.fullmatch(r"\d{3}-\d{4}", said["Regex"])
    assert re.fullmatch(r"\d \+ \d", said["Grammar"])
    pet = json.loads(said["JSON"])
    assert pet["kind"] in ("cat", "dog") and pet["age"] in range(31)


def test_async_streaming(printed, tiny, oracle):
    texts = defaultdict(str)
    for prompt, piece in printed(tiny)["Piece"]:
        texts[prompt] += piece
    assert len(texts) == 2 and all(is_greedy(text, oracle, each) for each, text in texts.items())


def test_llm_engine(printed, shared_worker, tiny, oracle, llm):
    said = printed(tiny)
    assert is_greedy(said["greedy"][0][0], oracle, FRANCE)
    (sampled,) = llm.generate("Once upon a time", SamplingParams(n=2, temperature=0.8, seed=1))
    assert said["sampled"] == [[choice.text for choice in sampled.outputs]]


def test_prefix_caching(printed, shared_worker, tiny):
    said = printed(tiny)
    assert said["Cached tokens"] == [0, 288, 0]
    assert said["Text"][1] == said["Text"][2]


def test_beam_search(printed, shared_worker, tiny, oracle):
    said = printed(tiny)
    beams = oracle.generate(
        byte_tokens(FRANCE),
        **{"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 6},
        **{"return_dict_in_generate": True, "output_scores": True},
    )
    assert said["Text"] == list(map(text_of, beams.sequences))
    assert said["Logprob"] == pytest.approx((6 * beams.sequences_scores).tolist(), abs=1e-3)


def test_logprobs(printed, shared_worker, tiny, oracle):
    said = printed(tiny)
    with torch.no_grad():
        result = oracle(byte_tokens(FRANCE), labels=byte_tokens(FRANCE))
    best = result.logits[0, -1].log_softmax(-1).topk(3)
    tokens, _, logprobs = zip(*said["Next"], strict=True)
    assert said["Perplexity"] == [pytest.approx(result.loss.exp().item(), rel=1e-3)]
    assert list(tokens) == best.indices.tolist()
    assert list(logprobs) == pytest.approx(best.values.tolist(), abs=1e-3)


def test_token_ids(printed, shared_worker, tiny, oracle):
    prompt = "<s>user: What is the capital of France?</s><s>assistant: "
    tokens = greedy_tokens(oracle, prompt, 12).tolist()
    assert printed(tiny) == {"Tokens": [tokens], "Text": [text_of(tokens)]}


def test_speculation_metrics(printed, tiny, oracle):
    said = {label.removeprefix("vllm:"): value for label, (value,) in printed(tiny).items()}
    prompt = "red green blue, " * 6
    assert is_greedy(said["Text"], oracle, prompt, 48)
    assert said["prompt_tokens"] == len(prompt)
    assert said["generation_tokens"] == len(greedy_tokens(oracle, prompt, 48))
    by_position = said["spec_decode_num_accepted_tokens_per_pos"]
    assert len(by_position) == 3 and sum(by_position) == said["spec_decode_num_accepted_tokens"]


def test_images(printed, tmp_path):
    write_hybrid(tmp_path, "tiny-qwen2.5-vl")
    towers.write_processor(tmp_path, most_tokens=16)
    said = printed(tmp_path, CAT)
    (prompt,) = said["Prompt"]
    assert "<|image|>" in prompt
    images = [PIL.Image.open(CAT), PIL.Image.new("RGB", (64, 64))]
    with LLM(tmp_path, dtype="float32", kv_cache_memory_bytes=2**23) as llm:
        prompts = [image_prompt(prompt, image) for image in images]
        cat, blank = llm.generate(prompts, SamplingParams(temperature=0))
    assert said["Text"] == [cat.outputs[0].text] != [blank.outputs[0].text]


def test_embed(printed, tmp_path):
    encoder = encoders.write_encoder(tmp_path)
    encoders.write_modules(tmp_path)
    said = printed(tmp_path)
    for text, start in zip(said["Text"], said["Embedding starts"], strict=True):
        mean = encoder(byte_tokens(f"<s>{text}</s>")).last_hidden_state[0].mean(0)
        assert start == pytest.approx((mean / mean.norm())[:4].tolist(), abs=1e-4)


def test_classify(printed, tmp_path):
    classifier = encoders.write_encoder(tmp_path, head="ForSequenceClassification", num_labels=3)
    said = printed(tmp_path)
    for text, probabilities in zip(said["Text"], said["Probabilities"], strict=True):
        logits = classifier(byte_tokens(f"<s>{text}</s>")).logits[0]
        assert probabilities == pytest.approx(logits.softmax(0).tolist(), abs=1e-4)


def test_score(printed, tmp_path):
    reranker = encoders.write_encoder(tmp_path, head="ForSequenceClassification", num_labels=1)
    said = printed(tmp_path)
    (query,) = said["Query"]
    for document, score in zip(said["Document"], said["Score"], strict=True):
        tokens = byte_tokens(f"<s>{query}</s>{document}</s>")
        is_document = torch.arange(tokens.shape[1]) >= len(query) + 2
        logit = reranker(tokens, token_type_ids=is_document[None].int()).logits
        assert score == pytest.approx(logit.sigmoid().item(), abs=1e-4)


def test_multi_lora(printed, tiny, oracle, tmp_path):
    models = {"base": oracle}
    for seed in (1, 2):
        models[f"adapter-{seed}"] = write_adapter(tmp_path / str(seed), tiny, seed=seed)
    said = printed(tiny, tmp_path / "1", tmp_path / "2")
    assert len({text for (text,) in said.values()}) == 3
    assert all(is_greedy(said[name][0], model, FRANCE) for name, model in models.items())


def test_sleep_and_update_weights(printed, tiny, oracle, tmp_path):
    trained = save_like(tiny, tmp_path, perturbed(stored_tensors(tiny), seed=1))
    said = {label: value for label, (value,) in printed(tiny, trained).items()}
    assert said["Sleeping"] and said["Before"] != said["After"]
    assert is_greedy(said["Before"], oracle, FRANCE)
    assert is_greedy(said["After"], load_oracle(trained), FRANCE)
