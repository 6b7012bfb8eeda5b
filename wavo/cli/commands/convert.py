"""`wavo convert`: writes a checkpoint as a GGUF file."""

import argparse
from pathlib import Path

from wavo import models
from wavo.cli.destination import add_overwrite_argument
from wavo.cli.terminal import console
from wavo.errors import ModelError
from wavo.formats.convert import read_source
from wavo.formats.convert.writer import write_gguf
from wavo.fs import is_among
from wavo.hub import catalog
from wavo.hub.checkpoints import download_source
from wavo.hub.resolve import is_repository
from wavo.languages import language_code


def add_convert_arguments(parser: argparse.ArgumentParser) -> None:
    sources = "a Hugging Face folder or repository, or a Moonshine Voice folder"
    parser.add_argument("source", metavar="SOURCE", help=sources)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.gguf", help="the file to write")
    add_overwrite_argument(parser)
    parser.add_argument("--type", type=str.lower, choices=catalog.TYPES, help="default: q8_0 for speech, f16 for text")
    languages = "a speech model's (default: what its config, model card or name states); auto keeps all that it has"
    parser.add_argument("--language", type=language_code, help=languages)


def run_convert(arguments: argparse.Namespace) -> None:
    source = arguments.source
    entry = catalog.entry_named(source)
    if Path(source).is_dir():
        folder = Path(source)
    elif entry and (repository := entry.checkpoint or entry.export):  # a named model has its source in one of these
        folder = download_source(repository)
    elif is_repository(source):
        folder = download_source(source)
    else:
        raise ModelError(f"{source}: not a folder, nor the name of a repository")
    model = read_source(folder, source, arguments.language)
    build = (models.SPEECH | models.TEXT)[model.architecture]
    build(model)  # only to raise now if wavo could not run the result
    # A GGUF file in the folder is not read, so --overwrite may replace it, as it may any earlier output.
    inputs = (path for path in folder.rglob("*") if path.suffix != ".gguf")
    overwrite = arguments.overwrite and not is_among(arguments.output, inputs)  # an input always gets a backup
    write_gguf(model, arguments.output, arguments.type, overwrite)
    console.say_progress(f"wavo: wrote {arguments.output} ({console.megabytes(arguments.output.stat().st_size)})")
