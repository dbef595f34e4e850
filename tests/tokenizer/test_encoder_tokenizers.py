"""The encoders' tokenizers give transformers' ids, also from vocab.txt alone."""

import json

import pytest
import transformers

from stoker.contract.errors import StartupError
from stoker.tokenizer.tokenizer import Tokenizer
from support.checkpoints.editing import edit_json
from support.checkpoints.encoders import PUBLISHED_ENCODERS
from support.files import downloaded

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] the The cafe café Café ##s , 中 文".split()  # noqa: SIM905
TEXTS = ["The Cafés, the café 中文 [MASK] dog", "", "  two  spaces \n\t", "ﬁne <mask> ① </s> x "]


def assert_same_ids(folder):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ours = Tokenizer(folder)
    for text in TEXTS:
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text), text


def write_vocabulary(folder, words=WORDS, **config):
    (folder / "config.json").write_text('{"model_type": "bert"}')
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").write_text("\n".join(words) + "\n", encoding="utf-8")


@pytest.mark.parametrize(
    "config",
    [{}, {"do_lower_case": False}, {"strip_accents": False, "tokenize_chinese_chars": False}],
)
def test_berts_settings_hold_for_either_file(tmp_path, config):
    write_vocabulary(tmp_path, **config)
    assert_same_ids(tmp_path)
    write_vocabulary(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", **config)
    assert_same_ids(tmp_path)


def test_a_vocabulary_from_windows_reads_alike(tmp_path):
    write_vocabulary(tmp_path)
    want = Tokenizer(tmp_path).encode(TEXTS[0], add_special_tokens=True)
    (tmp_path / "vocab.txt").write_bytes("\r\n".join(WORDS).encode("utf-8-sig"))
    assert Tokenizer(tmp_path).encode(TEXTS[0], add_special_tokens=True) == want


def test_another_kind_of_vocabulary_is_refused(tmp_path):
    write_vocabulary(tmp_path, tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(StartupError, match="not 'BertJapaneseTokenizer'"):
        Tokenizer(tmp_path)
    write_vocabulary(tmp_path, WORDS[2:])
    with pytest.raises(StartupError, match="lacks its unk_token"):
        Tokenizer(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("name", PUBLISHED_ENCODERS.values())
def test_published_tokenizers(name):
    assert_same_ids(downloaded(name, weights=False))
