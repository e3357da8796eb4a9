"""Tests of online W&B logging against a local fake server whose run histories are append-only, as W&B's are."""

import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fastvideo_core.training.monitoring.tracking import Tracker
from fastvideo_core.training.run_folder import RunFolder
from tests.support.training import passed_in_own_network, settings_for

_HISTORY = "wandb-history.jsonl"


class _Wandb(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(data) if self.headers.get("Content-Encoding") == "gzip" else data)
        if stream := re.search(r"/([^/]+)/file_stream", self.path):
            lines = request.get("files", {}).get(_HISTORY, {}).get("content", [])
            self.server.histories[stream[1]] += [json.loads(line)["step"] for line in lines]
            answer = {}
        else:
            answer = {"data": self.resolve(request["query"], request.get("variables") or {})}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body := json.dumps(answer).encode())))
        self.end_headers()
        self.wfile.write(body)

    def resolve(self, query, given):
        project = {"id": "1", "name": "fvflow", "entity": {"id": "1", "name": "team"}}
        if "upsertBucket" in query:
            if given.get("name"):
                self.server.groups.setdefault(given["name"], given.get("groupName"))
            return {"upsertBucket": {"bucket": {"id": "1", "name": given.get("name") or "", "project": project}}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        if "bucket(" in query:  # a client that resumes asks where the history ends
            steps = self.server.histories.get(given.get("name"))
            tail = json.dumps([json.dumps({"_step": len(steps or ()) - 1})])
            empty = {"summaryMetrics": "{}", "config": "{}", "eventsTail": "[]", "wandbConfig": '{"t": {}}'}
            counts = {"historyLineCount": len(steps or ()), "eventsLineCount": 0, "logLineCount": 0}
            return {"model": project | {"bucket": steps and {"id": "1", "historyTail": tail} | empty | counts}}
        return {"viewer": {"id": "1", "entity": "team", "username": "someone", "teams": {"edges": []}}}


@pytest.mark.slow
def test_resumed_attempt_logs_to_a_new_wandb_run_in_the_same_group(request, tmp_path, monkeypatch):
    if passed_in_own_network(request, tmp_path):
        return
    with ThreadingHTTPServer(("127.0.0.1", 0), _Wandb) as server:
        server.histories = defaultdict(list)
        server.groups = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        for name in ("HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            monkeypatch.setenv(name, str(tmp_path))
        settings = settings_for("unused", tmp_path / "run", wandb_mode="online")

        # A run fails at step 3 and resumes from step 2. Then a new run starts in a new group.
        for checkpoint, last in ((0, 3), (2, 4), (0, 1)):
            tracker = Tracker(settings, RunFolder(settings.output_dir), checkpoint)
            for step in range(checkpoint + 1, last + 1):
                tracker.log({"step": step, "train_loss": 1.0})
            tracker.close(failed=last == 3)
        server.shutdown()
    assert list(server.histories.values()) == [[1, 2, 3], [3, 4], [1]]
    first, resumed, new = (server.groups[run] for run in server.histories)
    assert first == resumed != new
