"""The real Parakeet through the whole pipeline; and how languages are named from text, which needs no model."""

import numpy as np
import pytest
import soundfile
from conftest import WORDS, shared, words_of
from conftest import wavo as command
from servers import sdk, serving

import wavo
from benchmarks.hard_cases import empty_trimmed_words
from benchmarks.manifests import error_rate, read_manifest
from benchmarks.wer import live, time_errors, transcripts
from wavo.audio.samples import NO_SAMPLES
from wavo.languages import PARAKEET_LANGUAGES
from wavo.nn.sampler import Edges, LogitBias
from wavo.speech.chunking.chunk import Chunk
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.recognize.text_language import labelled_by_text
from wavo.speech.words.timed import TimedWord

pytestmark = pytest.mark.filterwarnings("ignore::wavo.WavoWarning")


def labelled(text, expected="und", logprob=-0.05):
    fields = {"attended": (0, 0), "tokens": [1, 1], "logprobs": [logprob] * 2, "no_speech_probability": 0}
    words = [
        TimedWord(text=f" {word}", start=at / 3, end=(at + 1) / 3, **fields) for at, word in enumerate(text.split())
    ]
    chunk = Chunk(0, NO_SAMPLES, NO_SAMPLES, NO_SAMPLES)
    return labelled_by_text(Hypothesis(chunk, words=words), PARAKEET_LANGUAGES, expected)


@pytest.mark.parametrize(
    ("text", "languages"),
    [
        ("Der Zug wartet am alten Bahnhof. Ja. Please bring a warm coat with you.", ["de", "de", "en"]),
        ("No, no. El tren de la mañana espera en la vieja estación.", ["es", "es"]),
        ("Domani mattina ci alzeremo presto e andremo al mercato.", ["it"]),
        ("Jutro rano pojedziemy pociągiem do Krakowa.", ["pl"]),
        ("Sutra ujutro idemo vlakom u Zagreb jer tjedan dana nismo vidjeli obitelj.", ["hr"]),
        ("We should write all of that down. Um yeah, go for it, mate. Um N E Z.", ["en"] * 3),
        ("No.", ["und"]),
        ("Maria Schmidt.", ["und"]),
    ],
)
def test_each_sentence_is_named_by_its_text_or_its_neighbours(text, languages):
    assert [word.language for word in labelled(text).words if word.text.endswith(".")] == languages


def test_doubtful_and_foreign_text_is_not_named():
    assert labelled("No.", expected="es").language == "es"
    assert labelled("Nail a chipil keep on a so sea day.", logprob=-0.9).language == "und"
    indonesian = labelled("Besok pagi kami akan pergi ke pasar untuk membeli sayuran segar.")
    assert (indonesian.language, indonesian.sounds_like) == ("und", "id")


def test_only_a_whole_phrase_earns_its_bias():
    bias = LogitBias(Edges.of({(0, 5): (1.0, 1), (1, 6): (2.0, 2), (2, 7): (3.0, 0)}, refunds={1: 1.0, 2: 3.0}))
    assert bias.earnings([5, 6, 5, 6, 7, 9, 5, 6]).tolist() == [0, 0, 1, 2, 3, 0, 0, 0]


@pytest.fixture(scope="module")
def parakeet(parakeet_path):
    with wavo.load(parakeet_path, "cpu") as model:
        yield model


def scored(model, name, terms=()):
    shared(f"speech/{name}.jsonl")
    clips = read_manifest(name)
    results = transcripts(model, clips, "default", beam_size=None, terms=terms)
    texts = [clip.text for clip in clips], [result.text for result in results]
    return clips, results, name != "nonspeech" and error_rate(*texts, "und" if name == "languages" else "en")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "most"), [("spontaneous", 15.2), ("chapters", 4.3), ("languages", 4.2)])
def test_error_rates_and_languages(parakeet, name, most):
    clips, results, errors = scored(parakeet, name)
    named = [(clip.language, result.language) for clip, result in zip(clips, results, strict=True)]
    assert errors <= most and sum(ours not in (spoken, "und") for spoken, ours in named) <= len(clips) / 20
    assert name == "spontaneous" or sum(ours == spoken for spoken, ours in named) >= 0.95 * len(clips)
    assert sum(notice.kind == "language" for result in results for notice in result.notices) <= len(clips) / 20


