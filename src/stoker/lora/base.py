"""Judges from what an adapter's config says of its base whether it was made for another model.

The name alone proves nothing: an adapter also serves on a copy or a quantisation of its base. But
two families can have the very same shapes, so the base's config is compared if it is at hand.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import read_json, user_path
from stoker.contract.model_files import CONFIG_FILE
from stoker.weights.hub import find_cached


def names_differ(base: str, model: str) -> bool:
    """Returns whether two folders or Hub ids seem to be of different models.

    A folder is often named after its repository, and the Hub's cache has that name further up.
    """
    base_name, model_name = (Path(each).name.lower() for each in (base, model))
    return base_name not in model.lower() and model_name not in base.lower()


def why_another_base(
    base: str, served: dict[str, Any], cache: str | None, roots: Sequence[Path] | None
) -> str | None:
    """Compares the base's family with that of the `served` config, without the network.

    With `roots`, a folder that is under none of them is not read.
    """
    try:
        folder = _find(base, cache, roots)
        own = _family(read_json(folder / CONFIG_FILE)) if folder else ""
    except (StartupError, OSError, ValueError, RuntimeError):
        return None
    served_family = _family(served)
    # A multimodal model's name, and that of its text model, begin with that of the family.
    if own.startswith(served_family) or served_family.startswith(own):
        return None
    return (
        f"it is for another base. {short_repr(base, 200)} has the model_type {short_repr(own)}, "
        f"and this model {short_repr(served_family)}"
    )


def _find(base: str, cache: str | None, roots: Sequence[Path] | None) -> Path | None:
    if not base:
        return None
    config = (user_path(base) / CONFIG_FILE).resolve()
    if (roots is None or any(map(config.is_relative_to, roots))) and config.is_file():
        return user_path(base)
    snapshot = find_cached(base, None, cache)
    return snapshot.folder if snapshot else None


def _family(config: dict[str, Any]) -> str:
    text = config.get("text_config")
    nested = text.get("model_type") if isinstance(text, dict) else None
    return str(nested or config.get("model_type") or "").removesuffix("_text")
