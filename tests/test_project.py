"""The direction of the package's imports, its exports, and the examples in its docs."""

import ast
import graphlib
import os
import re
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, SAMPLE, VOICE_ASSETS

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


def test_every_exported_name_exists_and_is_documented():
    manual = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in wavo.__all__ if not (getattr(wavo, name) and name in manual)] == []


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_links_in_the_docs_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), (page.name, link)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("```(sh|python)\n", page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, tiny_path, tmp_path):
    """Blocks marked `sh` and `python`. Those marked `shell` install, or need a microphone or Moonshine's hub."""
    (tmp_path / "interviews/ada").mkdir(parents=True)
    for name in ("talk.wav", "memo.m4a", "film.mp4", "interviews/ada/talk.wav"):
        shutil.copy(SAMPLE, tmp_path / name)
    shutil.copytree(VOICE_ASSETS / "tiny-en", tmp_path / "my-model")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120
    options = {"cwd": tmp_path, "env": os.environ | {"WAVO_MODEL": str(tiny_path), "PATH": path}}
    blocks = re.findall(r"```(sh|python)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    output = run("bash", "-eo", "pipefail", "-c", "".join(code for kind, code in blocks if kind == "sh"), **options)
    output += run(sys.executable, "-c", "".join(code for kind, code in blocks if kind == "python"), **options)
    assert output.strip()
