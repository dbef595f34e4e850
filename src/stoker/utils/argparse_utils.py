"""vLLM's import path for its parser of command lines."""

from stoker.args.parser import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
