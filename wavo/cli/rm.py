"""wavo rm"""

import argparse

from wavo.cli import console
from wavo.errors import ModelError
from wavo.files import catalog, installed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="from `wavo models`; NAME:TYPE removes that type alone")


def run(arguments: argparse.Namespace) -> None:
    if not installed.remove(*catalog.look_up(arguments.name)):
        raise ModelError(f"{arguments.name}: it is not on this machine")
    console.say(f"wavo: removed {arguments.name}")
