"""The import path that older versions of vLLM had for `get_tokenizer`."""

from stoker.engine.offline.tokenizer import get_tokenizer

__all__ = ["get_tokenizer"]
