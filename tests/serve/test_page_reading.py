"""The page, in Chromium: from a file or the microphone to text, sound and downloads."""

import base64
import json
import shutil

import httpx2
import numpy as np
import pytest
import soundfile
from conftest import SAMPLE, WORDS, shared, whisper_path, words_of
from pages import choose, download, finished, is_paused, press, saved_text, shown, sound_after_clicking, visiting
from playwright.sync_api import expect
from recordings import FORMATS, encoded, written
from servers import serving, until_idle

import wavo

pytest_plugins = ["pages"]
pytestmark = pytest.mark.slow
AUDIO = SAMPLE.read_bytes()


def drop(page, data, name="talk.wav"):
    script = """([name, bytes]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([Uint8Array.fromBase64(bytes)], name));
        return transfer;
    }"""
    page.dispatch_event(
        "h1", "drop", {"dataTransfer": page.evaluate_handle(script, [name, base64.b64encode(data).decode()])}
    )
    return page.get_by_role("article").first


def test_drop_and_download(page, tiny):
    card, expected = finished(drop(page, AUDIO)), tiny.transcribe(SAMPLE, word_timestamps=True)
    assert shown(card) == WORDS
    expect(page.locator("#purpose")).to_contain_text("tiny: Fast")
    for label, extension in {"Text": "txt", "SRT": "srt", "VTT": "vtt", "TSV": "tsv"}.items():
        saved = download(card, label)
        assert saved.suggested_filename == f"talk.{extension}"
        assert saved.path().read_text("utf-8") == wavo.format_transcript(expected, extension)
    assert json.loads(saved_text(card, "JSON")) == expected.to_dict() | {"source": "talk.wav"}
    assert saved_text(card, "Markdown").startswith("# talk\n\n[0:00] The morning")
    assert download(card, "Word").path().read_bytes().startswith(b"PK")


@pytest.mark.parametrize("kind", ["bare vbr mp3", "wma", "second track", "ulaw"])
def test_a_click_plays_the_word_that_was_read(page, tiny, speech, reading, kind):
    name = "talk.ulaw" if kind == "ulaw" else "talk"
    late = np.concatenate(
        [np.zeros(60 * 16000, np.float32), reading[:160000], speech, np.zeros(30 * 16000, np.float32)]
    )
    if kind == "second track":  # the first is the default, but is not in the model's language
        data = encoded("matroska", "flac", reading, speech, rate=16000, languages=["deu", "eng"], video=2)
    else:
        data = encoded("mulaw", "pcm_mulaw", speech, rate=8000) if kind == "ulaw" else FORMATS[kind](late)
    card = finished(choose(page, data, name))
    sound = sound_after_clicking(card.get_by_text("Please", exact=True))
    assert words_of(tiny.transcribe(sound).text)[:4] == ["please", "bring", "a", "warm"]


def test_one_card_plays_at_a_time_and_two_of_one_file_differ(page):
    first = finished(choose(page, AUDIO))
    page.get_by_label("Key terms").fill("APAC")
    press(first, "Transcribe again")
    second = finished(page.get_by_role("article", name="talk.wav (2)"))
    expect(second.locator(".details")).to_contain_text("1 key term")
    expect(second.get_by_role("heading")).to_be_in_viewport()
    for card in (first, second):
        card.get_by_text("morning").click()
    page.wait_for_timeout(100)
    assert is_paused(first) and not is_paused(second)


def test_text_arrives_while_it_is_read_and_stopping_keeps_it(page, server, reading, tmp_path):
    soundfile.write(tmp_path / "talk.wav", np.tile(reading, 30), 16000)
    page.set_input_files("#file", tmp_path / "talk.wav")  # by its path, since Playwright copies bytes slowly
    card = page.get_by_role("article")
    expect(card.locator(".words").nth(10)).to_be_attached()
    seen = shown(card)
    card.get_by_role("button", name="Stop").dblclick()
    expect(card.get_by_role("status").first).to_contain_text("unfinished")
    saved = download(card, "JSON")
    result = wavo.read_transcript(saved.path())
    assert saved.suggested_filename == "talk.partial.json" and result.partial
    assert words_of(result.text)[: len(seen)] == seen and words_of(result.text) == shown(card)
    until_idle(server)
    assert server.metric("wavo_requests_total", protocol="page", outcome="cancelled") == 1


@pytest.mark.parametrize(
    "typed", ['- APAC\n"WarmCoat", ', "['APAC', 'WarmCoat']", "1. a\n2. **WarmCoat**", "APAC, WarmCoat."]
)
def test_key_terms(page, typed):
    page.get_by_label("Key terms").fill(typed)
    expect(finished(choose(page, AUDIO))).to_contain_text("WarmCoat,")


