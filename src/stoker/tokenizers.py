"""vLLM's import path for `get_tokenizer`."""

from stoker.engine.offline.tokenizer import TokenizerLike, get_tokenizer

__all__ = ["TokenizerLike", "get_tokenizer"]
