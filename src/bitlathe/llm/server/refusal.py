"""An error in OpenAI's form."""

import logging
from http import HTTPStatus
from typing import Any

from bitlathe.errors import BitlatheError, ContextError


class Refusal(BitlatheError):
    def __init__(
        self, message: str, code: str, status: int = HTTPStatus.BAD_REQUEST, parameter: str | None = None
    ) -> None:
        super().__init__(message)
        self.code, self.status, self.parameter = code, status, parameter

    @staticmethod
    def of(error: Exception) -> "Refusal":
        match error:
            case Refusal():
                return error
            case ContextError():
                return Refusal(str(error), "context_length_exceeded")
            case BitlatheError():
                return Refusal(str(error), "invalid_request")
        return Refusal.failure(error)

    @staticmethod
    def failure(error: Exception) -> "Refusal":
        """No fault of the client's. Only the log has the details of an error that was not foreseen."""
        is_foreseen = isinstance(error, BitlatheError | MemoryError)
        logging.getLogger("bitlathe").error("a request failed: %s", error, exc_info=None if is_foreseen else error)
        message = str(error) if is_foreseen else "the server failed. Its log says why."
        return Refusal(message, "server_error", HTTPStatus.INTERNAL_SERVER_ERROR)

    @property
    def body(self) -> dict[str, Any]:
        kind = "rate_limit_error" if self.status == HTTPStatus.TOO_MANY_REQUESTS else "invalid_request_error"
        kind = "server_error" if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR else kind
        return {"error": {"message": str(self), "type": kind, "param": self.parameter, "code": self.code}}
