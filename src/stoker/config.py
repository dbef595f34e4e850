"""vLLM's import path for configs, of which Stoker takes most as dicts."""

from stoker.contract.pooling import PoolerConfig
from stoker.engine.offline.model_config import ModelConfig

__all__ = ["ModelConfig", "PoolerConfig"]
