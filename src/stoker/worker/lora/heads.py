"""Makes an adapter's own weights for the layers of a pooling head, such as its classifier.

PEFT trains a classifier whole, bias included, which no slot could hold. These layers are small, so
each one that an adapter changes is merged, and rank 0 applies it on the host.
"""

import numpy as np

from stoker.contract.errors import StartupError
from stoker.models.pooling.head import ReplacedLayer
from stoker.weights.checkpoint import FLOAT_TYPES, StoredTensor
from stoker.weights.source import TensorSource
from stoker.worker.lora.files import TensorReader
from stoker.worker.lora.fitting import Fit
from stoker.worker.model.adapter_slots import Floats


def replaced_layers(
    fit: Fit, reader: TensorReader, source: TensorSource
) -> dict[str, ReplacedLayer]:
    """Returns the layers by module. It raises `StartupError` if one cannot be merged."""

    def whole(module: str, kind: str) -> Floats | None:
        if saved := fit.head_tensors.get((module, kind)):
            return reader(saved)
        own = source.tensors.get(f"{module}.{kind}")
        if own is None and kind == "bias":
            return None
        if not isinstance(own, StoredTensor) or own.dtype not in FLOAT_TYPES:
            raise StartupError(f"its module {module!r} cannot be merged with a quantised weight")
        return own.array()

    layers = {}
    for module in {*fit.head_modules, *(module for module, _ in fit.head_tensors)}:
        weight = whole(module, "weight")
        assert weight is not None
        if module in fit.head_modules:
            a, b, scale, magnitude = fit.head_modules[module].read(reader)
            weight = weight + np.float32(scale) * (b @ a)
            if magnitude is not None:
                weight *= (magnitude / np.linalg.norm(weight, axis=1))[:, None]
        layers[module] = ReplacedLayer(weight, whole(module, "bias"))
    return layers
