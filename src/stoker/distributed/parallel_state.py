"""vLLM's calls that free a deleted model. Stoker's workers hold all of it, and end with `LLM`."""

import gc

__all__ = [
    "cleanup_dist_env_and_memory",
    "destroy_distributed_environment",
    "destroy_model_parallel",
]


def cleanup_dist_env_and_memory(shutdown_ray: bool = False) -> None:
    """Ends the workers of any deleted `LLM` that a reference cycle has kept. Ray is left alone."""
    gc.collect()


def destroy_model_parallel() -> None:
    """Does nothing, since only the workers are in process groups."""


def destroy_distributed_environment() -> None:
    """Does nothing, since only the workers are in process groups."""
