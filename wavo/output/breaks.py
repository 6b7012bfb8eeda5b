"""Rates the places where speech may be broken into sentences, lines and cues, by punctuation, pauses and grammar."""

import functools
import re

from wavo.languages import ENGLISH, UNDETERMINED, language_code, marks_words
from wavo.output.segment import Word

_SENTENCE_ENDS = tuple(".?!…。？！؟۔।॥։።။។")
_CLAUSE_ENDS = tuple(",;:—、，；：،؛")
_CLOSERS = "\"'”’»)]」』）"  # quotation marks and brackets that may follow the punctuation
_TITLES = {"mr.", "mrs.", "ms.", "dr.", "prof."}
_ABBREVIATIONS = _TITLES | {"st.", "jr.", "sr.", "vs.", "e.g.", "i.e."}
# A word that ends in ".", "?" or "!", has no other full stop but a decimal point, and is none of these abbreviations.
_PLAIN_ENDING = re.compile(r"(?! ?(?:etc|inc|ltd|co|corp|approx)\.)(?:[^.]|\.(?=\d))*[.?!]", re.IGNORECASE)

# For other languages, the abbreviations are those of the sentencex library, and these.
_DOTTED_LETTERS = re.compile(r"\W*(?:[^\W\d_]{1,3}\.){2,}")  # as in "z.B." and "t.ex."
_NUMBER_AND_DOT = re.compile(r"\W*\d{1,3}\.(?:\d{1,2}\.)?")  # "3." or "3.10."; a year may well end a sentence
# Languages that write an ordinal as a number and a dot, as in the German "3. Oktober".
_DOTTED_ORDINALS = "bs cs da de et fi fo hr hu is lv nn no pl sk sl sr tr".split()  # noqa: SIM905
# The library lists these, but in speech they are mostly plain words, unless a number follows.
_ALSO_WORDS = {"de": ("art.",), "es": ("no.", "mar."), "fr": ("art.",), "it": ("no.", "me."), "nl": ("al.",)}


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# English function words, by what they imply for a break beside them.
_ARTICLES = _words("a an the")
_POSSESSIVES = _words("my your his her its our their thy")
_RELATIVES = _words("that which who whom whose what where when whatever whichever whoever whenever wherever")
_CONJUNCTIONS = _words("""
    and or but nor so yet because although though while whilst whereas if unless until till since as than whether
""")
_PREPOSITIONS = _words("""
    about above across after against along amid among amongst around at before behind below beneath beside besides
    between beyond by despite down during except for from in inside into like near of off on onto out outside over past
    per through throughout to toward towards under underneath unlike unto up upon versus via with within without
""")
_DANGLING = _ARTICLES | _POSSESSIVES | _RELATIVES | _CONJUNCTIONS | _PREPOSITIONS  # a break after one is very bad
# Subjects, auxiliaries and determiners also belong with the next word, but a break after one is only slightly bad.
_LEANING = _words("""
    i you he she it we they i'm i've i'll i'd he's she's it's we're we've we'll they're they've they'll you're you've
    you'll that's there's am is are was were be been being have has had do does did will would shall should can could
    may might must not don't doesn't didn't won't wouldn't can't cannot couldn't this these those some any each every
    no such another very more most quite too how why
""")
_TRAILING = _words("up down out off it him them me us not")  # these mostly belong with the word before them
_LINKING = (_RELATIVES | _CONJUNCTIONS | _PREPOSITIONS) - _TRAILING - {"of"}  # a break before one is good
_OPENING = _ARTICLES | _POSSESSIVES | _words("of i he she we they")  # a break before one is slightly good
# Left out where the language is unknown: each can end a phrase in another language, as "an" does in German.
_ALSO_FOREIGN = _words("an but by her my so than to am are be can do had has he may me most no not too was we will")


def ends_sentence(word: str, language: str = UNDETERMINED, following: str = "") -> bool:
    """Whether the word's punctuation ends a sentence, unlike the dot of an initial, an abbreviation or an ordinal."""
    text = word.strip().rstrip(_CLOSERS)
    if not text.endswith(_SENTENCE_ENDS):
        return False
    before_last_dot = text.rpartition(".")[0].rpartition(".")[2]  # back to any earlier dot: the "K" of "J.K."
    is_initial = len(before_last_dot) == 1 and text.isupper() and text != "I."
    if text.lower() in _ABBREVIATIONS or is_initial:
        return False
    return not (text.endswith(".") and _is_foreign_abbreviation(text, language_code(language), following.strip()))


def _is_foreign_abbreviation(text: str, language: str, following: str) -> bool:
    if language in (ENGLISH, UNDETERMINED) or not marks_words(language):
        return False
    if _NUMBER_AND_DOT.fullmatch(text):
        return language in _DOTTED_ORDINALS
    if _DOTTED_LETTERS.fullmatch(text) or following[:1].islower():
        return True
    if text.lower() in _ALSO_WORDS.get(language, ()):
        return following[:1].isdigit()
    from sentencex import segment

    # The word is an abbreviation if the library finds no sentence end after it. "Xx" stands for any capitalised word.
    return len(segment(language, f"Xx {text} {following or 'Xx'}")) == 1


def surely_ends_sentence(word: str, language: str) -> bool:
    """Whether the word ends a sentence beyond doubt, unlike "a.m.", "etc.", a quotation or an ellipsis."""
    return ends_sentence(word, language) and bool(_PLAIN_ENDING.fullmatch(word))


def mark_strength(word: str, language: str = UNDETERMINED, following: str = "") -> float:
    """The strength of the punctuation that ends a word: 2 for a sentence, 1 for a clause, or 0."""
    return 2.0 if ends_sentence(word, language, following) else float(word.rstrip(_CLOSERS).endswith(_CLAUSE_ENDS))


def break_strength(before: Word, after: Word, language: str = UNDETERMINED) -> float:
    """How natural a break between two words is: about 1 at a comma or a short pause, 2 after a sentence.

    It is far below 0 after a word that means nothing without the next, even if the speaker hesitates there.
    """
    pause = min(3 * max(after.start - before.end, 0), 1.5)  # a third of a second equals a comma; at most 1.5
    if before.word.strip().lower() in _TITLES:
        return pause - 3  # a title belongs with its name
    if mark := mark_strength(before.word, language, after.word):
        return pause + mark
    if before.word.endswith(".") and language_code(language) not in (ENGLISH, UNDETERMINED):
        return pause - 3  # so does an ordinal with its noun, and an abbreviation such as "ca." with what follows
    return pause + _grammar_strength(before.word, after.word, language)


@functools.cache
def _word_lists(language: str) -> tuple[frozenset[str], ...]:
    lists = _DANGLING, _LEANING, _TRAILING, _LINKING, _OPENING
    if language == UNDETERMINED:
        return tuple(words - _ALSO_FOREIGN for words in lists)
    return lists if language_code(language) == ENGLISH else (frozenset(),) * len(lists)


def _grammar_strength(before: str, after: str, language: str) -> float:
    """What English grammar adds to the strength of a break with no punctuation. It is 0 in other languages."""
    dangling, leaning, trailing, linking, opening = _word_lists(language)
    last, following = _plain(before), _plain(after)
    if last in dangling:
        return -7.0  # far more than any pause can make up for
    begins_phrase = 0.5 * (following in linking) + 0.25 * (following in opening)
    return begins_phrase - 0.8 * (following.rstrip(".,;:?!") in trailing) - 0.6 * (last in leaning)


def _plain(word: str) -> str:
    return word.strip().lstrip("\"'“‘([").lower().replace("’", "'")
