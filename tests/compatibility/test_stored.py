"""What old versions stored opens whole, unchanged or through a migration. stored/README.md says how it was made."""

import json
import os
import shutil
import sys
import zlib
from pathlib import Path

import pytest
import soundfile
import srt
from conftest import SAMPLE, SAMPLE_TEXT, WORDS, new_cache, words_of

import wavo
from compatibility import behaviour
from compatibility.shell import run

STORED = Path(__file__).with_name("stored")
EXPECTED = {version: json.loads((STORED / version / "expected.json").read_bytes()) for version in ("v1", "v2")}
MISLABELLED = "someone/moonshine-tuned-de"  # version 1 wrote that it is English
TOLERANCE = 0.005  # of logits and log-probabilities


def in_versions(*versions):
    return pytest.mark.parametrize("version", versions)


@pytest.fixture(autouse=True)
def stored(version, tiny_path, offline, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / version, tmp_path / version))
    monkeypatch.setenv("WAVO_CACHE", new_cache(Path("cache").resolve()))
    monkeypatch.setenv("WAVO_MODEL", str(tiny_path))


def files_in(*folders):
    """A file that is written again differs in its time."""
    paths = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    return {path: (path.stat().st_mtime_ns, zlib.crc32(path.read_bytes())) for path in paths}


def assert_behaves_as(source, expected):
    approximate = {
        name: pytest.approx(value, abs=TOLERANCE)
        for name, value in expected.items()
        if name.endswith(("logits", "prob"))
    }
    assert behaviour.of_model(source, SAMPLE) == expected | approximate


