"""Holds a backend's ops to their twins, at the shapes and alignments that a model really uses.

`calls` records what a model asks of its ops. `selection` picks the calls worth running, `cases`
gives each one random inputs, and `compare` runs a case on the backend and on the twin.
"""
