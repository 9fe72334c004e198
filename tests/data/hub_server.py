"""The few routes of the Hugging Face hub that downloads use, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.heads, self.commits, self.downloads = {}, {}, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, repo, files):
        """Make `files` (name -> bytes) the newest commit of a repository."""
        commit = hashlib.sha1(repr((repo, files)).encode()).hexdigest()
        self.heads[repo], self.commits[commit] = commit, files
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        route = re.fullmatch(r"(?:/api)?(?:/models|/datasets)?/(\w+/\w+)(?:/(\w+)/(\w+)/?(.*))?", unquote(url.path))
        if not route or route[1] not in self.server.heads:
            return self.reply(404, {}, {"X-Error-Code": "RepoNotFound"})
        repo, action, revision, name = route.groups()
        commit = self.server.heads[repo] if revision in (None, "main") else revision
        if (files := self.server.commits.get(commit)) is None:
            return self.reply(404, {}, {"X-Error-Code": "RevisionNotFound"})
        if action in (None, "revision"):
            return self.reply(200, {"id": repo, "sha": commit})
        if action == "tree" and (found := entries(files, name, "recursive=true" in url.query.lower())):
            return self.reply(200, found)
        if action != "resolve" or name not in files:
            return self.reply(404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            self.server.downloads.append(name)
        self.reply(200, files[name], {"ETag": hashlib.sha1(files[name]).hexdigest(), "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


def entries(files, folder, recursive):
    folders = {name.rpartition("/")[0] for name in files} - {""}
    found = [{"type": "directory", "path": name, "oid": "0"} for name in folders]
    found += [
        {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for name, data in files.items()
    ]
    prefix = f"{folder}/" if folder else ""
    inside = [entry for entry in found if entry["path"].startswith(prefix)]
    return [entry for entry in inside if recursive or "/" not in entry["path"][len(prefix) :]]
