"""Where the commands put their results, and what becomes of the files that were there."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
import srt
from conftest import SAMPLE, VOICE_ASSETS, WORDS, python, wavo, words_of
from transcripts import contents, said, transcript_of

from wavo import format_transcript, write_transcript
from wavo.cli.destination import distinct_stems

TALK = transcript_of(said("The mourning train.", 1), said("It is late.", 5))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


@pytest.fixture
def speech_model(tiny_path):
    return "-m", tiny_path, "--device", "cpu"


def after(preparation, *arguments):
    """Runs a command in a process that has first run some Python."""
    script = f"import signal, sys, wavo, wavo.cli\n{preparation}\nsys.exit(wavo.cli.main(sys.argv[1:]))"
    done = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def test_transcribe_keeps_edited_subtitles_and_passes_over_a_loop_of_links(speech_model, tmp_path):
    Path("loop.wav").symlink_to("loop.wav")
    Path("sample.srt").write_text("edited")
    options = ("-f", "srt,json", "--word-timestamps")
    done = wavo("transcribe", "loop.wav", SAMPLE, *speech_model, *options, check=False)
    assert done.returncode == 1 and "loop.wav: Too many levels" in done.stderr and done.stderr.count("~1~") == 1
    assert contents(tmp_path).keys() == {"sample.srt", "sample.json", "sample.srt.~1~"}
    assert Path("sample.srt.~1~").read_text() == "edited"
    subtitles = Path("sample.srt").read_text()
    assert words_of(" ".join(cue.content for cue in srt.parse(subtitles))) == WORDS
    assert wavo("render", "sample.json", "-f", "srt").stdout == subtitles


def test_transcribe_to_one_file_never_destroys_its_input(speech_model, tmp_path):
    shutil.copy(SAMPLE, "talk.txt")
    with Path("talk.txt").open("rb") as audio:
        done = wavo("transcribe", "-", *speech_model, "--output", "talk.txt", "--overwrite", stdin=audio)
    assert done.stdout == "" and words_of(Path("talk.txt").read_text()) == WORDS
    assert Path("talk.txt.~1~").read_bytes() == SAMPLE.read_bytes()


SIGNAL_AFTER_A_SEGMENT = """
from wavo.cli.destination import Destination
Destination.add = lambda *arguments, **keywords: signal.raise_signal(signal.SIGTERM)
"""
SIGNAL_IN_THE_FIRST_WRITE = """
import os
def interrupted(descriptor, fsync=os.fsync):
    if "wavo-out" in os.readlink(f"/proc/self/fd/{descriptor}"):
        os.fsync = fsync
        signal.raise_signal(signal.SIGINT)
