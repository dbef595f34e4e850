"""The last steps of pooling, on the host: cutting, normalising, and turning logits into scores.

Each row is treated by itself, and so gets the same bits among any others.
"""

import numpy as np

from stoker.contract.pooling import PoolingModel, PoolingSpec, ScoreActivation
from stoker.worker.pooling.runner import Floats

_SMALLEST_NORM = 1e-12  # as in torch's `normalize`


def finish_rows(model: PoolingModel, spec: PoolingSpec, rows: Floats) -> Floats:
    """Turns what the head gave, [rows, outputs], into what the request asked for."""
    # The caller refuses a result that is not finite, and a sigmoid may overflow on its way to 0.
    with np.errstate(all="ignore"):
        if model.is_classifier:
            rows = _calibrated_logits(model, rows)
        if spec.returned_columns:
            rows = rows[:, list(spec.returned_columns)]
        rows = np.ascontiguousarray(rows[:, : spec.dimensions])
        if not spec.use_activation:
            return rows
        return _scores(model.score_activation, rows) if model.is_classifier else _normalised(rows)


def _calibrated_logits(model: PoolingModel, logits: Floats) -> Floats:
    if logits.shape[1] > len(model.labels):  # The class is one token's logit less another's.
        logits = logits[:, 1:] - logits[:, :1]
    if model.config.logit_mean is not None:
        logits = logits - np.float32(model.config.logit_mean)
    if model.config.logit_sigma is not None:
        logits = logits / np.float32(model.config.logit_sigma)
    return logits


def _normalised(rows: Floats) -> Floats:
    norms = np.sqrt(np.square(rows, dtype=np.float64).sum(axis=1, keepdims=True))
    normalised: Floats = (rows / np.maximum(norms, _SMALLEST_NORM)).astype(np.float32)
    return normalised


def _scores(activation: ScoreActivation, logits: Floats) -> Floats:
    scores: Floats
    match activation:
        case "identity":
            scores = logits
        case "tanh":
            scores = np.tanh(logits)
        case "sigmoid":
            scores = 1 / (1 + np.exp(-logits))
        case "softmax":
            weights = np.exp(logits - logits.max(axis=1, keepdims=True))
            scores = weights / weights.sum(axis=1, keepdims=True)
    return scores
