"""The table of commands. A command NAME is the functions `add_NAME_arguments` and `run_NAME` of a module here."""

from typing import NamedTuple


class Command(NamedTuple):
    summary: str
    examples: list[str]
    has_quiet: bool = False  # whether it takes -q
    module: str = ""  # the module that has its functions; by default, the one named after the command


COMMANDS = {
    "transcribe": Command(
        "turn recordings into text or subtitles",
        [
            "wavo transcribe talk.wav",
            "wavo transcribe interview.m4a --speakers -f docx",
            "wavo transcribe film.mp4 memo.m4a -f srt,json -o transcripts",
            "wavo transcribe interviews -f json,txt -o transcripts --skip-existing",
        ],
        has_quiet=True,
    ),
    "listen": Command(
        "transcribe a microphone or a pipe as it speaks",
        ["wavo listen", "wavo listen --mic USB --save meeting.wav --output meeting.srt"],
        has_quiet=True,
    ),
    "serve": Command(
        "serve OpenAI's transcription API, Home Assistant and a page",
        ["wavo serve", "wavo serve -m moonshine-tiny --port 9000 --wyoming-port 10300"],
    ),
    "render": Command(
        "make any format from saved JSON, SRT or VTT",
        ["wavo render talk.json -f srt > talk.srt", 'wavo render talk.srt -f md --speaker-names "Ada, Grace"'],
        has_quiet=True,
    ),
    "generate": Command(
        "continue a prompt with a text model",
        ['wavo generate -p "The three primary colours are" -n 12'],
        has_quiet=True,
        module="text",
    ),
    "chat": Command(
        "hold a conversation with a text model",
        ['wavo chat --system "Answer briefly." -t 0.7'],
        has_quiet=True,
        module="text",
    ),
    "models": Command("list the named models, and others on this machine", ["wavo models"]),
    "pull": Command(
        "download a model",
        ["wavo pull moonshine-base", "wavo pull moonshine-tiny:f16"],
        has_quiet=True,
        module="models",
    ),
    "rm": Command(
        "remove a downloaded or converted model", ["wavo rm moonshine-tiny:f16"], has_quiet=True, module="models"
    ),
    "convert": Command(
        "convert a checkpoint to GGUF", ["wavo convert my-model -o my-model.gguf --type f16"], has_quiet=True
    ),
    "info": Command(
        "show a model's architecture, shapes and size", ["wavo info moonshine-base --tensors"], module="models"
    ),
    "devices": Command("list GPUs and microphones", ["wavo devices"], module="machine"),
    "bench": Command("measure speed and memory on this machine", ["wavo bench talk.wav --profile"], has_quiet=True),
    "tune": Command(
        "find the fastest kernels for this GPU", ["wavo tune", "wavo tune -m moonshine-tiny"], has_quiet=True
    ),
    "doctor": Command(
        "check the GPUs, the microphone and the model cache", ["wavo doctor > report.txt"], module="machine"
    ),
}
