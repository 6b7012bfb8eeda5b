"""OpenAI's REST API, through its own SDK and others' clients."""

import itertools
import json
import re
import shutil
import subprocess
import sys

import httpx2
import numpy as np
import openai
import pytest
import soundfile
import soxr
import srt
import webvtt
from conftest import ROOT, SAMPLE, WORDS, words_of
from recordings import encoded, written
from servers import post, sdk, serving

AUDIO = SAMPLE.read_bytes()


@pytest.fixture
def create(server):
    with sdk(server) as client:
        yield lambda **fields: client.audio.transcriptions.create(**{"model": "whisper-1", "file": SAMPLE} | fields)


def test_diarized_json(create, conversation):
    fields = {"file": conversation, "model": "gpt-4o-transcribe-diarize", "response_format": "diarized_json"}
    answer = create(**fields, chunking_strategy="auto")
    assert isinstance(answer, openai.types.audio.TranscriptionDiarized)
    assert [speaker for speaker, _ in itertools.groupby(each.speaker for each in answer.segments)] == list("ABAB")
    assert answer.text == " ".join(each.text for each in answer.segments)
    events = list(create(**fields, stream=True))
    assert [each.to_dict() for each in events if each.type.endswith("segment")] == answer.to_dict()["segments"]
    assert (events[-1].type, events[-1].text) == ("transcript.text.done", answer.text)


def test_json_and_text(create, speech):
    result = create()
    assert words_of(result.text) == WORDS
    assert (result.usage.type, result.usage.seconds) == ("duration", pytest.approx(len(speech) / 16000, abs=1e-3))
    assert [language.code for language in result.languages] == ["en"]
    assert create(response_format="text") == result.text + "\n"


def test_subtitles(create):
    cues = list(srt.parse(create(response_format="srt")))
    captions = webvtt.from_string(create(response_format="vtt"))
    assert (
        words_of(" ".join(cue.content for cue in cues)) == WORDS == words_of(" ".join(each.text for each in captions))
    )


@pytest.mark.parametrize("wanted", [[], ["segment"], ["word"], ["word", "segment"]])
def test_verbose_json_has_the_librarys_times(create, tiny, wanted):
    expected = tiny.transcribe(SAMPLE, word_timestamps=True)
    result = create(response_format="verbose_json", timestamp_granularities=wanted)
    assert (result.language, result.text) == ("english", expected.text)
    words = [(word.word.strip(), word.start, word.end) for word in expected.words if "word" in wanted]
    assert [(word.word, word.start, word.end) for word in result.words or []] == words
    segments = [(" " + each.text, each.start, each.end) for each in expected.segments if wanted != ["word"]]
    assert [(each.text, each.start, each.end) for each in result.segments or []] == segments


@pytest.mark.slow
def test_a_stream_gives_text_while_the_work_goes_on(server, create, reading):
    stream = create(file=written(np.tile(reading, 6), "WAV"), stream=True)
    first = next(stream)
    assert first.delta.startswith("It was") and server.metric("wavo_requests_in_progress") == 1
    *deltas, done = first, *stream
    assert done.type == "transcript.text.done" and "".join(event.delta for event in deltas) == done.text
    assert len(done.text.split()) > 600


def test_keywords_are_key_terms(create):
    assert "WarmCoat" in create(keywords=["APAC", "WarmCoat"]).text
    with pytest.raises(openai.BadRequestError, match="of its own"):
        create(keywords=['["APAC", "WarmCoat"]'])


def test_telephone_audio_is_known_by_its_extension(create, speech, tmp_path):
    soundfile.write(tmp_path / "call.ul", soxr.resample(speech, 16000, 8000), 8000, "ULAW", format="RAW")
    assert words_of(create(file=tmp_path / "call.ul").text) == WORDS


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0, 100], ids=["in memory", "on disk"])
@pytest.mark.parametrize(("container", "codec"), [("mp4", "aac"), ("webm", "libopus"), ("mp3", "mp3")])
def test_what_browsers_and_phones_record(create, speech, container, codec, seconds):
    hiss = np.random.default_rng(0).normal(0, 1e-3, seconds * 16000).astype(np.float32)
    audio = encoded(container, codec, np.concatenate([speech, hiss, hiss]))
    assert (len(audio) > 1 << 20) == bool(seconds)
    assert words_of(create(file=("blob", audio)).text) == WORDS


def test_silence_is_an_empty_text(create):
    silence = written(np.zeros(16000, np.float32), "WAV")
    assert create(file=silence).text == ""
    assert [(event.type, event.text) for event in create(file=silence, stream=True)] == [("transcript.text.done", "")]


def test_damage_is_told_to_the_client_and_not_to_the_log(server, speech):
    cut = written(speech, "FLAC")[:60000]
    assert "damaged" in [notice["kind"] for notice in post(server, cut).json()["notices"]]
    assert "damaged" in post(server, cut, response_format="srt").headers["Wavo-Notices"]
    assert server.log.splitlines()[-1].startswith("wavo: ready")


