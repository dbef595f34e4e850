"""The short and the long soak. `make soak` adds the heavy inputs."""

import pytest

from support.checkpoints.tiny import write_hybrid
from support.soak import soak


@pytest.mark.parametrize(
    "requests, kills", [(150, 3), pytest.param(5000, 50, marks=pytest.mark.full)]
)
def test_soak(tmp_path, requests, kills):
    write_hybrid(tmp_path, "tiny-qwen3-next")
    soak(tmp_path, requests, kills)
