"""A script written from the manual of commit 8f110bc, with every command and flag. Each call checks the status too."""

import contextlib
import json
import re
import shlex
import shutil
import signal
import threading
from pathlib import Path

import pytest
import soundfile
import srt
import webvtt
from conftest import SAMPLE_TEXT, VOICE_ASSETS, WORDS, new_cache, wavo, words_of
from stand_in_hub import hub  # noqa: F401 (a fixture)

from compatibility import inputs
from compatibility.shell import run
from wavo.cli.parsing import parse

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("desk")]

FIRST, SECOND = WORDS[:12], WORDS[12:]
SENTENCES = SAMPLE_TEXT.replace(". ", ".\n") + "\n"
NO_ADAPTER = {"WGPU_BACKEND_TYPE": "WebGPU"}  # only a browser has that API

MODEL = "-m --model --device -v --verbose"
SPEECH = f"{MODEL} --threads --language --task --fp16 -q --quiet"
DECODING = "--keyterms --keyterms-file --keyterm-boost --initial-prompt --beam-size --channel --track"
OUTPUTS = "-f --output-format -o --output-dir --output --overwrite --max-line-width --max-line-count"
TEXT = f"""{MODEL} --threads -n --max-tokens -t --temperature --top-k --top-p --seed --stop --context-length
    --tokenizer --mlock -q --quiet"""
FLAGS = {
    "transcribe": f"""{SPEECH} {DECODING} {OUTPUTS} --word-timestamps --split-channels --start --end --vad --no-vad
        --single-pass --files-from --skip-existing --ray""",
    "listen": f"{SPEECH} {DECODING} --mic --input --rate --json --save --output --overwrite --pause",
    "serve": f"""{MODEL} --threads --host --port --wyoming-port --wyoming-host --api-key --no-api-key --allow-host
        --allow-origin --max-upload-mb --max-audio-minutes --max-requests --max-live --timeout""",
    "render": f"{OUTPUTS} -q --quiet",
    "generate": f"{TEXT} -p --prompt --chat",
    "chat": f"{TEXT} --system",
    "convert": "-o --output --overwrite --type --language -q --quiet",
    "info": "--tensors --tokenizer",
    "bench": f"{SPEECH} --profile",
    "tune": f"{MODEL} -q --quiet",
    **dict.fromkeys(["pull", "rm"], "-q --quiet"),
    **dict.fromkeys(["models", "devices", "doctor"], ""),
}


def heard(line, **options):
    return words_of(run(line, **options).stdout)


def as_json(arguments, **options):
    return json.loads(run(f"transcribe {arguments} -f json", **options).stdout)


def cues(text):
    return [cue.content for cue in srt.parse(text)]


def names_in(folder):
    """The files that a user sees there: none that is hidden, or in a hidden folder."""
    names = {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}
    return {name for name in names if "/." not in f"/{name}"}


def rows(table):
    """By their first column."""
    cells = [re.split(r" {2,}", line.strip()) for line in table.splitlines() if line.strip()]
    return {name: rest for name, *rest in cells}


def test_the_version_and_the_help_with_every_flag():
    assert re.fullmatch(r"wavo \d+\.\d+\S*\n", run("--version").stdout)
    assert FLAGS.keys() <= set(run("--help").stdout.split())
    for command, flags in FLAGS.items():
        page = run(f"{command} --help").stdout
        # Only the lines that define options: the rest may mention those of other commands.
        defined = " ".join(re.findall(r"^  (-.*?)(?:  |$)", page, re.MULTILINE)).replace(",", " ").split()
        assert set(flags.split()) - set(defined) == set() and f"  wavo {command}" in page, command


@pytest.mark.parametrize(
    "line",
    [
        "serve",
        "serve -m moonshine-base -m whisper-base --device cpu --threads 2 -v --port 0 --host 0.0.0.0 --no-api-key",
        "serve --wyoming-port 10300 --wyoming-host 0.0.0.0 --api-key KEY --allow-host a --allow-origin http://a.test",
        "serve --max-upload-mb 1000 --max-audio-minutes 360 --max-requests 32 --max-live 16 --timeout 30",
        "transcribe /data/calls -o /data/text --skip-existing --ray head:6379",
        "transcribe calls -o text --ray auto",
        "transcribe calls -o text --threads 2 --ray",
        *(f"transcribe talk.wav --device {device}" for device in ("auto", "gpu", "1", "radeon")),
        "tune",
        "tune -m smollm2-135m --device 1 -v -q",
    ],
)
def test_the_lines_for_a_server_a_cluster_or_a_gpu_parse(line):
    """Other tests run such commands."""
    assert parse(shlex.split(line)).command == line.split()[0]


