"""Windows, as far as Wine is: conda-forge's Python for it, with wavo's wheel and the Windows wheels of all it needs."""

import contextlib
import os
import subprocess
import sys
import tomllib
from pathlib import Path

from conftest import ROOT
from filelock import FileLock
from packaging.requirements import Requirement

FOLDER = ROOT / ".tools/windows"
_QUIETLY = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
_MARKERS = {"sys_platform": "win32", "platform_machine": "AMD64", "python_version": "3.11"}
_FOR_WINDOWS = "--platform", "win_amd64", "--python-version", "3.11", "--only-binary=:all:"
# tokenizers and wgpu import a library that Wine 8 lacks, for one function that it has under another name.
_RANDOM_LIBRARY = "LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"


def windows_path(path):
    return "Z:" + str(Path(path).absolute()).replace("/", "\\")


def install(folder, *requirements):
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--upgrade", "--target", folder]
    subprocess.run([*command, *_FOR_WINDOWS, *requirements], check=True)


def _requirements():
    """pip judges markers by the machine that it runs on, so they are judged here."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = map(Requirement, project["dependencies"] + project["optional-dependencies"]["serve"])
    return [f"{it.name}{it.specifier}" for it in listed if not it.marker or it.marker.evaluate(_MARKERS)] + ["colorama"]


class Windows:
    def __init__(self, scratch):
        """`scratch` gets the cache, and its `site` is where Python looks first."""
        python = FOLDER / "python"
        kept = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
        self.env = kept | {
            "LANG": "C.UTF-8",
            "WINEPREFIX": str(FOLDER / "prefix"),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",
            "WINEPATH": ";".join(map(windows_path, (python, python / "Library/bin"))),
            "PYTHONPATH": ";".join(map(windows_path, (scratch / "site", FOLDER / "site"))),
            "WAVO_CACHE": windows_path(scratch / "cache"),
            "HF_HOME": windows_path(scratch / "hub"),
            "HF_HUB_OFFLINE": "1",
        }
        with FileLock(FOLDER / "lock"):
            self._set_up()
        # NumPy needs functions that only Microsoft's own C library has.
        self.env["WINEDLLOVERRIDES"] += ";winedbg.exe=;ucrtbase=n,b;d3dcompiler_47=n"
        self.python = ["wine", str(python / "python.exe")]

    def _set_up(self):
        stamp, requirements = FOLDER / "stamp", _requirements()
        with contextlib.suppress(FileNotFoundError):
            if stamp.read_text() == str(requirements):
                return
        install(FOLDER / "site", *requirements)
        subprocess.run(["wineboot", "-i"], env=self.env, check=True, **_QUIETLY)
        (FOLDER / "random.def").write_text(_RANDOM_LIBRARY)
        library = FOLDER / "prefix/drive_c/windows/system32/bcryptprimitives.dll"
        subprocess.run(["ld", "-m", "i386pep", "--shared", "-e", "0", "-o", library, FOLDER / "random.def"], check=True)
        stamp.write_text(str(requirements))

    def run(self, *arguments, check=True, **options):
        # Wine's services are started apart, since they would keep the pipes of the first program open.
        subprocess.run(["wineserver", "-p20"], env=self.env, **_QUIETLY)
        subprocess.run(["wine", "cmd", "/c", "exit"], env=self.env, check=True, **_QUIETLY)
        command = [*self.python, *map(str, arguments)]
        pipes = {"input": "", "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        done = subprocess.run(command, env=self.env, timeout=380, **pipes, **options)
        assert "Traceback" not in done.stdout and not (check and done.returncode), done.stdout
        return done
