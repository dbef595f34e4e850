"""One file for each family of models, named after its `model_type`. Each lists `ARCHITECTURES`.

`models/registry.py` finds these files by itself. docs/extending.md shows how to write one.
"""
