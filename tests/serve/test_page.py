"""The page, in Chromium."""

import base64
import contextlib
import json
import shutil

import httpx2
import numpy as np
import pytest
import soundfile
import srt
from conftest import SAMPLE, WORDS, words_of
from playwright.sync_api import expect, sync_playwright
from recordings import encoded, written
from servers import serving, until_idle

import wavo

pytestmark = pytest.mark.slow

expect.set_options(timeout=120_000)
MARKUP = '<img src=x onerror="window.ran=1"> & <b>bold</b>'


@pytest.fixture(scope="module")
def browser(tmp_path_factory, speech):
    """Its microphone plays the sample once."""
    path, heard = shutil.which("chromium"), tmp_path_factory.mktemp("microphone") / "speech.wav"
    assert path, "chromium is missing; `make test` installs it on Debian"
    soundfile.write(heard, np.pad(speech, 16000), 16000)
    fakes = ["ui-for-media-stream", "device-for-media-stream"]
    flags = [*(f"--use-fake-{name}" for name in fakes), f"--use-file-for-fake-audio-capture={heard}%noloop"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@contextlib.contextmanager
def visiting(browser, server, **options):
    """No script may fail, and nothing may be asked of another site."""
    faults, addresses = [], []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: addresses.append(request.url.removeprefix("blob:")))
        page.goto(server.url)
        yield page
    assert faults == [] and all(address.startswith((server.url, "data:")) for address in addresses)


@pytest.fixture
def page(browser, server):
    with visiting(browser, server) as opened:
        yield opened


def drop(page, data, name="talk.wav"):
    expect(page.get_by_role("button", name="Choose a file")).to_be_visible()
    transfer = page.evaluate_handle(
        """([name, bytes]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([Uint8Array.fromBase64(bytes)], name));
            return transfer;
        }""",
        [name, base64.b64encode(data).decode()],
    )
    page.dispatch_event("h1", "drop", {"dataTransfer": transfer})
    return page.get_by_role("article").first


def finished(card):
    expect(card.get_by_role("status")).to_contain_text("Done")
    return card


def shown(card):
    return words_of(" ".join(card.locator(".words").all_inner_texts()))


def download(card, label):
    with card.page.expect_download() as started:
        card.get_by_role("button", name=label, exact=True).click()
    return started.value


def position(card):
    return card.locator("audio").evaluate("player => (player.pause(), player.currentTime)")


def test_drop_hear_and_download(page, tiny):
    card, expected = finished(drop(page, SAMPLE.read_bytes())), tiny.transcribe(SAMPLE, word_timestamps=True)
    assert shown(card) == WORDS
    card.locator("audio").evaluate("player => player.addEventListener('seeking', () => player.pause())")
    card.get_by_text("coat").click()
    assert position(card) == pytest.approx(expected.words[WORDS.index("coat")].start, abs=0.2)
    expect(card.locator(".playing")).to_contain_text("coat")
    assert card.locator("audio").evaluate("player => player.duration") == pytest.approx(expected.duration, abs=0.01)
    for label, extension in {"Text": "txt", "SRT": "srt", "VTT": "vtt", "TSV": "tsv"}.items():
        saved = download(card, label)
        assert saved.suggested_filename == f"talk.{extension}"
        assert saved.path().read_text("utf-8") == wavo.format_transcript(expected, extension)
    assert json.loads(download(card, "JSON").path().read_bytes()) == expected.to_dict() | {"source": "talk.wav"}


def test_text_arrives_early_and_stopping_keeps_it(page, server, reading):
    card = drop(page, encoded("mp3", "mp3", reading, rate=16000) * 30)
    expect(card.locator(".words").first).to_contain_text("best of times")
    expect(card.get_by_role("progressbar")).to_be_visible()
    card.get_by_role("button", name="Stop").click()
    expect(card.get_by_role("status")).to_contain_text("unfinished")
    assert wavo.read_transcript(download(card, "JSON").path()).partial
    until_idle(server)
    assert server.metric("wavo_requests_total", protocol="page", outcome="cancelled") == 1


@pytest.mark.parametrize(
    "typed", ['- APAC\n"WarmCoat", ', "['APAC', 'WarmCoat']", "1. **WarmCoat**", "APAC, WarmCoat."]
)
def test_key_terms(page, typed):
    page.get_by_label("Key terms").fill(typed)
    expect(finished(drop(page, SAMPLE.read_bytes()))).to_contain_text("a WarmCoat,")


