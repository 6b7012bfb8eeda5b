"""Local speech-to-text with Moonshine, Parakeet and Whisper, and text generation, on any GPU or none.

The names in `__all__` are the public API; no submodule is.
"""

TYPE_CHECKING = False  # not from `typing`: any import here would run before the command line can catch Ctrl-C

if TYPE_CHECKING:
    from wavo.errors import AudioError, DeviceError, ModelError, OutputError, UsageError, WavoError, WavoWarning
    from wavo.languages import language_code
    from wavo.notices import Notice, NoticeKind
    from wavo.output.reader import read_transcript
    from wavo.output.segment import Event, Segment, Word
    from wavo.output.transcript import Transcript
    from wavo.output.writers import DOCUMENT_FORMATS, OUTPUT_FORMATS, format_transcript, write_transcript
    from wavo.speech.live.listener import Listener
    from wavo.speech.live.stream import Stream
    from wavo.speech.loading import Moonshine, Whisper, load
    from wavo.speech.transcriber import SegmentIterator, Transcriber
    from wavo.text.completion import Completion
    from wavo.text.language_model import Generation, LanguageModel

__version__ = "0.3.0"
__all__ = [
    "DOCUMENT_FORMATS",
    "OUTPUT_FORMATS",
    "AudioError",
    "Completion",
    "DeviceError",
    "Event",
    "Generation",
    "LanguageModel",
    "Listener",
    "ModelError",
    "Moonshine",
    "Notice",
    "NoticeKind",
    "OutputError",
    "Segment",
    "SegmentIterator",
    "Stream",
    "Transcriber",
    "Transcript",
    "UsageError",
    "WavoError",
    "WavoWarning",
    "Whisper",
    "Word",
    "format_transcript",
    "language_code",
    "load",
    "read_transcript",
    "write_transcript",
]

_NAMES_BY_MODULE = {  # each is imported on first use, so that `wavo --help` does not wait for NumPy
    "errors": ("AudioError", "DeviceError", "ModelError", "OutputError", "UsageError", "WavoError", "WavoWarning"),
    "languages": ("language_code",),
    "notices": ("Notice", "NoticeKind"),
    "output.reader": ("read_transcript",),
    "output.segment": ("Event", "Segment", "Word"),
    "output.transcript": ("Transcript",),
    "output.writers": ("DOCUMENT_FORMATS", "OUTPUT_FORMATS", "format_transcript", "write_transcript"),
    "speech.live.listener": ("Listener",),
    "speech.live.stream": ("Stream",),
    "speech.loading": ("Moonshine", "Whisper", "load"),
    "speech.transcriber": ("SegmentIterator", "Transcriber"),
    "text.completion": ("Completion",),
    "text.language_model": ("Generation", "LanguageModel"),
}

if not TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any misspelt name

    def __getattr__(name: str) -> object:
        import importlib

        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(importlib.import_module(f"wavo.{module}"), name)
        raise AttributeError(f"module 'wavo' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
