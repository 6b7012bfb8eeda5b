"""Recordings with their transcripts, and the word error rate over them."""

import collections
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import soundfile
import soxr

from wavo.fs import open_text
from wavo.graph.weights import Floats

DATA = Path(os.environ.get("WAVO_TEST_DATA", Path(__file__).resolve().parents[2] / "shared"))
TINY = DATA / "models" / "moonshine-tiny-Q8_0.gguf"
JFK = DATA / "speech" / "jfk.wav"
JFK_TEXT = "And so my fellow Americans, ask not what your country can do for you, ask what you can do for your country."


@dataclass(frozen=True)
class Clip:
    path: Path
    text: str
    words: list[tuple[str, float, float]]  # with their start and end, if the manifest has them
    terms: list[str]  # to give as key terms, of which
    rare: list[str]  # these are spoken
    language: str = "en"

    def samples(self) -> Floats:
        """Mono, at 16 kHz."""
        samples, rate = soundfile.read(self.path, dtype="float32", always_2d=True)
        resampled: Floats = soxr.resample(samples.mean(axis=1), rate, 16000)
        return resampled


def read_manifest(name: str) -> list[Clip]:
    """A JSON Lines file of {"file", "text"}, its paths relative to itself; or the name of a set in the test data."""
    path = Path(name) if Path(name).is_file() else DATA / "speech" / f"{name}.jsonl"
    try:
        with open_text(path.open("rb")) as file:
            lines = list(file)
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"{name}: not a readable manifest, nor a set in {DATA} (WAVO_TEST_DATA): {error}") from error
    clips = [_clip(line, path, number) for number, line in enumerate(lines, 1) if line.strip()]
    if not clips:
        raise SystemExit(f"{path}: it lists no recordings")
    return clips


def _clip(line: str, path: Path, number: int) -> Clip:
    try:
        entry = json.loads(line.strip().lstrip("\ufeff"))
    except ValueError as error:
        raise SystemExit(f"{path}, line {number}: not JSON: {error}") from error
    match entry:
        case {"file": str(file), "text": str(text)}:
            words = [(word, start, end) for word, start, end in entry.get("words", [])]
            return Clip(
                path.parent / file,
                text,
                words,
                entry.get("terms", []),
                entry.get("rare", []),
                entry.get("language", "en"),
            )
    raise SystemExit(f'{path}, line {number}: each line needs a "file" and a "text", both strings')


def error_rate(references: Sequence[str], hypotheses: Sequence[str], language: str = "en") -> float:
    """Percent, over the whole set, after Whisper's normaliser; by character where the published figures are."""
    import jiwer
    from whisper_normalizer.basic import BasicTextNormalizer
    from whisper_normalizer.english import EnglishTextNormalizer

    normalise = EnglishTextNormalizer() if language == "en" else BasicTextNormalizer()
    sides = [[normalise(text) for text in texts] for texts in (references, hypotheses)]
    if language in ("ja", "ko", "zh"):
        sides = [[" ".join("".join(text.split())) for text in texts] for texts in sides]
    return 100 * float(jiwer.wer(sides[0], sides[1]))


def error_rates_by_term(clips: Sequence[Clip], hypotheses: Sequence[str]) -> tuple[float, float]:
    """On each clip's rare words, and on all others. An error is the reference word's, or else the inserted word's."""
    import jiwer
    from whisper_normalizer.english import EnglishTextNormalizer

    normalise = EnglishTextNormalizer()
    words: collections.Counter[bool] = collections.Counter()
    errors: collections.Counter[bool] = collections.Counter()
    for clip, text in zip(clips, hypotheses, strict=True):
        rare = {*clip.rare, *map(normalise, clip.rare)}
        aligned = jiwer.process_words(normalise(clip.text), normalise(text))
        said, heard = aligned.references[0], aligned.hypotheses[0]
        words.update(word in rare for word in said)
        for run in aligned.alignments[0]:
            wrong = said[run.ref_start_idx : run.ref_end_idx] or heard[run.hyp_start_idx : run.hyp_end_idx]
            errors.update(word in rare for word in wrong if run.type != "equal")
    return 100 * errors[True] / words[True], 100 * errors[False] / words[False]
