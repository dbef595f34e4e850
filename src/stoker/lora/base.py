"""Judges from what an adapter's config says of its base whether it was made for another model.

The name alone proves nothing: an adapter also serves on a fine-tune or a quantisation of its base.
But two families can have the very same shapes, so the base's config is compared if it is at hand.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import read_json, user_path
from stoker.contract.model_files import CONFIG_FILE
from stoker.weights.hub import find_cached

# A fine-tune or a quantisation keeps these. It may pad the MLP or the vocabulary.
_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads")
# Without these, qwen3_vl_moe_text is of the family qwen3_moe, and qwen2_5_vl of qwen2.
_MULTIMODAL_MARKS = re.compile(r"(_5)?_vl|_text$")


def names_differ(base: str, model: str) -> bool:
    """Returns whether two folders or Hub ids seem to be of different models.

    A folder is often named after its repository, and the Hub's cache has that name further up.
    """
    base_name, model_name = (Path(each).name.lower() for each in (base, model))
    return base_name not in model.lower() and model_name not in base.lower()


def why_another_base(
    base: str, served: dict[str, Any], cache: str | None, roots: Sequence[Path] | None = None
) -> str | None:
    """Compares the base's family and sizes with the `served` config's, without the network.

    With `roots`, a folder that is under none of them is not read.
    """
    try:
        folder = _find(base, cache, roots)
        own = _traits(read_json(folder / CONFIG_FILE)) if folder else {}
    except (StartupError, OSError, ValueError, RuntimeError):
        return None
    # A GGUF does not say which of several families it was converted from.
    if own.get("model_type") in _text_fields(served).get("other_model_types", ()):
        del own["model_type"]
    for name, value in _traits(served).items():
        if own.get(name, value) != value:
            return (
                f"it is for another base. {short_repr(base, 200)} has the {name} "
                f"{short_repr(own[name])}, and this model {short_repr(value)}"
            )
    return None


def _find(base: str, cache: str | None, roots: Sequence[Path] | None) -> Path | None:
    if not base:
        return None
    config = (user_path(base) / CONFIG_FILE).resolve()
    if (roots is None or any(map(config.is_relative_to, roots))) and config.is_file():
        return user_path(base)
    snapshot = find_cached(base, None, cache)
    return snapshot.folder if snapshot else None


def _text_fields(config: dict[str, Any]) -> dict[str, Any]:
    text = config.get("text_config")
    return config | text if isinstance(text, dict) else config


def _traits(config: dict[str, Any]) -> dict[str, Any]:
    """Returns those that the config states of the text model's family and sizes."""
    fields = _text_fields(config)
    traits = {name: fields.get(name) for name in _SIZES}
    family = _MULTIMODAL_MARKS.sub("", str(fields.get("model_type") or ""))
    return {name: value for name, value in ({"model_type": family} | traits).items() if value}
