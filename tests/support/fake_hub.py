"""A stand-in for the Hugging Face Hub. It takes the place of the client's transport, so no socket is opened."""

import hashlib
import re
from urllib.parse import unquote

import httpx2

_API = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)(?:/(?P<view>revision|tree)/(?P<revision>[^/]+))?/?")
_FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/(?P<view>resolve)/(?P<revision>[^/]+)/(?P<file>.+)")


def digest(content):
    return hashlib.sha1(content).hexdigest()


class FakeHub:
    def __init__(self):
        self.revisions, self.fetched, self.requests, self.is_down = {}, [], 0, False

    def publish(self, name, folder, revision="main"):
        """Make a commit of a folder's files, and return its hash."""
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = digest(repr(sorted(files)).encode() + b"".join(files.values()))
        self.revisions.setdefault(name, {}).update(dict.fromkeys((revision, commit), (commit, files)))
        return commit

    def client(self):
        return httpx2.Client(transport=httpx2.MockTransport(self._answer))

    def _answer(self, request):
        self.requests += 1
        if self.is_down:
            raise httpx2.ConnectError("The network is down")
        path = request.url.raw_path.decode().partition("?")[0]
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not match or match["name"] not in self.revisions:
            return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if not (found := self.revisions[match["name"]].get(unquote(match["revision"] or "main"))):
            return httpx2.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = found
        if match["view"] == "tree":
            entries = [{"type": "file", "path": name, "size": len(x), "oid": digest(x)} for name, x in files.items()]
            return httpx2.Response(200, json=entries)
        if match["view"] != "resolve":
            siblings = [{"rfilename": name} for name in files]
            return httpx2.Response(200, json={"id": match["name"], "sha": commit, "siblings": siblings})
        content = files[name := unquote(match["file"])]
        headers = {"X-Repo-Commit": commit, "ETag": digest(content), "Content-Length": str(len(content))}
        if request.method == "HEAD":
            return httpx2.Response(200, headers=headers)
        self.fetched.append(name)
        return httpx2.Response(200, headers=headers, content=content)
