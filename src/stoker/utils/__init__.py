"""The helpers that scripts import from vLLM's `utils`."""

import uuid

from stoker.args.parser import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser", "random_uuid"]


def random_uuid() -> str:
    """Returns a new id for a request."""
    return uuid.uuid4().hex
