"""Reads the bytes that a vocabulary's own spelling of a token stands for.

Grammars, logprobs and the detokenizer need a token's bytes, since a token may be only part of a
character. The `tokenizers` library decodes only to text, where such a part becomes U+FFFD.
llguidance can derive the bytes, but it parses tokenizer.json again and builds a trie of the whole
vocabulary to do so, which would slow every start.
"""

import re

from tokenizers.decoders import Decoder
from tokenizers.pre_tokenizers import ByteLevel

_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class ByteSpelling:
    """The ways in which one tokenizer spells bytes, found by having its decoder decode an "é"."""

    def __init__(self, decoder: Decoder | None) -> None:
        self._is_byte_level = _decodes_e_acute(decoder, ["Ã©"])
        self._has_byte_fallback = _decodes_e_acute(decoder, ["<0xC3>", "<0xA9>"])

    def bytes_of(self, piece: str) -> bytes | None:
        """Returns the bytes that a piece spells, or None if it is ordinary text."""
        if self._is_byte_level and all(char in _BYTE_OF_CHARACTER for char in piece):
            return bytes(map(_BYTE_OF_CHARACTER.__getitem__, piece))
        if self._has_byte_fallback and (match := _BYTE_FALLBACK_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return None


def spell_bytes(data: bytes) -> str:
    """Returns byte-level BPE's spelling of these bytes."""
    return data.decode("latin-1").translate(_CHARACTER_OF_BYTE)


def _decodes_e_acute(decoder: Decoder | None, pieces: list[str]) -> bool:
    return decoder is not None and "é" in decoder.decode(pieces)


def _byte_level_table() -> dict[str, int]:
    """Maps each character of byte-level BPE to its byte.

    A printable byte is spelt as itself. The others take the characters from U+0100 up, in order.
    """
    alphabet = sorted(ByteLevel.alphabet())
    printable = [ord(char) for char in alphabet if ord(char) < 256]
    unprintable = sorted(set(range(256)) - set(printable))
    return dict(zip(alphabet, printable + unprintable, strict=True))


_BYTE_OF_CHARACTER = _byte_level_table()
_CHARACTER_OF_BYTE = {byte: char for char, byte in _BYTE_OF_CHARACTER.items()}
