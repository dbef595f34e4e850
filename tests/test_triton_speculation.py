"""Speculation on the Triton backend, with graphs, against `native` with none."""

import pytest

from devices import ON_GPU
from drafting import force_drafts, write_with_mtp
from pretend import GIB, PretendedCard
from stoker.worker import gpu
from stoker.worker.core import Worker
from test_triton_steps import HYBRIDS, generate, requests, start

pytestmark = [pytest.mark.full, pytest.mark.gpu]


@pytest.mark.parametrize("name", HYBRIDS)
def test_mtp_with_mixed_drafts_gives_natives_tokens(monkeypatch, tmp_path, name):
    write_with_mtp(tmp_path, name)
    sizes = {"max_num_batched_tokens": 16, "kv_cache_memory_bytes": 1 << 20}
    wanted = requests(12, 2, tokens=8)
    want = generate(start(tmp_path, backend="native", **sizes)[0], wanted)

    pretended = None if ON_GPU else PretendedCard(monkeypatch, total=2 * GIB)
    rehearsed, rehearse = [], gpu.rehearse
    monkeypatch.setattr(gpu, "rehearse", lambda *a: rehearsed.append(rehearse(*a)) or rehearsed[0])
    monkeypatch.setattr(Worker, "_warm_up", lambda worker: None)
    config = {"method": "mtp", "num_speculative_tokens": 3, "enable_adaptive_verification": False}
    worker, _ = start(tmp_path, speculative_config=config, **sizes)
    if pretended:
        pretended.running = True
    tokens = want[:, 0].int().tolist()
    force_drafts(worker, {12: tokens[:8], 2: tokens[8:]}, 0.7)
    replayed, rewind = [], worker.stage._rewind
    worker.stage._rewind = lambda runs: replayed.extend(runs) or rewind(runs)

    assert (generate(worker, wanted) - want).abs().max() < 1e-4
    assert any(run.end - run.start > 1 for run in replayed)
    assert not pretended or {*pretended.compiled} == {*rehearsed[0].variants}
