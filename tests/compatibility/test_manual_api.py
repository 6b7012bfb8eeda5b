"""A program written from the manual of commit 8f110bc, with every name, attribute and keyword that it shows."""

import asyncio
import dataclasses
import io
import json
import logging
import warnings
from pathlib import Path

import numpy as np
import pytest
import soundfile
import srt
from conftest import SAMPLE_TEXT, WORDS, words_of

import wavo
from compatibility import inputs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("desk")]

FIRST, SECOND = WORDS[:12], WORDS[12:]
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]
ERRORS = ("ModelError", "AudioError", "DeviceError", "UsageError", "OutputError")


def said(*results):
    return words_of(" ".join(result.text for result in results))


def at_48k():
    """The first sentence, on the second of two channels."""
    samples = np.fromfile("first-48k.raw", "<i2")
    return np.stack([0 * samples, samples], axis=1)


@pytest.fixture
def model(tiny):
    return tiny


@pytest.fixture
def whisper(desk):
    with wavo.load("whisper-base", "cpu") as loaded:
        yield loaded


def test_the_names():
    functions = {"load", "format_transcript", "write_transcript", "read_transcript"}
    models = {"Transcriber", "Moonshine", "Whisper", "Stream", "Listener", "LanguageModel", "Completion", "Generation"}
    results = {"Transcript", "Segment", "Word", "Notice", "Event"}
    assert {"OUTPUT_FORMATS", "WavoError", "WavoWarning", *ERRORS, *functions, *models, *results} <= set(wavo.__all__)
    assert all(issubclass(getattr(wavo, name), wavo.WavoError) for name in ERRORS)
    assert issubclass(wavo.UsageError, ValueError) and issubclass(wavo.WavoWarning, UserWarning)
    assert issubclass(wavo.WavoError, Exception) and issubclass(wavo.Event, wavo.Segment)
    assert {"txt", "json", "srt", "vtt", "tsv"} <= set(wavo.OUTPUT_FORMATS) and isinstance(wavo.__version__, str)


def test_the_default_model_and_the_log(caplog):
    with caplog.at_level(logging.INFO, "wavo"), wavo.load() as model:
        assert isinstance(model, wavo.Moonshine) and isinstance(model, wavo.Transcriber)
        assert (model.name, model.language, model.languages["en"]) == ("moonshine-tiny", "en", "english")
        assert len(model.languages) == 99
        assert list(model.tasks) == ["transcribe", "translate"] and model.device.lower() in caplog.text.lower()
        assert model.transcribe("talk.wav").text == SAMPLE_TEXT
    with pytest.raises(wavo.UsageError):
        model.transcribe("talk.wav")


def test_each_way_to_load(monkeypatch):
    def described(model):
        model.close()
        assert model.device == "cpu"
        return type(model), model.name, model.language

    tiny, base = (wavo.Moonshine, "moonshine-tiny", "en"), (wavo.Whisper, "whisper-base")
    assert described(wavo.load(model="moonshine-tiny:q8_0", device="cpu", language="English", threads=1)) == tiny
    assert described(wavo.Moonshine.load(path_or_name=None, device="cpu", language="EN", threads=1)) == tiny
    assert described(wavo.Moonshine.load(Path("tiny.gguf"), "cpu")) == (wavo.Moonshine, "tiny", "en")
    assert described(wavo.Whisper.load("whisper-base", "cpu", language="pt-BR")) == (*base, "pt")
    assert described(wavo.load(None, "cpu", language="auto")) == (*base, "und")
    monkeypatch.setenv("WAVO_MODEL", "tiny.gguf")
    assert described(wavo.load(device="cpu")) == (wavo.Moonshine, "tiny", "en")
    with pytest.warns(wavo.WavoWarning, match="moonshine-base-ja"):  # the more accurate one, which is not here
        wavo.load(language="ja")
    with pytest.raises(wavo.ModelError):
        wavo.Whisper.load("tiny.gguf", "cpu")


