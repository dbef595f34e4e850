"""Runs the example that trains SmolLM2-135M through TRL's client, and checks every update."""

import contextlib
import os
import runpy
import signal

import pytest

from support.files import ROOT, SMOL, downloaded
from support.http.server import restarts, serve
from support.processes import worker_pids
from support.updates import save_like, served_bits

NUM_STEPS = 6
FLAGS = ("--max-model-len", 256, "--kv-cache-memory-bytes", 1 << 26)


@pytest.mark.full
def test_training_raises_the_reward_and_each_update_equals_a_fresh_server(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    pytest.importorskip("trl")
    model = downloaded(SMOL)
    example = runpy.run_path(str(ROOT / "examples/training/train_with_rl.py"))
    staging = ("--weight-transfer-config.staging_dir", tmp_path / "staging")
    with (
        serve(model, *FLAGS, *staging, "--enable-control-routes") as server,
        contextlib.closing(example["Trainer"](server.url, str(model))) as trainer,
    ):
        assert trainer.client.get_dtype() == "torch.bfloat16"
        assert trainer.client.get_max_model_len() == 256
        rewards = []
        earlier = served_bits(server)
        for step in range(NUM_STEPS):
            rewards.append(trainer.step(seed=step))
            tensors = {name: each.bfloat16() for name, each in trainer.model.named_parameters()}
            with serve(save_like(model, tmp_path / "fresh", tensors), *FLAGS) as fresh:
                expected = served_bits(fresh)
            assert served_bits(server) == expected != earlier
            os.kill(*worker_pids(server.process.pid), signal.SIGKILL)
            assert served_bits(server) == expected
            earlier = expected
        assert restarts(server) == NUM_STEPS
    print("mean rewards:", ", ".join(f"{reward:.3f}" for reward in rewards))
    assert rewards[-1] > rewards[0] + 0.1
