"""Trains small tokenizers on prose, for tests of long texts."""

import tokenizers

from stoker.tokenizer.tokenizer import Tokenizer
from support.files import PROSE_FILE

PROSE = PROSE_FILE.read_text()
UNITS = ["a", " ", "\n", " \n", "7", "=", "字", "🙂", "<s>", "e\u0301", "ab"]
SPLIT = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def train_tokenizer(folder, kind):
    """Saves a tokenizer that puts a token on each side of a text, and returns the folder."""
    made, steps = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
    if kind == "bytes":
        words = steps.Split(tokenizers.Regex(SPLIT), "isolated")
        made.pre_tokenizer = steps.Sequence([words, steps.ByteLevel(False, use_regex=False)])
        made.decoder, alphabet = tokenizers.decoders.ByteLevel(), steps.ByteLevel.alphabet()
    else:
        made.pre_tokenizer = steps.Metaspace(prepend_scheme="first", split=False)
        made.decoder, alphabet = tokenizers.decoders.Metaspace(prepend_scheme="first"), []
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=700, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet
    )
    made.train_from_iterator([*PROSE.splitlines(), *[unit * 16 for unit in UNITS] * 30], trainer)
    made.add_tokens(["=" * 80])
    made.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    made.save(str(folder / "tokenizer.json"))
    return folder


def watched_tokenizer(folder):
    """A tokenizer, and the length of each text that it has been given."""
    tokenizer, lengths = Tokenizer(folder), []
    encode = tokenizer.encode
    tokenizer.encode = lambda text, **options: lengths.append(len(text)) or encode(text, **options)
    return tokenizer, lengths
