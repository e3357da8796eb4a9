"""`--notify`: sends one message when a job ends, through a Prefect block or to the URL in an environment variable.

Such a URL is a secret. No setting holds it, and no message or log repeats it.
"""

import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from fastvideo_core.downsample import shorten
from fastvideo_core.errors import FvflowError, RequestError, StoppedError
from fastvideo_core.files.backoff import message_of
from fastvideo_core.summary import Summary
from tasks.runtime.prefect_server import configured_server, logged_in
from tasks.runtime.signals import signal_errors
from tasks.settings import JobSettings, NotifySettings
from tasks.ui.runs import run_url, watched_runs, worded_for_page
from tasks.ui.terminal import plain_lines

log = logging.getLogger("fastvideo_core.notify")

_MAX_BODY_CHARACTERS = 1900  # Discord takes 2,000, with the subject
_MIN_DETAILS_CHARACTERS = 200

Send = Callable[[str, str], None]  # takes a subject and a body, and raises if they were not delivered


@dataclass
class _Notification:
    """The message about a job that is under way."""

    command: str
    started: float
    folder: str | None = None
    page_url: str | None = None

    def subject_and_body(self, summary: Summary | None, error: BaseException | None) -> tuple[str, str]:
        """Describe how the job ended. The body stands alone, since some services drop the subject."""
        outcome = "finished"
        cause = None
        if isinstance(error, signal_errors()):
            outcome = "was stopped"
            cause = "\n".join(getattr(error, "__notes__", []))  # training's note names its checkpoint
        elif error:
            outcome = "was stopped" if isinstance(error, StoppedError) else "failed"
            cause = message_of(error)
        if cause and watched_runs():
            cause = worded_for_page(cause)
        subject = f"fvflow {self.command} {outcome}"
        duration = timedelta(seconds=round(time.monotonic() - self.started))
        headline = f"{subject} after {duration}, on {socket.gethostname()}."
        details = "\n".join(plain_lines(summary.describe())) if summary and not error else cause or ""
        closing = list(plain_lines(summary.footer.describe())) if summary and summary.footer else []
        if self.folder:
            closing.append(f"Folder: {self.folder}")
        if self.page_url:
            closing.append(self.page_url)
        room = max(_MAX_BODY_CHARACTERS - len("\n".join([headline, *closing])), _MIN_DETAILS_CHARACTERS)
        return subject, "\n".join(filter(None, [headline, shorten(details, room), *closing]))


_pending: dict[str, _Notification] = {}  # by the value of --notify


def run_and_notify(command: str, settings: NotifySettings, work: Callable[[], Summary]) -> Summary:
    """Do the work, and send a message on how it ended. A job within another that notifies the same place sends none."""
    target = settings.notify
    if not target:
        return work()
    notification = _pending.get(target) or _Notification(command, time.monotonic())
    if isinstance(settings, JobSettings):
        notification.folder = notification.folder or settings.job_folder
    notification.page_url = notification.page_url or run_url()
    if target in _pending:
        return work()

    # A wrong target is refused now, and not when a message is needed.
    send = _through_block(target) if "/" in target else _to_url_in(target)
    _pending[target] = notification
    try:
        summary = work()
    except BaseException as error:
        result = error.result if isinstance(error, FvflowError) else None
        _try_sending(send, target, *notification.subject_and_body(result, error))
        raise
    finally:
        del _pending[target]
    if settings.notifies_of_success:
        _try_sending(send, target, *notification.subject_and_body(summary, None))
    return summary


def notify_of_refusal(command: str, target: Any, refusal: RequestError) -> None:
    """Tell `target`, if it is a valid --notify, that the job's other settings were refused."""

    def refuse() -> Summary:
        raise refusal

    with suppress(RequestError):
        run_and_notify(command, NotifySettings.parse({"notify": target}), refuse)


def _try_sending(send: Send, target: str, subject: str, body: str) -> None:
    try:
        send(subject, body)
    except Exception as error:  # noqa: BLE001 - each service has its own errors, and none may hide the job's outcome
        # Only the error's type is named, since its text may hold the URL.
        log.warning("The notification could not be sent (%s). Check %s.", type(error).__name__, target)


def _to_url_in(variable: str) -> Send:
    urls = os.environ.get(variable)
    if not urls:
        raise RequestError(f"--notify names the environment variable {variable}, which is not set. Set it to a URL.")
    from apprise import Apprise

    logging.getLogger("apprise").propagate = False  # its warnings repeat parts of the URL
    services = Apprise()
    if not services.add(urls):
        raise RequestError(
            f"{variable} holds no URL that Apprise knows. Set it to a webhook URL of Slack or Discord, to "
            "ntfy://TOPIC, or to jsons://HOST/PATH for a webhook of your own."
        )

    def send(subject: str, body: str) -> None:
        if not services.notify(body, subject):
            raise ConnectionError

    return send


def _through_block(slug: str) -> Send:
    server = configured_server()
    if not server and not watched_runs():
        raise RequestError(
            f"--notify needs the Prefect server that holds the block {slug}. Set PREFECT_API_URL, or put the "
            "service's URL in an environment variable, and give that variable's name."
        )
    from prefect.blocks.abstract import NotificationBlock
    from prefect.blocks.core import Block
    from prefect.utilities.asyncutils import run_coro_as_sync

    with logged_in(server) if server and not watched_runs() else nullcontext():
        try:
            block: Any = run_coro_as_sync(Block.aload(slug))
        except ValueError:
            raise RequestError(
                f"The Prefect server has no block {slug}. Create it under Blocks in the UI; `prefect block ls` lists "
                "them."
            ) from None
    if not isinstance(block, NotificationBlock):
        raise RequestError(f"The block {slug} cannot notify. Name a notification block, such as slack-webhook/NAME.")

    def send(subject: str, body: str) -> None:
        with block.raise_on_failure():
            block.notify(body, subject)  # type: ignore[unused-coroutine]  # outside an event loop, it blocks

    return send
