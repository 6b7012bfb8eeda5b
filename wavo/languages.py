"""The codes of languages, and what a language changes in how its text is put together."""

import difflib
import re
import unicodedata
from collections.abc import Collection

from wavo.errors import UsageError

UNDETERMINED = "und"  # ISO 639's own code for a language that is not known
AUTO = "auto"  # asks for the language to be detected

NAMES = {  # Whisper's languages, as OpenAI's API names them
    "af": "afrikaans", "am": "amharic", "ar": "arabic", "as": "assamese", "az": "azerbaijani", "ba": "bashkir",
    "be": "belarusian", "bg": "bulgarian", "bn": "bengali", "bo": "tibetan", "br": "breton", "bs": "bosnian",
    "ca": "catalan", "cs": "czech", "cy": "welsh", "da": "danish", "de": "german", "el": "greek", "en": "english",
    "es": "spanish", "et": "estonian", "eu": "basque", "fa": "persian", "fi": "finnish", "fo": "faroese",
    "fr": "french", "gl": "galician", "gu": "gujarati", "ha": "hausa", "haw": "hawaiian", "he": "hebrew", "hi": "hindi",
    "hr": "croatian", "ht": "haitian creole", "hu": "hungarian", "hy": "armenian", "id": "indonesian",
    "is": "icelandic", "it": "italian", "ja": "japanese", "jv": "javanese", "ka": "georgian", "kk": "kazakh",
    "km": "khmer", "kn": "kannada", "ko": "korean", "la": "latin", "lb": "luxembourgish", "ln": "lingala", "lo": "lao",
    "lt": "lithuanian", "lv": "latvian", "mg": "malagasy", "mi": "maori", "mk": "macedonian", "ml": "malayalam",
    "mn": "mongolian", "mr": "marathi", "ms": "malay", "mt": "maltese", "my": "myanmar", "ne": "nepali", "nl": "dutch",
    "nn": "nynorsk", "no": "norwegian", "oc": "occitan", "pa": "punjabi", "pl": "polish", "ps": "pashto",
    "pt": "portuguese", "ro": "romanian", "ru": "russian", "sa": "sanskrit", "sd": "sindhi", "si": "sinhala",
    "sk": "slovak", "sl": "slovenian", "sn": "shona", "so": "somali", "sq": "albanian", "sr": "serbian",
    "su": "sundanese", "sv": "swedish", "sw": "swahili", "ta": "tamil", "te": "telugu", "tg": "tajik", "th": "thai",
    "tk": "turkmen", "tl": "tagalog", "tr": "turkish", "tt": "tatar", "uk": "ukrainian", "ur": "urdu", "uz": "uzbek",
    "vi": "vietnamese", "yi": "yiddish", "yo": "yoruba", "yue": "cantonese", "zh": "chinese",
}  # fmt: skip
_CODES = {name: code for code, name in NAMES.items()} | {  # with other names and codes for the same languages
    "burmese": "my", "castilian": "es", "deutsch": "de", "español": "es", "farsi": "fa", "fil": "tl", "filipino": "tl",
    "flemish": "nl", "français": "fr", "haitian": "ht", "italiano": "it", "iw": "he", "jw": "jv", "mandarin": "zh",
    "moldovan": "ro", "nb": "no", "português": "pt", "valencian": "ca",
}  # fmt: skip

_UNSPACED = ("ja", "yue", "zh")  # written with no spaces
_SPACED_BY_PHRASE = ("bo", "km", "lo", "my", "th")  # written with spaces between phrases, but not between words
_OPENING = ("Ps", "Pi")  # Unicode's categories of opening brackets and quotation marks
_TRAILING = "ーゃゅょっャュョッ々ะาำๆະາຳໆ"  # characters that lengthen, change or repeat the one before
_LEADING = "เแโใไເແໂໃໄ\u17d2\u1039"  # vowels that are written before their consonant, and signs that stack consonants
_LONG_CODES = {  # ISO 639-2, in both its forms, as containers tag their tracks
    "ar": "ara", "cs": "ces cze", "da": "dan", "de": "deu ger", "el": "ell gre", "en": "eng", "es": "spa",
    "fi": "fin", "fr": "fra fre", "he": "heb", "hi": "hin", "hu": "hun", "id": "ind", "it": "ita", "ja": "jpn",
    "ko": "kor", "nl": "nld dut", "no": "nor nob", "pl": "pol", "pt": "por", "ro": "ron rum", "ru": "rus",
    "sv": "swe", "th": "tha", "tr": "tur", "uk": "ukr", "vi": "vie", "zh": "zho chi cmn",
}  # fmt: skip


def code_of(language: str) -> str:
    """Returns the code for a language given as "de", "de-CH", "ger" or "German". An unknown one is lower-cased."""
    named = re.split("[-_]", language.strip().lower())[0]
    return _CODES.get(named) or language_of_tag(named) or named


def checked_language(language: object) -> str | None:
    """Returns a language code, AUTO, or None to leave the choice to the model."""
    if not isinstance(language, str | None):
        raise UsageError(f'language must be a code such as "de", a name in English or "auto", not {language!r:.40}')
    return None if language is None or code_of(language) == UNDETERMINED else code_of(language)


def language_of_tag(tag: str) -> str | None:
    """The ISO 639-1 code for a track's tag, such as "ger" or "en-us", if it is one that wavo knows."""
    code = tag.replace("_", "-").partition("-")[0]
    return next((short for short, long in _LONG_CODES.items() if code in (short, *long.split())), None)


def space_of(language: str) -> str:
    """The separator between two words: a space, or nothing."""
    return "" if language in _UNSPACED else " "


def marks_words(language: str) -> bool:
    """Whether spaces show where each word begins in the language."""
    return language not in _UNSPACED + _SPACED_BY_PHRASE


def belong_together(left: str, right: str) -> bool:
    """Whether two characters of an unspaced script are in one word, as with marks, punctuation and runs of ASCII."""
    category = unicodedata.category(right)  # P is punctuation, and M a combining mark
    clings_to_left = (category.startswith(("P", "M")) and category not in _OPENING) or right in _TRAILING
    clings_to_right = unicodedata.category(left) in _OPENING or left in _LEADING
    return clings_to_left or clings_to_right or (left.isascii() and right.isascii())


def language_refusal(name: str, known: Collection[str], wanted: str) -> UsageError:  # `name` is the model's
    if wanted == AUTO:
        return UsageError(f"{name}: it cannot detect a language; whisper-base can")
    if len(known) == 1:
        return UsageError(f"{name}: its language is {next(iter(known))!r:.20}, not {wanted!r:.40}")
    near = difflib.get_close_matches(wanted, [NAMES[code] for code in known if code in NAMES], 1)
    hint = f"did you mean {near[0].title()}?" if near else 'give a code such as "de", a name in English, or "auto"'
    hint = "whisper-large-v3-turbo does" if wanted in NAMES else hint
    return UsageError(f"{name}: it knows no language {wanted!r:.40}; {hint}")
