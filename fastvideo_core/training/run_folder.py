"""The files in a training run's folder, on a disk or in an object store, and the handling of storage failures."""

import errno
import json
import os
import re
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import tenacity
from pydantic import ValidationError
from pydantic_core import from_json

from fastvideo_core.dataset.activity import Activity
from fastvideo_core.dataset.lease import Lease, LeaseHolder, current_holder, refuse_if_held
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.backoff import storage_errors, with_backoff
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.locations import is_local, join
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.exports import EXPORT as EXPORT
from fastvideo_core.models.exports import EXPORT_NAME as EXPORT_NAME
from fastvideo_core.models.exports import INDEX, METADATA_FILE, ExportMetadata
from fastvideo_core.process.identity import this_process

SETTINGS = "train_settings.json"
INITIAL_METADATA = "beginning.json"  # the latest attempt's `CheckpointMetadata` at step 0
ATTEMPT = "_fvflow/attempt.json"  # the timing of the latest attempt, which is one launch of the run
LAUNCH = ".fvflow-launch.json"  # hidden, so that it is not taken for a file of someone else's
SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
LOG = "train.log"
LOG_MARK = b"[fvflow] "  # a log that fvflow wrote has a line with this prefix
TRACKER_ID = "wandb_id.txt"
CHECKPOINTS = "checkpoints"
VALIDATION = "validation"
CHECKPOINT_METADATA = "checkpoint.json"

_LEASE_SECONDS = 30
_LAUNCH_SECONDS = 300  # how long a launch counts as running, if it is not known whether its command lives
_OUTAGE_SECONDS = 600
_FALLBACK_LOG = f"_fvflow/{LOG}"
_WRITTEN_BY_A_RUN = (SETTINGS, INITIAL_METADATA, SUMMARY, METRICS, TRACKER_ID, CHECKPOINTS, VALIDATION)
_ALWAYS_STORED_SETTINGS = {"output_dir", "on_change", "stall_seconds", "held_out_steps"}
_VALIDATION_FILE = re.compile(
    r"step_(\d+)\.json|validation_step_(\d+)_inference_steps_\d+_video_\d+(?:_draft)?"
    r"(?:_beside_reference|_beside_control)?\.mp4"
)
# What an export holds if its metadata lists no files, as in releases 0.1 and 0.2.
_USUAL_EXPORT_FILE = re.compile(
    r"fvflow\.json|model_index\.json|((high|low)_noise_)?(pytorch_lora_weights|comfyui_lora)\.safetensors"
    r"|\w+/(\w*config\.json|(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?)"
    r"|\w+/(tokenizer\.(json|model)|spiece\.model|special_tokens_map\.json|added_tokens\.json|chat_template\.jinja)"
)

Result = TypeVar("Result")


def parse_metrics_line(line: bytes) -> dict[str, Any] | None:
    """Parse a line of metrics.jsonl, or return None if it is damaged."""
    try:
        values = from_json(line)  # several times as fast as `json`, and a run may have a million lines
    except ValueError:
        return None
    return values if isinstance(values, dict) and isinstance(values.get("step"), int) else None


class MetricSeries(NamedTuple):
    """One metric of metrics.jsonl: the steps that logged it, and its value at each."""

    steps: list[float]
    values: list[float]


class _Launch(LeaseHolder):
    """A command that is starting the ranks. It stands in for their lease until they have taken one."""

    previous_lease: int