def test_doubts_notices_and_errors_are_shown(page, tiny, reading):
    noisy = reading + np.random.default_rng(0).normal(0, reading.std(), len(reading)).astype(np.float32)
    cut = written(noisy, "FLAC")[:300_000]
    with pytest.warns(wavo.WavoWarning):
        expected = tiny.transcribe(cut, word_timestamps=True)
    card = finished(drop(page, cut, "cut.flac"))
    doubtful = [word.word.strip() for word in expected.words if word.probability < 0.5]
    assert card.locator(".words .doubtful").all_inner_texts() == doubtful != []
    expect(card.get_by_label("Notices")).to_contain_text(expected.notices[-1].message)
    expect(drop(page, b"minutes", "notes.txt").get_by_role("alert")).to_contain_text("not audio or video")
    expect(page.get_by_role("article")).to_have_count(2)


def test_by_keyboard_alone_and_text_stays_text(page):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    with page.expect_file_chooser() as opened:
        expect(page.get_by_role("button", name="Choose a file")).to_be_visible()  # by when the browser is watching
        press("Tab", "Enter")
    opened.value.set_files({"name": f"{MARKUP}.wav", "mimeType": "audio/wav", "buffer": SAMPLE.read_bytes()})
    card = finished(page.get_by_role("article"))
    expect(card.get_by_role("heading")).to_have_text(f"{MARKUP}.wav")

    for _ in range(20):
        if not card.locator(".time:focus").count():
            press("Tab")
    press("ArrowRight", "ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft", "Enter")
    assert page.locator(":focus").inner_text() == "train" and position(card) > 0.3
    press("Tab", "Enter", "Control+a", "x", "Escape", "Enter", "End")
    with page.expect_response("**/page/render"):
        page.keyboard.type(f" {MARKUP}\n")
    expect(card.locator(".words").first.locator(".word")).to_have_count(12 + len(MARKUP.split()))
    expect(card.locator(".words").first).to_contain_text(f"river. {MARKUP}")
    assert page.evaluate("window.ran") is None and card.locator("img, b").count() == 0

    with page.expect_download() as started:
        press("Tab", "Tab", "Tab", "Enter")
    assert started.value.path().read_text("utf-8").splitlines()[0].endswith(f"river. {MARKUP}")
    assert "bold" in "".join(cue.content for cue in srt.parse(download(card, "SRT").path().read_text("utf-8")))


def test_leaving_asks_first_until_the_text_is_downloaded(page):
    card = finished(drop(page, SAMPLE.read_bytes()))
    would_ask = "() => !dispatchEvent(new Event('beforeunload', { cancelable: true }))"
    card.get_by_role("button", name="Remove").click()  # its question is dismissed
    assert page.evaluate(would_ask) and card.is_visible()
    download(card, "Text")
    assert not page.evaluate(would_ask)
    card.get_by_role("button", name="Edit").first.click()
    assert page.evaluate(would_ask)
    page.keyboard.press("Escape")
    card.get_by_role("button", name="Remove").click()
    expect(card).to_have_count(0)


def test_live_captions(page, tiny):
    page.get_by_role("button", name="Use the microphone").click()
    card = page.get_by_role("article")
    expect(card.locator(".partial")).not_to_be_empty()
    expect(card.locator(".words").last).to_contain_text("water")
    card.get_by_role("button", name="Stop").click()
    assert shown(finished(card)) == WORDS
    assert words_of(tiny.transcribe(download(card, "Audio").path()).text) == WORDS


def test_the_key_a_second_model_and_a_server_that_dies(browser, tiny_path, tmp_path):
    shutil.copy(tiny_path, tmp_path / "other.gguf")
    arguments = "-m", tiny_path, "-m", tmp_path / "other.gguf", "--api-key", "s3(r)et/="
    with serving(*arguments) as server, visiting(browser, server) as page:
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That is not the key.")
        page.get_by_label("API key").fill("s3(r)et/=")
        page.keyboard.press("Enter")
        page.get_by_label("Model").select_option("other")
        assert shown(finished(drop(page, SAMPLE.read_bytes()))) == WORDS
        metrics = httpx2.get(f"{server.url}/metrics", headers={"Authorization": "Bearer s3(r)et/="}).text
        assert 'model="other"' in metrics and 'model="tiny"' not in metrics

        page.get_by_role("button", name="Use the microphone").click()
        card = page.get_by_role("article", name="Microphone")
        expect(card.locator(".words").first).to_contain_text("morning")
        server.process.kill()
        expect(card.get_by_role("alert")).to_contain_text("cannot be reached")
        assert soundfile.info(download(card, "Audio").path()).duration > 3


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_a_narrow_screen(browser, server, scheme, is_dark):
    with visiting(browser, server, viewport={"width": 320, "height": 640}, color_scheme=scheme) as page:
        finished(drop(page, SAMPLE.read_bytes(), "a" * 200 + ".wav")).get_by_role("button", name="Edit").first.click()
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        red = page.evaluate("getComputedStyle(document.body).backgroundColor").removeprefix("rgb(").partition(",")[0]
        assert (int(red) < 64) == is_dark
