"""The error that refuses a client's request, which each protocol reports in its own way; and checks of client JSON."""

import json
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
from starlette.responses import JSONResponse

T = TypeVar("T")
_RETRY_SECONDS = 2


class RefusalError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self._param = param  # the name of the request's field that is at fault
        self.code = code or ("invalid_value" if status == 400 else None)

    @property
    def is_for_idling(self) -> bool:
        """Whether a client that is alive is let go only since it sends no audio, which is no mistake."""
        return self.code == "idle"

    @property
    def details(self) -> dict[str, str | None]:
        """The error object, in OpenAI's format."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"message": str(self), "type": kind, "param": self._param, "code": self.code}

    def response(self) -> JSONResponse:
        headers = {"Retry-After": str(_RETRY_SECONDS)} if self.status in (429, 503) else {}
        if self.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return JSONResponse({"error": self.details}, self.status, headers)


def quoted(value: object) -> str:
    """A client's value, short and safe to send back."""
    return f"{value!a:.60}"  # its repr in ASCII, cut to 60 characters


def one_of(choices: Sequence[str], subject: str, value: str) -> str:
    if value not in choices:
        message = f"{subject} must be one of {', '.join(choices)}, not {quoted(value)}"
        raise RefusalError(400, message, param=subject.split()[-1])  # `subject` ends with the field's name
    return value


def json_object(text: str) -> dict[str, Any]:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise RefusalError(400, "each message must be a JSON object, sent as text", code="invalid_json")
    return values


def checked(values: dict[str, Any], shape: type[T]) -> T:
    """A client's JSON as a msgspec structure. A value that does not fit is refused, with its place."""
    try:
        return msgspec.convert(values, shape)
    except (msgspec.ValidationError, UnicodeError) as error:  # the latter for a lone surrogate, which JSON allows
        fault, _, place = str(error).removesuffix("`").rpartition(" - at `$.")  # msgspec says: FAULT - at `$.PLACE`
        message = f"{place}: {fault:.100}" if fault else f"{error!s:.100}"  # msgspec may quote a long value
        raise RefusalError(400, message, param=place if fault else None) from None
