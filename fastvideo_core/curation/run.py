"""Drives one run of `fvflow curate`: it has workers scan, embed, caption and check whatever is not stored yet, and then
writes clips.csv from their results. A stored result, such as a scan or a caption, is called an annotation.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import Self

from fastvideo_core.curation.captioners import EndpointCaptioner
from fastvideo_core.curation.clip import FAILED, CuratedClip, CurationSummary
from fastvideo_core.curation.clip_finder import ClipFinder
from fastvideo_core.curation.content import ContentJudge
from fastvideo_core.curation.duplicates import mark_duplicates
from fastvideo_core.curation.edits import apply_edits
from fastvideo_core.curation.folder import CurationFolder
from fastvideo_core.curation.results import ModelResults
from fastvideo_core.curation.settings import BUILTIN_SCORES, CurationSettings
from fastvideo_core.curation.table import OWN_COLUMNS, StoredTable
from fastvideo_core.curation.worker import Annotator, Step, WorkItem, WorkResult
from fastvideo_core.dataset import paths
from fastvideo_core.dataset.activity import Activity
from fastvideo_core.dataset.lease import DEFAULT_SECONDS, Lease
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.executor import Executor, JobTask, WorkerSpec
from fastvideo_core.files.cache import fill_batches
from fastvideo_core.files.listing import RECORDS_FOLDER
from fastvideo_core.files.rejections import Failure, Rejection
from fastvideo_core.inputs.tables.columns import column_key

Annotate = Callable[[Step, Sequence[WorkItem]], Sequence[WorkResult | Failure]]

STEPS: tuple[Step, ...] = ("scan", "embed", "caption", "check")

_CPUS_FOR_A_SCAN = 2  # one decodes, and one measures
_MAX_BATCH_ITEMS = 8
_MAX_BATCH_BYTES = 128 << 20
_FAILURES_TO_GIVE_UP = 2  # stop asking a captioning endpoint once this many batches in a row got no answer
_TABLE_STEP_LABEL = "choose"  # what progress and `fvflow status` show while the table is worked out and written


def curate_footage(settings: CurationSettings, executor: Executor) -> CurationSummary:
    """Write or update a table of clips. A video is decoded only for the results that are not stored yet."""
    with Curation(CurationSettings.extract_from(settings)).under_lease() as curation:
        for step in STEPS:
            _run_step(curation, step, executor)
        return _run_table_step(curation, executor, is_final=True).checked()


def refilter_from_cache(settings: CurationSettings) -> CurationSummary | None:
    """Update the table without workers, as after an edit or a changed threshold. Return None if workers are needed."""
    with Curation(CurationSettings.extract_from(settings)).under_lease() as curation:
        return None if curation.needs_workers() else curation.write_table().checked()


def _run_step(curation: "Curation", step: Step, executor: Executor) -> None:
    """Do what is left of a step. Its workers take GPUs only for a model or a user's scorer."""
    with executor.progress(f"find what to {step}"):
        batches = executor.step("find work", lambda: curation.pending(step), f"find what to {step}")
    if not batches:
        return
    if step == "caption":  # captioning may take hours, so the user gets a table to look at meanwhile
        _run_table_step(curation, executor, is_final=False)

    settings = curation.settings
    uses_model = step != "scan" and not (step == "caption" and settings.has_endpoint)
    uses_gpu = uses_model or (step == "scan" and bool(settings.scorers))
    spec: WorkerSpec[Annotator] = WorkerSpec(
        "fastvideo_core.curation.worker:Annotator",
        lambda workers: (settings, curation.models),
        curation.shared_paths(),
        uses_gpu=uses_gpu,
        cpus_each=_CPUS_FOR_A_SCAN if step == "scan" and not uses_gpu else None,
    )
    with (
        executor.start(spec, len(batches)) as workers,
        executor.progress(step, sum(map(len, batches)), workers.done_in_calls) as meter,
    ):
        curation.lease.activity = lambda: Activity.of(meter)

        def as_task(numbered: tuple[int, list[WorkItem]]) -> JobTask:
            number, batch = numbered
            return JobTask(
                "annotate",
                f"{step} batch {number}",
                lambda attempt: curation.attempt_batch(step, batch, workers.next_idle.annotate),
                settings.retries,
            )

        waiting = deque(enumerate(batches, 1))
        for (_, batch), error in executor.outcomes(waiting, as_task, workers.size):
            meter.advance(len(batch))
            if not curation.finish_batch(step, batch, error):
                waiting.clear()
    curation.lease.activity = lambda: Activity(step=_TABLE_STEP_LABEL)


def _run_table_step(curation: "Curation", executor: Executor, *, is_final: bool) -> CurationSummary:
    with executor.progress(_TABLE_STEP_LABEL):
        return executor.step("write table", lambda: curation.write_table(is_final=is_final))


