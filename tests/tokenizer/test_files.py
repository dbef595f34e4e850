"""A tokenizer's files give the ids and the templates that transformers makes of them."""

import itertools
import json
import random

import pytest
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer

from stoker.contract.errors import StartupError
from stoker.contract.model_files import read_templates
from stoker.tokenizer.tokenizer import Tokenizer
from support.files import SMOL, downloaded

SPECIAL = ["<s>", "</s>", "<unk>", "<|endoftext|>"]
NAMED = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
WORDS = [*SPECIAL, "<x>", "<y>", "a", "y", "ay", " ", " ", "  ", "\n", "'S", "12", "e\u0301", "कि"]


def sentencepiece(*, normalized=False):
    """As Llama 2's file: a normaliser puts a space before every run of text."""
    pieces = [*SPECIAL, *(f"<0x{n:02X}>" for n in range(256)), "▁", *"aexy", "▁y", "▁a"]
    vocabulary, merges = {p: n for n, p in enumerate(pieces)}, [("▁", "y"), ("▁", "a")]
    backend = Backend(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.add_tokens([AddedToken(p, normalized=normalized, special=True) for p in SPECIAL])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return backend


def byte_level():
    """Its merges show where words are cut: at digits, contractions and combining marks."""
    merges = [("Ġ", "a"), ("Ġ", "Ġ"), ("1", "2"), ("'", "S"), ("'S", "a"), ("ķ", "à")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Backend(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return backend


def write(folder, backend, config, model_type="llama", **others):
    backend.save(str(folder / "tokenizer.json"))
    files = {"tokenizer_config": NAMED | config, "config": {"model_type": model_type}} | others
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def assert_same_ids(folder):
    ours, theirs = Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    rng = random.Random(0)
    for _ in range(150):
        text, special = "".join(rng.choices(WORDS, k=rng.randint(1, 6))), rng.random() < 0.5
        ids = theirs.encode(text, add_special_tokens=special)
        assert ours.encode(text, add_special_tokens=special) == ids, text
        for skip in (False, True):
            want = theirs.decode(ids, skip_special_tokens=skip)
            assert ours.decode(ids, skip_special_tokens=skip) == want, text
    assert ours.eos_id == theirs.eos_token_id
    return ours, theirs


@pytest.mark.parametrize(
    "legacy, prefix, normalized",
    list(itertools.product([None, False, True], [None, False, True], [False, True])),
)
def test_an_old_sentencepiece_file(tmp_path, legacy, prefix, normalized):
    config = {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": prefix}
    config |= {} if legacy is None else {"legacy": legacy}
    write(tmp_path, sentencepiece(normalized=normalized), config)
    assert_same_ids(tmp_path)


@pytest.mark.parametrize(
    "make, name, model_type",
    [
        (sentencepiece, "LlamaTokenizer", "mistral"),
        (sentencepiece, "PreTrainedTokenizerFast", "llama"),
        (sentencepiece, None, "llama"),
        (byte_level, "LlamaTokenizerFast", "llama"),
        (byte_level, "LlamaTokenizerFast", "qwen2"),
        (byte_level, "GPT2Tokenizer", "llama"),
        (byte_level, "GPT2Tokenizer", "granitemoe"),
        (byte_level, "PreTrainedTokenizerFast", "qwen3"),
        (byte_level, "Qwen2Tokenizer", "qwen3_next"),
        (byte_level, "Qwen2Tokenizer", "qwen3_5"),
        (byte_level, "Qwen2Tokenizer", "qwen3_5_text"),
        (byte_level, None, "qwen2"),
        (byte_level, None, "qwen3"),
        (byte_level, None, "qwen3_5_text"),
        (byte_level, "TokenizersBackend", "glm5_next"),
    ],
)
@pytest.mark.parametrize("prefix", [False, True])
def test_the_class_and_the_model_type_decide_what_is_rebuilt(
    tmp_path, make, name, model_type, prefix
):
    write(tmp_path, make(), {"tokenizer_class": name, "add_prefix_space": prefix}, model_type)
    assert_same_ids(tmp_path)


def listed(**changes):
    known = byte_level().get_added_tokens_decoder()
    entries = {str(n): token.__getstate__() for n, token in known.items()}
    for entry in entries.values():
        entry |= changes.get(entry["content"].strip("</>"), {})
    return entries | {"266": {"content": "<y>", "special": False, "rstrip": True}}


@pytest.mark.parametrize(
    "config, others",
    [
        ({"split_special_tokens": True}, {}),
        ({"add_bos_token": True, "add_eos_token": True}, {}),  # tokenizer.json decides
        ({"extra_special_tokens": {"image_token": "<y>", "audio": "<x>"}}, {}),
        ({"extra_special_tokens": ["<y>"], "pad_token": "<x>"}, {}),
        ({"extra_special_tokens": {}, "additional_special_tokens": ["<y>", "<x>"]}, {}),
        ({"image_token": "<y>", "pad_token": "<x>"}, {}),
        ({"pad_token": {"__type": "AddedToken", "content": "<x>", "lstrip": True}}, {}),
        ({"added_tokens_decoder": listed(s={"rstrip": True}, unk={"lstrip": True})}, {}),
        ({"added_tokens_decoder": listed(), "pad_token": "<y>"}, {}),
        ({}, {"special_tokens_map": {"eos_token": "<x>"}}),
        ({"added_tokens_decoder": listed()}, {"special_tokens_map": {"pad_token": "<x>"}}),
        ({"pad_token": "<y>"}, {"added_tokens": {"<y>": 267, "<x>": 266}}),
    ],
    ids=str,
)
def test_tokens_that_the_other_files_list(tmp_path, config, others):
    write(tmp_path, byte_level(), config, **others)
    ours, theirs = assert_same_ids(tmp_path)
    assert ours.named_tokens == theirs.special_tokens_map


def test_the_steps_that_smollm_was_trained_with_stay():
    folder, text = downloaded(SMOL), "x =  12\n   3"
    trained = Backend.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert Tokenizer(folder).encode(text, add_special_tokens=False) == trained


def test_a_broken_list_of_tokens_is_named(tmp_path):
    write(tmp_path, byte_level(), {"added_tokens_decoder": {"1": {"content": 7}}})
    with pytest.raises(StartupError, match=r"tokenizer_config\.json: added_tokens_decoder"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        [],
        ["chat_template.jinja"],
        ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"],
        ["additional_chat_templates/default.jinja", "chat_template.jinja"],
    ],
)
def test_templates_load_in_transformers_order(tmp_path, files):
    stated = [{"name": name, "template": f"listed {name}"} for name in ("default", "tool_use")]
    write(tmp_path, byte_level(), {"chat_template": stated})
    (tmp_path / "additional_chat_templates").mkdir()
    for name in files:
        (tmp_path / name).write_text(name)
    want = AutoTokenizer.from_pretrained(tmp_path).chat_template
    want = {"default": want} if isinstance(want, str) else want
    assert read_templates(tmp_path, Tokenizer(tmp_path).config) == want


def test_named_templates_without_a_default_take_it_from_the_config(tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("tools")
    found = read_templates(tmp_path, {"chat_template": "plain"})
    assert found == {"default": "plain", "tool_use": "tools"}
