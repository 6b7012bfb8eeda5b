"""From Moonshine's tokens to words, in scripts with spaces and without."""

import pytest
import tokenizers

from wavo.formats.gguf import read_gguf
from wavo.hub import client
from wavo.tokens.tokenizer import Tokenizer
from wavo.tokens.words import Spelling, split_words

# The space between words, and a sentence with a bar after each word.
SENTENCES = {
    "zh": "今|天|的|天|气|很|好，|他|用|iPhone|拍|了|12|张|照|片，|鳞|片|闪|闪|发|光。",
    "ja": "「今|日|は|天|気|が|い|い」|と|彼|は|言っ|た。|薔|薇|の|ショー|を|見|に|行|き|ま|しょ|う。",
    "ko": " 오늘은| 날씨가| 좋습니다.| 우리| 함께| 공원에| 산책하러| 갈까요?",
    "ar": " الطقس| جميل| اليوم،| هل| نذهب| إلى| الحديقة| معًا؟",
}


@pytest.fixture(scope="module")
def tokenizer(tiny_path):
    return Tokenizer(read_gguf(tiny_path))


@pytest.fixture(scope="module")
def oracle():
    return tokenizers.Tokenizer.from_file(str(client.download("onnx-community/moonshine-base-ONNX", "tokenizer.json")))


@pytest.mark.parametrize("language", SENTENCES)
def test_words_in_other_scripts(tokenizer, oracle, language):
    barred = SENTENCES[language]
    sentence = barred.replace("|", "")
    tokens = oracle.encode(sentence.strip(), add_special_tokens=False).ids
    assert any(3 <= token <= 258 for token in tokens)  # some characters span byte tokens
    assert [word.text for word in split_words(tokenizer, tokens, language)] == barred.split("|")
    for stop in range(len(tokens)):  # a partial result, or a budget that runs out
        assert sentence.startswith("".join(word.text for word in split_words(tokenizer, tokens[:stop], language)))


def test_a_word_knows_its_tokens_and_where_its_punctuation_begins(tokenizer, oracle):
    pieces = ["It", "'", "s", "▁", "▁cold", ",", '"', "▁now", "<0xE9>"]
    assert split_words(tokenizer, [oracle.token_to_id(piece) for piece in pieces], "en") == [
        Spelling(" It's", first=0, stop=3, silent=3),
        Spelling(' cold,"', first=3, stop=7, silent=5),
        Spelling(" now", first=7, stop=9, silent=8),
    ]


def test_control_characters_never_become_text(tokenizer):
    escape, bell, the = 3 + 0x1B, 3 + 7, 450
    assert [word.text for word in split_words(tokenizer, [the, escape, bell, 32001, the], "en")] == [" The", " The"]
