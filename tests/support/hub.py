"""As much of the Hugging Face Hub as one private repository needs, on a free loopback port."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

from huggingface_hub import constants


class Hub(ThreadingHTTPServer):
    def __init__(self, token):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.token = token
        self.files, self.commit = {}, ""
        self.downloaded, self.n_requests = [], 0

    def push(self, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.commit = _digest(b"".join(self.files.values()))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlparse(self.path).path
        hub.n_requests += 1
        if self.headers["Authorization"] != f"Bearer {hub.token}":
            self.send_error(401)
            return
        if "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(x), "oid": _digest(x)} for name, x in hub.files.items()]
            body = json.dumps(tree).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in hub.files]
            body = json.dumps({"id": "owner/name", "sha": hub.commit, "siblings": siblings}).encode()
        else:
            name = path.rpartition("/")[2]
            body = hub.files[name]
            hub.downloaded += [name] * (self.command == "GET")
        self.send_response(200)
        for header in {"X-Repo-Commit": hub.commit, "ETag": _digest(body), "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def private_hub(token, cache, monkeypatch):
    """While it is open, huggingface_hub turns to it."""
    with Hub(token) as hub, monkeypatch.context() as patch:
        url = f"http://127.0.0.1:{hub.server_port}"
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
