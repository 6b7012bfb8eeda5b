"""Any language with no flags, and each stretch in its own, with real weights."""

import json
import math

import numpy as np
import pytest
import soundfile
from conftest import SAMPLE, WORDS, shared, whisper_path, words_of
from other_languages import errors, joined
from servers import post, serving

import wavo
from benchmarks import languages
from benchmarks.manifests import error_rate, read_manifest
from wavo.formats.gguf import read_gguf
from wavo.languages import LanguageChoice
from wavo.speech.chunking.chunk import Chunk, vad_frames
from wavo.speech.loading import transcriber_of
from wavo.speech.recognize import switching
from wavo.speech.recognize.stretches import stretches_of, utterances_of

pytest_plugins = ["other_languages", "stand_in_hub"]


def default_model(base_path, open_whisper=lambda: read_gguf(whisper_path("base"))):
    """What `wavo.load()` gives, from files that are not in the cache under their names."""
    return transcriber_of(read_gguf(base_path), LanguageChoice(), open_whisper, "cpu", None)


@pytest.fixture(scope="module")
def default(base_path):
    with default_model(base_path) as model:
        yield model


@pytest.fixture(params=["default", pytest.param("whisper", marks=pytest.mark.slow)])
def either(request):
    return request.getfixturevalue(request.param)


def stretches(segments):
    """Each run of one language, with its words."""
    runs = []
    for segment in segments:
        if not runs or runs[-1][0] != segment.language:
            runs.append((segment.language, []))
        runs[-1][1].extend(words_of(segment.text))
    return [(language, " ".join(words)) for language, words in runs]


def test_a_sentence_of_each(either, speech, spanish):
    result = either.transcribe(joined(speech, spanish.samples(), speech), word_timestamps=True)
    first, middle, last = stretches(result.segments)
    assert first == last == ("en", " ".join(WORDS)) and middle[0] == "es" and errors(spanish, middle[1]) < 15
    assert result.language == "en" and not result.notices
    saved = wavo.read_transcript(json.loads(wavo.format_transcript(result, "json")))
    assert stretches(saved.segments) == stretches(result.segments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("english-intro-german-talk.opus", [("en", "we have a new leader"), ("de", "selbst ein großer dinosaurier")]),
        (
            "english-then-french.flac",
            [("en", "and he also improvised the two following"), ("fr", "une sortie de piste")],
        ),
        ("english-then-spanish.opus", [("en", "why it might have been in the workhouse"), ("es", "del campeonato")]),
        ("spanish-amid-english.opus", [("en", "new leader"), ("es", "se percibe su movimiento"), ("en", "ask not")]),
        ("english-amid-german.opus", [("de", "ins wasser kam"), ("en", "a new leader"), ("de", "völlig isoliert")]),
    ],
)
def test_recordings_that_a_release_got_wrong(either, name, expected):
    result = either.transcribe(shared(f"faults/{name}"))
    found = stretches(result.segments)
    assert [language for language, _ in found] == [language for language, _ in expected] and not result.notices
    assert all(phrase in text for (_, text), (_, phrase) in zip(found, expected, strict=True))


@pytest.mark.slow
def test_other_languages_need_no_flag(default, clips):
    results = default.transcribe_many([clip.path for clip in clips])
    assert languages.rightly_named(clips, results) >= 19
    assert error_rate([clip.text for clip in clips], [result.text for result in results], "und") <= 18.5 + 3
    cuts = [languages.from_first_speech(clip.samples())[: 3 * 16000] for clip in clips]
    assert languages.rightly_named(clips, default.transcribe_many(cuts)) >= 17


@pytest.mark.slow
def test_english_keeps_its_words_whatever_the_accent(default, base):
    shared("speech/utterances.jsonl")
    paths = [clip.path for clip in read_manifest("utterances") + read_manifest("spontaneous")]
    assert default.transcribe_many(paths) == base.transcribe_many(paths)


@pytest.mark.slow
@pytest.mark.parametrize("vad", [True, False])
def test_long_foreign_speech_is_no_accent_however_poorly_it_is_read(default, spanish, vad, monkeypatch):
    monkeypatch.setattr(switching, "_GARBLED_LOGPROB", 0.0)
    monkeypatch.setattr(switching, "_BETTER_LOGPROB", -math.inf)
    assert default.transcribe(spanish.path, vad=vad).language == "es"


def test_clear_english_loads_no_second_model(base_path, speech):
    with default_model(base_path, lambda: pytest.fail("Whisper was loaded")) as model:
        assert words_of(model.transcribe(SAMPLE).text) == WORDS
        assert "ask not" in model.transcribe(shared("speech/jfk.wav")).text
        stream = model.stream()
        events = [event for block in np.array_split(speech, 40) for event in stream.feed(block)] + stream.finish()
        assert words_of(" ".join(event.text for event in events if event.final)) == WORDS
        assert isinstance(model, wavo.Moonshine) and (model.language, len(model.languages)) == ("en", 99)


