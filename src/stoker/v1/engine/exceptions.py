"""vLLM's import path for the error of an engine that has stopped."""

from stoker.contract.errors import EngineError

__all__ = ["EngineDeadError"]

EngineDeadError = EngineError
