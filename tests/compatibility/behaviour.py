"""What a stored model does, seen through the public API that every version has.

The version that stored a model recorded this in expected.json, and today's code must give it again.
"""

import warnings

import soundfile

import wavo


def of_text_model(source):
    with wavo.LanguageModel.load(source, "cpu") as model:
        prompt = model.tokenize("on the café")
        reply = model.chat([{"role": "user", "content": "name the river"}], 6)
        logits = [round(value, 4) for value in model.logits(prompt)[::10].tolist()]
    return {"prompt": prompt, "tokens": reply.tokens, "text": reply.text, "logits": logits}


def of_speech_model(source, recording):
    load = getattr(wavo, "load", wavo.Moonshine.load)
    # Random weights never end their text, and wavo warns of that.
    with load(source, "cpu") as model, warnings.catch_warnings(action="ignore"):
        (segment,) = model.transcribe(soundfile.read(recording, frames=16000)[0], single_pass=True).segments
        heard = {"tokens": segment.tokens, "text": segment.text, "avg_logprob": round(segment.avg_logprob, 4)}
        return {"language": model.language} | heard


def of_model(source, recording):
    is_speech = "moonshine" in source or "whisper" in source
    return of_speech_model(source, recording) if is_speech else of_text_model(source)
