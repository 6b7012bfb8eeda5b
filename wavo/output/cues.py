"""Reads SRT and WebVTT, as wavo and subtitle editors save them. Each cue becomes a segment for each of its speakers."""

import collections
import html
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from wavo.errors import WavoError
from wavo.languages import NAMES, UNDETERMINED, language_code, odds_of_text, space_of
from wavo.output.segment import Segment, spread
from wavo.output.transcript import Transcript, printable

_TIME = r"(?:(\d{1,5}):)?([0-5]?\d):([0-5]?\d)(?:[,.](\d{1,3})\d{0,6})?"
# A word processor makes other arrows of "-->". What follows the times says where on the screen the cue goes.
_TIMING = re.compile(rf"{_TIME}\s*(?:[-–—]{{1,3}} ?>|→)\s*{_TIME}(?:\s.*)?")
_LIKE_TIMING = re.compile(r"-?\d+:\d\d[^\u2060]*")  # wavo puts U+2060 into text that would pass for one
_NUMBER = re.compile("[0-9]{1,9}")
_VTT_ASIDE = re.compile(r"(NOTE|STYLE|REGION)(\s|$)")
_VTT_LANGUAGE = re.compile(r"^Language: *([\w-]{2,20})", re.MULTILINE)
_VTT_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?\s([^<>]*)>")
# Only these are tags, so that a typed <inaudible> stays. A ruby's text only says how to pronounce the word before it.
_VTT_TAG = re.compile(r"<rt>[^<]*|</?(?:[cibuv]|lang|ruby|rt|font)(?:[\s.][^<>]*)?>|<\d[\d:]*\.\d{3}>")
# YouTube's automatic captions time each word, and repeat each line in the next cue.
_ROLLING = re.compile(r"\.\d{3}><c>")
_SRT_TAG = re.compile(r"</?(?:[ibus]|font)(?:\s[^<>]*)?>|\{\\[^{}]*\}", re.IGNORECASE)  # all else is text
_INVISIBLE = str.maketrans("", "", "\u2060\u202a\u202b\u202c\ufeff")  # what wavo adds for players, and a stray BOM
_LABEL = re.compile(
    r"(?P<dash>[-–—] ?|>> ?)?\[?(?P<name>[^\s\[\]:：][^\[\]:：]{0,60})\]?(?:：|:(?![\d/])) ?(?P<rest>.*)"
)
_NUMBERED_SPEAKER = re.compile(r"speaker ?(\d+)", re.IGNORECASE)
_LEAD_INS = re.compile(  # words that often come before a colon, and name nobody
    "note|listen|look|remember|warning|attention|caution|example|first|second|third|finally|again|now|so|yes|no|well|ok"
    r"|okay|achtung|hinweis|nota|(step|part|chapter) \w+",
    re.IGNORECASE,
)
_MOST_NAME_WORDS = 5
_FIRST_CUES = 4  # in which the first label must be, after any "[music]"
_SAMPLE_CUES = 100  # from which the language is told
_LEAST_ODDS = 0.6  # of that language


class _Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


class _Line(NamedTuple):
    text: str
    speaker: str | None  # if the line names one


def has_cues(text: str) -> bool:
    """Whether the text begins as subtitles do."""
    lines = [line.strip() for line in text[:10_000].splitlines()]
    return text.lstrip().startswith("WEBVTT") or any(map(_TIMING.fullmatch, lines)) or lines[:1] == ["1"]


def read_cues(text: str, name: str, most: int) -> Transcript:
    is_vtt = text.lstrip().startswith("WEBVTT")
    cues = _cues(text.replace("\ufeff", "").split("\n"), is_vtt, name, most)
    lines = [[line for raw in cue.lines for line in _without_tags(raw, is_vtt)] for cue in cues]
    if _ROLLING.search(text):
        lines = [own[1:] if own[:1] == before[-1:] else own for before, own in itertools.pairwise([[], *lines])]
    if not any(line.speaker for own in lines for line in own):
        lines = _with_labels_read(lines)
    stated = _VTT_LANGUAGE.search(text.partition("\n\n")[0]) if is_vtt else None
    language = language_code(stated[1]) if stated else _language_of(lines)
    segments = sorted(_segments(cues, lines, language), key=lambda segment: segment.start)
    return Transcript(segments=segments, duration=max((cue.end for cue in cues), default=0.0), language=language)


def _cues(lines: list[str], is_vtt: bool, name: str, most: int) -> list[_Cue]:
    """Every line must be a part of some cue, so that a slip in editing loses no text in silence."""
    cues: list[_Cue] = []
    number = None  # of the last cue that had one
    is_aside = is_vtt  # whether the line is in a block that holds no cue, as the header of a VTT is
    filled = [(index, line.strip()) for index, line in enumerate(lines) if line.strip()]
    place = 0  # of the line in its block
    for (last, before), (index, line), (ahead, after) in zip(
        [(-2, ""), *filled], filled, [*filled[1:], (0, "")], strict=False
    ):
        place = place + 1 if index == last + 1 else 0
        is_aside = is_aside and (place > 0 or not before)
        is_before_timing = _TIMING.fullmatch(after)
        is_next_number = number is not None and line == str(number + 1)
        problem = None
        if timing := _TIMING.fullmatch(line):
            is_aside = False
            cues.append(_Cue(_seconds(*timing.groups()[:4]), _seconds(*timing.groups()[4:]), []))
            problem = "the cue ends before it starts" if cues[-1].end < cues[-1].start else None
        elif is_aside or (is_vtt and not place and _VTT_ASIDE.match(line)):
            is_aside = True
        elif is_before_timing and _NUMBER.fullmatch(line) and (is_next_number or not place):
            number = int(line)
        elif is_before_timing and is_vtt and not place and ahead == index + 1:
            pass  # the cue's name
        elif _is_broken_timing(line, before, place):
            problem = "a cue's times must be as in 00:01:02,500 --> 00:01:04,000"
        elif (is_next_number and not place and not _LIKE_TIMING.fullmatch(after)) or not (cues or line.isdecimal()):
            problem = "the text here has no times before it"
        elif cues:
            cues[-1].lines.append(line)
        if problem or len(cues) > most:
            raise WavoError(f"{name}: line {index + 1}: {problem or f'a transcript may have at most {most:,} cues'}")
    return cues


