"""From tokens to timed words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from wavo.output.transcript import Word
from wavo.speech.alignment import trim_to_sound
from wavo.speech.pieces import Piece
from wavo.tokens.tokenizer import Tokenizer
from wavo.tokens.words import split_words

Span = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class SpeltWord:
    """A word, with what its segment will need to know. Times are the recording's."""

    text: str  # with the space before it
    start: float
    end: float
    attended: Span  # where the model looked for it, quiet or not
    tokens: list[int]
    logprobs: list[float]
    no_speech_probability: float
    is_fixed: bool = False  # spelt as a key term was typed
    precedes_loss: bool = False  # the last of a hypothesis that was truncated

    @property
    def letters(self) -> str:
        return letters_of(self.text)

    @property
    def word(self) -> Word:
        probability = sum(map(math.exp, self.logprobs)) / len(self.logprobs)
        return Word(self.text, round(self.start, 3), round(self.end, 3), round(probability, 3))


@dataclass(frozen=True)
class Speller:
    tokenizer: Tokenizer
    language: str

    def words(
        self, piece: Piece, tokens: list[int], logprobs: list[float], spans: Sequence[Span] | None
    ) -> list[SpeltWord]:
        """`spans` are the tokens', in seconds of the piece. Without them, each word has the times of the whole."""
        spellings = split_words(self.tokenizer, tokens, self.language)
        if spans:
            attended = [(spans[spelling.first][0], spans[spelling.silent - 1][1]) for spelling in spellings]
            sounding = trim_to_sound(attended, piece)
        else:
            attended = sounding = [(0.0, piece.seconds)] * len(spellings)
        origin, no_speech = piece.start, piece.no_speech_probabilities(sounding)
        return [
            SpeltWord(
                text=spelling.text,
                start=origin + start,
                end=origin + end,
                attended=(origin + first, origin + last),
                tokens=tokens[spelling.first : spelling.stop],
                logprobs=logprobs[spelling.first : spelling.stop],
                no_speech_probability=probability,
            )
            for spelling, (start, end), (first, last), probability in zip(
                spellings, sounding, attended, no_speech, strict=True
            )
        ]


def letters_of(text: str) -> str:
    """What two readings of one word have in common."""
    return "".join(filter(str.isalnum, text)).lower()


def text_of(words: Sequence[SpeltWord]) -> str:
    return "".join(word.text for word in words).strip()


def mean_logprob(words: Sequence[SpeltWord]) -> float:
    logprobs = [logprob for word in words for logprob in word.logprobs]
    return sum(logprobs) / max(len(logprobs), 1)


def in_sequence(words: Sequence[SpeltWord]) -> list[SpeltWord]:
    """Words from different readings, with none beginning before the last has ended."""
    ordered = list(words[:1])
    for word in words[1:]:
        earliest = ordered[-1].end
        ordered.append(replace(word, start=earliest, end=max(word.end, earliest)) if word.start < earliest else word)
    return ordered
