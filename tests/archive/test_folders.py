"""Folders and lists on one machine: names, what is passed over, faults, and the report."""

import json
import os
import pty
import subprocess
import termios
from pathlib import Path

import numpy as np
import pytest
from archives import WAVO, files_in, put, report_of, started
from conftest import SAMPLE, WORDS, wavo, words_of
from recordings import written
from servers import eventually

from wavo import UsageError
from wavo.archive.backlog import with_size_and_date
from wavo.archive.listing import read_list
from wavo.archive.outputs import Outputs
from wavo.archive.tasks import Task
from wavo.archive.worker import Worker
from wavo.saving import Style
from wavo.speech.recognize.recognizer import Recognizer


@pytest.fixture
def transcribe(tiny_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, **options: wavo("transcribe", "-m", tiny_path, *arguments, **options)


def said(path):
    text = Path(path).read_text("utf-8")
    return words_of(json.loads(text)["text"] if str(path).endswith(".json") else text)


def test_a_tree_is_mirrored_and_reported(transcribe, speech, first_sentence):
    top, out = Path("in"), Path("out")
    odd = [os.fsdecode(b"caf\xe9.wav"), "new\nline.WAV", "...and then", "n" * 251 + ".wav"]
    for name in ("p/interview.wav", "q/interview.wav", "q/interview.flac", *odd):
        put(top / name, speech if name.startswith("p") else first_sentence)
    for name in ("._interview.wav", ".git/a.wav", "notes.txt", "README", "p/Thumbs.db", "q/a.wav.json.~1~", "me.JPG"):
        put(top / name, b"Notes on the interviews\n")
    put(top / "q/cut.flac", written(speech, "FLAC")[:60000])
    put(top / "p/bad.mp3", b"\0junk" * 99)
    os.mkfifo(top / "pipe.wav")
    for name, target in {"q/up": "..", "q/out": "../..", "gone.wav": "nowhere", "also": "p"}.items():
        (top / name).symlink_to(target)

    done = transcribe(top, "-o", out, "-v", check=False)
    report = report_of(out)
    failed = {name: line["error"] for name, line in report.items() if line["error"]}
    assert done.returncode == 1 and set(failed) == {"p/bad.mp3", "also/bad.mp3", "gone.wav"}
    assert "No such file" in failed["gone.wav"] and all(error in done.stderr for error in failed.values())
    assert "9 transcribed" in done.stderr and "1 of them with notices, 3 failed, 9 hidden or not audio" in done.stderr
    assert "passed over in/README" in done.stderr
    assert len(files_in(out)) == 10 and done.stdout == ""
    assert said(out / "p/interview.wav.json") == said(out / "also/interview.wav.json") == WORDS
    for name in ("q/interview.wav", "q/interview.flac", *odd[:3]):
        assert said(out / f"{name}.json") == WORDS[:12]
    assert said(report[odd[3]]["outputs"][0]) == WORDS[:12] and "caf\\xe9.wav" in report
    assert report["p/interview.wav"] == {
        "source": "in/p/interview.wav",
        "name": "p/interview.wav",
        "bytes": (top / "p/interview.wav").stat().st_size,
        "modified": (top / "p/interview.wav").stat().st_mtime,
        "outputs": ["out/p/interview.wav.json"],
        "duration": round(len(speech) / 16000, 3),
        "notices": [],
        "error": None,
    }
    assert report["q/cut.flac"]["notices"][0]["kind"] == "damaged"


def test_several_folders_named_files_and_a_list(transcribe, first_sentence, tmp_path):
    for name in ("a/x.wav", "b/x.wav", "c/talk.wav", "d/talk.wav", "e/x.wav"):
        put(Path(name), first_sentence)
    listed = f"e/x.wav\n./e/x.wav\n../{tmp_path.name}/c/talk.wav\nmissing.wav\n".encode()
    arguments = ["a", "b/", "./a", "c/talk.wav", "d/talk.wav", "--files-from", "-", "-o", "out"]
    done = transcribe(*arguments, input=listed, check=False)
    absolute = f"{tmp_path.relative_to('/')}/c/talk.wav.json"
    expected = ["a/x.wav.json", "b/x.wav.json", "e/x.wav.json", "report.jsonl", "talk-2.txt", "talk.txt", absolute]
    assert files_in("out") == sorted(expected) and "wrote out/talk-2.txt from d/talk.wav" in done.stderr
    assert done.returncode == 1 and "missing.wav: No such file" in done.stderr


def test_named_files_say_which_became_which(transcribe):
    for name in ("a/talk.wav", "b/talk.wav"):
        put(Path(name), SAMPLE.read_bytes())
    assert "wrote out/talk-2.txt from b/talk.wav" in transcribe("a/talk.wav", "b/talk.wav", "-o", "out").stderr
    assert "2 done before" in transcribe("a/talk.wav", "b/talk.wav", "-o", "out", "--skip-existing").stderr


def test_outputs_beside_the_recordings_are_those_of_a_single_file(transcribe):
    put(Path("in/a.wav"), SAMPLE.read_bytes())
    for _ in range(2):
        assert transcribe("in", "-o", "in", "-f", "all", "--max-line-width", 20, "-q").stderr == ""
    transcribe("in/a.wav", "-o", "alone", "-f", "all", "--max-line-width", 20)
    assert len(files_in("in")) == 7
    for name in files_in("alone"):
        assert Path("alone", name).read_bytes() == Path("in", name.replace("a.", "a.wav.")).read_bytes()


def test_two_recordings_never_share_an_output(transcribe, speech, first_sentence):
    put(Path("other/x.wav"), speech), put(Path("in/x"), first_sentence)
    done = transcribe("other/x.wav", "in", "-f", "txt", "-o", "out", check=False)
    assert done.returncode == 1 and "in/x: its outputs would be those of other/x.wav" in done.stderr
    assert said("out/x.txt") == WORDS


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["a/in"], 1, "is a folder, not an audio file; for all that is in it, add -o FOLDER"),
        (["a/in", "--skip-existing"], 2, "add -o FOLDER"),
        (["a/in", "b/in", "-o", "out"], 2, "have the same name"),
        (["a/in", "-", "-o", "out"], 2, "--files-from -"),
        (["a/in", "-o", "out", "--beam-size", 99], 2, "beam_size"),
        (["b/in", "-o", "out"], 1, "there are no recordings in b/in"),
        (["--files-from", "gone", "-o", "out"], 2, "gone: cannot read the list"),
        (["--files-from", "a/in/a.wav", "-o", "out"], 2, "one path on each line"),
        (["a/in", "-o", "a/in/a.wav"], 1, "it is a file, not a folder"),
        (["a/in", "-o", "out", "--ray", "head"], 2, "HOST:PORT"),
        (["a/in", "-o", "out", "--ray", "--device", 1], 2, "auto, gpu or cpu"),
        ([], 2, "name a recording"),
    ],
)
def test_mistakes(transcribe, arguments, status, cause):
    put(Path("a/in/a.wav"), SAMPLE.read_bytes()), put(Path("b/in/notes.txt"), b"")
    done = transcribe(*arguments, check=False)
    assert done.returncode == status and cause in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_list_as_people_save_it(tmp_path, monkeypatch, encoding, line_end):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    talk = put(tmp_path / "a/Café, talk.wav", b"")
    as_typed = ["a/Café, talk.wav", ' "a/Café, talk.wav",\t', "- a\\Café, talk.wav", "a/Cafe\u0301, talk.wav"]
    as_typed += [talk.as_uri(), "~/a/Café, talk.wav", "Café, talk.wav"]
    literal = [put(tmp_path / name, b"").name for name in ("#1.wav", "1. intro.wav", " padded ")]
    lines = ["# interviews", "", *as_typed, " ", *literal]
    (tmp_path / "a/list.txt").write_bytes(line_end.join(lines).encode(encoding))
    found = [Path(task.source).absolute() for task in read_list("a/list.txt", ("txt",))]
    assert found == [talk] * len(as_typed) + [tmp_path / name for name in literal]