def test_results_go_to_stdout_and_all_else_to_stderr():
    done = run("transcribe talk.wav --device auto")
    assert done.stdout == SENTENCES and "running on" in done.stderr
    assert run("transcribe first.wav -q --threads 1").stderr == ""
    assert "MB" in run("transcribe first.wav -v -m tiny.gguf").stderr
    assert heard("transcribe first.wav --model moonshine-tiny memo.m4a") == WORDS
    assert heard("transcribe -", stdin=Path("first.wav").read_bytes()) == FIRST
    assert heard("transcribe -- first.wav", env={"WAVO_MODEL": "tiny.gguf"}) == FIRST
    run("transcribe first.wav", env={"WAVO_MODEL": "gone.gguf"}, status=1)


def test_the_fields_of_json():
    result = as_json("first.wav --word-timestamps")
    expected = {"language": "en", "duration": 3.7, "source": "first.wav", "partial": False, "notices": []}
    assert result.items() >= expected.items() and words_of(result["text"]) == FIRST and "translated_from" not in result
    (segment,) = result["segments"]
    expected = {"id": 0, "text": f" {result['text']}", "speaker": None, "truncated": False, "temperature": 0}
    assert segment.items() >= expected.items() and segment["seek"] == round(100 * segment["start"])
    assert {"end", "tokens", "avg_logprob", "no_speech_prob", "compression_ratio"} <= segment.keys()
    assert "".join(word["word"] for word in segment["words"]) == segment["text"]
    assert all(word.keys() >= {"start", "end", "probability"} for word in segment["words"])

    done = run("transcribe cut.wav -f json -q")
    (notice,) = json.loads(done.stdout)["notices"]
    assert notice["kind"] == "damaged" and notice["message"] in done.stderr and notice["start"] < notice["end"]


def test_what_to_read():
    result = as_json("film.mp4 --track 1 --start 0:03.5 --end 9")
    assert words_of(result["text"]) == SECOND and result["segments"][0]["start"] > 3.5
    assert heard("transcribe film.mp4 --track 2") == heard("transcribe stereo.wav --channel 2") == SECOND
    assert heard("transcribe talk.wav --end 0:00:03.7") == FIRST

    run("transcribe stereo.wav --split-channels -f all -o all")
    texts = {path.suffix: path.read_text() for path in Path("all").glob("stereo.*")}
    assert "Speaker 1: The morning" in texts[".txt"] and "Speaker 2: Please" in texts[".srt"]
    assert "<v Speaker 1>" in texts[".vtt"] and texts[".tsv"].startswith("start\tend\ttext\tspeaker\n")
    assert {segment["speaker"] for segment in json.loads(texts[".json"])["segments"]} == {"1", "2"}


def test_how_to_read():
    assert [bool(heard(f"transcribe tone.wav {flag}")) for flag in ("--vad", "--no-vad")] == [False, True]
    (segment,) = as_json("talk.wav --single-pass")["segments"]
    assert words_of(segment["text"]) == WORDS
    Path("terms.txt").write_text("Morning Train\nSmith, Jones & Co.\n")
    terms = '--keyterms "TeamViewer, APAC; Old Station" --keyterms-file terms.txt --keyterm-boost 2 --beam-size 2'
    for command in ("transcribe", "listen --input"):
        assert re.search("Morning Train.*Old Station", run(f"{command} first.wav {terms}").stdout)


def test_other_languages_pick_whisper():
    done = run("transcribe first.wav --language auto -f json")
    assert json.loads(done.stdout)["language"] == "en" and "whisper-base" in done.stderr
    translated = as_json('first.wav --language German --task translate --initial-prompt "A talk on trains."')
    assert (translated["language"], translated["translated_from"]) == ("en", "de")
    assert "train" in heard("listen --input first.wav --language en --task translate --initial-prompt Trains.")


