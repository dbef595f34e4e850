"""A server's start imports none of the features that it has not been asked for."""

import subprocess
import sys

ON_DEMAND = (
    "stoker.api.control",
    "stoker.api.dialects.pooling",
    "stoker.engine.offline",
    "stoker.engine.pooling",
    "stoker.engine.updates",
    "stoker.lora.adapter",
)


def test_the_front_imports_no_feature_that_is_off():
    program = "import sys, stoker.cli.serve, stoker.api.server.run; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "stoker.api.routes" in imported
    assert not [name for name in imported if name.startswith(ON_DEMAND)]
