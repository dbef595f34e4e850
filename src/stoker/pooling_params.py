"""vLLM's import path for the parameters of pooling."""

from stoker.contract.pooling import PoolingParams

__all__ = ["PoolingParams"]
