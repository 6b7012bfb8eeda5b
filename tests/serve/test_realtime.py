"""The Realtime API, through OpenAI's SDK."""

import json
import os
import sys

import numpy as np
import pytest
import websockets
from conftest import SAMPLE, WORDS, words_of
from networks import machine
from recordings import encoded
from servers import COMPLETED, DELTA, append, connect, events_so_far, events_until, pcm16
from websockets.sync.client import connect as connect_bare

QUIET = np.zeros(24000, np.float32)  # 1.5 s


@pytest.fixture(scope="module")
def two_turns(speech, first_sentence):
    return np.concatenate([QUIET, first_sentence, QUIET, speech[len(first_sentence) :], QUIET])


def of_type(events, kind):
    return [event for event in events if event.type == kind]


def transcripts(events):
    """Each is checked against its deltas."""
    completed = of_type(events, COMPLETED)
    for event in completed:
        assert (
            "".join(each.delta for each in of_type(events, DELTA) if each.item_id == event.item_id) == event.transcript
        )
    return [words_of(event.transcript) for event in completed]


@pytest.mark.parametrize("size", [961, 1 << 20], ids=["messages that split samples", "one message"])
def test_the_server_finds_the_turns(server, two_turns, size):
    with connect(server) as connection:
        append(connection, pcm16(two_turns, 24000), size)
        events = events_so_far(connection)
    assert transcripts(events) == [WORDS[:12], WORDS[12:]]
    turn = ["speech_started", "speech_stopped", "committed", "added", "done", "delta", "completed"]
    assert [event.type.rpartition(".")[2] for event in events] == 2 * turn
    first, second = of_type(events, "input_audio_buffer.committed")
    assert (first.previous_item_id, second.previous_item_id) == (None, first.item_id)
    assert len({event.event_id for event in events}) == len(events)
    starts = [event.audio_start_ms for event in of_type(events, "input_audio_buffer.speech_started")]
    ends = [event.audio_end_ms for event in of_type(events, "input_audio_buffer.speech_stopped")]
    assert 900 < starts[0] < 1600 and 5000 < ends[0] < 6000 < starts[1] < 7000 < ends[1]


def test_speech_is_announced_before_it_ends(server, first_sentence):
    with connect(server) as connection:
        append(connection, pcm16(first_sentence[:16000], 24000))
        assert [event.type for event in events_so_far(connection)] == ["input_audio_buffer.speech_started"]


def test_a_longer_silence_keeps_one_turn(server, two_turns):
    with connect(server, turn_detection={"type": "server_vad", "silence_duration_ms": 2500}) as connection:
        append(connection, pcm16(np.concatenate([two_turns, QUIET]), 24000))
        assert transcripts(events_so_far(connection)) == [WORDS]


def test_a_long_turn_has_deltas_before_its_end(server, reading):
    with connect(server, turn_detection={"type": "server_vad", "silence_duration_ms": 2000}) as connection:
        append(connection, pcm16(reading, 24000))
        early = events_so_far(connection)
        assert of_type(early, DELTA) and not of_type(early, "input_audio_buffer.speech_stopped")
        connection.input_audio_buffer.commit()
        (words,) = transcripts(early + events_so_far(connection))
    assert words[:6] == ["it", "was", "the", "best", "of", "times"] and words[-2:] == ["comparison", "only"]


def test_manual_commits_and_clearing(server, two_turns, first_sentence):
    with connect(server, turn_detection=None) as connection:
        append(connection, pcm16(two_turns, 24000))
        early = events_so_far(connection)
        assert {event.type for event in early} == {DELTA}
        connection.input_audio_buffer.commit()
        assert transcripts(early + events_so_far(connection)) == [WORDS]

        append(connection, pcm16(two_turns[100_000:130_000], 24000))
        connection.input_audio_buffer.clear()
        connection.input_audio_buffer.commit()
        cleared, error = events_so_far(connection)
        assert (cleared.type, error.error.code) == ("input_audio_buffer.cleared", "input_audio_buffer_commit_empty")

        for samples in (first_sentence, QUIET):
            append(connection, pcm16(samples, 24000))
            connection.input_audio_buffer.commit()
        events = events_so_far(connection)
        assert transcripts(events) == [WORDS[:12], []]
        assert [event.usage.seconds for event in of_type(events, COMPLETED)] == [3.7, 1.5]


