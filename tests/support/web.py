"""Web servers on loopback: plain files, and the part of the Hugging Face Hub's API that its client uses."""

import base64
import hashlib
import json
import math
import re
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "1234567890abcdef1234567890abcdef12345678"
TOKEN = "hf_of_a_reader"
WRITER_TOKEN = "hf_of_a_writer"


@dataclass
class HubRules:
    """How the fake Hub restricts access. `lifts` records when each rate limit in `limited` ends."""

    gated: bool = False
    private: bool = False
    outages: int = 0  # how many requests get a 503
    limited: dict = field(default_factory=dict)  # "api" or "resolvers": seconds of 429 from its first request
    lifts: dict = field(default_factory=dict)


class _Files(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.route(unquote(urlsplit(self.path).path))

    do_HEAD = do_GET

    def route(self, path):
        self.send_file(self.server.root / path.lstrip("/"))

    def send_file(self, path):
        fault = self.server.before(self, path)
        if fault in ("unavailable", "forbidden"):
            return self.send(503 if fault == "unavailable" else 403, b"")
        if not path.is_file():
            return self.send(404, b"", {"X-Error-Code": "EntryNotFound"})
        data = path.read_bytes()
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": COMMIT}
        if self.server.ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            start = int(span[1])
            stop = min(int(span[2] or len(data)) + 1, len(data))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            status = 206
            data = data[start:stop]
        else:
            status = 200
        if self.command == "GET":
            self.server.served.append((path.relative_to(self.server.root).as_posix(), len(data)))
        self.send(status, data, headers, cut=fault == "cut")

    def send(self, status, data, headers=None, cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(data)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if cut else data)

    def send_json(self, value):
        self.send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})


class _Hub(_Files):
    """Serves the root as any repository, under the server's `rules`."""

    def refusal(self, path):
        """As the Hub documents it: a gated repository lists its files to anyone, and a private one does not."""
        rules = self.server.rules
        kind = "api" if path.startswith("/api/") else "resolvers"
        if kind in rules.limited:
            lifts = rules.lifts.setdefault(kind, time.monotonic() + rules.limited[kind])
            if (left := lifts - time.monotonic()) > 0:
                return 429, {"RateLimit": f'"{kind}";r=0;t={math.ceil(left)}'}
        if rules.outages:
            rules.outages -= 1
            return 503, {}
        token = self.headers.get("Authorization")
        if token != f"Bearer {TOKEN}":
            if rules.private:
                return 404 if token else 401, {"X-Error-Code": "RepoNotFound"}
            if rules.gated and kind == "resolvers":
                return 403 if token else 401, {"X-Error-Code": "GatedRepo"}
        return None

    def route(self, path):
        root = self.server.root
        if refusal := self.refusal(path):
            self.server.refused.append((path, refusal[0]))
            return self.send(refusal[0], b"{}", refusal[1])
        if match := re.fullmatch(r"(?:/datasets)?/[^/]+/[^/]+/resolve/[^/]+/(.+)", path):
            return self.send_file(root / match[1])
        if "/missing" in path:
            return self.send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if match := re.fullmatch(r"/api/\w+/[^/]+/[^/]+/tree/[^/]+/?(.*)", path):
            if not (folder := root / match[1]).is_dir():
                return self.send(404, b"{}", {"X-Error-Code": "EntryNotFound"})
            recursive = parse_qs(urlsplit(self.path).query).get("recursive", [""])[0].lower() == "true"
            return self.send_json(
                [self.describe(each) for each in (folder.rglob("*") if recursive else folder.iterdir())]
            )
        files = [self.describe(each) for each in root.rglob("*") if each.is_file()]
        self.send_json(
            {"id": "owner/name", "sha": COMMIT, "siblings": [each | {"rfilename": each["path"]} for each in files]}
        )

    def do_POST(self):
        paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.send_json([self.describe(self.server.root / path) for path in paths if (self.server.root / path).exists()])

    def describe(self, path):
        data = path.read_bytes() if path.is_file() else b""
        digest = hashlib.sha256(data).hexdigest()
        entry = {"type": "file" if path.is_file() else "directory", "oid": digest[:40], "size": len(data)}
        if path.suffix == ".safetensors":
            entry["lfs"] = {"size": len(data), "sha256": digest, "oid": digest, "pointerSize": 130}
        return entry | {"path": path.relative_to(self.server.root).as_posix()}


