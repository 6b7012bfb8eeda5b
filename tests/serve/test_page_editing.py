"""The page, in Chromium: correcting a transcript, and finding the corrections there later."""

import contextlib
import io

import numpy as np
import psutil
import pytest
import soundfile
import srt
from conftest import SAMPLE, WORDS, words_of
from pages import (
    choose,
    correct,
    download,
    finished,
    is_paused,
    lines_of,
    position,
    press,
    saved_text,
    sound_after_clicking,
    visiting,
)
from playwright.sync_api import expect
from recordings import written
from transcripts import said, transcript_of

import wavo

pytest_plugins = ["pages"]
pytestmark = pytest.mark.slow
AUDIO = SAMPLE.read_bytes()
MARKUP = '<img src=x onerror="window.ran=1"> & <b>bold</b>'


def saved(*segments, output_format="json"):
    return wavo.format_transcript(transcript_of(*segments), output_format).encode()


def keys(page, *names):
    for name in names:
        page.keyboard.press(name)


def test_by_keyboard_alone_and_text_stays_text(page):
    with page.expect_file_chooser() as opened:
        expect(page.locator("#purpose")).not_to_be_empty()  # by when the browser is watching
        keys(page, "Tab", "Enter")
    opened.value.set_files({"name": f"{MARKUP}.wav", "mimeType": "audio/wav", "buffer": AUDIO})
    card = finished(page.get_by_role("article"))
    expect(card.get_by_role("heading")).to_have_text(f"{MARKUP}.wav")

    for _ in range(40):
        if not card.locator(".time:focus").count():
            keys(page, "Tab")
    keys(page, "ArrowRight", "ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft", "Enter")
    assert page.locator(":focus").inner_text() == "train" and position(card) > 0.3
    keys(page, "Tab", "Enter", "Control+a", "x", "Escape", "Enter", "End")
    page.keyboard.type(f" {MARKUP}\n")
    expect(card.locator(".words").first).to_contain_text(f"river. {MARKUP}")
    assert page.evaluate("window.ran") is None and card.locator("img, b").count() == 0
    assert "bold" in "".join(cue.content for cue in srt.parse(saved_text(card, "SRT")))


def test_playing_stepping_back_and_the_next_doubt_while_typing(page):
    first, second = said("The mourning train", 0), said("Please bring a worm coat", 4)
    for segment, at in ((first, 1), (second, 3)):
        segment.words[at] = wavo.Word(segment.words[at].word, segment.words[at].start, segment.words[at].end, 0.2)
    card = finished(choose(page, saved(first, second), "talk.json", **{"talk.wav": AUDIO}))
    keys(page, "F8")
    page.keyboard.type("morning")
    keys(page, "F8", "Control+Enter")
    assert is_paused(card) and position(card) == pytest.approx(4.7, abs=0.5)
    page.keyboard.type("warm")
    keys(page, "Shift+Enter")
    assert not is_paused(card) and position(card) < 3
    keys(page, "Enter")
    assert lines_of(card) == ["The morning train", "Please bring a warm coat"]
    assert [word.start for word in wavo.read_transcript(download(card, "JSON").path()).words][3:] == [4, 4.5, 5, 5.5, 6]


def test_find_and_replace(page):
    card = finished(choose(page, saved(said("Ann met ann at the annual ball."), said("Bye, Ann.", 9)), "a.json"))
    press(card, "Find")
    page.keyboard.type("ann")
    card.get_by_label("Replace with").fill("$& Anne")
    expect(card.locator("output")).to_have_text("1 of 3")
    press(card, "Next")
    press(card, "Replace")
    expect(card.locator(".found")).to_have_text("Ann.")
    press(card, "Replace all")
    assert lines_of(card) == ["$& Anne met $& Anne at the annual ball.", "Bye, $& Anne."]
    press(card, "Undo")
    page.reload()
    assert saved_text(card) == "Ann met $& Anne at the annual ball.\nBye, Ann.\n"


def test_undo_takes_back_corrections_in_turn_and_leaves_names_alone(page):
    card = finished(choose(page, saved(said("He said he, too.", 0, "1"), said("Don't go.", 5, "1")), "a.json"))
    card.get_by_label("Speaker 1").fill("Ada")
    card.get_by_text("too.").dblclick()
    page.keyboard.type("also\n")
    press(card, "Find")
    for sought, replacement in (("he", "she"), ("don’t", "do")):
        card.get_by_label("Find", exact=True).fill(sought)
        card.get_by_label("Replace with").fill(replacement)
        press(card, "Replace all")
    assert lines_of(card) == ["She said she, also.", "Do go."]
    keys(page, *["Control+z"] * 4, "Control+Shift+z")
    assert saved_text(card) == "Ada: He said he, also.\nAda: Don't go.\n"


def test_another_recording_is_not_taken_for_a_transcripts_own(page):
    card = finished(choose(page, saved(said("Late.", 50)), "a.json", **{"b.wav": AUDIO}))
    expect(card.get_by_role("alert")).to_contain_text("b.wav: It ends at 0:08, before the transcript does")
    expect(card.get_by_role("button", name="Add its recording")).to_be_visible()


def test_speakers_are_found_named_once_and_reassigned(page, conversation):
    page.get_by_label("Speakers").first.select_option("Find by voice")
    card = finished(choose(page, conversation.read_bytes()))
    card.get_by_label("Speaker 1").fill("Ada")
    card.get_by_role("button", name="Speaker 2").first.click()
    card.get_by_label("Speaker of this line").select_option("Somebody else")
    card.get_by_label("Speaker 3").fill("Linus")
    page.reload()
    speakers = [segment.speaker for segment in wavo.read_transcript(download(card, "VTT").path()).segments]
    assert list(dict.fromkeys(speakers)) == ["Ada", "Linus", "2"] and "1" not in speakers
    assert saved_text(card).startswith("Ada: The morning")


