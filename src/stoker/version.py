"""vLLM's import path for the version, which is Stoker's own and not that of any vLLM."""

from stoker.contract.settings import version

__all__ = ["__version__", "__version_tuple__"]

__version__ = version()
__version_tuple__ = tuple(
    int(part) if part.isdecimal() else part for part in __version__.split(".")
)