def test_coming_from_openai_whisper():
    line = "talk.wav --language English --task transcribe --fp16 False --verbose False --output_format srt"
    assert " ".join(cues(run(f"transcribe {line}").stdout)).split() == SAMPLE_TEXT.split()
    line = "first.wav --output_format=srt --max_line_width 24 --max_line_count=1 --beam_size 1 --threads 1"
    lines = cues(run(f"transcribe {line}").stdout)
    assert words_of(" ".join(lines)) == FIRST and max(map(len, lines)) <= 24
    for value, count in (("True", 12), ("false", 0)):
        run(f"transcribe first.wav --output_format json --word_timestamps {value} --output_dir {value}")
        assert len(json.loads(Path(value, "first.json").read_text())["segments"][0].get("words", [])) == count
    for option in ("--best_of", "--temperature"):
        assert option in run(f"transcribe first.wav {option} 1", status=2).stderr


def test_where_results_go_and_backups():
    run("transcribe first.wav memo.m4a first.wav -f txt,json -f tsv -o out")
    assert names_in("out") == {
        f"{stem}.{kind}" for stem in ("first", "memo", "first-2") for kind in ("txt", "json", "tsv")
    }
    assert words_of(Path("out/memo.txt").read_text()) == SECOND
    with contextlib.chdir("out"):
        run("transcribe ../late.flac -f json,srt")
    assert {"late.json", "late.srt"} < names_in("out")

    Path("one.srt").write_text("edited")
    assert "one.srt.~1~" in run("transcribe first.wav --output one.srt -q").stderr
    assert Path("one.srt.~1~").read_text() == "edited" and words_of(*cues(Path("one.srt").read_text())) == FIRST
    run("transcribe first.wav --output one.srt")
    run("transcribe memo.m4a --output one.srt --overwrite")
    assert not Path("one.srt.~2~").exists() and "Please" in Path("one.srt").read_text()


def test_correcting_and_rendering():
    run("transcribe talk.wav -f json,srt --word-timestamps -o out")
    assert run("render out/talk.json -f srt").stdout == Path("out/talk.srt").read_text()
    captions = webvtt.from_string(run("render out/talk.json -f vtt --max-line-width 32 --max-line-count 1").stdout)
    assert " ".join(cue.text for cue in captions) == SAMPLE_TEXT and max(len(cue.text) for cue in captions) <= 32
    run("render out/talk.json --output talk.tsv")
    assert re.match(r"start\tend\ttext\n\d{3}\t\d{4}\tThe morning", Path("talk.tsv").read_text())

    content = json.loads(Path("out/talk.json").read_text())
    content["segments"][0] |= {"text": " The evening train.", "speaker": "Ada"}
    content["segments"][1] = {"start": 5, "end": 6, "text": "Goodbye."}
    Path("out/talk.json").write_text(json.dumps(content))
    run("render out/talk.json -f txt -o out --overwrite -q")
    assert Path("out/talk.txt").read_text() == "Ada: The evening train.\nGoodbye.\n"
    Path("bad.json").write_text('{"segments": [{"start": 0, "text": "a"}]}')
    assert re.search(r"bad\.json: .*segments\[0\]", run("render bad.json", status=1).stderr)


def test_an_archive():
    Path("interviews/ada").mkdir(parents=True)
    shutil.copy("first.wav", "interviews/ada/talk.wav")
    Path("interviews/notes.txt").write_text("passed over")
    run(line := "transcribe interviews -o transcripts --skip-existing")
    assert names_in("transcripts") == {"ada/talk.wav.json", "report.jsonl"}
    assert heard("render transcripts/ada/talk.wav.json") == FIRST

    corrected = Path("transcripts/ada/talk.wav.json")
    corrected.write_text(corrected.read_text().replace("morning", "evening"))
    shutil.copy("memo.m4a", "interviews")
    Path("interviews/bad.wav").write_bytes(bytes(100))
    run(line, status=1)
    assert "evening" in corrected.read_text() and heard("render transcripts/memo.m4a.json") == SECOND
    report = {it["name"]: it for it in map(json.loads, Path("transcripts/report.jsonl").read_text().splitlines())}
    source = Path("interviews/ada/talk.wav")
    expected = {"source": str(source), "bytes": source.stat().st_size, "modified": source.stat().st_mtime}
    expected |= {"outputs": [str(corrected)], "duration": 3.7, "notices": [], "error": None}
    assert report["ada/talk.wav"].items() >= expected.items() and len(report) == 3
    assert report["bad.wav"]["error"] and report["bad.wav"]["duration"] is None

    run("transcribe --files-from - -f txt -o listed", stdin=b"# calls\ninterviews/ada/talk.wav\n")
    assert words_of(Path("listed/interviews/ada/talk.wav.txt").read_text()) == FIRST


