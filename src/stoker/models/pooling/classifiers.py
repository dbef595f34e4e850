"""Reads what config.json says of a classifier: its labels, its activation, and any label tokens."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import read_text
from stoker.contract.model_files import TOKENIZER_FILE
from stoker.contract.pooling import ScoreActivation
from stoker.models.fields import Json, without_nulls
from stoker.models.pooling.sentence_transformers import torch_class_name

_DEFAULT_NUM_LABELS = 2  # as in transformers
_BY_PROBLEM_TYPE: dict[str, ScoreActivation] = {
    "regression": "identity",
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
}
_BY_TORCH_CLASS: dict[str, ScoreActivation] = {
    "Identity": "identity",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
    "Tanh": "tanh",
}


class _CrossEncoderFields(msgspec.Struct):
    activation_fn: str | None = None


class ClassifierFields(msgspec.Struct):
    """The fields of config.json. The last four are vLLM's, and come from `--hf-overrides`."""

    id2label: dict[int, str | int] = {}
    num_labels: Annotated[int, msgspec.Meta(gt=0, le=2**20)] | None = None
    problem_type: str | None = None
    sentence_transformers: _CrossEncoderFields = msgspec.field(default_factory=_CrossEncoderFields)
    sbert_ce_default_activation_function: str | None = None  # the older place of the one above
    classifier_from_token: list[str] = []
    method: Literal["from_2_way_softmax", "no_post_processing"] | None = None
    is_original_qwen3_reranker: bool = False
    use_sep_token: bool | None = None

    @classmethod
    def read(cls, raw: Json) -> "ClassifierFields":
        nested = raw.get("text_config")
        fields = without_nulls(nested if isinstance(nested, dict) else {}) | without_nulls(raw)
        self = msgspec.convert(fields, cls, strict=False, str_keys=True)
        if self.is_original_qwen3_reranker:
            self.method = "from_2_way_softmax"
        if self.method == "from_2_way_softmax" and len(self.classifier_from_token) != 2:
            raise StartupError('classifier_from_token must list two tokens, such as ["no", "yes"]')
        if self.method and not self.classifier_from_token:
            raise StartupError(f"the method {self.method} needs classifier_from_token")
        if self.classifier_from_token and not self.method:
            raise StartupError(
                "classifier_from_token needs a method: from_2_way_softmax or no_post_processing"
            )
        return self

    def labels(self, count: int | None = None) -> tuple[str, ...]:
        """Returns a name for each class. `count` is their number, if that is known otherwise."""
        count = count or self.num_labels or len(self.id2label) or _DEFAULT_NUM_LABELS
        names = self.id2label if len(self.id2label) == count else {}
        return tuple(str(names.get(index, f"LABEL_{index}")) for index in range(count))

    def activation(self, num_labels: int, stated: str | None) -> ScoreActivation:
        """`stated` is the `activation_fn` in sentence-transformers' own file."""
        activation = _BY_PROBLEM_TYPE.get(self.problem_type or "")
        path = stated or self.sentence_transformers.activation_fn
        path = path or self.sbert_ce_default_activation_function
        if activation is None and path:
            activation = _BY_TORCH_CLASS.get(torch_class_name(path))
            if activation is None:
                raise StartupError(f"activation_fn {short_repr(path)} is not implemented")
        if activation in (None, "softmax") and num_labels == 1:  # Its softmax would always be 1.
            return "sigmoid"
        return activation or "softmax"


def find_tokens(tokenizer_path: Path, names: list[str]) -> tuple[int, ...]:
    """Returns the ids of the tokens that the vocabulary spells like this."""
    token_id = _token_finder(tokenizer_path)
    tokens = []
    for name in names:
        if (token := token_id(name)) is None:
            raise StartupError(f"classifier_from_token: {short_repr(name)} is not a token")
        tokens.append(token)
    return tuple(tokens)


def _token_finder(tokenizer_path: Path) -> Callable[[str], int | None]:
    if tokenizer_path.is_file():
        from stoker.weights.gguf.container import open_gguf

        pieces = open_gguf(tokenizer_path).get("tokenizer.ggml.tokens", list[str], [])
        return {piece: token for token, piece in enumerate(pieces)}.get
    import tokenizers

    path = tokenizer_path / TOKENIZER_FILE
    text = read_text(path)
    try:
        token_id: Callable[[str], int | None] = tokenizers.Tokenizer.from_str(text).token_to_id
    except Exception as error:  # The library raises nothing narrower.
        raise StartupError(f"{path} is not a valid tokenizer: {error}") from None
    return token_id
