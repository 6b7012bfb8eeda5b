"""Speakers by voice, with the real weights."""

import itertools

import numpy as np
import pytest
import soundfile
import srt
from conftest import shared, wavo, whisper_path

from benchmarks import speakers as benchmark
from benchmarks.manifests import read_manifest
from wavo import UsageError, Whisper, read_transcript
from wavo.engine.loaded_model import scheduler_of
from wavo.engine.request import Request, Wakeups
from wavo.hub.speaker_model import open_speaker_model
from wavo.speech.speakers.clustering import speakers_in
from wavo.speech.speakers.voices import SpeakerModel, Windows

pytestmark = pytest.mark.usefixtures("speaker_weights")


def turns(segments):
    return "".join(speaker for speaker, _ in itertools.groupby(segment.speaker for segment in segments))


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_the_network_gives_the_makers_answer(device):
    samples, _ = soundfile.read(shared("speech/jfk.wav"), dtype="float32")
    with SpeakerModel(open_speaker_model(), device, None) as model:
        wakeups = Wakeups()
        request = Request(audio=samples, output="embeddings", frame_ranges=[range(100, 253)])  # the last is 2.5 long
        state = scheduler_of(model).submit(request, wakeups)
        while not state.is_done:
            wakeups.get()
    (embedding,) = state.decoded.embeddings
    assert embedding[:4] == pytest.approx([-0.503, -0.078, -0.290, 0.532], abs=0.004)
    assert np.linalg.norm(embedding) == pytest.approx(8.307, abs=0.005)


def test_two_voices_get_their_turns_and_the_words_stay(tiny, conversation):
    early = []
    results = tiny.iter_transcripts([conversation], speakers=True, on_segment=lambda _, each: early.append(each))
    ((_, result),) = results
    assert turns(result.segments) == "1212" and result.notices == []
    assert result.text == tiny.transcribe(conversation).text == " ".join(segment.text for segment in early)
    assert {segment.speaker for segment in early} == {None} and result.words == []
    assert "train" in result.segments[0].text and all(
        "train" not in it.text for it in result.segments if it.speaker == "2"
    )
    assert list(tiny.iter_segments(conversation, speakers=2)) == result.segments


def test_a_stated_number_is_obeyed_or_its_shortfall_is_told(tiny, conversation, speech):
    assert turns(tiny.transcribe(conversation, speakers=1).segments) == "1"
    alone = tiny.transcribe(speech, speakers=3)
    assert turns(alone.segments) == "1" and [notice.kind for notice in alone.notices] == ["speakers"]


def test_silence_a_word_a_part_and_no_detector(tiny, conversation, speech):
    assert tiny.transcribe(np.zeros(32000), speakers=True).segments == []
    assert turns(tiny.transcribe(speech[:14000], speakers=True).segments) == "1"
    assert turns(tiny.transcribe(conversation, speakers=True, start=9).segments) == "121"
    assert turns(tiny.transcribe(conversation, speakers=True, vad=False).segments) == "1212"


@pytest.mark.parametrize(
    "keywords", [{"speakers": 0}, {"speakers": "2"}, {"split_channels": True}, {"single_pass": True}], ids=str
)
def test_what_is_refused(tiny, speech, keywords):
    with pytest.raises(UsageError, match="speakers"):
        tiny.transcribe(speech, **{"speakers": True} | keywords)


def test_identical_windows_as_from_a_looped_announcement():
    voices = np.eye(3, 192, dtype=np.float32)
    starts = np.arange(900, dtype=np.float32)
    windows = Windows(np.tile(voices, (300, 1)), np.stack([starts, starts + 1.5], 1), np.ones(900, np.float32))
    assert sorted(speakers_in(windows, None).argmax(axis=1)) == [0, 1, 2]


def test_the_command_names_them_for_a_file_and_for_a_folder(tiny_path, conversation, tmp_path):
    model = "-m", tiny_path, "--device", "cpu"
    lines = wavo("transcribe", "--speakers", conversation, *model).stdout.splitlines()
    assert [label for label, _ in itertools.groupby(line[:11] for line in lines)] == ["Speaker 1: ", "Speaker 2: "] * 2
    wavo("transcribe", conversation.parent, *model, "--speaker-names", "Ada, Grace", "-o", tmp_path, "-f", "srt,json")
    assert turns(read_transcript(tmp_path / "chat.wav.json").segments) == "AdaGrace" * 2
    for cue in srt.parse((tmp_path / "chat.wav.srt").read_text()):
        assert cue.content.startswith(("Ada: ", "Grace: ")) and ("train" not in cue.content or "Ada" in cue.content)


@pytest.mark.slow
def test_whisper_has_speakers_too(conversation):
    with Whisper.load(whisper_path("tiny"), "cpu") as model:
        assert turns(model.transcribe(conversation, speakers=True).segments) == "1212"


@pytest.mark.slow
def test_the_conversations(base):
    shared("speech/conversations")
    spliced = benchmark.scores(base, "spliced-*")
    assert all(each.found == each.actual for each in spliced.values()) and benchmark.percent_wrong(spliced) <= 2
    assert benchmark.percent_wrong(benchmark.scores(base, "ami-*")) <= 8


@pytest.mark.slow
def test_one_reader_for_ten_minutes_stays_one(tiny):
    shared("speech/chapters.jsonl")
    chapter = max((clip.samples() for clip in read_manifest("chapters")), key=len)
    blocks = [chapter[999 * turn :] * 0.7**turn for turn in range(600 * 16000 // len(chapter) + 1)]
    assert turns(tiny.transcribe(iter(blocks), speakers=True, beam_size=1).segments) == "1"
