"""Microphones, through PortAudio."""

import queue
import time
from collections.abc import Iterator
from typing import Any

from wavo.audio.live import BACKLOG_SECONDS, Source, take_waiting
from wavo.audio.samples import MAX_CHANNELS, Block, joined
from wavo.errors import AudioError, reason, warn

_CALLBACKS_PER_SECOND = 50
_START_SECONDS = 10.0  # the longest wait for the first audio; a wireless headset must first change its mode
_STALL_SECONDS = 3.0  # the longest wait for any later audio
_UNUSED_CHANNEL_SECONDS = 1.0  # channels that begin with this much of exact zeros have no microphone on them
_SILENT_SECONDS = 3.0  # a recording that begins with this much of exact zeros gets a warning
_SOUND_SERVERS = ("default", "sysdefault", "pulse", "pipewire")  # not hardware: they offer any number of channels


class Microphone(Source):
    """Records from the moment it is made. `wanted` is a device's index or part of its name; `channel` counts from 1."""

    def __init__(self, wanted: str | int | None, channel: int | None = None) -> None:
        device = _choose(wanted)
        super().__init__(device["name"])
        self._rate = round(device["default_samplerate"])
        self._has_overflowed = False
        self._was_behind = False
        self._opening_silence: float | None = 0.0  # in seconds; None once there has been sound, or a warning
        self._index = device["index"]
        # Begin with two channels, or up to `channel`: an audio interface puts the computer's output on the later ones.
        all_channels = min(device["max_input_channels"], MAX_CHANNELS)
        channels = min(all_channels, max(2, channel or 0))
        may_widen = channels < all_channels and not channel and self.name not in _SOUND_SERVERS
        self._fallback_channels = all_channels if may_widen else None  # opened if the first two are silent
        self._open(channels)

    def blocks(self) -> Iterator[Block]:
        """Yields all the waiting audio as one block, so that a slow reader makes fewer passes and loses no audio."""
        held: list[Block] = []  # opening silence, held back until the number of channels can no longer change
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_stopped:
            if not (audio := take_waiting(self._waiting)):
                if time.monotonic() > deadline:
                    remedy = "reconnect it, or pick another from `wavo devices`"
                    raise AudioError(f"microphone {self.name}: no audio is arriving; {remedy}")
                continue
            block = joined(held + audio)
            timeout = _STALL_SECONDS
            if not self._fallback_channels or block.samples.any():
                held = []
                self._fallback_channels = None
                yield self._checked(block)
            elif block.seconds < _UNUSED_CHANNEL_SECONDS:
                held = [block]
            else:
                self._widen(self._fallback_channels)
                held = []
                self._fallback_channels = None
                timeout = _START_SECONDS
            deadline = time.monotonic() + timeout
        if audio := held + take_waiting(self._waiting):
            yield self._checked(joined(audio))

    def close(self) -> None:
        self.stop()
        self._stream.close()

    def _open(self, channels: int) -> None:
        sounddevice = _sounddevice()
        self._waiting: queue.Queue[Block] = queue.Queue()
        try:
            self._stream = sounddevice.InputStream(
                samplerate=self._rate,
                blocksize=self._rate // _CALLBACKS_PER_SECOND,
                device=self._index,
                channels=channels,
                dtype="float32",
                latency=0.1,  # seconds
                callback=self._on_audio,
            )
            self._stream.start()
        except sounddevice.PortAudioError as error:
            remedy = "close what else is using it, or pick another from `wavo devices`"
            raise AudioError(f"microphone {self.name}: cannot record: {reason(error)}; {remedy}") from error

    def _widen(self, channels: int) -> None:
        self._stream.close()
        self._open(channels)
        warn(f"microphone {self.name}: channels 1 and 2 are silent, so all {channels} are used; --channel N picks one")

    def _on_audio(self, samples: Any, frames: int, times: object, status: Any) -> None:
        self._has_overflowed |= status.input_overflow
        self._waiting.put(Block(samples.copy(), self._rate))

    def _checked(self, block: Block) -> Block:
        """Returns the block, after warning of any backlog, dropped audio or opening silence."""
        seconds = block.seconds
        is_behind = seconds > BACKLOG_SECONDS
        if is_behind and not self._was_behind:
            warn(f"transcription is {seconds:.0f} s behind the microphone; no audio is lost, but try a smaller model")
        self._was_behind = is_behind

        if self._has_overflowed:
            self._has_overflowed = False
            warn(f"microphone {self.name}: the system dropped some audio before wavo could take it")

        if self._opening_silence is None or block.samples.any():
            self._opening_silence = None
        elif self._opening_silence + seconds > _SILENT_SECONDS:
            self._opening_silence = None
            warn(f"microphone {self.name}: only digital silence so far; is it muted, or is a permission missing?")
        else:
            self._opening_silence += seconds
        return block


def microphones() -> list[dict[str, Any]]:
    sounddevice = _sounddevice()
    default = sounddevice.default.device[0]
    inputs = [device for device in sounddevice.query_devices() if device["max_input_channels"]]
    return [{**device, "is_default": device["index"] == default} for device in inputs]


def _choose(wanted: str | int | None) -> dict[str, Any]:
    devices = microphones()
    if not devices:
        raise AudioError("no microphone was found; connect one, or pipe audio to `wavo listen --input -`")
    if wanted is None:
        return max(devices, key=lambda device: device["is_default"])
    text = str(wanted).lower()
    matches = [device for device in devices if text in (str(device["index"]), device["name"].lower())]
    matches += [device for device in devices if text in device["name"].lower() and not text.isdecimal()]
    if not matches:
        known = "; ".join(f"{device['index']}: {device['name']}" for device in devices)
        raise AudioError(f"there is no microphone {wanted!r}; there are {known}")
    return matches[0]


def _sounddevice() -> Any:
    try:
        import sounddevice
    except Exception as error:  # OSError without the library, and its own error if the library cannot start
        remedy = "install it (Debian and Ubuntu: `apt install libportaudio2`), or use `wavo listen --input -`"
        raise AudioError(f"a microphone needs PortAudio, which is not available ({reason(error)}); {remedy}") from error
    return sounddevice
