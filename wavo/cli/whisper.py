"""The habits of those who come from openai-whisper's command line."""

import argparse

import wavo

# Whisper gives these True or False. Each is listed with its name among the parsed arguments.
_SWITCHES = {"--verbose": "verbose", "-v": "verbose", "--word-timestamps": "word_timestamps", "--fp16": "fp16"}
_TRUTH = {"true": True, "false": False}

_OTHER_OPTIONS = {
    "append_punctuations",
    "best_of",
    "carry_initial_prompt",
    "clip_timestamps",
    "compression_ratio_threshold",
    "condition_on_previous_text",
    "hallucination_silence_threshold",
    "highlight_words",
    "length_penalty",
    "logprob_threshold",
    "max_words_per_line",
    "model_dir",
    "no_speech_threshold",
    "patience",
    "prepend_punctuations",
    "suppress_tokens",
    "temperature",
    "temperature_increment_on_fallback",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for scripts written for openai-whisper")
    group.add_argument("--fp16", action="store_true", help="has no effect, with True or False or alone")


def respelt(words: list[str]) -> tuple[list[str], dict[str, bool]]:
    """The words with hyphens in options, and without the True or False of a switch; and the state of those switches."""
    kept: list[str] = []
    switches: dict[str, bool] = {}
    for previous, word in zip(["", *words], words, strict=False):
        name, equals, value = _hyphenated(word).partition("=")
        if word.lower() in _TRUTH and (switch := _SWITCHES.get(_hyphenated(previous))):
            switches[switch] = _TRUTH[word.lower()]
        elif name in _SWITCHES and (not equals or value.lower() in _TRUTH):
            switches[_SWITCHES[name]] = _TRUTH.get(value.lower(), True)
            kept.append(name)
        else:
            kept.append(name + equals + value)
    return kept, switches


def _hyphenated(word: str) -> str:
    name, equals, value = word.partition("=")
    is_option = name.startswith("--") and name[2:].replace("-", "_").isidentifier()
    return name.replace("_", "-") + equals + value if is_option else word


def refuse_its_options(unknown: list[str]) -> None:
    names = (word.partition("=")[0][2:].replace("-", "_") for word in unknown if word.startswith("--"))
    if theirs := [f"--{name}" for name in names if name in _OTHER_OPTIONS]:
        raise wavo.UsageError(f"wavo does not have openai-whisper's {', '.join(theirs)}")
