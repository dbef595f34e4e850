"""Reads tokenizer.json and the files beside it into a tokenizer that gives transformers' ids."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import tokenizers

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import read_json, read_text
from stoker.contract.model_files import (
    CONFIG_FILE,
    TIKTOKEN_FILE,
    TOKENIZER_FILE,
    WORDPIECE_FILE,
    find_tokenizer_file,
)
from stoker.tokenizer.classes import apply_class
from stoker.tokenizer.tiktoken import read_tiktoken, reserved_tokens
from stoker.tokenizer.wordpiece import read_wordpiece

# transformers adds the named tokens that a vocabulary lacks in this order, and then any others.
USUAL_TOKEN_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]

log = logging.getLogger("stoker")


class LoadedTokenizer(NamedTuple):
    backend: tokenizers.Tokenizer
    config: dict[str, Any]  # tokenizer_config.json
    named_tokens: dict[str, str]  # `bos_token` and the like, which templates may use


class _AddedToken(msgspec.Struct):
    """An added token as the JSON files describe it."""

    content: str
    special: bool = False
    normalized: bool | None = None  # None leaves the library's default: true unless it is special
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False

    def to_backend(self) -> tokenizers.AddedToken:
        fields = msgspec.structs.asdict(self)
        if self.normalized is None:
            del fields["normalized"]
        return tokenizers.AddedToken(**fields)


def empty_tokenizer() -> LoadedTokenizer:
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    return LoadedTokenizer(backend, config={}, named_tokens={})


def load_tokenizer(path: Path) -> LoadedTokenizer:
    """Reads a folder or a GGUF file. Raises `StartupError` if one of the files is malformed."""
    loaded = _read_gguf(path) if path.is_file() else _read_folder(path)
    # The library's cache of words saves a sixth of the time, but takes about 10 MiB in each thread.
    if resize_cache := getattr(loaded.backend.model, "_resize_cache", None):
        resize_cache(0)
    return loaded


def _read_gguf(path: Path) -> LoadedTokenizer:
    from stoker.tokenizer.gguf.load import read_tokenizer

    backend, config = read_tokenizer(path)
    named_tokens = {name: config[name] for name in USUAL_TOKEN_NAMES if name in config}
    return LoadedTokenizer(backend, config, named_tokens)


def _read_folder(folder: Path) -> LoadedTokenizer:
    path = find_tokenizer_file(folder) or folder / TOKENIZER_FILE
    config = read_json(folder / "tokenizer_config.json", optional=True)
    readers = {TIKTOKEN_FILE: _read_tiktoken_file, WORDPIECE_FILE: read_wordpiece}
    backend = readers.get(path.name, _read_tokenizer_file)(path, config)
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))
    if config.get("sanitize_control_tokens"):
        log.warning(
            "tokenizer_config.json asks for sanitize_control_tokens, which is not implemented: as "
            "in vLLM, a special token that a message spells is that token."
        )
    try:
        return LoadedTokenizer(backend, config, named_tokens=_add_tokens(backend, folder, config))
    except msgspec.ValidationError as error:
        raise StartupError(f"the added tokens of the tokenizer in {folder}: {error}") from None


def _read_tokenizer_file(path: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"{path} is not a valid tokenizer: {error}") from None
    return apply_class(backend, config, read_json(path.parent / CONFIG_FILE, optional=True))


def _read_tiktoken_file(path: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    """The file has no added tokens, so each gets the id that `added_tokens_decoder` states."""
    backend = read_tiktoken(path, config)
    added = _read_added_tokens_decoder(path.parent, config)
    listed = {token_id: token.content for token_id, token in added.items()}
    for token_id, content in reserved_tokens(path, backend.get_vocab_size(), listed).items():
        added[token_id] = _AddedToken(content, special=True)
    backend.add_tokens([added[token_id].to_backend() for token_id in sorted(added)])
    for token_id, content in listed.items():
        if backend.token_to_id(content) != token_id:
            raise StartupError(f"the added token {short_repr(content)} cannot follow {path}'s own")
    return backend


def _add_tokens(
    backend: tokenizers.Tokenizer, folder: Path, config: dict[str, Any]
) -> dict[str, str]:
    """Adds the tokens that only the files beside tokenizer.json list. Returns the named ones.

    Two legacy files, special_tokens_map.json and added_tokens.json, count only if
    tokenizer_config.json has no `added_tokens_decoder`. They then override that file.
    """
    is_legacy = "added_tokens_decoder" not in config
    named, unnamed = _special_tokens(config, _read_legacy_map(folder, config))
    special = [*named.values(), *unnamed]
    existing = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    if is_legacy:
        special_contents = {token.content for token in special}
        added_ids = read_json(folder / "added_tokens.json", optional=True)
        listed = {
            token_id: _AddedToken(content, special=content in special_contents)
            for content, token_id in msgspec.convert(added_ids, dict[str, int]).items()
            if content not in existing
        }
    else:
        listed = _read_added_tokens_decoder(folder, config)

    named_contents = {token.content for token in named.values()}
    for token in listed.values():
        if token.content in named_contents and not token.special:
            # A named token is always special, but keeps the default of an ordinary one here.
            token.normalized = token.normalized is not False
            token.special = True

    # A token that exists already keeps its id, and takes the flags that are listed.
    wanted = [listed[token_id].to_backend() for token_id in sorted(listed)]
    to_add = [token for token in wanted if _flags(token) != _flags(existing.get(token.content))]
    present = existing.keys() | {token.content for token in wanted}
    missing = {token.content: token for token in special if token.content not in present}
    to_add += [token.to_backend() for token in missing.values()]
    if to_add:
        backend.add_tokens(to_add)
    return {name: token.content for name, token in named.items()}


def _read_added_tokens_decoder(folder: Path, config: dict[str, Any]) -> dict[int, _AddedToken]:
    try:
        entries = config.get("added_tokens_decoder") or {}
        return msgspec.convert(entries, dict[int, _AddedToken], str_keys=True)
    except msgspec.ValidationError as error:
        path = folder / "tokenizer_config.json"
        raise StartupError(f"{path}: added_tokens_decoder: {error}") from None


def unnamed_special_tokens(folder: Path, config: dict[str, Any]) -> list[str]:
    """Returns the special tokens that the files list beside those such as `eos_token`."""
    _, unnamed = _special_tokens(config, _read_legacy_map(folder, config))
    return [token.content for token in unnamed]


def _read_legacy_map(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    if "added_tokens_decoder" in config:
        return {}
    return read_json(folder / "special_tokens_map.json", optional=True)


def _special_tokens(
    config: dict[str, Any], legacy_map: dict[str, Any]
) -> tuple[dict[str, _AddedToken], list[_AddedToken]]:
    """Returns the special tokens that have names, such as `eos_token`, and those that have none."""
    fields = dict.fromkeys(USUAL_TOKEN_NAMES) | config | legacy_map
    named = {name: value for name, value in fields.items() if name.endswith("_token")}
    unnamed: list[Any] = []
    for source in (config, legacy_map):
        extra = source.get("extra_special_tokens") or source.get("additional_special_tokens")
        if isinstance(extra, dict):
            named |= extra
        elif isinstance(extra, list):
            unnamed += extra
    named_tokens = {name: _read_special_token(value) for name, value in named.items()}
    return (
        {name: token for name, token in named_tokens.items() if token},
        [token for token in map(_read_special_token, unnamed) if token],
    )


def _read_special_token(value: Any) -> _AddedToken | None:
    """Reads a token that is stored as a string or as an object. Anything else counts as unset."""
    fields = value if isinstance(value, dict) else {"content": value}
    if not isinstance(fields.get("content"), str) or not fields["content"]:
        return None
    return msgspec.convert(fields | {"special": True}, _AddedToken)


def _flags(token: tokenizers.AddedToken | None) -> tuple[bool, ...]:
    if token is None:
        return ()
    return token.special, token.normalized, token.single_word, token.lstrip, token.rstrip
