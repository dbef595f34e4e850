"""The methods of `LLM` and `AsyncLLM` for controlling the engine."""

from stoker.contract.messages import ResetPrefixCache
from stoker.engine.engine import Engine
from stoker.engine.offline.arguments import known_arguments_only
from stoker.engine.offline.client import Client


class ControlMethods(Client):
    @known_arguments_only
    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Empties the prefix cache of every replica, and returns whether all were emptied."""
        return all(self._run(Engine.call, ResetPrefixCache))


class AsyncControlMethods(Client):
    pass
