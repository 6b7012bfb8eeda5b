"""Everything that wavo raises or warns."""

import re
import warnings


class WavoError(Exception):
    """Base of every error that wavo raises on purpose. Its message is one line that names the cause."""

    def __str__(self) -> str:
        return _one_line(super().__str__())  # it may quote a file


class ModelError(WavoError):
    """A model cannot be found, fetched, read or run."""


class AudioError(WavoError):
    """A recording or a microphone cannot be read."""


class DeviceError(WavoError):
    """A device is missing, too small, lost, or gives wrong results."""


class UsageError(WavoError, ValueError):
    """An argument is out of range, or an object is used after it was closed."""


class OutputError(WavoError):
    """A file cannot be written."""


class DeviceMemoryError(DeviceError):
    """The work does not fit on the device; less of it at a time may."""


class NonFiniteError(ModelError):
    """The logits hold NaN or infinity: either the weights or the device are at fault."""

    def __str__(self) -> str:
        return "the model's logits are not finite: its weights are damaged, or the device computes wrongly"


class WavoWarning(UserWarning):
    """The work went on, but something happened that the user should know."""


def warn(message: str) -> None:
    warnings.warn(_one_line(message), WavoWarning, stacklevel=2)


def reason(error: BaseException) -> str:
    """Returns another library's error as a phrase that fits inside one of wavo's messages."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(str(text).split())[:300]


def _one_line(text: str) -> str:
    """Replaces line ends and other control characters with visible escapes."""
    return re.sub("[\x00-\x08\x0a-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
