"""Word error rate and word-time error, on the test sets or on your own manifest."""

import argparse
import difflib
import re
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.manifests import Clip, error_rate, error_rates_by_term, read_manifest
from wavo import Transcriber, Transcript, WavoError, load
from wavo.audio.recording import Recording

SETS = ("utterances", "spontaneous", "chapters", "terms", "nonspeech", "timed")


def live(model: Transcriber, clip: Clip, **keywords: Any) -> Transcript:
    """All in one block: that gives the same finals, and spares the partials."""
    blocks = list(Recording(clip.path, 16000).blocks())
    samples, rate = np.concatenate([block.samples for block in blocks]), blocks[0].rate
    stream, duration = model.stream(sample_rate=rate, **keywords), len(samples) / rate
    finals = [event for event in stream.feed(samples) + stream.finish() if event.final]
    return Transcript(
        segments=list(finals), duration=duration, language=finals[-1].language if finals else model.language
    )


def time_errors(clips: Sequence[Clip], results: Sequence[Transcript]) -> np.typing.NDArray[np.float64]:
    """[words, 2]: seconds by which each correctly recognised word starts and ends late."""
    errors = []
    for clip, result in zip(clips, results, strict=True):
        heard = result.words
        sides = [
            [re.sub(r"\W", "", text.lower()) for text in texts]
            for texts in ([word[0] for word in clip.words], [word.word for word in heard])
        ]
        for first, second, size in difflib.SequenceMatcher(
            None, sides[0], sides[1], autojunk=False
        ).get_matching_blocks():
            pairs = zip(clip.words[first : first + size], heard[second : second + size], strict=True)
            errors += [(word.start - start, word.end - end) for (_, start, end), word in pairs]
    return np.array(errors).reshape(-1, 2)


def report(clips: Sequence[Clip], results: Sequence[Transcript], language: str) -> str:
    if not any(clip.text.strip() for clip in clips):
        return f"{sum(not result.text for result in results)} of {len(clips)} give no text"
    spoken = {clip.language for clip in clips}
    language = language if spoken == {"en"} and language != "und" else min(spoken) if len(spoken) == 1 else "und"
    line = f"WER {error_rate([clip.text for clip in clips], [result.text for result in results], language):.1f}"
    if spoken != {"en"}:
        right = sum(clip.language == result.language for clip, result in zip(clips, results, strict=True))
        line += f"; {right} of {len(clips)} in the right language"
    if any(clip.rare for clip in clips):
        on_terms, on_others = error_rates_by_term(clips, [result.text for result in results])
        line += f"; {on_terms:.1f} on the terms, {on_others:.1f} on other words"
    if len(errors := np.abs(time_errors(clips, results))):
        starts, ends = 1000 * np.median(errors, axis=0)
        line += f"; {len(errors)} words: starts off by a median of {starts:.0f} ms"
        line += f", {np.mean(errors[:, 0] <= 0.15):.1%} within 150 ms; ends by {ends:.0f} ms"
    return line


def transcripts(
    model: Transcriber, clips: Sequence[Clip], mode: str, beam_size: int | None, terms: Sequence[str] | None
) -> list[Transcript]:
    """Without `terms`, each clip has its own as key terms."""
    if mode == "live":
        return [
            live(model, clip, beam_size=beam_size, keyterms=clip.terms if terms is None else terms) for clip in clips
        ]
    is_bare = mode == "single-pass"
    options: dict[str, Any] = {"single_pass": is_bare, "beam_size": beam_size, "word_timestamps": True}
    if terms is None and not is_bare and any(clip.terms for clip in clips):
        return [model.transcribe(clip.path, keyterms=clip.terms, **options) for clip in clips]
    return model.transcribe_many([clip.path for clip in clips], keyterms=terms, **options)


def unspoken_terms(count: int) -> list[str]:
    """Rare words from the lists of `terms` that nobody says in any set."""
    spoken = {word for name in SETS for clip in read_manifest(name) for word in clip.text.lower().split()}
    rare = dict.fromkeys(term for clip in read_manifest("terms") for term in clip.terms if term not in spoken)
    return list(rare)[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", nargs="*", default=SETS, help='JSON Lines of {"file", "text"}, or names of sets')
    parser.add_argument("-m", "--model", default="moonshine-base")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--mode", choices=("default", "single-pass", "live"), default="default")
    parser.add_argument("--beam-size", type=int)
    parser.add_argument("--unspoken-terms", type=int, metavar="N", help="in place of each clip's own; 0 for none")
    arguments = parser.parse_args()
    terms = None if arguments.unspoken_terms is None else unspoken_terms(arguments.unspoken_terms)
    manifests = {name: read_manifest(name) for name in arguments.manifests}
    with load(arguments.model, arguments.device) as model:
        for name, clips in manifests.items():
            began = time.perf_counter()
            results = transcripts(model, clips, arguments.mode, arguments.beam_size, terms)
            speed = sum(result.duration for result in results) / (time.perf_counter() - began)
            print(f"{name}: {report(clips, results, model.language)} ({speed:.0f} times real time)", flush=True)


if __name__ == "__main__":
    try:
        main()
    except WavoError as error:
        raise SystemExit(str(error)) from error