@pytest.mark.parametrize(
    ("lines", "meant"),
    [
        (["01. Intro.flac ", '"01. Intro.flac"', "- 01. Intro.flac"], ["01. Intro.flac"] * 3),
        (["02. Outro.flac", "2. Outro.flac"], ["02. Outro.flac", "2. Outro.flac"]),  # which are missing
        (["1. Intro.flac", "2) Outro.flac", "3. 01. Intro.flac"], ["Intro.flac", "Outro.flac", "01. Intro.flac"]),
    ],
)
def test_a_number_is_part_of_a_name_unless_the_list_is_numbered(tmp_path, monkeypatch, lines, meant):
    monkeypatch.chdir(tmp_path)
    for name in ("01. Intro.flac", "Intro.flac", "Outro.flac"):
        put(tmp_path / name, b"")
    assert [task.source for task in read_list(str(put(tmp_path / "list", "\n".join(lines).encode())), ())] == meant


def test_a_report_of_the_users_own_odd_names_and_the_first_notices(transcribe):
    mine = put(Path("out/report.jsonl"), b'{"source": "a", "name": "a", "error": null}\n' * 2).read_bytes()
    for name in ("lost+found interview", "~$ and cents", *"abcde", "lost+found/a"):
        put(Path(f"in/{name}.wav"), np.zeros(8000))
    log = transcribe("in", "-o", "out").stderr
    assert "7 transcribed" in log and log.count("no speech was found") == 5 and "further notices" in log
    assert Path("out/report.jsonl").read_bytes() == mine and "see out/wavo-report.jsonl" in log


