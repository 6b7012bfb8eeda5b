"""The Python API as an app uses it: callbacks, early segments with their notices, and remedies as data."""

import asyncio
import json

import numpy as np
import pytest
import soundfile
from conftest import SAMPLE, SAMPLE_TEXT, wavo

from wavo import AudioError, NoticeKind, UsageError, WavoWarning, read_transcript
from wavo.speech.words import segments
from wavo.speech.words.timed import TimedWord


def test_async_callbacks_are_awaited_in_order_before_the_result(tiny):
    seen = []

    async def on_segment(segment):
        await asyncio.sleep(0.05)
        seen.append(segment.text)

    async def progress(done, total):
        seen.append(done == total)

    asyncio.run(tiny.transcribe_async(SAMPLE, on_segment=on_segment, progress=lambda *given: progress(*given)))
    assert " ".join(each for each in seen if isinstance(each, str)) == SAMPLE_TEXT and seen[-1] is True


def test_an_async_callbacks_error_reaches_the_caller(tiny):
    async def on_segment(segment):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        asyncio.run(tiny.transcribe_async(SAMPLE, on_segment=on_segment))


async def never_run(*given):
    raise AssertionError


def yielding(*given):
    yield


@pytest.mark.parametrize("callback", [never_run, lambda *given: never_run(), yielding, "text"])
@pytest.mark.parametrize(
    "call",
    [
        lambda model, callback: model.transcribe(SAMPLE, progress=callback),
        lambda model, callback: list(model.iter_segments(SAMPLE, progress=callback)),
        lambda model, callback: model.transcribe_many([SAMPLE], progress=callback),
        lambda model, callback: model.transcribe_many(["gone.wav"], on_error=callback),
        lambda model, callback: list(model.iter_transcripts([SAMPLE], on_segment=callback)),
        lambda model, callback: list(model.listen(audio=SAMPLE, on_audio=callback)),
    ],
)
def test_elsewhere_a_callback_that_would_never_run_is_refused(tiny, call, callback):
    with pytest.raises(UsageError, match=r"cannot be async|must be a function"):
        call(tiny, callback)


def test_early_segments_end_with_their_notices(tiny):
    cut = SAMPLE.read_bytes()[: 44 + 2 * 59_200]
    segments = tiny.iter_segments(cut)
    with pytest.warns(WavoWarning, match="cut short"):
        assert [segment.text for segment in segments] == [SAMPLE_TEXT.partition(" Please")[0]]
    assert [notice.kind for notice in segments.notices] == [NoticeKind.DAMAGED] == ["damaged"]
    with pytest.raises(AudioError, match="gone"):
        next(tiny.iter_segments("gone.wav"))


def test_a_remedy_is_data_that_works_and_only_the_command_line_words_it_as_a_flag(tiny, tiny_path, speech, tmp_path):
    call, is_first = tmp_path / "call.wav", np.arange(len(speech)) < 59_200
    soundfile.write(call, np.stack([speech * is_first, speech * ~is_first], axis=1), 16000)
    result = tiny.transcribe(call)
    (notice,) = result.notices
    assert "--" not in notice.message and notice.remedy == {"split_channels": True}
    assert read_transcript(result.to_dict()).notices == [notice] and hash(notice)
    assert [segment.speaker for segment in tiny.transcribe(call, **notice.remedy).segments] == ["1", "2"]
    done = wavo("transcribe", call, "-m", tiny_path, "-f", "json")
    assert "--split-channels" in done.stderr and json.loads(done.stdout)["notices"][0]["message"] == notice.message


@pytest.mark.parametrize("label", ["speaker", "language"])
def test_no_segment_mixes_two_speakers_or_languages(label):
    fields = {"attended": (0, 0), "tokens": [1], "logprobs": [-0.1], "no_speech_probability": 0}
    words = [
        TimedWord(text=f" {text}", start=at / 3, end=(at + 1) / 3, **fields, **{label: "de" if at < 3 else "fr"})
        for at, text in enumerate(["The", "morning", "train", "is", "late."])
    ]
    parts = [(each.text, getattr(each, label)) for each in map(segments.of_words, segments.sentences(words))]
    assert parts == [("The morning train", "de"), ("is late.", "fr")]
