"""What every route needs: the engine, and the names that it goes by."""

import time

from stoker.contract.errors import RequestError, brief
from stoker.engine.engine import Engine


class Service:
    def __init__(self, engine: Engine, names: list[str]) -> None:
        self.engine = engine
        self.names = names  # the first goes in replies and metrics
        self.created = int(time.time())

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            raise RequestError(
                f"The model {brief(name, 200)} does not exist. "
                f"Served here: {', '.join(self.names)}.",
                "model",
                status=404,
            )
