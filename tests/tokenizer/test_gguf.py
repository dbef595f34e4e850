"""A GGUF's tokenizer gives llama.cpp's ids, and serves the front as that of a folder does."""

import json
import re
import subprocess
import sys
import unicodedata

import pytest
import tokenizers
from tokenizers import pre_tokenizers

from stoker import LLM, SamplingParams
from stoker.contract.errors import StartupError
from stoker.contract.model_files import ModelFiles, read_templates
from stoker.contract.settings import Settings
from stoker.engine.offline.tokenizer import get_tokenizer
from stoker.engine.prepare.defaults import end_tokens, sampling_defaults
from stoker.models.pooling.classifiers import find_tokens
from stoker.models.resolve import resolve
from stoker.sampling_params import StructuredOutputsParams
from stoker.text.loading import open_text
from stoker.tokenizer.gguf.words import WORDS
from stoker.tokenizer.tokenizer import Tokenizer
from stoker.weights.gguf.container import open_gguf
from support.checkpoints import tiny
from support.files import MINILM, PROSE_FILE, SMOL, downloaded
from support.gguf.llama_cpp import convert, source_folder, tool
from support.gguf.tiny import METADATA, llama_tensors
from support.gguf.vocabularies import (
    BYTE,
    CONTROL,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    described,
    tokenizer_keys,
    write_vocabulary,
)
from support.gguf.writing import write_gguf

TEXTS = [
    "Hello, world! It's 12345678 o'clock; we'RE here: camelCaseWord HTTPServer x86_64 3.14159",
    " leading and trailing  ",
    "def f(x):\n\treturn  {'a/b': [1,22,333]}//\r\n\n   \n\n#include <a.h> $5+`c`^~|\n",
    "na\u00efve cafe\u0301 \u041f\u0440\u0438\u0432\u0435\u0442 \u0928\u092e\u0938\u094d\u0924",
    "\u4f60\u597d\uff0c\u4e16\u754c123\u3002abc\u3053\u3093\u306b\u3061\u306f \uc548\ub155",
    "\U0001f999\U0001f680 \u00bd\u00b2 a\u00a0b" + " " * 37 + "c",
]
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())


