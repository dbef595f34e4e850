"""How the parts of a worker show the front that a start is still moving."""


class Progress:
    """This one tells nobody, which suits a worker that has no front."""

    def pulse(self) -> None:
        """Called as work gets done, and never while waiting, so that a hang shows as silence."""

    def begin(self, activity: str, advice: str = "") -> None:
        """Names what this rank does from now on, for the error that a crash or a hang would give.

        `activity` follows the word "while", and `advice` says what is known to cure a fault there.
        """
