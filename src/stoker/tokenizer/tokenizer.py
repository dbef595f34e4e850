"""A model's tokenizer, as the rest of the server uses it."""

from functools import cached_property
from pathlib import Path

from stoker.contract.errors import RequestError
from stoker.tokenizer.files import empty_tokenizer, load_tokenizer
from stoker.tokenizer.pairs import PairLayout, find_pair_layout
from stoker.tokenizer.token_bytes import ByteSpelling


class Tokenizer:
    """Wraps the tokenizer of a folder or a GGUF file. With no path, the vocabulary is empty."""

    def __init__(self, path: Path | None) -> None:
        loaded = load_tokenizer(path) if path else empty_tokenizer()
        self.config = loaded.config  # tokenizer_config.json
        self.named_tokens = loaded.named_tokens  # `bos_token` and the like
        self._backend = loaded.backend
        self._added = self._backend.get_added_tokens_decoder()
        self.special_ids = {token for token, added in self._added.items() if added.special}
        self._byte_spelling = ByteSpelling(self._backend.decoder)

    @property
    def eos_id(self) -> int | None:
        name = self.named_tokens.get("eos_token")
        return None if name is None else self._backend.token_to_id(name)

    @cached_property
    def longest_token(self) -> int:
        """Returns the most characters in one token, which bounds how few tokens a text can make."""
        return max(map(len, self._backend.get_vocab()))

    @cached_property
    def pair_layout(self) -> PairLayout:
        return find_pair_layout(self._backend)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        (tokens,) = self.encode_batch([text], add_special_tokens=add_special_tokens)
        return tokens

    def encode_batch(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        try:
            for text in texts:
                text.encode()
        except UnicodeEncodeError:
            raise RequestError(
                "The prompt holds an unpaired surrogate, which is not text."
            ) from None
        # Unlike the library's `encode`, its batch form releases the GIL.
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def decode(self, tokens: list[int], *, skip_special_tokens: bool = False) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=skip_special_tokens))

    def token_id(self, piece: str) -> int | None:
        """Returns the id of the token that the vocabulary spells like this, if it has one."""
        token: int | None = self._backend.token_to_id(piece)
        return token

    def piece(self, token: int) -> str:
        """Returns the vocabulary's own spelling of a token, such as "Ġthe".

        A model may have more logits than the tokenizer has tokens, and those give "".
        """
        return self._backend.id_to_token(token) or ""

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that the token adds in the middle of a text."""
        piece = self.piece(token)
        if token in self._added:
            return piece.encode()
        if (spelt := self._byte_spelling.bytes_of(piece)) is not None:
            return spelt
        # Decoders trim the space that starts a text, so this takes the token's second appearance.
        once = self.decode([token])
        twice = self.decode([token, token])
        return twice[len(once) :].encode()

    def token_text(self, token: int) -> str:
        """Returns a token's label in logprobs. Part of a character is spelt as OpenAI spells it."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