def test_the_fields_of_a_transcript(model, speech):
    result = model.transcribe("talk.wav", word_timestamps=True)
    assert isinstance(result, wavo.Transcript) and result.duration == pytest.approx(len(speech) / 16000, abs=1e-3)
    assert (result.text, result.language, result.translated_from) == (SAMPLE_TEXT, "en", None)
    assert (result.source, result.partial, list(result.notices)) == ("talk.wav", False, [])

    first, second = result.segments
    assert 0 < first.start < 0.5 and 3 < first.end < 3.7 < second.start < 4.5 and 8 < second.end <= result.duration
    for segment in result.segments:
        assert isinstance(segment, wavo.Segment) and len(segment.tokens) >= len(segment.words) >= 12
        assert (segment.language, segment.speaker, segment.truncated) == ("en", None, False)
        assert -0.5 < segment.avg_logprob < 0 <= segment.no_speech_prob < 0.5
        for word in segment.words:
            assert isinstance(word, wavo.Word) and segment.start <= word.start < word.end <= segment.end
            assert 0 < word.probability <= 1
    assert [word.word for word in result.words] == [f" {word}" for word in SAMPLE_TEXT.split()]
    assert not model.transcribe("first.wav").words


def test_every_kind_of_audio(model):
    data, floats = Path("first.wav").read_bytes(), soundfile.read("first.wav", dtype="float32")[0]
    integers = soundfile.read("first.wav", dtype="int16")[0]
    files = [Path("first.wav"), io.BytesIO(data), data, bytearray(data), memoryview(data)]
    arrays = [floats, integers, integers.astype(np.int32), floats.tolist(), memoryview(floats), [floats, floats]]
    for audio in (*files, *arrays, np.stack([floats, floats]), iter(np.array_split(floats, 7))):
        assert said(model.transcribe(audio, beam_size=1)) == FIRST, type(audio)
    assert 2 < model.transcribe("late.flac").segments[0].start < 2.5


def test_what_to_read(model):
    assert said(model.transcribe(at_48k(), sample_rate=48000, channel=2)) == FIRST
    assert said(model.transcribe("stereo.wav", channel=2)) == SECOND
    assert said(model.transcribe("film.mp4", track=2)) == SECOND
    early, late = model.transcribe("talk.wav", end=3.7), model.transcribe("talk.wav", start=3.7)
    assert (said(early), said(late)) == (FIRST, SECOND)
    assert early.duration == pytest.approx(3.7) and late.segments[0].start > 3.7
    speakers = model.transcribe("stereo.wav", split_channels=True).segments
    assert {segment.speaker: said(segment) for segment in speakers} == {"1": FIRST, "2": SECOND}


def test_how_to_read(model):
    assert model.transcribe("tone.wav", vad=False).text and not model.transcribe("tone.wav", vad=True).text
    (segment,) = model.transcribe("talk.wav", single_pass=True).segments
    assert said(segment) == WORDS
    terms = ["TeamViewer", "Old Station"]
    assert "Old Station" in model.transcribe("first.wav", keyterms=terms, keyterm_boost=2, beam_size=2).text
    for refused in (
        {"beam_size": 16},
        {"keyterms": terms, "keyterm_boost": 11},
        {"single_pass": True, "keyterms": terms},
    ):
        with pytest.raises(wavo.UsageError):
            model.transcribe("first.wav", **refused)


def test_languages_translation_and_prompts(whisper):
    assert len(whisper.languages) == 99 and whisper.languages["de"] == "german"
    assert set(whisper.tasks) == {"transcribe", "translate"}
    detected = whisper.transcribe("first.wav")
    assert (detected.language, said(detected)) == ("en", FIRST)
    translated = whisper.transcribe("first.wav", language="de", task="translate", prompt="A talk on trains.")
    assert (translated.language, translated.translated_from) == ("en", "de") and "train" in said(translated)


def test_notices(model):
    with pytest.warns(wavo.WavoWarning):
        cut = model.transcribe("cut.wav")
    (damage,) = cut.notices
    assert isinstance(damage, wavo.Notice) and (damage.kind, damage.is_warning) == ("damaged", True)
    assert said(cut) == FIRST and damage.message and pytest.approx(damage.start, abs=0.1) == 3.7 and damage.end > 3.7
    with warnings.catch_warnings(action="error", category=wavo.WavoWarning):
        for name, kind in (("tone.wav", "no_speech"), ("film.mp4", "track")):
            assert [(notice.kind, notice.is_warning) for notice in model.transcribe(name).notices] == [(kind, False)]


