"""A stand-in for the dataset hub, written from the source of its clients. Point HF_ENDPOINT at it.

A commit is the folder `root/org/name/<sha>`. Data files redirect to a second host, by URLs that expire
and that are bound to the Range header of the request, if it had one.
"""

import hashlib
import json
import re
from urllib.parse import parse_qs, quote, urlencode

from tests.servers import FileServer, SignedServer

TOKEN = "hf_" + "t" * 34
_PAGE = 2
_API = re.compile(r"/api/(?:datasets|models)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_RESOLVE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


class HubServer(FileServer):
    def __enter__(self):
        self.heads, self.gated, self.token = {}, set(), TOKEN
        self.cdn = SignedServer(self.root).__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        self.cdn.__exit__()
        super().__exit__()

    def commit(self, repo):
        """A new, empty head of `main`, to be filled."""
        self.heads[repo] = hashlib.sha1(f"{repo}{self.heads.get(repo)}".encode()).hexdigest()
        (folder := self.root / repo / self.heads[repo]).mkdir(parents=True)
        return folder

    def answer(self, handler, request):
        def refuse(status, code):
            handler.reply(status, headers={"X-Error-Code": code})

        def send(value, headers=None):
            handler.reply(200, json.dumps(value).encode(), headers)

        def entry(path):
            kind = "file" if path.is_file() else "directory"
            name = path.relative_to(folder).as_posix()
            return {"type": kind, "path": name, "size": path.stat().st_size, "oid": "0" * 40}

        match = _API.fullmatch(request.path) or _RESOLVE.fullmatch(request.path)
        if not match or match[1] not in self.heads:
            return refuse(401, "RepoNotFound")
        repo, action, revision, name = match.groups()
        sha = self.heads[repo] if revision in (None, "main") else revision
        if not (folder := self.root / repo / sha).is_dir():
            return refuse(404, "RevisionNotFound")
        if action in (None, "revision"):
            return send({"id": repo, "sha": sha})
        if action == "paths-info":
            paths = [folder / each for each in parse_qs(handler.body.decode())["paths"]]
            return send([entry(path) for path in paths if path.exists()])
        if (
            action == "resolve"
            and repo in self.gated
            and self.token not in request.headers.get("authorization", "")
        ):
            return refuse(401, "GatedRepo")
        if not (path := folder / name).exists():
            return handler.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha})
        if action == "tree":
            deep = request.query.get("recursive", "").lower() == "true"
            paths, at = (
                sorted(path.rglob("*") if deep else path.iterdir()),
                int(request.query.get("cursor", 0)),
            )
            query = urlencode({**request.query, "cursor": at + _PAGE})
            link = {"Link": f'<{self.url}{quote(request.path)}?{query}>; rel="next"'}
            return send(list(map(entry, paths[at : at + _PAGE])), link if paths[at + _PAGE :] else {})
        if path.suffix == ".md":
            return self.send_file(handler, path, {"X-Repo-Commit": sha})
        headers = {
            "Location": self.cdn.sign(quote(f"{repo}/{sha}/{name}"), request.headers.get("range")),
            "X-Repo-Commit": sha,
            "X-Linked-Size": path.stat().st_size,
            "X-Linked-Etag": f'"{path.stat().st_mtime_ns:x}"',
        }
        return handler.reply(302, headers=headers)