def test_a_single_pass_stays_english_and_says_so(default, clips):
    result = default.transcribe(clips[3].path, single_pass=True)
    assert result.language == "en" and [notice.kind for notice in result.notices] == ["language"]


def test_a_named_language_holds_and_loads_nothing(base_path, spanish):
    with default_model(base_path, lambda: pytest.fail("Whisper was loaded")) as model:
        result = model.transcribe(spanish.path, language="en")
        assert {segment.language for segment in result.segments} == {"en"}
        with pytest.raises(wavo.UsageError, match="knows no language 'xx'"):
            model.transcribe(spanish.path, language="en,xx")


def test_without_the_second_model_the_notice_stays(base_path, clips):
    tries = []

    def unreachable():
        tries.append(None)
        raise wavo.ModelError("the hub cannot be reached")

    with default_model(base_path, unreachable) as model:
        for result in model.transcribe_many([clips[1].path, clips[3].path]):
            assert [notice.remedy for notice in result.notices if notice.kind == "language"] == [{"language": "auto"}]
        with pytest.raises(wavo.ModelError, match="cannot be reached"):
            model.transcribe(clips[1].path, language="de")
        assert len(tries) == 1 and list(model.languages) == ["en"] and model.tasks == ("transcribe",)


@pytest.mark.slow
def test_a_list_limits_the_choice(either, clips, spanish):
    german, french = clips[1].samples(), clips[12].samples()
    result = either.transcribe(joined(german, french), language="fr, German")
    assert [language for language, _ in stretches(result.segments)] == ["de", "fr"] and not result.notices
    result = either.transcribe(joined(german, spanish.samples()), language=["en", "de"])
    assert result.language in ("en", "de") and {"language": "es"} in [notice.remedy for notice in result.notices]


@pytest.mark.slow
def test_the_default_model_hands_over_what_only_whisper_does(default, spanish):
    translation = default.transcribe(spanish.path, task="translate")
    assert translation.translated_from == "es" and "people" in translation.text
    assert errors(spanish, default.transcribe(spanish.path, language="es").text) < 15


@pytest.mark.slow
def test_a_long_recording_switches_and_resumes_alike(either, speech, clips, tmp_path):
    """The Spanish spans several chunks, so some chunks learn their language from the one before."""
    parts = [speech, *(clip.samples() for clip in clips[5:10]), speech, clips[3].samples(), clips[1].samples()]
    soundfile.write(tmp_path / "a.wav", joined(*parts), 16000)
    whole = either.transcribe(tmp_path / "a.wav")
    found = stretches(whole.segments)
    assert [language for language, _ in found] == ["en", "es", "en", "de"] and whole.language == "es"
    assert found[0][1] == found[2][1] == " ".join(WORDS)
    segments = either.iter_segments(tmp_path / "a.wav", checkpoints=tmp_path / "kept")
    next(segment for segment in segments if segment.start > 80)
    segments.close()
    assert list((tmp_path / "kept").iterdir())
    assert stretches(either.transcribe(tmp_path / "a.wav", checkpoints=tmp_path / "kept").segments) == found


@pytest.mark.slow
def test_a_stream_switches_whatever_the_blocks(either, speech, spanish):
    samples, finals = joined(speech, spanish.samples(), speech), []
    for size in (16_000, len(samples)):
        stream = either.stream()
        events = [event for at in range(0, len(samples), size) for event in stream.feed(samples[at : at + size])]
        finals.append(stretches(event for event in events + stream.finish() if event.final))
        assert stream.language == "en" and not stream.notices
        assert size == len(samples) or "es" in {event.language for event in events if not event.final}
    assert finals[0] == finals[1] and [language for language, _ in finals[0]] == ["en", "es", "en"]
    assert errors(spanish, finals[0][1][1]) < 15


@pytest.mark.slow
@pytest.mark.parametrize(("tag", "thanks"), [("zh-CN", "谢谢"), ("zh-TW", "謝謝"), ("zh-Hans-HK", "谢谢")])
def test_chinese_has_the_script_that_was_asked_for(whisper, tag, thanks):
    result = whisper.transcribe(shared("faults/mandarin.flac"), language=tag, word_timestamps=True)
    assert thanks in result.text and result.language == "zh"
    assert "".join(word.word for word in result.words) == result.text


@pytest.fixture
def hub_with_both(hub, base_path):
    hub.publish("moonshine-base", base_path)
    hub.publish("whisper-base", whisper_path("base"))
    return hub


