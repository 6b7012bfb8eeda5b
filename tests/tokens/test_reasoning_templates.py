"""Templates that look for </think> in messages, against transformers."""

from collections import Counter
from dataclasses import replace

import pytest
import random_models
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from wavo.formats.convert import read_source
from wavo.hub import client
from wavo.tokens.chat import ChatTemplate
from wavo.tokens.tokenizer import Tokenizer

TURNS = """
{%- for message in messages %}
    {%- set text = message.content %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    BODY
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if tools is none and add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}"""
BODIES = {
    "drops reasoning": """
        {%- if message.role == 'assistant' and '</think>' in text %}{% set text = text.split('</think>')[-1] %}
        {%- endif %}{{ text }}""",
    "rewrites reasoning": """
        {%- if '</think>' in text %}
            {%- set reasoning = text.split('</think>')[0].rstrip('\\n').split('<think>')[-1].lstrip('\\n') %}
            {{- '<think>\\n' + reasoning + '\\n</think>\\n\\n' + text.split('</think>')[-1].lstrip('\\n') }}
        {%- elif not (text.startswith('<think>') or text.endswith(('<', '<|im_end|>'))) %}{{ text }}
        {%- endif %}""",
    "tests and copies": """
        {%- generation %}{{ 'no ' if '</think>' not in text }}{{ 'yes ' if '<think>' is in text }}{{ text }}
        {%- endgeneration %}""",
    "names its markers": """
        {%- set start, end = '<think>', '</' ~ 'think>' %}
        {{- text.partition(end)[2] | replace(start, '(') }}{{ text.rsplit(end, 1)[0].removeprefix(start) }}
        {{- text[:text.find(end)] }}{{ text.count(end) }}{{ text == start }}{{ text.strip('<\\n') }}""",
}
TYPED = ["<think>", "</think>", "<|im_end|>", "<|im_", "end|>", "<", "\n", "So", " 雪", "\U000f0000"]
contents = st.lists(st.sampled_from(TYPED), max_size=6).map("".join)


@pytest.fixture(scope="module")
def oracle():
    """SmolLM2's vocabulary, with the two markers added as reasoning models add them."""
    library = tokenizers.Tokenizer.from_file(
        str(client.download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    )
    library.add_tokens(["<think>", "</think>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=library)


@pytest.fixture(scope="module")
def file(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reasoning")
    random_models.save(random_models.llama(vocab_size=len(oracle)), folder, add_bos_token=False)
    oracle.backend_tokenizer.save(str(folder / "tokenizer.json"))
    return read_source(folder, "test")


def with_body(file, body):
    source = TURNS.replace("BODY", body.strip())
    tokenizer = Tokenizer(replace(file, metadata={**file.metadata, "tokenizer.chat_template": source}))
    return source, tokenizer, ChatTemplate(tokenizer, "model")


def conversation(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


@pytest.mark.parametrize("name", BODIES)
def test_the_text_is_that_of_transformers_and_only_the_template_makes_control_tokens(oracle, file, name):
    source, _, template = with_body(file, BODIES[name])

    @settings(max_examples=60)
    @given(contents, contents)
    def check(question, reply):
        messages = conversation(question, reply)
        tokens = template.tokens(messages)
        expected = oracle.apply_chat_template(
            messages, chat_template=source, add_generation_prompt=True, tokenize=False
        )
        assert oracle.decode(tokens) == expected
        rewritten = sum("</think>" in text for text in (question, reply)) if name == "rewrites reasoning" else 0
        pieces = Counter(oracle.convert_ids_to_tokens(tokens))
        counts = [pieces[piece] for piece in ("<|im_start|>", "<|im_end|>", "<think>", "</think>")]
        assert counts == [3, 2, 1 + rewritten, rewritten]

    check()


@pytest.mark.parametrize("name", ["drops reasoning", "rewrites reasoning"])
def test_a_reply_keeps_its_markers_for_the_next_turn(oracle, file, name):
    source, tokenizer, template = with_body(file, BODIES[name])
    generated = oracle.encode("<think>\nIs 1 < 2?\n</think>\n\nYes.<|im_end|>")
    reply = b"".join(map(tokenizer.bytes_of, generated)).decode()
    assert reply == oracle.decode(generated, skip_special_tokens=True)
    messages = conversation("Well?", reply, "Why?")
    expected = oracle.apply_chat_template(messages, chat_template=source, add_generation_prompt=True)
    assert template.tokens(messages) == expected["input_ids"]
