"""How words are written: key terms, an even style, and the dots that end no sentence."""

import math

import pytest
import srt
from conftest import shared

import wavo
from wavo.formats.gguf import read_gguf
from wavo.speech.recognize.keyterms import KeyTerms
from wavo.speech.words import segments, style
from wavo.speech.words.timed import TimedWord, text_of
from wavo.tokens.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny_path):
    return Tokenizer(read_gguf(tiny_path))


def heard(text, language="en", probability=0.99):
    rest = {"logprobs": [math.log(probability)], "no_speech_probability": 0.0, "language": language}
    return [
        TimedWord(text=f" {word}", start=at / 4, end=(at + 1) / 4, attended=(0, 0), tokens=[at], **rest)
        for at, word in enumerate(text.split())
    ]


def respelt(tokenizer, text, terms, probability=0.99):
    respeller = KeyTerms(tokenizer, terms, 1.5, follows_space=True).respeller
    return text_of(respeller.spelt_as_typed(heard(text, probability=probability)))


@pytest.mark.parametrize(
    ("text", "term"),
    [
        ("15 milligrams", "1.5"),
        ("15 mg", "1.5 mg"),
        ("1.5 mg", "15 MG"),
        ("250 units", "$2.50"),
        ("250 units", "$250 Units"),
        ("in 2020", "20/20"),
        ("call 911", "9/11"),
        ("windows 31", "Windows 3.1"),
        ("you will resign", "re-sign"),
        ("you will resign", "Re-Sign"),
        ("you will re-sign", "Resign"),
        ("a therapist", "The rapist"),
        ("they were here", "We're"),
        ("a notepad", "Notepad++"),
    ],
)
def test_a_term_changes_no_number_and_no_word(tokenizer, text, term):
    assert respelt(tokenizer, text, [term]) == text


@pytest.mark.parametrize(
    ("text", "term", "expected"),
    [
        ("the wifi, then", "Wi-Fi", "the Wi-Fi, then"),
        ("covid 19.", "COVID-19", "COVID-19."),
        ("a boeing 737", "Boeing 737", "a Boeing 737"),
        ("to newyork", "New York", "to New York"),
        ("Archie's boat", "Archy", "Archy's boat"),  # both sound the same, so the model cannot know
    ],
)
def test_a_term_may_change_case_and_join_or_part_words(tokenizer, text, term, expected):
    assert respelt(tokenizer, text, [term]) == expected


def test_a_listed_name_is_mended_only_where_the_model_was_unsure(tokenizer):
    terms, text = ["Raystoke", "Ada Lovelace", "Gurr", "Marc", "Helstone", "Helston"], "Raystroke, Lovelase and Gurrke"
    assert respelt(tokenizer, text, terms, probability=0.4) == "Raystoke, Lovelace and Gurr"
    assert respelt(tokenizer, text, terms) == text
    others = "Mark, the Raystokes, Helston, gurrke and Rainstorm"  # common, a plural, listed, no name, and too far off
    assert respelt(tokenizer, others, terms, probability=0.4) == others


def test_an_inflection_is_no_misspelling(tokenizer):
    respeller = KeyTerms(tokenizer, ["Bergen", "Warszawa", "Carpanedo"], 1.5, follows_space=True).respeller
    words = respeller.spelt_as_typed(heard("Berge Warszawy Carpaneo", "de", probability=0.4))
    assert text_of(words) == "Berge Warszawy Carpanedo"


def test_numbers_and_like_sounding_words_get_no_bias(tokenizer):
    assert len(KeyTerms(tokenizer, ["1.5", "$2.50", "B12", "re-sign", "we'll"], 1.5, True).bias.table) == 1
    with_number, without = (KeyTerms(tokenizer, [term], 1.5, True).bias.table for term in ("Boeing 737", "Boeing"))
    assert with_number.tolist() == without.tolist()


@pytest.mark.slow
def test_terms_leave_a_dose_as_it_was_heard(base):
    path, terms = shared("faults/dose.flac"), ["1.5", "$2.50", "20/20", "re-sign", "9/11"]
    text = base.transcribe(path, keyterms=terms).text
    assert all(phrase in text for phrase in ("15 milligrams", "250 units in 2020", "resign", "911"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("- Yes. -No, i think i'm late. >> Why?", "Yes. No, I think I'm late. Why?"),
        ("It was - i.e. -5 degrees - cold.", "It was - i.e. -5 degrees - cold."),
        ("so he left -Really?", "so he left Really?"),
    ],
)
def test_the_style_is_even(text, expected):
    words = style.evened(heard(text))
    assert text_of(words) == expected
    assert [token for word in words for token in word.tokens] == list(range(len(text.split())))


def test_only_english_has_a_capital_i():
    assert text_of(style.evened(heard("Vedo i gatti.", "it"))) == "Vedo i gatti."


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("de", ["Am 3. Oktober kam der 2. Mann mit z.B. Brot für ca. 20 Euro.", "Das war 1990.", "Gut."]),
        ("de", ["Wir kaufen Äpfel bzw. Birnen bei Hr. Meier.", "Das ist seine Art.", "Ja."]),
        ("fr", ["Voici M. Dupont, p. ex. à Paris.", "Il a 20.", "Bien."]),
        ("es", ["La Sra. García vive en EE. UU. desde ayer.", "Dije que no.", "Luego vino."]),
        ("it", ["Parla il Dott. Rossi con me.", "Bene."]),
        ("nl", ["Dat is o.a. Jan, bijv. in Utrecht.", "Goed."]),
        ("pl", ["To było 3. Maja, np. w Krakowie przy ul. Długiej.", "Tak."]),
        ("sv", ["Vi åker till t.ex. Stockholm.", "Bra."]),
    ],
)
def test_ordinals_and_abbreviations_end_no_sentence(language, sentences):
    words = segments.with_capitals(heard(" ".join(sentences), language))
    assert list(map(text_of, segments.sentences(words))) == sentences


def test_no_line_ends_at_such_a_dot():
    subtitles = wavo.format_transcript(wavo.read_transcript(shared("faults/german-abbreviations.json")), "srt")
    lines = [line for cue in srt.parse(subtitles) for line in cue.content.splitlines()]
    assert len(lines) > 4 and not [line for line in lines if line.endswith(("29.", "z.B.", "ca.", "Dr."))]


@pytest.mark.parametrize("output_format", ["srt", "vtt"])
def test_each_cue_has_the_direction_and_the_spacing_of_its_language(output_format):
    said = [("he", "YouTube הוא אתר גדול."), ("en", "It is large."), ("ja", "とても大きい。"), ("ja", "はい。")]
    transcript = wavo.Transcript(
        segments=[wavo.Segment(at, at + 1, text, language=language) for at, (language, text) in enumerate(said)],
        duration=4,
    )
    lines = wavo.format_transcript(transcript, output_format).splitlines()
    assert {"\u202bYouTube הוא אתר גדול.\u202c", "It is large.", "とても大きい。はい。"} <= set(lines)
    assert transcript.language == "ja" and transcript.text == "YouTube הוא אתר גדול. It is large.とても大きい。はい。"


def test_one_table_of_codes():
    given = "nb nob jw iw in fil tgl deu ger cym wel cmn Panjabi Moldavian pt_BR zh-Hant-TW Klingon"
    codes = "no no jv he id tl tl de de cy cy zh pa ro pt zh klingon"
    assert list(map(wavo.language_code, given.split())) == codes.split()