def test_a_correction_outlasts_the_speakers_that_come_after_it(page, conversation):
    page.get_by_label("Speakers").first.select_option("2")
    card = choose(page, written(np.tile(soundfile.read(conversation)[0], 12), "FLAC"))
    correct(card, 0, "An early correction.")
    assert card.get_by_role("button", name="Stop").is_visible()
    assert saved_text(finished(card)).startswith("Speaker 1: An early correction.\nSpeaker 1: Please")


def test_all_is_back_after_a_crash_even_what_was_being_typed(launch, server, tiny, tmp_path):
    page = launch(profile=tmp_path).new_page()
    page.goto(server.url)
    page.get_by_label("Key terms").fill("APAC")
    card = finished(choose(page, AUDIO))
    press(card, "Edit")
    page.keyboard.type(" Half a wo")
    page.wait_for_timeout(500)
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # it ended with the browser's first process
            if f"--user-data-dir={tmp_path}" in " ".join(process.cmdline()):
                process.kill()

    with launch(profile=tmp_path) as context:
        page = context.new_page()
        page.goto(server.url)
        card = finished(page.get_by_role("article"))
        assert lines_of(card)[0].endswith("river. Half a wo") and page.get_by_label("Key terms").input_value() == "APAC"
        assert words_of(tiny.transcribe(sound_after_clicking(card.get_by_text("Please"))).text)[:2] == WORDS[12:14]
        page.on("dialog", lambda dialog: dialog.accept())
        press(page, "Delete all from this browser")
        page.reload()
        expect(page.locator("#purpose")).not_to_be_empty()
        assert page.evaluate(ROWS_KEPT) == 0 and page.get_by_label("Key terms").input_value() == ""


ROWS_KEPT = """async () => {
    const done = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
    const base = await done(indexedDB.open("wavo"));
    const counts = [...base.objectStoreNames].map((name) => done(base.transaction(name).objectStore(name).count()));
    return (await Promise.all(counts)).reduce((a, b) => a + b);
}"""


def test_a_second_tab_follows_the_first(page, server):
    card = finished(choose(page, saved(said("One."), said("Two.", 5)), "a.json"))
    other = page.context.new_page()
    other.goto(server.url)
    correct(other.get_by_role("article"), 0, "First.")
    expect(card).to_contain_text("First.")
    correct(card, 1, "Second.")
    expect(other.get_by_role("article")).to_contain_text("Second.")
    assert lines_of(other) == ["First.", "Second."]


def test_text_is_kept_where_audio_has_no_room(page, server, reading):
    page.context.new_cdp_session(page).send(
        "Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1_000_000}
    )
    card = finished(choose(page, long := written(reading, "WAV")))
    expect(card.get_by_role("alert")).to_contain_text("no room for the audio")
    page.reload()
    expect(finished(card)).to_contain_text("best of times")
    choose(page, long)  # it joins the transcript of its name
    expect(page.locator("audio")).to_be_visible()
    assert page.get_by_role("article").count() == 1


@pytest.mark.parametrize("output_format", ["json", "srt", "vtt"])
def test_a_saved_transcript_comes_back(page, output_format):
    data = saved(said("Good morning.", 0, "Ada"), said("Hello there.", 5, "2"), output_format=output_format)
    card = finished(choose(page, data, f"talk.{output_format}"))
    card.get_by_text("Hello").click()
    expect(card.get_by_role("alert")).to_contain_text("Add its recording")
    card.locator("[type=file]").set_input_files(SAMPLE)
    expect(card.locator("audio")).to_be_visible()
    correct(card, 1, "Hello, Ada.")
    assert saved_text(card) == "Ada: Good morning.\nSpeaker 2: Hello, Ada.\n"
    expect(choose(page, b"1\n00:00:01 -> x\n", "bad.srt").get_by_role("alert")).to_contain_text("line 2")


def test_an_edit_during_a_download_is_not_taken_for_saved(page):
    card = finished(choose(page, saved(said("One.")), "a.json"))
    held, questions = [], []
    page.on("dialog", lambda dialog: (questions.append(dialog.message), dialog.dismiss()))
    page.route("**/page/render", held.append, times=1)
    press(card, "Download")
    with page.expect_download():
        press(card, "SRT")
        correct(card, 0, "Changed.")
        held[0].continue_()
    press(card, "Remove")
    assert len(questions) == 1 and saved_text(card) == "Changed.\n"
    press(card, "Remove")
    expect(card).to_have_count(0)


def test_three_hours_on_a_narrow_dark_screen(browser, server):
    hours = saved(
        *(said(f"This is line {at} of a very long recording.", 4 * at, str(at % 3), 0.4) for at in range(2700))
    )
    soundfile.write(silence := io.BytesIO(), np.zeros(10800 * 1000, np.int16), 1000, format="FLAC")
    with visiting(browser, server, viewport={"width": 320, "height": 640}, color_scheme="dark") as page:
        card = finished(choose(page, hours, "a" * 200 + ".json", **{"a.flac": silence.getvalue()}))
        card.locator(".open-search").click()
        page.keyboard.insert_text("line 2600")
        expect(card.locator(".found").last).to_be_in_viewport()
        expect(card.locator("audio")).to_be_in_viewport()
        is_laid_out = "words => words.filter((word) => word.checkVisibility({ contentVisibilityAuto: true })).length"
        assert card.locator(".words").evaluate_all(is_laid_out) < 100
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        red = page.evaluate("getComputedStyle(document.body).backgroundColor").removeprefix("rgb(").partition(",")[0]
        assert int(red) < 64