def _is_broken_timing(line: str, before: str, place: int) -> bool:
    is_in_place = place == 0 or (place == 1 and not _TIMING.fullmatch(before))
    return is_in_place and ("-->" in line or bool(_LIKE_TIMING.fullmatch(line)))


def _seconds(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> float:
    return round(3600 * int(hours or 0) + 60 * int(minutes) + float(f"{seconds}.{fraction or 0}"), 3)


def _without_tags(raw: str, is_vtt: bool) -> Iterator[_Line]:
    def plain(text: str) -> str:
        text = html.unescape(_VTT_TAG.sub("", text)) if is_vtt else _SRT_TAG.sub("", text)
        return " ".join(printable(text).translate(_INVISIBLE).split())

    before, *voiced = _VTT_VOICE.split(raw) if is_vtt else [raw]
    if plain(before):
        yield _Line(plain(before), None)
    for voice, text in zip(voiced[::2], voiced[1::2], strict=True):
        yield _Line(plain(text), plain(voice) or None)


def _with_labels_read(lines: list[list[_Line]]) -> list[list[_Line]]:
    """Takes "Ada: " for a speaker's name, if the file as a whole is labelled so. A lone "Note: " is text."""
    openings = [_label_of(own[0].text).speaker for own in lines if own]
    known = set(openings)
    labels = [[_label_of(line.text, known) for line in own] for own in lines]
    is_each_labelled = len(openings) > 1 and all(openings)
    counts = collections.Counter(label.speaker for own in labels for label in own if label.speaker)
    # Where each cue has a label, as when wavo wrote them, any that comes again is a name.
    names = {name for name, count in counts.items() if _is_like_a_name(name) or (is_each_labelled and count > 1)}
    takes_turns = len(names) > 1 and (openings[0] in names or any(counts[name] > 1 for name in names))
    is_sure = is_each_labelled or takes_turns or any(map(_NUMBERED_SPEAKER.fullmatch, names))
    if not (is_sure and names.intersection(openings[:_FIRST_CUES])):
        return lines
    return [
        [label if label.speaker in names else line for line, label in zip(own, found, strict=True)]
        for own, found in zip(lines, labels, strict=True)
    ]


def _label_of(text: str, known: Collection[str | None] | None = None) -> _Line:
    """The line, as if it began with a name. With those that are `known`, another counts only after a dash."""
    label = _LABEL.fullmatch(text)
    if label and (known is None or label["dash"] or label["name"].strip() in known):
        return _Line(label["rest"], label["name"].strip())
    return _Line(text, None)


def _is_like_a_name(label: str) -> bool:
    words = label.split()
    is_capitalised = not (words[0][0].islower() or words[-1][0].islower())  # as in "Ludwig van Beethoven"
    is_plain = label[0].isalpha() and not re.search("[,?!，。？！]", label) and not _LEAD_INS.fullmatch(label)
    return bool(_NUMBERED_SPEAKER.fullmatch(label)) or (len(words) <= _MOST_NAME_WORDS and is_capitalised and is_plain)


def _language_of(lines: list[list[_Line]]) -> str:
    sample = " ".join(line.text[:200] for own in lines[:_SAMPLE_CUES] for line in own[:4]).strip()
    odds = odds_of_text(sample) if sample else {}
    return next((code for code, score in odds.items() if score >= _LEAST_ODDS and code in NAMES), UNDETERMINED)


def _segments(cues: Sequence[_Cue], lines: list[list[_Line]], language: str) -> Iterator[Segment]:
    speaker = None  # editors name a speaker once, and not in each cue that follows
    for cue, own in zip(cues, lines, strict=True):
        turns: list[tuple[str | None, list[str]]] = []
        for line in own:
            if line.speaker:
                speaker = numbered[1] if (numbered := _NUMBERED_SPEAKER.fullmatch(line.speaker)) else line.speaker
            if line.text and not (turns and turns[-1][0] == speaker):
                turns.append((speaker, []))
            if line.text:
                turns[-1][1].append(line.text)
        shares = spread([_joined(texts, language) for _, texts in turns], cue.start, cue.end)
        for (who, texts), share in zip(turns, shares, strict=True):
            start, end = round(share.start, 3), round(share.end, 3)
            yield Segment(start, end, share.word, speaker=who, language=language, lines=texts)


def _joined(lines: list[str], language: str) -> str:
    whole = re.sub(r"(?<=\w-)\n(?=[a-zß-ÿ])", "", "\n".join(lines))  # as in "well-known"
    return whole.replace("\n", space_of(language))
