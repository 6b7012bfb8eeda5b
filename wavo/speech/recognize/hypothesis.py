"""The model's transcription of one chunk, and its check against voice activity detection (VAD)."""

from dataclasses import dataclass, field

import numpy as np

from wavo.languages import UNDETERMINED
from wavo.notices import NoticeKind, Notices
from wavo.speech.chunking.chunk import Chunk
from wavo.speech.chunking.vad import POSSIBLE, SURE
from wavo.speech.words.timed import Span, TimedWord

_LIKELY = 0.8  # a VAD probability that is enough for a trimmed word, of which the model is never sure
_FILLER_LOGPROB = -0.5  # for unclear audio, the model may write one unlikely token, such as "You"
_LOGPROB_WEIGHT = 0.3  # what a mean log-probability of -1 takes off the VAD probability


@dataclass(frozen=True)
class Hypothesis:
    chunk: Chunk
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    words: list[TimedWord] = field(default_factory=list)
    truncated: bool = False  # it looped, ran out of budget or gave no words for clear speech
    unread: list[Span] = field(default_factory=list)  # what seems to be speech between its words, but gave none
    language: str = UNDETERMINED  # of its words
    sounds_like: str | None = None  # the chunk's language, if surely not the one that it was decoded in

    def checked_against_vad(self) -> "Hypothesis":
        """Returns this hypothesis, or an empty one if the model's and the VAD's confidence together are too low.

        Neither alone is right about music, or about a mumble.
        """
        voice = self.chunk.voice
        is_clear = self.chunk.has_clear_speech
        is_filler = len(self.tokens) == 1 and self.logprobs[0] < _FILLER_LOGPROB and not self.chunk.is_trimmed
        if not self.tokens or (is_filler and voice.any()):  # without VAD, a filler is kept
            return Hypothesis(self.chunk, truncated=is_clear)
        voiced = voice[voice > POSSIBLE]
        if is_clear or not len(voiced) or (self.chunk.is_trimmed and voiced.max() > _LIKELY):
            return self
        return self if voiced.mean() + _LOGPROB_WEIGHT * np.mean(self.logprobs) > SURE else Hypothesis(self.chunk)

    def note_losses(self, notices: Notices) -> None:
        if self.truncated:
            message = "words may be missing from this part: the model looped, ran on or passed over speech"
            notices.add(NoticeKind.UNREAD, message, self.chunk.start, self.chunk.end)
        for start, end in self.unread:
            message = "this seems to be speech, but it is too faint or unclear to read"
            notices.add(NoticeKind.UNREAD, message, start, end)
