"""What every route needs: the engine, and the server's settings."""

import time

from stoker.api.options import ServerOptions
from stoker.contract.errors import RequestError, brief
from stoker.engine.engine import Engine


class Service:
    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self.engine = engine
        self.options = options
        self.names = options.served_model_name
        self.created = int(time.time())

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            raise RequestError(
                f"The model {brief(name, 200)} does not exist. "
                f"Served here: {', '.join(self.names)}.",
                "model",
                status=404,
            )