def test_harmless_fields_change_nothing(create):
    fields = {"prompt": "Hello. " * 300, "temperature": 0.7, "include": ["logprobs"], "language": "en-GB"}
    assert create(**fields, chunking_strategy={"type": "server_vad", "threshold": 0.2}).text == create().text
    assert create(languages=["de", "en"], chunking_strategy="auto", extra_body={"unheard_of": 1}).text == create().text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"language": "de"}, "language"),
        ({"languages": ["de", "fr"]}, "language"),
        ({"response_format": "xml"}, "response_format"),
        ({"response_format": "srt", "stream": True}, "response_format"),
        ({"timestamp_granularities": ["letter"]}, "timestamp_granularities"),
        ({"known_speaker_names": ["Ann"]}, "known_speaker_names"),
        ({"extra_body": {"task": "translate"}}, None),
        ({"extra_body": {"stream": "perhaps"}}, "stream"),
        ({"keywords": ["x" * 101]}, None),
        ({"keywords": [f"term{number}" for number in range(2001)]}, "keywords"),
        ({"file": b""}, "file"),
        ({"file": b"not audio" * 1000}, "file"),
        ({"file": b"not audio" * 1000, "stream": True}, "file"),
        ({"file": b"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\nfile:%s\n#EXT-X-ENDLIST" % bytes(SAMPLE)}, "file"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_would_change_the_meaning_is_a_400(create, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        create(**fields)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("application/json", b'{"file": "a.wav"}'),
        ("audio/wav", AUDIO),
        ("application/x-www-form-urlencoded", b"file=a.wav&model=\xff"),
        ("multipart/form-data", b"x"),
        ("multipart/form-data; boundary=b", b"garbage"),
        ("multipart/form-data; boundary=b", b"--b\r\nContent-Disposition: form-data\r\n\r\nx\r\n--b--\r\n"),
        ("multipart/form-data; boundary=b", b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nx\r\n--b--'),
        (
            "multipart/form-data; boundary=b",
            b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + AUDIO[:150_000],
        ),
    ],
    ids=range(8),
)
def test_a_bad_form_is_a_400(server, content_type, body):
    response = httpx2.post(
        f"{server.url}/v1/audio/transcriptions", content=body, headers={"Content-Type": content_type}
    )
    assert response.status_code == 400 and response.json()["error"]["message"]


def test_other_routes_have_openais_errors(server):
    for method, path, status in [("POST", "/v1/chat/completions", 404), ("GET", "/v1/audio/transcriptions", 405)]:
        response = httpx2.request(method, server.url + path)
        assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")


@pytest.mark.slow
def test_a_model_is_only_ever_one_of_those_loaded(tiny_path, tmp_path):
    shutil.copy(tiny_path, tmp_path / "my.tuned.gguf")
    with serving("-m", tmp_path / "my.tuned.gguf", "-m", tiny_path) as server, sdk(server) as client:
        assert [model.id for model in client.models.list()] == ["my.tuned", "tiny"]
        assert client.models.retrieve("tiny").id == "tiny"
        for name in ("tiny", "whisper-1", "gpt-transcribe", "gpt-4o-mini-transcribe-2025-12-15", ""):
            assert words_of(post(server, AUDIO, model=name).json()["text"]) == WORDS
        seconds = [server.metric("wavo_audio_seconds_total", model=name) for name in ("tiny", "my.tuned")]
        assert seconds[1] == pytest.approx(4 * seconds[0]) and seconds[0] > 0
        for name in (str(tiny_path), "moonshine-base", "openai/whisper-tiny", "gpt-4o", "../tiny"):
            with pytest.raises(openai.NotFoundError, match=r"there is my\.tuned, tiny"):
                client.audio.transcriptions.create(model=name, file=SAMPLE)
        assert server.metric("wavo_requests_total", protocol="rest", outcome="404") == 5


def test_the_manuals_examples(server, tmp_path):
    shutil.copy(SAMPLE, tmp_path / "talk.wav")
    recipes, manual = (
        (ROOT / "docs" / name).read_text("utf-8").replace("localhost:8000", f"localhost:{server.port}")
        for name in ("recipes.md", "server.md")
    )
    (line,) = re.findall(r"^curl .*", recipes, re.MULTILINE)
    (script,) = re.findall(r"```py\n(.*?)```", manual, re.DOTALL)
    assert words_of(json.loads(subprocess.check_output(line, shell=True, cwd=tmp_path))["text"]) == WORDS
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert words_of(printed).count("morning") == 3


_AI_SDK = """
import { readFile } from "node:fs/promises";
import { createOpenAI } from "@ai-sdk/openai";
import { experimental_transcribe as transcribe } from "ai";
const [baseURL, path] = process.argv.slice(1);
const model = createOpenAI({ baseURL, apiKey: "unused" }).transcription("whisper-1");
const run = async (openai) => transcribe({ model, audio: await readFile(path), providerOptions: { openai } });
const results = [await run(undefined), await run({ language: "en" }), await run({ timestampGranularities: ["word"] })];
console.log(JSON.stringify([...results, await run({ language: "de" }).catch((error) => error.message)]));
"""


@pytest.mark.portability
def test_the_ai_sdk(server, speech):
    command = ["node", "--input-type=module", "-e", _AI_SDK, f"{server.url}/v1", SAMPLE]
    plain, by_segment, by_word, refusal = json.loads(subprocess.check_output(command, cwd=ROOT / ".tools"))
    assert words_of(plain["text"]) == WORDS and "only the language 'en'" in refusal
    assert (by_segment["language"], len(by_segment["segments"]), len(by_word["segments"])) == ("en", 2, len(WORDS))
    assert by_segment["durationInSeconds"] == pytest.approx(len(speech) / 16000, abs=1e-3)
