"""A model's tokenizer.json, and the bytes that each token stands for."""

import json
import re
from functools import cached_property
from pathlib import Path

from stoker.contract.errors import RequestError
from stoker.tokenizer.files import empty_tokenizer, load_tokenizer

# Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 upwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    def __init__(self, folder: Path | None) -> None:
        """With no folder, the vocabulary is empty."""
        loaded = load_tokenizer(folder) if folder else empty_tokenizer()
        self._backend, self.config, self.named_tokens = loaded
        self._added = self._backend.get_added_tokens_decoder()
        self.special_ids = {token for token, added in self._added.items() if added.special}
        decoder = self._backend.decoder
        steps = json.loads(decoder.__getstate__()) if decoder else {}
        kinds = {step.get("type") for step in steps.get("decoders", [steps])}
        self._byte_level, self._byte_fallback = "ByteLevel" in kinds, "ByteFallback" in kinds

    @property
    def eos_id(self) -> int | None:
        name = self.named_tokens.get("eos_token")
        return None if name is None else self._backend.token_to_id(name)

    @cached_property
    def longest_token(self) -> int:
        """In characters, so a text of n characters makes at least n / this many tokens."""
        return max(map(len, self._backend.get_vocab()))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError(
                "The prompt holds an unpaired surrogate, which is not text."
            ) from None
        # Unlike `encode`, the batch form lets other threads run meanwhile.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, tokens: list[int], *, skip_special_tokens: bool = False) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=skip_special_tokens))

    def piece(self, token: int) -> str:
        """The vocabulary's own spelling. A model may have more logits than there are pieces."""
        return self._backend.id_to_token(token) or ""

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text that it does not begin."""
        piece = self.piece(token)
        if token in self._added:
            return piece.encode()
        if self._byte_level and all(char in _BYTE_OF for char in piece):
            return bytes(map(_BYTE_OF.__getitem__, piece))
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        # Decoders trim the space that starts a text, so take the token's second appearance.
        return self.decode([token, token])[len(self.decode([token])) :].encode()

    def token_text(self, token: int) -> str:
        """A token's label in logprobs. Part of a character is spelt as OpenAI spells it."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
