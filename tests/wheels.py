"""Builds the wheel, as a user's pip would."""

import shutil
import subprocess
import sys

from conftest import ROOT


def run(*command, input=b"", **options):
    done = subprocess.run(list(map(str, command)), input=input, capture_output=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode()


def copy_of_source(folder):
    """A copy, since a build leaves files in the tree and would pick up those of the last."""
    copy = folder / "wavo"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    shutil.copy(ROOT / ".gitignore", copy)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
        run("git", *command.split(), cwd=copy)
    return copy


def build_wheel(source, folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, source)
    (path,) = folder.glob("wavo-*.whl")
    return path
