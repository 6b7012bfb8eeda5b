"""Speech that gets no words: turns in conversations, a word or two beside long quiet, and sentences after a prompt.

The recordings are made from the test sets, with seeded choices.
"""

import argparse
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

import wavo
from benchmarks.hard_cases import Share, down_a_telephone
from benchmarks.manifests import DATA, read_manifest
from wavo.audio.samples import SAMPLE_RATE
from wavo.graph.weights import Floats

_LONG_TURN = 2.0  # seconds
_PHRASE_SECONDS = 0.35, 1.2
_APART = 0.25  # seconds of pause before a read word, which make it begin a phrase
_LONG_QUIET = 24.0
_NOISE_DECIBELS = -30  # of a room, against the speech
_SLACK = 0.15  # seconds by which a word's middle may lie outside its speech


class Turn(NamedTuple):
    start: float
    end: float
    least_words: int = 1  # that it must get


class Case(NamedTuple):
    """A recording, and the speech in it that must get words."""

    samples: Floats
    turns: Sequence[Turn]
    prompt: str | None = None


def conversations(pattern: str = "*") -> Iterator[tuple[Floats, list[Turn]]]:
    for path in sorted((DATA / "speech" / "conversations").glob(f"{pattern}.flac")):
        yield soundfile.read(path, dtype="float32")[0], turns_of(path.with_suffix(".rttm"))


def turns_of(rttm: Path) -> list[Turn]:
    rows = [line.split() for line in rttm.read_text("utf-8").splitlines()]
    return [Turn(float(row[3]), float(row[3]) + float(row[4])) for row in rows]


def long_turns() -> list[Case]:
    return [
        Case(samples, [turn for turn in turns if turn.end - turn.start >= _LONG_TURN])
        for samples, turns in conversations()
    ]


def phrases() -> list[Floats]:
    """The meetings' brief turns during which nobody else speaks, and the first word or two of read phrases."""
    shortest, longest = _PHRASE_SECONDS
    spans = []
    for samples, turns in conversations("ami-*"):
        alone = [
            turn for turn in turns if sum(other.start < turn.end and turn.start < other.end for other in turns) == 1
        ]
        spans += [(samples, turn.start, turn.end) for turn in alone]
    for clip in read_manifest("timed"):
        words = clip.words
        samples = clip.samples()
        for before, first, second in zip([("", 0.0, 0.0), *words], words, words[1:], strict=False):
            if first[1] - before[2] >= _APART:
                last = first if first[2] - first[1] >= shortest else second
                spans.append((samples, first[1], last[2]))
    return [_between(samples, start, end) for samples, start, end in spans if shortest <= end - start <= longest]


def lone_phrases(seed: int = 0) -> list[Case]:
    """Each phrase after long quiet, a second before another voice on a telephone, and long after another voice."""
    random = np.random.default_rng(seed)
    others = [clip.samples() for clip in read_manifest("spontaneous") if len(clip.text.split()) > 8]
    cases = []
    for phrase in phrases():
        other = others[random.integers(len(others))]
        other = other * (phrase.std() / other.std())
        for parts, at, channel in (
            ([_quiet(_LONG_QUIET), phrase, _quiet(5)], 1, np.asarray),
            ([_quiet(0.3), phrase, _quiet(1), other], 1, down_a_telephone),
            ([other, _quiet(_LONG_QUIET / 4), phrase, _quiet(1)], 2, np.asarray),
        ):
            samples = np.concatenate(parts)
            samples += random.normal(0, phrase.std() * 10 ** (_NOISE_DECIBELS / 20), len(samples))
            start = sum(map(len, parts[:at])) / SAMPLE_RATE
            cases.append(Case(channel(samples), [Turn(start, start + len(phrase) / SAMPLE_RATE)]))
    return cases


def words_outside_turns(model: wavo.Transcriber) -> Share:
    """The price of looking harder: words where, by the references, nobody speaks."""
    verdicts = [
        not any(turn.start - 2 * _SLACK < (word.start + word.end) / 2 < turn.end + 2 * _SLACK for turn in turns)
        for samples, turns in conversations()
        for word in model.transcribe(samples, word_timestamps=True).words
    ]
    return Share(sum(verdicts), len(verdicts))


def prompted_sentences(model: wavo.Transcriber) -> list[Case]:
    """Each clip, and each two of one language, with their own text as the prompt. Each must keep half its words."""
    clips = read_manifest("languages") + read_manifest("utterances")[:10]
    results = model.transcribe_many([clip.path for clip in clips], word_timestamps=True)
    read = list(zip(clips, results, strict=True))
    cases = [Case(clip.samples(), [_spoken(result, 0)], clip.text.lower()) for clip, result in read]
    for (first, one), (second, other) in itertools.pairwise(read):
        if first.language == second.language:
            samples = np.concatenate([first.samples(), second.samples()])
            turns = [_spoken(one, 0), _spoken(other, one.duration)]
            prompts = f"{first.text.capitalize()}. {second.text.capitalize()}.", f"{one.text} {other.text}"
            cases += [Case(samples, turns, prompt) for prompt in prompts]
    return cases


def missed(model: wavo.Transcriber, cases: Sequence[Case], **keywords: Any) -> list[tuple[Case, Turn]]:
    found = []
    for case in cases:
        words = model.transcribe(case.samples, word_timestamps=True, prompt=case.prompt, **keywords).words
        for turn in case.turns:
            count = sum(turn.start - _SLACK < (word.start + word.end) / 2 < turn.end + _SLACK for word in words)
            if count < turn.least_words:
                found.append((case, turn))
    return found


def share_missed(model: wavo.Transcriber, cases: Sequence[Case], **keywords: Any) -> Share:
    return Share(len(missed(model, cases, **keywords)), sum(len(case.turns) for case in cases))


def _between(samples: Floats, start: float, end: float) -> Floats:
    return samples[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)]


def _quiet(seconds: float) -> Floats:
    return np.zeros(round(seconds * SAMPLE_RATE), np.float32)


def _spoken(result: wavo.Transcript, offset: float) -> Turn:
    return Turn(offset + result.words[0].start, offset + result.words[-1].end, len(result.words) // 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", wavo.WavoWarning)
    with wavo.load(arguments.model, arguments.device) as model:
        measures: dict[str, Callable[[], Share]] = {
            "turns of 2 s or more without words": lambda: share_missed(model, long_turns()),
            "words outside any turn": lambda: words_outside_turns(model),
            "lone phrases without words": lambda: share_missed(model, lone_phrases()),
            "the same with no VAD": lambda: share_missed(model, lone_phrases(), vad=False),
        }
        if isinstance(model, wavo.Whisper):
            measures["sentences lost after a prompt"] = lambda: share_missed(model, prompted_sentences(model))
        for name, measure in measures.items():
            print("{}: {} of {}".format(name, *measure()), flush=True)


if __name__ == "__main__":
    main()
