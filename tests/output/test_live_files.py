"""What `listen` leaves on the disk, however it ends."""

import contextlib
import csv
import json
import resource
import stat

import numpy as np
import pytest
import soundfile
import srt
import webvtt
from conftest import SAMPLE, WORDS, words_of
from transcripts import contents, said

from wavo import AudioError, Notice, OutputError, WavoError, WavoWarning
from wavo.audio.live import Playback
from wavo.output.live_files import TranscriptFile

pytestmark = pytest.mark.filterwarnings("error::wavo.WavoWarning")

OLD = {"a.wav": b"old audio", "a.json": b"old text"}


@pytest.fixture
def files(tmp_path):
    """Keywords of `listen`, with yesterday's files in the way."""
    for name, content in OLD.items():
        (tmp_path / name).write_bytes(content)
        (tmp_path / name).chmod(0o640)
    return {"save": tmp_path / "a.wav", "output": tmp_path / "a.json", "partials": False}


@contextlib.contextmanager
def file_size_limit(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_old_files_are_kept_and_the_transcript_is_partial_until_the_end(tiny, files, tmp_path):
    listener = tiny.listen(audio=SAMPLE, **files)
    with pytest.warns(WavoWarning, match="is kept as") as caught:
        next(listener)
    assert len(caught) == 2 and json.loads(files["output"].read_text())["partial"] is True
    assert (tmp_path / "a.json.partial").exists()
    list(listener)
    content = json.loads(files["output"].read_text())
    assert (words_of(content["text"]), content["partial"], content["source"]) == (WORDS, False, str(SAMPLE))
    left = contents(tmp_path)
    assert len(left) == 4 and {name: left[f"{name}.~1~"] for name in OLD} == OLD
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o640}
    list(tiny.listen(audio=SAMPLE, **files))  # the same again needs no backup, and no warning
    assert contents(tmp_path) == left


def test_a_listen_that_is_abandoned_stays_partial(tiny, files, tmp_path):
    listener = tiny.listen(audio=SAMPLE, overwrite=True, **files)
    next(listener)
    listener.close()
    assert contents(tmp_path).keys() == {"a.wav", "a.json", "a.json.partial"}
    assert json.loads(files["output"].read_text())["partial"] is True


def test_a_listen_that_fails_at_once_disturbs_nothing(tiny, files, tmp_path):
    options = files | {"audio": SAMPLE, "overwrite": True}
    (tmp_path / "folder.txt").mkdir()
    for fault in ({"audio": tmp_path / "gone.wav"}, {"channel": 3}, {"output": tmp_path / "folder.txt"}):
        with pytest.raises(WavoError):
            list(tiny.listen(**options | fault))
        assert contents(tmp_path) == OLD
    with file_size_limit(20), pytest.raises(OutputError, match="too large"):
        list(tiny.listen(**options))
    assert contents(tmp_path) == OLD


def test_notices_and_a_fault_of_the_source_reach_the_json(tiny, first_sentence, tmp_path, monkeypatch):
    notice, blocks = Notice(kind="unread", message="the rest is lost", start=3.7, end=9.0), Playback.blocks

    def failing(source):
        yield from blocks(source)
        source.notices.append(notice)
        raise AudioError("unplugged")

    monkeypatch.setattr(Playback, "blocks", failing)
    listener = tiny.listen(audio=first_sentence, partials=False, output=tmp_path / "a.json")
    with pytest.raises(AudioError, match="unplugged"):
        list(listener)
    content = json.loads((tmp_path / "a.json").read_text())
    assert listener.notices == [notice] and [Notice(**each) for each in content["notices"]] == [notice]
    assert words_of(content["text"]) == WORDS[:12] and content["partial"] and (tmp_path / "a.json.partial").exists()


def test_failed_writes_leave_valid_files_and_lose_no_event(tiny, speech, tmp_path):
    heard, options = [], {"audio": speech, "partials": False}
    with file_size_limit(100_001), pytest.raises(OutputError, match=r"a\.wav: cannot write: File too large"):
        heard.extend(tiny.listen(**options, save=tmp_path / "a.wav", output=tmp_path / "a.json"))
    saved = soundfile.read(tmp_path / "a.wav", dtype="float32")[0]
    assert len(saved) > 30_000 and np.array_equal(saved, speech[: len(saved)])
    assert (tmp_path / "a.wav").stat().st_size == 44 + 2 * len(saved)
    content = json.loads((tmp_path / "a.json").read_text())
    assert content["partial"] and words_of(content["text"])[:6] == words_of(heard[0].text)[:6] == WORDS[:6]

    heard.clear()
    with file_size_limit(1500), pytest.raises(OutputError, match=r"b\.json: cannot write: File too large"):
        heard.extend(tiny.listen(**options, output=tmp_path / "b.json"))
    assert words_of(" ".join(event.text for event in heard)) == WORDS
    assert words_of(json.loads((tmp_path / "b.json").read_text())["text"]) == WORDS[:12]
    assert (tmp_path / "b.json.partial").exists()


READERS = {
    "txt": str.splitlines,
    "json": lambda text: [segment["text"].strip() for segment in json.loads(text)["segments"]],
    "srt": lambda text: [cue.content for cue in srt.parse(text)],
    "vtt": lambda text: [cue.text for cue in webvtt.from_string(text)],
    "tsv": lambda text: [row["text"] for row in csv.DictReader(text.splitlines(), dialect="excel-tab")],
}


@pytest.mark.parametrize("name", READERS)
def test_a_write_that_fails_at_any_byte_is_taken_back(tmp_path, name):
    for room in range(11):
        path = tmp_path / f"{room}.{name}"
        file = TranscriptFile(path, False, "en", None, False)
        file.add([said("First.")], 1.0, "en")
        before = path.read_bytes()
        with file_size_limit(len(before) + room), pytest.raises(OutputError, match="too large"):
            file.add([said("Déjà vu, again.", 2)], 4.0, "en")
        file.close([], is_complete=True)
        assert path.read_bytes() == before and READERS[name](before.decode()) == ["First."]
        assert (tmp_path / f"{path.name}.partial").exists()


def test_two_listens_with_one_name_both_keep_their_text(tmp_path):
    first, second = (TranscriptFile(tmp_path / "a.txt", False, "en", None, False) for _ in range(2))
    first.add([said("One.")], 1.0, "en")
    with pytest.warns(WavoWarning, match="is kept as"):
        second.add([said("Two.")], 1.0, "en")
    first.add([said("More.")], 2.0, "en")
    first.close([], is_complete=True)
    assert contents(tmp_path) == {"a.txt": b"Two.\n", "a.txt.partial": b"", "a.txt.~1~": b"One.\nMore.\n"}
    second.close([], is_complete=True)
