"""Which collectives may send 16-bit values, and which must send exact ones."""

from unittest.mock import Mock

import pytest
import torch

from stoker.contract.messages import RankInfo
from stoker.contract.settings import Settings
from stoker.layers.mixers.context_parallel import ContextParallelAttention
from stoker.ops.torch import TorchOps
from stoker.ops.triton.backend import TritonOps
from stoker.parallel.control import ControlChannel
from stoker.parallel.distributed import World
from stoker.parallel.group import Group
from stoker.parallel.sharding import Sharding
from support.worker.ranks import parallel_settings


@pytest.mark.parametrize("rounds", [False, True])
def test_only_rough_collectives_of_a_backend_that_rounds_are_in_16_bits(
    monkeypatch, tmp_path, rounds
):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # so that they are put back
        monkeypatch.setenv(name, "lo")
    ops, group, x = TorchOps("bfloat16", 1), Group(0, 1), torch.randn(3, 9)[:, :7]
    ops.rounds_operands = rounds
    World(ControlChannel(RankInfo(0, str(tmp_path / "crew")), 1), ops).connect(group)
    try:
        for collective in (Group.all_gather, Group.all_to_all):
            assert collective(group, torch.empty(3, 7), x).equal(x)
            low_precision = collective(group.low_precision, torch.empty(3, 7), x)
            assert low_precision.equal(x.bfloat16().float() if rounds else x)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("merge", ["a2a", "ag_rs"])
def test_a_shared_context_sends_queries_and_answers_roughly_and_log_sums_exactly(merge):
    split = Sharding(Settings(model="", **parallel_settings(f"tp=2 dcp=2 merge={merge}")))
    builder = Mock(sharding=split)
    builder.scratch = lambda name, width: Mock(rows=lambda count: torch.zeros(count, width))
    exact, low_precision = split.context, Group(0, 2)
    exact.low_precision, exact.exchange, low_precision.exchange = low_precision, Mock(), Mock()
    attention = ContextParallelAttention(builder, num_heads=3, head_dim=8)
    attention(Mock(), Mock(), torch.zeros(1, 24), out=torch.zeros(1, 24))
    widths = [
        [call.args[1].shape[1] for call in g.exchange.mock_calls] for g in (exact, low_precision)
    ]
    assert widths == [[6], [24, 48]] and TritonOps.rounds_operands
