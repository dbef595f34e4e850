"""What the GGUFs of encoders share: a file is a sequence classifier if it has such a head."""

import math
from typing import ClassVar

from stoker.models.fields import Json
from stoker.models.gguf.family import GgufFamily
from stoker.weights.gguf.views import Views

HEAD_INNER = "cls"
HEAD_OUTER = "cls.output"  # It gives the classes' logits.


class GgufEncoder(GgufFamily):
    classifier_class: ClassVar[str]  # takes the place of `hf_class`

    def num_rows(self, name: str) -> int:
        """llama-quantize stores a matrix of one row as a vector."""
        return math.prod(self.shape(name)[:-1])

    @property
    def has_two_layer_head(self) -> bool:
        return self.holds(f"{HEAD_INNER}.weight") and self.holds(f"{HEAD_OUTER}.weight")

    @property
    def classifier_module(self) -> str | None:
        """A lone layer without named labels is stored as the inner one, which else is square."""
        if self.holds(f"{HEAD_OUTER}.weight"):
            return HEAD_OUTER
        inner = f"{HEAD_INNER}.weight"
        return (
            HEAD_INNER if self.holds(inner) and self.num_rows(inner) != self.hidden_size else None
        )

    def config(self) -> Json:
        config = super().config()
        if module := self.classifier_module:
            labels = self.field("classifier.output_labels", list[str], [])
            config["architectures"] = [self.classifier_class]
            config["num_labels"] = self.num_rows(f"{module}.weight")
            config["id2label"] = {str(index): label for index, label in enumerate(labels)}
        return config

    def restore_model(self, tensors: Views) -> None:
        super().restore_model(tensors)
        if module := self.classifier_module:
            weight = tensors.pop(f"{module}.weight")
            tensors[f"{HEAD_OUTER}.weight"] = weight.reshape(-1, self.hidden_size)
            if bias := tensors.pop(f"{module}.bias", None):
                tensors[f"{HEAD_OUTER}.bias"] = bias