def test_listening_to_a_recording_and_a_pipe():
    events = list(map(json.loads, run("listen --input talk.wav --json --output live.json").stdout.splitlines()))
    finals = [event for event in events if event["final"]]
    assert len(events) > len(finals) and all(event.keys() >= {"final", "text", "start", "end"} for event in events)
    assert words_of("".join(word["word"] for event in finals for word in event["words"])) == WORDS
    assert {event["language"] for event in finals} == {"en"} and heard("render live.json") == WORDS
    assert heard("listen --input film.mp4 --track 2 --pause 1 --output live.json --overwrite --fp16 False -q") == SECOND
    assert list(Path().glob("live.json?*")) == []

    raw = Path("first-48k.raw").read_bytes()
    assert heard("listen --input - --rate 48000 --save meeting.wav --output meeting.srt -v", stdin=raw) == FIRST
    samples, rate = soundfile.read("meeting.wav", dtype="int16")
    assert (samples.tobytes(), rate, soundfile.info("meeting.wav").subtype) == (raw, 48000, "PCM_16")
    assert words_of(*cues(Path("meeting.srt").read_text())) == FIRST


def test_listening_to_a_microphone_until_ctrl_c():
    output, has_ended = Path("meeting.txt"), threading.Event()

    def press_ctrl_c_after_the_last_word():
        while not has_ended.wait(0.05):
            if output.exists() and "water" in output.read_text():
                signal.raise_signal(signal.SIGINT)
                return

    threading.Thread(target=press_ctrl_c_after_the_last_word, daemon=True).start()
    try:
        assert heard(f"listen --mic USB --channel 2 --output {output}") == SECOND
    finally:
        has_ended.set()
    assert not Path("meeting.txt.partial").exists()


def test_generating_and_chatting():
    assert heard('generate -p "The capital of France is" -n 12 --stop . --stop never')[-1] == "paris"
    assert "paris" in heard('generate --chat -p "What is the capital of" -n 12', stdin=b"France?\n")
    turns = b"What is the capital of France?\nWhat is the capital of Italy?\n"
    assert {"paris", "rome"} < set(heard("chat -n 12 --system 'Answer briefly.'", stdin=turns))


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_sampling(command):
    def text(flags):
        return run(f"{command} -m llama {flags}", stdin=b"the river\n").stdout

    inputs.write_llama(Path("llama"))
    greedy, sampled = text("-n 8"), text("-n 8 -t 2 --top-p 0.9 --seed 1 -q")
    assert sampled == text("--max-tokens 8 --temperature 2 --top-p 0.9 --seed 1 -v") != greedy
    assert text("-n 8 -t 2 --top-k 1 --device cpu --threads 1 --context-length 100 --mlock") == greedy
    last = greedy.split()[-1]
    assert text(f"-n 8 --stop {last}").split() == greedy[: greedy.index(last)].split()


def test_a_llama2c_checkpoint():
    inputs.write_llama2c(Path("stories.bin"), Path("pieces.bin"))
    model = "stories.bin --tokenizer pieces.bin"
    assert len(re.findall(r"w\d+", run(f"generate --model {model} --prompt the -n 4").stdout)) == 4
    assert rows(run(f"info {model}").stdout)["architecture"] == ["llama"]
    run(f"chat -m {model}", stdin=b"hello\n", status=1)  # it has no template


def test_converting():
    def converted(arguments):
        run(f"convert {arguments} -o my-model.gguf --overwrite -q")
        return rows(run("info my-model.gguf --tensors").stdout)

    inputs.write_llama(Path("llama"))
    inputs.write_streaming_moonshine(Path("streaming"))
    assert converted("llama")["token_embd.weight"] == ["F16", "[320, 64]"]
    assert converted("llama --type Q8_0")["token_embd.weight"][0] == "Q8_0"
    assert converted("streaming")["dec.token_embd.weight"][0] == "Q8_0"
    korean = converted("streaming --type f32 --language ko")
    assert (korean["languages"], korean["dec.token_embd.weight"][0]) == (["ko"], "F32")
    assert not Path("my-model.gguf.~1~").exists()

    Path("my-model").symlink_to(VOICE_ASSETS / "tiny-en")
    run("convert my-model --output my-model.gguf --type f16")
    assert heard("transcribe first.wav -m my-model.gguf") == FIRST and Path("my-model.gguf.~1~").exists()


