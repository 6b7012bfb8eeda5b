"""What a stream has settled last, for the next phrase to be heard after."""

import collections
import itertools

import numpy as np

from wavo.audio.samples import SAMPLE_RATE
from wavo.models.speech import SpeechModel
from wavo.speech.hypothesis import Hypothesis
from wavo.speech.pieces import Piece
from wavo.speech.recognizer import Context

_CONTEXT_SECONDS, _LEAST_CONTEXT_SECONDS = 4.0, 1.5
_ENOUGH_SECONDS = 8.0  # of a phrase and its context together; more gains no words, and delays the final
_FORGOTTEN_AFTER = 2.0  # seconds of quiet
_OTHER_VOICE_DECIBELS = 10  # the model would pass over the quieter


class History:
    def __init__(self, model: SpeechModel, is_growing: bool) -> None:
        """An encoder that works bit by bit needs a context that stays the same as the phrase grows."""
        self._least = _CONTEXT_SECONDS if is_growing else _LEAST_CONTEXT_SECONDS
        self._longest = model.longest_piece  # seconds of a phrase and its context together
        self._most_tokens = model.decoder.max_positions // 4  # the phrase needs the rest
        self._words: collections.deque[Context] = collections.deque(maxlen=32)
        self._end = self._level = 0.0
        self.last_word: str | None = None

    def add(self, hypothesis: Hypothesis) -> None:
        piece, words = hypothesis.piece, hypothesis.words
        if not self._leads_to(piece) or hypothesis.truncated:
            self._words.clear()
        self.last_word = words[-1].text if words else self.last_word
        if hypothesis.truncated or not words:
            return
        joints = [(before.end + after.start) / 2 - piece.start for before, after in itertools.pairwise(words)]
        sounds = np.split(piece.samples.copy(), [round(joint * SAMPLE_RATE) for joint in joints])
        self._words += [Context(samples, word.tokens) for samples, word in zip(sounds, words, strict=True)]
        self._end, self._level = piece.end, piece.level()

    def context_for(self, piece: Piece) -> Context:
        wanted = max(_ENOUGH_SECONDS - piece.seconds, self._least)
        samples_left = min(wanted, _CONTEXT_SECONDS, self._longest - piece.seconds) * SAMPLE_RATE
        tokens_left, kept = self._most_tokens, list[Context]()
        for word in reversed(self._words) if self._leads_to(piece) else ():
            samples_left -= len(word.samples)
            tokens_left -= len(word.tokens)
            if samples_left < 0 or tokens_left < 0:
                break
            kept.insert(0, word)
        if not kept:
            return Context()
        return Context(
            np.concatenate([word.samples for word in kept]), [token for word in kept for token in word.tokens]
        )

    def _leads_to(self, piece: Piece) -> bool:
        return piece.start - self._end < _FORGOTTEN_AFTER and abs(piece.level() - self._level) < _OTHER_VOICE_DECIBELS
