"""The processes of one replica, as the front sees them."""

import contextlib
import selectors

from stoker.contract.messages import Abort
from stoker.contract.settings import Settings
from stoker.engine.replicas.ranks import Ranks
from support.processes import wait_for


def test_a_rank_that_exits_between_two_readings_still_gives_its_reason():
    with (
        selectors.DefaultSelector() as selector,
        contextlib.closing(Ranks(Settings(model="m"), selector, None)) as ranks,
    ):
        ranks.send(Abort([0]))  # A worker fails unless its first message is a `Start`.
        wait_for(lambda: ranks.is_any_lost)
        ranks.kill(timeout=1)
        wait_for(ranks.poll_crash)
        assert ranks.poll_crash().cause.startswith("rank 0 failed: ")
