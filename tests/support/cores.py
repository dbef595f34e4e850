"""Keeps test processes that run side by side from spinning on one another's cores.

An OpenMP thread spins while it waits for the others. If another process has taken their cores, a
small model in torch runs several times slower on two threads than on one. Import this before
anything imports torch or NumPy.
"""

import os
import sys

SHARES_CORES = "PYTEST_XDIST_WORKER" in os.environ and not os.environ.get("STOKER_TEST_GPU")
if SHARES_CORES:
    os.environ |= {
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_WAIT_POLICY": "PASSIVE",  # for the `torch` backend, which asks for its own threads
    }


def keep_torch_on_one_thread():
    """Undoes what a `torch` backend in an earlier test has set for the whole process."""
    if SHARES_CORES and "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
