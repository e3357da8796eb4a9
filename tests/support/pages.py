"""The served pages without Prefect: a client for them, and folders in the states that they show."""

import html
import json
import re
from contextlib import contextmanager

from starlette.testclient import TestClient

from fastvideo_core.dataset.activity import Activity
from fastvideo_core.dataset.lease import Lease
from fastvideo_core.files.storage import Storage
from tasks.runtime.pages_app import authorization_for, create_pages_app

PASSWORD = "me:secret"
PUBLIC_URL = "https://team.example"


def pages_client(records, runs=()):
    """Return a logged-in client that calls the app within this process. `runs` are Prefect's flow runs."""

    async def read_runs(ids):
        return [run for run in runs if run["id"] in map(str, ids)]

    app = create_pages_app(records, PASSWORD, PUBLIC_URL, read_runs)
    return TestClient(app, headers={"Authorization": authorization_for(PASSWORD)})


def text_of(page):
    """Return what a page's main part says, without its markup."""
    main = page.partition("<main>")[2].partition("</main>")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", main)).split())


@contextmanager
def at_work(folder, step="train", **activity):
    """Hold the folder's lease, as a run does."""
    lease = Lease(Storage(str(folder)), 600)
    lease.activity = lambda: Activity(step=step, **activity)
    with lease:
        yield


def plan_steps(run, steps, **settings):
    (run / "train_settings.json").write_text(json.dumps({"max_train_steps": steps, **settings}))


def write_snapshot(run, step, checksum, name=None):
    folder = run / (name or f"export-{step}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "fvflow.json").write_text(json.dumps({"steps": step, "weights_checksum": checksum}))