def assert_holds(new, old, place="the JSON"):
    """`new` may have more fields."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value, f"{place}.{key}")
    elif isinstance(old, list):
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{place}[{index}]")
    else:
        assert new == old, place


@pytest.mark.parametrize(
    ("version", "source"),
    [
        (version, source)
        for version in EXPECTED
        for source in EXPECTED[version]
        if (version, source) != ("v1", MISLABELLED)
    ],
)
def test_a_model_gives_what_it_gave_and_is_left_as_it_is(version, source):
    before = files_in("models", "cache/models")
    assert_behaves_as(source, EXPECTED[version][source])
    assert "architecture" in run(f"info {source}").stdout
    assert files_in("models", "cache/models") == before


@in_versions("v1")
def test_a_kept_moonshine_that_was_taken_for_english_is_migrated_once():
    before, expected = files_in("cache/models"), EXPECTED["v1"][MISLABELLED]
    assert expected["language"] == "en"
    assert_behaves_as(MISLABELLED, expected | {"language": "de"})
    migrated = files_in("cache/models")
    (path,) = (path for path in migrated if migrated[path] != before[path])

    assert_behaves_as(MISLABELLED, expected | {"language": "de"})
    assert files_in("cache/models") == migrated
    assert_behaves_as(shutil.copy(path, "moonshine.gguf"), expected | {"language": "de"})  # the file itself now says so


@in_versions("v1", "v2")
def test_the_kept_conversion_of_a_folder_is_found(version):
    """Its name depends on where the folder is, so it cannot be committed. This is how both versions named it."""
    source = next(source for source in EXPECTED[version] if source.startswith("someone/llama"))
    (folder := Path("my-llama").resolve()).mkdir()
    (config := folder / "config.json").write_text("{}")  # this could not be converted again
    place, contents = bytes(folder), ascii([(config.name, 2, config.stat().st_mtime_ns)]).encode()
    (kept,) = Path("cache/models").glob("someone--llama-*")
    kept.rename(kept.with_name(f"my-llama-{zlib.crc32(place):08x}-{zlib.crc32(contents):08x}.gguf"))
    assert_behaves_as("my-llama", EXPECTED[version][source])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep caches elsewhere")
@in_versions("v1")
@pytest.mark.parametrize(("variable", "value"), [("XDG_CACHE_HOME", "home/.cache"), ("HOME", "home")])
def test_the_cache_is_looked_for_where_it_was(variable, value):
    models = shutil.copytree("cache/models", Path("home/.cache/wavo/models").resolve())
    environment = {
        "WAVO_CACHE": "",
        "XDG_CACHE_HOME": "",
        "HOME": str(Path.cwd()),
        variable: str(Path(value).resolve()),
    }
    assert Path(run("pull smollm2-135m", env=environment).stdout.strip()).parent == models


@in_versions("v1", "v2")
def test_every_field_of_a_json_transcript_is_read_and_written_again():
    paths = list(Path().glob("*/**/*.json"))
    assert len(paths) >= 2
    for path in paths:
        assert_holds(
            json.loads(wavo.format_transcript(wavo.read_transcript(path), "json")), json.loads(path.read_bytes())
        )
    talk = wavo.read_transcript("transcripts/talk.json")
    assert talk.text == SAMPLE_TEXT and [word.word.strip() for word in talk.words] == SAMPLE_TEXT.split()
    assert not talk.partial and not talk.notices


@pytest.mark.parametrize(("version", "name"), [("v1", "talk"), ("v2", "talk"), ("v2", "call")])
def test_json_renders_as_it_was_written(version, name):
    run(f"render transcripts/{name}.json -f txt,tsv,srt,vtt -o rendered")
    old, new = (
        {path.suffix: path.read_text() for path in Path(it).glob(f"{name}.*")} for it in ("transcripts", "rendered")
    )
    # Since version 1, lines break at better places, and cues stay until they can be read.
    for suffix in (".txt", ".tsv") if version == "v1" else (".txt", ".tsv", ".srt", ".vtt"):
        assert new[suffix] == old[suffix]
    for was, now in zip(srt.parse(old[".srt"]), srt.parse(new[".srt"]), strict=True):
        assert (now.start, now.content.split()) == (was.start, was.content.split()) and now.end >= was.end


@in_versions("v2")
def test_notices_and_speakers():
    call = wavo.read_transcript("transcripts/call.json")
    assert [segment.speaker for segment in call.segments] == ["1", "2"]
    (notice,) = call.notices
    assert (notice.kind, notice.start, notice.end, notice.is_warning) == ("damaged", 8.517, 8.642, True)


@in_versions("v1", "v2")
def test_saved_audio_is_read_whole():
    assert (soundfile.read("live.wav")[0] == soundfile.read(SAMPLE, frames=24000)[0]).all()
    heard = json.loads(run("transcribe live.wav --device cpu -f json").stdout)
    assert (heard["duration"], heard["notices"], words_of(heard["text"])[:4]) == (1.5, [], WORDS[:4])


def set_dates(paths, seconds):
    """Git keeps none."""
    for path in paths:
        os.utime(path, (seconds, seconds))


@in_versions("v2")
def test_a_partial_transcript_stays_partial_until_it_is_done_again():
    assert words_of(wavo.read_transcript("unfinished/talk.json").text) == WORDS[:12]
    run("render unfinished/talk.json -f srt -o rendered")
    assert Path("rendered/talk.srt.partial").exists()

    set_dates([shutil.copy(SAMPLE, "talk.wav")], 1_700_000_000)
    set_dates(Path("unfinished").iterdir(), 1_700_000_100)
    run("transcribe talk.wav --device cpu -f json -o unfinished --skip-existing")
    # The marker is gone. Nothing recorded whether the old one was edited, so it gets a backup.
    assert sorted(path.name for path in Path("unfinished").glob("talk*")) == ["talk.json", "talk.json.~1~"]
    finished = wavo.read_transcript("unfinished/talk.json")
    assert words_of(finished.text) == WORDS and not finished.partial


def report():
    return {line["name"]: line for line in map(json.loads, Path("archive/report.jsonl").read_text().splitlines())}


def outputs():
    return {path: state for path, state in files_in("archive").items() if ".ogg" in path.name}


@in_versions("v2")
def test_an_archive_goes_on_where_it_was():
    lines = report()
    for line in lines.values():
        set_dates([line["source"]], line["modified"])
        set_dates(line["outputs"], line["modified"] + 100)
    before, again = outputs(), "transcribe interviews --device cpu -f json,txt -o archive --skip-existing"
    run(again)
    assert outputs() == before and len(before) == 6
    assert_holds(report(), lines)

    # With its date as it was, only the old report can tell that this is another recording now.
    set_dates([shutil.copy("interviews/ada/talk.ogg", "interviews/bob.ogg")], lines["bob.ogg"]["modified"])
    run(again)
    assert words_of(Path("archive/bob.ogg.txt").read_text()) == WORDS[:12]
    assert {path.name[:7] for path, state in outputs().items() if state != before.get(path)} == {"bob.ogg"}
