"""`wavo listen`: transcribes a microphone, a pipe or a file live."""

import argparse
import contextlib
import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import wavo
from wavo.cli import options
from wavo.cli.destination import add_overwrite_argument
from wavo.cli.terminal import console
from wavo.cli.terminal.live_display import LiveDisplay


def add_listen_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_speech_arguments(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--mic", metavar="NAME_OR_INDEX", help="a microphone from `wavo devices`")
    source.add_argument(
        "--input", metavar="FILE", help="a file in place of a microphone; - for WAV or raw PCM on stdin"
    )
    parser.add_argument("--rate", type=int, help="the sample rate of raw 16-bit mono PCM (default: 16000)")
    parser.add_argument("--channel", type=int, metavar="N", help="use this channel alone, counted from 1")
    parser.add_argument("--track", type=int, metavar="N", help="the audio track of --input, counted from 1")
    parser.add_argument("--json", action="store_true", help="write every event, partial or final, as a line of JSON")
    parser.add_argument("--save", type=Path, metavar="FILE", help="keep the audio, as WAV")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="keep the transcript: .txt, .json, .srt, .vtt or .tsv"
    )
    add_overwrite_argument(parser)
    parser.add_argument(
        "--pause",
        type=float,
        metavar="SECONDS",
        help="the quiet that settles a phrase (default: 0.3; 0.6 after a word)",
    )
    options.add_decoding_arguments(parser, default_beam_size="1, or 4 with key terms")


def run_listen(arguments: argparse.Namespace) -> None:
    if arguments.input == "-":
        # Unbuffered: a thread still waiting on Python's own stdin would abort the interpreter at exit.
        audio = open(0, "rb", buffering=0, closefd=False)  # noqa: SIM115
        is_raw = True  # a WAV header on stdin is still recognised
    else:
        audio = arguments.input
        # Raw PCM has no header to know it by, so a file is taken for it only if both --rate and its name say so.
        is_raw = arguments.rate is not None and Path(arguments.input or "").suffix.lower() in ("", ".raw", ".pcm")
    is_displayed = sys.stdout.isatty() and not arguments.json
    keywords = options.decoding_keywords(arguments)
    seconds = 0.0  # of audio so far
    said = set[tuple[str, float]]()  # the kind and start of each notice that has been printed

    def on_audio(samples: NDArray[np.float32], rate: int) -> None:
        nonlocal seconds
        if not seconds:  # this is the first audio
            console.say_progress(f"wavo: listening to {listener.name}; Ctrl-C stops")
        seconds += len(samples) / rate
        if display:
            display.show_level(samples)

    def say_new_notices() -> None:
        fresh = [notice for notice in listener.notices if (notice.kind, notice.start) not in said]
        said.update((notice.kind, notice.start) for notice in fresh)
        console.say_notices(listener.name or "", fresh)

    with options.load_speech(arguments) as model, contextlib.ExitStack() as stack:
        listener = model.listen(
            mic=arguments.mic,
            channel=arguments.channel,
            partials=is_displayed or arguments.json,
            audio=audio,
            sample_rate=16000 if arguments.rate is None else arguments.rate,
            raw=is_raw,
            track=arguments.track,
            save=arguments.save,
            output=arguments.output,
            overwrite=arguments.overwrite,
            on_audio=on_audio,
            pause=arguments.pause,
            **keywords,
        )
        stack.callback(say_new_notices)  # callbacks run in reverse, so this comes after the close
        stack.callback(listener.close)
        _stop_on_signals(listener)
        display = stack.enter_context(LiveDisplay()) if is_displayed else None
        for event in listener:
            _show(event, display, arguments.json)
            say_new_notices()
        if arguments.verbose:
            console.say(f"wavo: {seconds:.1f} s of audio")


def _show(event: wavo.Event, display: LiveDisplay | None, as_json: bool) -> None:
    if display:
        display.show(event)
    elif as_json:
        entry = {"final": event.final, "text": event.text, "start": round(event.start, 3), "end": round(event.end, 3)}
        words = {"words": [asdict(word) for word in event.words], "language": event.language} if event.final else {}
        console.output(json.dumps(entry | words, ensure_ascii=False) + "\n")
    elif event.final:
        console.output(event.text + "\n")


def _stop_on_signals(listener: wavo.Listener) -> None:
    """Makes the first signal stop the listener once its phrase is finished, and a second end the program at once."""

    def stop(*details: object) -> None:
        listener.stop()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
