"""The kinds of token in a GGUF vocabulary, and what their pieces mean."""

import re
from collections.abc import Mapping

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # GGUF's numbers

# How byte-level vocabularies split text before merging. GGUF calls these two rules llama-bpe and gpt-4o.
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_CAPITALS, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K_PATTERN = (
    rf"{_LEAD}{_CAPITALS}*{_SMALL}+{_CONTRACTION}|{_LEAD}{_CAPITALS}+{_SMALL}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# A byte-level vocabulary spells each printable byte as itself, and the other 68 as the characters from U+0100 on.
_NOT_PRINTING = [*range(33), *range(127, 161), 173]
STAND_INS = {byte: chr(0x100 + index) for index, byte in enumerate(_NOT_PRINTING)}

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LONGEST_MERGED = 128  # characters, as in GPT-2's longest piece; splitting a piece takes quadratic time


def is_byte_piece(piece: str) -> bool:
    return _BYTE_PIECE.fullmatch(piece) is not None


def piece_bytes(piece: str) -> bytes:
    return bytes.fromhex(piece[3:5]) if is_byte_piece(piece) else piece.replace("▁", " ").encode()


def merges_of(pieces: Mapping[str, int]) -> list[tuple[str, str]]:
    """Returns every split of a piece into two other pieces, in the pieces' order. `pieces` maps them to token ids."""
    merges = []
    for piece in pieces:
        if len(piece) > _LONGEST_MERGED:
            continue
        splits = [(piece[:cut], piece[cut:]) for cut in range(1, len(piece))]
        known = [(left, right) for left, right in splits if left in pieces and right in pieces]
        merges += sorted(known, key=lambda pair: pieces[pair[0]])
    return merges
