"""The direction of the package's imports, its exports, and its docs: their length, links and examples."""

import ast
import graphlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import urllib.parse
from collections import Counter

import pytest
from conftest import ROOT, SAMPLE, VOICE_ASSETS, WORDS, words_of

import wavo

# What each part may import, besides itself and the small modules at the top of the package.
MAY_IMPORT = {
    "cli": {"archive", "serve", "speech", "engine", "models", "audio", "backends", "hub", "formats", "graph"},
    "archive": {"speech", "output", "backends"},
    "serve": set(),
    "speech": {"output", "engine", "tokens", "models", "nn", "audio", "backends", "hub", "formats", "graph"},
    "text": {"engine", "tokens", "models", "nn", "hub", "formats", "graph"},
    "output": {"audio"},
    "engine": {"nn", "audio", "backends", "formats", "graph"},
    "tokens": {"formats"},
    "models": {"nn", "audio", "formats", "graph"},
    "nn": {"graph"},
    "audio": {"graph"},
    "backends": {"graph"},
    "hub": {"formats", "graph"},
    "formats": {"graph"},
    "graph": set(),
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + name.name).split(".") for name in node.names)


def test_imports_run_one_way():
    for path in (ROOT / "wavo").rglob("*.py"):
        part = path.relative_to(ROOT / "wavo").parts[0].removesuffix(".py")
        for names in imports_of(path):
            assert names[0] != "wgpu" or "driver" in path.parts, path
            assert names[0] != "llvmlite" or path.name == "compiler.py", path
            assert names[0] not in ("torch", "onnxruntime", "pickle"), path
            if names[0] == "wavo" and part in MAY_IMPORT and names[1:2] and names[1] in MAY_IMPORT:
                assert names[1] in MAY_IMPORT[part] | {part}, (path, names)


