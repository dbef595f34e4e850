"""Reads a GGUF file's tokenizer, which gives llama.cpp's ids, and its chat templates."""

import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from stoker.contract.errors import StartupError
from stoker.tokenizer.gguf.ends import turn_ends
from stoker.tokenizer.gguf.kinds import Built, build
from stoker.tokenizer.gguf.vocabulary import TokenType, Vocabulary
from stoker.weights.gguf.container import Gguf, open_gguf

_TEMPLATE_KEY = "tokenizer.chat_template"
# These are special tokens of Gemma 4's, which the converter stores as plain added ones.
_GEMMA4_MARKERS = frozenset(
    [
        *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
        *("<|tool_response>", "<tool_response|>", '<|"|>'),
    ]
)


def read_tokenizer(path: Path) -> tuple[Tokenizer, dict[str, Any]]:
    """Returns the tokenizer, and what a tokenizer_config.json would state beside it."""
    gguf = open_gguf(path)
    try:
        model = gguf.get("tokenizer.ggml.model", str, "none")
        if model in ("none", "no_vocab") or not gguf.length("tokenizer.ggml.tokens"):
            raise StartupError("it holds no tokenizer")
        with _without_garbage_collection():
            return _read(Vocabulary(gguf), model)
    except Exception as error:  # The library raises nothing narrower.
        raise StartupError(f"{path}: {error}; name the original model with --tokenizer") from None


def read_templates(gguf: Gguf) -> dict[str, str]:
    """Returns the chat templates by name."""
    # Tools that edit a file's metadata do not keep the list in `tokenizer.chat_templates` whole.
    prefix = f"{_TEMPLATE_KEY}."
    named = [key for key in (*gguf.metadata, *gguf.header.long_values) if key.startswith(prefix)]
    keys = {"default": _TEMPLATE_KEY} | {key.removeprefix(prefix): key for key in named}
    sources = {name: gguf.get(key, str, "").removeprefix("\ufeff") for name, key in keys.items()}
    # A source without Jinja's braces is only the name of a format that is built into llama.cpp.
    return {name: source for name, source in sources.items() if "{" in source}


def _read(vocabulary: Vocabulary, model: str) -> tuple[Tokenizer, dict[str, Any]]:
    built = build(vocabulary, model)
    named_ids = vocabulary.named_ids(built.named_ids)
    named = {name: vocabulary.tokens[token] for name, token in named_ids.items()}
    added = _added_tokens(vocabulary, built.backend, model, named_ids)
    built.backend.add_tokens(added)

    before, between, after = _surrounding_tokens(vocabulary, built, model, named_ids)
    second = ":1" if model == "bert" else ""  # the token type of a pair's second text
    built.backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *between, *(name + second for name in ["$B", *after])],
        special_tokens=[
            {"id": name, "ids": [named_ids[name]], "tokens": [named[name]]}
            for name in {*before, *between, *after}
        ],
    )
    templates = read_templates(vocabulary.gguf)
    if before == ["bos_token"]:
        templates = {name: _with_bos(each, named["bos_token"]) for name, each in templates.items()}
    unnamed = [
        each.content for each in added if each.special and each.content not in named.values()
    ]
    config = named | {"extra_special_tokens": unnamed, "chat_template": templates or None}
    return built.backend, config


def _added_tokens(
    vocabulary: Vocabulary, backend: Tokenizer, model: str, named_ids: dict[str, int]
) -> list[AddedToken]:
    """Returns the tokens that are found in a text before it is cut into words."""
    special = {*vocabulary.of_type(TokenType.CONTROL, TokenType.UNKNOWN)}
    special |= turn_ends(backend.token_to_id)
    # A file of random weights, or an early one, may state no types at all.
    if not vocabulary.types:
        special.update(named_ids.values())
    # The file does not say which tokens swallow the spaces beside them. Phi-3's markers do.
    is_phi3 = model == "llama" and vocabulary.gguf.get("general.architecture", str, "") == "phi3"
    added = []
    for token in sorted(special.union(vocabulary.of_type(TokenType.USER_DEFINED))):
        text = vocabulary.tokens[token]
        added.append(
            AddedToken(
                text,
                special=token in special or (model == "gemma4" and text in _GEMMA4_MARKERS),
                normalized=False,
                lstrip=model in ("gpt2", "t5") and token == named_ids.get("mask_token"),
                rstrip=is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
        )
    return added


def _surrounding_tokens(
    vocabulary: Vocabulary, built: Built, model: str, named_ids: dict[str, int]
) -> tuple[list[str], list[str], list[str]]:
    """Returns the names of the tokens before a text, before a pair's second one, and after each."""

    def first_of(*names: str) -> list[str]:
        return [name for name in names if name in named_ids][:1]

    if model == "bert":
        return first_of("cls_token", "bos_token"), [], first_of("sep_token", "eos_token")
    # Gemma 4 needs its BOS, though the first files that were published say otherwise.
    adds_bos = model == "gemma4" or vocabulary.get("add_bos_token", bool, built.adds_bos)
    before = first_of("bos_token", "cls_token") if adds_bos else []
    if not vocabulary.get("add_eos_token", bool, built.adds_eos):
        return before, before, []
    # RoBERTa has two separators between a pair's texts, where ModernBERT has one.
    is_roberta = vocabulary.gguf.get("general.architecture", str, "") == "bert"
    between = first_of("sep_token", "eos_token") if is_roberta else []
    return before, between, first_of("eos_token", "sep_token")


def _with_bos(template: str, bos: str) -> str:
    """llama.cpp starts every chat with the BOS, so some publishers take it out of the template."""
    return template if "bos_token" in template or bos in template else "{{ bos_token }}" + template


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Half a million merges would start many collections, though they are part of no cycle."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
