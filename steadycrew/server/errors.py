"""Errors as HTTP answers, with only as much detail as their reader may have."""

from __future__ import annotations

import traceback
from http import HTTPStatus

import structlog
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from steadycrew.core import errors
from steadycrew.core.base import Json, sentence, valid_text
from steadycrew.core.secrets import redact
from steadycrew.core.wire.data import ErrorInfo

log = structlog.get_logger("steadycrew")

_STATUSES: dict[type[errors.SteadycrewError], int] = {
    errors.LimitError: 413,
    errors.UsageError: 400,
    errors.UnknownCrewError: 404,
    errors.TurnConflictError: 409,
    errors.SessionBusyError: 409,
    errors.DecisionError: 409,
    errors.OldWorkerError: 409,
    errors.StateLostError: 410,
    errors.EncryptionError: 500,
    errors.WrongKeyError: 500,
}
_TYPES = {401: "SignInError", 403: "ForbiddenError", 404: "NotFoundError", 413: "LimitError"}
NOT_FOUND = "There is no such thing. It may have expired, or belong to somebody else. Check its id."
_NO_ROUTE = "There is no such page or route. /openapi.json lists the routes."
_FAULTS_SHOWN = 5


class ErrorDetail(BaseModel):
    type: str
    message: str


class ErrorBody(BaseModel):
    error: ErrorDetail


class Refusal(Exception):
    """An answer other than success. Its message is fit for the caller to read."""

    def __init__(self, status: int, type: str, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.type, self.message, self.headers = status, type, valid_text(message), headers or {}

    @property
    def body(self) -> Json:
        return {"error": {"type": self.type, "message": self.message}}


class MissingWithCause(errors.NotFoundError):
    """A 404 whose message is shown, since its reader may know what exists."""


def forbidden(message: str) -> Refusal:
    return Refusal(403, _TYPES[403], message)


def not_found() -> Refusal:
    return Refusal(404, _TYPES[404], NOT_FOUND)


def not_signed_in(message: str) -> Refusal:
    return Refusal(401, _TYPES[401], message, {"WWW-Authenticate": "Bearer"})


def unavailable(*servers: str) -> Refusal:
    message = f"{' and '.join(servers)} can't be reached. Try again in a moment."
    return Refusal(503, errors.ServerError.__name__, message, {"Retry-After": "2"})


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, RequestValidationError):
        return Refusal(400, errors.UsageError.__name__, _faults_of(error))
    if isinstance(error, HTTPException):
        status = error.status_code
        if isinstance(error.__cause__, Refusal):  # FastAPI wraps whatever is raised while it reads a body.
            return error.__cause__
        is_bare = error.detail == HTTPStatus(status).phrase
        message = _NO_ROUTE if status == 404 and is_bare else sentence(str(error.detail))
        return Refusal(status, _TYPES.get(status, "UsageError"), message, dict(error.headers or {}))
    if isinstance(error, MissingWithCause):
        return Refusal(404, _TYPES[404], error.message)
    if isinstance(error, errors.SteadycrewError):
        for kind, status in _STATUSES.items():
            if isinstance(error, kind):
                return Refusal(status, ErrorInfo.of(error).type, error.message)
    # These two get the same answer, or the difference would tell what exists.
    if isinstance(error, errors.NotFoundError | errors.AccessError):
        return not_found()
    if isinstance(error, errors.ServerError):  # Its message has the server's address.
        log.warning("a request failed", error=error.message)
        return unavailable("Redis" if "Redis" in error.message else "Temporal")
    # As text, since some log formats would add each frame's variables, and with them the caller's token.
    log.error("a request failed", error=redact("".join(traceback.format_exception(error))))
    return Refusal(500, errors.InternalError.__name__, "The server failed. Its log has the cause.")


def _faults_of(error: RequestValidationError) -> str:
    faults = []
    for fault in error.errors()[:_FAULTS_SHOWN]:
        if fault["type"] == "json_invalid":
            return f"The body is not JSON. Its first fault is at character {fault['loc'][-1]}."
        if tuple(fault["loc"]) == ("body",) and fault["type"] != "value_error":
            return "The body must be a JSON object, sent with Content-Type: application/json."
        place = ".".join(str(part)[:80] for part in fault["loc"][1:]) or fault["loc"][0]
        cause = "there is no such field" if fault["type"] == "extra_forbidden" else fault["msg"]
        faults.append(sentence(f"{place}: {cause.removeprefix('Value error, ')}"))
    return " ".join(faults)
