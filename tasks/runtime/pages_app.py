"""The routes of the pages that `fvflow serve` shows beside Prefect's UI. The library renders them.

They show only folders that a job, or a user with the password, has named. A link can therefore read nothing else.
"""

import base64
import hmac
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID

from cachetools import TTLCache
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.responses import HTMLResponse, JSONResponse, Response

from fastvideo_core.dataset.activity import Activity
from fastvideo_core.errors import FvflowError, RequestError
from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.files.locations import absolute, is_http, is_local, is_within
from fastvideo_core.files.storage import Storage
from fastvideo_core.files.text import storable
from fastvideo_core.keys import key_of
from fastvideo_core.models.lora.experts import Expert
from fastvideo_core.report import live
from fastvideo_core.report.choice import ComparedRun
from fastvideo_core.report.sections import find_folders, nothing_found

FlowRuns = Callable[[list[UUID]], Awaitable[list[dict[str, Any]]]]  # reads flow runs, as Prefect's API gives them

_MAX_LISTED = 100
_ACTIVITY_SECONDS = 15  # for which a report of progress is shown. A job sends one every few seconds
_HEADERS = {"Cache-Control": "no-store", "Content-Security-Policy": "frame-ancestors 'none'"}


class ServedFolder(BaseModel):
    location: str
    run: UUID | None = None  # the latest flow run that has worked on it


class _ClipEdit(BaseModel, extra="forbid"):
    keep: bool | None = None
    caption: str | None = None
    seen: str = ""  # the caption that the user has corrected


class _StepChoice(BaseModel, extra="forbid"):
    step: int | None  # None undoes the choice
    expert: Expert | None = None


class _ServedFolders:
    """The folders that have a page. Each is recorded in a file of its own, whose name is in the page's address."""

    def __init__(self, records: Path) -> None:
        self._records = records

    def add(self, folder: ServedFolder) -> None:
        run = folder.run
        with suppress(RequestError):
            run = run or self.read(key_of(folder.location)).run
        data = ServedFolder(location=folder.location, run=run).model_dump_json().encode()
        Storage(str(self._records)).write(f"{key_of(folder.location)}.json", data)

    def read(self, key: str) -> ServedFolder:
        with suppress(OSError, ValidationError):
            if key.isalnum():
                return ServedFolder.model_validate_json((self._records / f"{key}.json").read_bytes())
        raise RequestError("This server has no such page. Open its folder from the list of datasets and runs.")

    def newest(self) -> list[ServedFolder]:
        folders = []
        for file in sorted(self._records.glob("*.json"), key=os.path.getmtime, reverse=True)[:_MAX_LISTED]:
            with suppress(RequestError):
                folders.append(self.read(file.stem))
        return folders


def authorization_for(password: str) -> str:
    return f"Basic {base64.b64encode(password.encode()).decode()}"


def has_password(headers: Headers, password: str) -> bool:
    return hmac.compare_digest(headers.get("Authorization", "").encode(), authorization_for(password).encode())


