"""The cache of packed weights on disk, which docs/weight-cache.md describes."""
