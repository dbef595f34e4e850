"""vLLM's import path for `AsyncLLM`."""

from stoker.engine.offline.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