def saved_tokenizer(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def assert_same_tokenizer(path, folder, texts=TEXTS):
    found, expected = Tokenizer(path), Tokenizer(folder)
    for text in [*texts, " ".join(expected.named_tokens.values())]:
        tokens = expected.encode(text, add_special_tokens=True)
        assert found.encode(text, add_special_tokens=True) == tokens, text
        for skip in (False, True):
            decoded = expected.decode(tokens, skip_special_tokens=skip)
            assert found.decode(tokens, skip_special_tokens=skip) == decoded
        assert list(map(found.token_bytes, tokens)) == list(map(expected.token_bytes, tokens))
    return found, expected


def with_added(tmp_path, added, metadata=(), **fields):
    """Returns a file of the 256 bytes and then of `added`, which maps tokens to their types."""
    vocabulary = {"model": "gpt2", "pre": "gpt-2", "merges": ["a b"]}
    vocabulary |= {"tokens": [*BYTES, *added], "token_type": [NORMAL] * 256 + [*added.values()]}
    return write_vocabulary(tmp_path / "model.gguf", vocabulary | fields, metadata=metadata)


def files_of(path, **fields):
    header = open_gguf(path).header
    names = {"name": str(path), "location": str(path.parent), "config_name": path.name}
    return ModelFiles(**names, config_text="{}", gguf=header, **fields)


def test_byte_level_bpe_is_that_of_the_folder(tmp_path):
    folder = downloaded(SMOL, weights=False)
    fields = described(saved_tokenizer(folder), size=49160) | {"model": "gpt2", "pre": "smollm"}
    path = write_vocabulary(tmp_path / "a.gguf", fields | {"bos_token_id": 1, "eos_token_id": 2})
    found, expected = assert_same_tokenizer(path, folder)
    assert found.special_ids == expected.special_ids and found.eos_id == expected.eos_id
    # The fillers are logits that no token stands behind.
    assert found.token_bytes(49155) == b"" and found.token_id("[PAD49155]") is None
    assert find_tokens(path, ["yes", "no"]) == find_tokens(folder, ["yes", "no"])


def test_wordpiece_is_that_of_the_folder(tmp_path):
    folder = downloaded(MINILM, weights=False)
    fields = described(saved_tokenizer(folder)) | {"model": "bert"}
    fields["tokens"] = [
        text if kind == CONTROL else text[2:] if text.startswith("##") else f"\u2581{text}"
        for text, kind in zip(fields["tokens"], fields["token_type"], strict=True)
    ]
    found, expected = assert_same_tokenizer(write_vocabulary(tmp_path / "a.gguf", fields), folder)
    assert found.pair_layout == expected.pair_layout


def test_a_cased_wordpiece_that_does_not_say_so_keeps_its_capitals(tmp_path):
    tokens = ["[UNK]", "[CLS]", "[SEP]", "\u2581A", "\u2581a", "b"]
    fields = {"model": "bert", "tokens": tokens, "token_type": [CONTROL] * 3 + [NORMAL] * 3}
    tokenizer = Tokenizer(write_vocabulary(tmp_path / "a.gguf", fields))
    assert tokenizer.encode("Ab a c", add_special_tokens=True) == [1, 3, 5, 4, 0, 2]


def sentencepiece(tmp_path, scores, architecture="llama", **fields):
    tokens = ["<unk>", "<s>", "</s>", "<|end|>", *(f"<0x{byte:02X}>" for byte in range(256))]
    types = [UNKNOWN, *[CONTROL] * 3, *[BYTE] * 256, *[NORMAL] * len(scores)]
    stated = {"model": "llama", "token_type": types}
    stated["tokens"] = tokens + [text.replace("_", "\u2581") for text in scores]
    stated["scores"] = [min(scores.values())] * len(tokens) + [*scores.values()]
    return Tokenizer(write_vocabulary(tmp_path / "a.gguf", stated | fields, architecture))


def pieces(tokenizer, text):
    tokens = tokenizer.encode(text, add_special_tokens=True)
    return " ".join(map(tokenizer.piece, tokens)).replace("\u2581", "_")


SCORES = dict.fromkeys("_abc", -9.0) | {"ab": -3.0, "bc": -2.0, "_a": -4.0}
SCORES |= dict.fromkeys(["__", "___"], -1e9)


def test_sentencepiece_joins_by_score_and_falls_back_to_bytes(tmp_path):
    tokenizer = sentencepiece(tmp_path, SCORES)
    assert pieces(tokenizer, "abc\u00e9") == "<s> _a bc <0xC3> <0xA9>"
    assert pieces(tokenizer, "b     c<|end|>c") == "<s> _ b ___ __ c <|end|> _ c"
    text = "ab c\u00e9"
    assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text
    assert tokenizer.token_bytes(tokenizer.token_id("\u2581a")) == b" a"


def test_sentencepiece_follows_the_files_options(tmp_path):
    options = {"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}
    assert pieces(sentencepiece(tmp_path, SCORES, **options), "abc") == "a bc </s>"


def test_sentencepiece_without_real_scores_joins_in_the_order_of_the_ids(tmp_path):
    scores = dict.fromkeys([*"_abc", "__", "bc", "ab", "_a"], -1000.0)
    assert pieces(sentencepiece(tmp_path, scores), " abc") == "<s> _ _a bc"


def test_the_markers_of_phi_3_swallow_the_spaces_after_them(tmp_path):
    assert pieces(sentencepiece(tmp_path, SCORES, "phi3"), "<|end|>\n a") == "<s> <|end|> _a"


def test_gemma_4_has_a_bos_and_special_markers_whatever_the_file_says(tmp_path):
    tokens = ["<bos>", "<|channel>", "<mine>", "\u2581", "a", "\u2581a", "<0x0A>"]
    fields = {"model": "gemma4", "tokens": tokens, "merges": ["\u2581 a"], "bos_token_id": 0}
    fields["token_type"] = [CONTROL, USER_DEFINED, USER_DEFINED, NORMAL, NORMAL, NORMAL, BYTE]
    tokenizer = Tokenizer(write_vocabulary(tmp_path / "a.gguf", fields | {"add_bos_token": False}))
    assert pieces(tokenizer, "a a\n<|channel><mine>") == "<bos> a _a <0x0A> <|channel> <mine>"
    assert tokenizer.special_ids == {0, 1}


def test_unigram_takes_the_likeliest_cut_and_has_robertas_pairs(tmp_path):
    scores = {"<s>": 0.0, "<pad>": 0.0, "</s>": 0.0, "<unk>": 0.0}
    scores |= {"\u2581": -2.0, "\u2581a": -1.0, "\u2581ab": -9.0, "b": -3.0, "bc": -2.0, "c": -2.0}
    fields = {"model": "t5", "tokens": [*scores], "scores": [*scores.values()]}
    fields |= {"token_type": [CONTROL] * 3 + [UNKNOWN] + [NORMAL] * 6}
    tokenizer = Tokenizer(write_vocabulary(tmp_path / "a.gguf", fields, "bert"))
    assert pieces(tokenizer, " abc   cxy") == "<s> _a bc _ c <unk> </s>"
    assert tokenizer.pair_layout.join([5], [7])[0] == [0, 5, 2, 2, 7, 2]


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"pre": "klingon"}, "tokenizer.ggml.pre 'klingon' is not supported"),
        ({"model": "rwkv"}, "tokenizer.ggml.model 'rwkv' is not supported"),
        ({"model": "none"}, "holds no tokenizer"),
        ({"tokens": None}, "holds no tokenizer"),
        ({"merges": None}, "lacks tokenizer.ggml.merges"),
        ({"tokens": [1, 2]}, "tokenizer.ggml.tokens"),
        ({"token_type": [1, 1]}, "token_type has 2 entries for 256 tokens"),
        ({"model": "bert"}, "no unknown token"),
        ({"model": "t5", "precompiled_charsmap": [9, 9, 9, 9, 9]}, "charsmap is cut short"),
    ],
)
def test_an_unusable_tokenizer_is_refused_with_the_remedy(tmp_path, fields, fault):
    with pytest.raises(StartupError, match=f"model.gguf: .*{fault}.*--tokenizer$"):
        Tokenizer(with_added(tmp_path, {}, **fields))


