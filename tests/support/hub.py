"""A stand-in for the Hub on loopback, written from the requests in huggingface_hub's source."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_stand_in"
_REPO = r"([\w.-]+/[\w.-]+?)"


@dataclass
class Repository:
    private: bool = True
    files: dict = field(default_factory=dict)
    commits: list = field(default_factory=list)

    @property
    def sha(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()

    def describe(self, path):
        if path not in self.files:
            return {"type": "directory", "path": path, "oid": "0" * 40, "size": 0}
        data = self.files[path]
        return {"type": "file", "path": path, "oid": hashlib.sha1(data).hexdigest(), "size": len(data)}

    def paths(self):
        return {"/".join(name.split("/")[:end]) for name in self.files for end in range(1, name.count("/") + 2)}


class Refusal(Exception):
    pass


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle_one(self):
        url = urlsplit(self.path)
        self.query, self.body = parse_qs(url.query), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        routes = {
            "POST /api/repos/create": self.create,
            f"GET /api/models/{_REPO}(?:/revision/[^/]+)?": self.info,
            f"GET /api/models/{_REPO}/tree/[^/]+/?(.*)": self.tree,
            f"POST /api/models/{_REPO}/paths-info/[^/]+": self.paths_info,
            f"POST /api/models/{_REPO}/preupload/main": self.preupload,
            f"POST /api/models/{_REPO}/commit/main": self.commit,
            f"POST /{_REPO}.git/info/lfs/objects/batch": self.lfs_batch,
            "PUT /lfs/(\\w+)": self.lfs_put,
            f"(?:GET|HEAD) /{_REPO}/resolve/[^/]+/(.+)": self.resolve,
        }
        try:
            for pattern, route in routes.items():
                if match := re.fullmatch(pattern, f"{self.command} {unquote(url.path)}"):
                    return route(*match.groups())
            raise Refusal(400, "NotInTheStandIn")
        except Refusal as refusal:
            return self.reply({"error": refusal.args[1]}, refusal.args[0], {"X-Error-Code": refusal.args[1]})

    do_GET = do_HEAD = do_POST = do_PUT = handle_one

    def reply(self, value, status=200, headers=None):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    @property
    def logged_in(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def repository(self, name, writing=False):
        found = self.server.repositories.get(name)
        if found is None or ((writing or found.private) and not self.logged_in):
            raise Refusal(404 if self.logged_in else 401, "RepoNotFound")
        return found

    def create(self):
        if not self.logged_in:
            raise Refusal(401, "Invalid username or password.")
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        status = 409 if name in self.server.repositories else 200
        self.server.repositories.setdefault(
            name, Repository(asked["visibility"] == "private", {".gitattributes": b"#"})
        )
        self.reply({"url": f"{self.server.url}/{name}"}, status)

    def info(self, name):
        repository = self.repository(name)
        self.reply({"id": name, "sha": repository.sha, "private": repository.private})

    def tree(self, name, folder):
        repository, recursive = self.repository(name), self.query.get("recursive", [""])[0].lower() == "true"
        below = sorted(path for path in repository.paths() if path.startswith(f"{folder}/".lstrip("/")))
        if folder and not below:
            raise Refusal(404, "EntryNotFound")
        self.reply([repository.describe(path) for path in below if recursive or path.rpartition("/")[0] == folder])

    def paths_info(self, name):
        repository = self.repository(name)
        is_json = self.body.startswith(b"{")
        asked = (json.loads(self.body) if is_json else parse_qs(self.body.decode()))["paths"]
        self.reply([repository.describe(path) for path in asked if path in repository.paths()])

    def resolve(self, name, path):
        repository = self.repository(name)
        if path not in repository.files:
            raise Refusal(404, "EntryNotFound")
        data, headers = (
            repository.files[path],
            {"X-Repo-Commit": repository.sha, "ETag": repository.describe(path)["oid"]},
        )
        self.server.downloads.append(path)
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.reply(data[int(span[1]) : int(span[2] or len(data)) + 1], 206, headers)
        return self.reply(data, 200, headers)

    def preupload(self, name):
        self.repository(name, writing=True)
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self.reply(
            {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}
        )

    def lfs_batch(self, name):
        self.repository(name, writing=True)
        objects = json.loads(self.body)["objects"]
        for each in objects:
            if each["oid"] not in self.server.blobs:
                each["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{each['oid']}"}}
        self.reply({"transfer": "basic", "objects": objects})

    def lfs_put(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refusal(400, "BadDigest")
        self.server.blobs[oid] = self.body
        self.reply({})

    def commit(self, name):
        repository = self.repository(name, writing=True)
        files, changed = dict(repository.files), []
        for line in map(json.loads, self.body.splitlines()[1:]):
            kind, value = line["key"], line["value"]
            changed.append(value["path"])
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif files.pop(value["path"], None) is None:
                raise Refusal(404, "EntryNotFound")
        repository.files = files
        repository.commits.append(changed)
        self.reply({"commitUrl": f"{self.server.url}/{name}/commit/{repository.sha}", "commitOid": repository.sha})


@contextmanager
def serving():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.repositories, server.blobs, server.downloads = {}, {}, []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
