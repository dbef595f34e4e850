"""`--model-impl transformers`: transformers computes a model, and Stoker keeps its KV cache.

This serves decoders that have no family. It is imported only under that flag.
"""