@pytest.mark.parametrize(("kind", "law"), [("audio/pcmu", "mulaw"), ("audio/pcma", "alaw")])
def test_g711(server, first_sentence, kind, law):
    with connect(server, format={"type": kind}, turn_detection=None) as connection:
        append(connection, encoded(law, f"pcm_{law}", first_sentence, rate=8000), 160)
        connection.input_audio_buffer.commit()
        assert transcripts(events_until(connection, COMPLETED)) == [WORDS[:12]]


def test_new_settings_lose_nothing_that_was_said(server, speech, first_sentence):
    with connect(server, turn_detection=None) as connection:
        append(connection, pcm16(first_sentence, 24000))
        changes = {"format": {"type": "audio/pcm", "rate": 16000}, "transcription": {"keywords": ["WarmCoat"]}}
        connection.session.update(session={"type": "transcription", "audio": {"input": changes}})
        early = events_until(connection, DELTA)
        assert connection.recv().session.audio.input.format.rate == 16000  # which the SDK's types do not allow
        append(connection, pcm16(speech[len(first_sentence) :]))
        connection.input_audio_buffer.commit()
        assert transcripts(early + events_until(connection, COMPLETED)) == [[*WORDS[:15], "warmcoat", *WORDS[17:]]]


@pytest.mark.parametrize("seconds", [1.0, 1.5, 2.0])
def test_new_key_terms_wait_for_the_end_of_the_phrase(server, speech, first_sentence, seconds):
    data, cut = pcm16(np.insert(speech, len(first_sentence), np.zeros(24000)), 24000), round(48000 * seconds)
    with connect(server, turn_detection=None) as connection:
        append(connection, data[:cut])
        connection.send(update(transcription={"keywords": ["WarmCoat"]}))
        append(connection, data[cut:])
        connection.input_audio_buffer.commit()
        assert transcripts(events_until(connection, COMPLETED)) == [[*WORDS[:15], "warmcoat", *WORDS[17:]]]


def update(**audio_input):
    return {"type": "session.update", "session": {"audio": {"input": audio_input}}}


def test_a_mistake_costs_only_its_event(server, first_sentence):
    mistakes = [
        {"type": "response.create"},
        {"type": ["session.update"]},
        {"type": "input_audio_buffer.append"},
        *({"type": "input_audio_buffer.append", "audio": audio} for audio in (5, "é", "not base64", None)),
        {"type": "session.update", "session": "x"},
        {"type": "session.update", "session": {"type": "realtime"}},
        update(format="pcm16"),
        update(format={"type": "audio/opus"}),
        update(format={"type": "audio/pcm", "rate": 0}),
        update(transcription={"model": "/etc/passwd"}),
        update(transcription={"language": "de"}),
        update(transcription={"keywords": [1]}),
        update(transcription={"keywords": ["\ud800 x"]}),
        update(turn_detection={"type": "server_vad", "silence_duration_ms": 10**400}),
    ]
    data = pcm16(first_sentence, 24000)
    with connect(server, turn_detection=None) as connection:
        append(connection, data[:50_000])
        for number, mistake in enumerate(mistakes):
            connection.send_raw(json.dumps(mistake | {"event_id": str(number)}))
            (event,) = events_until(connection, "error")
            assert (event.error.event_id, event.error.type) == (str(number), "invalid_request_error")
        for message in ("{", "[]", "[" * 100_000, b"\0\1"):
            connection.send_raw(message)
            assert connection.recv().error.code == "invalid_json"
        append(connection, data[50_000:])
        connection.input_audio_buffer.commit()
        assert transcripts(events_until(connection, COMPLETED)) == [WORDS[:12]]


