"""The calls that bring a new worker to the state of the others, such as a pause."""

from collections.abc import Hashable

from msgspec.structs import replace

from stoker.contract.messages import AnyCall


class StandingCalls:
    """A restarted or added worker answers all of these before it gets any other call or request.

    A change here tells the running workers nothing, so its maker also sends them the call. A worker
    may thus get a call twice, and the second must change nothing. A worker that answers a standing
    call with an error is given up, since it would serve differently from the others.
    """

    def __init__(self) -> None:
        self._calls: dict[Hashable, tuple[bool, AnyCall]] = {}

    def set(self, key: Hashable, call: AnyCall, *, last: bool = False) -> None:
        """Calls go in the order in which their keys were first set, and `last` ones at the end."""
        self._calls[key] = last, call

    def clear(self, key: Hashable) -> None:
        self._calls.pop(key, None)

    def messages(self) -> list[AnyCall]:
        """Returns the calls in order. Their ids are negative, unlike those of any other call."""
        entries = sorted(self._calls.values(), key=lambda entry: entry[0])
        return [replace(call, call_id=-1 - index) for index, (_, call) in enumerate(entries)]
