"""Turns a kernel's file and its constants into plain WGSL.

On top of WGSL the files may use `#include path` (each file is included once), `#if NAME` (or `!NAME`) with `#else`,
and `#for i in NAME`, which unrolls over a tuple or up to a count. `#struct Name` declares a record that the host
fills in, from its NumPy type. `$name` is replaced by its value, and `@bind` takes the next binding.
Numeric constants become `const` declarations. Unrolling matters: on Metal, named accumulators stay in registers but
arrays do not; and Mesa 22 cuts a thread's loops short after 65,535 iterations in all.
"""

import functools
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from string import Template

import numpy as np

from wavo.errors import DeviceError, UsageError, reason
from wavo.fs import require_writable, write_atomically
from wavo.graph.ops import DRAW, EDGE, EMISSION
from wavo.graph.rows import ROW
from wavo.graph.search import BEAM, CANDIDATE, NODE, SEARCH

Constant = bool | int | float | str | tuple[str, ...]
Constants = Mapping[str, Constant]

MAX_BINDINGS = 8  # buffers that one shader may bind: the most that WebGPU guarantees
_RECORDS = {
    "Row": ROW,
    "Edge": EDGE,
    "Draw": DRAW,
    "Emission": EMISSION,
    "Candidate": CANDIDATE,
    "Search": SEARCH,
    "Node": NODE,
    "Beam": BEAM,
}
_BINDING = re.compile(r"@bind (var<storage, (\w+)> (\w+))")  # groups: the declaration, its access, its name
_COMMENT = re.compile(r"\s*//.*")


@dataclass(frozen=True)
class Shader:
    kernel: str
    source: str
    bindings: tuple[tuple[str, bool], ...]  # each buffer's name, and whether it is written

    @functools.cached_property
    def name(self) -> str:
        return f"{self.kernel}-{zlib.crc32(self.source.encode()):08x}"


def build(kernel: str, constants: Constants) -> Shader:
    return _build(kernel, tuple(constants.items()))


def dump_folder() -> Path | None:
    if not (folder := os.environ.get("WAVO_DUMP_SHADERS")):
        return None
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        require_writable(Path(folder))
    except OSError as error:
        raise UsageError(f"WAVO_DUMP_SHADERS: cannot write in {folder}: {reason(error)}") from error
    return Path(folder)


def dump(built: Shader, folder: Path) -> None:
    write_atomically(folder / f"{built.name}.wgsl", built.source.encode() + b"\n")


@functools.cache
def version() -> str:
    """A checksum of all the shaders' files, so that what is recorded of a GPU lapses when any of them changes."""
    files = sorted(Path(str(resources.files("wavo.shaders"))).rglob("*.wgsl"))
    return f"{zlib.crc32(b''.join(file.read_bytes() for file in files)):08x}"


@functools.cache
def _build(kernel: str, items: tuple[tuple[str, Constant], ...]) -> Shader:
    constants = dict(items)
    lines = _expand(_lines(kernel), constants, included=set())
    body = "\n".join(sorted(lines, key=lambda line: not line.startswith("enable ")))  # WGSL wants `enable` first
    used = set(re.findall(r"\b[A-Z][A-Z_0-9]+\b", body))
    declarations = [
        f"const {name} = {value!r}{'f' if isinstance(value, float) else 'u'};"
        for name, value in constants.items()
        if name in used and not isinstance(value, bool | str | tuple)
    ]
    bindings: list[tuple[str, bool]] = []

    def bind(match: re.Match[str]) -> str:
        bindings.append((match[3], match[2] == "read_write"))
        return f"@group(0) @binding({len(bindings) - 1}) {match[1]}"

    source = "\n".join([_BINDING.sub(bind, body), *declarations])
    if len(bindings) > MAX_BINDINGS:
        raise DeviceError(
            f"the shader {kernel} binds {len(bindings)} buffers, too many for some GPUs; please report this"
        )
    return Shader(kernel, source, tuple(bindings))


@functools.cache
def _lines(name: str) -> list[str]:
    text = resources.files("wavo.shaders").joinpath(f"{name}.wgsl").read_text("utf-8")
    return [line for line in _COMMENT.sub("", text).splitlines() if line]


def _expand(lines: list[str], names: Constants, included: set[str]) -> Iterator[str]:
    remaining = iter(lines)
    for line in remaining:
        match (Template(line).substitute(names) if "$" in line else line).split(" "):
            case ["#include", name]:
                if name not in included:
                    included.add(name)
                    yield from _expand(_lines(name), names, included)
            case ["#struct", name]:
                yield from _struct(name, _RECORDS[name])
            case ["#if", name]:
                then, otherwise = _branches(remaining)
                holds = bool(names.get(name.removeprefix("!"))) != name.startswith("!")  # a leading ! negates
                yield from _expand(then if holds else otherwise, names, included)
            case ["#for", variable, "in", name]:
                body, _ = _branches(remaining)
                items = name if name.isdecimal() else names[name]
                for item in items if isinstance(items, tuple) else range(int(items)):
                    yield from _expand(body, {**names, variable: item}, included)
            case words:
                yield " ".join(words)


def _struct(name: str, layout: np.dtype[np.void]) -> Iterator[str]:
    yield f"struct {name} {{"
    for field in layout.names or ():
        element = f"{layout[field].base.kind}32"  # NumPy's kinds i and f give WGSL's i32 and f32
        shape = layout[field].shape
        yield f"    {field}: {f'array<{element}, {shape[0]}>' if shape else element},"
    yield "}"


def _branches(lines: Iterator[str]) -> tuple[list[str], list[str]]:
    """Takes the lines up to the matching `#end…`: those before its `#else`, and those after."""
    branches: tuple[list[str], list[str]] = ([], [])
    depth = 0
    current = branches[0]
    for line in lines:
        depth += line.startswith(("#if", "#for")) - line.startswith("#end")
        if depth < 0:
            break
        if depth == 0 and line == "#else":
            current = branches[1]
        else:
            current.append(line)
    return branches
