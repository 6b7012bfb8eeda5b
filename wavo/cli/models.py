"""wavo models"""

import argparse

from wavo.cli import console
from wavo.files import installed
from wavo.files.catalog import CATALOG, Entry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Error rates are as published: LibriSpeech test-clean for English, FLEURS for the rest; CER is by character."
    )


def run(arguments: argparse.Namespace) -> None:
    console.table([("NAME", "KIND", "LANGUAGE", "SIZE", "ERRORS", "ON THIS MACHINE"), *map(_row, CATALOG.values())])


def _row(entry: Entry) -> tuple[str, ...]:
    measure = "CER" if entry.language in ("ja", "ko", "zh") else "WER"
    errors = "-" if entry.error_rate is None else f"{entry.error_rate:5.2f}% {measure}"
    present = ", ".join(name for name in entry.types if installed.find(entry, name))
    kind = "speech" if entry.is_speech else "text"
    return entry.name, kind, entry.language, f"{entry.megabytes:3} MB", errors, f"yes ({present})" if present else "no"