class Curation:
    """The state of a run.

    For each batch from `pending(step)`, call `attempt_batch` and then `finish_batch`. At the end, call `write_table`.
    """

    def __init__(self, settings: CurationSettings) -> None:
        """List the input. Refuse an output folder that holds anything but a curation."""
        self.settings = settings
        self._folder = folder = CurationFolder(settings.output_dir)
        storage = folder.storage
        storage.check_is_ours("curate", lambda names: RECORDS_FOLDER in names and not storage.children(paths.MANIFESTS))
        self.lease = Lease(storage, DEFAULT_SECONDS)
        self._table = StoredTable(folder, settings.score_names, settings.charset)
        our_columns = {*OWN_COLUMNS, *BUILTIN_SCORES, *settings.content_thresholds}
        if clashes := {column_key(name) for name in settings.scorer_bounds} & our_columns:
            raise RequestError(f"The table has a column '{min(clashes)}' already. Rename the scorer's entry point.")
        self._finder = ClipFinder(settings, folder, self._table.record.digests)
        self._results = results = ModelResults(settings, folder, self._finder.videos)
        self.models = results.models
        results.endpoint_model = self._find_endpoint_model() if settings.has_endpoint else ""
        self._content = ContentJudge(settings, folder, results)
        self._decoded = set[str]()  # the fingerprints of the files that this run decoded
        self._captioned = 0
        self._failed_in_a_row = 0
        self._cached_clips: tuple[bytes | None, list[CuratedClip]] | None = None  # the table's bytes, and its clips

    @contextmanager
    def under_lease(self) -> Iterator[Self]:
        """Take the lease, and then read curation.json again. In a new folder, create that file to mark a curation."""
        with self.lease:
            self._table.record = record = self._folder.record()
            if not record.columns:
                self._folder.write_record(record)
            yield self

    def shared_paths(self) -> list[str]:
        """List the paths that every worker must see: the output folder, and a video and a picture as spot checks."""
        videos = (video.file for video in self._finder.videos.values() if video.file)
        pictures = (item.file for item in self._content.criteria if item.file)
        files = [*islice(videos, 1), *islice(pictures, 1)]
        return [self.settings.output_dir, *((file.archive or file).url for file in files)]

    def needs_workers(self) -> bool:
        return self._finder.has_new_files or any(map(self.pending, STEPS))

    def pending(self, step: Step) -> list[list[WorkItem]]:
        """Return the step's remaining work, in batches. Clips with the same content, range and crop are one item."""
        if step == "scan":
            files = self._finder.unscanned()
            if files:
                self._table.rows(self._folder.table())  # refuse an unreadable table now, and not after hours of work
            return _make_batches(map(WorkItem, files))
        items: Iterable[WorkItem] = ()
        if step == "embed" and self.models.keys() - {"caption"}:
            items = self._content.items_to_embed(self._edited_clips(self._folder.table()))
        elif step == "caption" and ("caption" in self.models or self._results.endpoint_model):
            items = self._results.items("caption", self._deduplicated_clips(self._folder.table())).values()
        elif step == "check" and self.settings.check_captions:
            clips = self._with_captions(self._deduplicated_clips(self._folder.table()), is_final=False)
            items = chain(*(texts for _, *texts in self._content.items_to_check(clips).values()))
        return _make_batches(self._results.missing(items))

    def attempt_batch(self, step: Step, batch: Sequence[WorkItem], annotate: Annotate) -> None:
        """Have a worker do what is left of a batch. Raises if any of it fails, so that it is tried again."""
        remaining = [item for item in batch if item.key not in self._results.by_key]
        errors = []
        for item, outcome in zip(remaining, annotate(step, remaining), strict=True):
            if isinstance(outcome, Failure):
                errors.append(outcome)
                self._results.failures_by_key[item.key] = str(outcome)
                continue
            self._results.by_key[item.key] = outcome.value
            if outcome.was_decoded and item.file and item not in self._content.criteria:
                self._decoded.add(item.file.fingerprint)
                if step == "caption" and isinstance(outcome.value, str):
                    self._captioned += 1
        if step == "scan":
            scanned = (item for item in remaining if item.key in self._results.by_key)
            self._finder.add_digests({item.file: self._results.by_key[item.key] for item in scanned if item.file})
        if errors:
            raise WorkError(errors[0])

    def finish_batch(self, step: Step, batch: Sequence[WorkItem], error: BaseException | None) -> bool:
        """Record how a batch's last attempt ended. Return False to stop the step, when the endpoint seems down."""
        self._results.last_failure = str(error or self._results.last_failure)
        if step != "caption" or not self.settings.has_endpoint:
            return True
        has_any_answer = any(item.key in self._results.by_key for item in batch)
        self._failed_in_a_row = 0 if has_any_answer else self._failed_in_a_row + 1
        return self._failed_in_a_row < _FAILURES_TO_GIVE_UP

    def write_table(self, *, is_final: bool = True) -> CurationSummary:
        """Write the table, keeping the user's latest edits. A missing caption is a failure only if `is_final`."""
        with self._folder.table_lock():  # edits on the sheet wait, or each of them would make this start over
            return self._write_locked_table(is_final=is_final)

    def _write_locked_table(self, *, is_final: bool) -> CurationSummary:
        root = self.settings.output_dir
        saved_table = self._folder.table()
        clips = self._with_captions(self._deduplicated_clips(saved_table), is_final=is_final)
        warnings = list(self._finder.unused_files.warnings)
        if self.settings.finds_crops and (problem := self._results.unreachable.get("embedding")):
            warnings.append(f"Cropped copies were not looked for. {problem}")
        if is_final and self.settings.check_captions:
            clips, caption_warnings = self._content.with_captions_checked(clips)
            warnings += caption_warnings
        if not self.lease.is_held():
            raise WorkError(f"Another run has taken over {root}. Wait for it, and run again.")
        listed = [clip for clip in clips if clip.is_listed]
        if deleted := sum(clip.was_deleted for clip in listed):
            warnings.append(f"{deleted:,} rows that you deleted are back, with keep false.")
        counts = {"videos": len(self._finder.videos), "decoded": len(self._decoded), "captioned": self._captioned}
        summary = CurationSummary.of(listed, warnings, **counts, output_dir=root, table=self._table.location)
        settings = self.settings.model_dump(mode="json") | {"captioner_model": self._results.endpoint_model or None}
        recorded = {"settings": settings, "summary": summary.model_dump(), "digests": self._finder.digests}
        was_written = self._table.write(clips, saved_table, **recorded, is_final=is_final)
        return summary if was_written else self._write_locked_table(is_final=is_final)

    def _find_endpoint_model(self) -> str:
        """Return the endpoint's model name. If the endpoint is down, use the last run's name to find its captions."""
        try:
            return self.settings.captioner_model or EndpointCaptioner(self.settings).only_model()
        except WorkError as error:
            self._results.last_failure = str(error)
        previous = self._table.record.settings
        if previous.get("captioner") != self.settings.captioner:
            return ""
        return previous.get("captioner_model") or ""

    def _edited_clips(self, table: bytes | None) -> list[CuratedClip]:
        found = self._finder.clips(lambda file: self._results.failure_message(file.fingerprint))
        clips = apply_edits(found, self._table.saved(table), self._finder.measure)
        return [self._finder.with_hashes(clip) if clip.is_dropped_by_user else clip for clip in clips]

    def _deduplicated_clips(self, table: bytes | None) -> list[CuratedClip]:
        """Apply the edits and filters, and mark duplicates. That can take minutes, so it is done once for a table."""
        if self._cached_clips is None or self._cached_clips[0] != table:
            clips, embeddings = self._content.filtered(self._edited_clips(table))
            clips = mark_duplicates(clips, embeddings if self.settings.finds_crops else {}, self.settings, self._folder)
            self._cached_clips = table, self._content.with_unjudged_failed(clips)
        return self._cached_clips[1]

    def _with_captions(self, clips: Sequence[CuratedClip], *, is_final: bool) -> list[CuratedClip]:
        captioned = list(clips)
        author = f"model:{self._results.endpoint_model or getattr(self.models.get('caption'), 'name', '')}"
        for index, item in self._results.items("caption", clips).items():
            answer = self._results.by_key.get(item.key)
            if isinstance(answer, Rejection):
                captioned[index] = replace(clips[index], reason=answer.reason.value, detail=answer.detail)
            elif answer is not None:
                captioned[index] = replace(clips[index], caption=answer, caption_by=author)
            elif is_final:
                detail = self._results.unreachable.get("caption") or self._results.failure_message(item.key)
                captioned[index] = replace(clips[index], reason=FAILED, detail=detail)
        return captioned


def _make_batches(items: Iterable[WorkItem]) -> list[list[WorkItem]]:
    """Group items into batches. Only scans count towards the byte limit, since only they read a whole file."""
    groups = (list(group) for _, group in groupby(items, lambda item: item.frames_key))  # these share a decode
    with_bytes = ((group, _scanned_bytes(group[0])) for group in groups)
    return list(fill_batches(with_bytes, _MAX_BATCH_BYTES, _MAX_BATCH_ITEMS))


def _scanned_bytes(item: WorkItem) -> int:
    return item.file.size if item.file and not item.annotation else 0
