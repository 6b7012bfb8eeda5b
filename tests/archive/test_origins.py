"""What counts as done: never another recording's transcript, and no correction is lost."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from archives import files_in, put, report_of
from conftest import WORDS, wavo, words_of
from transcripts import transcript_of

from wavo import Notice
from wavo.archive import origins
from wavo.archive.outputs import Outputs
from wavo.saving import Style

OLD = 1_600_000_000
# Sends a signal to the command itself, just before its nth dealing with a file among the outputs.
KILLED = """if True:
    import itertools, os, sys, wavo.cli
    number, after, events = int(sys.argv[1]), int(sys.argv[2]), itertools.count()
    def on_event(event, details):
        is_on_an_output = event in ("open", "os.rename", "os.link", "os.remove") and "out/" in str(details[0])
        if is_on_an_output and next(events) == after:
            os.kill(os.getpid(), number)
    sys.addaudithook(on_event)
    sys.exit(wavo.cli.main(sys.argv[3:]))
"""


@pytest.fixture(scope="module")
def clips(speech, tiny):
    """Three recordings of one size, each under its words."""
    parts = [speech[start:][:30000] for start in (0, 64000, 100000)]
    found = {tuple(words_of(tiny.transcribe(part).text)): part for part in parts}
    assert len(found) == 3
    return found


@pytest.fixture
def command(tiny_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ["transcribe", "-m", str(tiny_path), "--device", "cpu", "-o", "out", "--workers", "0", "--skip-existing"]


@pytest.fixture
def rerun(command):
    return lambda *arguments: wavo(*command, "-f", "txt", *arguments, check=False).stderr


def record(path, samples):
    """As a recorder with no clock does: the date never changes."""
    os.utime(put(Path(path), samples), (OLD, OLD))


def said(path):
    return tuple(words_of(Path(path).read_text()))


def test_another_recording_of_the_same_name_size_and_date(rerun, clips, tiny_path):
    (first, one), (second, other), _ = clips.items()
    record("mon/talk.wav", one), record("tue/talk.wav", other)
    wavo("transcribe", "mon/talk.wav", "-m", tiny_path, "-o", "out", "-f", "txt,srt")
    assert "1 done before" in rerun("mon/talk.wav")
    assert "out/talk.srt is of another recording" in rerun("tue/talk.wav")
    assert (said("out/talk.txt"), said("out/talk.txt.~1~")) == (second, first)
    rerun("tue/talk.wav", "-f", "srt")
    assert second[0] in said("out/talk.srt") and first[1] not in said("out/talk.srt")


def test_a_recording_that_is_replaced_in_place_or_fails_in_between(rerun, clips):
    (_, one), (second, other), (third, last) = clips.items()
    record("in/a.wav", one)
    time.sleep(2.1)  # so that its stamp is trusted
    rerun("in")
    record("in/a.wav", other)
    assert "1 transcribed" in rerun("in") and said("out/a.wav.txt") == second
    record("in/a.wav", b"junk")
    assert "1 failed" in rerun("in")
    record("in/a.wav", last)
    assert "1 transcribed" in rerun("in") and said("out/a.wav.txt") == third


def test_only_options_that_change_an_output_redo_it_and_an_edit_stays(rerun, first_sentence, tiny_path, base_path):
    record("in/a.wav", first_sentence), record("in/b.wav", first_sentence)
    rerun("in", "-f", "json,srt")
    saved = json.loads(Path("out/a.wav.json").read_text())
    assert (saved["model"], saved["options"]) == ("tiny", {"language": "en", "task": "transcribe", "beam_size": 4})
    assert "2 done before" in rerun("in", "-f", "json", "--beam-size", 4, "--threads", 1, "--max-line-width", 20)
    Path("out/a.wav.txt").write_text("Corrected.")
    log = rerun("in", "--keyterms", "Morning Train")
    assert "out/a.wav.txt has been edited, and stays" in log and "1 transcribed" in log
    assert "Morning Train" in Path("out/b.wav.txt").read_text() and said("out/a.wav.txt") == ("corrected",)
    same = "--keyterms", "Morning Train", "--language", "English", "-m", shutil.copy(tiny_path, "copy.gguf")
    assert "0 transcribed" in rerun("in", *same)
    assert "1 transcribed" in rerun("in", *same, "-m", base_path)
    log = wavo("transcribe", "in", "-o", "out", "-f", "txt", "-m", tiny_path, "--overwrite").stderr
    assert "a.wav.txt had been edited" in log and not Path("out/b.wav.txt.~3~").exists()
    assert said("out/a.wav.txt.~1~") == ("corrected",)


def test_corrections_beside_a_marker(rerun, first_sentence):
    """A stopped run leaves the marker, and its user then moves their backup back, or edits the partial text."""
    record("in/a.wav", first_sentence)
    rerun("in")
    Path("out/a.wav.txt").write_text("Corrected.")
    recording = origins.Recording("in/a.wav")
    origins.Origin("out/a.wav.txt").write(b"The", recording, {}, is_partial=True, overwrite=False, is_resuming=False)
    shutil.copytree("out", "stopped")
    Path("out/a.wav.txt.~1~").replace("out/a.wav.txt")
    assert "edited, and stays" in rerun("in") and said("out/a.wav.txt") == ("corrected",)
    assert not Path("out/a.wav.txt.partial").exists()

    shutil.copytree("stopped", "edited")
    Path("edited/a.wav.txt").write_text("Thee")
    Path("edited/a.wav.txt.partial").touch()
    assert "though it is unfinished" in rerun("in", "-o", "edited") and said("edited/a.wav.txt") == ("thee",)
    rerun("in", "-o", "stopped")
    assert (
        files_in("stopped") == ["a.wav.txt", "a.wav.txt.~1~", "report.jsonl"]
        and list(said("stopped/a.wav.txt")) == WORDS[:12]
    )


def test_outputs_without_records_count_as_done_until_the_report_says_otherwise(command, rerun, clips):
    (_, one), (second, other), _ = clips.items()
    record("in/a.wav", one)
    rerun("in", "-f", "json")
    shutil.rmtree("out/.wavo")
    assert "1 done before" in rerun("in", "--beam-size", 2)
    os.utime(put(Path("in/a.wav"), other), (OLD - 999, OLD - 999))
    assert "1 transcribed" in rerun("in") and said("out/a.wav.txt") == second
    assert "1 transcribed" in rerun("in", "-f", "json")
    record("in/b.wav", one), put(Path("out/b.wav.json"), b'{"speaker": "Ada"}')
    assert "1 of those skipped have JSON that is no transcript" in wavo(*command, "in").stderr
    assert "missing required field `segments`" in report_of(Path("out"))["b.wav"]["error"]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_whatever_happens_each_output_is_its_recordings_and_no_edit_is_lost(command, clips, seed):
    draw, spoken, edits, beams = random.Random(seed), {}, [], 1

    def arguments():
        return [*command, "in", "-f", "txt,json", "--beam-size", str(beams)]

    def replace():
        name = draw.choice(["a.wav", "x/b.wav"])
        spoken[name] = draw.choice(list(clips))
        record(f"in/{name}", clips[spoken[name]])

    def edit():
        for path in draw.sample(paths := sorted(Path("out").rglob("*.txt")), min(len(paths), 1)):
            edits.append(f"edit{len(edits)}x")
            path.write_text(f"{path.read_text()} {edits[-1]}")

    def copy():
        for folder in filter(os.path.exists, ("in", "out")):
            Path(folder).rename("old")
            shutil.copytree("old", folder, copy_function=draw.choice([shutil.copy, shutil.copy2]))
            shutil.rmtree("old")

    def move():
        here = Path.cwd()
        (there := here / "moved").mkdir()
        for folder in filter(os.path.exists, ("in", "out")):
            Path(folder).rename(there / folder)
        os.chdir(there)

    def move_a_backup_back():
        for backup in sorted(Path("out").rglob("*.txt.~*~"))[-1:]:
            if not (path := backup.with_suffix("")).exists() or "edit" not in path.read_text():
                backup.replace(path)
                finish()

    def change_options():
        nonlocal beams
        beams = 3 - beams

    def kill():
        replace()
        given = draw.choice([2, 9, 9]), draw.randrange(8, 40), *arguments()
        subprocess.run([sys.executable, "-c", KILLED, *map(str, given)], capture_output=True)

    def finish():
        log = wavo(*arguments()).stderr
        for name, words in spoken.items():
            saved = json.loads(Path(f"out/{name}.json").read_text())
            assert (tuple(words_of(saved["text"])), saved["options"]["beam_size"]) == (words, beams)
            text = said(f"out/{name}.txt")
            assert tuple(word for word in text if word not in edits) == words
            assert (text != words) == (f"{name}.txt has been edited" in log)
        return log

    replace()
    finish()
    for step in draw.choices(
        [replace, edit, edit, copy, move, move_a_backup_back, change_options, kill, kill, finish], k=36
    ):
        step()
        kept = {word for path in Path("out").rglob("*.txt*") if path.suffix != ".origin" for word in said(path)}
        assert kept >= set(edits), step
    finish()
    copy()
    assert "0 transcribed" in finish()


def test_what_whisper_was_missing_for_is_not_done(tmp_path):
    recording = origins.Recording(str(put(tmp_path / "a.wav", b"German")))
    outputs = Outputs(folder=tmp_path, style=Style(), settings={"model": "moonshine-base, whisper-base"})
    doubt = Notice(kind="language", message="its text may be invented", start=0, end=1, remedy={"language": "auto"})
    for notices, standing in (([doubt], "STALE"), ([], "CURRENT")):
        outputs.write(recording, transcript_of(notices=notices), tmp_path / "a.txt", "txt", overwrite=True)
        assert origins.Origin(str(tmp_path / "a.txt")).standing(recording, outputs.settings).name == standing
