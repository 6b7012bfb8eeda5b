"""Reads other formats as GGUF's keys and tensors. Nothing here needs PyTorch, or unpickles."""

from pathlib import Path

from wavo.errors import ModelError
from wavo.formats.convert import gpt2, llama, moonshine, moonshine_onnx, moonshine_voice, parakeet, whisper
from wavo.formats.convert.checkpoint import INDEX, SINGLE, read_checkpoint, read_config
from wavo.formats.language import KEY, labelled, language_of
from wavo.formats.model_file import ModelFile
from wavo.languages import AUTO, NAMES, language_refusal

MOONSHINE_TYPES = ("moonshine", "moonshine_streaming")
_CONVERTERS = {
    **dict.fromkeys(MOONSHINE_TYPES, moonshine.convert),
    "whisper": whisper.convert,
    "parakeet_tdt": parakeet.convert,
    **dict.fromkeys(("llama", "mistral"), llama.convert),
    "gpt2": gpt2.convert,
}


def read_source(folder: Path, name: str, language: str | None = None) -> ModelFile:
    """Reads a checkpoint's folder. A speech model is labelled with `language`, or else with the one that it states."""
    model, config = _read(folder, name)
    if model.architecture == "whisper":  # its name and model card are ignored: a fine-tune may know more languages
        if language not in (None, AUTO, *NAMES):
            raise language_refusal(name, NAMES, str(language))
        return model if language == AUTO else labelled(model, language or whisper.only_language(model, folder))
    if model.architecture == "parakeet" and model.texts(KEY):  # the same holds for a multilingual Parakeet
        return model if language == AUTO else labelled(model, language)
    if model.architecture not in (*MOONSHINE_TYPES, "parakeet"):
        return model
    if language == AUTO:
        raise language_refusal(name, (), AUTO)
    return labelled(model, language or language_of(name, folder, config))


def _read(folder: Path, name: str) -> tuple[ModelFile, ModelFile | None]:
    """Returns the model, and its config if it has one."""
    if (folder / moonshine_voice.ENCODER).exists():
        return moonshine_voice.convert(folder, name), None
    if not (folder / "config.json").exists():
        if snapshot := min(folder.glob("*.llmc"), default=None):
            raise ModelError(f"{name}: a snapshot is not converted; run it with -m {snapshot}")
        raise ModelError(f"{name}: not a Hugging Face checkpoint (no config.json) or a Moonshine Voice folder")
    config = read_config(folder, name)
    if (folder / SINGLE).exists() or (folder / INDEX).exists():
        checkpoint = read_checkpoint(config, folder)
    elif graphs := moonshine_onnx.graphs_in(folder):
        checkpoint = moonshine_onnx.read_export(config, graphs)
    else:
        config.refuse(f"it has no {SINGLE} and no ONNX export; wavo does not read pickled weights")
    kind = checkpoint.text("model_type")
    if kind not in _CONVERTERS:
        checkpoint.refuse(f"model type {kind!r:.60} cannot be converted; {', '.join(_CONVERTERS)} can")
    return _CONVERTERS[kind](checkpoint, folder), config