def create_pages_app(records: Path, password: str, ui_url: str, read_runs: FlowRuns) -> FastAPI:
    """Return the app that answers /pages/... and /api/pages/..."""
    app = FastAPI(openapi_url=None)
    folders = _ServedFolders(records)
    activities = TTLCache[UUID | None, Activity](_MAX_LISTED, _ACTIVITY_SECONDS)  # by flow run

    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        if _is_from_another_site(request, ui_url):
            response: Response = _refusal("This server takes no requests from other sites.", 403)
        elif not has_password(request.headers, password):
            is_page = request.method == "GET"
            response = HTMLResponse(live.login_page() if is_page else "", 401)
        else:
            try:
                response = await answer(request)
            except FvflowError as error:
                response = _refusal(str(error), 409, caption=getattr(error, "caption", None))
            except storage_errors(ValueError) as error:
                response = _refusal(describe_error(error), 500)
        response.headers.update(_HEADERS)
        return response

    @app.exception_handler(RequestValidationError)
    def refuse_malformed(_: Request, error: RequestValidationError) -> Response:
        return _refusal(f"The request is malformed: {error.errors()[0]['msg']}.", 422)

    async def jobs_of(listed: list[ServedFolder]) -> dict[str, live.Job | None]:
        runs = {run["id"]: run for run in await read_runs([folder.run for folder in listed if folder.run])}
        jobs: dict[str, live.Job | None] = dict.fromkeys(folder.location for folder in listed)
        for folder in listed:
            if run := runs.get(str(folder.run)):
                url = f"{ui_url}/runs/flow-run/{run['id']}"
                state = str(run["state_type"]).lower()
                jobs[folder.location] = live.Job(run["name"], state, url, activities.get(folder.run))
        return jobs

    @app.post("/api/pages")
    def add_folder(folder: ServedFolder) -> dict[str, str]:
        location = folder.location.strip()
        if is_http(location) or (is_local(location) and not location.startswith(("/", "~"))):
            raise RequestError("Give the folder's full path on the server, or its URL in an object store.")
        location = absolute(location)
        if not folder.run and not find_folders(location):  # a job names its folder before it has written anything
            raise nothing_found(location)
        folders.add(ServedFolder(location=location, run=folder.run))
        return {"url": _url_of(location)}

    @app.put("/api/pages/activity/{run}")
    async def report_activity(run: UUID, activity: Activity) -> None:
        activities[run] = activity

    @app.get("/pages/", response_class=HTMLResponse)
    async def list_folders() -> Any:
        jobs = await jobs_of(await run_in_threadpool(folders.newest))
        return await run_in_threadpool(live.index_page, jobs, {folder: _url_of(folder) for folder in jobs})

    @app.get("/pages/{key}", response_class=HTMLResponse)
    async def show_folder(key: str, request: Request) -> Any:
        folder = folders.read(key)
        listed = await run_in_threadpool(folders.newest)
        stages = [each for each in listed if is_within(each.location, folder.location)]
        jobs = await jobs_of([folder, *stages])
        return await run_in_threadpool(live.folder_page, folder.location, f"/pages/{key}", jobs, _known(request))

    @app.get("/pages/{key}/{section}/clips", response_class=HTMLResponse)
    def show_sheet(key: str, section: str, request: Request, group: str = "", page: int = 1) -> Any:
        curation = live.section_folder(folders.read(key).location, section, "curation")
        return live.sheet_page(curation, f"/pages/{key}/{section}", group, page, _known(request))

    @app.post("/pages/{key}/{section}/clips/{clip}")
    def edit_clip(key: str, section: str, clip: str, edit: _ClipEdit) -> dict[str, str]:
        curation = live.section_folder(folders.read(key).location, section, "curation")
        sheet = live.served_sheet(curation).sheet
        if edit.caption is not None:
            sheet.edit(clip, "caption", edit.caption, edit.seen)
        if edit.keep is not None:
            sheet.edit(clip, "keep", str(edit.keep).lower())
        return {}

    @app.post("/pages/{key}/{section}/step")
    def choose_step(key: str, section: str, choice: _StepChoice) -> dict[str, str]:
        comparison = live.section_folder(folders.read(key).location, section, "comparison")
        ComparedRun(comparison).choose(choice.expert, choice.step)
        return {}

    return app


def _is_from_another_site(request: Request, ui_url: str) -> bool:
    """A browser names the origin in each request that can change something, or whose answer another site may read."""
    origin = request.headers.get("Origin")
    return origin is not None and urlsplit(origin).netloc not in (request.headers.get("Host"), urlsplit(ui_url).netloc)


def _refusal(message: str, status: int, **fields: str | None) -> Response:
    return JSONResponse({"error": storable(message), **fields}, status)


def _url_of(location: str) -> str:
    return f"/pages/{key_of(location)}"


def _known(request: Request) -> set[str]:
    return set(request.headers.get("X-Known-Parts", "").split(","))
