"""The LoRA settings in their checked form, and what a worker is told of an adapter's config."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec

from stoker.contract.errors import StartupError, short_repr

DEFAULT_MAX_RANK = 16  # as in vLLM
HIGHEST_RANK = 512
MOST_SLOTS = 1024
MAX_NAME_LENGTH = 512
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"


class AdapterConfig(msgspec.Struct, frozen=True):
    """The fields of `adapter_config.json` that say how its tensors apply, with PEFT's defaults."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    # Each key is a regex for the end of a module's name, and the first that matches counts.
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    target_parameters: list[str] = []
    # These two are derived from other fields.
    targets_every_layer: bool = False
    may_swap_experts: bool = False  # Before PEFT 0.19, most experts' A was over their outputs.

    @property
    def highest_rank(self) -> int:
        return max([self.r, *self.rank_pattern.values()])


class LoraModule(NamedTuple):
    """One value of `--lora-modules`."""

    name: str
    path: str
    base_model_name: str | None = None


class _ModuleObject(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False  # changes nothing, since the tensors show the experts' layout


def read_lora_modules(values: list[str]) -> list[LoraModule]:
    """Each value is `name=path`, a JSON object, or a JSON list of either."""
    modules: dict[str, LoraModule] = {}
    for value in filter(None, map(str.strip, values)):
        for module in _read_value(value):
            if not module.name or not module.path:
                raise StartupError(
                    f"--lora-modules needs both a name and a path in {short_repr(value, 200)}"
                )
            if modules.setdefault(module.name, module) is not module:
                raise StartupError(f"--lora-modules names {short_repr(module.name)} twice")
    return list(modules.values())


def _read_value(value: str) -> list[LoraModule]:
    if not value.startswith(("{", "[")):
        return [_name_and_path(value)]
    try:
        parsed = json.loads(value)
        items = msgspec.convert(
            parsed if isinstance(parsed, list) else [parsed], list[str | _ModuleObject]
        )
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        fault = re.sub(r" - at `\$\[\d+\]`", "", str(error))
        raise StartupError(
            f"--lora-modules cannot take {short_repr(value, 200)}: {fault}"
        ) from None
    return [
        _name_and_path(item)
        if isinstance(item, str)
        else LoraModule(item.name, item.path, item.base_model_name)
        for item in items
    ]


def _name_and_path(value: str) -> LoraModule:
    name, _, path = value.partition("=")
    return LoraModule(name.strip(), path.strip())


def why_bad_name(name: str, model_names: Collection[str]) -> str | None:
    """Returns why an adapter cannot have this name, in words that follow the adapter."""
    if name in model_names:
        return "has the name of the served model"
    if len(name) > MAX_NAME_LENGTH or not name.isprintable():
        return f"needs a name of at most {MAX_NAME_LENGTH} printable characters"
    return None


def read_image_adapter(default_mm_loras: dict[str, Any]) -> str | None:
    """Returns the path of the adapter for prompts with images, which are the only media."""
    for modality, path in default_mm_loras.items():
        if modality != "image" or not isinstance(path, str) or not path:
            raise StartupError(
                f'--default-mm-loras takes {{"image": PATH}}, not {short_repr(default_mm_loras)}'
            )
    return default_mm_loras.get("image")
