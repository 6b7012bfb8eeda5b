"""The rule for files that are in the way, and the marker of an unfinished transcript."""

import errno
import os
import stat
import subprocess
import sys
import tempfile
import time
import warnings
from types import SimpleNamespace

import pytest
from transcripts import contents, said, transcript_of

from wavo import OutputError, WavoWarning, fs, write_transcript


def write(text, path, *, partial=False, overwrite=False):
    """Returns what was warned of."""
    with warnings.catch_warnings(record=True, action="always", category=WavoWarning) as caught:
        write_transcript(transcript_of(said(text), partial=partial), path, overwrite=overwrite)
    return [str(warning.message) for warning in caught]


@pytest.fixture(params=["hard links", "no hard links"])
def folder(request, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))  # as FAT does

    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", refuse)
    return tmp_path


def test_different_content_is_kept_and_identical_content_is_not(folder):
    path = folder / "a.txt"
    assert write("one", path) == write("one", path) == []
    assert write("two", path) == [f"{path}: what it held is kept as {path}.~1~"]
    write("six", path)
    assert contents(folder) == {"a.txt": b"six\n", "a.txt.~1~": b"one\n", "a.txt.~2~": b"two\n"}
    (folder / "a.txt.~1~").unlink()
    write("ten", path)
    assert write("end", path, overwrite=True) == []
    assert contents(folder) == {"a.txt": b"end\n", "a.txt.~2~": b"two\n", "a.txt.~3~": b"six\n"}


def test_the_library_replaces_by_default(tmp_path):
    for text in ("one", "two"):
        write_transcript(transcript_of(said(text)), tmp_path / "a.txt")
    assert contents(tmp_path) == {"a.txt": b"two\n"}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("mode", [0o600, 0o444, 0o666])
def test_a_replaced_file_keeps_its_permissions(folder, mode, overwrite):
    path = folder / "a.txt"
    path.write_text("old")
    path.chmod(mode)
    os.utime(path, (1, 1))
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    write("new", path, overwrite=overwrite)
    statuses = [each.stat() for each in folder.iterdir()]
    assert [(stat.S_IMODE(it.st_mode), it.st_uid, it.st_gid) for it in statuses] == [(mode, *owner)] * (2 - overwrite)
    assert path.read_text() == "new\n" and path.stat().st_mtime > 1


def test_a_new_file_gets_the_usual_permissions(folder):
    write("new", folder / "a.txt")
    (folder / "usual").touch()
    assert (folder / "a.txt").stat().st_mode == (folder / "usual").stat().st_mode


def test_links(tmp_path):
    real, link = tmp_path / "real" / "a.txt", tmp_path / "link.txt"
    write("old", real)
    link.symlink_to(real)
    (tmp_path / "hard.txt").hardlink_to(real)
    assert write("new", link) == [f"{link}: what it held is kept as {real}.~1~"]
    assert link.is_symlink() and (tmp_path / "hard.txt").read_text() == "old\n"
    assert contents(real.parent) == {"a.txt": b"new\n", "a.txt.~1~": b"old\n"}
    (tmp_path / "loop.txt").symlink_to("loop.txt")
    with pytest.raises(OutputError, match=r"loop\.txt: cannot write: Too many levels"):
        write("new", tmp_path / "loop.txt")


def test_the_longest_names_have_backups_and_markers_of_their_own(tmp_path):
    first, second = (tmp_path / ("語" * 83 + f"-{number}.txt") for number in (1, 2))
    for path, text in [(first, "a"), (first, "b"), (first, "c"), (second, "d"), (second, "e")]:
        write(text, path, partial=True)
    write("c", first)
    assert sorted(contents(tmp_path).values()) == [b"", b"a\n", b"b\n", b"c\n", b"d\n", b"e\n"]


