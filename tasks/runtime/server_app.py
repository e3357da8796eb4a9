"""Prefect's server as we start it: it repeats a request that met a locked database, and serves the runs' reports."""

import asyncio
import os
import random
from collections import deque

from prefect.server.api import server
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tasks.runtime.prefect_server import REPORTS_FOLDER

_ATTEMPTS = 30


def create_app() -> ASGIApp:
    app = server.create_app()
    if folder := os.environ.get(REPORTS_FOLDER):
        app.router.routes.insert(0, Mount("/reports", StaticFiles(directory=folder)))
    return RepeatWhileLocked(app)


class RepeatWhileLocked:
    """Repeats a request that is answered with 503, as Prefect's client does and its UI does not.

    Most requests read and then write in one transaction. If any other writes in between, SQLite refuses at once,
    whatever its timeout, and the transaction is rolled back.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._turn = app, asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = list[Message]()
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif not await self._try(scope, received, receive, send):
            async with self._turn:  # or on a busy machine the repeats go on spoiling each other
                for attempt in range(_ATTEMPTS):
                    if await self._try(scope, received, receive, send):
                        return
                    await asyncio.sleep(random.uniform(0, 0.02 * attempt))
                await self._app(scope, _replaying(received, receive), send)

    async def _try(self, scope: Scope, received: list[Message], receive: Receive, send: Send) -> bool:
        is_locked = False

        async def send_unless_locked(message: Message) -> None:
            nonlocal is_locked
            if not (is_locked := is_locked or message.get("status") == 503):
                await send(message)

        try:
            await self._app(dict(scope), _replaying(received, receive), send_unless_locked)
        except Exception:  # Starlette raises it again after its answer
            if not is_locked:
                raise
        return not is_locked


def _replaying(received: list[Message], receive: Receive) -> Receive:
    earlier = deque(received)

    async def next_message() -> Message:
        if earlier:
            return earlier.popleft()
        received.append(await receive())
        return received[-1]

    return next_message
