"""Chromium on the server's page, and what a user does there."""

import contextlib
import shutil

import numpy as np
import pytest
import soundfile
from conftest import words_of
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=40_000)
FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--use-fake-device-for-media-stream"]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Starts Chromium, with a microphone that plays the given samples once. With none, it is refused."""
    path = shutil.which("chromium")
    assert path, "chromium is missing; `make test` installs it on Debian"

    def start(samples=None, profile=None):
        flags = ["--use-fake-ui-for-media-stream=deny"]
        if samples is not None:
            soundfile.write(heard := tmp_path_factory.mktemp("microphone") / "a.wav", np.pad(samples, 16000), 16000)
            flags = ["--use-fake-ui-for-media-stream", f"--use-file-for-fake-audio-capture={heard}%noloop"]
        options = {"executable_path": path, "args": FLAGS + flags}
        chromium = playwright.chromium
        return chromium.launch_persistent_context(profile, **options) if profile else chromium.launch(**options)

    with sync_playwright() as playwright:
        yield start


@pytest.fixture(scope="module")
def browser(launch, speech):
    return launch(speech)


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


def choose(page, data, name="talk.wav", **others):
    """Returns the card that it gets."""
    count = page.get_by_role("article").count()
    files = [{"name": each, "mimeType": "", "buffer": content} for each, content in {name: data, **others}.items()]
    page.set_input_files("#file", files)
    return page.get_by_role("article").nth(-1 - count)


def press(within, label):
    within.get_by_role("button", name=label, exact=True).first.click()


def finished(card):
    expect(card.get_by_role("status").first).to_contain_text("Done")
    return card


def lines_of(card):
    return card.locator(".words").all_text_contents()


def shown(card):
    return words_of(" ".join(lines_of(card)))


def correct(card, number, text):
    card.get_by_role("button", name="Edit").nth(number).click()
    card.page.keyboard.press("Control+a")
    card.page.keyboard.insert_text(text)
    card.page.keyboard.press("Enter")


def download(card, label):
    if not card.get_by_label("Formats").is_visible():
        press(card, "Download")
    with card.page.expect_download() as started:
        press(card, label)
    return started.value


def saved_text(card, label="Text"):
    return download(card, label).path().read_text("utf-8")


def is_paused(card):
    return card.locator("audio").evaluate("player => player.paused")


def position(card):
    return card.locator("audio").evaluate("player => player.currentTime")


def sound_after_clicking(word, seconds=2):
    """What comes out of the player, at 16 kHz."""
    word.evaluate(
        """(word, seconds) => {
            const context = new AudioContext({ sampleRate: 16000 });
            const player = word.closest("article").querySelector("audio");
            const tap = context.createScriptProcessor(4096, 1, 1);
            context.createMediaElementSource(player).connect(tap).connect(context.destination);
            window.captured = new Promise((resolve) => {
                const samples = [];
                tap.onaudioprocess = ({ inputBuffer }) => {
                    if (!player.paused) samples.push(...inputBuffer.getChannelData(0));
                    if (samples.length >= 16000 * seconds) resolve(samples);
                };
            });
        }""",
        seconds,
    )
    word.click()
    return np.array(word.page.evaluate("window.captured"), np.float32)
