"""One file per model family: its shapes, tensor names and layers."""

from wavo.formats.model_file import ModelFile
from wavo.models import gemma2, gpt2, gpt_oss, llama, moonshine, moonshine_streaming, parakeet, whisper
from wavo.models.speech import SpeechModel
from wavo.nn.decoder import Decoder

SPEECH = {
    "moonshine": moonshine.load,
    "moonshine_streaming": moonshine_streaming.load,
    "whisper": whisper.load,
    "parakeet": parakeet.load,
}
TEXT = {"llama": llama.load, "gemma2": gemma2.load, "gpt2": gpt2.load, "gpt-oss": gpt_oss.load}


def load_speech_model(file: ModelFile) -> SpeechModel:
    if _architecture(file) in TEXT:
        file.refuse(f"a {file.architecture} text model cannot transcribe; use `wavo generate` or LanguageModel")
    return SPEECH[file.architecture](file)


def load_text_model(file: ModelFile) -> Decoder:
    if _architecture(file) in SPEECH:
        file.refuse("a speech model cannot generate text; use `wavo transcribe` or wavo.load")
    return TEXT[file.architecture](file)


def _architecture(file: ModelFile) -> str:
    if file.architecture not in SPEECH | TEXT:
        file.refuse(f"architecture {file.architecture!r:.60} is not supported; wavo runs {', '.join(SPEECH | TEXT)}")
    return file.architecture
