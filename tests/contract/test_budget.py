"""Budgets of memory: who may overdraw one, and who waits."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker.contract.budget import Account, Budget, ClientLeftError
from stoker.contract.errors import RequestError
from support.processes import wait_for


def test_a_budget_lets_one_holder_overdraw_and_the_others_wait():
    budget, (first, second, third, fourth) = Budget(10), [object() for _ in range(4)]
    assert budget.ask(first, 8) is None and budget.ask(second, 1000) is None
    waiting = budget.ask(third, 5)
    assert not waiting.done() and budget.ask(fourth, 2) is None
    budget.release(fourth)
    assert not waiting.done()
    budget.release(first)
    assert waiting.done() and not budget.contended


def test_a_wait_for_a_budget_ends_when_the_client_leaves():
    kept = Budget(10)
    holder, waiter = Account(kept), Account(kept)
    holder.keep(20, "images", "messages")
    with ThreadPoolExecutor(1) as pool:
        waited = pool.submit(waiter.keep, 20, "images", "messages")
        wait_for(lambda: kept.contended)
        waiter.leave()
        assert isinstance(waited.exception(60), ClientLeftError)
    with pytest.raises(RequestError, match=r"With its images, .* limit for one request"):
        holder.keep(11, "images", "messages")