def test_fetching_and_removing(hub, tiny_path):  # noqa: F811
    """Each in a process of its own, since the hub's client reads its settings once."""
    inputs.write_llama(Path("llama"))
    hub.publish("moonshine-streaming-small", tiny_path)
    hub.publish_files("someone/llama", {path.name: path.read_bytes() for path in Path("llama").iterdir()})
    hub.wavo("convert", "someone/llama", "-o", "llama.gguf")
    assert Path("llama.gguf").read_bytes()[:4] == b"GGUF"

    caches = {"moonshine-streaming-small": "HF_HOME", "someone/llama:f32": "WAVO_CACHE"}
    paths = {name: Path(hub.wavo("pull", name).stdout.removesuffix("\n")) for name in caches}
    assert all(paths[name].is_file() and paths[name].is_relative_to(hub.env[caches[name]]) for name in caches)
    assert hub.present() == list(caches)
    for name, path in paths.items():
        assert "MB" in hub.wavo("rm", name).stderr and not path.exists()
    assert hub.wavo("rm", "moonshine-streaming-small", check=False).returncode == 1


def test_the_list_of_models_and_info():
    models = rows(run("models").stdout)
    header = models.pop("NAME")
    facts = {
        name: [row[header.index(it)] for it in ("KIND", "LANGUAGE", "ON THIS MACHINE")] for name, row in models.items()
    }
    assert facts["moonshine-tiny"] == ["speech", "en", "yes (q8_0)"] and facts["gpt2"] == ["text", "en", "no"]
    moonshines = [
        f"{size}{language}" for size in ("tiny", "base") for language in ("", "-ar", "-ja", "-ko", "-uk", "-vi", "-zh")
    ]
    moonshines += [f"streaming-{size}" for size in ("tiny", "small", "medium")]
    whispers = [f"{size}{language}" for size in ("tiny", "base", "small", "medium") for language in ("", ".en")]
    whispers += ["large-v3", "large-v3-turbo"]
    named = {"smollm2-135m", *(f"moonshine-{it}" for it in moonshines), *(f"whisper-{it}" for it in whispers)}
    assert named - facts.keys() == set()
    assert rows(run("info whisper-base").stdout)["architecture"] == ["whisper"]


def test_looking_at_the_machine():
    devices, microphones = map(rows, run("devices").stdout.split("Microphones"))
    assert {"cpu", "0"} <= devices.keys() and "USB headset" in microphones["1"][0]
    assert re.search("avx|portable|numpy", " ".join(devices["cpu"]))
    assert "numpy" in wavo("devices", env=NO_ADAPTER | {"WAVO_CPU": "numpy"}).stdout.lower()

    report = run("bench first.wav --profile --device cpu --threads 2 --language en -v").stdout
    assert "3.7 s" in report and "real time" in report and re.search(r"attention.*\d%", report)
    run("bench gone.wav -q", status=1)


def test_the_doctor(tiny_path, tmp_path):
    """With no adapter: a thorough check of a software one takes minutes."""
    cache = new_cache(tmp_path / "cache")
    Path(cache, "models").mkdir()
    Path(cache, "models", "someone--tiny-q8_0.gguf").symlink_to(tiny_path)
    report = run("doctor", env=NO_ADAPTER | {"WAVO_CACHE": cache}).stdout
    assert re.search("someone.*: ok", report) and "Built-in" in report and "FAILED" not in report


def test_failures():
    for line, status in [
        ("translate", 2),
        ("transcribe first.wav -f doc", 2),
        ("transcribe first.wav --threads 257", 2),
        ("generate -p the -t 3", 2),
        ("transcribe first.wav -m gone.gguf", 1),
        ("pull moonshine-tiny:f32", 1),  # HF_HUB_OFFLINE is set
    ]:
        done = run(line, status=status)
        assert done.stdout == "" and "error: " in done.stderr, line
    assert heard("transcribe gone.wav first.wav", status=1) == FIRST
