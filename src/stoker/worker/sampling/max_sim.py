"""Scores a document against a query by their token embeddings, as ColBERT does."""

import numpy as np

from stoker.contract.pooling import Pooled


def max_sim(query: Pooled, document: Pooled) -> float:
    """Returns the sum, over the query's tokens, of the best product with a document's token."""
    queries, documents = (
        np.frombuffer(result.data, np.float32).reshape(result.shape) for result in (query, document)
    )
    if not len(documents):  # STEP pooling may have kept no row.
        return 0.0
    return float((queries @ documents.T).max(axis=1).sum())
