"""Markdown and DOCX, read back by other programs' parsers."""

import io
import time
import zipfile
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from transcripts import said, transcript_of

from wavo import Notice, Segment, UsageError, format_transcript, write_transcript

W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"


def from_markdown(transcript):
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(format_transcript(transcript, "md"))
    blocks = [token.children for token in tokens if token.type == "inline"]
    assert {token.type.partition("_")[0] for token in tokens} <= {"heading", "paragraph", "inline"}
    assert {child.type.partition("_")[0] for block in blocks for child in block} <= {"text", "strong", "em"}
    return ["".join(child.content for child in block) for block in blocks]


def docx_body(transcript):
    write_transcript(transcript, file := io.BytesIO(), "docx")
    return ElementTree.fromstring(zipfile.ZipFile(file).read("word/document.xml"))


def from_docx(transcript):
    paragraphs = docx_body(transcript).iter(f"{W}p")
    return [text for each in paragraphs if (text := "".join(part.text for part in each.iter(f"{W}t")))]


@pytest.fixture(params=[from_markdown, from_docx])
def read(request):
    return request.param


def test_paragraphs_break_at_speakers_and_pauses_and_losses_are_marked(read):
    lost = Notice(kind="unread", message="it is too faint (from 20.0 to 31.0 s)", start=20, end=31)
    other = Notice(kind="track", message="track 2 was read", start=0, end=60)
    segments = [
        said("Good morning.", 0, "1"),
        said("How are you?", 1.5, "1"),
        said("Very well,", 3, "Grace"),
        said("thank you.", 7, "Grace"),  # a hesitation
        said("Shall we begin?", 19, "Grace"),
        said("Goodbye.", 3725, "Grace"),
    ]
    assert read(transcript_of(*segments, notices=[other, lost], source="C:\\talks\\day one.wav", partial=True)) == [
        "day one",
        "[0:00] Speaker 1: Good morning. How are you?",
        "[0:03] Grace: Very well, thank you.",
        "[0:19] Grace: Shall we begin?",
        "[0:20] Unread until 0:31: it is too faint.",
        "[1:02:05] Grace: Goodbye.",
        "[1:02:05] The transcript is unfinished.",
    ]


@pytest.mark.parametrize("sentence", ["This one has just seven words, see.", "and it never ever ends at all"])
def test_a_monologue_gets_even_paragraphs_that_end_with_sentences(read, sentence):
    title, *paragraphs = read(transcript_of(*(said(sentence, 3.5 * index) for index in range(50))))
    texts = [paragraph.partition("] ")[2] for paragraph in paragraphs]
    assert title == "Transcript" and " ".join(texts) == " ".join([sentence] * 50)
    assert all(90 <= len(text.split()) <= 150 and (text[-1] == "." or sentence[-1] != ".") for text in texts)


@given(st.text("*_`~\\[]()<>&#!|$-+=:;. a1é\n\t\x01\ud800", min_size=1, max_size=20))
def test_text_stays_text(read, text):
    result = transcript_of(Segment(0, 1, f"{text} x", speaker=f"N{text}x"))
    shown = text.replace("\x01", " ").replace("\ud800", "\ufffd")
    assert read(result)[1].split() == f"[0:00] N{shown}x: {shown} x".split()


def test_a_title_stays_text(read):
    assert read(transcript_of(source="<b>*a* [b](c) &amp; #.wav")) == ["<b>*a* [b](c) &amp; #"]


def test_scripts_keep_their_spacing_and_direction():
    chinese = transcript_of(Segment(0, 1, "你好。"), Segment(1, 2, "再见。"), language="zh")
    assert from_docx(chinese)[1] == from_markdown(chinese)[1] == "[0:00] 你好。再见。"
    hebrew = docx_body(transcript_of(Segment(0, 1, "מה שלומך?"), language="he"))
    assert hebrew.find(f".//{W}pPr/{W}bidi") is not None and hebrew.find(f".//{W}lang").get(f"{W}bidi") == "he"


def test_a_docx_is_the_same_each_time_and_is_no_text(tmp_path, monkeypatch):
    talk = transcript_of(replace(said("Hello."), truncated=True))
    write_transcript(talk, tmp_path / "a.docx")
    monkeypatch.setattr(time, "time", lambda: 2e9)
    write_transcript(talk, tmp_path / "a.docx", overwrite=False)
    assert [path.name for path in tmp_path.iterdir()] == ["a.docx"] and "words may be missing" in "".join(
        from_docx(talk)
    )
    with pytest.raises(UsageError, match="docx is not text"):
        format_transcript(talk, "docx")