os.fsync = interrupted
"""


@pytest.mark.slow
def test_an_interrupted_run_is_marked_and_keeps_the_complete_transcript(speech_model):
    folder = Path("wavo-out")
    command = ("transcribe", SAMPLE, *speech_model, "-f", "txt,json", "-o", folder)
    assert after(SIGNAL_IN_THE_FIRST_WRITE, *command).returncode == 130
    complete = contents(folder)
    assert complete.keys() == {"sample.txt", "sample.json"} and words_of(complete["sample.txt"].decode()) == WORDS
    done = after(SIGNAL_AFTER_A_SEGMENT, *command)
    left = contents(folder)
    assert done.returncode == 130 and "sample.txt, which is unfinished" in done.stderr
    assert done.stderr.endswith(f"wavo: stopped before the end of {SAMPLE}\n")
    assert all(left[f"{name}.~1~"] == complete[name] and f"{name}.partial" in left for name in complete)
    content = json.loads(left["sample.json"])
    assert (words_of(content["text"]), content["partial"], content["source"]) == (WORDS[:12], True, str(SAMPLE))


def test_listen_does_not_eat_its_own_input(speech_model, speech, tmp_path):
    soundfile.write("v.wav", speech, 16000, "FLOAT")
    original = Path("v.wav").read_bytes()
    Path("v.txt").write_text("old")
    with Path("v.wav").open("rb") as audio:
        options = ("--input", "-", "--save", "v.wav", "--output", "v.txt", "--overwrite")
        done = wavo("listen", *speech_model, *options, stdin=audio)
    assert words_of(done.stdout) == words_of(Path("v.txt").read_text()) == WORDS and done.stderr.count("~1~") == 1
    assert contents(tmp_path).keys() == {"v.wav", "v.wav.~1~", "v.txt"} and Path("v.wav.~1~").read_bytes() == original
    assert soundfile.info("v.wav").frames == len(speech)


@pytest.mark.slow
def test_convert_keeps_what_was_in_the_way(tiny_path, tmp_path):
    Path("a.gguf").write_text("another model")
    assert "kept as a.gguf.~1~" in wavo("convert", VOICE_ASSETS / "tiny-en", "-o", "a.gguf").stderr
    assert contents(tmp_path).keys() == {"a.gguf", "a.gguf.~1~"} and Path("a.gguf").read_bytes()[:4] == b"GGUF"
    assert Path("a.gguf.~1~").read_text() == "another model"


def test_render_shows_corrections_loads_no_model_and_leaves_its_input_alone(tmp_path):
    edited = format_transcript(TALK, "json").replace("The mourning", "The morning", 1)
    Path("talk.json").write_text(edited)
    Path("talk.vtt").write_text("old")
    script = "import sys, wavo.cli; wavo.cli.main(sys.argv[1:]); print(*sys.modules)"
    assert "numpy" not in python(script, "render", "talk.json", "-f", "all", "--overwrite").split()
    left = contents(tmp_path)
    assert left.keys() == {f"talk.{name}" for name in ("json", "txt", "srt", "vtt", "tsv")}
    assert left.pop("talk.json").decode() == edited and all(b"The morning train." in text for text in left.values())
    wavo("render", "talk.json", "--output", "talk.json", "--overwrite")
    assert Path("talk.json.~1~").read_text() == edited and "mourning" not in Path("talk.json").read_text()
    assert wavo("render", "-", input=edited.encode()).stdout == "The morning train.\nIt is late.\n"


def test_render_keeps_a_transcript_partial_and_goes_on_after_a_bad_one():
    write_transcript(transcript_of(said("So"), partial=True), "a.json")
    Path("bad.json").write_text("{")
    done = wavo("render", "bad.json", "a.json", "-f", "srt", "-o", "out.srt", check=False)
    assert (
        done.returncode == 1 and "bad.json: line 1, column 2" in done.stderr and "use --output out.srt" in done.stderr
    )
    assert contents(Path("out.srt")).keys() == {"a.srt", "a.srt.partial"}
    assert "unfinished" in wavo("render", "a.json").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("b.json --output a.srt", "takes one input"),
        ("--output a.doc", "extension must be one of"),
        ("--output a.srt -f vtt", "writes srt alone"),
        ("--output a.srt -o out", "not allowed with"),
    ],
)
def test_one_file_that_cannot_be_is_refused_before_any_work(options, message, tmp_path):
    done = wavo("transcribe", "-m", "gone.gguf", "a.wav", *options.split(), check=False)
    assert done.returncode == 2 and message in done.stderr and not any(tmp_path.iterdir())


def test_naming_many_outputs_with_one_stem_takes_linear_work(monkeypatch):
    looks, lstat = [], os.lstat
    monkeypatch.setattr(os, "lstat", lambda path: (looks.append(path), lstat(path))[1])
    files = ["talk-3.wav", "talk-4.txt", *(f"{number}/talk.wav" for number in range(2000))]
    stems = distinct_stems(files, Path(), ["txt"], may_be_own_input=False)
    assert stems == ["talk-3", "talk-4-2", "talk", "talk-2", *(f"talk-{number}" for number in range(5, 2003))]
    assert len(files) < len(looks) < 10 * len(files)