class RunFolder:
    """The files of a run, and the lease that keeps a second run out."""

    def __init__(self, location: str) -> None:
        self.storage = Storage(location)

    def location(self, name: str) -> str:
        return join(self.storage.root, name)

    def check_available(self) -> None:
        """Refuse a folder that holds someone else's results, or that an active run is using."""
        for name in [] if self._has_fvflow_run() else self.storage.children():
            if name in _WRITTEN_BY_A_RUN or EXPORT_NAME.fullmatch(name):
                raise RequestError(
                    f"{self.location(name)} was not written by fvflow, and is never overwritten. Choose another "
                    "--output-dir."
                )
        _, holder = current_holder(self.storage)
        first = holder
        # Wait until the lease is renewed or expires. Nothing else shows whether a holder on another node is alive.
        while holder.is_active and holder == first:
            time.sleep(0.5)
            _, holder = current_holder(self.storage)
        refuse_if_held(self.storage, holder)

    def _has_fvflow_run(self) -> bool:
        """Whether fvflow has begun a run here. A user's own train_settings.json does not name every setting."""
        if self.storage.size(SETTINGS) is None:
            return False
        has_all_settings = self.settings().keys() >= _ALWAYS_STORED_SETTINGS
        return bool(has_all_settings or self.storage.size(ATTEMPT) or self.saved_step())

    def has_started(self) -> bool:
        """Whether the folder has a non-empty train_settings.json, which a run writes before it trains."""
        return bool(self.storage.size(SETTINGS))

    def settings(self) -> dict[str, Any]:
        """Return the last attempt's settings, or {} if they are missing or damaged."""
        stored = self.read_json(SETTINGS)
        return stored if isinstance(stored, dict) else {}

    def log_name(self) -> str:
        """Return where to write the log. A train.log that fvflow did not write, such as a shell's, is left alone."""
        try:
            return LOG if LOG_MARK in self.storage.read(LOG) else _FALLBACK_LOG
        except FileNotFoundError:
            return LOG

    def held(self) -> Lease:
        self.check_available()
        return Lease(self.storage, _LEASE_SECONDS)

    @contextmanager
    def launching(self, steps: int | None) -> Iterator[None]:
        """From the start of the block, the run counts as running, though its ranks take seconds to start."""
        launch = _Launch(
            **this_process(),
            expires=time.time() + _LAUNCH_SECONDS,
            activity=Activity(step="start", total=steps),
            previous_lease=current_holder(self.storage)[0],
        )
        self.storage.write(LAUNCH, launch.model_dump_json().encode())
        try:
            yield
        finally:
            with suppress(*storage_errors()):
                self.storage.delete(LAUNCH)

    def holder(self) -> LeaseHolder:
        """Return the holder of the newest lease, or the command whose ranks are about to take the next."""
        number, holder = current_holder(self.storage)
        with suppress(ValidationError):
            launch = _Launch.model_validate(self.read_json(LAUNCH))
            if launch.previous_lease == number and not holder.is_active:
                return launch
        return holder

    def wait_for_release(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while current_holder(self.storage)[1].is_active and time.monotonic() < deadline:
            time.sleep(0.5)

    def checkpoints(self) -> dict[int, str]:
        """Return the folder of each checkpoint by its step, including incomplete checkpoints."""
        found = (re.fullmatch(r"checkpoint-(\d+)", name) for name in self.storage.children(CHECKPOINTS))
        return {int(match[1]): f"{CHECKPOINTS}/{match[0]}" for match in found if match}

    def exports(self) -> list[str]:
        """Return the names of the exports that hold files written by fvflow."""
        return [name for name in self.storage.children() if EXPORT_NAME.fullmatch(name) and self.own_export_files(name)]

    def export_metadata(self, name: str) -> ExportMetadata:
        """Return an export's metadata. It is empty if the file is missing or damaged."""
        return ExportMetadata.from_stored(self.read_json(f"{name}/{METADATA_FILE}"))

    def complete_export_metadata(self, name: str) -> ExportMetadata | None:
        """Return an export's metadata, or None if the export is incomplete."""
        metadata = self.export_metadata(name)
        is_whole = metadata and (metadata.adapter_only or self.storage.size(f"{name}/{INDEX}"))
        return metadata if is_whole else None

    def own_export_files(self, name: str) -> list[str]:
        """Return the files in an export that fvflow wrote, by their names within it."""
        metadata = self.export_metadata(name)
        if name != EXPORT:
            if not metadata and self.storage.local:  # on a disk, our export-STEP always has its metadata
                return []
            if metadata and name != f"{EXPORT}-{metadata.steps}":  # the user's copy of another step
                return []
        if self.storage.local:  # also list symlinks to the base model's files, even broken ones
            root = Path(self.location(name))
            present = [str(path.relative_to(root)) for path in root.rglob("*") if not path.is_dir()]
        else:
            present = list(self.storage.sizes(name))
        if metadata.files is not None:
            return [file for file in present if file in metadata.files or file == METADATA_FILE]
        return [file for file in present if _USUAL_EXPORT_FILE.fullmatch(file)]

    def has_summary(self) -> bool:
        return self.storage.size(SUMMARY) is not None

    def saved_step(self) -> int:
        """Return the step of the newest checkpoint that has its checkpoint.json, or 0."""
        newest_first = sorted(self.checkpoints().items(), reverse=True)
        return next((step for step, name in newest_first if self.storage.size(f"{name}/{CHECKPOINT_METADATA}")), 0)

    def interruption(self) -> str:
        """Return the message for an interrupted run, which says what was saved and how to continue."""
        saved = self.saved_step()
        logged_steps, _ = self.metrics().get("step", ([], []))
        reached = int(max(logged_steps, default=0))
        if not saved:
            return "Interrupted before any checkpoint was saved. The same command starts again."
        lost = f" The steps since, up to {reached}, were not saved." if reached > saved else ""
        return f"Interrupted with a checkpoint at step {saved}.{lost} The same command goes on from there."

    def read_json(self, name: str) -> Any:
        """Return a file's value, or None if it is missing or damaged."""
        with suppress(FileNotFoundError, ValueError):
            return json.loads(self.storage.read(name))

    def write_json(self, name: str, value: Any) -> None:
        self.storage.write(name, json.dumps(value, indent=2).encode())

    def metrics(self) -> dict[str, MetricSeries]:
        """Return each metric's steps and values. A line that is still being written is left out."""
        try:
            lines = self.storage.read(METRICS).split(b"\n")[:-1]
        except FileNotFoundError:
            return {}
        series = defaultdict[str, MetricSeries](lambda: MetricSeries([], []))
        for line in filter(None, map(parse_metrics_line, lines)):
            for name, value in line.items():
                if isinstance(value, int | float):
                    series[name].steps.append(line["step"])
                    series[name].values.append(value)
        return dict(series)

    def remove(self, folder: str) -> None:
        """Remove a folder. fsspec's `rm` would take brackets and stars in the run's path for a pattern."""
        if not self.storage.local:
            concurrently(lambda name: self.storage.delete(f"{folder}/{name}"), list(self.storage.sizes(folder)))
        elif os.path.islink(self.location(folder)):
            os.unlink(self.location(folder))
        else:
            with suppress(FileNotFoundError):
                shutil.rmtree(self.location(folder))

    def remove_files(self, folder: str, names: Iterable[str]) -> None:
        """Delete these files in order, and any folders left empty. If `folder` is a symlink, delete only the link."""
        root = Path(self.location(folder))
        if self.storage.local and root.is_symlink():
            root.unlink()
            return
        for name in names:
            self.storage.delete(f"{folder}/{name}")
            for inner in Path(name).parents if self.storage.local else ():
                with suppress(OSError):  # it holds other files
                    (root / inner).rmdir()

    def exports_after(self, step: int) -> list[str]:
        """Return the names of the final export, and of the exports of steps after `step`."""
        return [name for name in self.exports() if name == EXPORT or int(name.rpartition("-")[2]) > step]

    def discard_exports(self, after: int) -> None:
        """Remove the final export and the exports of steps after `after`. Files that the user has added stay."""
        for name in self.exports_after(after):
            # Delete model_index.json first, so that the rest cannot be loaded as a model. Delete the metadata
            # last, since it lists the files that fvflow wrote.
            files = sorted(self.own_export_files(name), key=lambda file: (file != INDEX, file == METADATA_FILE))
            self.remove_files(name, files)

    def validated_steps(self) -> list[int]:
        """List the steps that have a validation's scores file, in order."""
        matches = (re.fullmatch(r"step_(\d+)\.json", name) for name in self.storage.children(VALIDATION))
        return sorted(int(match[1]) for match in matches if match)

    def rewind(self, step: int) -> None:
        """Remove the summary, and the validation results of steps after `step`, which the run will repeat."""
        self.storage.delete(SUMMARY)
        for name in self.storage.children(VALIDATION):
            match = _VALIDATION_FILE.fullmatch(name)
            if match and int(match[1] or match[2]) > step:
                self.storage.delete(f"{VALIDATION}/{name}")


def retry_during_outage(write: Callable[[], Result]) -> Result:
    """Retry a write for up to ten minutes, since giving up loses the steps since the last checkpoint."""

    def has_timed_out(state: tenacity.RetryCallState) -> bool:
        now = state.seconds_since_start or 0
        first_failure = vars(state).setdefault("first_failure", now)  # kept on tenacity's state between the tries
        return bool(now - first_failure > _OUTAGE_SECONDS)

    retried: Any = with_backoff(write)
    return cast(Result, retried.retry_with(stop=has_timed_out)())


@contextmanager
def full_disk_errors(location: str) -> Iterator[None]:
    """Turn a full disk or quota into a `WorkError`, since a retry would only fill it again."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        where = "" if is_local(location) else f" in {tempfile.gettempdir()} ($TMPDIR)"
        raise WorkError(
            f"Cannot write to {location}: {error.strerror}. Earlier checkpoints and exports are kept. Free some "
            f"space{where}, and run the same command again."
        ) from None
