"""Python imports this as it starts, if this folder is on PYTHONPATH. Only a worker is affected."""

import os
import sys
from pathlib import Path

if "stoker.worker" in sys.orig_argv:
    sys.path.append(str(Path(__file__).parents[4]))
    from support.kernels.emulation.offering import LIBRARY_VARIABLE, offer

    offer(Path(os.environ[LIBRARY_VARIABLE]))
