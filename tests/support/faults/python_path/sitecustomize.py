"""Python imports this as it starts, if this folder is on PYTHONPATH. Only a worker is affected."""

import sys
from pathlib import Path

if "stoker.worker" in sys.orig_argv:
    sys.path.append(str(Path(__file__).parents[3]))
    from support.faults import hook

    hook.install()
