"""An error, in OpenAI's form or in Anthropic's."""

import logging
from http import HTTPStatus
from typing import Any, Final

from bitlathe.errors import BitlatheError, ContextError

_ANTHROPIC_KINDS: Final[dict[int, str]] = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "api_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}


class ApiError(BitlatheError):
    def __init__(
        self, message: str, code: str, status: int = HTTPStatus.BAD_REQUEST, parameter: str | None = None
    ) -> None:
        super().__init__(message)
        self.code, self.status, self.parameter = code, status, parameter

    @staticmethod
    def of(error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case ContextError():
                return ApiError(str(error), "context_length_exceeded")
            case BitlatheError():
                return ApiError(str(error), "invalid_request")
        return ApiError.failure(error)

    @staticmethod
    def failure(error: Exception) -> "ApiError":
        """Log a fault of the server's, and make it a 500. Only the log has the details of an unforeseen one."""
        is_foreseen = isinstance(error, BitlatheError | MemoryError)
        logging.getLogger("bitlathe").error("a request failed: %s", error, exc_info=None if is_foreseen else error)
        message = str(error) if is_foreseen else "the server failed. Its log says why."
        return ApiError(message, "server_error", HTTPStatus.INTERNAL_SERVER_ERROR)

    @property
    def body(self) -> dict[str, Any]:
        kind = "rate_limit_error" if self.status == HTTPStatus.TOO_MANY_REQUESTS else "invalid_request_error"
        kind = "server_error" if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR else kind
        return {"error": {"message": str(self), "type": kind, "param": self.parameter, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}
