"""Why a client gets no transcript. Each protocol passes this on in its own way."""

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
