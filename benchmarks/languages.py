"""Other languages with no flags, recordings that switch, and what both cost English and a lone language."""

import argparse
import functools
import time
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import wavo
from benchmarks.manifests import Clip, error_rate, read_manifest
from wavo.audio.samples import SAMPLE_RATE
from wavo.graph.weights import Floats
from wavo.models.silero import VAD_FRAME
from wavo.speech.chunking.vad import PROBABLE, voice_in

_CUT_SECONDS = 3
_ENGLISH_SETS = "utterances", "spontaneous", "chapters", "timed"
_SENTENCE_SECONDS = 3, 12  # the lengths of the English clips that are paired with others


class Pair(NamedTuple):
    """Two sentences, of which one is English."""

    clips: tuple[Clip, Clip]
    samples: Floats


def pairs(pause: float = 0.5) -> list[Pair]:
    """Each clip of `languages` beside an English one, which comes first and last by turns."""
    shortest, longest = _SENTENCE_SECONDS
    english = [clip for clip in read_manifest("utterances") if shortest < len(clip.samples()) / SAMPLE_RATE < longest]
    found = []
    for index, both in enumerate(zip(english, read_manifest("languages"), strict=False)):
        first, second = both[::-1] if index % 2 else both
        samples = np.concatenate([np.pad(first.samples(), (0, round(pause * SAMPLE_RATE))), second.samples()])
        found.append(Pair((first, second), samples))
    return found


def rightly_named(clips: Sequence[Clip], results: Sequence[wavo.Transcript]) -> int:
    return sum(
        {segment.language for segment in result.segments} == {clip.language}
        for clip, result in zip(clips, results, strict=True)
    )


def whole_clips(model: wavo.Transcriber) -> str:
    clips = read_manifest("languages")
    results = model.transcribe_many([clip.path for clip in clips])
    errors = error_rate([clip.text for clip in clips], [result.text for result in results], "und")
    return f"{rightly_named(clips, results)} of {len(clips)} in the right language, WER {errors:.1f}"


def from_first_speech(samples: Floats) -> Floats:
    first = int((voice_in(samples) > PROBABLE).argmax()) * VAD_FRAME
    return samples[max(first - SAMPLE_RATE // 4, 0) :]


def cut_clips(model: wavo.Transcriber) -> str:
    """Some clips begin with more quiet than the cut keeps, so they are also cut from where the speech begins."""
    clips = read_manifest("languages")
    length = _CUT_SECONDS * SAMPLE_RATE
    openings = model.transcribe_many([clip.samples()[:length] for clip in clips])
    spoken = model.transcribe_many([from_first_speech(clip.samples())[:length] for clip in clips])
    silent = sum(not result.text for result in openings)
    return (
        f"{rightly_named(clips, spoken)} of {len(clips)} in the right language from the first speech; "
        f"{rightly_named(clips, openings)} from the start of the file, where {silent} have no words"
    )


def errors_together_and_apart(model: wavo.Transcriber, mixed: Sequence[Pair]) -> tuple[float, float]:
    said = [" ".join(clip.text for clip in pair.clips) for pair in mixed]
    together = [result.text for result in model.transcribe_many([pair.samples for pair in mixed])]
    apart = [
        " ".join(each.text for each in model.transcribe_many([clip.path for clip in pair.clips])) for pair in mixed
    ]
    return error_rate(said, together, "und"), error_rate(said, apart, "und")


def two_languages(model: wavo.Transcriber) -> str:
    return "WER {:.1f}; read apart, {:.1f}".format(*errors_together_and_apart(model, pairs()))


def english(device: str, rounds: int = 3) -> str:
    """The default against the same Moonshine named, in turns. Each round loads anew, and so pays for Whisper."""
    clips = [clip for name in _ENGLISH_SETS for clip in read_manifest(name)]
    seconds: dict[str | None, list[float]] = {None: [], "en": []}
    results = {}
    for language in [*seconds] * rounds:
        with wavo.load(device=device, language=language) as model:
            began = time.perf_counter()
            results[language] = model.transcribe_many([clip.path for clip in clips])
            seconds[language].append(time.perf_counter() - began)
    changed = sum(one.text != other.text for one, other in zip(*results.values(), strict=True))
    others = sum(any(segment.language != "en" for segment in result.segments) for result in results[None])
    share = min(seconds[None]) / min(seconds["en"])
    return f"of {len(clips)} clips, {changed} changed and {others} have another language; {share:.3f} of the time"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", default="", help="run only the parts with this in their names")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", wavo.WavoWarning)
    with wavo.load(device=arguments.device) as default, wavo.load("whisper-base", arguments.device) as whisper:
        parts: dict[str, Callable[[], str]] = {
            f"{subject}, {name}": functools.partial(measure, model)
            for subject, measure in (("whole", whole_clips), ("cut to 3 s", cut_clips), ("pairs", two_languages))
            for name, model in (("no flags", default), ("whisper-base", whisper))
        }
        parts["English, against --language en"] = functools.partial(english, arguments.device)
        for name, part in parts.items():
            if arguments.only in name:
                print(f"{name}: {part()}", flush=True)


if __name__ == "__main__":
    main()