@pytest.mark.slow
def test_key_terms_cut_the_errors_by_a_quarter(parakeet):
    *_, without = scored(parakeet, "utterances")
    *_, listed = scored(parakeet, "terms", terms=None)  # the same clips, each with its own list
    assert without <= 4.4 and listed <= 0.75 * without


@pytest.mark.slow
def test_a_strong_boost_replaces_only_what_sounds_alike_and_raises_no_doubt(parakeet):
    jfk = shared("speech/jfk.wav")
    assert parakeet.transcribe(jfk, keyterms=["APAC"], keyterm_boost=10).text == parakeet.transcribe(jfk).text
    name = "Giancarlo Fisichella"
    result = parakeet.transcribe(shared("speech/languages/fleurs-pt-002.ogg"), keyterms=[name], keyterm_boost=3)
    assert name in result.text and (result.language, result.notices) == ("pt", [])


@pytest.mark.slow
def test_one_sentence_in_a_language_that_it_lacks_gets_a_notice(parakeet, speech):
    mandarin = soundfile.read(shared("faults/mandarin.flac"), dtype="float32")[0]
    (notice,) = parakeet.transcribe(np.concatenate([speech, mandarin, speech])).notices
    assert "the model lacks" in notice.message and 8 < notice.start < notice.end < 14


@pytest.mark.slow
def test_word_times_noise_and_trimmed_words(parakeet):
    clips, results, _ = scored(parakeet, "timed")
    assert np.median(np.abs(time_errors(clips, results)[:, 0])) <= 0.060
    assert sum(not result.text for result in scored(parakeet, "nonspeech")[1]) >= 14
    assert parakeet.transcribe(shared("faults/trimmed-word.flac")).text
    assert empty_trimmed_words(parakeet).failed == 0


@pytest.mark.slow
def test_languages_are_named_refused_and_noticed(parakeet):
    mixed = shared("faults/english-then-spanish.opus")
    free, held = parakeet.transcribe(mixed), parakeet.transcribe(mixed, language="en", beam_size=5)
    assert [segment.language for segment in free.segments] == ["en", "es"] and not free.notices
    assert held.segments == free.segments and ["written in Spanish" in notice.message for notice in held.notices] == [
        True
    ]
    mandarin = parakeet.transcribe(shared("faults/mandarin.flac"))
    assert mandarin.language == "und" and ["the model lacks" in notice.message for notice in mandarin.notices] == [True]
    with pytest.raises(wavo.UsageError, match="knows no language 'ja'; whisper-base does"):
        parakeet.transcribe(mixed, language="ja")
    with pytest.raises(wavo.UsageError, match="takes no prompt"):
        parakeet.transcribe(mixed, prompt="Hello.")


@pytest.mark.slow
def test_a_stream_gives_partials_and_repeats_no_context(parakeet, speech):
    stream = parakeet.stream(keyterms=["Old Station"])
    events = [event for block in np.array_split(speech, 12) for event in stream.feed(block)] + stream.finish()
    finals = [event for event in events if event.final]
    assert words_of(" ".join(event.text for event in finals)) == WORDS and len(events) > len(finals) > 1
    assert "Old Station" in finals[0].text and {event.language for event in finals} == {"en"}
    clip = read_manifest("chapters")[0]
    assert error_rate([clip.text], [live(parakeet, clip).text]) < 7


@pytest.mark.slow
def test_folders_subtitles_and_the_server(parakeet_path, speech, tmp_path):
    (tmp_path / "in").mkdir()
    soundfile.write(tmp_path / "in/talk.flac", speech, 16000)
    command("transcribe", tmp_path / "in", "-m", parakeet_path, "-f", "srt", "--output-dir", tmp_path / "out")
    lines = (tmp_path / "out/talk.flac.srt").read_text().splitlines()
    assert words_of(" ".join(line for line in lines if line[:1].isalpha())) == WORDS
    with serving("-m", parakeet_path) as server, (tmp_path / "in/talk.flac").open("rb") as file:
        client = sdk(server)
        answer = client.audio.transcriptions.create(file=file, model="whisper-1", response_format="verbose_json")
    assert (words_of(answer.text), answer.language) == (WORDS, "english")
