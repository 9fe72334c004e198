"""Just enough of a wandb server, on loopback, for the real client to create, resume and fill a run."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}  # id -> file -> line number -> text
        self.configs = {}
        self.uploads = []
        self.down = False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def lines(self, run, file="wandb-history.jsonl"):
        return [text for _, text in sorted(self.runs[run].get(file, {}).items())]

    def history(self, run):
        return [json.loads(line) for line in self.lines(run)]

    def stream(self, run, body):
        for file, chunk in body.get("files", {}).items():
            # A chunk replaces whatever was at its offset.
            self.runs[run].setdefault(file, {}).update(enumerate(chunk["content"], chunk["offset"]))
        return {}

    def graphql(self, query, variables):
        run = variables.get("name")
        if "upsertBucket" in query:
            run = run or variables["id"]
            self.runs.setdefault(run, {})
            if variables.get("config"):
                self.configs[run] = variables["config"]
            project = {
                "id": "p",
                "name": variables.get("project") or "tuning",
                "entity": {"id": "e", "name": "team"},
            }
            bucket = {"id": run, "name": run, "displayName": variables.get("displayName"), "project": project}
            return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(self.lines(run))}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/files/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        if "RunResumeStatus" in query:
            return {"model": {"id": "p", "name": "tuning", "bucket": self.resumed(run)}}
        if "viewer" in query:
            return {"viewer": {"id": "u", "entity": "team", "username": "user", "teams": {"edges": []}}}
        return {}

    def resumed(self, run):
        if run not in self.runs:
            return None
        return {
            "id": run,
            "name": run,
            "config": self.configs.get(run, "{}"),
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": (self.lines(run, "wandb-summary.json") or ["{}"])[-1],
            "historyLineCount": len(self.lines(run)),
            "historyTail": json.dumps(self.lines(run)[-1:]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(raw) if self.headers["Content-Encoding"] == "gzip" else raw)
        if self.server.down:
            return self.send_error(503)
        if self.path.endswith("/file_stream"):
            answer = self.server.stream(self.path.split("/")[-2], body)
        else:
            answer = {"data": self.server.graphql(body["query"], body.get("variables") or {})}
        self.answer(answer)

    def do_PUT(self):
        self.server.uploads.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.answer({})

    def answer(self, answer):
        text = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *_):
        pass
