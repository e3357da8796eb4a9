"""Tells `fvflow serve` a run's folder and its progress, and links the run's page in Prefect to the folder's page."""

from contextlib import suppress

from fastvideo_core.dataset.activity import Activity
from fastvideo_core.process.meter import Meter
from tasks.ui.runs import Artifact, current_run, log_line


def show_live_link(folder: str | None) -> None:
    """Do nothing on any other Prefect server, which has no such pages."""
    run = current_run()
    if not folder or not run:
        return
    import httpx
    from prefect.client.orchestration import get_client
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    if not settings.api.auth_string:  # ours always has a password
        return
    with suppress(httpx.HTTPError, ValueError, KeyError), get_client(sync_client=True) as client:
        body = {"location": folder, "run": str(run.id)}
        answer = client.request("POST", "/pages", json=body)  # type: ignore[arg-type]  # it lists only Prefect's routes
        url = f"{settings.ui_url}{answer.json()['url']}"
        link = f"**[Open the live page]({url})**, with the progress and the results so far."
        Artifact("markdown", "live-page", only_here=True).publish(link, link)
        log_line(f"Live page: {url}")
        run.has_live_page = True


def show_live_progress(meter: Meter) -> None:
    """Send the current run's progress to its live page, if it has one."""
    run = current_run()
    if not run or not run.has_live_page:
        return
    import httpx
    from prefect.client.orchestration import get_client

    body = Activity.of(meter).model_dump()
    try:
        with get_client(sync_client=True) as client:
            client.request("PUT", f"/pages/activity/{run.id}", json=body)  # type: ignore[arg-type]
    except httpx.HTTPError:  # the client has retried. Further reports would only hold the job up
        run.has_live_page = False
