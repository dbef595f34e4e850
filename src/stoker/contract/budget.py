"""Limits the memory and work that the server's requests take in the front, together and singly.

The server gives each request an `Account`, which code on any thread finds through a context
variable. Outside a server there is no account: one caller works at a time, and nothing waits.
"""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from contextvars import ContextVar

from stoker.contract.errors import RequestError, size_text

LEAST_SHARED_BYTES = 128 << 20  # the smallest budget that `Budget.beside_cache` makes
FREE_BYTES = 64 << 10  # A smaller amount needs no reservation.


class ClientLeftError(Exception):
    """The client has disconnected, so nobody waits for the result of this work."""


class Budget:
    """An amount, usually of bytes, that holders take bit by bit and give back all at once.

    One holder at a time may overdraw it, by any amount. So holders that each need more cannot
    deadlock, and one that needs more than the capacity still gets a turn.
    The total held is at most the capacity plus what one holder needs.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._lock = threading.Lock()
        self._held: dict[object, int] = {}  # the amount of each holder but the overdrawn one
        self._used = 0  # the sum of those amounts
        self._overdrawn: object | None = None
        self._waiting: dict[object, tuple[int, Future[None]]] = {}  # oldest first

    @classmethod
    def of_turns(cls, turns: int) -> "Budget":
        """Returns a semaphore: holders take 1 each, and `turns` of them may hold it at once."""
        return cls(turns - 1)  # the last turn is the overdraft

    @classmethod
    def beside_cache(cls, cache_bytes: int) -> "Budget":
        """Returns a budget of bytes that grows with the KV cache, as concurrency does."""
        return cls(max(LEAST_SHARED_BYTES, cache_bytes // 8))

    @property
    def contended(self) -> bool:
        """Whether any holder is waiting."""
        return bool(self._waiting)

    def is_held_by(self, holder: object) -> bool:
        with self._lock:
            return holder is self._overdrawn or holder in self._held

    def ask(self, holder: object, amount: int) -> Future[None] | None:
        """Returns None if the amount is granted now, and otherwise a future of the grant."""
        with self._lock:
            if self._grant(holder, amount):
                return None
            granted = Future[None]()
            self._waiting[holder] = amount, granted
            return granted

    def release(self, holder: object) -> None:
        """Takes back all that the holder has, and withdraws what it is waiting for."""
        with self._lock:
            self._waiting.pop(holder, None)
            if holder is self._overdrawn:
                self._overdrawn = None
            elif holder in self._held:
                self._used -= self._held.pop(holder)
            else:
                return
            for waiter, (amount, granted) in list(self._waiting.items()):
                if self._grant(waiter, amount):
                    del self._waiting[waiter]
                    if granted.set_running_or_notify_cancel():
                        granted.set_result(None)

    def _grant(self, holder: object, amount: int) -> bool:
        if holder is self._overdrawn:
            return True
        if self._used + amount <= self.capacity:
            self._held[holder] = self._held.get(holder, 0) + amount
            self._used += amount
            return True
        if self._overdrawn is None:
            self._overdrawn = holder
            self._used -= self._held.pop(holder, 0)
            return True
        return False


class Account:
    """One request's share of the budgets, and whether its client is still there.

    `kept` is the budget for the memory that requests keep until their replies have been sent.
    """

    # A single request may keep at most this many times the capacity of the shared budget.
    KEPT_FACTOR = 3

    def __init__(self, kept: Budget) -> None:
        self.client_left = False
        self.kept_bytes = 0
        self._kept = kept
        self._awaited: Future[None] | None = None

    def leave(self) -> None:
        """Records that the client has gone. Its work ends at its next check, or in its wait."""
        self.client_left = True
        if awaited := self._awaited:
            awaited.cancel()

    def ask(self, budget: Budget, amount: int) -> Future[None] | None:
        """Works like `Budget.ask`, but the future is cancelled if the client leaves."""
        granted = budget.ask(self, amount)
        self._awaited = granted
        if self.client_left:
            raise ClientLeftError
        return granted

    def take(self, budget: Budget, amount: int) -> None:
        """Blocks the calling thread until the amount is granted."""
        if granted := self.ask(budget, amount):
            try:
                granted.result()
            except CancelledError:
                raise ClientLeftError from None

    def keep(self, size: int, what: str, param: str) -> None:
        """Takes from the `kept` budget, or refuses a request that would keep too much."""
        self.kept_bytes += size
        if self.kept_bytes > (limit := self.KEPT_FACTOR * self._kept.capacity):
            raise RequestError(
                f"With its {what}, this request would hold over {size_text(limit)} of memory, "
                "which is the limit for one request. Split it into smaller ones.",
                param,
            )
        self.take(self._kept, size)


current_account = ContextVar[Account | None]("current_account", default=None)


def stop_if_client_left() -> None:
    """Raises `ClientLeftError` if the client has gone. Long work calls this between its parts."""
    if (account := current_account.get()) and account.client_left:
        raise ClientLeftError


def keep(size: int, what: str, param: str) -> None:
    """Waits until the current request may hold `size` more bytes to the end of its reply.

    `what` and `param` name the cause, for the error of a request that would hold too much.
    """
    if size and (account := current_account.get()):
        account.keep(size, what, param)


class MemoryMeter:
    """Adds up small amounts as they are allocated, and reserves their sum whenever it is large."""

    def __init__(self, *, what: str, param: str) -> None:
        self._what = what
        self._param = param
        self._unreserved_bytes = 0

    def add(self, num_bytes: int) -> None:
        self._unreserved_bytes += num_bytes
        if self._unreserved_bytes > FREE_BYTES:
            keep(self._unreserved_bytes, self._what, self._param)
            self._unreserved_bytes = 0


@contextlib.contextmanager
def borrowed(budget: Budget, amount: int = 1) -> Iterator[None]:
    """Waits for the amount and holds it during the block, which must not wait for any budget."""
    if (account := current_account.get()) is None:
        yield
        return
    try:
        account.take(budget, amount)
        yield
    finally:
        budget.release(account)
