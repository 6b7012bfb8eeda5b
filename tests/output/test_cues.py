"""Subtitles that come back, as editors save them."""

import io
import os
from dataclasses import replace

import pytest
import srt
import webvtt
from conftest import SAMPLE, wavo
from hypothesis import given
from hypothesis import strategies as st
from transcripts import said, transcript_of

from wavo import Notice, Segment, WavoError, format_transcript, read_transcript, write_transcript
from wavo.archive.origins import Origin, Recording

SRT = "1\n00:00:01,000 --> 00:00:02,500\nGood morning,\nmy dear.\n\n2\n00:01:03,000 --> 00:01:04,000\n42\n\n"
TALK = transcript_of(said("The mourning train is late.", 1, "1"), said("Then we wait.", 5, "2"))


def read(text):
    return read_transcript(io.StringIO(text))


def spoken(transcript):
    return [(segment.speaker, segment.text) for segment in transcript.segments]


def cues(*texts):
    return "".join(f"{at + 1}\n00:00:0{at},000 --> 00:00:0{at},900\n{text}\n\n" for at, text in enumerate(texts))


@pytest.mark.parametrize(
    "saved",
    [
        SRT.replace("\n", "\r\n").encode("utf-8-sig"),
        SRT.replace("\n", "\r").encode("utf-16"),
        SRT.rstrip().replace("\n\n", "\n").encode(),
        ("\n \n" + SRT.replace("\n", " \n\n")).encode(),
        SRT.replace("-->", "–>").replace(",000", ".0").replace(",500", ",500 X1:10 X2:20").encode(),
        SRT.replace("Good", '{\\an8}<font color="red"><I>Good</I>').replace("dear.", "dear.</font>").encode(),
        b"""WEBVTT - a talk
Kind: captions

STYLE
::cue { color: red }

NOTE checked by
10:30 on Monday

opening
00:01.000 --> 00:02.500 align:start
<c.loud>Good</c> <00:01.500>morning,
my&nbsp;<ruby>dear<rt>deer</rt></ruby>.

01:03.000 --> 01:04.000
42""",
    ],
    ids=["Windows", "UTF-16", "no blank lines", "double-spaced", "word processor", "tags", "VTT"],
)
def test_the_cues_come_back_however_they_were_saved(saved):
    assert format_transcript(read_transcript(io.BytesIO(saved)), "srt") == SRT


def test_what_other_libraries_write_and_read():
    assert read(srt.compose(srt.parse(SRT))) == read(webvtt.WebVTT.from_buffer(io.StringIO(SRT), format="srt").content)
    (first, _) = webvtt.from_string(format_transcript(read(SRT), "vtt"))
    assert (first.start, first.end, first.lines) == ("00:00:01.000", "00:00:02.500", ["Good morning,", "my dear."])


def test_cues_are_wrapped_anew_only_if_asked_or_reworded():
    result = read_transcript(read(SRT).to_dict())
    assert format_transcript(result, "srt") == SRT
    assert "Good morning, my dear.\n" in format_transcript(result, "srt", max_line_width=42)
    reworded = replace(result, segments=[replace(result.segments[0], text="Good night."), result.segments[1]])
    assert format_transcript(reworded, "srt") == SRT.replace("morning,\nmy dear", "night")


@pytest.mark.parametrize(
    ("texts", "speakers"),
    [
        (["Speaker 2: a", "b", "Speaker 1: c"], ["2", "2", "1"]),
        (["[music]", "Ada King: a", "b", "GRACE:\nc", "Ada King: d"], [None, *["Ada King"] * 2, "GRACE", "Ada King"]),
        (["- Ada: a\n- Grace: b", "Ada: c"], ["Ada", "Grace", "Ada"]),
        (["[SPEAKER_00]: a", "[SPEAKER_01]: b"], ["SPEAKER_00", "SPEAKER_01"]),
        (["the host: a", "the host: b\nRemember: c"], ["the host"] * 2),
        (["Ada: a", "Grace: b", "Ada: c\nGrace: d", "Listen: e"], ["Ada", "Grace", "Ada", "Grace", "Grace"]),
        (["Speaker 1:a", "speaker 2: b", "SPEAKER1 : c", "张伟：你好"], ["1", "2", "1", "张伟"]),
        (["Ada: a", "At 10:30", "Grace: b"], ["Ada", "Ada", "Grace"]),
        (["Note: a", "b", "Note: c"], [None] * 3),
        (["He said: go", "She said: no"], [None] * 2),
        (["Warning: a"], [None]),
    ],
)
def test_speakers_are_told_from_text(texts, speakers):
    assert [segment.speaker for segment in read(cues(*texts)).segments] == speakers


@given(st.text("<>/bv&;{}\\-:,01 aé\nשלום", min_size=1, max_size=70), st.sampled_from(["srt", "vtt"]))
def test_what_wavo_wrote_comes_back_whole(text, name):
    talk = transcript_of(Segment(0, 9, f"x {text}", speaker="1"), Segment(9, 10, "Yes.", speaker="Ada <A&B>"))
    written = format_transcript(talk, name)
    result = read(written)
    assert "".join(result.text.split()) == "".join(talk.text.split()) and result.segments[-1].speaker == "Ada <A&B>"
    assert format_transcript(replace(result, language="en"), name) == written


