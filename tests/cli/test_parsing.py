"""What a command line means: its help, Whisper's habits, suggestions and wildcards."""

import shlex
import sys

import pytest
from conftest import SAMPLE, WORDS, wavo, words_of

from wavo import UsageError
from wavo.cli.commands import COMMANDS
from wavo.cli.parsing import parse
from wavo.languages import language_code


def parsed(line):
    return parse(shlex.split(line))


def refusal(line, capsys):
    """From argparse or from wavo."""
    with pytest.raises((SystemExit, UsageError)) as caught:
        parsed(line)
    assert caught.type is UsageError or caught.value.code == 2
    return str(caught.value) + capsys.readouterr().err


def help_of(words, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse([*words, "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_has_examples_that_parse(command, capsys):
    page, _, examples = help_of([command], capsys).partition("\nexamples:\n")
    assert page.startswith(f"usage: wavo {command}") and examples
    for line in examples.splitlines():
        program, *words = shlex.split(line.replace(" <", " #").replace(" >", " #"), comments=True)
        assert (program, parse(words).command) == ("wavo", command)


def test_the_first_help_has_examples_too(capsys):
    assert "\nexamples:\n  wavo transcribe talk.wav\n" in help_of([], capsys)


@pytest.mark.parametrize(
    ("words", "is_on"),
    [
        ("{0}", True),
        ("{0} True", True),
        ("{0}=true", True),
        ("{0} False", False),
        ("{0} false", False),
        ("{0}=FALSE", False),
        ("{0} {0} False", False),
        ("{0} False {0}", True),
    ],
)
@pytest.mark.parametrize("name", ["verbose", "word_timestamps", "fp16"])
def test_a_switch_takes_true_or_false(name, words, is_on):
    option = words.format(f"--{name}")
    for line in (f"transcribe {option} a.wav b.wav", f"transcribe a.wav {option} b.wav"):
        arguments = parsed(line)
        assert (getattr(arguments, name), arguments.files) == (is_on, ["a.wav", "b.wav"])


def test_what_is_not_a_switchs_value_is_left_alone():
    assert parsed("transcribe False -v True True").files == ["False", "True"]
    assert parsed("transcribe -v -- False --beam_size=5 --a_b").files == ["False", "--beam_size=5", "--a_b"]
    assert parsed("generate --verbose False -p False --temperature 1").prompt == "False"


def test_languages_by_name():
    names = "English arabic JAPANESE Korean Ukrainian Vietnamese Chinese"
    assert list(map(language_code, names.split())) == ["en", "ar", "ja", "ko", "uk", "vi", "zh"]
    assert list(map(language_code, ["Mandarin", "pt-BR", "ger", "jw", "Haitian Creole"])) == [
        "zh",
        "pt",
        "de",
        "jv",
        "ht",
    ]
    assert parsed("convert a -o b --language German").language == "de"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--task summarise", "invalid choice: 'summarise'"),
        ("--best_of 5 --temperature=0", "does not have openai-whisper's --best_of, --temperature"),
        ("--clip_timestamps='1, 2'", "openai-whisper's --clip_timestamps"),
        ("--clip_timestamps '1, 2'", "openai-whisper's --clip_timestamps"),
        ("--suppress_tokens -1", "openai-whisper's --suppress_tokens"),
        ("--condition-on-previous-text False", "openai-whisper's --condition_on_previous_text"),
        ("--unheard='of option'", "unrecognized arguments: --unheard"),
        ("--verbose=maybe", "--verbose"),
    ],
)
def test_what_wavo_lacks_is_refused(words, cause, capsys):
    assert cause in refusal(f"transcribe {words} a.wav", capsys)
    assert cause in refusal(f"transcribe a.wav {words}", capsys)


def test_a_whisper_command_line_runs(tiny_path):
    options = ["--device", "cpu", "--verbose", "False", "--task", "transcribe", "--fp16", "False"]
    done = wavo("transcribe", SAMPLE, "--model", tiny_path, *options, "--language", "English")
    assert (words_of(done.stdout), done.stderr) == (WORDS, "")
    done = wavo("transcribe", SAMPLE, "--language", "Frensh", check=False)
    assert done.returncode == 2 and "no language 'frensh'; did you mean French?" in done.stderr


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("talk.wav", "wavo transcribe talk.wav"),
        ("'my talk.mp3' -f srt", "wavo transcribe 'my talk.mp3' -f srt"),
        ("chat.wav", "wavo transcribe chat.wav"),
        ("recording", "wavo transcribe recording"),
        ("--language en talk.wav", "wavo transcribe --language en talk.wav"),
        ("-v transcribe talk.wav", "wavo transcribe -v talk.wav"),
        ("trasncribe talk.wav", "wavo transcribe talk.wav"),
        ("Listen", "wavo listen"),
        ("model", "wavo models"),
        ("xyzzy", "wavo --help"),
    ],
)
def test_what_is_not_a_command_gets_a_suggestion(line, meant, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recording").touch()
    assert f"`{meant}`" in refusal(line, capsys)


def test_wildcards_are_expanded_only_on_windows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "[2024]").mkdir()
    for name in ("b.wav", "a.wav", "c.mp3", "[a].mp3", "a.mp3", "[2024]/d.wav", "?.ogg", "e.ogg"):
        (tmp_path / name).touch()
    patterns = ["*.wav", "?.mp3", "[a].mp3", "[c].mp3", f"{tmp_path}/[2024]/*", "?.ogg", "*.flac", "-"]
    assert parse(["transcribe", *patterns]).files == patterns
    monkeypatch.setattr(sys, "platform", "win32")
    assert parse(["transcribe", *patterns]).files == [
        *("a.wav", "b.wav", "a.mp3", "c.mp3", "[a].mp3", "[c].mp3"),
        *(f"{tmp_path}/[2024]/d.wav", "?.ogg", "*.flac", "-"),
    ]
