"""POST /v1/audio/transcriptions and /v1/audio/translations, as in OpenAI's API."""

import asyncio
from dataclasses import asdict
from typing import Any

from starlette.responses import JSONResponse, Response

import wavo
from wavo.serve import models
from wavo.serve.live import Deltas
from wavo.serve.refusal import RefusalError, one_of
from wavo.serve.service import Service
from wavo.serve.uploads import Emit, EventStream, Form

_FORMATS = ("json", "text", "srt", "vtt", "verbose_json", "diarized_json")
_SEGMENT_FIELDS = (
    "id", "seek", "start", "end", "text", "tokens", "temperature", "avg_logprob", "compression_ratio", "no_speech_prob",
    "language",
)  # fmt: skip


async def answer(service: Service, form: Form, task: str = "transcribe") -> Response:
    file = form.file  # taken now, so that a missing file is refused before the response begins
    languages = form.texts("language") + form.texts("languages")
    # OpenAI's API has no `translate` or `task` field, but other local servers do.
    asked_task = "translate" if form.flag("translate") else form.text("task")
    task = one_of(("transcribe", "translate"), "task", asked_task or task)
    served = models.find(service.models, form.text("model"), languages, task)
    keywords = served.keywords(form.keyterms, languages, form.text("prompt"), task)
    _refuse_known_speakers(form)
    output_format = one_of(_FORMATS, "response_format", form.text("response_format") or "json")
    name = "timestamp_granularities"
    granularities = {one_of(("word", "segment"), name, each) for each in form.texts(name)} or {"segment"}

    is_diarized = output_format == "diarized_json"
    keywords["speakers"] = is_diarized

    async def stream(emit: Emit) -> None:
        deltas = Deltas(served.language)

        def on_segment(segment: wavo.Segment) -> None:
            emit({"type": "transcript.text.delta", "delta": deltas.add(segment)} if segment.text else {})

        # No word times are needed. Each report of progress sends an empty event, which is a keep-alive.
        transcript = await service.transcribe(served, file, keywords, False, lambda *_: emit({}), on_segment)
        for event in _diarized_segments(transcript) if is_diarized else ():  # speakers are known only now
            emit(event)
        emit({"type": "transcript.text.done", "text": transcript.text, **_languages_and_notices(transcript)})

    if form.flag("stream"):
        one_of(("json", "text", "diarized_json"), "with stream=true, response_format", output_format)
        return EventStream(stream)
    needs_words = output_format in ("srt", "vtt") or (output_format == "verbose_json" and "word" in granularities)
    transcript = await service.transcribe(served, file, keywords, needs_words)
    response = await asyncio.to_thread(_response, served, transcript, output_format, granularities)  # may be slow
    if transcript.notices:
        response.headers["Wavo-Notices"] = ", ".join(sorted({notice.kind for notice in transcript.notices}))
    return response


def _response(
    served: models.Served, transcript: wavo.Transcript, output_format: str, granularities: set[str]
) -> Response:
    if output_format == "text":
        return Response(transcript.text + "\n", media_type="text/plain")
    if output_format in ("srt", "vtt"):
        media_type = "text/vtt" if output_format == "vtt" else "text/plain"
        return Response(wavo.format_transcript(transcript, output_format), media_type=media_type)
    duration = round(transcript.duration, 3)
    body: dict[str, Any] = {"text": transcript.text, "usage": {"type": "duration", "seconds": duration}}
    body |= _languages_and_notices(transcript)
    if output_format == "verbose_json":
        body |= _verbose_fields(served, transcript, granularities)
    elif output_format == "diarized_json":
        body |= {"task": "transcribe", "duration": duration, "segments": _diarized_segments(transcript)}
    return JSONResponse(body)


def _diarized_segments(transcript: wavo.Transcript) -> list[dict[str, Any]]:
    spoken = [segment for segment in transcript.segments if segment.text]
    return [
        {
            "type": "transcript.text.segment",
            "id": f"seg_{index}",
            "start": segment.start,
            "end": segment.end,
            "speaker": _letters(int(segment.speaker or 1)),
            "text": segment.text,
        }
        for index, segment in enumerate(spoken)
    ]


def _letters(number: int) -> str:
    """OpenAI's name for a speaker: A for 1, B for 2, and AA after Z."""
    before, last = divmod(number - 1, 26)
    return (_letters(before) if before else "") + chr(ord("A") + last)


def _languages_and_notices(transcript: wavo.Transcript) -> dict[str, Any]:
    notices = {"notices": list(map(asdict, transcript.notices))} if transcript.notices else {}
    # These are the spoken languages. A translation's segments are all in English, so they are left out.
    others = [] if transcript.translated_from else [segment.language for segment in transcript.segments]
    codes = dict.fromkeys([transcript.translated_from or transcript.language, *others])  # the most spoken comes first
    return {"languages": [{"code": code} for code in codes], **notices}


def _verbose_fields(served: models.Served, transcript: wavo.Transcript, granularities: set[str]) -> dict[str, Any]:
    whole = transcript.to_dict()
    # OpenAI gives a language's name. English is added since a model whose file states no language has no names.
    language = {"en": "english", **served.languages}.get(transcript.language, transcript.language)
    fields = {
        "task": "translate" if transcript.translated_from else "transcribe",
        "language": language,
        "duration": whole["duration"],
    }
    if "segment" in granularities:
        fields["segments"] = [{name: segment[name] for name in _SEGMENT_FIELDS} for segment in whole["segments"]]
    if "word" in granularities:
        fields["words"] = [asdict(word) | {"word": word.word.strip()} for word in transcript.words]
    return fields


def _refuse_known_speakers(form: Form) -> None:
    """Refuses samples of known voices. Other unsupported fields are ignored, as they change no answer's meaning."""
    for name in ("known_speaker_names", "known_speaker_references"):
        if form.texts(name):
            message = "wavo cannot recognise a known speaker; diarized_json calls the speakers A, B and so on"
            raise RefusalError(400, message, param=name, code="unsupported_parameter")
