"""A server with Whisper behind Moonshine."""

import openai
import pytest
from conftest import SAMPLE, WORDS, shared, whisper_path, words_of
from servers import COMPLETED, append, connect, events_until, exchange, pcm16, sdk, serving, utterance
from wyoming.asr import Transcribe, Transcript
from wyoming.info import Describe, Info

from benchmarks.manifests import read_manifest


@pytest.fixture(scope="module")
def both(tiny_path):
    with serving("-m", tiny_path, "-m", whisper_path("base")) as running:
        yield running


@pytest.fixture(scope="module")
def spanish():
    shared("speech/languages.jsonl")
    return read_manifest("languages")[7]


@pytest.mark.slow
def test_a_language_is_detected_or_chooses_the_model(both, spanish):
    create = sdk(both).audio.transcriptions.create
    detected = create(file=spanish.path, model="whisper-base", response_format="verbose_json")
    assert detected.language == "spanish" and "cantidad de gente" in detected.text
    assert create(file=spanish.path, model="whisper-1", language="es").text == detected.text
    assert create(file=spanish.path, model="whisper-1", language="auto").text == detected.text
    assert create(file=spanish.path, model="whisper-1", extra_body={"languages": ["en", "es"]}).text == detected.text
    assert words_of(create(file=SAMPLE, model="whisper-1", prompt="Moonshine does without.").text) == WORDS
    with pytest.raises(openai.BadRequestError, match="no language 'xx'"):
        create(file=SAMPLE, model="whisper-base", language="xx")


@pytest.mark.slow
def test_translations(both, server, spanish):
    create = sdk(both).audio.translations.create
    result = create(file=spanish.path, model="whisper-1", response_format="verbose_json", prompt="In Rome.")
    assert (result.language, result.task) == ("english", "translate") and "people" in result.text
    assert "people" in create(file=spanish.path, model="whisper-base").text
    with pytest.raises(openai.BadRequestError, match="cannot translate"):
        sdk(server).audio.translations.create(file=SAMPLE, model="whisper-1")


def test_no_language_means_any_and_a_whisper_has_other_names(both, spanish):
    client = sdk(both)
    assert "cantidad de gente" in client.audio.transcriptions.create(file=spanish.path, model="whisper-1").text
    for name in ("base", "openai/whisper-base", "Systran/faster-whisper-base"):
        assert client.models.retrieve(name).id == "whisper-base"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("openai/whisper-small")


def test_realtime_tells_the_language_that_it_heard(both, spanish):
    with connect(both, transcription={"model": "gpt-4o-transcribe"}, turn_detection=None) as connection:
        connection.session.update(session={"type": "transcription"})
        assert connection.recv().session.audio.input.transcription.language is None
        append(connection, pcm16(spanish.samples(), 24000))
        connection.input_audio_buffer.commit()
        done = events_until(connection, COMPLETED)[-1].to_dict()
    assert done["languages"] == [{"code": "es"}] and "cantidad de gente" in done["transcript"]


def test_home_assistant_is_offered_each_language(both, spanish):
    request = [Transcribe(language="es"), *utterance(pcm16(spanish.samples()))]
    (info,), events = exchange(both, ([Describe()], "info"), (request, "transcript"))
    assert [len(model.languages) for model in Info.from_event(info).asr[0].models] == [1, 99]
    transcript = Transcript.from_event(events[-1])
    assert transcript.language == "es" and "cantidad de gente" in transcript.text
