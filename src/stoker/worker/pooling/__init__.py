"""Turns a step's hidden states into embeddings and class scores, in the place of sampling."""