def module_graph():
    """For each module, those that it imports, wherever in its code."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "wavo").rglob("*.py")
    }

    def module_of(names):
        return next(name for stop in range(len(names), 0, -1) if (name := ".".join(names[:stop])) in paths)

    return {
        name: {module_of(names) for names in imports_of(path) if names[0] == "wavo" and names[1:2] != ["shaders"]}
        - {name}
        for name, path in paths.items()
    }


def test_there_is_no_import_circle():
    graph = module_graph()
    graph["wavo"] = {"wavo.errors"}  # it imports the rest on first use
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 100


def test_the_main_commands_use_only_the_public_api():
    graph = module_graph()
    waiting = [f"wavo.cli.commands.{name}" for name in ("transcribe", "listen", "render", "text", "serve")]
    shared = "wavo.fs", "wavo.saving"
    graph["wavo.fs"] = set()  # it is plumbing
    graph["wavo.cli.commands.transcribe"].remove("wavo.cli.archive")  # archives have no public API
    graph["wavo.cli.commands.render"].remove("wavo.archive.origins")  # nor have their records
    for module in waiting:
        assert all(name == "wavo" or name.startswith(("wavo.cli", "wavo.serve", *shared)) for name in graph[module]), (
            module
        )
        waiting += graph[module] - {"wavo", *waiting}
        path = ROOT / module.replace(".", "/")
        path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Attribute) and not node.attr.startswith("__"):
                owner = ast.unparse(node.value)
                is_public = node.attr[0] != "_" or owner == "self" or ast.unparse(node) == "os._exit"
                assert node.attr in wavo.__all__ if owner == "wavo" else is_public, path


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def prose_of(page):
    return FENCED.sub("", page.read_text("utf-8"))


def blocks_of(page, kind):
    return "".join(code for marked, code in FENCED.findall(page.read_text("utf-8")) if marked == kind)


def test_the_docs_are_short():
    lengths = {page.name: len(page.read_text("utf-8").split()) for page in PAGES}
    assert sum(lengths.values()) < 14_000, lengths


def test_every_exported_name_exists_and_is_documented():
    page = ROOT / "docs" / "api.md"
    code = " ".join([*re.findall(r"`([^`]+)`", prose_of(page)), blocks_of(page, "python")])
    named = re.findall(r"(?:\bwavo\.|(?<![\w.]))(\w+)", code)  # `Whisper.load` does not document `load`
    assert [name for name in wavo.__all__ if not (getattr(wavo, name) and name in named)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_name_in_the_docs_exists(page):
    names = set(re.findall(r"(?<![\w/.-])wavo\.(\w+)", page.read_text("utf-8")))
    assert [name for name in names if not (hasattr(wavo, name) or importlib.util.find_spec(f"wavo.{name}"))] == []


def anchors_of(page):
    """As GitHub makes them of headings."""
    headings = (re.sub(r"\]\(.*?\)", "", it) for it in re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE))
    counts = Counter(re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{index}" if index else name for name, count in counts.items() for index in range(count)}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    def leads_somewhere(link):
        path, _, anchor = urllib.parse.unquote(link).partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    assert [link for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)) if not leads_somewhere(link)] == []


# Keeps what each `wavo generate` was given and what it printed, which would be lost among the other commands' output.
RECORDING_GENERATE = """
wavo() {
    if [ "$1" != generate ]; then command wavo "$@"; return; fi
    kept=$(mktemp "$GENERATED/XXXXXX")
    echo "$*" > "$kept"
    command wavo "$@" | tee -a "$kept"
}
"""
INTERPRETERS = {"sh": ["bash", "-eo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
TRANSCRIBES = re.compile(r"wavo (transcribe|listen)|\.(transcribe|iter_segments|iter_transcripts|stream|listen)\w*\(")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(blocks_of(page, kind) for kind in INTERPRETERS)], ids=lambda page: page.name
)
def test_the_examples_run(page, tiny_path, speaker_weights, tmp_path):
    """Blocks marked `sh` and `python`. Those marked `shell` install, or need a microphone or Moonshine's hub."""
    folder, generated = tmp_path / "work", tmp_path / "generated"
    (folder / "interviews/ada").mkdir(parents=True)
    generated.mkdir()
    (folder / ".venv").symlink_to(sys.prefix)  # the README's first example runs in a clone
    (folder / "assets").symlink_to(SAMPLE.parent)
    for name in ("talk.wav", "memo.m4a", "film.mp4", "interviews/ada/talk.wav"):
        shutil.copy(SAMPLE, folder / name)
    shutil.copytree(VOICE_ASSETS / "tiny-en", folder / "my-model")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120
    environment = os.environ | {"WAVO_MODEL": str(tiny_path), "PATH": path, "GENERATED": str(generated)}

    def transcripts():
        paths = (path for name in wavo.OUTPUT_FORMATS for path in folder.rglob(f"*.{name}"))
        return {(path, path.stat().st_mtime_ns) for path in paths}

    for kind, interpreter in INTERPRETERS.items():
        code, before = blocks_of(page, kind), transcripts()
        command = [*interpreter, RECORDING_GENERATE * (kind == "sh" and "wavo generate" in code) + code]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, stdin=subprocess.DEVNULL)
        output = done.stdout.decode()
        assert done.returncode == 0, output + done.stderr.decode()
        if TRANSCRIBES.search(code):  # an example may read only a part, so one of the two sentences will do
            written = [path.read_text("utf-8") for path, _ in transcripts() - before]
            words = set(words_of(" ".join([output, *written])))
            assert words >= set(WORDS[:12]) or words >= set(WORDS[12:]), f"the {kind} examples gave only {output!r}"

    runs = [path.read_text("utf-8").partition("\n") for path in generated.iterdir()]
    assert bool(runs) == ("wavo generate" in blocks_of(page, "sh"))
    for arguments, _, printed in runs:
        assert set(words_of(printed)) - set(words_of(arguments)), f"`wavo {arguments}` printed only {printed!r}"
