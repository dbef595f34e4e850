"""Turning tokens into text as they arrive, and finding stop strings in it."""

import hypothesis.strategies as st
import pytest
import tokenizers
import transformers
from hypothesis import given

from stoker.tokenizer.detokenizer import Detokenizer, StopMatcher
from stoker.tokenizer.tokenizer import Tokenizer
from support.checkpoints.editing import edit_json
from support.checkpoints.tiny import write_tokenizer
from support.files import SMOL, downloaded

TEXT = "naïve  café 한국어 🙂👩‍👩‍👧 \n\t end"


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    return tmp_path


def streamed(tokenizer, tokens, after=()):
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=True, after=after)
    return [detokenizer.push(token) for token in tokens]


def test_a_character_waits_for_its_last_byte(folder):
    tokenizer = Tokenizer(folder)
    assert streamed(tokenizer, list("a🙂한".encode())) == ["a", "", "", "", "🙂", "", "", "한"]
    assert "".join(streamed(tokenizer, list("a🙂".encode()[:-1]))) == "a"
    assert streamed(tokenizer, [0x82], after=list("ab🙂".encode()[:-1])) == ["🙂"]
    assert streamed(tokenizer, [65], after=list("🙂한".encode())) == ["A"]
    assert tokenizer.token_text(0xF0) == "bytes:\\xf0"


def test_a_real_vocabulary_streams_what_the_library_decodes():
    tokenizer = Tokenizer(downloaded(SMOL))
    assert "".join(streamed(tokenizer, tokenizer.encode(TEXT, add_special_tokens=False))) == TEXT
    for token in range(49152):
        assert tokenizer.token_bytes(token).decode(errors="replace") == tokenizer.decode([token])


def test_a_sentencepiece_vocabulary_keeps_its_spaces_and_bytes(tmp_path):
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "▁a", "▁▁"]
    model = tokenizers.models.BPE(
        {piece: index for index, piece in enumerate(pieces)},
        [("▁", "a"), ("▁", "▁")],
        byte_fallback=True,
    )
    backend, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    backend.enable_truncation(4)  # some published files carry this
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer, text = Tokenizer(tmp_path), "a a   a" + TEXT
    assert (
        "".join(streamed(tokenizer, tokenizer.encode(text, add_special_tokens=True))) == " " + text
    )


def test_tokens_listed_only_in_the_config_are_added_as_transformers_adds_them(folder):
    listed = {
        "258": {"content": "<tool>", "special": False},
        "259": {"content": "<pad>", "special": True},
    }
    edit_json(
        folder / "tokenizer_config.json",
        added_tokens_decoder=listed,
        additional_special_tokens=["<more>"],
    )
    tokenizer, text = Tokenizer(folder), "a<tool><pad><more>b"
    tokens = tokenizer.encode(text, add_special_tokens=True)
    assert tokens == transformers.PreTrainedTokenizerFast.from_pretrained(folder)(text).input_ids
    assert "".join(streamed(tokenizer, tokens)) == "a<tool>b"


def test_a_stop_string_that_ends_inside_a_token():
    matcher = StopMatcher(["FULL STOP"], keep_match=False)
    pushed = [matcher.push(text) for text in ("A FULL", " house. ", "FULL", " ST", "OPPED")]
    assert pushed == [
        ("A ", None),
        ("FULL house. ", None),
        ("", None),
        ("", None),
        ("", "FULL STOP"),
    ]


@given(
    pieces=st.lists(st.text("ab", max_size=4), max_size=8),
    stops=st.lists(st.text("ab", min_size=1, max_size=5), max_size=3),
    keep=st.booleans(),
)
def test_stops_do_not_depend_on_cuts_and_delay_nothing_else(pieces, stops, keep):
    whole = "".join(pieces)
    ends = [(n, n - len(s)) for n in range(len(whole) + 1) for s in stops if whole[:n].endswith(s)]
    matcher, seen, shown = StopMatcher(stops, keep_match=keep), "", ""
    for piece in pieces:
        text, stop = matcher.push(piece)
        seen, shown = seen + piece, shown + text
        if stop:
            end, start = min(ends)
            assert (shown, stop) == (whole[: end if keep else start], whole[start:end])
            return
        starts = [n for n in range(len(seen)) if any(s.startswith(seen[n:]) for s in stops)]
        assert shown == (seen if keep else seen[: min(starts, default=len(seen))])
    assert not ends and shown + matcher.flush() == whole
