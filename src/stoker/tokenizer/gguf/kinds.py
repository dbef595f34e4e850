"""Builds each kind of tokenizer that `tokenizer.ggml.model` names, without its added tokens."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from stoker.contract.errors import StartupError, short_repr
from stoker.tokenizer.gguf.vocabulary import SPACE, TokenType, Vocabulary
from stoker.tokenizer.gguf.words import WORDS

# SentencePiece makes no token of more characters. Trying each cut of one takes quadratic time.
_LONGEST_PIECE = 512

log = logging.getLogger("stoker")


class Built(NamedTuple):
    """A tokenizer, and what holds for its kind in a file that does not say otherwise."""

    backend: Tokenizer
    named_ids: dict[str, int]  # of `bos_token` and the like
    adds_bos: bool = False
    adds_eos: bool = False


def build(vocabulary: Vocabulary, model: str) -> Built:
    if model not in _BUILDERS:
        raise StartupError(f"the tokenizer.ggml.model {short_repr(model)} is not supported")
    return _BUILDERS[model](vocabulary)


def _bpe(vocabulary: Vocabulary) -> Built:
    name = vocabulary.get("pre", str, "")
    if not name:
        log.warning(
            "%s is too old to say how its text is cut into words, so replies may be worse. "
            "Convert it again, or name the original model with --tokenizer.",
            vocabulary.gguf.path,
        )
    words = WORDS.get(name or "default")
    if words is None:
        raise StartupError(f"the tokenizer.ggml.pre {short_repr(name)} is not supported")
    if not words.is_byte_level:
        return _spaced_bpe(vocabulary, starts_words=name == "mmbert")
    backend = Tokenizer(_with_stated_merges(vocabulary, ignore_merges=words.ignore_merges))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in words.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    backend.decoder = decoders.ByteLevel()
    is_roberta = name == "roberta-bpe"
    return Built(backend, {}, adds_bos=words.adds_bos or is_roberta, adds_eos=is_roberta)


def _spaced_bpe(vocabulary: Vocabulary, *, starts_words: bool = False) -> Built:
    """BPE with stated merges and SentencePiece's spelling, as in Gemma 4.

    With `starts_words`, the text begins with a space, and no token spans one.
    """
    backend = Tokenizer(_with_stated_merges(vocabulary, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", SPACE)
    starts_text = vocabulary.get("metaspace.prepend_scheme", str, "") == "first"
    if starts_words or starts_text:
        scheme = "always" if starts_words else "first"
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=starts_words)
    backend.decoder = _spaced_decoder(has_prefix=starts_words or starts_text)
    return Built(backend, {})


def _with_stated_merges(vocabulary: Vocabulary, **options: bool) -> models.BPE:
    """A merge is stored as its two parts with a space between them."""
    ids = vocabulary.ids()
    stated: list[str] = vocabulary.get("merges", list[str])
    pairs: list[Any] = [tuple(merge.split(" ")) for merge in stated]
    # The library refuses a merge of tokens that it lacks, and panics if the result is too long.
    if _most_bytes(stated) - 1 <= _most_bytes(list(ids)):
        with contextlib.suppress(Exception):  # It raises nothing narrower.
            return models.BPE(ids, pairs, **options)
    # The converter respells some added tokens, but not their merges, which then never apply.
    usable = [
        pair
        for pair in pairs
        if len(pair) == 2 and all(part in ids for part in (*pair, "".join(pair)))
    ]
    return models.BPE(ids, usable, **options)


def _most_bytes(texts: list[str]) -> int:
    return max(map(len, map(str.encode, texts)), default=0)


def _sentencepiece(vocabulary: Vocabulary) -> Built:
    """SentencePiece's BPE has no merges. It joins the neighbours that make the best token."""
    ids = vocabulary.ids()
    merges = [
        (token[:cut], token[cut:])
        for token in _best_first(vocabulary)
        if len(token) <= _LONGEST_PIECE
        for cut in range(len(token) - 1, 0, -1)
        if token[cut:] in ids and token[:cut] in ids
    ]
    named_ids = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
    unknown = vocabulary.named_ids(named_ids).get("unk_token")
    options = {} if unknown is None else {"unk_token": vocabulary.tokens[unknown]}
    backend = Tokenizer(models.BPE(ids, merges, byte_fallback=True, fuse_unk=True, **options))
    has_prefix = vocabulary.get("add_space_prefix", bool, True)
    # As in llama.cpp, the text after each added token gets the prefix too.
    prefix = [normalizers.Prepend(SPACE)] if has_prefix else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    backend.decoder = _spaced_decoder(has_prefix=has_prefix)
    return Built(backend, named_ids, adds_bos=True)


