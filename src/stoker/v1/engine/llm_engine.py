"""vLLM's import path for `LLMEngine`."""

from stoker.engine.offline.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