def test_merges_that_make_no_token_are_passed_over(tmp_path, capfd):
    merges = ["x", "a c", "q\u4e00 z", "ab ab", "a b c", "a b"]
    assert pieces(Tokenizer(with_added(tmp_path, {"ab": NORMAL}, merges=merges)), "abc") == "ab c"
    assert not capfd.readouterr().err


def test_repeated_spellings_get_a_warning_unless_the_repeat_is_unused(tmp_path, caplog):
    assert Tokenizer(with_added(tmp_path, {"a": UNUSED})).token_id("a") == BYTES.index("a")
    assert not caplog.text
    assert Tokenizer(with_added(tmp_path, {"a": NORMAL})).token_id("a") == 256
    assert "1 of the tokens repeat" in caplog.text


def test_an_absurdly_long_piece_is_not_cut_at_each_character(tmp_path):
    tokenizer = sentencepiece(tmp_path, SCORES | {"a" * 2**power: -1.0 for power in range(11)})
    tokens = tokenizer.encode("c" + "a" * 1024, add_special_tokens=False)
    assert [len(tokenizer.piece(token)) for token in tokens] == [1, 1, 512, 512]


def test_a_file_that_names_no_pre_tokenizer_gets_a_warning(tmp_path, caplog):
    assert pieces(Tokenizer(with_added(tmp_path, {}, pre=None)), "a1") == "a 1"
    assert "--tokenizer" in caplog.text


