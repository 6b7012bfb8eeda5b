"""Getting the speaker model's weights. The makers' hub is never asked: a server on loopback stands in for it."""

import http.server
import threading

import pytest
from huggingface_hub import constants

from wavo import ModelError
from wavo.hub import speaker_model
from wavo.hub.speaker_model import FILENAME, open_speaker_model


@pytest.fixture
def hub(speaker_weights, tmp_path, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            is_redirect = self.path != "/store"  # as hubs send a large file's reader on
            self.send_response(302 if is_redirect else server.status)
            self.send_header("Location", "/store")
            self.send_header("Content-Length", str(0 if is_redirect else len(server.content)))
            self.end_headers()
            self.wfile.write(b"" if is_redirect else server.content[: server.sent])

        def log_message(self, *details):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status, server.content, server.sent = 0, 200, speaker_weights.read_bytes(), None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(speaker_model, "URL", f"http://127.0.0.1:{server.server_port}/{FILENAME}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("WAVO_CACHE", str(tmp_path))
        monkeypatch.delenv("WAVO_SPEAKER_MODEL")
        yield server
        server.shutdown()


def test_it_is_fetched_once_and_again_if_the_copy_is_damaged(hub, tmp_path):
    assert open_speaker_model().tensors.keys() == open_speaker_model().tensors.keys() and hub.requests == 2
    (tmp_path / "speakers" / FILENAME).write_bytes(hub.content[:-1] + b"x")
    open_speaker_model()
    assert (tmp_path / "speakers" / FILENAME).read_bytes() == hub.content


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"status": 403, "sent": 0}, "403"), ({"sent": 1000}, "cut short"), ({"content": bytes(28_044_640)}, "SHA-256")],
    ids=["refused", "cut", "another file"],
)
def test_a_failed_download_keeps_nothing_and_says_where_to_get_it(hub, tmp_path, fault, message):
    vars(hub).update(fault)
    with pytest.raises(ModelError, match=rf"{message}.*by hand from http://127.*{FILENAME}.*WAVO_SPEAKER_MODEL"):
        open_speaker_model()
    assert list(tmp_path.iterdir()) == []


def test_offline_or_with_a_path_nothing_is_asked(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        open_speaker_model()
    monkeypatch.setenv("WAVO_SPEAKER_MODEL", str(tmp_path))
    with pytest.raises(ModelError, match=r"WAVO_SPEAKER_MODEL: .*campplus"):
        open_speaker_model()
    (tmp_path / FILENAME).write_bytes(b"another model")
    with pytest.raises(ModelError, match="damaged or another file"):
        open_speaker_model()
    (tmp_path / FILENAME).write_bytes(hub.content)
    assert open_speaker_model().architecture == "campplus" and hub.requests == 0
