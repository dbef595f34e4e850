"""Picks one model among the GGUF files of a folder or a repository, which has one for each type."""

import logging
import re
from collections.abc import Collection
from pathlib import PurePosixPath

from stoker.contract.errors import StartupError, short_repr
from stoker.weights.gguf.container import SPLIT_NAME, split_names

# Without a tag, the first of these that exists is taken. llama.cpp has the first two.
PREFERRED_TAGS = (
    *("Q4_K_M", "Q8_0", "MXFP4", "NVFP4", "Q4_K_XL", "Q4_K_S", "Q4_K", "Q4_0", "IQ4_XS", "IQ4_NL"),
    *("Q4_1", "Q5_K_M", "Q5_K_S", "Q5_0", "Q5_1", "Q6_K", "BF16", "F16", "FP16", "F32"),
    *("Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
# These go with a model: its tower, its importance matrix, or a separate head for drafting.
# A name such as model-Q4_K_M-imatrix is a model's, which was quantised with such a matrix.
_COMPANION = re.compile(
    r"mmproj|^imatrix|^(?!.*[-_.]i?q\d).*[-_.]imatrix$|^(mtp|eagle3|dflash|dspark|ple)-", re.I
)
_MOST_NAMES_SHOWN = 30

log = logging.getLogger("stoker")


def model_files(names: Collection[str]) -> list[str]:
    """Returns the first file of each model. A lone file is a model, whatever its name suggests."""
    ggufs = {split_names(name)[0] for name in names if _is_gguf(name)}
    return sorted({name for name in ggufs if not _COMPANION.search(_stem(name))} or ggufs)


def choose(names: Collection[str], tag: str | None, place: str) -> str:
    """Returns the first file of the model that the tag names. `place` is for errors."""
    models = model_files(names)
    if not models:
        raise StartupError(f"{place} has no GGUF file")
    found = matching(names, tag)
    if len(found) == 1:
        if not tag and len(models) > 1:
            log.info("%s has %d GGUF files, and %r is taken.", place, len(models), found[0])
        return found[0]
    if found:
        fault, shown = "has several models", found
    else:
        fault, shown = f"has no GGUF file for {short_repr(tag)}", models
    listed = ", ".join(short_repr(name, 200) for name in shown[:_MOST_NAMES_SHOWN])
    raise StartupError(f"{place} {fault}; put a type or a file after a colon, from {listed}")


def matching(names: Collection[str], tag: str | None) -> list[str]:
    """Returns the models that fit the tag best. A tag is a type such as Q4_K_M, or a file."""
    models = model_files(names)
    if not tag:
        preferred = (_tagged(models, each) for each in PREFERRED_TAGS)
        return next(filter(None, preferred), models)
    if _is_gguf(tag):
        named = [name for name in names if tag in (name, PurePosixPath(name).name)]
        return [split_names(name)[0] for name in ([tag] if tag in named else named)]
    return _tagged(models, tag)


def _tagged(models: list[str], tag: str) -> list[str]:
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9]|_(?!moe))", re.I)

    def misfit(name: str) -> tuple[bool, ...]:
        """Unsloth's UD-Q4_K_M is not the Q4_K_M beside it. Some publish a model split and whole."""
        stem = _stem(name).lower()
        is_split = SPLIT_NAME.fullmatch(name) is not None
        return not stem.endswith(tag.lower()), f"ud-{tag.lower()}" in stem, is_split

    found = [name for name in models if word.search(_stem(name))]
    found = found or [name for name in models if word.search(str(PurePosixPath(name).parent))]
    best = min(map(misfit, found), default=None)
    return [name for name in found if misfit(name) == best]


def _is_gguf(name: str) -> bool:
    """macOS leaves hidden files of the same ending on other file systems."""
    return name.lower().endswith(".gguf") and not PurePosixPath(name).name.startswith(".")


def _stem(name: str) -> str:
    path = PurePosixPath(name)
    split = SPLIT_NAME.fullmatch(path.name)
    return split["stem"] if split else path.stem
