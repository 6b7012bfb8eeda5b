"""Tells which of a folder's files are plainly not recordings. When in doubt, a file is tried."""

import os
import re

_MEDIA = re.compile(
    r"\.(wave?|w64|rf64|bwf|aif[fc]?|au|caf|flac|mp[234]|m4[abv]|aac|og[agv]|opus|spx|wm[av]|amr|3gp|ac3|mk[av]|webm|mov"
    r"|avi|flv|mpe?g|m2?ts|g722|[au]l|(a|u|mu)law|gsm)\Z",
    re.IGNORECASE,
)
_TEXT = "txt|json|jsonl|srt|vtt|tsv|csv|md|html?|xml|log|ini|cue|m3u8?|textgrid|eaf|partial|~[0-9]+~"
_DOCUMENTS = "pdf|rtf|docx?|xlsx?|pptx?|od[tsp]|pages|numbers|key|epub|db|sqlite3?|parquet|npy|npz|gguf"
_PICTURES = "jpe?g|png|gif|bmp|tiff?|webp|heic|ico|psd|thm"
_OTHERS = "zip|gz|tgz|bz2|xz|zst|tar|7z|rar|iso|dmg|exe|dll|pyc|lnk|aup3?|pkf?|sfk|asd|reapeaks|part|crdownload"
_NOT_MEDIA = re.compile(rf"(\.({_TEXT}|{_DOCUMENTS}|{_PICTURES}|{_OTHERS})|~)\Z", re.IGNORECASE)
_HIDDEN = (".", "~$", "$RECYCLE.BIN", "System Volume Information", "lost+found", "__MACOSX", "@eaDir")
_BINARY = re.compile(rb"[\x00-\x08\x0e-\x1a]")


def is_hidden(name: str) -> bool:
    """Or made by a system for itself."""
    return name.startswith(_HIDDEN)


def may_be_a_recording(entry: os.DirEntry[str]) -> bool:
    """One that cannot be opened may be, so that it is reported."""
    if _NOT_MEDIA.search(entry.name):
        return False
    try:
        if not entry.is_file():  # a pipe or a device would never end
            return not os.path.exists(entry) and bool(_MEDIA.search(entry.name))
        return bool(_MEDIA.search(entry.name)) or not _is_text(entry)
    except OSError:
        return True


def _is_text(entry: os.DirEntry[str]) -> bool:
    with open(entry, "rb") as file:
        return not _BINARY.search(file.read(4096))
