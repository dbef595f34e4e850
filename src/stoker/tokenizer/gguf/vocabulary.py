"""A GGUF file's tokens and their types, and the ones that have names such as `eos_token`."""

import logging
import re
from enum import IntEnum
from typing import Any

from stoker.contract.errors import StartupError
from stoker.weights.gguf.container import Gguf

SPACE = "\u2581"  # SentencePiece's spelling of a space

_KEY_OF_NAME = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",  # The format spells it so.
    "pad_token": "padding_token_id",
    "cls_token": "cls_token_id",
    "mask_token": "mask_token_id",
}
# The converter fills the vocabulary up to the embedding's size with these, under various types.
_FILLER = re.compile(r"\[PAD\d+\]")

log = logging.getLogger("stoker")


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # a special token
    USER_DEFINED = 4  # an added token that is not special
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    def __init__(self, gguf: Gguf) -> None:
        self.gguf = gguf
        self.tokens: list[str] = self.get("tokens", list[str])
        types = self._per_token("token_type", int)
        normal = int(TokenType.NORMAL)
        # The types of the few tokens that are not ordinary, by their ids.
        self.types = {token: kind for token, kind in enumerate(types) if kind != normal}
        for token in self.types:
            if not self.tokens[token] or _FILLER.fullmatch(self.tokens[token]):
                self.types[token] = TokenType.UNUSED

    def get(self, key: str, kind: Any, *default: Any) -> Any:
        return self.gguf.get(f"tokenizer.ggml.{key}", kind, *default)

    def of_type(self, *kinds: TokenType) -> list[int]:
        return [token for token, kind in self.types.items() if kind in kinds]

    def scores(self) -> list[float]:
        return self._per_token("scores", float) or [0.0] * len(self.tokens)

    def ids(self) -> dict[str, int]:
        """Returns the id of each spelling. Unused tokens are left out, and so have no text."""
        unused = set(self.of_type(TokenType.UNUSED))
        ids = {text: token for token, text in enumerate(self.tokens) if token not in unused}
        if num_lost := len(self.tokens) - len(unused) - len(ids):
            log.warning(
                "In %s, %d of the tokens repeat another's spelling or are not UTF-8, and will be "
                "missing from replies. Name the original model with --tokenizer.",
                self.gguf.path,
                num_lost,
            )
        return ids

    def named_ids(self, defaults: dict[str, int]) -> dict[str, int]:
        """Returns the ids of `bos_token` and the like. As in llama.cpp, a bad id is passed over."""
        stated = {name: self.get(key, int, -1) for name, key in _KEY_OF_NAME.items()}
        return {
            name: token
            for source in (defaults, stated)
            for name, token in source.items()
            if 0 <= token < len(self.tokens) and self.types.get(token) != TokenType.UNUSED
        }

    def _per_token(self, key: str, kind: type) -> list[Any]:
        """Returns a value for each token, or none at all if the file lacks the key."""
        values: list[Any] = self.get(key, list[kind], [])  # type: ignore[valid-type]
        if 0 < len(values) < len(self.tokens):
            raise StartupError(
                f"tokenizer.ggml.{key} has {len(values)} entries for {len(self.tokens)} tokens"
            )
        return values[: len(self.tokens)]
