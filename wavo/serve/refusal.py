"""Why a client gets no transcript. Each protocol passes this on in its own way."""

import json
from typing import Any, Self, TypeVar

from starlette.responses import JSONResponse

_RETRY_SECONDS = 2


class RefusalError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self._param = status, param
        self.code = code or ("invalid_value" if status == 400 else None)

    @property
    def details(self) -> dict[str, str | None]:
        """In OpenAI's shape."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"message": str(self), "type": kind, "param": self._param, "code": self.code}

    def response(self) -> JSONResponse:
        headers = {"Retry-After": str(_RETRY_SECONDS)} if self.status in (429, 503) else {}
        if self.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return JSONResponse({"error": self.details}, self.status, headers)


def quoted(value: object) -> str:
    """A client's value, short and safe to send back."""
    return f"{value!a:.60}"


# Takes values out of a client's JSON, and names any that is wrong.

T = TypeVar("T")

_KINDS = {str: "text", int: "a whole number", list: "a list", dict: "an object"}


class Fields:
    """A key that is null gives the default."""

    def __init__(self, values: dict[str, Any], place: str = "") -> None:
        self.values, self._place = values, place

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            values = json.loads(text)
        except (ValueError, RecursionError):
            values = None
        if not isinstance(values, dict):
            raise RefusalError(400, "each message must be a JSON object, sent as text", code="invalid_json")
        return cls(values)

    def get(self, key: str, default: T) -> T:
        """Of the default's type."""
        value, kind = self.values.get(key), type(default)
        if value is None:
            return default
        if type(value) is not kind:
            raise self.refusal(key, f"must be {_KINDS[kind]}")
        return value

    def within(self, key: str) -> Self:
        return type(self)(self.get(key, dict[str, Any]()), f"{self._place}{key}.")

    def texts(self, key: str) -> list[str]:
        values = self.get(key, list[str]())
        if not all(isinstance(value, str) for value in values):
            raise self.refusal(key, "must be a list of texts")
        return values

    def whole_number(self, key: str, default: int, low: int, high: int) -> int:
        if not low <= (value := self.get(key, default)) <= high:
            raise self.refusal(key, f"must be from {low} to {high}")
        return value

    def refusal(self, key: str, rule: str) -> RefusalError:
        place = self._place + key
        return RefusalError(400, f"{place} {rule}, not {quoted(self.values.get(key))}", param=place)
