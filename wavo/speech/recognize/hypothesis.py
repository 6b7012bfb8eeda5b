"""The model's transcription of one chunk, and its check against voice activity detection (VAD)."""

from dataclasses import dataclass, field, replace

import numpy as np

from wavo.languages import UNDETERMINED
from wavo.notices import NoticeKind, Notices
from wavo.speech.chunking.chunk import Chunk
from wavo.speech.chunking.vad import POSSIBLE, PROBABLE
from wavo.speech.words.timed import Span, TimedWord

# The peak VAD probability that vouches for words that the model always doubts: a lone cropped word, or a forced guess.
_STRONG_VOICE = 0.8
_FILLER_LOGPROB = -0.5  # a lone token below this is a filler, such as "You", which a model writes for unclear audio
_FILLER, _STOCK_OPENING = "you", "thank"  # a model writes the one for silence, and phrases with the other for noise
_UNSURE_GUESS_LOGPROB = -2.0  # the mean for each token that a guess needs, where the VAD is less than certain
LEAST_GUESSED_LOGPROB = -3.0  # and where it is certain
_LOGPROB_WEIGHT = 0.3  # what a mean log-probability of -1 takes off the VAD probability


@dataclass(frozen=True)
class Hypothesis:
    chunk: Chunk
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    words: list[TimedWord] = field(default_factory=list)
    truncated: bool = False  # it looped, ran out of budget or gave no words for clear speech
    unread: list[Span] = field(default_factory=list)  # stretches between its words that seem speech, but gave no words
    language: str = UNDETERMINED  # of its words
    spoken: str = UNDETERMINED  # the language of its speech, which differs in a translation
    is_unconfirmed: bool = False  # its language is in doubt, and the model that would check it cannot be had
    sounds_like: str | None = None  # the language that the chunk is surely in, if it was decoded in another

    def with_words(self, words: list[TimedWord]) -> "Hypothesis":
        """Returns this hypothesis with other words, and their tokens."""
        tokens = [token for word in words for token in word.tokens]
        return replace(self, words=words, tokens=tokens, logprobs=[each for word in words for each in word.logprobs])

    def checked_against_vad(self) -> "Hypothesis":
        """Returns this hypothesis, or an empty one if the model's and the VAD's confidence together are too low.

        Either alone would misjudge music, or a mumble.
        """
        voice = self.chunk.voice  # each VAD frame's probability of speech
        is_clear = self.chunk.has_clear_speech  # so much certain speech that it must give words
        is_filler = len(self.tokens) == 1 and self.logprobs[0] < _FILLER_LOGPROB and not self.chunk.is_cropped_word
        if not self.tokens or (is_filler and voice.any()):  # without VAD, a filler is kept
            return Hypothesis(self.chunk, truncated=is_clear)
        voiced = voice[voice > POSSIBLE]
        if is_clear or not len(voiced) or (self.chunk.is_cropped_word and voiced.max() > _STRONG_VOICE):
            return self  # with nothing voiced, the VAD did not run
        return self if voiced.mean() + _LOGPROB_WEIGHT * np.mean(self.logprobs) > PROBABLE else Hypothesis(self.chunk)

    @property
    def is_credible_guess(self) -> bool:
        """Whether words that the model was forced to give are worth keeping. It doubts them, so the VAD decides."""
        letters = "".join(word.letters for word in self.words)
        is_too_little = len(self.words) < max(int(self.chunk.speech_seconds), 1)  # under a word a second
        if self.truncated or is_too_little or letters == _FILLER:
            return False
        logprob = float(np.mean(self.logprobs))
        if self.chunk.has_certain_speech:
            return logprob > LEAST_GUESSED_LOGPROB
        is_voiced = bool(self.chunk.voice.max() > _STRONG_VOICE)
        return is_voiced and logprob > _UNSURE_GUESS_LOGPROB and not letters.startswith(_STOCK_OPENING)

    def note_losses(self, notices: Notices) -> None:
        if self.truncated:
            message = "words may be missing from this part: the model looped, ran on or passed over speech"
            notices.add(NoticeKind.UNREAD, message, self.chunk.start, self.chunk.end)
        for start, end in self.unread:
            message = "this seems to be speech, but it is too faint or unclear to read"
            notices.add(NoticeKind.UNREAD, message, start, end)
