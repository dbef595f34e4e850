"""vLLM's import path for `EngineArgs`."""

from stoker.engine.offline.engine_args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