def test_every_way_to_transcribe_takes_every_keyword(model):
    audio, reports, early = at_48k(), [], []
    keywords = {"sample_rate": 48000, "track": None, "start": 0, "end": 9, "channel": 2, "split_channels": False}
    keywords |= {"language": "en", "task": "transcribe", "prompt": None, "vad": True, "single_pass": False}
    keywords |= {"keyterms": ["river"], "keyterm_boost": 1.5, "beam_size": 4, "word_timestamps": True}
    keywords |= {"checkpoints": None, "progress": lambda done, total: reports.append((done, total))}
    ways = [
        lambda: model.transcribe(audio, **keywords),
        lambda: list(model.iter_segments(audio, **keywords))[-1],
        lambda: dict(model.iter_transcripts([audio], **keywords, on_segment=lambda *given: early.append(given)))[0],
        lambda: model.transcribe_many([audio], **keywords)[0],
        lambda: asyncio.run(model.transcribe_async(audio, **keywords, on_segment=early.append)),
    ]
    for way in ways:
        reports.clear()
        result = way()
        assert said(result) == FIRST and len(result.words) == 12
        assert reports[-1][0] == pytest.approx(3.7, abs=0.01) and reports[-1][1] in (None, reports[-1][0])
    (index, segment), awaited = early
    assert (index, said(segment), said(awaited)) == (0, FIRST, FIRST)


def test_early_results_and_many_recordings(model):
    segments = model.iter_segments("talk.wav", checkpoints="work")
    assert said(next(segments)) == FIRST and said(*segments) == SECOND
    assert [path for path in Path("work").rglob("*") if path.is_file()] == []

    names, faults = ["first.wav", "gone.wav", "memo.m4a"], []
    results = model.iter_transcripts(iter(names), on_error=lambda index, error: faults.append((index, type(error))))
    assert [(index, said(result)) for index, result in results] == [(0, FIRST), (1, []), (2, SECOND)]
    results = model.transcribe_many(names, on_error=lambda index, error: faults.append((index, type(error))))
    assert list(map(said, results)) == [FIRST, [], SECOND] and faults == [(1, wavo.AudioError)] * 2


def test_results_that_a_program_builds_itself():
    words = [wavo.Word(" Fish", 1.0, 1.5, 0.5), wavo.Word(word=" swim.", start=1.5, end=3.0, probability=0.5)]
    parts = {"start": 1.0, "end": 3.0, "text": "Fish swim.", "tokens": [5], "avg_logprob": -0.25, "truncated": False}
    first = wavo.Segment(**parts, words=words)
    last = dataclasses.replace(first, start=3700.0, end=3702.0, text="=1+1", words=[])
    result = wavo.Transcript(segments=[first, last], duration=3703.0, language="en")
    assert dataclasses.asdict(result)["segments"][0]["words"][1] == dataclasses.asdict(words[1])
    assert wavo.Event(**parts, words=words, final=True).final
    assert wavo.Generation(text="a", tokens=[1], finish_reason="stop").text == "a"

    assert wavo.format_transcript(result) == "Fish swim.\n=1+1\n"
    assert (
        wavo.format_transcript(result, "tsv") == "start\tend\ttext\n1000\t3000\tFish swim.\n3700000\t3702000\t'=1+1\n"
    )
    assert "2\n01:01:40,000 --> 01:01:42,000\n=1+1\n" in wavo.format_transcript(result, output_format="srt")
    assert wavo.format_transcript(result, "vtt").startswith("WEBVTT\n\n00:00:01.000 --> 00:00:03.000\nFish swim.\n")


