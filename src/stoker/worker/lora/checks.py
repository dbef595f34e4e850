"""The checks of a fitted adapter that read its values. They are made once, when it is loaded."""

import re
from collections.abc import Callable

import numpy as np

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.lora import AdapterConfig
from stoker.layers.embedding import HEAD_MODULE
from stoker.ops.rows import as_floats
from stoker.weights.checkpoint import FLOAT_TYPES, StoredTensor
from stoker.weights.source import TensorSource
from stoker.worker.lora.files import TensorReader
from stoker.worker.lora.fitting import Fit
from stoker.worker.lora.names import ModuleNames
from stoker.worker.lora.peft_tensors import WholeTensor

COMPARED_VALUES = 1 << 20  # Two tensors are compared in parts of about this size.
# A trainer may have loaded the base in another type, so a copy may differ by one rounding to bf16,
# or by fp16's smallest step.
RELATIVE_ROUNDING = 2**-8
ABSOLUTE_ROUNDING = 2**-24
_LAYER = re.compile(r"\blayers?\.(\d+)\.(.*)")


def check_values(fit: Fit, reader: TensorReader, pulse: Callable[[], object]) -> None:
    for name, tensor in fit.applied_tensors():
        if not np.isfinite(reader(tensor)).all():
            raise StartupError(f"its tensors for {name} hold values that are not finite")
        pulse()
    # Training on text alone leaves B at zero wherever a target's name happens to match the tower.
    for module, factors in fit.in_tower.items():
        if factors.magnitude or reader(factors.b).any():
            raise StartupError(
                f"its module {short_repr(module, 200)} is in the vision tower, which takes no "
                "adapters. Merge the adapter, or serve text alone with --language-model-only"
            )


def check_depth(fit: Fit, config: AdapterConfig, names: ModuleNames, base: str) -> None:
    """Refuses an adapter that was meant for every layer, and ends before this model does."""
    adapted = [match for name in fit.modules if (match := _LAYER.search(name))]
    if not adapted or not config.targets_every_layer:
        return
    last = max(int(match[1]) for match in adapted)
    kinds = {match[2] for match in adapted}
    for name in names.targets:
        if (match := _LAYER.search(name)) and int(match[1]) > last and match[2] in kinds:
            raise StartupError(
                f"it is for another base, {short_repr(base, 200)}, which has fewer layers. It has "
                f"nothing for {name}"
            )


def check_copy(
    whole: WholeTensor, names: ModuleNames, source: TensorSource, pulse: Callable[[], object]
) -> bool:
    """Refuses a saved weight that is not the model's own. Returns whether it could be compared.

    PEFT saves the embedding and the head whenever an adapter targets either.
    """
    shown = short_repr(f"{whole.module}.{whole.kind}", 200)
    if names.is_unused(whole.module):
        return True
    if not names.exists(whole.module):
        raise StartupError(f"its tensor {shown} (see modules_to_save) is not in this model")
    own = source.tensors.get(_stored_name(whole, names) or "")
    if not isinstance(own, StoredTensor) or own.dtype not in FLOAT_TYPES:
        if _is_vocabulary_table(whole, names):
            return False
        raise StartupError(f"it replaces {shown} (see modules_to_save), which is not supported")
    if own.shape != whole.tensor.shape:
        raise StartupError(
            f"it holds {shown} of the shape {list(whole.tensor.shape)}, and this model's is "
            f"{list(own.shape)}. It is for another base, or for one that was resized"
        )
    if not _are_equal_but_for_rounding(own, whole.tensor, pulse):
        raise StartupError(
            f"it holds all of {shown}, which differs from this model's. So it is for another base, "
            "or that tensor was trained whole (modules_to_save), and it must be merged instead"
        )
    return True


def _is_vocabulary_table(whole: WholeTensor, names: ModuleNames) -> bool:
    name = names.find(whole.module)
    return name is not None and (name == HEAD_MODULE or names.targets[name].is_embedding)


def _stored_name(whole: WholeTensor, names: ModuleNames) -> str | None:
    """A tied checkpoint stores only one of the embedding and the head."""
    if (
        names.has_tensors(whole.module)
        or whole.kind != "weight"
        or not _is_vocabulary_table(whole, names)
    ):
        return names.find_stored(whole.module, whole.kind)
    tables = [HEAD_MODULE, *(name for name, each in names.targets.items() if each.is_embedding)]
    return next(filter(None, map(names.find_stored, tables)), None)


def _are_equal_but_for_rounding(
    first: StoredTensor, second: StoredTensor, pulse: Callable[[], object]
) -> bool:
    num_values = int(np.prod(first.shape))
    for start in range(0, num_values, COMPARED_VALUES):
        count = min(COMPARED_VALUES, num_values - start)
        parts = []
        for tensor in (first, second):
            data = tensor.rows(start, count, tensor.size // num_values).reshape(-1)
            parts.append(as_floats(data, FLOAT_TYPES[tensor.dtype]))
        if not np.allclose(parts[1], parts[0], rtol=RELATIVE_ROUNDING, atol=ABSOLUTE_ROUNDING):
            return False
        pulse()
    return True
