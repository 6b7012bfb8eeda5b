"""Who may use the server."""

import socket
import subprocess
import sys

import httpx2
import openai
import pytest
import websockets
from conftest import ROOT, SAMPLE, WORDS, wavo, words_of
from servers import connect, post, sdk, serving
from websockets.sync.client import connect as connect_bare

KEY, SITE = "s3cret/+=", "https://notes.example"


@pytest.fixture(scope="module")
def guarded(tiny_path):
    allowed = "--allow-origin", f"{SITE}:443/", "--allow-host", "Speech.example"
    with serving("-m", tiny_path, *allowed, env={"WAVO_API_KEY": KEY}) as running:
        yield running


def handshake(server, path="/v1/realtime", host="127.0.0.1", **options):
    try:
        link = socket.create_connection(("127.0.0.1", server.port))
        with connect_bare(f"ws://{host}:{server.port}{path}", sock=link, **options):
            return 101
    except websockets.InvalidStatus as refusal:
        return refusal.response.status_code


def test_it_listens_on_loopback(server):
    assert f"on http://127.0.0.1:{server.port} and for Wyoming on tcp://127.0.0.1:" in server.log


def test_the_key(guarded):
    with sdk(guarded, KEY) as client:
        assert words_of(client.audio.transcriptions.create(model="tiny", file=SAMPLE).text) == WORDS
    with connect(guarded, KEY):
        pass
    assert handshake(guarded, subprotocols=["realtime", "openai-insecure-api-key.s3cret%2F+%3D"]) == 101
    for key in ("wrong", KEY[:-1], KEY + "x"):
        with sdk(guarded, key) as client, pytest.raises(openai.AuthenticationError):
            client.audio.transcriptions.create(model="tiny", file=SAMPLE)
    assert post(guarded, b"x", {"Authorization": b"Bearer \xff"}).status_code == 401
    assert handshake(guarded) == handshake(guarded, "/page/listen") == 401
    statuses = {"/": 200, "/health": 200, "/static/main.js": 200, "/metrics": 401, "/v1/models": 401}
    assert {path: httpx2.get(guarded.url + path).status_code for path in statuses} == statuses
    assert httpx2.get(f"{guarded.url}/static/%2e%2e%2fguard.py").status_code == 404
    assert httpx2.post(f"{guarded.url}/page/transcribe").status_code == 401
    assert KEY not in guarded.log


@pytest.mark.parametrize("origin", ["https://evil.example", "null", "http://127.0.0.1:1", SITE, ""])
def test_another_origin_is_refused(server, origin):
    assert post(server, b"x", {"Origin": origin}).json()["error"]["code"] == "origin_not_allowed"
    assert handshake(server, additional_headers={"Origin": origin}) == 403


@pytest.mark.parametrize("host", ["evil.example", "127.0.0.1.evil.example", "localhost.evil.example", "192.0.2.1"])
def test_a_foreign_host_is_refused(server, host):
    headers = {"Host": f"{host}:{server.port}", "Origin": f"http://{host}:{server.port}"}
    assert httpx2.get(server.url, headers=headers).json()["error"]["code"] == "host_not_allowed"
    assert handshake(server, host=host) == 403


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:80", "[::1]:8000", "127.0.0.1", "speech.example:8000"])
def test_its_own_names(guarded, host):
    headers = {"Host": host, "Origin": f"http://{host.lower()}"}
    assert httpx2.get(f"{guarded.url}/health", headers=headers).status_code == 200


def test_an_allowed_origin_gets_cors_and_still_needs_the_key(guarded):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, allowed in ((SITE, SITE), ("https://evil.example", None)):
        response = httpx2.options(f"{guarded.url}/v1/audio/transcriptions", headers={"Origin": origin} | asking)
        assert response.headers.get("Access-Control-Allow-Origin") == allowed
    response = post(guarded, b"x", {"Origin": SITE})
    assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (401, SITE)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--host", "192.0.2.1"], "other machines can reach 192.0.2.1; set WAVO_API_KEY"),
        (["--api-key", ""], "not empty"),
        (["--allow-origin", "*"], "an origin is like"),
        (["--allow-host", "https://p.test/"], "a host is one name"),
        (["--port", "70000"], "a port is from 0 to 65535"),
        (["--max-live", "0"], "more than 0"),
        (["--wyoming-host", "127.0.0.1"], "needs --wyoming-port"),
    ],
)
def test_unsafe_or_wrong_flags(arguments, cause):
    done = wavo("serve", "-m", "absent.gguf", *arguments, check=False)
    assert done.returncode == 2 and cause in done.stderr


def test_a_port_in_use_and_two_of_one_id(server, tiny_path):
    assert "Address already in use" in wavo("serve", "--port", server.port, "-m", "absent.gguf", check=False).stderr
    assert "two models have the id tiny" in wavo("serve", "--port", 0, *["-m", tiny_path] * 2, check=False).stderr


_BEYOND_LOOPBACK = """
import socket, subprocess, sys, urllib.request
from benchmarks.server import running_server
subprocess.run("ip link set lo up && ip address add 192.0.2.1/32 dev lo", shell=True, check=True)
with running_server("-m", sys.argv[1], "--host", "0.0.0.0", "--no-api-key", "--wyoming-port", 0) as server:
    print(urllib.request.urlopen(f"http://192.0.2.1:{server.port}/v1/models").status)
    print([socket.socket().connect_ex((host, server.wyoming_port)) == 0 for host in ("127.0.0.1", "192.0.2.1")])
"""


def test_wyoming_stays_on_loopback_when_the_rest_leaves_it(tiny_path):
    """In a network of its own, with no way out."""
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", _BEYOND_LOOPBACK, tiny_path]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "200\n[True, False]\n"
