"""What a model needs, declared as plain records before any of it exists.

A model's constructor declares its weights, caches, states and buffers to a `ManifestBuilder`, and
gets an empty `Handle` for each. The resulting `Manifest` is enough to check a checkpoint and to
size memory. Loading then fills the handles.
"""
