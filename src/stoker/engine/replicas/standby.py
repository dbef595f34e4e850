"""How the replicas behave while the engine is paused or asleep."""

from dataclasses import dataclass

from stoker.contract.messages import SetMemory


@dataclass
class Standby:
    """All replicas share one, so that a replica which is added later behaves alike."""

    holds_requests: bool = False  # Live requests stay in the front, and no worker has any.
    defers_restarts: bool = False  # A worker that dies is replaced only once a call needs it.
    sleep_call: SetMemory | None = None  # A new worker answers this before anything else.
