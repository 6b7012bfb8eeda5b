"""`wavo render`: converts saved JSON transcripts to other formats."""

import argparse

import wavo
from wavo.cli.destination import Destination, add_output_arguments
from wavo.cli.terminal import console


def add_render_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="JSON from wavo or openai-whisper; - for stdin")
    add_output_arguments(parser)


def run_render(arguments: argparse.Namespace) -> int:
    destination = Destination(arguments, keeps_words=True, inputs_are_json=True)
    are_done = [_render(index, name, destination) for index, name in enumerate(arguments.files)]
    return int(not all(are_done))


def _render(index: int, name: str, destination: Destination) -> bool:
    try:
        transcript = wavo.read_transcript(open(0, "rb", closefd=False) if name == "-" else name)  # noqa: SIM115
    except wavo.WavoError as error:
        console.say(f"wavo: error: {error}")
        return False
    # For a file, `destination` says so as it writes.
    if transcript.partial and destination.is_stdout:
        console.say(f"wavo: note: {'stdin' if name == '-' else name}: the transcript is unfinished")
    for number, segment in enumerate(transcript.segments):
        destination.add(index, segment, is_first=number == 0)
    return destination.finish(index, transcript)
