"""What the small words of English say about a break beside them."""

import functools

from wavo.languages import UNDETERMINED, code_of


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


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
_DANGLING = _ARTICLES | _POSSESSIVES | _RELATIVES | _CONJUNCTIONS | _PREPOSITIONS
# Subjects, auxiliaries and determiners also lean on the next word, but a break after one is only second best.
_LEANING = _words("""
    i you he she it we they i'm i've i'll i'd he's she's it's we're we've we'll they're they've they'll you're you've
    you'll that's there's am is are was were be been being have has had do does did will would shall should can could
    may might must not don't doesn't didn't won't wouldn't can't cannot couldn't this these those some any each every
    no such another very more most quite too how why
""")
# Particles and objects belong with the word before them more often than they begin a phrase.
_TRAILING = _words("up down out off it him them me us not")
_LINKING = (_RELATIVES | _CONJUNCTIONS | _PREPOSITIONS) - _TRAILING - {"of"}
_OPENING = _ARTICLES | _POSSESSIVES | _words("of i he she we they")
# Left out where the language is unknown: each can end a phrase in another language, as "an" does in German.
_ALSO_FOREIGN = _words("an but by her my so than to am are be can do had has he may me most no not too was we will")


@functools.cache
def _lists(language: str) -> tuple[frozenset[str], ...]:
    lists = _DANGLING, _LEANING, _TRAILING, _LINKING, _OPENING
    if language == UNDETERMINED:
        return tuple(words - _ALSO_FOREIGN for words in lists)
    return lists if code_of(language) == "en" else (frozenset(),) * len(lists)


def grammar_strength(before: str, after: str, language: str) -> float:
    """What grammar adds to the strength of a break that no punctuation marks. In other languages, nothing."""
    dangling, leaning, trailing, linking, opening = _lists(language)
    last, following = _plain(before), _plain(after)
    if last in dangling:
        return -7.0
    begins_phrase = 0.5 * (following in linking) + 0.25 * (following in opening)
    return begins_phrase - 0.8 * (following.rstrip(".,;:?!") in trailing) - 0.6 * (last in leaning)


def _plain(word: str) -> str:
    return word.strip().lstrip("\"'“‘([").lower().replace("’", "'")
