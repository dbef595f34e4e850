"""Finds a GGUF's family among the files in `families/`."""

import contextlib
import importlib
import pkgutil
from collections.abc import Iterator

from stoker.contract.errors import StartupError, short_repr
from stoker.models.gguf import families
from stoker.models.gguf.family import GgufFamily
from stoker.weights.gguf.container import Gguf

# The other things that are published as GGUF files, by `general.type` or by architecture.
_NO_MODELS = {
    "adapter": "is a LoRA adapter for llama.cpp, and not a model",
    "imatrix": "is an importance matrix, and not a model",
    **dict.fromkeys(("mmproj", "clip"), "is a vision tower; name the model's file beside it"),
}


def known_families(likely: str = "") -> Iterator[tuple[str, type[GgufFamily]]]:
    """Files are imported only as they are reached, and those named like `likely` come first."""
    names = [module.name for module in pkgutil.iter_modules(families.__path__)]
    first = sorted(filter(likely.replace("-", "_").startswith, names), key=len, reverse=True)
    for name in dict.fromkeys(first + names):
        yield from importlib.import_module(f"{families.__name__}.{name}").FAMILIES.items()


def find_family(gguf: Gguf) -> GgufFamily:
    for key in ("general.type", "general.architecture"):
        if what := _NO_MODELS.get(gguf.get(key, str, "")):
            raise StartupError(f"it {what}")
    if not gguf.tensors:
        raise StartupError("it has no tensors")
    if any(key.startswith("prism.hadamard.") for key in (*gguf.metadata, *gguf.header.long_values)):
        raise StartupError("its weights are rotated (prism.hadamard), which is not implemented")
    architecture = gguf.get("general.architecture", str)
    for name, family in known_families(architecture):
        if name == architecture:
            return family(gguf)
    known = ", ".join(sorted(name for name, _ in known_families()))
    raise StartupError(
        f"the architecture {short_repr(architecture)} is not supported in a GGUF; "
        f"these are: {known}"
    )


@contextlib.contextmanager
def errors_name(gguf: Gguf) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{gguf.path}: {error}") from None
