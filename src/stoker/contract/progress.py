"""The interface by which a worker's parts show the front that they are making progress."""

from stoker.contract.messages import WeightCacheNews


class Progress:
    """Does nothing, which suits a worker without a front. `FrontLink` sends the messages."""

    def pulse(self) -> None:
        """Gives a heartbeat. Call it as work gets done and never in a wait, so a hang is silent."""

    def begin(self, activity: str, advice: str = "") -> None:
        """Names what this rank does from now on, for the error that a crash or a hang would give.

        `activity` follows the word "while", and `advice` says what is known to cure a fault there.
        """

    def tell(self, news: WeightCacheNews) -> None:
        """Passes on news for the log. Any thread may call it."""
