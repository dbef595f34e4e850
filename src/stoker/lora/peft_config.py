"""Reads PEFT's `adapter_config.json`, and refuses each field that cannot be served faithfully."""

import re
from pathlib import Path
from typing import Any

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import read_json
from stoker.contract.lora import ADAPTER_CONFIG_FILE, AdapterConfig

# Each of these changes the model's answers whenever it is set, in a way that is not implemented.
_UNSUPPORTED = {
    "lora_bias": "an adapter cannot add a bias",
    "alora_invocation_tokens": "an adapter applies to all of a prompt",
    "layer_replication": "an adapter cannot add layers",
    "trainable_token_indices": "an adapter cannot replace rows of the embedding",
}
# PEFT turns on each variant of LoRA by a field named `use_*` or `*_config`. So any such field that
# is set is refused, even one from a later PEFT, unless it is known here.
_VARIANT_FIELD = re.compile(r"use_.*|.*_config")
_IMPLEMENTED_VARIANTS = ("use_rslora", "use_dora")
_TRAINING_ONLY = (
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_config",
    "runtime_config",
)
# The other ways to initialise an adapter, such as PiSSA, also change the weights of its base.
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
CLASSIFIERS = ("classifier", "score")  # PEFT lists both in `modules_to_save`, whichever exists.
_HEAD_MODULES = (*CLASSIFIERS, "pre_classifier", "pooler", "head")


def read_peft_config(folder: Path) -> tuple[AdapterConfig, dict[str, Any]]:
    """Returns the checked config, and all of the file's fields that are not null."""
    stored = read_json(folder / ADAPTER_CONFIG_FILE)
    fields = {name: value for name, value in stored.items() if value is not None}
    _refuse_unsupported(fields)
    try:
        config = msgspec.convert(fields | _derived_fields(fields), AdapterConfig, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{ADAPTER_CONFIG_FILE} is invalid: {error}") from None
    _check_values(config)
    return config, fields


def _derived_fields(fields: dict[str, Any]) -> dict[str, bool]:
    targets = fields.get("target_modules")
    names_no_layer = isinstance(targets, list) and not re.search(r"\.\d+\.", str(targets))
    is_narrowed = fields.get("layers_to_transform", []) != [] or fields.get("exclude_modules")
    return {
        "targets_every_layer": names_no_layer and not is_narrowed,
        # No earlier version notes itself in the file.
        "may_swap_experts": str(fields.get("peft_version")).startswith(("0.18.0", "0.18.1")),
    }


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    def refusal(name: str, why: str) -> StartupError:
        setting = f"{short_repr(name)} to {short_repr(fields[name])}"
        return StartupError(f"{ADAPTER_CONFIG_FILE} sets {setting}, which is not supported: {why}")

    if str(fields.get("peft_type", "LORA")).upper() != "LORA":
        raise refusal("peft_type", "only LORA adapters are served")
    for name, value in fields.items():
        # An empty object asks for a variant with its defaults.
        if not value and value != {}:
            continue
        if name in _UNSUPPORTED and value:
            raise refusal(name, _UNSUPPORTED[name])
        if _VARIANT_FIELD.fullmatch(name) and name not in _IMPLEMENTED_VARIANTS + _TRAINING_ONLY:
            raise refusal(name, "of LoRA's variants, only rsLoRA and DoRA are served")
    if str(fields.get("bias", "none")).lower() != "none":
        raise refusal("bias", "an adapter cannot replace the model's biases")
    if str(fields.get("init_lora_weights", True)).lower() not in _INITS_THAT_KEEP_THE_BASE:
        raise refusal(
            "init_lora_weights",
            "that changes the base's weights. Save the adapter with PEFT's "
            "path_initial_model_for_weight_conversion, or merge it",
        )
    saved = fields.get("modules_to_save") or []
    for module in saved if isinstance(saved, list) else [saved]:
        if set(_HEAD_MODULES).isdisjoint(str(module).split(".")):
            raise refusal(
                "modules_to_save",
                f"an adapter cannot replace the whole of {short_repr(module)}. Merge it instead",
            )


def _check_values(config: AdapterConfig) -> None:
    for name, ranks in (("r", [config.r]), ("rank_pattern", config.rank_pattern.values())):
        if not all(0 < rank < 2**31 for rank in ranks):
            raise StartupError(f"{name} in {ADAPTER_CONFIG_FILE} must be a rank of at least 1")
    if not all(abs(alpha) < 2**31 for alpha in (config.lora_alpha, *config.alpha_pattern.values())):
        raise StartupError(
            f"lora_alpha and alpha_pattern in {ADAPTER_CONFIG_FILE} must be finite, and below 2^31"
        )
    for name in ("rank_pattern", "alpha_pattern"):
        for key in getattr(config, name):
            try:
                pattern_regex(key)
            except (re.error, RecursionError, OverflowError) as error:
                raise StartupError(
                    f"{name} in {ADAPTER_CONFIG_FILE} has the key {short_repr(key)}, which is not "
                    f"a regex: {error}"
                ) from None


def pattern_regex(key: str) -> re.Pattern[str]:
    """Returns the regex by which PEFT matches a key of a pattern with a module's whole name."""
    return re.compile(rf"(.*\.)?({key})$")
