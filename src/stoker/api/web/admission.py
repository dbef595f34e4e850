"""The limits that all requests share, which bound the front's memory and threads.

A request is *preparing* from the arrival of its whole body until the engine has its prompts. In
that time it is parsed, rendered and tokenised.
"""

import asyncio
import contextlib
import contextvars
import ctypes
from concurrent.futures import ThreadPoolExecutor

from stoker.contract.budget import Account, Budget, current_account
from stoker.contract.errors import RequestError

BODY_BUDGET_BYTES = 64 << 20  # the size of each of the two budgets for bodies
# Only this many requests begin to prepare at once, since their threads compete with the event loop
# for the GIL.
MAX_STARTING = 16
_TRIM_DELAY_SECONDS = 1


class AdmissionControl:
    """Holds the server's memory budgets and its preparing threads. Only the event loop uses it."""

    def __init__(self, max_preparing: int, cache_bytes: int) -> None:
        self.max_preparing = max_preparing
        self.preparing: set[Account] = set()
        # A body holds part of a budget from its first byte until it has been prepared. Large
        # bodies have a budget of their own, so that they never keep small ones waiting.
        self.small_body_budget = Budget(BODY_BUDGET_BYTES)
        self.large_body_budget = Budget(BODY_BUDGET_BYTES)
        # This covers what requests keep until their replies end, such as images and logprobs.
        self.kept_budget = Budget.beside_cache(cache_bytes)
        self.starting = asyncio.Semaphore(MAX_STARTING)
        # A thread is made only when none is idle, and `max_preparing` bounds how many are busy.
        self.threads = ThreadPoolExecutor(max_preparing, "stoker-prepare")
        self._trim_is_scheduled = False

    def begin_preparing(self, account: Account) -> None:
        """Counts the request as preparing, or raises a 429 if too many already are."""
        if len(self.preparing) >= self.max_preparing:
            raise overload_error(len(self.preparing), self.max_preparing)
        self.preparing.add(account)

    def num_others_preparing(self) -> int:
        """Returns how many requests are preparing, apart from the current one."""
        if current_account.get() in self.preparing:
            return len(self.preparing) - 1
        return len(self.preparing)

    def schedule_malloc_trim(self) -> None:
        """Returns freed memory to the system soon. malloc would otherwise keep it for reuse."""
        if self._trim_is_scheduled:
            return
        self._trim_is_scheduled = True
        loop = asyncio.get_running_loop()

        def trim() -> None:
            self._trim_is_scheduled = False
            with contextlib.suppress(AttributeError, RuntimeError):  # not glibc, or shutting down
                loop.run_in_executor(None, ctypes.CDLL(None).malloc_trim, 0)

        # An empty context keeps the timer from holding on to the current request.
        loop.call_later(_TRIM_DELAY_SECONDS, trim, context=contextvars.Context())


def overload_error(load: int, limit: int) -> RequestError:
    return RequestError(
        f"The server is overloaded: {load} requests are running or waiting, and its limit "
        f"is {limit}. Try again shortly.",
        status=429,
    )
