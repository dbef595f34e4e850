"""Where the Triton backend runs in tests. Import this before anything imports Triton.

`make test-gpu` sets STOKER_TEST_GPU. Otherwise any GPU is hidden, so that `native` stays the
default backend, and the kernels are interpreted.
"""

import functools
import os

ON_GPU = bool(os.environ.get("STOKER_TEST_GPU"))
if not ON_GPU:
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}

TRITON_DTYPES = ["float32", "float16", "bfloat16"]
UNINTERPRETED = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def triton_ops(dtype):
    from stoker.ops.triton.backend import TritonOps

    if ON_GPU:
        return TritonOps(dtype, 1, _gpu())
    from support.kernels.sanitiser import Sanitiser

    return TritonOps(dtype, 1, Sanitiser())


@functools.cache
def _gpu():
    from stoker.ops.triton.devices.gpu import Gpu

    return Gpu(0, 1)
