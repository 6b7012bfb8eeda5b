"""Key terms: the bias, the spelling, and the lists that people write."""

import json
import tracemalloc

import numpy as np
import pytest
from conftest import SAMPLE, SAMPLE_TEXT, WORDS, wavo, words_of
from test_accuracy import clips_of

from benchmarks.manifests import error_rate, error_rates_by_term
from benchmarks.wer import transcripts, unspoken_terms
from wavo import UsageError
from wavo.cli.options import decoding_keywords
from wavo.cli.parsing import parse
from wavo.formats.gguf import read_gguf
from wavo.speech.recognize.keyterms import KeyTerms
from wavo.tokens.tokenizer import Tokenizer

SOUND_ALIKE = "Mourning Trane"  # for "morning train"


@pytest.mark.slow
def test_a_term_wins_over_the_words_that_it_sounds_like(model, first_sentence):
    assert "The morning train is" in model.transcribe(first_sentence).text
    assert "The Mourning Trane is" in model.transcribe(first_sentence, keyterms=[SOUND_ALIKE], keyterm_boost=3).text


def test_a_boost_of_zero_changes_no_token(tiny, speech):
    plain, unboosted = (tiny.transcribe(speech, keyterms=terms, keyterm_boost=0) for terms in (None, [SOUND_ALIKE]))
    assert plain == unboosted


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        (["morning train", "river"], "The morning train is waiting at the old station by the river."),
        (["Old Station", "RIVER"], "The morning train is waiting at the Old Station by the RIVER."),
        (["MorningTrain", "old-station"], "The MorningTrain is waiting at the old-station by the river."),
        (["  Morning \t Train ", "", "River!", "..."], "The Morning Train is waiting at the old station by the River!"),
        (["IS", "AT", "By"], "The morning train is waiting at the old station by the river."),
        (["Oldstation", "Wait", "stationary"], "The morning train is waiting at the old station by the river."),
    ],
)
def test_a_term_is_spelt_as_typed(tiny, first_sentence, terms, expected):
    result = tiny.transcribe(first_sentence, keyterms=iter(terms), keyterm_boost=0, word_timestamps=True)
    assert result.text == expected and [word.word for word in result.words] == [f" {word}" for word in expected.split()]
    times = [time for word in result.words for time in (word.start, word.end)]
    assert times == sorted(times) and result.segments[0].tokens == tiny.transcribe(first_sentence).segments[0].tokens


def test_a_term_keeps_its_small_first_letter_at_the_start_of_a_sentence(tiny, speech):
    result = tiny.transcribe(speech, keyterms=["pLease"], keyterm_boost=0)
    assert result.segments[1].text.startswith("pLease bring")


def test_a_stream_takes_terms(tiny, speech):
    stream = tiny.stream(keyterms=[SOUND_ALIKE, "WarmCoat"], keyterm_boost=3)
    finals = " ".join(event.text for event in stream.feed(speech) + stream.finish() if event.final)
    assert SOUND_ALIKE in finals and "a WarmCoat" in finals


def test_ten_thousand_terms_that_are_not_said_change_nothing(tiny, speech):
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (10_000, 9))
    assert words_of(tiny.transcribe(speech, keyterms=["".join(row).title() for row in letters]).text) == WORDS


@pytest.mark.slow
def test_the_largest_list_takes_little_memory(tiny_path):
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (10_000, 100))
    terms, tokenizer = ["".join(row).title() for row in letters], Tokenizer(read_gguf(tiny_path))
    tokenizer.encode_word("warm")
    tracemalloc.start()
    kept = KeyTerms(tokenizer, terms, 1.5, follows_space=True)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(kept.bias.table) > 10**6 and held < 40e6 and peak < 150e6


@pytest.mark.slow
def test_listed_names_come_out_as_typed(base):
    clip = clips_of("chapters")[2]
    words = words_of(base.transcribe(clip.path, keyterms=["Archy", "Raystoke", "Gurr"]).text)
    assert [word for word in words if word.startswith(("rays", "gur"))] == [
        word for word in words_of(clip.text) if word in ("raystoke", "gurr")
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "goal"), [("base", 18), ("tiny", 20)])
def test_errors_on_rare_words_fall_and_others_do_not_rise(request, size, goal):
    model, clips = request.getfixturevalue(size), clips_of("terms")
    with_terms, without = (
        error_rates_by_term(clips, [result.text for result in transcripts(model, clips, "default", None, terms)])
        for terms in (None, [])
    )
    assert with_terms[0] <= goal < without[0] and with_terms[1] <= without[1]


