"""The public speech model, `Transcriber`."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self, Unpack

import numpy as np

from wavo.arguments import checked_callback, plain_callback
from wavo.audio.recording import Audio, Recording, is_encoded_file
from wavo.audio.samples import NO_SAMPLES, Block, checked_rate
from wavo.audio.tracks import checked_track
from wavo.backends import Device
from wavo.engine.loaded_model import LoadedModel
from wavo.engine.request import Wakeups
from wavo.engine.runners import NewRunner
from wavo.engine.runners.autoregressive import AutoregressiveRunner, Network
from wavo.engine.runners.transducer import TransducerRunner
from wavo.errors import AudioError, ModelError, UsageError
from wavo.formats.model_file import ModelFile
from wavo.graph.weights import Floats
from wavo.hub.catalog import CATALOG, DEFAULT_WHISPER
from wavo.hub.speaker_model import open_speaker_model
from wavo.languages import ENGLISH, NAMES, UNDETERMINED, LanguageChoice
from wavo.models import load_speech_model
from wavo.models.speech import SpeechModel
from wavo.nn.transducer import Transducer
from wavo.notices import Notice
from wavo.output.segment import Segment
from wavo.output.transcript import Transcript
from wavo.speech.chunking.reader import samples_of
from wavo.speech.deferred import Deferred
from wavo.speech.job import Job, Progress, RecordingEnd
from wavo.speech.live.captioner import Captioner
from wavo.speech.live.stream import Stream
from wavo.speech.options import (
    Decoding,
    Keywords,
    LiveKeywords,
    LiveOptions,
    Options,
    checked_live_options,
    checked_options,
    fitted_languages,
    prompt_tokens_of,
    require_abilities,
)
from wavo.speech.recognize.keyterms import KeyTerms
from wavo.speech.recognize.recognizer import Recognizer
from wavo.speech.speakers.voices import SpeakerModel
from wavo.tokens.tokenizer import Tokenizer

if TYPE_CHECKING:
    from wavo.speech.live.listener import Listener, OnAudio

OnError = Callable[[int, AudioError], object]
OnSegment = Callable[[int, Segment], object]
Results = Generator[Segment | RecordingEnd, None, None]
OpenFile = Callable[[], ModelFile]

_TERM_LISTS_KEPT = 4  # a long list of key terms takes most of a second to prepare


class Transcriber(LoadedModel):
    """A speech model of any family, on a device. Any number of threads may share it."""

    def __init__(
        self,
        file: ModelFile,
        device: Device,
        languages: LanguageChoice,
        threads: int | None = None,
        multilingual: OpenFile | None = None,
        speakers: OpenFile = open_speaker_model,
    ) -> None:
        """Not public: use `load`. An English model hands other speech over to the `multilingual` one, if given."""
        model = load_speech_model(file)
        self._open_model: SpeechModel | None = model
        self._own_languages = model.languages
        self._can_translate = model.can_translate
        self._name = file.short_name
        self._weights_key = file.weights_key  # a hash, so that no checkpoint is taken for another model's
        self._tokenizer = Tokenizer(file)
        self._loaded_for = fitted_languages(file.name, model, languages, hands_over=bool(multilingual))
        self._multilingual = multilingual and Deferred(
            lambda: Transcriber(multilingual(), device, LanguageChoice(), threads),
            without_it="only English can be read",
        )
        self._speaker_model = Deferred(lambda: SpeakerModel(speakers(), device, threads))
        key_terms = functools.partial(KeyTerms, self._tokenizer, is_greedy=not model.can_search)
        self._key_terms = functools.lru_cache(_TERM_LISTS_KEPT)(key_terms)
        super().__init__(file, runner_of(model), device, threads)

    @property
    def name(self) -> str:
        """The model's name in the catalog, or else its file's stem."""
        return self._name

    @property
    def language(self) -> str:
        """The ISO 639 code of the language that the model was loaded for, or of its only language; else "und"."""
        return ENGLISH if self._multilingual else self._loaded_for.only or UNDETERMINED

    @property
    def languages(self) -> dict[str, str]:
        """The English name of each language that the model knows, by its code. Empty if its file states none."""
        codes = CATALOG[DEFAULT_WHISPER].languages if self._may_hand_over else self._own_languages
        return {code: NAMES.get(code, code) for code in codes}

    @property
    def tasks(self) -> tuple[str, ...]:
        """The values that `task` may have."""
        return ("transcribe", "translate") if self._can_translate or self._may_hand_over else ("transcribe",)

    @property
    def _may_hand_over(self) -> bool:
        return bool(self._multilingual and not self._multilingual.has_failed)

    @property
    def _model(self) -> SpeechModel:
        if not (model := self._open_model):
            raise UsageError("the model is closed")
        return model

    def close(self) -> None:
        self._open_model = None  # its weights keep the file mapped, and Windows then lets nobody delete or replace that
        super().close()
        self._speaker_model.close()
        if self._multilingual:
            self._multilingual.close()

    def transcribe(
        self, audio: Audio, /, *, progress: Progress | None = None, **keywords: Unpack[Keywords]
    ) -> Transcript:
        """Transcribes a path, a binary file or its bytes, an array of samples or an iterator of them, of any length.

        sample_rate: of samples, 16000 by default; a file states its own.
        channel, track: the one to read, counted from 1. By default channels are mixed.
        split_channels: transcribes each channel as a speaker of its own.
        speakers: True tells them apart by their voices, and a number says how many there are.
        start, end: the part to read, in seconds or as "MM:SS". Times stay those of the whole recording.
        vad: False keeps what is not speech.
        single_pass: runs the bare model over the whole input, with no splitting, levelling or retry.
        word_timestamps: fills in each segment's `words`.
        beam_size: the number of beams in the search; 4 by default, and 1 is greedy. Parakeet is always greedy.
        keyterms, keyterm_boost: names and phrases to listen for, and how strongly they are favoured.
        language: the one spoken, by its code or its name in English; or several to choose from; or "auto" for any.
        task, prompt: for Whisper, "translate" gives English; a prompt is text whose style and spellings it follows.
        checkpoints: a folder that keeps the work on a long file until it is done, for a later call to go on from.
        """
        job = self._job(self._options(keywords), plain_callback("progress", progress))
        ((_, transcript),) = self._transcripts(job, [audio])
        return transcript

    async def transcribe_async(
        self,
        audio: Audio,
        /,
        *,
        progress: Progress | None = None,
        on_segment: Callable[[Segment], object] | None = None,
        **keywords: Unpack[Keywords],
    ) -> Transcript:
        """As `transcribe`, without holding up the event loop. Cancelling the task stops the work.

        `on_segment` gets each segment as soon as it is done. Like `progress`, it is called on the loop, and is
        awaited if it is an `async def`.
        """
        from wavo.speech.awaiting import OnLoop, run_job  # asyncio is slow to import

        def new_job(on_loop: OnLoop) -> Job:
            return self._job(options, functools.partial(on_loop, progress) if progress else None, bool(on_segment))

        def work(job: Job, on_loop: OnLoop) -> Transcript:
            forward = (lambda index, segment: on_loop(on_segment, segment)) if on_segment else None
            ((_, transcript),) = self._transcripts(job, [audio], on_segment=forward)
            return transcript

        progress = checked_callback("progress", progress)
        on_segment = checked_callback("on_segment", on_segment)
        options = self._options(keywords)
        return await run_job(new_job, work)

    def iter_segments(
        self, audio: Audio, /, *, progress: Progress | None = None, **keywords: Unpack[Keywords]
    ) -> SegmentIterator:
        """As `transcribe`, but lazily: each segment comes as soon as it is done; with `speakers`, at the end."""
        options = self._options(keywords)
        results = self._job(options, plain_callback("progress", progress), is_watched=True).run([audio])
        return SegmentIterator(_only_labelled(results) if options.finds_speakers else results)

    def iter_transcripts(
        self,
        audios: Iterable[Audio],
        /,
        *,
        progress: Progress | None = None,
        on_error: OnError | None = None,
        on_segment: OnSegment | None = None,
        **keywords: Unpack[Keywords],
    ) -> Iterator[tuple[int, Transcript]]:
        """Yields each recording's index and transcript as it finishes. Different recordings share a batch.

        `audios` is read on another thread, so that a slow iterable holds back no result.
        `progress` is about the recording that will finish next, and `on_segment` gets an index and each segment early.
        A recording that cannot be read raises an error. If `on_error` is given, it gets the index and the error
        instead, and the transcript holds what came before the fault.
        """
        _require_many(audios)
        options = self._options(keywords)
        on_error = plain_callback("on_error", on_error)
        on_segment = plain_callback("on_segment", on_segment)
        job = self._job(options, plain_callback("progress", progress), is_watched=on_segment is not None)
        return self._transcripts(job, audios, on_error, on_segment, may_be_slow=not isinstance(audios, Sequence))

    def transcribe_many(
        self,
        audios: Iterable[Audio],
        /,
        *,
        progress: Progress | None = None,
        on_error: OnError | None = None,
        **keywords: Unpack[Keywords],
    ) -> list[Transcript]:
        """As `iter_transcripts`, but returns a list. `progress` counts the seconds of all recordings together."""
        _require_many(audios)
        progress = plain_callback("progress", progress)
        on_error = plain_callback("on_error", on_error)
        transcripts: list[Transcript] = []
        seconds_before = 0.0
        options = self._options(keywords)
        job = self._job(options, (lambda done, total: progress(seconds_before + done, None)) if progress else None)
        for _, transcript in self._transcripts(job, audios, on_error):
            transcripts.append(transcript)
            seconds_before += max(transcript.duration - options.start, 0.0)
        return transcripts

    def iter_samples(self, audio: Audio, /, **keywords: Unpack[Keywords]) -> Iterator[Floats]:
        """Yields what `transcribe` would hear with these keywords, in blocks of mono float32 at 16 kHz.

        All that is not read is silence, so a sample's place is its time in the transcript. Split channels are mixed.
        """
        return samples_of(audio, self._options(keywords))

    def stream(self, *, sample_rate: int = 16000, **keywords: Unpack[LiveKeywords]) -> Stream:
        """Starts live transcription of audio that the caller feeds.

        channel, keyterms, keyterm_boost, language, task, prompt: as for `transcribe`.
        partials: False gives only finals.
        pause: the seconds of quiet that end a phrase.
        beam_size: for finals; 1, or 4 if there are key terms.
        """
        return self._stream(self._live_options(keywords), Block(NO_SAMPLES, checked_rate(sample_rate)), start=0.0)

    def listen(
        self,
        *,
        mic: str | int | None = None,
        audio: Audio | None = None,
        sample_rate: int = 16000,
        raw: bool = False,
        track: int | None = None,
        save: str | os.PathLike[str] | None = None,
        output: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
        on_audio: OnAudio | None = None,
        **keywords: Unpack[LiveKeywords],
    ) -> Listener:
        """Yields a stream's events from a microphone, or from `audio` as it can be read, until stopped.

        With `raw`, headerless audio is read as 16-bit mono PCM at `sample_rate`. `save` keeps the audio, `output` the
        transcript, in files that are whole at every moment. `on_audio` gets each block's samples and their rate.
        """
        from wavo.audio.live import Playback
        from wavo.audio.microphone import Microphone
        from wavo.speech.live.listener import Listener, outlets_for

        rate = checked_rate(sample_rate)
        options = self._live_options(keywords)
        on_audio = plain_callback("on_audio", on_audio)
        self._scheduler.require_open()
        if mic is not None and audio is not None:
            raise UsageError("listen takes a microphone or audio, not both")
        spoken = options.decoding.languages.codes
        recording = functools.partial(Recording, raw=raw, track=checked_track(track), languages=spoken)
        return Listener(
            lambda: Microphone(mic, options.channel) if audio is None else Playback(recording(audio, rate)),
            functools.partial(self._stream, options),
            outlets_for(audio, options.decoding, save=save, output=output, overwrite=overwrite, on_audio=on_audio),
        )

    def _options(self, keywords: Keywords) -> Options:
        options = checked_options(keywords)
        return replace(options, decoding=self._fitted(options.decoding))

    def _live_options(self, keywords: LiveKeywords) -> LiveOptions:
        options = checked_live_options(keywords)
        return replace(options, decoding=self._fitted(options.decoding))

    def _fitted(self, decoding: Decoding) -> Decoding:
        """Resolves the languages, by default to those that the model was loaded for. Refuses what it cannot do."""
        choice = decoding.languages if decoding.languages.codes else self._loaded_for
        if not self._multilingual:
            require_abilities(self._name, self._model, decoding)
        return replace(decoding, languages=fitted_languages(self._name, self._model, choice, bool(self._multilingual)))

    def _stream(self, options: LiveOptions, like: Block, start: float) -> Stream:  # for audio in the format of `like`
        self._scheduler.require_open()
        recognizer = self._recognizer(options.decoding, Wakeups(), is_live=True)
        return Stream(Captioner(recognizer, options, like, start), recognizer.scheduler)

    def _job(self, options: Options, progress: Progress | None, is_watched: bool = False) -> Job:
        speaker_model = self._speaker_model.get() if options.finds_speakers else None
        return Job(self._recognizer(options.decoding, Wakeups()), speaker_model, options, progress, is_watched)

    def _recognizer(self, decoding: Decoding, wakeups: Wakeups, is_live: bool = False) -> Recognizer:
        """This model's recognizer, or the multilingual model's if the options leave nothing to this one."""
        multilingual = self._multilingual
        if multilingual and _needs_whisper(decoding):
            return multilingual.get()._recognizer(decoding, wakeups, is_live)

        @functools.cache
        def key_terms(follows_space: bool) -> KeyTerms | None:  # whether the language has a space before each word
            terms = decoding.keyterms
            return self._key_terms(terms, decoding.keyterm_boost, follows_space) if terms else None

        @functools.cache
        def for_other_languages() -> Recognizer | None:
            try:
                return multilingual.get()._recognizer(decoding, wakeups, is_live) if multilingual else None
            except ModelError:  # a notice will say where the text may be invented
                return None

        recognizer = Recognizer(
            model=self._model,
            weights_key=self._weights_key,
            scheduler=self._scheduler,
            tokenizer=self._tokenizer,
            decoding=decoding,
            prompt_tokens=prompt_tokens_of(self._model, self._tokenizer, decoding.prompt),
            key_terms=key_terms,
            multilingual=for_other_languages if multilingual and not decoding.languages.only else None,
            is_live=is_live,
            wakeups=wakeups,
        )
        recognizer.terms(decoding.languages.only or UNDETERMINED)  # prepares them now, not while somebody speaks
        return recognizer

    def _transcripts(
        self,
        job: Job,
        audios: Iterable[Audio],
        on_error: OnError | None = None,
        on_segment: OnSegment | None = None,
        may_be_slow: bool = False,
    ) -> Iterator[tuple[int, Transcript]]:
        described = job.options.described()
        index = 0
        segments: list[Segment] = []
        with contextlib.closing(job.run(audios, may_be_slow)) as results:
            for result in results:
                if isinstance(result, Segment):
                    segments.append(result)
                    if on_segment:
                        on_segment(index, result)
                    continue
                if result.error:
                    if not on_error:
                        raise result.error
                    on_error(index, result.error)
                transcript = Transcript(
                    segments=segments if result.labelled is None else result.labelled,
                    duration=result.duration,
                    # Left undetermined, it becomes the language in which the segments last longest.
                    language=UNDETERMINED if segments else result.language,
                    notices=result.notices,
                    source=result.source,
                    partial=bool(result.error),
                    translated_from=result.translated_from,
                    model=self._readers_of(segments, job.options.decoding),
                    options=described,
                )
                yield index, transcript
                index += 1
                segments = []

    def _readers_of(self, segments: list[Segment], decoding: Decoding) -> str:
        """The names of the models that have read these segments."""
        if not (self._multilingual and self._may_hand_over):
            return self._name
        are_handed_over = {
            _needs_whisper(decoding) or segment.language not in (ENGLISH, UNDETERMINED) for segment in segments
        }
        names = (self._multilingual.get().name if is_other else self._name for is_other in sorted(are_handed_over))
        return ", ".join(names) or self._name


def _needs_whisper(decoding: Decoding) -> bool:
    """Whether the options leave nothing to a model that reads only English."""
    return bool(decoding.translates or decoding.prompt or ENGLISH not in decoding.languages.codes)


def runner_of(model: SpeechModel) -> NewRunner:
    if isinstance(model.decoder, Transducer):
        return functools.partial(TransducerRunner, model.encoder, model.decoder)
    return functools.partial(AutoregressiveRunner, Network(model.decoder, model.end_tokens, model.encoder))


def _only_labelled(results: Results) -> Results:
    """Passes over the early segments, which have no speakers."""
    with contextlib.closing(results):
        for result in results:
            if isinstance(result, RecordingEnd):
                yield from result.labelled or ()
                yield result


def _require_many(audios: object) -> None:
    is_one = isinstance(audios, str | os.PathLike) or is_encoded_file(audios) or hasattr(audios, "read")
    if is_one or not isinstance(audios, Iterable) or (isinstance(audios, np.ndarray) and audios.ndim < 2):
        raise UsageError("a list of recordings is needed; for one, use transcribe")


class SegmentIterator:
    """A recording's segments, as `Transcriber.iter_segments` gives them. Dropping it stops the work."""

    def __init__(self, results: Results) -> None:
        self.notices: list[Notice] = []  # complete once the segments have ended
        self._results = results

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Segment:
        for result in self._results:
            if isinstance(result, Segment):
                return result
            self.notices = result.notices
            if result.error:
                self.close()
                raise result.error
        raise StopIteration

    def close(self) -> None:
        """Stops the work."""
        self._results.close()
