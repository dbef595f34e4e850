"""Reads from a GGUF what sentence-transformers' files say beside a safetensors checkpoint."""

import logging
import math

from stoker.contract.errors import StartupError
from stoker.contract.model_files import ModelFiles
from stoker.contract.pooling import DenseModule
from stoker.models.gguf.encoder import GgufEncoder
from stoker.models.gguf.family import DENSE_MODULES
from stoker.models.gguf.registry import errors_name, find_family
from stoker.models.pooling.sentence_transformers import Pipeline
from stoker.weights.gguf.container import Gguf

log = logging.getLogger("stoker")

ANSWERS = ("no", "yes")  # A language model that reranks scores by the probability of the second.


def read_gguf_pipeline(files: ModelFiles) -> Pipeline:
    """No file says whether its vectors are normalised. llama.cpp's server does that by default."""
    assert files.gguf
    gguf = Gguf(files.folder, files.gguf)
    with errors_name(gguf):
        family = find_family(gguf)
        pooling = family.pooling_type()
        if isinstance(family, GgufEncoder):
            _warn_of_missing_pooler(family)
        elif pooling == "RANK":
            return Pipeline(classifier_tokens=_answer_tokens(gguf))
        return Pipeline(
            pooling=None if pooling == "RANK" else pooling,
            dense_modules=_dense_modules(gguf),
            normalises=True,
        )


def _warn_of_missing_pooler(family: GgufEncoder) -> None:
    if family.classifier_module and not family.has_two_layer_head:
        log.warning(
            "%s lacks the layer before its classifier, which llama.cpp's converter drops from a "
            "BERT. Its scores are not those of the original checkpoint, so prefer that.",
            family.gguf.path.name,
        )


def _dense_modules(gguf: Gguf) -> tuple[DenseModule, ...]:
    """Like llama.cpp, this takes them to be linear. Their activations are not stored."""
    return tuple(
        DenseModule(
            path=path,
            in_features=weight.shape[-1],
            out_features=math.prod(weight.shape[:-1]),
            bias=f"{module}.bias" in gguf.tensors,
            activation="identity",
        )
        for module, path in DENSE_MODULES.items()
        if (weight := gguf.tensors.get(f"{module}.weight"))
    )


def _answer_tokens(gguf: Gguf) -> tuple[int, ...]:
    tokens: list[str] = gguf.get("tokenizer.ggml.tokens", list[str])
    for answer in ANSWERS:
        if answer not in tokens:
            raise StartupError(f"it is a reranker, but has no token {answer!r}")
    return tuple(map(tokens.index, ANSWERS))
