"""A Hugging Face Hub on loopback, with as much of its API as `huggingface_hub` downloads by."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api


class Hub:
    def __init__(self, url):
        self.url = url
        self.requests = []  # the method and the path of each
        self.downloads = []  # the names of the files that were sent whole
        self.withheld = set()  # files that a broken network keeps from arriving
        self.token = None  # if it is set, every request must carry it
        self._commits, self._refs = {}, {}

    def push(self, name, folder, branch="main"):
        """Makes the folder's files a commit of the repository. Returns the commit."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(f"{name} {len(self._commits)}".encode()).hexdigest()
        self._commits[name, commit] = files
        self._refs[name, branch] = commit
        return commit

    def answer(self, method, path, byte_range):
        """The status, the headers and the body."""
        self.requests.append((method, path))
        if about := re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?", path):
            return self._describe(about[1], about[2] or "main")
        routes = r"/api/models/([^/]+/[^/]+)/tree/([^/]+)()", r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)"
        if not (found := next(filter(None, (re.fullmatch(each, path) for each in routes)), None)):
            return 404, {}, b""
        name, revision, file = found.groups()
        commit = self._refs.get((name, revision), revision)
        if (files := self._commits.get((name, commit))) is None:
            is_known = any(name == each for each, _ in self._refs)
            return 404, {"X-Error-Code": "RevisionNotFound" if is_known else "RepoNotFound"}, b""
        if not file:
            tree = [
                {"type": "file", "path": each, "size": len(data), "oid": _digest(data)}
                for each, data in files.items()
            ]
            return 200, {}, json.dumps(tree).encode()
        if file in self.withheld:
            return 403, {}, b""
        if file not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[file])}"'}
        if byte_range:
            first, last = map(int, re.findall(r"\d+", byte_range))
            return 206, headers, files[file][first : last + 1]
        if method == "GET":
            self.downloads.append(file)
        return 200, headers, files[file]

    def _describe(self, name, revision):
        commit = self._refs.get((name, revision), revision)
        if (name, commit) not in self._commits:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        return 200, {}, json.dumps({"id": name, "sha": commit}).encode()


def _digest(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def running_hub():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            status, headers, body = hub.answer(self.command, path, self.headers["Range"])
            if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
                status, headers, body = 401, {"X-Error-Code": "GatedRepo"}, b""
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub = Hub(f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()


@contextlib.contextmanager
def hub_in_use(cache, monkeypatch):
    """The library reads its variables once, on import, so its constants are set here."""
    with running_hub() as running:
        layout = "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", running.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", running.url + layout)
        monkeypatch.setattr(hf_api.api, "endpoint", running.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield running
