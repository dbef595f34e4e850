"""Compares a backend's ops with the reference ops in `ops/torch.py`.

It does so at the shapes and alignments that a model really uses. `cases.calls` records a model's
calls, `cases.selection` picks those worth running, and `cases.case` gives each one random inputs.
`compare` then runs a case on the backend and on the reference.

There are two entry points: `startup` is the quick check of a first start on a GPU, and
`examination` is the full one of `stoker doctor`.
"""