@pytest.mark.slow
def test_a_thousand_unspoken_terms_do_little_harm(tiny):
    clips = clips_of("utterances")
    with_terms, without = (
        error_rate(
            [clip.text for clip in clips], [result.text for result in transcripts(tiny, clips, "default", 4, terms)]
        )
        for terms in (unspoken_terms(1000), [])
    )
    assert with_terms <= without + 0.5


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"keyterms": "APAC, EMEA"}, "must be a list"),
        ({"keyterms": {"APAC": 3.0}}, "must be a list"),
        ({"keyterms": [5]}, "must be text"),
        ({"keyterms": ["a" * 101]}, "at most 100 characters"),
        ({"keyterms": ["a\0b"]}, "not plain text"),
        ({"keyterms": ["a\udcffb"]}, "not plain text"),
        ({"keyterms": iter(str, None)}, "at most 50,000"),
        ({"keyterms": [f"{number:a>100}" for number in range(10_001)]}, "at most 1,000,000 bytes"),
        ({"keyterm_boost": float("nan")}, "from 0 to 10"),
        ({"keyterm_boost": -1}, "from 0 to 10"),
        ({"beam_size": 0}, "from 1 to 15"),
        ({"beam_size": 16}, "from 1 to 15"),
    ],
)
def test_bad_options_are_refused_by_recordings_and_streams(tiny, keywords, message):
    for call in (lambda: tiny.transcribe(SAMPLE, **keywords), lambda: tiny.stream(**keywords)):
        with pytest.raises(UsageError, match=message):
            call()


@pytest.mark.parametrize("keywords", [{"beam_size": 2}, {"keyterms": ["river"]}])
def test_a_single_pass_stays_bare(tiny, keywords):
    with pytest.raises(UsageError, match="bare, greedy"):
        tiny.transcribe(SAMPLE, single_pass=True, **keywords)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_a_file_of_terms_as_people_save_it(tiny_path, tmp_path, encoding, line_end):
    lines = ["Old Station ", "", "\tCafé, Ltd", "\xa0WarmCoat"]
    (tmp_path / "terms.txt").write_bytes(line_end.join(lines).encode(encoding))
    options = ["--keyterms-file", tmp_path / "terms.txt", "--keyterms", "RIVER,  Morning Train,", "--beam-size", 2]
    text = wavo("transcribe", SAMPLE, "-m", tiny_path, "--device", "cpu", *options).stdout
    assert all(term in text for term in ("Old Station", "WarmCoat", "RIVER", "Morning Train"))
    assert "".join(words_of(text)) == "".join(words_of(SAMPLE_TEXT))


def test_what_makes_a_list_is_no_part_of_its_terms(tiny_path, tmp_path):
    (tmp_path / "terms.txt").write_text('- Old Station\n2. "WarmCoat",\n• RI\u200bVER;\n', "utf-8")
    options = ["--keyterms-file", tmp_path / "terms.txt", "--keyterms", "WAITING; “WATER”\nMorning Train"]
    text = wavo("transcribe", SAMPLE, "-m", tiny_path, "--device", "cpu", *options, "--keyterm-boost", 0).stdout
    assert text.startswith("The Morning Train is WAITING at the Old Station by the RIVER.")
    assert "a WarmCoat" in text and "the WATER." in text


def test_a_number_among_plain_terms_is_part_of_its_own():
    arguments = parse(["transcribe", "--keyterms", "Ada, 1. FC Köln, Grace"])
    assert decoding_keywords(arguments)["keyterms"] == ["Ada", "1. FC Köln", "Grace"]


@pytest.mark.parametrize(("content", "message"), [(" \n", "has no key terms"), ("a, b, c\n", "read as one key term")])
def test_a_file_without_a_term_to_a_line_gets_a_warning(tiny_path, tmp_path, content, message):
    (tmp_path / "terms.txt").write_text(content)
    done = wavo("transcribe", SAMPLE, "-m", tiny_path, "--device", "cpu", "--keyterms-file", tmp_path / "terms.txt")
    assert message in done.stderr and words_of(done.stdout) == WORDS


def test_listen_takes_terms(tiny_path):
    options = ["--keyterms", SOUND_ALIKE, "--keyterm-boost", 3, "--pause", 2, "--json"]
    lines = wavo("listen", "--input", SAMPLE, "-m", tiny_path, "--device", "cpu", *options).stdout.splitlines()
    (final,) = [event for event in map(json.loads, lines) if event["final"]]
    assert SOUND_ALIKE in final["text"] and "water" in final["text"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read the key terms"), ("Café".encode("cp1252"), "not UTF-8"), (b"term\n" * 2**21, "at most 8 MiB")],
    ids=["missing", "legacy", "huge"],
)
def test_a_bad_file_of_terms_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "terms.txt").write_bytes(content)
    done = wavo("transcribe", SAMPLE, "--keyterms-file", tmp_path / "terms.txt", check=False)
    assert done.returncode == 2 and "terms.txt" in done.stderr and message in done.stderr
