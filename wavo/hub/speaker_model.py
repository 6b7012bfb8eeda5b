"""Opens the weights that tell speakers apart: the makers' file, from their hub or the user, known by its checksum."""

import hashlib
import logging
import os
from pathlib import Path

from wavo.errors import ModelError, reason
from wavo.formats.model_file import ModelFile, map_file
from wavo.formats.torch_zip import read_state_dict
from wavo.fs import cache_folder, write_atomically

FILENAME = "campplus_cn_en_common.pt"
URL = f"https://modelscope.cn/models/iic/speech_campplus_sv_zh_en_16k-common_advanced/resolve/v1.0.0/{FILENAME}"
_BYTES = 28_044_640
_SHA256 = "92f29b94e6948786a26778c9e302525d185bb08c8b9f5252ed98776902840199"
_VARIABLE = "WAVO_SPEAKER_MODEL"
_TIMEOUT_SECONDS = 30  # for each wait on the network

_log = logging.getLogger("wavo.choice")


def open_speaker_model() -> ModelFile:
    given = os.environ.get(_VARIABLE)
    data = _given(Path(os.path.expanduser(given))) if given else _cached_or_fetched()  # noqa: PTH111
    return ModelFile("the speaker model", {"general.architecture": "campplus"}, read_state_dict(data))


def _given(path: Path) -> bytes:
    path = path / FILENAME if os.path.isdir(path) else path  # noqa: PTH112 (pathlib's raises for a name too long)
    try:
        data = map_file(path)[: _BYTES + 1]
    except ModelError as error:
        raise ModelError(f"{_VARIABLE}: {error}") from error
    if not _is_intact(data):
        raise ModelError(f"{_VARIABLE}: {path} is damaged or another file, by its SHA-256; the right one is at {URL}")
    return data


def _cached_or_fetched() -> bytes:
    path = cache_folder() / "speakers" / FILENAME
    if os.path.isfile(path) and _is_intact(data := path.read_bytes()):  # noqa: PTH113
        return data
    import http.client  # slow to import, as is urllib

    try:
        data = _download()
    except (OSError, ValueError, http.client.HTTPException) as error:
        advice = f"get it by hand from {URL}, and give its path in {_VARIABLE}"
        raise ModelError(f"cannot download the speaker model: {reason(error)}; {advice}") from error
    write_atomically(path, data)
    return data


def _download() -> bytes:
    import urllib.request

    from huggingface_hub import constants  # its switch is the one by which users keep wavo off the network

    if constants.HF_HUB_OFFLINE:
        raise ValueError("HF_HUB_OFFLINE is set")
    _log.info("fetching the speaker model (%d MB) once", _BYTES // 10**6)
    with urllib.request.urlopen(URL, timeout=_TIMEOUT_SECONDS) as response:
        data: bytes = response.read(_BYTES + 1)
    if not _is_intact(data):
        raise ValueError("it was cut short" if len(data) < _BYTES else "what came has the wrong SHA-256")
    return data


def _is_intact(data: bytes) -> bool:
    return hashlib.sha256(data).hexdigest() == _SHA256
