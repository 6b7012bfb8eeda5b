"""The heads of Whisper's cross-attention that follow the speech, and so give word times."""

from wavo.models.speech_layers import Side

# As OpenAI found them, each LAYER.HEAD. The published GGUF files do not hold them; those that wavo converts do.
_PUBLISHED = {
    "tiny": "2.2 3.0 3.2 3.3 3.4 3.5",
    "tiny.en": "1.0 2.0 2.5 3.0 3.1 3.2 3.3 3.4",
    "base": "3.1 4.2 4.3 4.7 5.1 5.2 5.4 5.6",
    "base.en": "3.3 4.7 5.1 5.5 5.7",
    "small": "5.3 5.9 8.0 8.4 8.7 8.8 9.0 9.7 9.9 10.5",
    "small.en": "6.6 7.0 7.3 7.8 8.2 8.5 8.7 9.0 9.4 9.8 9.10 10.0 10.1 10.2 10.3 10.6 10.11 11.2 11.4",
    "medium": "13.15 15.4 15.15 16.1 20.0 23.4",
    "medium.en": "11.4 14.1 14.12 14.14 15.4 16.0 16.4 16.9 17.12 17.14 18.7 18.10 18.15 20.0 20.3 20.9 20.14 21.12",
    "large-v3": "7.0 10.17 12.18 13.12 16.1 17.14 19.11 21.4 24.1 25.6",
    "large-v3-turbo": "2.4 2.11 3.3 3.6 3.11 3.14",
}


def alignment_heads(decoder: Side) -> list[tuple[int, int]]:
    """None, which means all, if they are not known; or if they do not fit, as a distilled model's may not."""
    file, layers, heads = decoder.file, len(decoder.blocks), decoder.heads().count
    published = _PUBLISHED.get(file.text("stt.variant", "").removeprefix("whisper-"), "")
    numbers = file.integers("stt.whisper.alignment_heads", list(map(int, published.replace(".", " ").split())))
    pairs = sorted(set(zip(numbers[::2], numbers[1::2], strict=False)))
    return pairs if all(0 <= layer < layers and 0 <= head < heads for layer, head in pairs) else []
