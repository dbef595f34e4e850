"""Reads tokenizer.json and the files beside it into a tokenizer that gives transformers' ids."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import tokenizers

from stoker.contract.errors import StartupError
from stoker.contract.files import read_json, read_text
from stoker.contract.model_files import CONFIG_FILE, TOKENIZER_FILE
from stoker.tokenizer.classes import apply_class

# transformers adds the named tokens that a vocabulary lacks in this order, and then any others.
_USUAL_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]

log = logging.getLogger("stoker")


class LoadedTokenizer(NamedTuple):
    backend: tokenizers.Tokenizer
    config: dict[str, Any]  # tokenizer_config.json
    named_tokens: dict[str, str]  # `bos_token` and the like, which templates may use


class _AddedToken(msgspec.Struct):
    content: str
    special: bool = False
    normalized: bool | None = None  # None: the library's default, which is true unless special
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False

    def make(self) -> tokenizers.AddedToken:
        fields = msgspec.structs.asdict(self)
        return tokenizers.AddedToken(**{k: v for k, v in fields.items() if v is not None})


def empty_tokenizer() -> LoadedTokenizer:
    return LoadedTokenizer(tokenizers.Tokenizer(tokenizers.models.BPE()), {}, {})


def load_tokenizer(folder: Path) -> LoadedTokenizer:
    path = folder / TOKENIZER_FILE
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"{path} is not a valid tokenizer: {error}") from None
    config = read_json(folder / "tokenizer_config.json", optional=True)
    backend = apply_class(backend, config, read_json(folder / CONFIG_FILE, optional=True))
    backend.no_truncation()
    backend.no_padding()
    # The library caches words to save a sixth of the time, at about 10 MiB for each thread.
    if resize_cache := getattr(backend.model, "_resize_cache", None):
        resize_cache(0)
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))
    if config.get("sanitize_control_tokens"):
        log.warning(
            "tokenizer_config.json asks for sanitize_control_tokens, which is not implemented: as "
            "in vLLM, a special token that a message spells is that token."
        )
    try:
        return LoadedTokenizer(backend, config, _add_tokens(backend, folder, config))
    except msgspec.ValidationError as error:
        raise StartupError(f"the added tokens of the tokenizer in {folder}: {error}") from None


def _add_tokens(
    backend: tokenizers.Tokenizer, folder: Path, config: dict[str, Any]
) -> dict[str, str]:
    """Adds the tokens that only the files beside tokenizer.json list. Returns the named ones."""
    is_older = "added_tokens_decoder" not in config
    # Two older files count only where tokenizer_config.json has no such list, and then they win.
    older = read_json(folder / "special_tokens_map.json", optional=True) if is_older else {}
    named, unnamed = _special_tokens(config, older)
    special = [*named.values(), *unnamed]
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    if is_older:
        contents = {token.content for token in special}
        ids = msgspec.convert(
            read_json(folder / "added_tokens.json", optional=True), dict[str, int]
        )
        listed = {
            n: _AddedToken(text, text in contents) for text, n in ids.items() if text not in known
        }
    else:
        listed = _listed_tokens(folder, config)
    names = {token.content for token in named.values()}
    for token in listed.values():
        if token.content in names and not token.special:
            token.normalized = token.normalized is not False
            token.special = True
    # A token that is there already keeps its id, and takes the flags that are listed.
    wanted = [listed[token_id].make() for token_id in sorted(listed)]
    changed = [token for token in wanted if _flags(token) != _flags(known.get(token.content))]
    present = known.keys() | {token.content for token in wanted}
    missing = {token.content: token for token in special if token.content not in present}
    if added := changed + [token.make() for token in missing.values()]:
        backend.add_tokens(added)
    return {name: token.content for name, token in named.items()}


def _listed_tokens(folder: Path, config: dict[str, Any]) -> dict[int, _AddedToken]:
    try:
        stated = config["added_tokens_decoder"] or {}
        return msgspec.convert(stated, dict[int, _AddedToken], str_keys=True)
    except msgspec.ValidationError as error:
        path = folder / "tokenizer_config.json"
        raise StartupError(f"{path}: added_tokens_decoder: {error}") from None


def _special_tokens(
    config: dict[str, Any], older: dict[str, Any]
) -> tuple[dict[str, _AddedToken], list[_AddedToken]]:
    """Those with names, and the rest. `extra_special_tokens` may be a list or a mapping."""
    stated = dict.fromkeys(_USUAL_NAMES) | config | older
    named = {name: value for name, value in stated.items() if name.endswith("_token")}
    unnamed: list[Any] = []
    for fields in (config, older):
        extra = fields.get("extra_special_tokens") or fields.get("additional_special_tokens")
        if isinstance(extra, dict):
            named |= extra
        elif isinstance(extra, list):
            unnamed += extra
    tokens = {name: _special_token(value) for name, value in named.items()}
    return (
        {name: token for name, token in tokens.items() if token},
        [token for token in map(_special_token, unnamed) if token],
    )


def _special_token(stated: Any) -> _AddedToken | None:
    """It is stored as a string or as an object. Anything else counts as unset."""
    fields = stated if isinstance(stated, dict) else {"content": stated}
    if not isinstance(fields.get("content"), str) or not fields["content"]:
        return None
    return msgspec.convert(fields | {"special": True}, _AddedToken)


def _flags(token: tokenizers.AddedToken | None) -> tuple[bool, ...]:
    if token is None:
        return ()
    return token.special, token.normalized, token.single_word, token.lstrip, token.rstrip
