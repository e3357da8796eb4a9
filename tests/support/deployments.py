"""Using deployments as a user does, through Prefect's own command line and REST API."""

import base64
import json
import re
import signal
import sys
import urllib.request
from contextlib import contextmanager, suppress

from markdown_it import MarkdownIt

from tasks.runtime.prefect_server import find_own_server
from tests.support.media import sidecar_folder
from tests.support.processes import EMBEDDED, Run
from tests.support.s3 import free_port, wait_until
from tests.support.web import serve

DEPLOYMENTS = {
    "curate",
    "preprocess",
    "rerun",
    "verify",
    "train",
    "validate",
    "compare",
    "generate",
    "pipeline",
    "distill",
    "judge",
    "evaluate",
    "nightly",
}
PREFECT = (sys.executable, "-P", "-m", "prefect")
# A caption full of HTML, Markdown and template syntax, all of which must be shown as plain text.
HOSTILE = '<script>window.hacked = 1</script> <img src=x onerror="window.hacked = 1"> `` **bold** [link](x) {{ 7*7 }}'
_FINAL_STATES = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


class Server:
    """A client for a Prefect server's REST API and command line."""

    mark = None
    """The process mark (see `processes.marked`) of the `fvflow serve` that runs this server, if any."""

    def __init__(self, url, password=None):
        """Without a `password`, the password of the user's running `fvflow serve` is looked up."""
        self.url = url
        self._password = password

    @property
    def password(self):
        own_server = find_own_server(self.url)
        return self._password or (own_server[1] if own_server else None)

    @property
    def env(self):
        """The environment in which Prefect's own command line and a user's own flows use this server."""
        return {"PREFECT_API_URL": self.url, "PREFECT_API_AUTH_STRING": self.password}

    @property
    def headers(self):
        headers = {"Content-Type": "application/json"}
        if password := self.password:
            headers["Authorization"] = f"Basic {base64.b64encode(password.encode()).decode()}"
        return headers

    def request(self, path, body=None, method=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, self.headers, method=method)
        with urllib.request.urlopen(request) as response:
            return json.loads(response.read() or "null")

    def cli(self, *arguments, **options):
        result = Run(*arguments, program=PREFECT, env=self.env, **options).finish()
        assert result.status == 0, result.stdout + result.stderr
        return result.stdout

    def deployments(self):
        return {each["name"]: each for each in self.request("/deployments/filter", {})}

    def is_deployed(self):
        with suppress(OSError):
            return self.deployments().keys() == DEPLOYMENTS

    def logs(self, run):
        return [each["message"] for each in self.request("/logs/filter", {"logs": {"flow_run_id": {"any_": [run]}}})]

    def run_from_cli(self, name, settings):
        output = self.cli("deployment", "run", f"{name}/{name}", "-p", f"settings={json.dumps(settings, default=str)}")
        return run_id(output)

    def start(self, name, settings):
        """Start a run of a deployment through the API, as the UI's form does, and return the run's id."""
        parameters = {"settings": json.loads(json.dumps(settings, default=str))}
        path = f"/deployments/{self.deployments()[name]['id']}/create_flow_run"
        return self.request(path, {"parameters": parameters})["id"]

    def ended(self, run, attempt=1, seconds=400):
        """Wait until the given attempt of a flow run has ended, and return its final state."""

        def state():
            found = self.request(f"/flow_runs/{run}")
            is_current = found["run_count"] >= attempt or attempt == 1
            return is_current and found["state"]["type"] in _FINAL_STATES and found["state"]

        return wait_until(state, seconds, 0.5)

    def of_run(self, what, run):
        """Return the API objects of one kind, such as "artifacts", that belong to a flow run."""
        return self.request(f"/{what}/filter", {"flow_runs": {"id": {"any_": [run]}}})

    def artifacts(self, run):
        return {each["key"]: each for each in self.of_run("artifacts", run)}

    def table(self, run, key):
        return markdown_table(self.artifacts(run)[key]["data"])

    def task_states(self, run):
        return {each["name"]: each["state_type"] for each in self.of_run("task_runs", run)}


def markdown_table(text):
    """Return the rows of a table in Markdown, each as a dict of what its cells show. Whole numbers become ints."""
    lines = []
    for token in MarkdownIt().enable("table").parse(text):
        if token.type == "tr_open":
            lines.append([])
        elif token.type == "inline":
            cell = "".join(piece.content for piece in token.children)
            lines[-1].append(int(cell) if cell.isdecimal() else cell)
    return [dict(zip(lines[0], cells, strict=True)) for cells in lines[1:]]


def run_id(output):
    """Extract the flow run's id from the output of `prefect deployment run`."""
    return re.search(r"UUID: (\S+)", output)[1]


@contextmanager
def stopped_afterwards(run):
    """Stop a long-running command with SIGINT when the block ends, and store its result in `run.result`."""
    try:
        yield run
    finally:
        run.process.send_signal(signal.SIGINT)
        run.result = run.finish()
        run.assert_nothing_is_left()


@contextmanager
def fvflow_serve(home, env=EMBEDDED, flags=(), **options):
    """Run `fvflow serve`, and yield a `Server` for it.

    `server.state` is its --state-dir. After the block, `server.run.result` has its output.
    """
    port = free_port()
    server = Server(f"http://127.0.0.1:{port}/api", env.get("PREFECT_SERVER_API_AUTH_STRING"))

    arguments = ["serve", "--port", port, "--state-dir", home / "state", "--json", *flags]
    with stopped_afterwards(Run(*arguments, env=env | {"HOME": str(home)}, cwd=home, **options)) as run:
        wait_until(lambda: run.process.poll() is not None or "Ctrl-C stops it" in run.stderr_so_far(), interval=0.5)
        assert run.process.poll() is None, run.stderr_so_far()
        server.state = home / "state"
        server.run = run
        server.mark = run.mark
        yield server
    assert run.result.status == 0, run.result.stderr
    assert run.result.json["api_url"] == server.url, run.result.stderr


@contextmanager
def clips_with_faults(folder, refused):
    """Serve six clips and an empty file over HTTP, and yield settings that make three shards of them.

    Workers get a 403 when they download a clip whose name is in the set `refused`.
    """
    sidecar_folder(folder, 6)
    (folder / "<b>empty.mp4").write_bytes(b"")
    rows = [{"path": f"{number}.mp4", "text": f"clip number {number}"} for number in range(1, 6)]
    rows += [{"path": "0.mp4", "text": HOSTILE}, {"path": "<b>empty.mp4", "text": HOSTILE}]
    (folder / "t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def before(request, path):
        return "forbidden" if path.name in refused and "Range" not in request.headers else None

    with serve(folder, before=before) as server:
        small = {"model_path": "tiny", "max_height": 32, "max_width": 32, "num_frames": 9}
        yield small | {"input": [f"{server.url}/t.jsonl"], "samples_per_file": 2, "retries": 0}
