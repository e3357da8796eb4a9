"""Prefect's server as we start it: `python -m tasks.runtime.server_app FD...`, where each FD is a listening socket.

It repeats a request that met a locked database, and serves our pages and the runs' reports. Prefect's password covers
its API and websockets, and leaves open only the health checks and the UI's own files. Ours get the same password here.
"""

import asyncio
import os
import random
import socket
import sys
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
import uvicorn
from prefect.server.api import server
from starlette.datastructures import Headers
from starlette.responses import HTMLResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tasks.runtime.pages_app import authorization_for, create_pages_app, has_password
from tasks.runtime.prefect_server import REPORTS_FOLDER, SERVER_PASSWORD

_ATTEMPTS = 30

# A browser follows a link without the password, so this page asks again with the one that Prefect's UI has stored.
_LOGIN_PAGE = """<!doctype html>
<title>Report</title>
<p hidden>This report needs the server's password.
<a href="/" target="_blank">Log in</a>, and then reload this page.</p>
<script>
  const headers = {Authorization: `Basic ${localStorage.getItem("prefect-password")}`};
  fetch(location.pathname, {headers}).then(async (response) => {
    if (response.status === 401) {
      document.querySelector("p").hidden = false;
      return;
    }
    const report = await response.text();
    document.open();
    document.write(report);
    document.close();
  });
</script>
"""


def create_app() -> ASGIApp:
    password = os.environ[SERVER_PASSWORD]
    app = server.create_app()
    if folder := os.environ.get(REPORTS_FOLDER):
        read_runs = partial(_read_flow_runs, _RetryWhileLocked(app), password)
        pages = create_pages_app(Path(folder).with_name("pages"), password, os.environ["PREFECT_UI_URL"], read_runs)
        app.router.routes[:0] = [
            Mount("/reports", _PrivateFiles(folder, password)),
            *(Route(f"{root}{below}", pages) for root in ("/pages", "/api/pages") for below in ("", "/{rest:path}")),
        ]
    return _RetryWhileLocked(app)


async def _read_flow_runs(app: ASGIApp, password: str, ids: list[UUID]) -> list[dict[str, Any]]:
    """Ask Prefect's API, within this process. The pages do without the runs if it fails."""
    if not ids:
        return []
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    headers = {"Authorization": authorization_for(password)}
    async with httpx.AsyncClient(transport=transport, base_url="http://server", headers=headers) as client:
        answer = await client.post("/api/flow_runs/filter", json={"flow_runs": {"id": {"any_": list(map(str, ids))}}})
    return list(answer.json()) if answer.is_success else []


class _PrivateFiles:
    """Serves a folder to requests that have the password."""

    def __init__(self, folder: str, password: str) -> None:
        self._files = StaticFiles(directory=folder)
        self._password = password

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if has_password(Headers(scope=scope), self._password):
            await self._files(scope, receive, send)
        else:
            await HTMLResponse(_LOGIN_PAGE, status_code=401)(scope, receive, send)


class _RetryWhileLocked:
    """Repeats a request that is answered with 503, as Prefect's client does and its UI does not.

    Most requests read and then write in one transaction. If another request writes in between, SQLite refuses at once,
    whatever its timeout, and the transaction is rolled back.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._retry_lock = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = list[Message]()
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif not await self._try(scope, received, receive, send):
            async with self._retry_lock:  # one at a time, or on a busy machine the retries keep locking each other out
                for attempt in range(_ATTEMPTS):
                    if await self._try(scope, received, receive, send):
                        return
                    await asyncio.sleep(random.uniform(0, 0.02 * attempt))
                await self._app(scope, _replay_receiver(received, receive), send)

    async def _try(self, scope: Scope, received: list[Message], receive: Receive, send: Send) -> bool:
        """Serve the request and return True, or send nothing and return False if the database was locked."""
        is_locked = False

        async def send_unless_locked(message: Message) -> None:
            nonlocal is_locked
            is_locked = is_locked or message.get("status") == 503
            if not is_locked:
                await send(message)

        try:
            await self._app(dict(scope), _replay_receiver(received, receive), send_unless_locked)
        except Exception:  # Starlette re-raises the database's error after it has answered 503
            if not is_locked:
                raise
        return not is_locked


def _replay_receiver(received: list[Message], receive: Receive) -> Receive:
    """Return a `receive` that first replays the request's `received` messages, and adds new ones to them."""
    earlier = deque(received)

    async def next_message() -> Message:
        if earlier:
            return earlier.popleft()
        received.append(await receive())
        return received[-1]

    return next_message


if __name__ == "__main__":
    config = uvicorn.Config(create_app, factory=True, log_level="warning", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run(sockets=[socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]])