def test_typed_brackets_a_year_a_broken_word_and_rolling_captions():
    typed = "It was <5, <inaudible> or >10: a well-known"
    assert read(f"WEBVTT\n\n00:01.000 --> 00:02.000\n{typed.replace('-', '-' + chr(10))}").text == typed
    assert read("00:00:01,000 --> 00:00:02,000\nIn\n1984\n00:00:02,000 --> 00:00:03,000\nwe").text == "In 1984 we"
    rolling = ["hello<00:00:00.500><c> there</c>", "hello there", "hello there\nmy<00:00:02.500><c> friend</c>"]
    assert read("WEBVTT\n\n" + cues(*rolling)).text == "hello there my friend"


def test_the_language_decides_the_spaces():
    result = read(cues("今天的天气很好，\n我们去公园散步吧。"))
    assert (result.language, result.text) == ("zh", "今天的天气很好，我们去公园散步吧。")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SRT.replace("00:01:03,000 -->", "00:01:03,000 -").encode(), "line 7: a cue's times"),
        (SRT.replace("00:01:04", "00:01:64").encode(), "line 7: a cue's times"),
        (SRT.replace("00:01:04", "00:01:02").encode(), "line 7: the cue ends before"),
        (b"Title\n\n" + SRT.encode(), "line 1: the text here has no times"),
        (SRT.replace("00:01:03,000 --> 00:01:04,000\n", "").encode(), "line 6: the text here has no times"),
        (SRT.replace("dear", "chère").encode("cp1252"), "line 4: not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_slip_is_refused_with_its_line(tmp_path, content, message):
    (tmp_path / "a.srt").write_bytes(content)
    with pytest.raises(WavoError, match=rf"a\.srt: {message}"):
        read_transcript(tmp_path / "a.srt")


def test_an_empty_or_unfinished_file_and_what_is_no_transcript(tmp_path):
    write_transcript(transcript_of(partial=True), tmp_path / "a.srt")
    assert read_transcript(tmp_path / "a.srt").partial
    with pytest.raises(WavoError, match="not a transcript in JSON, SRT or VTT"):
        read("Dear Ada,")
    with pytest.raises(WavoError, match="StringIO"):
        read_transcript(format_transcript(TALK, "json"))


def test_render_mirrors_a_folder_and_takes_the_corrected_file(tmp_path):
    for name in ("in/a/talk.wav.json", "in/a/talk.wav.srt", "in/b.vtt", "in/b.json", "in/.hidden/c.json"):
        write_transcript(TALK, tmp_path / name)
    corrected = tmp_path / "in/a/talk.wav.srt"
    corrected.write_text(corrected.read_text().replace("mourning", "morning"))
    os.utime(tmp_path / "in/a/talk.wav.json", (1, 1))
    (tmp_path / "in/other.json").write_text("{}")
    arguments = "render", "in", "-o", "in/out", "-f", "md,vtt", "--speaker-names", "Ada, Grace"
    for _ in range(2):
        done = wavo(*arguments, cwd=tmp_path, check=False)
    assert done.returncode == 1 and "other.json" in done.stderr and "talk.wav.srt is used" in done.stderr
    written = {str(path.relative_to(tmp_path / "in/out")) for path in (tmp_path / "in/out").rglob("*.*")}
    assert written == {"a/talk.wav.md", "a/talk.wav.vtt", "b.md", "b.vtt"}
    assert "**Ada:** The morning train" in (tmp_path / "in/out/a/talk.wav.md").read_text()
    assert spoken(read_transcript(tmp_path / "in/out/b.vtt"))[1] == ("Grace", "Then we wait.")


def test_retimed_subtitles_win_keep_the_marks_of_the_json_and_get_a_backup(tmp_path):
    lost = Notice(kind="damaged", message="audio is missing", start=20, end=30)
    for name in ("talk.json", "talk.vtt", "talk.srt"):
        write_transcript(replace(TALK, notices=[lost]), tmp_path / name)
        os.utime(tmp_path / name, (1, 1))
    (tmp_path / "talk.srt").write_text(format_transcript(TALK, "srt").replace("00:00:01,000", "00:00:02,000"))
    wavo("render", tmp_path, "-o", tmp_path, "-f", "md,srt,vtt", "--overwrite")
    document = (tmp_path / "talk.md").read_text()
    assert "[0:02] **Speaker 1:** The" in document and "Unread until 0:30" in document
    assert "00:00:02,000" in (tmp_path / "talk.srt").read_text() and (tmp_path / "talk.vtt.~1~").exists()


@pytest.mark.parametrize("suffix", ["json", "srt", "vtt"])
def test_the_edited_file_wins_whatever_the_dates_and_an_edited_text_gets_a_note(tmp_path, suffix):
    (tmp_path / "in").mkdir()
    recording = Recording(str(SAMPLE))
    for kind in ("json", "srt", "vtt", "txt"):
        data = format_transcript(TALK, kind).encode()
        origin = Origin(str(tmp_path / f"in/talk.{kind}"))
        origin.write(data, recording, {}, is_partial=False, overwrite=False, is_resuming=False)
    for path in (tmp_path / f"in/talk.{suffix}", tmp_path / "in/talk.txt"):
        path.write_text(path.read_text().replace("mourning", "morning"))
        os.utime(path, (1, 1))
    notes = wavo("render", "in", "-o", "out", "-f", "md,json", cwd=tmp_path).stderr
    document = (tmp_path / "out/talk.md").read_text()
    assert "The morning train" in document and document.startswith("# talk")
    assert "talk.txt are left out" in notes and "newer" not in notes