def test_notices_offer_what_the_page_can_do(page, speech, reading):
    is_first = np.arange(len(speech)) < 59_200
    card = finished(choose(page, written(np.stack([speech * is_first, speech * ~is_first], axis=1), "WAV")))
    press(card, "Read each channel as a speaker")
    assert saved_text(finished(page.get_by_role("article", name="(2)"))).splitlines()[1].startswith("Speaker 2: Please")
    card = finished(choose(page, encoded("matroska", "flac", reading[:48000], speech, rate=16000), "film.mkv"))
    press(card, "Read track 2")
    assert shown(finished(page.get_by_role("article", name="film.mkv (2)"))) == WORDS
    assert "--" not in page.locator("main").text_content()


def test_another_language_by_choice_and_by_a_notice(browser, tiny_path):
    spanish = shared("faults/two-spanish-sentences.flac").read_bytes()
    with serving("-m", tiny_path, "-m", whisper_path("base")) as server, visiting(browser, server) as page:
        press(finished(choose(page, spanish)), "Read it with whisper-base")
        expect(page.get_by_role("article", name="(2)")).to_contain_text("cantidad de gente")
        page.get_by_label("Model").select_option("whisper-base")
        page.get_by_label("Language").select_option("Spanish")
        page.get_by_label("Translate").check()
        expect(choose(page, spanish)).to_contain_text("people")


def test_doubts_damage_and_errors_are_shown(page, tiny, reading):
    noisy = reading + np.random.default_rng(0).normal(0, reading.std(), len(reading)).astype(np.float32)
    cut = written(noisy, "FLAC")[:300_000]
    with pytest.warns(wavo.WavoWarning):
        expected = tiny.transcribe(cut, word_timestamps=True)
    card = finished(choose(page, cut, "cut.flac"))
    doubtful = [word.word.strip() for word in expected.words if word.probability < 0.5]
    assert card.locator(".words .doubtful").all_text_contents() == doubtful != []
    expect(card.get_by_label("Notices")).to_contain_text(expected.notices[-1].message[1:])
    page.mouse.wheel(0, 9999)
    problem = drop(page, b"minutes", "notes").get_by_role("alert")
    expect(problem).to_contain_text("not audio or video")
    expect(problem).to_be_in_viewport()


def test_live_captions_stay_in_view(browser, server, tiny):
    with visiting(browser, server, viewport={"width": 320, "height": 300}) as page:
        press(page, "Use the microphone")
        card = page.get_by_role("article")
        expect(card.locator(".partial")).to_contain_text("Please")
        expect(card.locator(".partial")).to_be_in_viewport()
        expect(card.locator(".words").last).to_contain_text("water")
        press(card, "Stop")
        assert "Listening" not in card.text_content() and shown(finished(card)) == WORDS
        page.reload()
        assert words_of(tiny.transcribe(download(finished(card), "Audio").path()).text) == WORDS


def test_a_refused_microphone_and_a_silent_one(launch, server):
    with visiting(launch(), server) as page:
        press(page, "Use the microphone")
        expect(page.get_by_role("alert")).to_contain_text("The microphone was refused")
        expect(page.get_by_role("alert")).to_be_in_viewport()
        expect(page.get_by_role("button", name="Use the microphone")).to_be_enabled()
    with visiting(launch(np.zeros(16000)), server) as page:
        press(page, "Use the microphone")
        expect(page.get_by_role("alert")).to_contain_text("only silence")
        press(page, "Stop")
        expect(page.get_by_role("status").first).to_contain_text("No speech")


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def test_a_key_that_changes_and_a_server_that_dies(browser, tiny_path, tmp_path):
    shutil.copy(tiny_path, tmp_path / "other.gguf")
    arguments = "-m", tiny_path, "-m", tmp_path / "other.gguf", "--api-key", "s3(r)et/="
    with serving(*arguments) as server, visiting(browser, server) as page:
        first = drop(page, AUDIO)  # before it is unlocked
        unlock(page, "wrong")
        expect(page.get_by_role("alert")).to_contain_text("That is not the key")
        unlock(page, "s3(r)et/=")
        assert shown(finished(first)) == WORDS
        page.get_by_label("Model").select_option("other")
        card = finished(choose(page, AUDIO))
        metrics = httpx2.get(f"{server.url}/metrics", headers={"Authorization": "Bearer s3(r)et/="}).text
        assert 'model="other"' in metrics

        press(page, "Use the microphone")
        live = page.get_by_role("article", name="Microphone")
        expect(live.locator(".words").first).to_contain_text("morning")
        server.process.kill()
        expect(live.get_by_role("alert")).to_contain_text("cannot be reached")
        page.wait_for_timeout(3000)
        press(live, "Stop")
        assert "Listening" not in live.text_content() and soundfile.info(download(live, "Audio").path()).duration > 7
        assert words_of(saved_text(card)) == words_of(wavo.read_transcript(download(card, "JSON").path()).text) == WORDS
        press(card, "SRT")
        expect(card.get_by_role("alert")).to_contain_text("Text and JSON can be saved")

        with serving("-m", tiny_path, "--port", server.port, "--api-key", "new"), page.expect_download() as started:
            press(card, "SRT")
            unlock(page, "new")
        assert "-->" in started.value.path().read_text()
