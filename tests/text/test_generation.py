"""Completions, chat, sampling and the two text commands, on SmolLM2's real weights."""

import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import random_models
from conftest import SAMPLE, python, wavo

from wavo import LanguageModel, ModelError, Moonshine, UsageError
from wavo.formats.gguf import read_gguf
from wavo.hub.resolve import locate
from wavo.text.detokenizer import Detokenizer
from wavo.tokens.tokenizer import Tokenizer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def smollm():
    with LanguageModel.load(device="cpu") as model:
        yield model


def test_a_known_repository_and_its_name_share_one_conversion():
    assert locate(REPOSITORY) == locate("smollm2-135m")


def test_chat(smollm):
    reply = smollm.chat(QUESTION)
    assert "Paris" in reply.text and reply.finish_reason == "stop" and 2 not in reply.tokens


def test_a_second_turn_reads_only_what_is_new(smollm):
    reply = smollm.chat(QUESTION)
    conversation = [
        *QUESTION,
        {"role": "assistant", "content": reply.text},
        {"role": "user", "content": "And of Italy?"},
    ]
    cached, afresh = smollm.complete(conversation, 12), smollm.complete(conversation, 12)
    assert "Rome" in "".join(cached)
    smollm.generate("Something else", 1)
    assert "".join(afresh) == cached.text
    assert 0 < cached.stats.prompt_tokens - cached.stats.cached_tokens < 20
    assert afresh.stats.cached_tokens == 0 and afresh.stats.prompt_tokens > 50


def test_complete_takes_a_prompt_or_messages_and_counts(smollm):
    for given, expected in ((QUESTION, smollm.chat(QUESTION, 30)), ("1, 2, 3,", smollm.generate("1, 2, 3,", 30))):
        smollm.generate("Something else", 1)
        completion = smollm.complete(given, max_tokens=30)
        assert (completion.stats.generated_tokens_per_second, completion.finish_reason) == (None, None)
        assert "".join(completion) == completion.text == expected.text
        assert (completion.tokens, completion.finish_reason) == (expected.tokens, expected.finish_reason)
        stats = completion.stats
        assert stats.generated_tokens == len(expected.tokens)
        assert stats.prompt_tokens_per_second > 0 < stats.generated_tokens_per_second
    assert stats.prompt_tokens == len(smollm.tokenize("1, 2, 3,"))
    with pytest.raises(UsageError, match="messages must be"):
        smollm.complete(42)


def test_control_tokens_are_parsed_in_a_prompt(smollm):
    assert smollm.tokenize("<|im_start|>a<|im_end|>") == [1, 81, 2]


