"""What every route needs: the engine, and the server's settings."""

import time

from stoker.api.options import ServerOptions
from stoker.api.silence import Silences
from stoker.contract.errors import RequestError, brief
from stoker.engine.engine import Engine


class Service:
    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self.engine = engine
        self.options = options
        self.names = options.served_model_name
        self.silences = Silences()
        self.created = int(time.time())

    def check_room(self, choices: int = 1) -> None:
        """Routes ask before they tokenise, so that a refusal is cheap, and jobs ask again."""
        live, limit = len(self.engine.live), self.options.max_num_queued_reqs
        if live and live + choices > limit:  # an idle server takes any one request
            raise RequestError(
                f"The server is overloaded: {live} requests are running or waiting, and its limit "
                f"is {limit}. Try again shortly.",
                status=429,
            )

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            raise RequestError(
                f"The model {brief(name, 200)} does not exist. "
                f"Served here: {', '.join(self.names)}.",
                "model",
                status=404,
            )
