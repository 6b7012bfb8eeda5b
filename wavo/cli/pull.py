"""wavo pull"""

import argparse

from wavo.cli import console
from wavo.files import catalog, installed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="from `wavo models`; NAME:f16 or NAME:f32 picks a type")


def run(arguments: argparse.Namespace) -> None:
    console.output(f"{installed.pull(*catalog.look_up(arguments.name))}\n")