def test_a_seed_repeats_a_sample(smollm):
    first, again, other = (smollm.generate("Once upon a time", 12, 1.0, seed=seed).tokens for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 2.1},
        {"temperature": np.nan},
        {"top_p": 0},
        {"top_k": -1},
        {"max_tokens": -1},
        {"seed": -1},
        {"stop": [""]},
    ],
)
def test_bad_options(smollm, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        smollm.generate_stream("a", **options)


def test_stop_strings_and_limits(smollm):
    prompt = "1, 2, 3, 4,"
    assert smollm.generate(prompt, 9).text == " 5, 6, 7,"
    result = smollm.generate(prompt, 30, stop=["6, 7", "9"])
    assert (result.text, result.finish_reason) == (" 5, ", "stop")
    assert "".join(smollm.generate_stream(prompt, 30, stop="6, 7")) == " 5, "
    assert "".join(smollm.generate_stream(prompt, 6, stop="6, 7")) == " 5, 6,"
    result = smollm.generate(prompt, 0)
    assert (result.text, result.tokens, result.finish_reason) == ("", [], "length")


def test_streams_hold_back_half_a_character(smollm):
    detokenizer = Detokenizer(Tokenizer(read_gguf(locate("smollm2-135m"))), stops=(), begins_text=False)
    parts = list(map(detokenizer.add, smollm.tokenize("雪🙂é")))
    assert [part for part in parts if part] == ["雪", "🙂", "é"] and "" in parts


def test_two_generations_may_interleave(smollm):
    prompts = "1, 2, 3, 4,", "A B C D"
    pairs = list(zip(*(smollm.generate_stream(prompt, 6) for prompt in prompts), strict=True))
    assert ["".join(parts) for parts in zip(*pairs, strict=True)] == [
        smollm.generate(prompt, 6).text for prompt in prompts
    ]


def test_a_speech_model_does_not_generate_nor_the_reverse(smollm, tiny_path):
    for source in (tiny_path, "moonshine-base"):
        with pytest.raises(ModelError, match="speech model cannot generate"):
            LanguageModel.load(source)
    for source in (wavo("pull", "smollm2-135m").stdout.strip(), "smollm2-135m"):
        with pytest.raises(ModelError, match="text model cannot transcribe"):
            Moonshine.load(source)


def test_mlock_pins_or_warns(tmp_path):
    path = random_models.convert(random_models.save(random_models.llama(), tmp_path), "f32")
    script = """if True:
        import json, re, sys, types, warnings, wavo
        from wavo.text import language_model
        if sys.argv[2] == "refused":  # root may lock any amount, so the refusal is staged
            refusing = types.SimpleNamespace(mlock=lambda *span: -1)
            staged = vars(language_model.ctypes) | {"CDLL": lambda *name, **more: refusing}
            language_model.ctypes = types.SimpleNamespace(**staged)
        with warnings.catch_warnings(record=True) as caught:
            model = wavo.LanguageModel.load(sys.argv[1], "cpu", mlock=True)
        locked = int(re.search(r"VmLck:\\s+(\\d+)", open("/proc/self/status").read())[1])
        print(json.dumps([locked, [str(warning.message) for warning in caught], len(model.generate("a", 2).tokens)]))
    """
    locked, warnings, count = json.loads(python(script, path, "allowed"))
    assert locked > 400 and not warnings and count == 2
    locked, warnings, count = json.loads(python(script, path, "refused"))
    assert "cannot lock the weights" in warnings[0] and count == 2


def test_a_transcript_can_be_piped_into_a_prompt(smollm, tiny_path):
    transcript = wavo("transcribe", SAMPLE, "-m", tiny_path).stdout
    done = wavo(
        "generate", "--device", "cpu", "--chat", "-p", "Summarise this:", "-n", 12, "-v", input=transcript.encode()
    )
    expected = smollm.chat([{"role": "user", "content": f"Summarise this:\n{transcript.strip()}"}], 12)
    assert done.stdout == expected.text + "\n"
    assert all(part in done.stderr for part in ("loaded in", "generated: 12 tokens, ", "weights", "caches", "arena"))


@pytest.mark.parametrize(("count", "report"), [(0, "generated: 0 tokens\n"), (1, "generated: 1 token, ")])
def test_speeds_for_no_token_and_one(smollm, count, report):
    assert f"prompt: 1 token; {report}" in wavo("generate", "--device", "cpu", "-p", "Hello", "-n", count).stderr


def test_ctrl_c_still_reports_speed(smollm):
    command = [sys.executable, "-m", "wavo", "generate", "--device", "cpu", "-p", "1, 2, 3, 4,"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(3) == b" 5,"
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1].count(b"tokens/s") == 2 and process.returncode == 130


def test_a_conversation_that_outgrows_its_context(smollm):
    lines = ["What is the capital of France?", "And of Italy?", "What is the capital of Spain?", "word " * 99]
    done = wavo("chat", "--device", "cpu", "-n", 9, "--context-length", 72, input="\n".join(lines).encode())
    assert [city in line for city, line in zip(("Paris", "Rome", "Madrid"), done.stdout.splitlines(), strict=True)] == [
        True
    ] * 3
    assert "forgetting the oldest" in done.stderr and "the context takes 1 to 72" in done.stderr