def _best_first(vocabulary: Vocabulary) -> list[str]:
    """Returns the tokens that a merge may make, in the order in which merges apply.

    Runs of spaces have equal scores, and SentencePiece then joins from the left. Putting longer
    tokens first has the same effect.
    """
    tokens = vocabulary.tokens
    scores = vocabulary.scores()
    if len(set(scores)) == 1:
        # The file was made from a tokenizer.json, whose merges are lost. They followed the ids,
        # except that those of spaces came last.
        last = len(tokens)
        scores = [-token if text.strip(SPACE) else -last for token, text in enumerate(tokens)]
    order = sorted(range(len(tokens)), key=list(map(len, tokens)).__getitem__, reverse=True)
    order.sort(key=scores.__getitem__, reverse=True)
    never_made = set(vocabulary.of_type(TokenType.BYTE, TokenType.UNUSED))
    return [tokens[token] for token in order if token not in never_made]


def _spaced_decoder(*, has_prefix: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if has_prefix else steps)


def _wordpiece(vocabulary: Vocabulary) -> Built:
    """The converter marks the tokens that start a word, where WordPiece marks all others."""
    controls = set(vocabulary.of_type(TokenType.CONTROL, TokenType.UNKNOWN))
    vocabulary.tokens = [
        text[1:] if text.startswith(SPACE) else text if token in controls else f"##{text}"
        for token, text in enumerate(vocabulary.tokens)
    ]
    ids = vocabulary.ids()
    usual = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
    named_ids = {name: ids[text] for name, text in usual.items() if text in ids}
    unknown = vocabulary.named_ids(named_ids).get("unk_token")
    if unknown is None:
        raise StartupError("its tokenizer has no unknown token")
    backend = Tokenizer(models.WordPiece(ids, unk_token=vocabulary.tokens[unknown]))
    # Older files do not say whether the text is lowered, but only a cased vocabulary has capitals.
    lowercase = vocabulary.get("normalizer.lowercase", bool, "A" not in ids)
    strip_accents = vocabulary.get("normalizer.strip_accents", bool, lowercase)
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=strip_accents
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return Built(backend, named_ids)


def _unigram(vocabulary: Vocabulary) -> Built:
    """Of the families that are served, only XLM-RoBERTa has this kind."""
    named_ids = {"bos_token": 0, "pad_token": 1, "eos_token": 2, "unk_token": 3}
    unknown = vocabulary.named_ids(named_ids).get("unk_token")
    if unknown is None:
        raise StartupError("its tokenizer has no unknown token")
    pieces = list(zip(vocabulary.tokens, vocabulary.scores(), strict=True))
    while vocabulary.types.get(len(pieces) - 1) == TokenType.UNUSED:
        pieces.pop()
    backend = Tokenizer(models.Unigram(pieces, unknown))
    composes = vocabulary.get("normalizer.nfc", bool, False)
    steps: list[normalizers.Normalizer] = [normalizers.NFC()] if composes else []
    if table := vocabulary.get("precompiled_charsmap", list[int], []):
        steps.append(normalizers.Precompiled(_checked_charsmap(table)))
    backend.normalizer = normalizers.Sequence(steps)
    # Extra spaces are dropped, though a file that was made from a tokenizer.json says otherwise.
    words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE, "always")]
    backend.pre_tokenizer = pre_tokenizers.Sequence(words)
    backend.decoder = decoders.Metaspace(SPACE, "always")
    return Built(backend, named_ids, adds_bos=True, adds_eos=True)


def _checked_charsmap(table: list[int]) -> bytes:
    """Returns SentencePiece's table for normalising text, which starts with its trie's size."""
    data = bytes(value & 255 for value in table)  # A file may store the bytes as signed.
    if not 0 < int.from_bytes(data[:4], "little") < len(data) - 4:
        raise StartupError("its precompiled_charsmap is cut short")
    return data


_BUILDERS: dict[str, Callable[[Vocabulary], Built]] = {
    "gpt2": _bpe,
    "llama": _sentencepiece,
    "gemma4": _spaced_bpe,
    "bert": _wordpiece,
    "t5": _unigram,
}
