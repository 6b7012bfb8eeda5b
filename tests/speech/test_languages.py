"""Whisper through the whole pipeline: detection, translation, prompts, and all that Moonshine has."""

import json

import numpy as np
import pytest
import soundfile
import srt
from conftest import SAMPLE, WORDS, shared, whisper_path, words_of
from conftest import wavo as command
from other_languages import errors, joined

import wavo
from benchmarks.manifests import error_rate, read_manifest
from benchmarks.wer import time_errors
from wavo.formats.gguf import read_gguf
from wavo.tokens.tokenizer import Tokenizer
from wavo.tokens.words import split_words

pytest_plugins = ["other_languages"]


@pytest.mark.slow
def test_each_recording_of_a_batch_has_its_own_language(whisper, clips):
    results = whisper.transcribe_many([clip.path for clip in clips])
    assert isinstance(whisper, wavo.Whisper) and (whisper.language, len(whisper.languages)) == ("und", 99)
    assert [result.language for result in results] == [clip.language for clip in clips]
    assert error_rate([clip.text for clip in clips], [result.text for result in results], "und") <= 20.5
    assert all(segment.language == result.language for result in results for segment in result.segments)
    assert not any(notice.kind == "language" for result in results for notice in result.notices)


def test_what_is_not_speech_gives_no_text(whisper):
    shared("speech/nonspeech.jsonl")
    results = whisper.transcribe_many([clip.path for clip in read_manifest("nonspeech")])
    assert sum(not result.text for result in results) >= 14
    for samples in (np.zeros(0, np.float32), np.zeros(48_000, np.float32)):
        for options in ({}, {"vad": False}):
            assert (result := whisper.transcribe(samples, **options)).text == "" and result.language == "und"


@pytest.mark.slow
def test_word_times_come_from_the_alignment_heads(whisper):
    shared("speech/timed.jsonl")
    timed = read_manifest("timed")[:8]
    late = time_errors(timed, whisper.transcribe_many([clip.path for clip in timed], word_timestamps=True))
    assert len(late) > 100 and np.median(np.abs(late[:, 0])) <= 0.08


def test_a_long_recording_is_joined(whisper, reading, speech):
    pause = np.zeros(35 * 16000, np.float32)
    result = whisper.transcribe(np.concatenate([pause, reading, pause, speech]), word_timestamps=True)
    words = words_of(result.text)
    assert result.language == "en" and words[:6] == words_of("It was the best of times") and words[-25:] == WORDS
    assert 135 <= len(words) <= 150 and 35 <= result.words[0].start < 37  # the reading has 119


def test_a_greeting_does_not_decide_the_language(whisper, speech, spanish):
    result = whisper.transcribe(np.concatenate([speech[:16_000], np.zeros(8 * 16000, np.float32), spanish.samples()]))
    assert result.language == "es" and errors(spanish, result.segments[-1].text) < 15


def test_a_named_language_holds_in_a_stream_and_another_is_noticed(whisper, speech, spanish):
    stream = whisper.stream(partials=False, language="en")
    events = stream.feed(joined(speech, spanish.samples())) + stream.finish()
    (notice,) = [notice for notice in stream.notices if notice.kind == "language"]
    assert {event.language for event in events} == {"en"} and notice.remedy == {"language": "es"} and notice.start > 6


def test_a_language_is_set_at_load_or_for_a_call(spanish):
    with wavo.load(whisper_path("tiny"), "cpu", language="English") as model:
        forced, detected = model.transcribe(spanish.path), model.transcribe(spanish.path, language="auto")
        assert (model.language, forced.language, detected.language) == ("en", "en", "es")
        assert model.transcribe(spanish.path, language="es-MX") == detected and not detected.notices
        (notice,) = [notice for notice in forced.notices if notice.kind == "language"]
        assert "sounds like Spanish" in notice.message and notice.remedy == {"language": "es"}


def test_translation(whisper, spanish, tmp_path):
    result = whisper.transcribe(spanish.path, task="translate")
    assert (result.language, result.translated_from) == ("en", "es") and {"people", "funeral"} <= {
        *words_of(result.text)
    }
    wavo.write_transcript(result, tmp_path / "a.json")
    assert wavo.read_transcript(tmp_path / "a.json").translated_from == "es"
    events = whisper.listen(audio=spanish.path, task="translate", partials=False, output=tmp_path / "live.json")
    assert "people" in " ".join(event.text for event in events)
    live = wavo.read_transcript(tmp_path / "live.json")
    assert (live.language, live.translated_from) == ("en", "es")


def test_a_translation_does_not_pass_over_a_quiet_voice(whisper, clips):
    loud, quiet, last = (clips[index].samples() for index in (8, 7, 9))
    result = whisper.transcribe(joined(loud[: 8 * 16000], 0.03 * quiet, last[: 9 * 16000]), task="translate")
    assert words_of(result.text).count("funeral") == 1


def test_a_sentence_that_the_prompt_makes_it_pass_over_is_read(whisper):
    first = "Esto parece tener sentido, ya que en la Tierra no se percibe su movimiento, ¿cierto?"
    second = "Fue tanta la cantidad de gente que se concentró que no todos pudieron acceder al funeral "
    second += "en la Plaza de San Pedro."
    result = whisper.transcribe(shared("faults/two-spanish-sentences.flac"), prompt=f"{first} {second}")
    assert words_of(result.text) == words_of(f"{first} {second}") and result.segments[-1].start > 10


