"""Errors as HTTP sees them. Each dialect turns a `Failure` into its own shape."""

from collections.abc import Callable
from typing import Any

from plait.errors import ContextLengthError, NoRoomError, PlaitError, UnavailableError


class Failure(PlaitError):
    """Raise this for a status of your choosing; any other `PlaitError` gets one by its class."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param


ErrorShape = Callable[[Failure], dict[str, Any]]


def as_failure(error: BaseException) -> Failure:
    match error:
        case Failure():
            return error
        case ContextLengthError():
            return Failure(400, str(error), "context_length_exceeded")
        case NoRoomError() | MemoryError():
            return Failure(503, str(error) or "out of memory")
        case UnavailableError():
            return Failure(503, str(error), "unavailable")
        case PlaitError():
            return Failure(400, str(error))
    return Failure(500, f"internal error ({type(error).__name__}); the server's log says where")


def openai_error(failure: Failure) -> dict[str, Any]:
    kinds = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
    kind = kinds.get(failure.status, "invalid_request_error" if failure.status < 500 else "server_error")
    return {"error": {"message": failure.message, "type": kind, "param": failure.param, "code": failure.code}}
