"""Tells `fvflow serve` a run's folder and its progress, and links the run's page in Prefect to the folder's page."""

from contextlib import suppress
from uuid import UUID

from fastvideo_core.dataset.activity import Activity
from fastvideo_core.process.meter import Meter
from tasks.ui.runs import Artifact, log_line, watched_runs

_runs_with_a_live_page = set[UUID]()


def show_live_link(folder: str | None) -> None:
    """Do nothing on any other Prefect server, which has no such pages."""
    if not folder or not watched_runs():
        return
    import httpx
    from prefect.client.orchestration import get_client
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    if not settings.api.auth_string:  # ours always has a password
        return
    with suppress(httpx.HTTPError, ValueError, KeyError), get_client(sync_client=True) as client:
        body = {"location": folder, "run": str(watched_runs()[0].id)}
        answer = client.request("POST", "/pages", json=body)  # type: ignore[arg-type]  # it lists only Prefect's routes
        url = f"{settings.ui_url}{answer.json()['url']}"
        link = f"**[Open the live page]({url})**, with the progress and the results so far."
        Artifact("markdown", "live-page", only_here=True).publish(link, link)
        log_line(f"Live page: {url}")
        _runs_with_a_live_page.add(watched_runs()[0].id)


def show_live_progress(meter: Meter) -> None:
    """Send the current run's progress to its live page, if it has one."""
    runs = [run.id for run in watched_runs()[:1] if run.id in _runs_with_a_live_page]
    if not runs:
        return
    import httpx
    from prefect.client.orchestration import get_client

    body = Activity.of(meter).model_dump()
    try:
        with get_client(sync_client=True) as client:
            client.request("PUT", f"/pages/activity/{runs[0]}", json=body)  # type: ignore[arg-type]
    except httpx.HTTPError:  # the client has retried. Further reports would only hold the job up
        _runs_with_a_live_page.discard(runs[0])
