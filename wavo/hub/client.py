"""Downloads from the Hugging Face hub. Its client is slow to import, so each function imports what it uses."""

from collections.abc import Callable
from pathlib import Path

from huggingface_hub import constants

from wavo.errors import ModelError, reason
from wavo.hub import hf_cache

_REFUSALS = (401, 403, 407, 429, 451)  # HTTP statuses with which the hub or a proxy declines to serve a file


class NotServedError(ModelError):
    """The hub answered, but would not serve the file. The connection works, so another file is worth trying."""


def download(repository: str, filename: str) -> Path:
    if path := download_if_present(repository, filename):
        return path
    raise NotServedError(f"{repository}: the hub has no such repository, or no {filename} in it")


def download_if_present(repository: str, filename: str) -> Path | None:
    if isinstance(entry := _cache_entry(repository, filename), str):
        return Path(entry)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, filename))
    except Exception as error:  # the client lets through whatever its HTTP library raises
        if is_known_absent(repository, filename) or _status(error) == 404:
            return None
        raise _failure(repository, filename, error) from error


def in_one_revision(repository: str, download_all: Callable[[], Path]) -> Path:
    """Returns the path that `download_all` returns, and makes sure that all its files are of one revision.

    If the branch moved on meanwhile, `download_all` runs again. Unchanged files are not transferred twice.
    """
    first = download_all()
    return first if hf_cache.current_revision(repository) in first.parts else download_all()


def probe(repository: str, filename: str) -> None:
    """Raises what a download would, but at once. A download tries for half a minute to reach the hub."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(repository, filename))
    except Exception as error:
        raise _failure(repository, filename, error) from error


def list_files(repository: str) -> list[str]:
    from huggingface_hub import model_info  # unlike list_repo_files, it takes a time limit

    try:
        info = model_info(repository, timeout=constants.HF_HUB_ETAG_TIMEOUT, expand=["siblings"])
    except Exception as error:
        has_answered = _status(error) or isinstance(error, ValueError)  # a ValueError: the answer is not JSON
        failure = NotServedError if has_answered else ModelError
        raise failure(f"{repository}: cannot list its files: {_explain(error)}") from error
    return [sibling.rfilename for sibling in info.siblings or []]


def is_known_absent(repository: str, filename: str) -> bool:
    """Whether the cache records that the last fetched revision lacks the file. This works offline too."""
    from huggingface_hub import _CACHED_NO_EXIST  # public, despite its name

    return _cache_entry(repository, filename) is _CACHED_NO_EXIST


def _failure(repository: str, filename: str, error: Exception) -> ModelError:
    failure = NotServedError if _status(error) in _REFUSALS else ModelError
    return failure(f"{repository}: cannot download {filename}: {_explain(error)}")


def _cache_entry(repository: str, filename: str) -> object:
    """Returns a path as text, the client's sentinel for a file that the hub is known to lack, or None."""
    from huggingface_hub import try_to_load_from_cache

    try:
        return try_to_load_from_cache(repository, filename)
    except (OSError, ValueError):  # an unreadable cache or a bad name, which a download then reports
        return None


def _status(error: BaseException | None) -> int | None:
    """Returns the HTTP status of an error or of its cause. The client wraps a refusal in a connection error."""
    status: int | None = getattr(getattr(error, "response", None), "status_code", None)
    return status or (_status(error.__cause__) if error else None)


def _explain(error: Exception) -> str:
    if constants.HF_HUB_OFFLINE:
        return "it is not on this machine, and HF_HUB_OFFLINE is set"
    if _status(error) == 404:
        return "the hub has no such repository or file (HTTP 404)"
    if status := _status(error):
        return f"the hub {'refused the request' if status in _REFUSALS else 'failed'} (HTTP {status})"
    if isinstance(error, OSError) and error.errno:
        return reason(error)
    return f"the connection to {constants.ENDPOINT} failed ({reason(error.__cause__ or error)})"
