"""A Hugging Face hub on loopback, with commits, outages and downloads that break off."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "org/repo"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        # The status of every answer, in an outage.
        self.status = None
        # How many more downloads of each file break off halfway.
        self.cuts = {}
        self.requests, self.downloads = [], []

    def push(self, files, ref="main"):
        """`files` is a folder, or contents by name. Returns the commit."""
        if not isinstance(files, dict):
            files = {path.name: path.read_bytes() for path in files.iterdir()}
        commit = self.refs[ref] = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        return commit

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        if hub.status:
            return self._answer(hub.status)
        route = rf"/api/models/{REPO}/(revision|tree)/([^/]+)|/{REPO}/(resolve)/([^/]+)/(.+)"
        if not (match := re.fullmatch(route, path)):
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        kind, revision, *name = map(unquote, filter(None, match.groups()))
        commit = hub.refs.get(revision, revision)
        if (files := hub.commits.get(commit)) is None:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if kind == "resolve":
            return self._file(commit, *name)
        listing = {"id": REPO, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        if kind == "tree":
            listing = [{"type": "file", "path": n, "size": len(files[n]), "oid": "0" * 40} for n in files]
        return self._answer(200, body=json.dumps(listing).encode())

    do_HEAD = do_GET

    def _file(self, commit, name):
        hub, headers = self.server, {"X-Repo-Commit": commit}
        if (body := hub.commits[commit].get(name)) is None:
            return self._answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
        sent = len(body)
        if self.command == "GET":
            hub.downloads.append(name)
            if hub.cuts.get(name):
                hub.cuts[name] -= 1
                sent //= 2
        return self._answer(200, headers, body, sent)

    def _answer(self, status, headers=None, body=b"", sent=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def log_message(self, *_):
        pass
