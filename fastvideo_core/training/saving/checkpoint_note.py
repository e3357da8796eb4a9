"""The note of a checkpoint, and of an attempt's beginning. Reading one needs no torch."""

import json
import logging
import re
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from fastvideo_core.files.storage import Storage
from fastvideo_core.format_version import FORMAT_VERSION, check_format_version
from fastvideo_core.training.run_folder import BEGINNING, CHECKPOINT_NOTE, RunFolder

log = logging.getLogger(__name__)


class Checkpoint(BaseModel):
    """A checkpoint's note: which run it is of, and how far that had got."""

    format_version: int = FORMAT_VERSION
    step: int
    origin: str | None  # the checkpoint that the user told the run to start from
    identity: dict[str, Any]  # what decides the result
    datasets: list[str]  # described for people
    dataset_versions: list[int | None] = []  # None for a dataset that has no versions
    held_out: list[tuple[int, str]] | None = None  # each row's dataset and id. The first release recorded none
    unscored: list[tuple[int, str]] = []  # left out of training too, but their footage has been trained on
    # Releases 0.1 and 0.2 recorded none of the next three. The first two hold keys that `join_keys` has joined.
    rows: list[str] | None = None  # the content of each dataset's rows
    trained_on: str | None = None  # the footage that this attempt, those before it and their starts have seen
    averaged_updates: int | None = None  # how many the moving average has taken in
    defaulted: list[str] | None = None  # the settings that had no flag. Releases 0.1 and 0.2 recorded none
    cleans_text: bool = False  # whether a teacher's negative prompt is cleaned, which those releases did not do
    data_ranks: int
    order_state: dict[str, Any]
    variants: dict[str, str] = {}  # by path
    updates: dict[str, int] = Field({}, exclude_if=lambda updates: not updates)  # by network, where not `step`
    checksum: int = 0
    sizes: dict[str, int] = {}
    location: str = Field("", exclude=True)

    def model_post_init(self, _: Any) -> None:
        if not self.dataset_versions:  # the first release named them only for people
            found = (re.search(r"\(version (\d+), [\d,]+ rows\)", label) for label in self.datasets)
            self.dataset_versions = [int(match[1]) if match else None for match in found]

    @property
    def dataset_keys(self) -> list[str]:
        return [key for key, _ in self.identity["data"]]

    @property
    def dataset_repeats(self) -> list[int]:
        return [repeats for _, repeats in self.identity["data"]]


def read_checkpoint(location: str) -> Checkpoint | None:
    """Return the note of the checkpoint in a folder, or None unless that is whole."""
    storage = Storage(location)
    try:
        stored = json.loads(storage.read(CHECKPOINT_NOTE))
        check_format_version(stored, location)
        checkpoint = Checkpoint.model_validate(stored)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (json.JSONDecodeError, UnicodeError, ValidationError):
        log.warning("The note of %s is damaged, so that checkpoint is passed over.", location)
        return None
    if not checkpoint.sizes.items() <= storage.sizes("").items():
        log.warning("A file of %s is missing or cut short, so that checkpoint is passed over.", location)
        return None
    return checkpoint.model_copy(update={"location": location})


def whole_checkpoints(folder: RunFolder) -> list[Checkpoint]:
    """Return a run's whole checkpoints, newest first."""
    found = (read_checkpoint(folder.location(name)) for name in folder.checkpoints().values())
    return sorted(filter(None, found), key=lambda checkpoint: -checkpoint.step)


def read_beginning(folder: RunFolder) -> Checkpoint | None:
    """Return what a run's last attempt began with, unless that is missing or damaged."""
    with suppress(ValidationError):
        return Checkpoint.model_validate(folder.read_json(BEGINNING))
    return None