def test_runs_at_once_lose_nothing(tmp_path):
    script = """if True:
        import sys, warnings, wavo
        from transcripts import said, transcript_of
        warnings.simplefilter("ignore")
        print(flush=True), input()
        for number in range(40):
            wavo.write_transcript(transcript_of(said(f"{sys.argv[2]}{number}")), sys.argv[1], overwrite=False)
    """
    options = {"env": os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, "stdin": -1, "stdout": -1}
    runs = [subprocess.Popen([sys.executable, "-c", script, tmp_path / "a.txt", name], **options) for name in "abc"]
    for run in runs:
        run.stdout.readline()
    for run in runs:
        os.write(run.stdin.fileno(), b"\n")
    assert [(run.communicate(), run.returncode)[1] for run in runs] == [0] * 3
    expected = [f"{name}{number}\n".encode() for name in "abc" for number in range(40)]
    assert sorted(contents(tmp_path).values()) == sorted(expected)


def test_a_run_that_takes_the_name_in_between_is_kept_too(tmp_path, monkeypatch):
    path, replace = tmp_path / "a.txt", os.replace
    write("old", path)

    def then_another_run(*names):
        replace(*names)
        monkeypatch.undo()
        path.write_text("other\n")

    monkeypatch.setattr(os, "replace", then_another_run)
    assert len(write("new", path)) == 2
    assert contents(tmp_path) == {"a.txt": b"new\n", "a.txt.~1~": b"old\n", "a.txt.~2~": b"other\n"}


def test_a_marker_comes_before_a_partial_file_and_goes_after_a_complete_one(tmp_path, monkeypatch):
    path, link, was_marked = tmp_path / "a.txt", os.link, []
    write("all of it", path)

    def watching(*names):
        link(*names)
        was_marked.append((tmp_path / "a.txt.partial").exists())

    monkeypatch.setattr(os, "link", watching)
    write("all", path, partial=True)
    assert contents(tmp_path) == {"a.txt": b"all\n", "a.txt.partial": b"", "a.txt.~1~": b"all of it\n"}
    write("all again", path)
    assert was_marked == [True, True] and not (tmp_path / "a.txt.partial").exists()


def test_a_partial_file_that_cannot_be_written_leaves_the_old_one_unmarked(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write("old", tmp_path / "a.txt")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OutputError, match="No space"):
        write("new", tmp_path / "a.txt", partial=True)
    assert contents(tmp_path) == {"a.txt": b"old\n"}


def test_someone_elses_file_with_a_markers_name_is_kept(tmp_path):
    (tmp_path / "a.txt.partial").write_text("notes")
    write("part", tmp_path / "a.txt", partial=True)
    write("part", tmp_path / "a.txt")
    assert contents(tmp_path) == {"a.txt": b"part\n", "a.txt.partial.~1~": b"notes"}


def test_a_large_folder_is_not_listed_for_each_backup(tmp_path, monkeypatch):
    (tmp_path / "0.txt.~7~").touch()
    for number in range(200):
        (tmp_path / f"{number}.txt").write_text("old")
    listings, listdir = [], os.listdir
    # A listing of a million files takes a second or more.
    monkeypatch.setattr(os, "listdir", lambda folder: listings.append(time.sleep(0.5)) or listdir(folder))
    with pytest.warns(WavoWarning):
        for number in (*range(200), 0):
            fs.write_atomically(tmp_path / f"{number}.txt", os.urandom(8), overwrite=False)
    assert len(listings) < 5 and (tmp_path / "0.txt.~8~").read_text() == "old" and (tmp_path / "0.txt.~9~").exists()


def test_a_folder_that_refuses_writing_is_tried_once(tmp_path, monkeypatch):
    """On Windows, `tempfile` takes the refusal for a name that is in use."""
    tries = []

    def refuse(path, *arguments, **more):
        tries.append(path)
        assert len(tries) == 1
        raise PermissionError(13, "Access is denied")

    with monkeypatch.context() as patched, pytest.raises(PermissionError):
        patched.setattr(os, "open", refuse)
        patched.setattr(tempfile, "_os", SimpleNamespace(**vars(os) | {"name": "nt"}))
        fs.require_writable(tmp_path)
