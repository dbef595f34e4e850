"""The GPU backend: one source of Triton kernels for CUDA and ROCm. `backend.py` is the way in.

Rules for every kernel: an index that scales an address is 64-bit, an index read from memory is
checked against its bound before it is followed, and tiles are masked, so that they depend on
neither the page size nor a model's dimensions.
"""
