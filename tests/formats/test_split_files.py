"""Models in several GGUF files."""

import shutil
import struct

import numpy as np
import pytest
from conftest import wavo
from gguf_copies import rewrite

from wavo import LanguageModel, ModelError
from wavo.formats.gguf import read_gguf
from wavo.hub.resolve import open_model

pytest_plugins = ["small_checkpoints"]


@pytest.fixture
def parts(text_gguf, tmp_path):
    files = rewrite(text_gguf, tmp_path / "model.gguf", tensors_each=5)
    assert [file.name for file in files] == [f"model-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    return files


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_part_gives_the_whole_model(text_gguf, tmp_path, small_first_shard):
    whole = read_gguf(text_gguf)
    for part in rewrite(text_gguf, tmp_path / "a.gguf", tensors_each=5, small_first_shard=small_first_shard):
        joined = open_model(part)
        assert list(joined.tensors) == list(whole.tensors) and joined.architecture == "llama"
        assert all(np.array_equal(joined.tensors[name].data, tensor.data) for name, tensor in whole.tensors.items())


def test_it_runs_and_info_tells_of_all_parts(text_gguf, parts):
    with LanguageModel.load(text_gguf, "cpu") as whole, LanguageModel.load(parts[2], "cpu") as joined:
        assert np.array_equal(joined.logits([1, 5, 9]), whole.logits([1, 5, 9]))
    rows = dict(line.split(maxsplit=1) for line in wavo("info", parts[1]).stdout.splitlines())
    assert rows["parts"] == "3 files" and rows["tensors"].startswith(f"{len(read_gguf(text_gguf).tensors)}: ")


def test_a_whole_model_may_have_the_name_of_a_part(text_gguf, tmp_path):
    assert open_model(shutil.copy(text_gguf, tmp_path / "a-00001-of-00002.gguf")).architecture == "llama"


def with_value(data, key, layout, value):
    at = data.index(key) + len(key) + 4
    return data[:at] + struct.pack(layout, value) + data[at + struct.calcsize(layout) :]


def test_a_part_that_is_wrong_is_named(text_gguf, parts, tmp_path):
    second, third = parts[1].read_bytes(), parts[2].read_bytes()
    smaller, larger = (rewrite(text_gguf, tmp_path / f"{each}" / "a.gguf", tensors_each=each) for each in (4, 6))
    cases = {
        "00002-of-00003.gguf: the file is truncated": second[:-100],
        "00002-of-00003.gguf: not a GGUF file": b"<html>Blocked</html>",
        "00002-of-00003.gguf: it should be part 2 of 3, but is part 3 of 3": third,
        "00002-of-00003.gguf: it should be part 2 of 3, but is part 2 of 2": larger[1].read_bytes(),
        "00002-of-00003.gguf: it should be part 2 of 3, but is part 1 of 1": text_gguf.read_bytes(),
        "00002-of-00003.gguf: it is from another split": smaller[1].read_bytes(),
        "00002-of-00003.gguf: .* another model": with_value(second, b"split.tensors.count", "<i", 99),
    }
    for cause, content in cases.items():
        parts[1].write_bytes(content)
        with pytest.raises(ModelError, match=cause):
            LanguageModel.load(parts[0], "cpu")
    parts[1].write_bytes(smaller[1].read_bytes())
    parts[0].write_bytes(smaller[0].read_bytes())
    with pytest.raises(ModelError, match="not from one split: they hold 10 of 12 tensors"):
        open_model(parts[0])
    parts[1].unlink()
    with pytest.raises(ModelError, match=r"one of 3 parts, and model-00002-of-00003\.gguf is not beside it"):
        open_model(parts[2])
    with pytest.raises(ModelError, match=r"found only by names like NAME-00001-of-00003\.gguf"):
        open_model(parts[0].rename(tmp_path / "renamed.gguf"))
    parts[2].write_bytes(with_value(third, b"split.count", "<H", 60_000))
    with pytest.raises(ModelError, match="60000 parts; the limit is 128"):
        open_model(parts[2])


def text(value):
    return struct.pack("<Q", len(value)) + value


# Keys, tensors, what follows the split's own keys, and the size to which zeros fill the file.
OVER_HALF = {
    "over the limit of 64 MiB": (1, 0, text(b"a") + struct.pack("<IIQ", 9, 0, 40 << 20), 41 << 20),
    "more than 2097152 strings": (1, 0, text(b"a") + struct.pack("<IIQ", 9, 8, 1_100_000), 9 << 20),
    "80004 keys": (40_000, 0, b"".join(text(b"%d" % key) + bytes(5) for key in range(40_000)), 1 << 20),
    "80000 tensors": (
        0,
        40_000,
        b"".join(text(b"%d" % name) + struct.pack("<IIQ", 0, 0, 4 * name) for name in range(40_000)),
        2 << 20,
    ),
}


@pytest.mark.parametrize("cause", OVER_HALF)
def test_the_limits_hold_for_all_parts_together(tmp_path, cause):
    keys, tensors, content, size = OVER_HALF[cause]
    for index in range(2):
        place = text(b"split.no") + struct.pack("<IH", 2, index) + text(b"split.count") + struct.pack("<IH", 2, 2)
        with (tmp_path / f"a-0000{index + 1}-of-00002.gguf").open("wb") as file:
            file.write(b"GGUF" + struct.pack("<IQQ", 3, tensors, keys + 2) + place + content)
            file.truncate(size)
    with pytest.raises(ModelError, match=f"00002-of-00002.gguf: .*{cause}"):
        read_gguf(tmp_path / "a-00001-of-00002.gguf")
