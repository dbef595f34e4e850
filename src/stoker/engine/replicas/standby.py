"""How the replicas behave while the engine is paused or asleep."""

from dataclasses import dataclass


@dataclass
class Standby:
    """All replicas share one, so that a replica which is added later behaves alike."""

    holds_requests: bool = False  # Live requests stay in the front, and no worker has any.
    defers_restarts: bool = False  # A worker that dies is replaced only once a call needs it.
