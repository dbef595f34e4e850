"""Lays `--hf-overrides` and `--rope-scaling` over config.json, so that each takes effect.

A config can state one setting in several places, and a plain merge would leave the file's own value
in the place that is read first.
"""

from collections.abc import Mapping

from stoker.contract.settings import merged
from stoker.models.fields import Json, without_nulls

FULL_ATTENTION = "full_attention"  # in `layer_types`, a layer that sees the whole context

# These describe a whole multimodal model. Any other top-level override is its language model's too.
_OUTER_FIELDS = ("architectures", "model_type", "text_config", "vision_config")
ROPE_OBJECTS = ("rope_parameters", "rope_scaling")  # the newer name, and the older
# These may stand inside a RoPE object or beside it.
_ROPE_FIELDS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
# These belong to the model and not to its scaling, so they outlast a change of scaling.
_UNSCALED_FIELDS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
# In config.json these are three spellings of the number of routed experts. transformers maps each
# to the one that a family uses, so a file may hold several, and an override must change them all.
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")

# An object in config.json that restates top-level fields, as in `Architecture.restated_fields`.
Restated = Mapping[str, Mapping[str, str]]


def overridden(config: Json, overrides: Json, restated: Restated) -> Json:
    """Returns the whole config.json with the overrides applied."""
    text = config.get("text_config")
    text_overrides = overrides.get("text_config", {})
    if not isinstance(text or {}, dict) or not isinstance(text_overrides, dict):
        return _apply(config, overrides, restated)
    if not text:  # A text-only export takes the overrides that were written for its source.
        outer = {name: value for name, value in overrides.items() if name != "text_config"}
        return _apply(_apply(config, outer, restated), text_overrides, restated)
    passed_down = {name: value for name, value in overrides.items() if name not in _OUTER_FIELDS}
    text = _apply(_apply(text, passed_down, restated), text_overrides, restated)
    return _apply(config, overrides, restated) | {"text_config": text}


def _apply(config: Json, overrides: Json, restated: Restated) -> Json:
    """Applies overrides to the object that holds a language model's fields."""
    result: Json = merged(config, overrides)
    if any(name in overrides for name in (*ROPE_OBJECTS, *_ROPE_FIELDS)):
        result |= _rope(config, overrides)
    for name in _EXPERT_COUNTS:
        if name in overrides:
            result |= {alias: overrides[name] for alias in _EXPERT_COUNTS if alias in result}
    for name, inner_names in restated.items():
        if isinstance(result.get(name), dict):
            changed = inner_names.keys() & overrides.keys()
            result[name] = result[name] | {inner_names[each]: overrides[each] for each in changed}
    return result


def _rope(config: Json, overrides: Json) -> Json:
    """Returns all RoPE settings as `rope_parameters`, and null for every other place for them."""
    objects = [each.get(name) for each in (config, overrides) for name in ROPE_OBJECTS]
    if not all(each is None or isinstance(each, dict) for each in objects):
        return {}  # Reading the config refuses this.
    config, by_type = split_rope_by_layer_type(config)
    overrides, changes_by_type = split_rope_by_layer_type(overrides)
    # A share that names no type of layer holds for all of them, so it has to stay where it is.
    shared = {"partial_rotary_factor": rope_parameters(config).get("partial_rotary_factor")}
    is_keyed = FULL_ATTENTION in by_type
    if is_keyed:  # An override that names no type of layer is for this one.
        config = with_rope_parameters(config, by_type.pop(FULL_ATTENTION))
    rope = rope_parameters(config)
    stated = [overrides[name] for name in ROPE_OBJECTS if name in overrides]
    changes = {key: value for each in stated for key, value in _typed(each or {}).items()}
    is_removed = bool(stated) and not changes
    if is_removed or changes.get("rope_type") not in (None, rope.get("rope_type", "default")):
        kept = (*_UNSCALED_FIELDS, *(name for name in _ROPE_FIELDS if name in config))
        rope = {name: rope[name] for name in kept if name in rope}
    rope |= {name: overrides[name] for name in _ROPE_FIELDS if name in overrides} | changes
    if is_keyed:
        rope = without_nulls(shared) | {FULL_ATTENTION: rope}
    rope = merged(rope | by_type, changes_by_type)
    return {"rope_parameters": rope} | dict.fromkeys(("rope_scaling", *_ROPE_FIELDS))


def split_rope_by_layer_type(config: Json) -> tuple[Json, dict[str, Json]]:
    """Returns a config without the RoPE settings that it keys by layer type, and those settings."""
    rest = dict(config)
    by_type: dict[str, Json] = {}
    for name in ROPE_OBJECTS:
        stated = config.get(name)
        if not isinstance(stated, dict):
            continue
        keyed = {key: _typed(each) for key, each in stated.items() if isinstance(each, dict)}
        by_type = merged(by_type, keyed)
        rest[name] = {key: each for key, each in stated.items() if key not in keyed}
        if keyed and not rest[name]:
            del rest[name]
    return rest, by_type


def with_rope_parameters(config: Json, settings: Json) -> Json:
    """Returns the config with these settings laid over its `rope_parameters`."""
    stated = config.get("rope_parameters") or {}
    if not isinstance(stated, dict):
        return config  # Reading the config refuses this.
    return config | {"rope_parameters": _typed(stated) | settings}


def rope_parameters(config: Json) -> Json:
    """Returns a config's RoPE settings as one object without nulls, wherever it keeps them.

    Older files have the base at the top level and the rest under `rope_scaling`. Adding
    `rope_scaling` to a newer file must not lose the base that it keeps in `rope_parameters`.
    """
    newer = config.get("rope_parameters") or {}
    scaling = _typed(config.get("rope_scaling") or newer)
    places = [
        {name: newer.get(name) for name in _UNSCALED_FIELDS},
        {name: config.get(name) for name in _ROPE_FIELDS},
        scaling,
        # As in transformers, this one's value at the top level wins.
        {"original_max_position_embeddings": config.get("original_max_position_embeddings")},
    ]
    return {name: value for place in places for name, value in place.items() if value is not None}


def _typed(rope: Json) -> Json:
    """Returns the settings with the older name `type` changed to `rope_type`."""
    rest = {name: value for name, value in rope.items() if name != "type"}
    kind = rope.get("rope_type") or rope.get("type")
    return rest | {"rope_type": kind} if kind else rest
