"""Gives a tokenizer the form that it has in a GGUF's metadata."""

import json

from support.gguf.writing import write_gguf

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def tokenizer_keys(**fields):
    return {f"tokenizer.ggml.{name}": value for name, value in fields.items() if value is not None}


def described(tokenizer, size=0):
    """Returns the tokens, their types and any merges. Fillers bring them up to `size`."""
    added = tokenizer.get_added_tokens_decoder()
    tokens = list(map(tokenizer.id_to_token, range(tokenizer.get_vocab_size())))
    types = [NORMAL] * len(tokens) + [UNUSED] * (size - len(tokens))
    tokens += [f"[PAD{token}]" for token in range(len(tokens), size)]
    for token, each in added.items():
        types[token] = CONTROL if each.special else USER_DEFINED
    merges = json.loads(tokenizer.to_str())["model"].get("merges")
    # The format has no empty arrays, so a vocabulary of bytes gets a merge that makes no token.
    merges = merges if merges is None else [" ".join(pair) for pair in merges] or ["a b"]
    return {"tokens": tokens, "token_type": types, "merges": merges}


def write_vocabulary(path, fields, architecture="llama", metadata=()):
    """`fields` are the keys under `tokenizer.ggml`, and `metadata` any others."""
    return write_gguf(path, architecture, tokenizer_keys(**fields) | dict(metadata), {})