@dataclass
class PushedRepository:
    """What the writable Hub holds of one repository."""

    private: bool
    files: dict = field(default_factory=dict)  # by name, the content
    titles: dict = field(default_factory=dict)  # by name, the title of the last commit that changed the file


class _WritableHub(_Files):
    """Takes commits into the server's `repositories`, from the holder of WRITER_TOKEN. Weights come through LFS."""

    def do_GET(self):
        repository = self.repository()
        if repository:
            self.send_json({"id": "owner/name", "sha": COMMIT, "private": repository.private})

    def do_PUT(self):
        self.server.blobs[self.path.removeprefix("/blobs/")] = self.body()
        self.send(200, b"")

    def do_POST(self):
        body = self.body()
        if self.headers.get("Authorization") != f"Bearer {WRITER_TOKEN}":
            return self.send(403, b"{}")
        if self.path == "/api/validate-yaml":
            return self.send_json({})
        if self.path == "/api/repos/create":
            return self.create(json.loads(body))
        if self.path.endswith("/info/lfs/objects/batch"):
            blobs = json.loads(body)["objects"]
            links = [{"actions": {"upload": {"href": f"{self.server.url}/blobs/{blob['oid']}"}}} for blob in blobs]
            return self.send_json({"objects": [blob | link for blob, link in zip(blobs, links, strict=True)]})
        repository = self.repository()
        if repository:
            action = {"paths-info": self.paths_info, "preupload": self.preupload, "commit": self.commit}
            action[self.path.split("/")[5]](repository, body)

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def repository(self):
        repository = self.server.repositories.get("/".join(urlsplit(self.path).path.split("/")[3:5]))
        if not repository:
            self.send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        return repository

    def create(self, request):
        name = f"{request['organization']}/{request['name']}"
        status = 409 if name in self.server.repositories else 200
        self.server.repositories.setdefault(name, PushedRepository(private=request.get("visibility") == "private"))
        self.send(status, json.dumps({"url": f"{self.server.url}/{name}"}).encode())

    def paths_info(self, repository, body):
        entries = []
        for path in repository.files.keys() & parse_qs(body.decode())["paths"]:
            commit = {"id": COMMIT, "title": repository.titles[path], "date": "2026-01-01T00:00:00.000Z"}
            entries.append({"type": "file", "path": path, "size": 0, "oid": COMMIT, "lastCommit": commit})
        self.send_json(entries)

    def preupload(self, repository, body):
        files = json.loads(body)["files"]
        for file in files:
            file["uploadMode"] = "lfs" if file["path"].endswith((".safetensors", ".mp4")) else "regular"
            file["shouldIgnore"] = False
        self.send_json({"files": files})

    def commit(self, repository, body):
        header, *changes = [json.loads(line)["value"] for line in body.splitlines()]
        for change in changes:
            content = self.server.blobs[change["oid"]] if "oid" in change else base64.b64decode(change["content"])
            repository.files[change["path"]] = content
            repository.titles[change["path"]] = header["summary"]
        self.send_json({"commitUrl": f"{self.server.url}/owner/name/commit/{COMMIT}", "commitOid": COMMIT})


@contextmanager
def serve(root, *, hub=False, ranges=True, before=lambda request, path: None):
    """`before` sees each request for a file, and may return "unavailable", "forbidden" or "cut".

    `served` lists (name, bytes). A hub keeps to `rules`, and lists in `refused` the (path, status) that they cost.
    With hub="writable", it serves no files and takes pushes.
    """
    server = ThreadingHTTPServer(("127.0.0.1", 0), {False: _Files, True: _Hub, "writable": _WritableHub}[hub])
    server.repositories = {}
    server.blobs = {}
    server.root = root
    server.ranges = ranges
    server.before = before
    server.served = []
    server.rules = HubRules()
    server.refused = []
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.handle_error = lambda *_: None  # clients hang up on purpose
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def http_status(url, headers=None, body=None):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, body, headers or {})) as response:
            return response.status
    except urllib.error.HTTPError as refusal:
        with refusal:
            return refusal.code
