"""Finds the module of the served model that a name in an adapter means.

PEFT takes its names from the modules of transformers' model. Those differ from a checkpoint's, and
from one version of transformers to the next. So both sides are reduced to one spelling.
"""

import re
from functools import cached_property

from stoker.layers.embedding import HEAD_MODULE
from stoker.manifest.adapters import AdapterTarget
from stoker.models.pooling.head import PoolingHead, Projection
from stoker.worker.model.checkpoint import tensor_renames
from stoker.worker.model.rank_model import RankModel

# What wraps the layers depends on the class that was trained: the bare model, one with a head, a
# multimodal one, or a module of sentence-transformers.
_WRAPPERS = re.compile(r"^((0|auto_model|model|language_model|text_model|bert|roberta)\.)+")
_SYNONYMS = {
    "block_sparse_moe": "mlp",
    "feed_forward": "mlp",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}
_ROUTER = re.compile(r"\.mlp\.router(\.layer)?$")


class ModuleNames:
    def __init__(self, model: RankModel, max_rank: int) -> None:
        layers = model.head.layers if isinstance(model.head, PoolingHead) else ()
        # A pooling head's layers have no slots, but an adapter may change or replace them.
        self.head_layers = {each.module: each for each in layers if isinstance(each, Projection)}
        self.targets: dict[str, AdapterTarget] = model.manifest.adapter_targets | {
            name: AdapterTarget(*layer.shape, max_rank) for name, layer in self.head_layers.items()
        }
        self._model = model
        self._renames = tensor_renames(model.config)
        self._by_spelling = {_spelling(name): name for name in self.targets}

    def find(self, module: str) -> str | None:
        """Returns the name of the target that an adapter's module means, if there is one."""
        return self._by_spelling.get(_spelling(self._renamed(module)))

    def find_stored(self, module: str, kind: str = "weight") -> str | None:
        """Returns the checkpoint's name for the module's weight or bias, if it has one."""
        stored = self._stored_modules.get(_spelling(self._renamed(module)))
        name = f"{stored}.{kind}"
        return name if stored and name in self._model.store.source else None

    def has_tensors(self, module: str) -> bool:
        """Returns whether the checkpoint has the module or any below it, in whatever format."""
        return _spelling(self._renamed(module)) in self._stored_modules

    def exists(self, module: str) -> bool:
        """Returns whether the model has the module, even if it takes no adapter."""
        return (
            self.has_tensors(module) or bool(self.find(module)) or _spelling(module) == HEAD_MODULE
        )

    def is_unused(self, module: str) -> bool:
        """Returns whether the module is of a part of the checkpoint that is never run."""
        if _spelling(module) == HEAD_MODULE:  # A tied head's tensor is unread, but it runs.
            return False
        may_be_skipped = self._model.manifest.skipped_tensors
        return any(self._matches(pattern, module) for pattern in may_be_skipped) and (
            _spelling(self._renamed(module)) not in self._read_modules
        )

    def is_in_tower(self, module: str) -> bool:
        vision = self._model.config.vision_class
        return vision is not None and self._matches(vision.tensor_pattern, module)

    @cached_property
    def _read_modules(self) -> set[str]:
        read = self._model.store.expectations(self._model.manifest).tensors
        return {_spelling(name.rpartition(".")[0]) for name in read}

    @cached_property
    def _stored_modules(self) -> dict[str, str]:
        modules = {}
        for name in self._model.store.source.tensors:
            while (name := name.rpartition(".")[0]) and _spelling(name) not in modules:
                modules[_spelling(name)] = name
        return modules

    def _matches(self, pattern: str, module: str) -> bool:
        renamed = self._renamed(module)
        bare = _WRAPPERS.sub("", renamed)
        names = renamed, bare, f"model.{bare}"
        return any(re.fullmatch(pattern, f"{name}.weight") for name in names)

    def _renamed(self, module: str) -> str:
        name = f"{module}."  # A rename may include the dot that precedes a tensor's own name.
        for old, new in self._renames.items():
            name = name.replace(old, new)
        return name.removesuffix(".")


def _spelling(module: str) -> str:
    parts = _WRAPPERS.sub("", module).split(".")
    return _ROUTER.sub(".mlp.gate", ".".join(_SYNONYMS.get(part, part) for part in parts))