@pytest.mark.slow
def test_a_date_is_not_the_end_of_a_sentence(whisper):
    first, _ = whisper.transcribe(shared("faults/german-date.flac")).segments
    assert first.text == "Wir treffen uns am 3. Oktober um 14 Uhr."


def test_a_prompt_and_key_terms_change_a_spelling(whisper, clips):
    assert "Kowloon" not in whisper.transcribe(clips[0].path).text
    assert "Kowloon" in whisper.transcribe(clips[0].path, prompt="Hongkong und Kowloon.").text
    assert "Kowloon" in whisper.transcribe(clips[0].path, keyterms=["Kowloon"], keyterm_boost=3).text


@pytest.mark.slow
def test_a_prompt_that_is_too_long_keeps_its_end_and_leaves_room(whisper, reading):
    with pytest.warns(wavo.WavoWarning, match="only its last 223 tokens"):
        text = whisper.transcribe(reading[: 29 * 16000], prompt="A long tale was told. " * 5000, beam_size=1).text
    assert "age of wisdom" in text and "before us" in text


@pytest.mark.slow
def test_a_stream_detects_its_language_whatever_the_blocks(whisper, spanish, tmp_path):
    samples, finals = spanish.samples(), []
    for size in (24_000, len(samples)):
        stream = whisper.stream()
        events = [event for at in range(0, len(samples), size) for event in stream.feed(samples[at : at + size])]
        finals.append([(event.text, event.language) for event in events + stream.finish() if event.final])
    assert finals[0] == finals[1] and {language for _, language in finals[0]} == {"es"}
    assert errors(spanish, " ".join(text for text, _ in finals[0])) < 15
    soundfile.write(tmp_path / "a.wav", samples, 16000)
    list(whisper.listen(audio=tmp_path / "a.wav", partials=False, output=tmp_path / "a.json"))
    assert json.loads((tmp_path / "a.json").read_text("utf-8"))["language"] == "es"


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"task": "translate"}, "cannot translate"),
        ({"task": "summarise"}, "task must be"),
        ({"prompt": "Hello."}, "takes no prompt"),
        ({"prompt": ["Hello."]}, "must be text"),
        ({"language": "auto"}, "cannot detect a language; whisper-base can"),
        ({"language": "de"}, "its language is 'en', not 'de'"),
        ({"language": 5}, "language must be a code"),
    ],
)
def test_what_a_model_cannot_do_is_refused(tiny, speech, keywords, cause):
    for call in (lambda: tiny.transcribe(speech, **keywords), lambda: tiny.stream(**keywords)):
        with pytest.raises(wavo.UsageError, match=cause):
            call()


@pytest.mark.parametrize(
    ("language", "sentence"),
    [
        ("ja", "今日は良い天気ですね。" * 6),
        ("yue", "今日天氣好好，我哋去行山。" * 5),
        ("th", "วันนี้อากาศดีมากเราไปเที่ยวกันเถอะ" * 4),
    ],
)
def test_subtitles_of_scripts_without_spaces(language, sentence):
    tokenizer = Tokenizer(read_gguf(whisper_path("tiny")))
    texts = [word.text for word in split_words(tokenizer, tokenizer.encode_word(sentence, space=""), language)]
    words = [wavo.Word(text, index / 5, (index + 1) / 5, 1) for index, text in enumerate(texts)]
    for timed in (words, []):
        segment = wavo.Segment(start=0, end=20, text=sentence, tokens=[], avg_logprob=0, truncated=False, words=timed)
        subtitles = wavo.format_transcript(wavo.Transcript(segments=[segment], duration=20, language=language), "srt")
        lines = [line for cue in srt.parse(subtitles) for line in cue.content.splitlines()]
        assert "".join(lines) == sentence and len(lines) > 2
        assert not any(line[0] in "。，าะ้ั่ี" or line[-1] in "เไ" for line in lines)


@pytest.mark.slow
def test_the_command_line_picks_whisper_and_says_so(spanish, tmp_path):
    environment = {"WAVO_MODEL": str(whisper_path("tiny"))}
    done = command("transcribe", spanish.path, "--language", "auto", "-f", "json", "--device", "cpu", env=environment)
    assert json.loads(done.stdout)["language"] == "es" and done.stderr == "wavo: using whisper-tiny\n"
    assert "using whisper-tiny" in command("transcribe", SAMPLE, "--language", "ja", env=environment).stderr
    done = command(
        "transcribe", spanish.path, "--language", "Español", "--task", "translate", "--initial_prompt", "Hello."
    )
    assert "using whisper-base" in done.stderr and "people" in done.stdout

    (tmp_path / "in").mkdir()
    for source in (spanish.path, SAMPLE):
        (tmp_path / "in" / source.name).write_bytes(source.read_bytes())
    command("transcribe", tmp_path / "in", "-o", tmp_path / "out", env=environment)
    outputs = sorted((tmp_path / "out").glob("[fs]*.json"))
    assert [wavo.read_transcript(path).language for path in outputs] == ["es", "en"]
