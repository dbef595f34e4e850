"""Reads the fields of config.json that the families with Mamba-2 layers have in common."""

from stoker.contract.errors import StartupError
from stoker.models.fields import Json, read_field

MAMBA = "linear_attention"
ATTENTION = "full_attention"
# The published checkpoints have older names than those that transformers now saves.
_OLDER_LAYER_TYPES = {"mamba": MAMBA, "attention": ATTENTION}


def current_layer_types(layer_types: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(_OLDER_LAYER_TYPES.get(each, each) for each in layer_types)


def read_step_limits(raw: Json, name: str = "time_step_limit") -> tuple[float, float]:
    """Returns the bounds of a scan's steps. `time_step_min` and `time_step_max` are for training.

    Older files have a bare Infinity, and transformers now writes {"__float__": "Infinity"}.
    """
    stated = raw.get(name)
    if stated is None:
        return 0.0, float("inf")
    if isinstance(stated, list):
        stated = [each.get("__float__") if isinstance(each, dict) else each for each in stated]
    low, high = read_field({name: stated}, name, tuple[float, float])
    if not 0 <= low <= high or low == float("inf"):
        raise StartupError(f"{name} must be a range of steps that are not negative")
    return low, high