@pytest.mark.parametrize(
    ("added", "stated", "ends"),
    [
        ("<|end|> <|endoftext|> <|user|>", {}, "<|end|> <|endoftext|>"),
        ("<|end|> <|return|> <|call|> <|start|>", {"eos": 257}, "<|return|> <|call|>"),
        ("<|user|> <|observation|> [x]", {"eot": 256, "eom": 257}, "<|user|> <|observation|>"),
        ("<|end|> <|flush|> <|calls|> <|begin|>", {}, "<|flush|> <|calls|>"),
        ("</s> <s>", {}, "</s>"),
    ],
)
def test_end_tokens_are_stated_or_known_by_their_spelling(tmp_path, added, stated, ends):
    fields = {f"{name}_token_id": token for name, token in stated.items()}
    path = with_added(tmp_path, dict.fromkeys(added.split(), CONTROL), **fields)
    tokenizer = Tokenizer(path)
    assert set(map(tokenizer.piece, end_tokens(files_of(path), tokenizer))) == set(ends.split())


@pytest.mark.parametrize("end", ["<|eot_id|>", "<eos>"])
def test_an_untyped_end_of_turn_is_special_and_html_is_not(tmp_path, end):
    path = with_added(tmp_path, {end: NORMAL, "</s>": USER_DEFINED})
    tokenizer = Tokenizer(path)
    assert end_tokens(files_of(path), tokenizer) == tokenizer.special_ids == {256}
    assert tokenizer.encode(f"{end}</s>", add_special_tokens=False) == [256, 257]


def test_sampling_defaults_come_from_the_metadata(tmp_path):
    stated = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.05, "mirostat": 0}
    path = with_added(tmp_path, {}, {f"general.sampling.{key}": v for key, v in stated.items()})
    (tmp_path / "generation_config.json").write_text('{"min_p": 0.5}')  # It is another model's.
    expected = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}
    assert sampling_defaults(files_of(path), Settings(model="")) == expected
    assert sampling_defaults(files_of(path), Settings(model="", generation_config="vllm")) == {}


def rendered(files, tools=None):
    template = open_text(files, Settings(model=""))[2]
    return template.render([{"role": "user", "content": "Hi"}], tools=tools).text


TEMPLATES = {
    "tokenizer.chat_template": "\ufeff{{ messages[0].content }}{{ eos_token }}",  # with a BOM
    "tokenizer.chat_template.tool_use": "{{ bos_token }}{{ tools[0].function.name }}",
}
ENDS = {"<s>": CONTROL, "</s>": CONTROL}
END_IDS = {"bos_token_id": 256, "eos_token_id": 257}


@pytest.mark.parametrize("adds_bos", [False, True])
def test_named_templates_are_read_and_a_chat_has_one_bos_if_the_file_adds_one(tmp_path, adds_bos):
    files = files_of(with_added(tmp_path, ENDS, TEMPLATES, add_bos_token=adds_bos, **END_IDS))
    assert rendered(files) == "<s>" * adds_bos + "Hi</s>"
    assert rendered(files, [{"type": "function", "function": {"name": "f"}}]) == "<s>f"


def test_the_name_of_a_built_in_format_is_no_template(tmp_path):
    path = with_added(tmp_path, {}, {"tokenizer.chat_template": "mistral-v7-tekken"})
    assert read_templates(path, Tokenizer(path).config) == {}


def test_another_tokenizer_brings_its_template_or_else_takes_the_files(tmp_path):
    path = with_added(tmp_path, ENDS, TEMPLATES, pre="klingon")
    (folder := tmp_path / "tokenizer").mkdir()
    tiny.write_tokenizer(folder)
    files = files_of(path, tokenizer_location=str(folder))
    assert rendered(files) == "<s>user: Hi</s><s>assistant: "
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    assert rendered(files) == "Hi</s>"