def test_sidecars_are_named_for_players_and_those_that_are_there_count(transcribe, first_sentence):
    for name in ("ep1", "ep2", "s2/ep3", "s2/ep4.part2"):
        put(Path(f"shows/{name}.wav"), first_sentence)
    theirs = [
        put(Path(f"shows/{name}.srt"), b"theirs") for name in ("ep1", "ep2.eng.sdh", "s2/ep3.en.forced", "s2/ep3.de")
    ]
    os.utime(theirs[0], (9, 9))
    assert "2 transcribed" in transcribe("shows", "--sidecar-language").stderr
    assert "morning" in Path("shows/s2/ep3.en.srt").read_text() == Path("shows/s2/ep4.part2.en.srt").read_text()
    assert "4 done before" in transcribe("shows", "--sidecar").stderr
    theirs.pop(1).unlink()
    transcribe("shows/ep1.wav", "shows/ep2.wav", "--sidecar")
    assert "morning" in Path("shows/ep2.srt").read_text() and {path.read_text() for path in theirs} == {"theirs"}
    put(Path("shows/s2/ep3.wav"), first_sentence[:20000])
    assert "ep3.en.srt gives way to ep3.srt" in transcribe("shows", "--sidecar").stderr
    assert not Path("shows/s2/ep3.en.srt").exists() and theirs[2].exists()


def test_a_listed_path_that_cannot_exist_fails_alone(tmp_path):
    (task,) = read_list(str(put(tmp_path / "list", b"file:///a%00b.wav")), ())
    assert "null byte" in with_size_and_date(task).error


def test_a_line_without_end_is_refused(tmp_path):
    with pytest.raises(UsageError, match="one path on each line"):
        list(read_list(str(put(tmp_path / "list", b"x" * 10**6)), ()))


def test_work_starts_before_the_list_ends_and_a_bar_shows_it(tiny_path, tmp_path):
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [*WAVO, "transcribe", "-m", tiny_path, "--files-from", "-", "-o", tmp_path]
    with started(*command, stdin=subprocess.PIPE, stderr=terminal, cwd=SAMPLE.parent) as process:
        print(SAMPLE.name, file=process.stdin, flush=True)
        shown = bytearray()
        eventually(lambda: shown.extend(os.read(reader, 4096)) or b"1 of 1+ files, 9 s of audio, " in shown)
        assert said(tmp_path / "sample.wav.json") == WORDS
        process.stdin.close()
        assert process.wait(60) == 0
    os.close(reader), os.close(terminal)


def test_text_that_cannot_be_written_goes_to_stdout(transcribe):
    put(Path("in/x/a.wav"), SAMPLE.read_bytes()), put(Path("in/y/a.wav"), SAMPLE.read_bytes()), put(Path("out/x"), b"")
    done = transcribe("in", "-o", "out", "-f", "txt", check=False)
    assert done.returncode == 1 and words_of(done.stdout) == said("out/y/a.wav.txt") == WORDS
    assert "cannot write" in report_of(Path("out"))["x/a.wav"]["error"]


def worker_for(model, folder):
    outputs = Outputs(folder=folder, skips_existing=True, overwrite=False, style=Style(), settings={})
    return Worker(model, {}, outputs)


def test_a_fault_of_wavos_own_costs_only_its_file(tiny, speech, first_sentence, tmp_path, monkeypatch):
    answer = Recognizer.answer
    monkeypatch.setattr(
        Recognizer, "answer", lambda self, asked: 1 / (asked.question.chunk.seconds < 5) and answer(self, asked)
    )
    sources = [put(tmp_path / f"{number}.wav", speech if number in (2, 9) else first_sentence) for number in range(30)]
    outcomes = list(worker_for(tiny, tmp_path).run(Task(str(path), path.name, ("txt",)) for path in sources))
    assert [outcome.task.source for outcome in outcomes] == list(map(str, sources))
    assert [number for number, each in enumerate(outcomes) if "ZeroDivisionError" in (each.error or "")] == [2, 9]
    assert [said(path) for outcome in outcomes for path in outcome.outputs] == [WORDS[:12]] * 28


def test_a_recording_that_is_still_being_copied_is_not_done(tiny, speech, tmp_path, monkeypatch):
    path, answer = put(tmp_path / "a.wav", speech), Recognizer.answer
    monkeypatch.setattr(Recognizer, "answer", lambda *given: os.utime(path, (9, 9)) or answer(*given))
    (outcome,) = worker_for(tiny, tmp_path).run([Task(str(path), "a", ("txt",))])
    assert "changed while it was read" in outcome.error and (tmp_path / "a.txt.partial").exists()


def test_runs_may_share_a_report_and_what_is_not_theirs_stays(tiny_path, first_sentence, tmp_path):
    mine = '{"source": "a", "name": "a", "error": 0}\n' * 2 + "\n{\nnotes\n"
    put(tmp_path / "out/report.jsonl", f'{{"source": "torn\n{mine}{{"source": "torn'.encode())
    for part in "ab":
        names = [put(tmp_path / f"{part}/{number}.wav", first_sentence[:16000]) for number in range(20)]
        put(tmp_path / f"{part}.txt", "\n".join(str(name.relative_to(tmp_path)) for name in names).encode())
    command = [*WAVO, "transcribe", "-m", tiny_path, "-o", "out", "--files-from"]
    with started(*command, "a.txt", cwd=tmp_path) as first, started(*command, "b.txt", cwd=tmp_path) as second:
        assert (first.wait(), second.wait()) == (0, 0)
    report = (tmp_path / "out/report.jsonl").read_text()
    lines = report.removeprefix(mine).splitlines()
    assert report.startswith(mine)
    assert len({json.loads(line)["name"] for line in lines}) == len(lines) == 40
