"""Errors that are shown to the user without a traceback, and helpers for wording them."""


class StartupError(ValueError):
    """The model, the settings or the machine rule out serving."""


class RequestError(ValueError):
    """A mistake in one request. `param` names the field, where there is one."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status


class ArgumentError(RequestError, TypeError):
    """A Python call has an argument that is unknown or of the wrong type.

    Python and vLLM raise `TypeError` for that, and the manual promises `ValueError`.
    """


class PromptTooLongError(RequestError):
    def __init__(self, tokens: int, limit: int, *, is_lower_bound: bool = False) -> None:
        count = f"at least {tokens}" if is_lower_bound else str(tokens)
        # Agents look for "maximum context length is N tokens" before they shorten a history.
        super().__init__(
            f"This model's maximum context length is {limit} tokens. However, your prompt has "
            f"{count} tokens, which leaves no room for a reply.",
            "prompt",
        )
        self.tokens = tokens
        self.limit = limit


class EngineError(RuntimeError):
    """A well-formed request could not be served."""


def interrupted_error() -> RequestError:
    """Returns the error for an aborted request that has no way to give a partial result."""
    return RequestError("This request was aborted by a pause, a sleep or an abort.", status=503)


def explained(error: Exception) -> str:
    """Returns the error as one line for a terminal."""
    if isinstance(error, OSError) and error.strerror:
        if error.filename:
            return f"{error.strerror}: {short_repr(error.filename, 200)}"
        return error.strerror
    return " ".join(str(error).splitlines())


def short_repr(value: object, limit: int = 60) -> str:
    """Returns a user's value as one short, escaped line, fit for an error or a log."""
    text = repr(value[: limit + 1] if isinstance(value, str) else value)
    return text if len(text) <= limit else text[:limit] + "..."


def size_text(size: float) -> str:
    """Returns a number of bytes as text, such as "1.5 GiB"."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} bytes"