def test_saving_and_reading(model):
    result = model.transcribe("talk.wav", word_timestamps=True)
    for name in wavo.OUTPUT_FORMATS:
        wavo.write_transcript(result, f"talk.{name}")
        wavo.write_transcript(result, Path("by-position"), name)
        wavo.write_transcript(result, "by-keyword", output_format=name)
        texts = {Path(path).read_text("utf-8") for path in (f"talk.{name}", "by-position", "by-keyword")}
        assert texts == {wavo.format_transcript(result, name)}
    assert not list(Path().glob("*~"))

    layout, wide = {"max_line_width": 20, "max_line_count": 1}, Path("talk.srt").read_text()
    with pytest.warns(wavo.WavoWarning):
        wavo.write_transcript(result, "talk.srt", overwrite=False, **layout)
    assert Path("talk.srt.~1~").read_text() == wide
    assert Path("talk.srt").read_text() == wavo.format_transcript(result, "srt", **layout)
    lines = [cue.content for cue in srt.parse(Path("talk.srt").read_text())]
    assert " ".join(lines) == SAMPLE_TEXT and max(map(len, lines)) <= 20

    content = Path("talk.json").read_bytes()
    for saved in (wavo.read_transcript("talk.json"), wavo.read_transcript(io.BytesIO(content))):
        assert saved.source == "talk.wav" and saved.to_dict() == result.to_dict() == json.loads(content)
    with pytest.raises(wavo.WavoError, match=r"segments\[0\]"):
        wavo.read_transcript(io.BytesIO(b'{"segments": [{"start": 0, "text": "a"}]}'))


def test_a_stream(model):
    stream = model.stream(sample_rate=48000, channel=2)
    assert isinstance(stream, wavo.Stream) and stream.phrase_start is None
    early, late = np.split(at_48k(), [82000])  # between two words
    (partial,) = stream.feed(early)
    assert isinstance(partial, wavo.Event) and not partial.final and said(partial)[:3] == FIRST[:3]
    assert 0 <= stream.phrase_start < 0.5 and stream.language == "en"
    with pytest.raises(wavo.WavoError):
        stream.feed(np.full((100, 2), np.nan))
    (final,) = (event for event in stream.feed(late) + stream.finish() if event.final)
    assert said(final) == FIRST and len(final.words) == 12 and not stream.notices


def test_the_keywords_of_a_stream(model):
    def events_of(stream):
        return [event for block in soundfile.blocks("talk.wav", 1600) for event in stream.feed(block)] + stream.finish()

    phrases = events_of(model.stream(partials=False))
    assert said(*phrases) == WORDS and len(phrases) > 1 and all(event.final for event in phrases)
    keywords = {"language": "en", "task": "transcribe", "prompt": None, "keyterms": ["Old Station"], "keyterm_boost": 2}
    whole = events_of(model.stream(partials=False, pause=3, beam_size=2, **keywords))
    assert said(*whole) == WORDS and "Old Station" in whole[0].text and len(whole) <= len(phrases)


def test_listening_to_a_recording(model):
    Path("live.srt").write_text("in the way")
    blocks, files = [], {"save": "live.wav", "output": "live.srt", "overwrite": True}
    keywords = {"language": "en", "task": "transcribe", "prompt": None, "keyterms": ["Old Station"], "keyterm_boost": 2}
    keywords |= {"partials": False, "pause": 0.5, "beam_size": 2, "on_audio": lambda *given: blocks.append(given)}
    listener = model.listen(audio="first.wav", **files, **keywords)
    (event,) = listener
    assert isinstance(listener, wavo.Listener) and (listener.name, list(listener.notices)) == ("first.wav", [])
    assert said(event) == FIRST and "Old Station" in event.text
    assert words_of(" ".join(cue.content for cue in srt.parse(Path("live.srt").read_text()))) == FIRST
    assert sorted(path.name for path in Path().glob("live*")) == ["live.srt", "live.wav"]
    assert (
        np.concatenate([samples for samples, _ in blocks]).shape == (soundfile.info("live.wav").frames, 1) == (59200, 1)
    )
    assert {rate for _, rate in blocks} == {16000}

    assert said(*model.listen(audio="film.mp4", track=2, partials=False)) == SECOND
    with Path("first-48k.raw").open("rb", buffering=0) as raw:
        assert said(*model.listen(audio=raw, raw=True, sample_rate=48000, partials=False)) == FIRST


@pytest.mark.filterwarnings("ignore:transcription is")
def test_listening_to_a_microphone(model):
    listener = model.listen(mic="usb", channel=2, partials=False)
    first = next(listener)
    listener.stop()
    assert said(first, *listener) == SECOND and "USB headset" in listener.name

    listener = model.listen(mic=1, channel=1, partials=False, output="live.json")
    assert said(next(listener)) == FIRST
    listener.close()
    assert list(listener) == [] and wavo.read_transcript("live.json").partial and Path("live.json.partial").exists()


