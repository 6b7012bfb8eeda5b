"""Files from the Hugging Face hub, in its own cache."""

import contextlib
import shutil
from pathlib import Path

from huggingface_hub import constants

from wavo.errors import ModelError, reason
from wavo.files.store import writing

_REFUSALS = (401, 403, 407, 429, 451)


def cached(repository: str, filename: str) -> Path | None:
    """Looks in the cache's documented layout: importing the client takes longer than loading a model."""
    folder = _folder(repository)
    with contextlib.suppress(OSError, ValueError):
        path = folder / "snapshots" / (folder / "refs" / "main").read_text().strip() / filename
        return path if path.is_file() else None
    return None


def download(repository: str, filename: str) -> Path:
    if path := download_if_present(repository, filename):
        return path
    raise ModelError(f"{repository}: the hub has no file {filename} there")


def download_if_present(repository: str, filename: str) -> Path | None:
    if path := cached(repository, filename):
        return path
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, filename))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the client lets through whatever its HTTP library of the day raises
        if any(_folder(repository).glob(f".no_exist/*/{filename}")):  # offline, but known to be absent
            return None
        raise ModelError(f"{repository}: cannot download {filename}: {_explain(error)}") from error


def remove(repository: str, filename: str | None) -> bool:
    """Removes one file, or with None the whole repository. Returns whether there was anything."""
    folder = _folder(repository)
    with writing(folder):
        if filename is None:
            if existed := folder.exists():
                shutil.rmtree(folder)
            return existed
        links = list(folder.glob(f"snapshots/*/{filename}"))
        for link in links:
            blob = link.resolve()
            link.unlink()
            if not any(other.resolve() == blob for other in folder.glob("snapshots/*/*")):
                blob.unlink(missing_ok=True)
        return bool(links)


def _folder(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"))


def _explain(error: BaseException) -> str:
    """The client reports a refusal as a lost connection, and keeps the status on the error's cause."""
    if constants.HF_HUB_OFFLINE:
        return "it is not on this machine, and HF_HUB_OFFLINE is set"
    cause = error
    while not (status := getattr(getattr(cause, "response", None), "status_code", None)) and cause.__cause__:
        cause = cause.__cause__
    if status in _REFUSALS:
        return f"the hub refused the request (HTTP {status})"
    if status:
        return f"the hub has no such repository (HTTP {status})" if status == 404 else f"the hub failed (HTTP {status})"
    is_local = isinstance(error, OSError) and error.errno is not None
    return reason(error) if is_local else f"the connection to {constants.ENDPOINT} failed ({reason(cause)})"
