"""Sets what a caller asks for against what the model can do."""

from dataclasses import replace

from wavo.errors import UsageError, warn
from wavo.files.catalog import DEFAULT_WHISPER, language_refusal
from wavo.files.language import is_code
from wavo.languages import AUTO
from wavo.models.speech import SpeechModel
from wavo.speech.decoding import Decoding
from wavo.tokens.tokenizer import Tokenizer

_LONGEST_TOKEN = 32  # characters, but for freaks


def requested_language(name: str, model: SpeechModel, language: str | None) -> str | None:
    """None if it is to be detected, or is not known."""
    if model.detector and language in (None, AUTO):
        return None
    if language is None:
        return next(iter(model.languages), None)
    if language not in model.languages and (model.languages or not is_code(language)):
        raise language_refusal(name, model.languages, language)
    return language


def fitted(name: str, model: SpeechModel, decoding: Decoding, loaded_for: str | None) -> Decoding:
    """With the language that holds for it."""
    if decoding.translates and not model.can_translate:
        raise UsageError(f"{name} cannot translate; {DEFAULT_WHISPER} can, and whisper-small does it better")
    if decoding.prompt and not model.most_earlier_tokens:
        raise UsageError(f"{name} takes no prompt; give it key terms, or use a Whisper model")
    return replace(decoding, language=requested_language(name, model, decoding.language or loaded_for))


def earlier_tokens(model: SpeechModel, tokenizer: Tokenizer, prompt: str) -> list[int]:
    """A prompt stands for what was said before, so it is its end that counts."""
    most = model.most_earlier_tokens
    tokens = tokenizer.encode_word(prompt[-most * _LONGEST_TOKEN :]) if prompt else []
    if len(tokens) > most:
        warn(f"the prompt is too long, and only its last {most} tokens are used")
    return tokens[-most:]
