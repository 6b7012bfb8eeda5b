"""Reruns: after kills, after Ctrl-C, in the middle of a long recording, and when nearly all is done."""

import json
import random
import shutil
import signal
import time

import numpy as np
import pytest
from archives import WAVO, files_in, lines_so_far, put, report_of, started, transcripts_in
from conftest import wavo
from servers import eventually

from benchmarks.archive import finished_archive
from benchmarks.process import peak_mib
from wavo import WavoWarning, format_transcript
from wavo.speech.recognize.recognizer import Recognizer


@pytest.fixture
def heard(monkeypatch):
    """The start of each chunk that the model is asked about."""
    starts, ask = [], Recognizer.ask
    monkeypatch.setattr(
        Recognizer, "ask", lambda *given, **more: starts.append(given[1].chunk.start) or ask(*given, **more)
    )
    return starts


@pytest.mark.slow
def test_2000_files_and_kills_at_random(tiny, tiny_path, speech, tmp_path):
    top, out, draw = tmp_path / "in", tmp_path / "out", random.Random(0)
    clips = [put(tmp_path / f"{start}.wav", speech[start:][:12000]) for start in (0, 12000, 38000, 66000, 80000)]
    texts = [tiny.transcribe(clip, beam_size=1).text for clip in clips]
    assert len(set(texts) - {""}) == len(clips)
    expected = {}
    for number in range(2000):
        name = f"{number % 7}/{number % 11}/{number}.wav"
        put(top / name, clips[number % len(clips)].read_bytes())
        expected[name] = texts[number % len(clips)]

    command, born = [*WAVO, "transcribe", top, "-o", out, "-m", tiny_path, "--beam-size", 1, "--skip-existing"], {}
    for _ in range(6):
        goal = lines_so_far(out) + draw.randrange(1, 200)
        with started(*command) as process:
            eventually(lambda: lines_so_far(out) >= goal, 200)  # noqa: B023
            time.sleep(draw.random() / 10)
            assert process.poll() is None
        born = {path: path.stat().st_mtime_ns for path in out.rglob("*.json")} | born
    put(out / "0/0/.0123456789abcdef.partial", b"as a kill leaves it")
    wavo(*command[3:])

    assert 6 < len(born) < 2000 and born == {path: path.stat().st_mtime_ns for path in born}
    assert {name: json.loads(data)["text"] for name, data in transcripts_in(out).items()} == {
        f"{name}.json": text for name, text in expected.items()
    }
    report = report_of(out)
    assert set(report) == set(expected) and {(line["duration"], line["error"]) for line in report.values()} == {
        (0.75, None)
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "named"), [(signal.SIGKILL, "in"), (signal.SIGTERM, "in"), (signal.SIGKILL, "in/a.wav")]
)
def test_a_long_recording_goes_on_where_it_was(tiny, tiny_path, reading, tmp_path, how, named, heard, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, out = put(tmp_path / "in/a.wav", np.tile(reading, 8)).relative_to(tmp_path), tmp_path / "out"
    arguments = ["transcribe", named, "-o", out, "-m", tiny_path, "-f", "json", "--word-timestamps", "--beam-size", 1]
    with started(*WAVO, *arguments) as process:
        eventually(lambda: any(path.stat().st_size for path in out.glob(".wavo-checkpoints/*")), 200)
        process.send_signal(how)
        process.wait()
    assert (out / "a.wav.json.partial").exists() == (how == signal.SIGTERM)
    assert how == signal.SIGKILL or "partial" in report_of(out)["a.wav"]["error"]

    (copy,) = [put(tmp_path / "copy" / path.name, path.read_bytes()) for path in out.glob(".wavo-checkpoints/*")]
    resumed = tiny.transcribe(source, word_timestamps=True, beam_size=1, checkpoints=copy.parent)
    assert min(heard) > 40
    wavo(*arguments, "--skip-existing")
    assert list(transcripts_in(out).values()) == [format_transcript(resumed, "json").encode()]
    assert not (out / ".wavo-checkpoints").exists()


def interrupt(model, source, folder, **keywords):
    for segment in model.iter_segments(source, checkpoints=folder, **keywords):
        if segment.end > 110:
            return


@pytest.mark.slow
@pytest.mark.parametrize("keywords", [{}, {"split_channels": True, "beam_size": 1}], ids=["mixed", "split"])
def test_a_resumed_transcript_is_that_of_an_unbroken_run(tiny, reading, tmp_path, heard, keywords):
    long = np.tile(reading, 3)
    source, folder = put(tmp_path / "a.wav", np.stack([long, np.roll(long, 90000) / 9], 1)), tmp_path / "kept"
    keywords = keywords | {"word_timestamps": True}
    unbroken, chunks = tiny.transcribe(source, **keywords), len(heard)
    interrupt(tiny, source, folder, **keywords)
    (path,) = folder.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    heard.clear()
    assert tiny.transcribe(source, checkpoints=folder, **keywords) == unbroken
    assert 0 < len(heard) < 0.7 * chunks and not folder.exists()


@pytest.mark.slow
def test_a_checkpoint_is_only_for_the_same_audio_model_and_settings(tiny, base, reading, tmp_path, heard):
    source, folder = put(tmp_path / "a.wav", np.tile(reading, 3)), tmp_path / "kept"
    interrupt(tiny, source, folder, beam_size=1)

    def begins_afresh(model, **keywords):
        heard.clear()
        next(model.iter_segments(source, checkpoints=folder, beam_size=1, **keywords))
        return min(heard, default=9) < 1

    assert not begins_afresh(tiny) and begins_afresh(base) and begins_afresh(tiny, keyterms=["Dickens"])
    put(source, np.tile(reading, 3) * 0.9)
    assert begins_afresh(tiny)


def test_a_checkpoint_that_cannot_be_kept_costs_only_a_warning(tiny, reading, tmp_path):
    source = put(tmp_path / "a.wav", np.tile(reading, 3))
    with pytest.warns(WavoWarning, match="cannot keep a checkpoint") as caught:
        assert tiny.transcribe(source, checkpoints=source, beam_size=1).segments[-1].end > 130
    assert len(caught) == 1


@pytest.mark.slow
def test_100000_finished_files_are_skipped_in_flat_memory(tmp_path, tiny_path):
    megabytes = []
    for count in (20_000, 100_000):
        top, out = finished_archive(tmp_path / str(count), count, str(tiny_path))
        megabytes.append(
            peak_mib([*WAVO, "transcribe", top, "-o", out, "-f", "txt", "--skip-existing", "-m", tiny_path])
        )
        assert lines_so_far(out) == count == len(files_in(out)) - 1
        shutil.rmtree(top.parent)
    assert megabytes[1] < megabytes[0] + 3
