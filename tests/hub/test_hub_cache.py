"""Holds what wavo knows of the hub's cache to caches that the real client wrote."""

import hashlib
import http.server
import threading
from pathlib import Path

import pytest
from conftest import python, wavo

REPOSITORY, FORK = "handy-computer/moonshine-tiny-gguf", "someone/fork"
Q8_0, F16 = "moonshine-tiny-Q8_0.gguf", "moonshine-tiny-F16.gguf"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        data = self.server.content
        self.send_response(200 if data else 404)
        if not data:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("X-Repo-Commit", self.server.revision)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.content)

    def log_message(self, *details):
        pass


class Cache:
    def __init__(self, folder, server):
        self.folder, self.server = folder / "hub", server
        self.env = {"HF_HUB_CACHE": str(self.folder), "WAVO_CACHE": str(folder / "wavo"), "HF_HUB_OFFLINE": "1"}

    def download(self, filename, content, revision="a", repository=REPOSITORY):
        """As `hf download` does, with the hub's branch at `revision`. With no content, the hub lacks the file."""
        self.server.content, self.server.revision = content, revision * 40
        script = """if True:
            import contextlib, sys, huggingface_hub.errors
            with contextlib.suppress(huggingface_hub.errors.RemoteEntryNotFoundError):
                print(huggingface_hub.hf_hub_download(*sys.argv[1:]), end="")
        """
        online = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server.server_port}", "HF_HUB_OFFLINE": "0"}
        online |= {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        return Path(python(script, repository, filename, env=self.env | online))

    def found(self):
        """Fails if finding it imports the client."""
        script = """if True:
            import sys
            from wavo.hub.resolve import locate
            print(locate("moonshine-tiny"), end="")
            assert "huggingface_hub.utils" not in sys.modules
        """
        return Path(python(script, env=self.env))

    def holds(self, content):
        return any(path.read_bytes() == content for path in self.folder.rglob("*") if path.is_file())


@pytest.fixture
def cache(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "home").symlink_to(tmp_path / "disk")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield Cache(tmp_path / "home", server)
        server.shutdown()


def test_the_file_that_the_client_gave_last_is_found_without_it(cache):
    for revision in "bca":
        assert cache.download(Q8_0, revision.encode(), revision) == cache.found()


def test_a_repository_that_the_clients_scan_leaves_out_is_found_and_removed(cache):
    path = cache.download(Q8_0, b"weights", "a")
    cache.download(F16, b"", "b")
    assert python("import huggingface_hub as hub; print(len(hub.scan_cache_dir().repos))", env=cache.env) == "0\n"
    assert cache.found() == path
    wavo("rm", "moonshine-tiny", env=cache.env)
    assert not cache.holds(b"weights")


def test_removing_a_type_takes_every_revision_of_it_and_nothing_else(cache):
    cache.download(Q8_0, b"old", "a")
    cache.download(Q8_0, b"same", "b")
    other = cache.download(F16, b"same", "b")
    wavo("rm", "moonshine-tiny:q8_0", env=cache.env)
    assert not cache.holds(b"old") and cache.found() == other and other.read_bytes() == b"same"


@pytest.mark.parametrize("name", ["moonshine-tiny", "moonshine-tiny:q8_0"])
def test_shared_content_is_freed_only_when_no_other_repository_has_it(cache, name):
    # The client shares only what comes by Xet, which the stand-in does not speak.
    store = pytest.importorskip("huggingface_hub.utils._shared_blobs", reason="this client shares no content")

    def download_shared(content, repository):
        path = cache.download(Q8_0, content, repository=repository)
        place = {"blob_path": str(path.resolve()), "cache_dir": cache.folder.resolve(), "expected_size": len(content)}
        store.publish_blob_to_shared_store(xet_hash=hashlib.sha256(content).hexdigest(), **place)
        assert path.resolve().is_relative_to(cache.folder.resolve() / "blobs")
        return path

    download_shared(b"alone" * 100_000, REPOSITORY)
    assert "freed 0.5 MB" in wavo("rm", name, env=cache.env).stderr
    assert not cache.holds(b"alone" * 100_000)

    ours, theirs = (download_shared(b"shared" * 100_000, repository) for repository in (REPOSITORY, FORK))
    assert "freed 0.0 MB" in wavo("rm", name, env=cache.env).stderr
    assert not ours.exists() and theirs.read_bytes() == b"shared" * 100_000
    assert "freed 0.6 MB" in wavo("rm", name.replace("moonshine-tiny", FORK), env=cache.env).stderr
    assert not cache.holds(b"shared" * 100_000)
