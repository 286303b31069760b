"""A stand-in for the Hugging Face Hub on loopback, with the routes and errors that huggingface_hub's source uses."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

USER, TOKEN, READ_TOKEN = "me", "made-up-write-token", "made-up-read-token"
SIGNATURE = "made-up-signature"
_REPOSITORY = r"([\w.-]+/[\w.-]+)"


class Failure(Exception):
    def __init__(self, status, message, code=None, **more):
        self.status, self.body = status, {"error": message, **more}
        self.headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})


@dataclass
class Repository:
    private: bool = True
    files: dict = field(default_factory=lambda: {".gitattributes": b""})
    titles: list = field(default_factory=lambda: ["initial commit"])

    @property
    def sha(self):
        return hashlib.sha1(repr(self.titles).encode()).hexdigest()


class Hub:
    def __init__(self):
        self.url, self.repositories, self.blobs, self.calls = None, {}, {}, []
        self.before, self.after = {}, {}
        """Functions by a route's name, which may wait or raise a `Failure`."""

    @property
    def environment(self):
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}

    def answer(self, method, path, token, body):
        for (own_method, pattern), name in _ROUTES.items():
            if own_method == method and (found := re.fullmatch(pattern, path)):
                self.calls.append(name)
                if name != "put" and token not in (TOKEN, READ_TOKEN):
                    raise Failure(401, "Invalid credentials in Authorization header")
                self.before.get(name, lambda: None)()
                result = getattr(self, name)(token, body, *found.groups())
                self.after.get(name, lambda: None)()
                return result
        raise Failure(404, "Sorry, we can't find the page you are looking for.")

    def _readable(self, name):
        if name not in self.repositories:
            raise Failure(404, "Repository not found", "RepoNotFound")
        return self.repositories[name]

    def _writable(self, token, name):
        repository = self._readable(name)
        if token != TOKEN or not name.startswith(f"{USER}/"):
            raise Failure(403, "You have read access but not the required permissions for this operation")
        return repository

    def whoami(self, token, body):
        return {"name": USER, "orgs": [], "auth": {"accessToken": {"role": "write" if token == TOKEN else "read"}}}

    def create(self, token, body):
        given = json.loads(body)
        owner = given["organization"] or USER
        name = f"{owner}/{given['name']}"
        if token != TOKEN or owner != USER:
            raise Failure(403, f'You don\'t have the rights to create a model under the namespace "{owner}"')
        if name in self.repositories:
            raise Failure(409, "You already created this model repo", url=f"{self.url}/{name}")
        self.repositories[name] = Repository(given.get("private") or given.get("visibility") == "private")
        return {"url": f"{self.url}/{name}"}

    def info(self, token, body, name):
        repository = self._readable(name)
        siblings = [{"rfilename": file} for file in repository.files]
        return {"id": name, "private": repository.private, "sha": repository.sha, "siblings": siblings}

    def may_write(self, token, body, name):
        self._writable(token, name)
        return {}

    def history(self, token, body, name):
        common = {"id": "0" * 40, "authors": [{"user": USER}], "date": "2026-01-31T00:00:00.000Z", "message": ""}
        return [common | {"title": title} for title in reversed(self._readable(name).titles)]

    def validate(self, token, body):
        return {"errors": [], "warnings": []}

    def preupload(self, token, body, name):
        present, answers = self._writable(token, name).files, []
        for path in (file["path"] for file in json.loads(body)["files"]):
            is_large, old = path.endswith(".safetensors"), present.get(path, b"")
            oid = hashlib.sha256(old) if is_large else hashlib.sha1(b"blob %d\0%s" % (len(old), old))
            answer = {"path": path, "uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}
            answers.append(answer | ({"oid": oid.hexdigest()} if path in present else {}))
        return {"files": answers}

    def batch(self, token, body, name):
        self._writable(token, name)
        objects = json.loads(body)["objects"]
        for each in (each for each in objects if each["oid"] not in self.blobs):
            each["actions"] = {"upload": {"href": f"{self.url}/storage/{each['oid']}?signature={SIGNATURE}"}}
        return {"transfer": "basic", "objects": objects}

    def put(self, token, body, oid):
        assert hashlib.sha256(body).hexdigest() == oid
        self.blobs[oid] = body
        return {}

    def commit(self, token, body, name):
        repository = self._writable(token, name)
        header, *changes = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit", repository.sha) != repository.sha:
            raise Failure(412, "A commit has happened since. Please refresh and try again.")
        for kind, change in ((each["key"], each["value"]) for each in changes):
            if kind == "deletedFile":
                del repository.files[change["path"]]
            else:
                content = self.blobs[change["oid"]] if kind == "lfsFile" else base64.b64decode(change["content"])
                repository.files[change["path"]] = content
        repository.titles.append(header["value"]["summary"])
        return {"commitUrl": f"{self.url}/{name}/commit/{repository.sha}", "commitOid": repository.sha}


_ROUTES = {
    ("GET", "/api/whoami-v2"): "whoami",
    ("POST", "/api/repos/create"): "create",
    ("GET", f"/api/models/{_REPOSITORY}(?:/revision/main)?"): "info",
    ("GET", f"/api/models/{_REPOSITORY}/auth-check/write"): "may_write",
    ("GET", f"/api/models/{_REPOSITORY}/commits/main"): "history",
    ("POST", "/api/validate-yaml"): "validate",
    ("POST", f"/api/models/{_REPOSITORY}/preupload/main"): "preupload",
    ("POST", rf"/{_REPOSITORY}\.git/info/lfs/objects/batch"): "batch",
    ("PUT", r"/storage/(\w+)"): "put",
    ("POST", f"/api/models/{_REPOSITORY}/commit/main"): "commit",
}


class _Handler(BaseHTTPRequestHandler):
    def handle_route(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            status, headers, answer = (
                200,
                {},
                self.server.hub.answer(self.command, urlsplit(self.path).path, token, body),
            )
        except Failure as failure:
            status, headers, answer = failure.status, failure.headers, failure.body
        content = json.dumps(answer).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Type": "application/json", "Content-Length": len(content)}).items():
            self.send_header(name, value)
        with suppress(ConnectionError):  # the client may have given up
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = handle_route

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = hub = Hub()
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
