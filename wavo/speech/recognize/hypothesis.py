"""What the model made of a chunk, and whether to believe it."""

from dataclasses import dataclass, field

import numpy as np

from wavo.languages import UNDETERMINED
from wavo.notices import NoticeKind, Notices
from wavo.speech.chunking.chunk import Chunk
from wavo.speech.chunking.vad import POSSIBLE, SURE
from wavo.speech.words.timed import Span, TimedWord

_LIKELY = 0.8  # for a trimmed word, of which the model is never sure
_SHRUGS_LOGPROB = -0.5  # to what it cannot make out, the model may answer a doubtful "You", with no full stop
_MODELS_VOTE = 0.3  # what a mean log-probability of -1 takes off the detector's probability


@dataclass(frozen=True)
class Hypothesis:
    chunk: Chunk
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    words: list[TimedWord] = field(default_factory=list)
    truncated: bool = False  # it looped, ran out of budget or said nothing to clear speech
    unread: list[Span] = field(default_factory=list)  # what seems to be speech, between its words
    language: str = UNDETERMINED  # of its words
    sounds_like: str | None = None  # the language of its chunk, if that is surely not the one that it was read as

    def checked_against_vad(self) -> "Hypothesis":
        """Sets the model against the voice detector: neither alone is right about music, or about a mumble."""
        voice = self.chunk.voice
        is_clear = self.chunk.has_clear_speech
        is_shrug = len(self.tokens) == 1 and self.logprobs[0] < _SHRUGS_LOGPROB and not self.chunk.is_trimmed
        if not self.tokens or (is_shrug and voice.any()):  # without the detector, the model has the last word
            return Hypothesis(self.chunk, truncated=is_clear)
        voiced = voice[voice > POSSIBLE]
        if is_clear or not len(voiced) or (self.chunk.is_trimmed and voiced.max() > _LIKELY):
            return self
        return self if voiced.mean() + _MODELS_VOTE * np.mean(self.logprobs) > SURE else Hypothesis(self.chunk)

    def note_losses(self, notices: Notices) -> None:
        if self.truncated:
            message = "words may be missing from this part: the model looped, ran on or passed over speech"
            notices.add(NoticeKind.UNREAD, message, self.chunk.start, self.chunk.end)
        for start, end in self.unread:
            notices.add(
                NoticeKind.UNREAD, "this seems to be speech, but it is too faint or unclear to read", start, end
            )
