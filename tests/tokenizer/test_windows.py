"""Long texts are tokenised in windows, with the tokens of one call and in bounded memory."""

import random
import subprocess
import sys

import pytest
import tokenizers

from stoker.tokenizer import windows
from stoker.tokenizer.tokenizer import Tokenizer
from support.text.tokenizers import PROSE, UNITS, train_tokenizer, watched_tokenizer


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def folder(request, tmp_path_factory):
    return train_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param)


def mixed_text(rng, length):
    text = ""
    while len(text) < length:
        start = rng.randrange(len(PROSE))
        text += PROSE[start : start + rng.randrange(3000)] + rng.choice(UNITS) * rng.randrange(3000)
    return text


@pytest.mark.parametrize("seed", range(4))
def test_windows_give_the_tokens_and_the_text_of_one_call(folder, monkeypatch, seed):
    monkeypatch.setattr(windows, "WINDOW", 4096)
    tokenizer, text = Tokenizer(folder), mixed_text(random.Random(seed), 40_000)
    windowed, special = windows.WindowedTokenizer(tokenizer), seed % 2 == 0
    parts = list(windowed.encode(text, add_special_tokens=special))
    whole = tokenizer.encode(text, add_special_tokens=special)
    assert len(parts) > 4 and [token for part in parts for token in part] == whole
    assert windowed.decode(whole) == tokenizer.decode(whole)


def test_windows_decode_a_run_of_characters_that_sentencepiece_spells_in_bytes(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(windows, "WINDOW", 1001)
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    made.decoder = tokenizers.decoders.ByteFallback()
    made.save(str(tmp_path / "tokenizer.json"))
    text = "字" * 2000
    assert windows.WindowedTokenizer(Tokenizer(tmp_path)).decode(list(text.encode())) == text


@pytest.mark.parametrize("unit", ["a", "7", "=", "🙂", "ab", "word "])
def test_a_run_is_never_tokenised_whole(folder, monkeypatch, unit):
    monkeypatch.setattr(windows, "WINDOW", 4096)
    (tokenizer, lengths), text = watched_tokenizer(folder), unit * (20_000 // len(unit))
    parts = list(windows.WindowedTokenizer(tokenizer).encode(text, add_special_tokens=False))
    assert max(lengths) < 10_000
    whole = tokenizer.encode(text, add_special_tokens=False)
    assert [token for part in parts for token in part] == whole


def test_threads_keep_no_words(folder):
    """In a process of its own, where freed memory cannot hide the growth."""
    program = """
import random, resource, sys, threading, pathlib
from stoker.tokenizer.tokenizer import Tokenizer
tokenizer = Tokenizer(pathlib.Path(sys.argv[1]))
def work(rng):
    for _ in range(3000):
        tokenizer.encode("".join(rng.choices("qzxjkvw", k=200)), add_special_tokens=False)
    ready.wait()
def resident():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
before, sizes = resident(), []
ready = threading.Barrier(2, lambda: sizes.append(resident()))
threading.Thread(target=work, args=[random.Random(0)]).start()
work(random.Random(1))
print((sizes[0] - before) >> 20)
"""
    done = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, check=True)
    assert int(done.stdout) < 8  # a cache of these words takes over 20 MiB
