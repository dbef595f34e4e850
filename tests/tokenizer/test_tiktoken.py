"""Kimi's tiktoken.model gives the ids of tiktoken's own algorithm, without any remote code."""

import base64
import json
import random
from collections import Counter
from itertools import pairwise

import pytest
import regex

from stoker.contract.errors import StartupError
from stoker.tokenizer.tokenizer import Tokenizer
from support.checkpoints.editing import edit_json
from support.files import PROSE_FILE

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
PIECES = [
    *"aaeB  \n\r\t1207.,_é月之暗面かカ한Жж٣😀\u0301",
    "'s",
    "'LL",
    "camelCase",
    "HTTP",
    "    ",
]
NUM_RANKS = 500
ADDED = {0: ("[BOS]", True), 1: ("[EOS]", True), 11: ("<think>", False), 255: ("[PAD]", True)}


def random_text(seed, length):
    return "".join(random.Random(seed).choices(PIECES, k=length))


def join(parts, at):
    return [*parts[:at], parts[at] + parts[at + 1], *parts[at + 2 :]]


def train():
    """Returns the ranks of a small BPE. It ignores words, so that a wrong cut changes the ids."""
    ranks = {bytes([byte]): 255 - byte for byte in range(256)}
    parts = [
        bytes([byte]) for byte in (PROSE_FILE.read_text()[:600] + random_text(0, 900)).encode()
    ]
    while len(ranks) < NUM_RANKS - 1:
        (best, _), *_ = Counter(pairwise(parts)).most_common(1)
        ranks.setdefault(b"".join(best), len(ranks))
        for at in reversed(range(len(parts) - 1)):
            if tuple(parts[at : at + 2]) == best:
                parts = join(parts, at)
    return ranks | {b" Unreachable": len(ranks)}  # No merge leads to this one.


def reference_ids(ranks, text):
    """This is tiktoken's algorithm: it joins the neighbours whose token has the lowest rank."""
    ids = []
    for word in regex.findall(PATTERN, text, regex.V1):
        data = word.encode()
        parts = [data] if data in ranks else [bytes([byte]) for byte in data]
        while joins := [
            (ranks[left + right], at)
            for at, (left, right) in enumerate(pairwise(parts))
            if left + right in ranks
        ]:
            parts = join(parts, min(joins)[1])
        ids += [ranks[part] for part in parts]
    return ids


@pytest.fixture(scope="module")
def ranks():
    return train()


def write_files(folder, ranks):
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {
        NUM_RANKS + offset: {"content": content, "special": is_special, "normalized": False}
        for offset, (content, is_special) in ADDED.items()
    }
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    config |= {"bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": "[PAD]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def folder(tmp_path, ranks):
    return write_files(tmp_path, ranks)


def test_text_gets_tiktokens_ids_and_comes_back(folder, ranks):
    tokenizer = Tokenizer(folder)
    texts = [
        PROSE_FILE.read_text(),
        "It is Unreachable.",
        *(random_text(n, 60) for n in range(100)),
    ]
    for text in texts:
        ids = tokenizer.encode(text, add_special_tokens=True)
        assert ids == reference_ids(ranks, text), text
        assert tokenizer.decode(ids) == text
    assert {tokenizer.token_bytes(rank): rank for rank in range(NUM_RANKS)} == ranks


def test_added_tokens_keep_their_ids_across_gaps(folder):
    tokenizer = Tokenizer(folder)
    text = f"[BOS]<think>[PAD]<|reserved_token_{NUM_RANKS + 2}|>"
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert [each - NUM_RANKS for each in ids] == [0, 11, 255, 2]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<think>"
    assert tokenizer.eos_id == NUM_RANKS + 1


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"tokenizer_class": "OtherTokenizer"}, "how text is cut into words"),
        ({"added_tokens_decoder": {"7": {"content": "<a>"}}}, "with ids from 500"),
        ({"added_tokens_decoder": {str(10**12): {"content": "<a>"}}}, "with ids from 500"),
        ({"added_tokens_decoder": {"500": {"content": "a"}}}, "'a' cannot follow"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changes, message):
    edit_json(folder / "tokenizer_config.json", **changes)
    with pytest.raises(StartupError, match=message):
        Tokenizer(folder)


@pytest.mark.parametrize(
    "text, message",
    [
        ("YQ== 0\nversion https://git-lfs.github.com/spec/v1\n", "line 2: not a token"),
        ("YQ== 0\nYg== 2\n", "the ranks from 0 up"),
        ("YQ== 0\n", "a token for each byte"),
    ],
)
def test_a_damaged_file_is_refused(folder, text, message):
    (folder / "tiktoken.model").write_text(text)
    with pytest.raises(StartupError, match=message):
        Tokenizer(folder)
