"""vLLM's import path for `LLM`."""

from stoker.engine.offline.llm import LLM

__all__ = ["LLM"]