@pytest.mark.slow
def test_the_command_fetches_whisper_once_and_only_when_needed(hub_with_both, clips, tmp_path):
    hub, german = hub_with_both, clips[1].path
    for arguments in ([SAMPLE], [german, "--language", "en"], [german, "-m", "moonshine-base"]):
        hub.wavo("transcribe", *arguments)
    assert not hub.asked_for("handy-computer/whisper-base-gguf")
    first = hub.wavo("transcribe", german, "-q")
    assert "Dinosaurier" in first.stdout
    assert first.stderr == "wavo: fetching whisper-base (85 MB) once, for speech that may not be English\n"
    chinese = hub.wavo("transcribe", shared("faults/mandarin.flac"), "--language", "zh-CN")  # it has no Moonshine
    assert "谢谢" in chinese.stdout and "using whisper-base" in chinese.stderr
    requests = len(hub.requests)
    for source in (german, SAMPLE):
        (tmp_path / "in").mkdir(exist_ok=True)
        (tmp_path / "in" / source.name).write_bytes(source.read_bytes())
    done = hub.wavo("transcribe", tmp_path / "in", "-o", tmp_path / "out", "--workers", 2)
    outputs = sorted((tmp_path / "out").glob("[fs]*.json"))
    assert [wavo.read_transcript(path).language for path in outputs] == ["de", "en"]
    assert "fetching" not in done.stderr and len(hub.requests) == requests


@pytest.mark.slow
def test_the_server_fetches_at_its_start_and_never_for_a_client(hub_with_both, speech, clips, tmp_path):
    soundfile.write(tmp_path / "a.wav", joined(speech[: 4 * 16000], clips[1].samples()), 16000)
    audio = (tmp_path / "a.wav").read_bytes()
    with serving("--device", "cpu", env=hub_with_both.env) as server:
        requests = len(hub_with_both.requests)
        assert hub_with_both.asked_for("handy-computer/whisper-base-gguf")
        body = post(server, audio, model="whisper-1", response_format="verbose_json").json()
        assert body["language"] == "german" and body["languages"] == [{"code": "de"}, {"code": "en"}]
        assert body["segments"][0]["language"] == "en" and "Dinosaurier" in body["text"]
        limited = post(server, audio, **{"languages[]": ["deu", "nb"]}).json()
        assert limited["languages"] == [{"code": "de"}] and len(hub_with_both.requests) == requests


def scripted(*utterances, before="en", is_first=False):
    """The stretches of utterances that are each (seconds, odds), with half a second of quiet after each."""
    voice = np.concatenate([np.repeat([1.0, 0.0], [vad_frames(seconds), vad_frames(0.5)]) for seconds, _ in utterances])
    chunk = Chunk(0, np.zeros(512 * len(voice), np.float32), voice, 40 * voice - 60)
    found = utterances_of(chunk)
    assert len(found) == len(utterances)
    odds = [each for _, each in utterances]
    parts = stretches_of(chunk, found, odds, LanguageChoice(("auto",)), before, is_first)
    return [(part.language, math.floor(part.of(chunk).start)) for part in parts]


ENGLISH, GERMAN, UNSURE = {"en": 0.99, "de": 0.01}, {"de": 0.99, "en": 0.01}, {"de": 0.8, "en": 0.2}


def test_a_word_or_two_of_doubt_does_not_switch_and_a_sentence_does():
    assert scripted((4, ENGLISH), (1.1, GERMAN), (4, ENGLISH)) == [("en", 0)]
    assert scripted((4, ENGLISH), (2, UNSURE)) == [("en", 0)]
    assert scripted((4, ENGLISH), (3, GERMAN), (4, ENGLISH)) == [("en", 0), ("de", 4), ("en", 7)]
    assert scripted((2, UNSURE)) == [("en", 0)] and scripted((2, UNSURE), is_first=True) == [("de", 0)]


def test_a_switch_falls_on_the_longer_pause_beside_unsure_words():
    voice = np.repeat([1.0, 0.0] * 3, list(map(vad_frames, (4, 0.25, 2, 0.7, 4, 0.5))))
    chunk = Chunk(0, np.zeros(512 * len(voice), np.float32), voice, 40 * voice - 60)
    odds = [GERMAN, {"en": 0.6, "nl": 0.4}, ENGLISH]
    _, english = stretches_of(chunk, utterances_of(chunk), odds, LanguageChoice(("auto",)), "de", is_first=False)
    assert english.of(chunk).start == pytest.approx(6.6, abs=0.1)


def test_an_overlap_in_another_language_is_left_to_the_next_chunk():
    overlap = vad_frames(2) + vad_frames(0.5) + 8
    voice = np.concatenate([np.repeat([1.0, 0.0], [vad_frames(seconds), vad_frames(0.5)]) for seconds in (4, 2)])
    chunk = Chunk(0, np.zeros(512 * len(voice), np.float32), voice, 40 * voice - 60, overlap=overlap)
    for last, expected in ((ENGLISH, overlap), (UNSURE, 0)):
        (only,) = stretches_of(chunk, utterances_of(chunk), [ENGLISH, last], LanguageChoice(("auto",)), "en", False)
        assert only.language == "en" and only.of(chunk).overlap == expected
        assert only.of(chunk).own_end == pytest.approx(chunk.own_end)
