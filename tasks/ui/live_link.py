"""Tells `fvflow serve` which folder a run works on, and links the run's page in Prefect to that folder's own page."""

from contextlib import suppress

from tasks.ui.runs import Artifact, log_line, watched_runs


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