def test_generating_text():
    with wavo.LanguageModel.load("smollm2-135m", "cpu") as lm:
        prompt = "The capital of France is"
        result = lm.generate(prompt, max_tokens=8, stop=["."])
        assert isinstance(result, wavo.Generation) and (result.text.strip(), result.finish_reason) == ("Paris", "stop")
        logits = lm.logits(lm.tokenize(prompt))
        assert (logits.shape, logits.dtype, logits.argmax()) == ((49152,), np.float32, result.tokens[0])
        assert lm.context_length == 8192 < lm.max_prompt_characters
        with pytest.raises(wavo.WavoError):
            lm.generate("a" * (lm.max_prompt_characters + 1))
        assert "Paris" in lm.chat(QUESTION).text

        completion = lm.complete(QUESTION, max_tokens=4, temperature=0.8, seed=1)
        assert isinstance(completion, wavo.Completion) and completion.finish_reason is None
        assert "".join(completion) == completion.text != "" and not completion.reasoning and not result.reasoning
        stats = completion.stats
        assert (completion.finish_reason, len(completion.tokens), stats.generated_tokens) == ("length", 4, 4)
        assert stats.prompt_tokens > 0 and stats.cached_tokens > 0
        assert stats.generated_tokens_per_second > 0 and (stats.prompt_tokens_per_second or 1) > 0

        completion = lm.complete(prompt)
        assert "Paris" in next(completion)
        completion.close()
        assert list(completion) == [] and completion.finish_reason is None


def test_sampling_by_position_and_by_keyword():
    inputs.write_llama(Path("llama"))
    keywords = {"max_tokens": 10, "temperature": 2.0, "top_k": 6, "top_p": 0.9, "seed": 3, "stop": ["never"]}
    with wavo.LanguageModel.load("llama", "cpu", threads=1) as lm:
        sampled = lm.generate(prompt="the", **keywords)
        assert sampled == lm.generate("the", *keywords.values()) != lm.generate("the", **keywords | {"seed": 4})
        assert lm.generate("the", **keywords | {"top_k": 1}) == lm.generate("the", 10) != sampled
        assert lm.chat(QUESTION, *keywords.values()) == lm.chat(messages=QUESTION, **keywords)
        streams = lm.generate_stream("the", *keywords.values()), lm.generate_stream(prompt="the", **keywords)
        assert {"".join(stream) for stream in (*streams, lm.complete("the", **keywords))} == {sampled.text}

        tokens = lm.tokenize(prompt="the</s>")
        assert tokens == [inputs.PIECES.index(piece) for piece in ("<s>", "▁the", "</s>")]
        np.testing.assert_allclose(lm.logits(token_ids=tokens), lm.logits(np.array(tokens)), atol=1e-4)


def test_each_way_to_load_a_text_model():
    inputs.write_llama2c(Path("stories.bin"), Path("pieces.bin"))
    keywords = {"device": "cpu", "context_length": 32, "tokenizer": "pieces.bin", "mlock": True}
    with (
        wavo.LanguageModel.load(Path("stories.bin"), "cpu", 32, Path("pieces.bin"), False) as by_position,
        wavo.LanguageModel.load(path_or_name="stories.bin", **keywords, threads=1) as by_keyword,
        wavo.LanguageModel.load() as default,
    ):
        assert (by_position.context_length, by_keyword.context_length, by_keyword.device) == (32, 32, "cpu")
        assert by_position.generate("the", 4) == by_keyword.generate("the", 4)
        assert "Paris" in default.generate("The capital of France is", 2).text


def test_errors(model):
    empty = wavo.Transcript(segments=[], duration=0.0, language="en")
    for kind, call in [
        (wavo.ModelError, lambda: wavo.load("gone.gguf")),
        (wavo.ModelError, lambda: wavo.LanguageModel.load("tiny.gguf", "cpu")),
        (wavo.AudioError, lambda: model.transcribe_many(["gone.wav"])),
        (wavo.DeviceError, lambda: wavo.load("tiny.gguf", 99)),
        (wavo.UsageError, lambda: model.transcribe("first.wav", channel=0)),
        (wavo.OutputError, lambda: wavo.write_transcript(empty, "first.wav/a.txt")),
    ]:
        with pytest.raises(kind, match=r"\A.+\Z"):  # one line
            call()
