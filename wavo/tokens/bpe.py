"""Sets up the tokenizers library for byte-pair encoding of plain text, as a GGUF vocabulary describes it.

`vocabulary` always maps the pieces that merging may produce to their tokens. `rule` names how text is split first.
"""

from tokenizers import Regex, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Merger

from wavo.formats import token_types
from wavo.formats.model_file import ModelFile

_MERGES = "tokenizer.ggml.merges"
_PATTERNS = {"llama-bpe": token_types.LLAMA3_PATTERN, "gpt-4o": token_types.O200K_PATTERN}


def byte_level_merger(file: ModelFile, vocabulary: dict[str, int], rule: str) -> Merger:
    pattern = _PATTERNS.get(rule)
    steps: list[pre_tokenizers.PreTokenizer] = []
    if pattern:
        steps.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    elif rule == "smollm":
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    # Without a pattern, `use_regex` splits by GPT-2's, which the library has built in.
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern))

    # The tokenizers that have a pattern, Llama 3's and GPT-4o's, also take a word whole if the vocabulary has it.
    merger = Merger(models.BPE(vocabulary, _stored_merges(file, vocabulary), ignore_merges=bool(pattern)))
    merger.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return merger


def sentencepiece_merger(
    file: ModelFile, vocabulary: dict[str, int], types: list[int], unknown: int | None, adds_space: bool
) -> Merger:
    merges = _sentencepiece_merges(file, vocabulary, types)
    if unknown is None:
        model = models.BPE(vocabulary, merges, byte_fallback=True)
    else:
        piece = file.texts("tokenizer.ggml.tokens")[unknown]
        model = models.BPE(vocabulary | {piece: unknown}, merges, byte_fallback=True, unk_token=piece)

    merger = Merger(model)
    prefix = [normalizers.Prepend("▁")] if adds_space else []  # SentencePiece writes a space as "▁"
    merger.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    return merger


def _sentencepiece_merges(file: ModelFile, vocabulary: dict[str, int], types: list[int]) -> list[tuple[str, str]]:
    """Returns the merges, ranked by the score of the piece that each makes, or as listed if all scores are equal."""
    scores = file.numbers("tokenizer.ggml.scores", [0.0] * len(types))
    if len(scores) != len(types):
        file.refuse("its token scores do not fit its tokens")
    if len(set(scores)) == 1 and _MERGES in file.metadata:
        return _stored_merges(file, vocabulary)
    text_pieces = [piece for piece, token in vocabulary.items() if types[token] != token_types.BYTE]
    # Among equal scores the lower id is first, except that SentencePiece merges runs of spaces last.
    text_pieces.sort(key=lambda piece: (-scores[vocabulary[piece]], set(piece) == {"▁"}))
    return token_types.merges_of({piece: vocabulary[piece] for piece in text_pieces})


def _stored_merges(file: ModelFile, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """Returns the merges that the file lists, without those that would make a control token."""
    merges = []
    for merge in file.texts(_MERGES, []):
        left, _, right = merge.partition(" ")
        if left in vocabulary and right in vocabulary and left + right in vocabulary:
            merges.append((left, right))
    return merges
