"""Curating in this process, without Prefect or Ray."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import tenacity

from fastvideo_core.curation.run import STEPS, Curation, open_curation
from fastvideo_core.curation.settings import CurationSettings
from fastvideo_core.curation.summary import CurationSummary
from fastvideo_core.curation.worker import Annotator, Step
from fastvideo_core.errors import WorkError


def curate_clips(settings: CurationSettings | Mapping[str, Any]) -> CurationSummary:
    """Write or update a table of clips, as `fvflow curate` does. It decodes only what has no annotations yet."""
    with open_curation(CurationSettings.coerce(settings)) as curation:
        for step in STEPS:
            _do(curation, step)
        return curation.publish().checked()


def choose_again(settings: CurationSettings) -> CurationSummary | None:
    """Update the table if that takes no worker, as after an edit or with another threshold."""
    with open_curation(CurationSettings.part_of(settings)) as curation:
        return None if any(map(curation.pending, STEPS)) else curation.publish().checked()


def _do(curation: Curation, step: Step) -> None:
    if not (batches := curation.pending(step)):
        return
    if step == "caption":
        curation.publish(is_final=False)
    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(WorkError),
        stop=tenacity.stop_after_attempt(curation.settings.retries + 1),
        wait=tenacity.wait_incrementing(1, 1),
        retry_error_callback=lambda last: last.outcome and last.outcome.exception(),
    )
    with closing(Annotator(curation.settings, curation.models)) as annotator:
        for batch in batches:
            if not curation.end(step, batch, attempts(curation.attempt, step, batch, annotator.annotate)):
                return
