"""Tracks which LoRA adapters one worker holds, and sends it each one ahead of its first use."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from stoker.contract.messages import AdapterPart, AddAdapter, ToWorker

if TYPE_CHECKING:
    from stoker.lora.adapter import Adapter


class SentAdapters:
    """A new worker gets a new one of these, which is all that adapters need to survive a crash."""

    def __init__(self, most_held: int) -> None:
        """The worker holds more than `most_held` only while its requests need more."""
        self._most_held = most_held
        self._held: OrderedDict[bytes, None] = OrderedDict()  # digests, least recently used first

    def messages_for(
        self, needed: "Iterable[Adapter | None]", in_use: "Iterable[Adapter | None]"
    ) -> list[ToWorker]:
        """Returns what the worker lacks of `needed`. `in_use` has all that it must keep."""
        messages: list[ToWorker] = []
        kept: set[bytes] | None = None  # Finding these takes a pass over all live requests.
        for adapter in filter(None, needed):
            digest = adapter.digest
            if digest not in self._held:
                if kept is None:
                    kept = {each.digest for each in in_use if each}
                idle = [each for each in self._held if each not in kept]
                evicted = idle[: max(0, len(self._held) + 1 - self._most_held)]
                for each in evicted:
                    del self._held[each]
                # A view is encoded as bytes are, by the thread that writes to the socket.
                messages += [AdapterPart(cast(bytes, part)) for part in adapter.parts()]
                messages.append(AddAdapter(digest, adapter.config, evicted))
            self._held[digest] = None
            self._held.move_to_end(digest)
        return messages
