"""Quiet voices, trimmed words, cuts, punctuation and other languages, with real weights."""

import re
import warnings

import numpy as np
import pytest
import soundfile
from conftest import IS_FULL_SIZE, WORDS, shared, words_of
from test_accuracy import DICKENS, clips_of

from benchmarks import hard_cases, skipped
from benchmarks.manifests import error_rate
from wavo import UsageError, WavoWarning
from wavo.engine.runners.encoding import EncoderState
from wavo.models.moonshine import MoonshineModel

pytestmark = pytest.mark.slow

ONLY_AT_FULL_SIZE = pytest.mark.skipif(not IS_FULL_SIZE, reason="it takes minutes; WAVO_FULL_SIZE=1 runs it")


def kinds(result):
    return [notice.kind for notice in result.notices]


def finals(model, audio, **keywords):
    stream = model.stream(partials=False, **keywords)
    return [event.text for event in stream.feed(audio) + stream.finish()]


@pytest.mark.parametrize("vad", [True, False])
@pytest.mark.parametrize("pause", [0.2, 1.0])
def test_a_quiet_reply_down_a_telephone_is_read(base, reading, first_sentence, vad, pause):
    audio = hard_cases.with_reply(reading[: 5 * 16000], first_sentence, pause)
    result = base.transcribe(audio, vad=vad, word_timestamps=True)
    assert words_of("".join(word.word for word in result.words if word.start > 5)) == WORDS[:12]
    assert words_of(result.text)[:12] == words_of(DICKENS)[:12] and not result.notices


def test_a_quiet_voice_does_not_land_inside_the_next_sentence(base):
    """The model passes over the second clip, and looks there for the third's first word."""
    clips = [*clips_of("utterances"), *clips_of("spontaneous")]
    first, quiet, last = (
        next(clip.samples() for clip in clips if clip.text.lower().startswith(opening))
        for opening in ("so really seeing a shift", "therefore our effective", "he would not be rid")
    )
    audio = hard_cases.with_reply(first / first.std(), quiet, 0.3)
    text = base.transcribe(np.concatenate([audio, np.zeros(4800), last / last.std()]) / 15).text
    assert text.endswith("rate remains pretty low. He would not be rid of his affliction.")


def test_a_reply_that_cannot_be_read_gets_a_notice(tiny, speech, first_sentence, monkeypatch):
    """The model is made to hear nothing but the first speaker."""
    prepare, reply_at = MoonshineModel.prepare, len(speech) / 16000

    def mishearing(model, samples, *more):
        heard = samples[: len(speech)] if len(samples) > len(speech) else 0 * samples
        return prepare(model, heard, *more)

    monkeypatch.setattr(MoonshineModel, "prepare", mishearing)
    with pytest.warns(WavoWarning, match="seems to be speech"):
        result = tiny.transcribe(hard_cases.with_reply(speech, first_sentence, 0.3))
    assert words_of(result.text) == WORDS and kinds(result) == ["unread"]
    assert reply_at - 0.5 < result.notices[0].start < reply_at + 1 and result.notices[0].end > reply_at + 3


def test_the_faults_that_were_reported(base):
    band, reply, word, music = base.transcribe_many(
        (shared(f"faults/{name}.flac") for name in ("phone-band", "phone-reply", "trimmed-word", "music-then-speech")),
        word_timestamps=True,
    )
    assert words_of(band.text) == words_of("You don't mean that you thought me so silly")
    assert words_of(reply.text)[1:4] == words_of("Moses was afraid")  # every way of running base hears "The"
    assert words_of(reply.text)[-8:] == words_of("Why it might have been in the workhouse")
    assert word.text and (music.words[0].word, music.words[0].start) == (" By", pytest.approx(3.23, abs=0.15))


@pytest.mark.parametrize(
    ("measure", "most"),
    [
        (hard_cases.missing_replies, 1 / 20),
        (hard_cases.empty_trimmed_words, 1 / 10),
        (hard_cases.mistimed_words_after_music, 0),
        pytest.param(hard_cases.false_sentence_ends, 1 / 10, marks=ONLY_AT_FULL_SIZE),
    ],
)
def test_hard_cases_seldom_fail(base, measure, most):
    shared("speech")
    with warnings.catch_warnings(action="ignore", category=WavoWarning):
        failed, count = measure(base)
    assert count >= 20 and failed <= most * count


def test_a_trimmed_word_gives_its_best_guess(tiny, speech):
    words = [word for word in tiny.transcribe(speech, word_timestamps=True).words if len(word.word) > 5]
    results = tiny.transcribe_many(speech[int(word.start * 16000) : int(word.end * 16000)] for word in words)
    assert len(results) >= 8 and all(result.text for result in results)


@pytest.mark.parametrize(
    "silence", [np.zeros(5 * 16000), np.full(8000, 0.25), np.resize([1, 0, -1, 0, 0], 30 * 16000) / 32768]
)
def test_digital_silence_gives_nothing_without_the_detector(tiny, silence):
    result = tiny.transcribe(silence, vad=False)
    assert result.segments == [] and kinds(result) == ["no_speech"]


