"""A stand-in for the Hugging Face hub on loopback, for the real client to talk to."""

import hashlib
import http.server
import json
import resource
import socket
import threading
import time
import urllib.parse
from pathlib import Path

import pytest
from conftest import new_cache, python, wavo
from onnx_exports import export_files, small_graphs


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.files, self.requests = {}, []
        self.status, self.cuts = None, []  # `cuts`: how many bytes each of the next responses delivers
        self.refused = ()  # how the paths begin that get HTTP 403
        self.delay = 0  # seconds before each body
        self.revisions = ["a"]  # where the branch is for each of the next downloads; it stays at the last
        self.env = {
            "HF_HUB_OFFLINE": "0",
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(folder / "hf"),
            "HF_HUB_CACHE": str(folder / "hf" / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "WAVO_CACHE": new_cache(folder / "wavo"),
            "NO_PROXY": "127.0.0.1",
        }

    def publish(self, name, path, type_name="Q8_0"):
        self.files[f"/handy-computer/{name}-gguf/resolve/main/{name}-{type_name}.gguf"] = path.read_bytes()

    def publish_export(self, repository):
        self.publish_files(repository, export_files(*small_graphs()) | {"onnx/encoder_model_fp16.onnx": b"unused"})

    def publish_files(self, repository, files):
        self.files |= {f"/{repository}/resolve/main/{name}": data for name, data in files.items()}

    def names_in(self, repository):
        prefix = f"/{repository}/resolve/main/"
        return [path.removeprefix(prefix) for path in self.files if path.startswith(prefix)]

    def download(self, *repositories):
        """As another program would: every file that is there, and no request for one that is not."""
        script = """if True:
            import json, sys, huggingface_hub
            for repository, name in json.loads(sys.argv[1]):
                print(huggingface_hub.hf_hub_download(repository, name))
        """
        wanted = [(repository, name) for repository in repositories for name in self.names_in(repository)]
        return [Path(line) for line in python(script, json.dumps(wanted), env=self.env).splitlines()]

    def asked_for(self, repository):
        prefix = f"/{repository}/resolve/main/"
        return {path.removeprefix(prefix) for _, path, _ in self.requests if path.startswith(prefix)}

    def wavo(self, *arguments, env=(), **options):
        return wavo(*arguments, env=self.env | dict(env), **options)

    def locate(self, *names, env=()):
        """The path of each model, or the message of its error."""
        return self._each("wavo.hub.resolve", "locate", names, env)

    def remove(self, *names):
        """The bytes that removing each one freed, or the message of its error."""
        return self._each("wavo.hub.removal", "remove", names, ())

    def _each(self, module, function, names, env):
        """In one process, since importing the client takes longer than all the rest."""
        script = f"""if True:
            import json, sys, wavo
            from {module} import {function}
            for name in sys.argv[1:]:
                try:
                    print(json.dumps({function}(name), default=str))
                except wavo.ModelError as error:
                    print(json.dumps(str(error)))
        """
        return list(map(json.loads, python(script, *names, env=self.env | dict(env)).splitlines()))

    def pull_onto_a_full_disk(self, name):
        limit = (1 << 20, 1 << 20)
        return self.wavo("pull", name, check=False, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))

    def present(self):
        return [line.split()[0] for line in self.wavo("models").stdout.splitlines() if "yes (" in line]


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.path = urllib.parse.unquote(self.path.partition("?")[0])
        data, first = self.content(), int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        self.server.requests.append((self.command, self.path, first))
        status = 403 if self.path.startswith(self.server.refused) else self.server.status
        if status or data is None:
            self.send_error(status or 404)
            return None
        self.send_response(206 if first else 200)
        if first:
            self.send_header("Content-Range", f"bytes {first}-{len(data) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(data) - first))
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("X-Repo-Commit", self.server.revisions[0] * 40)
        self.end_headers()
        return data[first:]

    def do_GET(self):
        if data := self.do_HEAD():
            time.sleep(self.server.delay)
            if len(self.server.revisions) > 1 and "/resolve/" in self.path:
                del self.server.revisions[0]
            self.wfile.write(data[: self.server.cuts.pop(0)] if self.server.cuts else data)

    def content(self):
        repository = self.path.removeprefix("/api/models/")
        if repository != self.path and (names := self.server.names_in(repository)):
            return json.dumps({"id": repository, "siblings": [{"rfilename": name} for name in names]}).encode()
        return self.server.files.get(self.path)

    def log_message(self, *details):
        pass


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["offline mode", "closed port"])
def no_hub(request):
    """The environment of a machine that cannot reach the hub."""
    with socket.socket() as held:  # bound, so that nothing else takes the port, and never listening
        held.bind(("127.0.0.1", 0))
        closed = {"HF_ENDPOINT": f"http://127.0.0.1:{held.getsockname()[1]}"}
        yield closed if request.param == "closed port" else {"HF_HUB_OFFLINE": "1"}
