"""Telling people through one of Prefect's notification blocks, which keeps the address and its secret."""

from typing import Any

from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block
from prefect.utilities.annotations import quote
from prefect.utilities.asyncutils import run_coro_as_sync

from fastvideo_core.errors import RequestError
from tasks.runtime.prefect_server import is_embedded
from tasks.task import task


def load_block(slug: str) -> quote:
    """Before the work, so that a wrong name is not found on the one night that it matters."""
    if is_embedded():
        raise RequestError("--notify needs the Prefect server that holds the block. Set PREFECT_API_URL.")
    try:
        block = run_coro_as_sync(Block.aload(slug))
    except ValueError:
        raise RequestError(
            f"The Prefect server has no block {slug}. Create it under Blocks in the UI; `prefect block ls` lists them."
        ) from None
    if not isinstance(block, NotificationBlock):
        raise RequestError(f"The block {slug} cannot notify. Name a notification block, such as slack-webhook/NAME.")
    return quote(block)


@task(name="notify")
def notify(block: Any, subject: str, body: str) -> list[str]:
    """Returns warnings. They name only the error's type, since its text may hold the secret address."""
    try:
        with block.raise_on_failure():
            block.notify(body, subject)
    except Exception as error:  # noqa: BLE001 - each service has its own errors, and none may hide the regression
        return [f"The notification could not be sent ({type(error).__name__}). Check the block."]
    return []
