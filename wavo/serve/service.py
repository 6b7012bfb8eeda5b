"""What all the protocols share: the models, the limits and the counts."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO

import wavo
from wavo.serve.gate import Gate
from wavo.serve.metrics import Metrics
from wavo.serve.models import Served
from wavo.serve.patience import Patience
from wavo.serve.refusal import RefusalError
from wavo.serve.settings import Limits

MOST_KEYTERMS = 2000


class Service:
    def __init__(self, models: Sequence[Served], limits: Limits) -> None:
        self.models, self.limits = models, limits
        self.metrics = Metrics()
        self.uploads = Gate(limits.requests, "uploads", self.metrics)
        self.streams = Gate(limits.live, "live streams", self.metrics)
        self._listening: weakref.WeakSet[Patience] = weakref.WeakSet()

    def live_patience(self) -> Patience:
        """For a client that need never end by itself."""
        self._listening.add(patience := Patience(self.limits.timeout))
        if self.streams.is_closed:
            patience.end_soon()
        return patience

    def stop(self) -> None:
        """Lets in nobody new. Uploads go on to their ends, and streams for a moment."""
        self.uploads.is_closed = self.streams.is_closed = True
        for patience in self._listening:
            patience.end_soon()

    def require_length(self, seconds: float) -> None:
        if seconds > self.limits.audio_seconds:
            message = f"the audio is longer than the limit of {self.limits.audio_seconds / 60:g} min"
            raise RefusalError(413, message, code="audio_too_long")

    async def transcribe(
        self,
        served: Served,
        file: BinaryIO,
        keywords: Mapping[str, Any],
        word_timestamps: bool,
        on_progress: Callable[[float, float | None], object] = lambda done, total: None,
        on_segment: Callable[[wavo.Segment], object] | None = None,
    ) -> wavo.Transcript:
        def progress(done: float, total: float | None) -> None:
            self.require_length(total or done)
            on_progress(done, total)

        require_few(keywords["keyterms"])
        with served.using(model := await served.model()):
            transcript = await model.transcribe_async(
                file, word_timestamps=word_timestamps, progress=progress, on_segment=on_segment, **keywords
            )
        self.metrics.audio_seconds.labels(served.id).inc(transcript.duration)
        return transcript


def require_few(keyterms: Sequence[object]) -> None:
    if len(keyterms) > MOST_KEYTERMS:
        raise RefusalError(400, f"there can be at most {MOST_KEYTERMS:,} key terms", param="keywords")
