"""vLLM's import path for the older name of `AsyncLLM`."""

from stoker.engine.offline.async_llm import AsyncLLM

__all__ = ["AsyncLLMEngine"]

AsyncLLMEngine = AsyncLLM
