"""Scores a document against a query by their token embeddings, as ColBERT does."""

import numpy as np

from stoker.contract.pooling import Pooled

_MAX_PRODUCTS = 1 << 22  # held at once, in 16 MiB; two long inputs have gigabytes of them


def max_sim(query: Pooled, document: Pooled) -> float:
    """Returns the sum, over the query's tokens, of the best product with a document's token."""
    queries, documents = (
        np.frombuffer(result.data, np.float32).reshape(result.shape) for result in (query, document)
    )
    if not len(documents):  # STEP pooling may have kept no row.
        return 0.0
    num_rows = max(1, _MAX_PRODUCTS // len(documents))
    blocks = (queries[first : first + num_rows] for first in range(0, len(queries), num_rows))
    return sum((float((block @ documents.T).max(axis=1).sum()) for block in blocks), 0.0)
