"""The GPU backend: one set of Triton kernels for CUDA and ROCm. Start reading at `backend.py`.

Every kernel follows three rules:

- An index that scales an address is 64-bit.
- An index that was read from memory is checked against its bound before it is followed.
- Tiles are masked, so that they depend on neither the page size nor a model's dimensions.

A row is one token of a step. Callers pass no strides, and a step's size never causes a
compilation: `kernel.py` explains both.
"""