@pytest.mark.parametrize("has_transformers", [False, True])
def test_scripts_get_the_files_tokenizer(tmp_path, monkeypatch, has_transformers):
    if not has_transformers:
        monkeypatch.setitem(sys.modules, "transformers", None)
    path = with_added(tmp_path, ENDS | {"<x>": CONTROL}, TEMPLATES, add_bos_token=True, **END_IDS)
    tokenizer = get_tokenizer(path)
    assert ("transformers" in type(tokenizer).__module__) == has_transformers
    assert tokenizer.encode("a<x>") == [256, BYTES.index("a"), 258]
    assert (tokenizer.eos_token_id, sorted(tokenizer.all_special_ids)) == (257, [256, 257, 258])
    turns = [{"role": "user", "content": "Hi"}]
    assert tokenizer.apply_chat_template(turns, tokenize=False) == "<s>Hi</s>"


def write_model(path, folder, **changes):
    """Writes the tiny quantised Llama, with the tokenizer and the template of a tiny checkpoint."""
    tiny.write_tokenizer(folder, ["<|im_end|>"])
    fields = described(saved_tokenizer(folder), tiny.VOCABULARY) | END_IDS
    metadata = tokenizer_keys(**fields | {"model": "gpt2", "pre": "gpt-2"} | changes)
    metadata |= METADATA | {"tokenizer.chat_template": tiny.TEMPLATE}
    return write_gguf(path, "llama", metadata, llama_tensors()[0])


def test_a_file_alone_chats_under_a_grammar_and_stops_at_an_unstated_end(tmp_path):
    turns = [{"role": "user", "content": "Hi"}]
    choices = StructuredOutputsParams(choice=["s\u00ed se\u00f1or", "\u3044\u3044\u3048"])
    with LLM(write_model(tmp_path / "a.gguf", tmp_path)) as llm:
        (chosen,) = llm.chat(turns, SamplingParams(structured_outputs=choices))
        (ended,) = llm.chat(turns, SamplingParams(logit_bias={258: 100}))
    assert chosen.prompt_token_ids[:6] == [tiny.START, *b"user:"]
    assert chosen.outputs[0].text in choices.choice and chosen.outputs[0].finish_reason == "stop"
    assert (ended.outputs[0].text, list(ended.outputs[0].token_ids)) == ("", [258])


def test_a_draft_with_another_vocabulary_is_refused(tmp_path):
    def with_draft(draft):
        return resolve(Settings(model=str(model), speculative_config={"model": str(draft)}))

    model = write_model(tmp_path / "a.gguf", tmp_path)
    tokens = open_gguf(model).get("tokenizer.ggml.tokens")
    renamed = write_model(tmp_path / "b.gguf", tmp_path, tokens=[*tokens[:-5], "<x>", *tokens[-4:]])
    assert with_draft(renamed).draft
    swapped = write_model(tmp_path / "c.gguf", tmp_path, tokens=[*tokens[1::-1], *tokens[2:]])
    with pytest.raises(StartupError, match=r"the vocabulary in .*c\.gguf is not the model's"):
        with_draft(swapped)


@pytest.mark.full
def test_ids_are_those_of_llama_cpps_own_vectors():
    inputs = sorted((source_folder() / "models").glob("ggml-vocab-*.gguf.inp"))
    assert len(inputs) >= 15
    for path in inputs:
        tokenizer = Tokenizer(path.with_suffix(""))
        separator = "\n__ggml_vocab_test__\n"
        texts = path.read_bytes().decode().removesuffix(separator).split(separator)
        lines = path.with_suffix(".out").read_text().splitlines()
        for text, line in zip(texts, lines, strict=True):
            tokens = tokenizer.encode(text, add_special_tokens=False)
            assert tokens == list(map(int, line.split())), (path.name, text)