def test_an_unknown_model_is_a_404(server):
    with pytest.raises(websockets.InvalidStatus) as refusal:
        connect_bare(f"ws://127.0.0.1:{server.port}/v1/realtime?model=other")
    assert json.loads(refusal.value.response.body)["error"]["code"] == "model_not_found"
    assert refusal.value.response.status_code == 404


def test_the_betas_flat_fields_are_obeyed_and_an_unknown_one_is_refused(server, first_sentence):
    with connect(server, transcription={"prompt": "a"}) as connection:
        flat = {
            "input_audio_format": "g711_ulaw",
            "turn_detection": None,
            "input_audio_transcription": {"keywords": ["Old Station"]},
        }
        connection.send({"type": "session.update", "session": flat})
        assert events_until(connection, "session.updated")[-1].session.audio.input.turn_detection is None
        append(connection, encoded("mulaw", "pcm_mulaw", first_sentence, rate=8000))
        connection.input_audio_buffer.commit()
        assert "waiting at the Old Station" in events_until(connection, COMPLETED)[-1].transcript
        connection.send({"type": "session.update", "session": {"audio": {"input": {"format": {"channels": 2}}}}})
        assert "channels" in connection.recv().error.message


def test_the_live_model_leaves_turns_to_the_client(server, two_turns):
    with connect(server, transcription={"model": "gpt-live-transcribe"}) as connection:
        append(connection, pcm16(two_turns, 24000))
        assert {event.type for event in events_so_far(connection)} == {DELTA}


@pytest.mark.parametrize("seconds", [1.6, 1.7, 1.8, 1.9])
def test_an_update_as_speech_begins_loses_no_word(server, two_turns, seconds):
    audio, cut = pcm16(two_turns, 24000), 2 * round(24000 * seconds)
    with connect(server) as connection:
        append(connection, audio[:cut])
        connection.session.update(session={"audio": {"input": {"transcription": {"keywords": ["APAC"]}}}})
        events = events_until(connection, "session.updated")
        append(connection, audio[cut:])
        assert transcripts(events + events_so_far(connection)) == [WORDS[:12], WORDS[12:]]


@pytest.mark.slow
def test_livekits_plugin_outlasts_a_muted_caller(tiny_path):
    """In a network of its own, with its telemetry off."""
    script = """if True:
        import asyncio, logging, sys, aiohttp, soundfile
        from livekit import rtc
        from livekit.agents import stt
        from livekit.plugins import openai
        from benchmarks.server import running_server

        logging.disable()  # it logs a traceback as it connects again

        async def call(url):
            samples = soundfile.read(sys.argv[2], dtype="int16", frames=59200)[0].tobytes() + bytes(48000)
            async with aiohttp.ClientSession() as session:
                plugin = openai.STT(base_url=f"{url}/v1", api_key="unused", use_realtime=True, model="tiny")
                plugin._session = session  # outside an agent, it has none
                stream = plugin.stream()
                for muted in (0, 3, 8):  # longer than --timeout, and then than --max-idle-minutes too
                    await asyncio.sleep(muted)
                    stream.push_frame(rtc.AudioFrame(samples, 16000, 1, len(samples) // 2))
                    while (event := await anext(stream)).type != stt.SpeechEventType.FINAL_TRANSCRIPT:
                        pass
                    print(event.alternatives[0].text)
                await stream.aclose()

        with running_server("-m", sys.argv[1], "--timeout", 1, "--max-idle-minutes", 0.06) as server:
            asyncio.run(call(server.url))
    """
    with machine() as alone:
        done = alone.run(
            sys.executable, "-c", script, tiny_path, SAMPLE, env=os.environ | {"OTEL_SDK_DISABLED": "true"}, timeout=120
        )
        assert words_of(done.stdout) == WORDS[:12] * 3 and alone.attempts_to_leave() == 0
