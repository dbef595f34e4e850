"""Finds the model's tensor that a trainer's name means, and checks its type and shape."""

import re
from collections import defaultdict

from stoker.contract.errors import RequestError, short_repr
from stoker.contract.weight_updates import Catalog, TensorHeader
from stoker.weights.checkpoint import FLOAT_TYPES
from stoker.weights.updates.experts import Experts

# torch.compile, activation checkpointing and FSDP each wrap modules in one of these.
_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# These say where a class keeps its backbone, on which a checkpoint and a trainer often differ.
_ROOTS = re.compile(r"^((module|model|language_model|text_model|bert|roberta|0|auto_model)\.)+")
# sentence-transformers holds a Dense module under its index, and saves it under a longer name.
_DENSE_INDEX = re.compile(r"^(\d+)(?=\.linear\.)")
# transformers gives the tensors on the right the names on the left once it has loaded them.
_NAMES_IN_MEMORY = (
    (".router.weight", ".router.layer.weight"),
    (".gate.e_score_correction_bias", ".experts.e_score_correction_bias"),
    (".LayerNorm.weight", ".LayerNorm.gamma"),
    (".LayerNorm.bias", ".LayerNorm.beta"),
)
# A checkpoint may cut an n-gram table into runs of rows, which transformers joins.
_TABLE_SHARD = re.compile(r"(.+)\.shard_(\d+)\.weight")
_PEFT_PARTS = (".lora_A.", ".lora_B.", ".base_layer.")


class TensorNames:
    def __init__(self, catalog: Catalog, experts: Experts) -> None:
        self._catalog = catalog
        self._experts = experts
        self._skipped = re.compile("|".join(catalog.skipped))
        self.table_shards: dict[str, list[str]] = {}  # in order, by the whole table's name
        shards = filter(None, map(_TABLE_SHARD.fullmatch, catalog.used))
        for shard in sorted(shards, key=lambda match: int(match[2])):
            self.table_shards.setdefault(f"{shard[1]}.weight", []).append(shard[0])
        # Each tensor and each layer of experts, by its name without the root.
        self._without_root: dict[str, list[str]] = defaultdict(list)
        for name in {*catalog.stored, *catalog.aliases, *self.table_shards, *experts.layer_names}:
            self._without_root[_ROOTS.sub("", name)].append(name)

    def find(self, header: TensorHeader) -> str | None:
        """Returns the family's name for the tensor, or None if the model does not read it.

        It may be an alias, or name a whole table or experts that the model stores otherwise. A
        tensor that does not fit raises `RequestError`.
        """
        catalog = self._catalog
        name = self._family_name(header.name)
        loaded_name = catalog.aliases.get(name, name)
        if self._experts.can_rearrange(name):
            _check_type(header, tuple(FLOAT_TYPES))
            _check_shape(header, self._experts.allowed_shapes(name))
        elif shards := self.table_shards.get(name):
            shapes = [catalog.stored[shard].shape for shard in shards]
            _check_type(header, catalog.used[shards[0]])
            _check_shape(header, [(sum(rows for rows, _ in shapes), shapes[0][1])])
        elif loaded_name in catalog.used:
            _check_type(header, catalog.used[loaded_name])
            _check_shape(header, [catalog.stored[loaded_name].shape])
        elif name in catalog.stored or self._skipped.fullmatch(name):
            return None
        else:
            raise RequestError(f"{short_repr(header.name, 200)} {self._why_unknown(name)}")
        return name

    def _family_name(self, given: str) -> str:
        name = _DENSE_INDEX.sub(r"\1_Dense", _WRAPPERS.sub("", given))
        for old, new in self._catalog.renames.items():
            name = name.replace(old, new)
        if name in self._catalog.stored:
            return name
        spellings = [name, *(name.replace(*pair) for pair in _NAMES_IN_MEMORY if pair[0] in name)]
        for spelling in spellings:
            # Experts are found by their layer, since the rest of the name depends on the layout.
            layer, rest = self._experts.split(spelling)
            for head, tail in ((spelling, ""), (layer, rest)):
                found = self._without_root.get(_ROOTS.sub("", head), [])
                if head in found:
                    return head + tail
                if len(found) == 1:
                    return found[0] + tail
        return name

    def _why_unknown(self, name: str) -> str:
        if any(part in name for part in _PEFT_PARTS):
            return "belongs to a PEFT model; merge its adapter first, or load that as an adapter"
        module = name.removesuffix("weight")
        is_quantised = module != name and any(
            each.startswith(module) for each in self._catalog.used
        )
        is_packed_stack = f"{name}_blocks" in self._catalog.used
        if is_quantised or is_packed_stack or self._experts.is_quantised(name):
            return f"is quantised in this model, {_QUANTISED_ADVICE}"
        return "is not a tensor of this model"


_QUANTISED_ADVICE = (
    "so it must come in the checkpoint's own format; to send floats, serve the 16-bit checkpoint, "
    "with --quantization int8 or int4 if need be"
)


def _check_type(header: TensorHeader, allowed: tuple[str, ...]) -> None:
    dtype = "F32" if header.dtype == "F64" else header.dtype  # The stager rounds it.
    if dtype not in allowed:
        is_quantised = dtype in FLOAT_TYPES and FLOAT_TYPES.keys().isdisjoint(allowed)
        advice = f"; it is quantised, {_QUANTISED_ADVICE}" if is_quantised else ""
        raise RequestError(
            f"{short_repr(header.name, 200)} has the type {header.dtype}, and the model needs "
            f"{' or '.join(allowed)}{advice}"
        )


def _check_shape(header: TensorHeader, allowed: list[tuple[int, ...]]) -> None:
    if header.shape not in allowed:
        raise RequestError(
            f"{short_repr(header.name, 200)} has the shape {list(header.shape)}, and the model "
            f"needs {list(allowed[0])}"
        )
