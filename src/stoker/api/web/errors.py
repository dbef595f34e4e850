"""Turns an exception into an HTTP status, a message and OpenAI's error object."""

from stoker.api.web.http import Json
from stoker.contract.errors import EngineError, RequestError

_ERROR_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


def error_status(error: Exception) -> int:
    return error.status if isinstance(error, RequestError) else 500


def error_message(error: Exception) -> str:
    """Returns what the client may be told. An unexpected error's own text stays in the log."""
    return str(error) if isinstance(error, RequestError | EngineError) else "Internal error."


def error_body(error: Exception) -> Json:
    status = error_status(error)
    param = getattr(error, "param", None)
    error_type = _ERROR_TYPES.get(status, "BadRequestError")
    if param in ("response_id", "previous_response_id"):  # The Responses API has its own name.
        error_type = "invalid_request_error"
    elif param == "lora_name" and status == 400:  # So does vLLM, for an adapter's name.
        error_type = "InvalidUserInput"
    message = error_message(error)
    return {"error": {"message": message, "type": error_type, "param": param, "code": status}}