def llama_cpp_ids(path, text):
    command = [tool("llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-escape"]
    output = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def spanning_vocabularies():
    """Their tokens span the edges of words, so that a cut in another place gives other ids."""
    vocabularies = {}
    for is_byte_level in (True, False):
        made = tokenizers.Tokenizer(tokenizers.models.BPE())
        if is_byte_level:
            made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        else:
            made.pre_tokenizer = pre_tokenizers.Split("\n", "contiguous")
            made.normalizer = tokenizers.normalizers.Replace(" ", "\u2581")
        trainer = tokenizers.trainers.BpeTrainer(
            special_tokens=["<s>", "</s>", "<mask>"],
            initial_alphabet=BYTES if is_byte_level else ["\n"],
            max_token_length=8,
            show_progress=False,
        )
        made.train_from_iterator([text[start:] for text in TEXTS for start in range(3)], trainer)
        vocabularies[is_byte_level] = described(made)
    return vocabularies


@pytest.mark.full
@pytest.mark.parametrize("name", WORDS)
def test_each_pre_tokenizer_cuts_as_llama_cpps_does(tmp_path, spanning_vocabularies, name):
    fields = spanning_vocabularies[WORDS[name].is_byte_level] | {"model": "gpt2", "pre": name}
    fields |= {"bos_token_id": 0, "eos_token_id": 1, "add_eos_token": False}
    if name in ("roberta-bpe", "gemma4", "granite-embed-multi-311m"):
        fields["add_bos_token"] = True
    path = write_vocabulary(tmp_path / "a.gguf", fields)
    text = "<s>".join(TEXTS)
    if name == "kimi-k2":  # Unlike Kimi's own pattern, llama.cpp's heeds neither case nor accents.
        text = "".join(each for each in text.lower() if unicodedata.category(each)[0] != "M")
    if name == "mmbert":  # llama.cpp counts on its line breaks being added tokens.
        text = text.replace("\n", "")
    tokenizer = Tokenizer(path)
    found = tokenizer.encode(text, add_special_tokens=True)
    assert list(map(tokenizer.piece, found)) == list(
        map(tokenizer.piece, llama_cpp_ids(path, text))
    )


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "gemma-4", "nomic-bert-moe", "bert-bge"])
def test_a_long_text_has_llama_cpps_ids(name):
    path = source_folder() / "models" / f"ggml-vocab-{name}.gguf"
    text = "</s>\n".join([*TEXTS, PROSE_FILE.read_text()[:20000]])
    if (
        name == "bert-bge"
    ):  # Unlike BERT, llama.cpp keeps only the first letter of Hangul syllables.
        text = re.sub("[\uac00-\ud7a3]", "", text)
    assert Tokenizer(path).encode(text, add_special_tokens=True) == llama_cpp_ids(path, text)


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM3-3B",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "ibm-granite/granite-embedding-small-english-r2",
    ],
)
def test_a_converted_tokenizer_is_the_original(tmp_path, name):
    """llama.cpp composes no accents before BPE, so the text that has a loose one is left out."""
    (folder := tmp_path / "model").mkdir()
    for file in downloaded(name, weights=False).iterdir():
        if file.is_file() and "safetensors" not in file.name and file.name != "modules.json":
            (folder / file.name).write_bytes(file.read_bytes().replace(b"ForMaskedLM", b"Model"))
    path = convert(folder, "--vocab-only", vocabulary=True, path=tmp_path / "a.gguf")
    texts = [text for text in TEXTS if "\u0301" not in text]
    found, expected = assert_same_tokenizer(path, folder, texts)
    if "SmolLM3" in name:
        assert read_templates(path, found.config) == read_templates(folder, expected.config)
        own, original = (
            open_text(files, Settings(model=""))[2].formats
            for files in (files_of(path), ModelFiles.of(folder))
        )
        assert own.tools and own.reasoning and own.summary == original.summary
    else:
        assert found.pair_layout == expected.pair_layout
