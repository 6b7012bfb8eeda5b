"""What a word error rate does not show: lost voices, trimmed words, cuts, punctuation, subtitles and notices.

The recordings are made from the test sets, with seeded choices.
"""

import argparse
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

import wavo
from benchmarks import subtitles
from benchmarks.engines import chunks_of
from benchmarks.manifests import Clip, read_manifest
from wavo.audio.samples import SAMPLE_RATE
from wavo.graph.weights import Floats

_TELEPHONE_HERTZ = 300, 3400
_REPLY_DECIBELS = -25
_PAIRS = 60
_TRIMMED_WORDS, _LONGEST_TRIMMED = 80, 0.45
_MUSIC_SECONDS = 3
_AROUND_CUT = 8.0  # seconds on each side that the reading across a cut hears


class Share(NamedTuple):
    failed: int
    of: int


def spoken(text: str) -> list[str]:
    return re.findall(r"[a-z']+", text.lower())


def down_a_telephone(samples: Floats) -> Floats:
    low, high = _TELEPHONE_HERTZ
    hertz = np.fft.rfftfreq(len(samples), 1 / SAMPLE_RATE)
    return np.fft.irfft(np.fft.rfft(samples) * ((low <= hertz) & (hertz <= high)), len(samples)).astype(np.float32)


def with_reply(first: Floats, reply: Floats, pause: float) -> Floats:
    reply = down_a_telephone(reply)
    reply *= first.std() / reply.std() * 10 ** (_REPLY_DECIBELS / 20)
    return np.concatenate([np.pad(first, (0, int(pause * SAMPLE_RATE))), reply])


def missing_replies(model: wavo.Transcriber, seed: int = 0) -> Share:
    """A quiet reply down a telephone is missing if it gets fewer than a third as many words as it has."""
    clips = [clip for clip in read_manifest("utterances") if len(clip.samples()) < 9 * SAMPLE_RATE]
    random, missing = np.random.default_rng(seed), 0
    for pause in itertools.islice(itertools.cycle([0.2, 0.5, 1.0]), _PAIRS):
        first, reply = (clips[index] for index in random.choice(len(clips), 2, replace=False))
        result = model.transcribe(with_reply(first.samples(), reply.samples(), pause), word_timestamps=True)
        late = "".join(word.word for word in result.words if word.end > len(first.samples()) / SAMPLE_RATE)
        missing += len(spoken(late)) < len(spoken(reply.text)) / 3
    return Share(missing, _PAIRS)


def trimmed_words(seed: int = 0) -> list[tuple[str, Floats]]:
    """Of four letters or more, cut where the forced aligner has them."""
    words = [
        (word, samples[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)])
        for clip in read_manifest("timed")
        for samples in [clip.samples()]
        for word, start, end in clip.words
        if len(word) >= 4 and end - start < _LONGEST_TRIMMED
    ]
    return [words[index] for index in np.random.default_rng(seed).choice(len(words), _TRIMMED_WORDS, replace=False)]


def empty_trimmed_words(model: wavo.Transcriber) -> Share:
    results = model.transcribe_many(samples for _, samples in trimmed_words())
    return Share(sum(not result.text for result in results), len(results))


def mistimed_words_after_music(model: wavo.Transcriber) -> Share:
    """First words that start more than 0.4 s from where the forced aligner has them."""
    sounds = [clip.samples()[: _MUSIC_SECONDS * SAMPLE_RATE] for clip in read_manifest("nonspeech")]
    clips, mistimed = read_manifest("timed"), 0
    for clip, sound in zip(clips, itertools.cycle(sounds)):
        speech = clip.samples()
        audio = np.concatenate([sound * (speech.std() / sound.std()), speech])
        first_word = model.transcribe(audio, word_timestamps=True).words[0]
        mistimed += abs(first_word.start - len(sound) / SAMPLE_RATE - clip.words[0][1]) > 0.4
    return Share(mistimed, len(clips))


def false_sentence_ends(model: wavo.Transcriber) -> Share:
    """Cuts in `chapters` that leave a sentence end which one pass across the cut does not have."""
    verdicts = [verdict for clip in read_manifest("chapters") for verdict in _cut_verdicts(model, clip)]
    return Share(sum(verdicts), len(verdicts))


def _cut_verdicts(model: wavo.Transcriber, clip: Clip) -> Iterator[bool]:
    samples = clip.samples()
    ends = _sentence_ends(model.transcribe(samples, word_timestamps=True))
    for chunk in chunks_of(samples, overlapping=True):
        if chunk.overlap:
            around = {"start": max(chunk.own_end - _AROUND_CUT, 0), "end": chunk.end + _AROUND_CUT}
            true_ends = _sentence_ends(model.transcribe(samples, word_timestamps=True, **around))  # type: ignore[arg-type]
            near = [end for end in ends if chunk.own_end - 0.5 < end < chunk.end + 0.5]
            yield any(all(abs(end - true_end) > 0.3 for true_end in true_ends) for end in near)


def _sentence_ends(transcript: wavo.Transcript) -> list[float]:
    return [word.end for word in transcript.words if re.search(r"[.?!]\W*$", word.word)]


def _results(model: wavo.Transcriber, *sets: str) -> list[wavo.Transcript]:
    return model.transcribe_many((clip.path for name in sets for clip in read_manifest(name)), word_timestamps=True)


def unpunctuated(results: Sequence[wavo.Transcript]) -> Share:
    """Among those of eight words or more."""
    texts = [result.text for result in results if len(result.text.split()) >= 8]
    return Share(sum(not re.search("[,.?!;:]", text) for text in texts), len(texts))


def doubted(results: Sequence[wavo.Transcript]) -> Share:
    return Share(sum(any(notice.kind == "language" for notice in result.notices) for result in results), len(results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="moonshine-base")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", wavo.WavoWarning)
    with wavo.load(arguments.model, arguments.device) as model:
        english = _results(model, "utterances", "spontaneous", "timed", "chapters")
        measures: dict[str, Callable[[], Share]] = {
            "quiet telephone replies that are missing": lambda: missing_replies(model),
            "trimmed words that give no text": lambda: empty_trimmed_words(model),
            "first words after music or noise that are 0.4 s off": lambda: mistimed_words_after_music(model),
            "cuts that leave a false sentence end": lambda: false_sentence_ends(model),
            "clips without punctuation": lambda: unpunctuated(english),
            "English clips with a language notice": lambda: doubted(english),
            "clips in other languages with one": lambda: doubted(_results(model, "languages")),
        }
        for name, measure in measures.items():
            print("{}: {} of {}".format(name, *measure()), flush=True)
        print("subtitles:", subtitles.report(english))


if __name__ == "__main__":
    main()