@pytest.mark.parametrize("beam_size", [1, 4])
def test_a_bare_clip_gets_its_punctuation_from_one_run_of_the_encoder(base, beam_size, monkeypatch):
    jfk, runs, begin = shared("speech/jfk.wav"), [], EncoderState.begin
    monkeypatch.setattr(EncoderState, "begin", lambda *given, **more: runs.append(1) or begin(*given, **more))
    bare, text = base.transcribe(jfk, single_pass=True).text, base.transcribe(jfk, beam_size=beam_size).text
    assert not re.search("[,.]", bare) and words_of(text) == words_of(bare) and "," in text and text.endswith(".")
    assert len(runs) == 2  # one for each call


@pytest.mark.parametrize("lead", [0, 3, 6])
def test_cuts_lose_and_double_no_word(base, reading, first_sentence, lead):
    """Other speech before the reading moves the cuts."""
    words = words_of(base.transcribe(np.concatenate([np.resize(first_sentence, lead * 16000), reading])).text)
    assert error_rate([DICKENS], [" ".join(words[words.index("best") - 3 :])]) < 2


@pytest.mark.filterwarnings("ignore::wavo.WavoWarning")
def test_other_languages_get_a_notice(base, reading):
    clips = clips_of("languages")
    results = base.transcribe_many(clip.path for clip in clips)
    assert hard_cases.doubted(results).failed >= 0.7 * len(clips)

    german = np.concatenate([clip.samples() / clip.samples().std() * reading.std() for clip in clips[:4]])
    start, end = 2 * len(reading) / 16000, (2 * len(reading) + len(german)) / 16000
    mixed = base.transcribe(np.concatenate([reading, reading, german, reading, reading]))
    (notice,) = [notice for notice in mixed.notices if notice.kind == "language"]
    assert start - 20 < notice.start < notice.end < end + 20 and notice.remedy == {"language": "auto"}

    (notice,) = [
        notice for notice in base.transcribe(np.concatenate([reading, german])).notices if notice.kind == "language"
    ]
    assert notice.start > len(reading) / 16000 - 20 > 0
    assert not hard_cases.doubted(base.transcribe_many((clip.path for clip in clips[:5]), single_pass=True)).failed

    listener = base.listen(audio=german, partials=False)
    assert list(listener) and "language" in kinds(listener)


def test_a_phrase_hears_what_came_before_it(base):
    texts = finals(base, soundfile.read(shared("speech/jfk.wav"))[0])
    assert len(texts) > 2 and words_of(" ".join(texts))[5:8] == ["ask", "not", "what"]


def test_a_final_does_not_begin_with_the_mark_that_closes_the_last(base):
    (clip,) = [clip for clip in clips_of("spontaneous") if clip.path.stem.endswith("080")]
    texts = finals(base, clip.samples())
    assert len(texts) > 1 and all(text[0].isalnum() for text in texts)


def test_the_pause_sets_when_a_phrase_settles(tiny, first_sentence):
    audio = np.concatenate([first_sentence, np.zeros(16000, np.float32), first_sentence])
    short, long = finals(tiny, audio, pause=0.8), finals(tiny, audio, pause=2.5)
    assert [words_of(text) for text in short] == [WORDS[:12]] * 2
    assert [words_of(text) for text in long] == [WORDS[:12] * 2]
    with pytest.raises(UsageError, match=r"from 0\.1 to 10"):
        tiny.stream(pause=0)


@pytest.mark.parametrize("vad", [True, False])
def test_a_word_or_two_beside_long_quiet_gets_words(base, vad):
    """The read phrases, which are all clear."""
    shared("speech/conversations")
    cases = skipped.lone_phrases()[-60:]
    assert len(skipped.missed(base, cases, vad=vad)) <= (1 if vad else 3)


def test_every_long_turn_of_a_meeting_gets_words(base):
    shared("speech/conversations")
    cases = skipped.long_turns()[:7]
    assert sum(len(case.turns) for case in cases) > 15 and not skipped.missed(base, cases)


def test_sudden_noises_after_quiet_give_no_words(tiny, base):
    sounds = [clip.samples()[:160_000] for clip in clips_of("nonspeech")]
    hiss = np.random.default_rng(0).normal(0, 0.01, 64_000).astype(np.float32)
    recordings = [np.concatenate([hiss * sound.std(), sound]) for sound in sounds]
    assert [result.text for model in (tiny, base) for result in model.transcribe_many(recordings) if result.text] == []


def test_lively_talk_has_no_long_run_without_a_mark(base):
    talk = np.concatenate([clip.samples() for clip in clips_of("spontaneous")])
    assert max(len(run.split()) for run in re.split("[,.?!]", base.transcribe(talk).text)) <= 30
