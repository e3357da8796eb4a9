"""One run of a curation, as its driver sees it: what is left for workers, and the table that their results give."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from fastvideo_core.curation.clip import FAILED, CuratedClip, CurationSummary
from fastvideo_core.curation.clip_finder import ClipFinder, list_videos
from fastvideo_core.curation.duplicates import is_compared, without_copies
from fastvideo_core.curation.edits import with_edits
from fastvideo_core.curation.folder import Annotation, CurationFolder
from fastvideo_core.curation.scan import require_opencv
from fastvideo_core.curation.settings import OWN_SCORES, CurationSettings
from fastvideo_core.curation.table import OWN_COLUMNS, StoredTable
from fastvideo_core.curation.vision_models import FRAMES, Endpoint, VisionModel, instruction_for, read_annotation
from fastvideo_core.curation.worker import Annotator, Done, Step, WorkItem
from fastvideo_core.dataset.activity import Activity
from fastvideo_core.dataset.lease import DEFAULT_SECONDS, Lease
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.executor import Executor, JobTask, WorkerSpec
from fastvideo_core.files.fetch import map_small_requests
from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import Failure, Rejection
from fastvideo_core.inputs.tables.columns import column_key

_CPUS_FOR_A_SCAN = 2  # one decodes, and one measures
STEPS: tuple[Step, ...] = ("scan", "embed", "caption")

_ITEMS_IN_A_BATCH = 8
_BYTES_IN_A_BATCH = 128 << 20
_FAILURES_TO_GIVE_UP = 2  # whole batches in a row, each after its retries


def curate_footage(settings: CurationSettings, executor: Executor) -> CurationSummary:
    """Write or update a table of clips. Only what has no annotations yet is decoded."""
    with open_curation(CurationSettings.extract_from(settings)) as curation:
        for step in STEPS:
            _annotate(curation, step, executor)
        return _write_table(curation, executor, is_final=True).checked()


def refilter_from_cache(settings: CurationSettings) -> CurationSummary | None:
    """Update the table if that takes no worker, as after an edit or with another threshold."""
    with open_curation(CurationSettings.extract_from(settings)) as curation:
        return None if any(map(curation.pending, STEPS)) else curation.publish().checked()


def _annotate(curation: "Curation", step: Step, executor: Executor) -> None:
    """Do what is left of a step. Its workers take GPUs only for a model or a user's scorer."""
    with executor.progress(f"find what to {step}"):
        batches = executor.step("find work", lambda: curation.pending(step), f"find what to {step}")
    if not batches:
        return
    if step == "caption":  # which may take hours, while the user looks at the rest
        _write_table(curation, executor, is_final=False)

    settings = curation.settings
    uses_gpu = step in curation.models or (step == "scan" and bool(settings.scorers))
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
                lambda attempt: curation.attempt(step, batch, workers.next_idle.annotate),
                settings.retries,
            )

        waiting = deque(enumerate(batches, 1))
        for (_, batch), error in executor.outcomes(waiting, as_task, workers.size):
            meter.advance(len(batch))
            if not curation.end(step, batch, error):
                waiting.clear()
    curation.lease.activity = lambda: Activity(step="choose")


def _write_table(curation: "Curation", executor: Executor, *, is_final: bool) -> CurationSummary:
    with executor.progress("choose"):
        return executor.step("write table", lambda: curation.publish(is_final=is_final))


@contextmanager
def open_curation(settings: CurationSettings) -> Iterator["Curation"]:
    """List the input, and hold the folder's lease."""
    require_opencv()
    (folder := CurationFolder(settings.output_dir)).check_ours()
    curation = Curation(settings, folder)
    with Lease(folder.storage, DEFAULT_SECONDS) as curation.lease:
        curation.mark_folder()
        yield curation


class Curation:
    """For each step: have workers `attempt` what is `pending`, and `end` each batch. Then `publish`."""

    lease: Lease

    def __init__(self, settings: CurationSettings, folder: CurationFolder) -> None:
        self.settings, self._folder = settings, folder
        self._table = StoredTable(folder, settings.score_names, settings.charset)
        if taken := {column_key(name) for name in settings.scorer_bounds} & {*OWN_COLUMNS, *OWN_SCORES}:
            raise RequestError(f"The table has a column '{min(taken)}' already. Rename the scorer's entry point.")
        self._table.rows(folder.table())  # better refused now than after hours
        self.models: dict[Step, VisionModel] = {}
        if settings.embedder and "duplicates" in settings.stages:
            self.models["embed"] = VisionModel.pinned(settings.embedder, settings.cache)
        if settings.captioner and not settings.has_endpoint:
            self.models["caption"] = VisionModel.pinned(settings.captioner, settings.cache)
        self._values, self._failures, self._last_failure = dict[str, Any](), dict[str, str](), ""
        self._served = self._served_model() if settings.has_endpoint else ""
        videos, unused_files = list_videos(settings)
        self._findings = ClipFinder(videos, settings, folder, self._table.record.digests)
        self._warnings = unused_files.warnings
        self._decoded, self._captioned, self._failed_in_a_row = set[str](), 0, 0
        self._chosen: tuple[bytes | None, list[CuratedClip]] | None = None

    def mark_folder(self) -> None:
        """Read the record again under the lease; a new folder gets one, which tells what it is."""
        self._table.record = record = self._folder.record()
        if not record.columns:
            self._folder.write_record(record)

    def shared_paths(self) -> list[str]:
        """List what every worker must see: the folder, and the first of the files."""
        files = (each.file.archive or each.file for each in self._findings.videos.values() if each.file)
        return [self.settings.output_dir, *(file.url for file in islice(files, 1))]

    def pending(self, step: Step) -> deque[list[WorkItem]]:
        """Return the batches of what is not stored yet. Clips with the same bytes and range are one item."""
        if step == "scan":
            return _batches(WorkItem(file) for file in self._findings.unscanned())
        if step not in self.models and not (step == "caption" and self._served):
            return deque()
        table = self._folder.table()
        wanted = self._to_embed(self._edited(table)) if step == "embed" else self._to_caption(self._choose(table))
        return _batches(
            item for item in {each.key: each for each in wanted.values()}.values() if item.key not in self._values
        )

    def attempt(
        self,
        step: Step,
        batch: Sequence[WorkItem],
        annotate: Callable[[Step, Sequence[WorkItem]], Sequence[Done | Failure]],
    ) -> None:
        """Have a worker do what is left of a batch. Raises if any of it fails, so that it is tried again."""
        left, errors = [item for item in batch if item.key not in self._values], []
        for item, outcome in zip(left, annotate(step, left), strict=True):
            if isinstance(outcome, Failure):
                errors.append(outcome)
                self._failures[item.key] = str(outcome)
            else:
                self._values[item.key] = outcome.value
                self._decoded.update([item.file.fingerprint] * outcome.was_decoded)
                self._captioned += outcome.was_decoded and step == "caption" and isinstance(outcome.value, str)
        if step == "scan":
            self._findings.learn({item.file: self._values[item.key] for item in left if item.key in self._values})
        if errors:
            raise WorkError(errors[0])

    def end(self, step: Step, batch: Sequence[WorkItem], error: BaseException | None) -> bool:
        """Take a batch's last attempt. Say whether to go on, which is of no use with an endpoint that is down."""
        self._last_failure = str(error or self._last_failure)
        if step != "caption" or not self.settings.has_endpoint:
            return True
        self._failed_in_a_row = 0 if any(item.key in self._values for item in batch) else self._failed_in_a_row + 1
        return self._failed_in_a_row < _FAILURES_TO_GIVE_UP

    def publish(self, *, is_final: bool = True) -> CurationSummary:
        """Write the table, with the edits that it has by now. Unless `is_final`, a missing caption is no failure."""
        root = self.settings.output_dir
        before = None
        clips = list[CuratedClip]()
        while (now := self._folder.table()) != before or not clips:  # the user may save while we choose
            before = now
            clips = self._with_captions(self._choose(now), is_final=is_final)
        if not self.lease.is_held():
            raise WorkError(f"Another run has taken over {root}. Wait for it, and run again.")
        listed = [clip for clip in clips if clip.is_listed]
        warnings = list(self._warnings)
        if deleted := sum(clip.was_deleted for clip in listed):
            warnings.append(f"{deleted:,} rows that you deleted are back, with keep false.")
        counts = {"videos": len(self._findings.videos), "decoded": len(self._decoded), "captioned": self._captioned}
        summary = CurationSummary.of(listed, warnings, **counts, output_dir=root, table=self._table.location)
        settings = self.settings.model_dump(mode="json") | {"captioner_model": self._served or None}
        recorded = {"settings": settings, "summary": summary.model_dump(), "digests": self._findings.digests}
        self._table.write(clips, before, **recorded, is_final=is_final)
        return summary

    def _served_model(self) -> str:
        """Name the endpoint's model. If it does not answer, the last run's captions may be all that is needed."""
        try:
            return self.settings.captioner_model or Endpoint(self.settings).only_model()
        except WorkError as error:
            self._last_failure, earlier = str(error), self._table.record.settings
            return (earlier.get("captioner") == self.settings.captioner and earlier.get("captioner_model")) or ""

    def _edited(self, table: bytes | None) -> list[CuratedClip]:
        found = self._findings.clips(lambda file: self._failure(file.fingerprint))
        clips = with_edits(found, self._table.saved(table), self._findings.measure)
        return [self._findings.with_fingerprints(clip) if clip.is_dropped_by_user else clip for clip in clips]

    def _choose(self, table: bytes | None) -> list[CuratedClip]:
        """Searching a million clips takes minutes, so it is done again only for another table."""
        if self._chosen is None or self._chosen[0] != table:
            clips = self._edited(table)
            items = self._to_embed(clips)
            embeddings = {
                clips[at].id: self._values[item.key] for at, item in items.items() if item.key in self._values
            }
            for at, item in items.items():
                if item.key not in self._values:
                    clips[at] = replace(clips[at], reason=FAILED, detail=self._failure(item.key))
            self._chosen = table, without_copies(clips, embeddings, self.settings, self._findings.miniatures_of)
        return self._chosen[1]

    def _with_captions(self, clips: Sequence[CuratedClip], *, is_final: bool) -> list[CuratedClip]:
        captioned, by = list(clips), f"model:{self._served or getattr(self.models.get('caption'), 'name', '')}"
        for at, item in self._to_caption(clips).items():
            answer = self._values.get(item.key)
            if isinstance(answer, Rejection):
                captioned[at] = replace(clips[at], reason=answer.reason.value, detail=answer.detail)
            elif answer is not None:
                captioned[at] = replace(clips[at], caption=answer, caption_by=by)
            elif is_final:
                captioned[at] = replace(clips[at], reason=FAILED, detail=self._failure(item.key))
        return captioned

    def _to_embed(self, clips: Sequence[CuratedClip]) -> dict[int, WorkItem]:
        if not (model := self.models.get("embed")):
            return {}
        return self._items(clips, is_compared, "embedding", lambda *_: {"model": model.key, "frames": FRAMES})

    def _to_caption(self, clips: Sequence[CuratedClip]) -> dict[int, WorkItem]:
        settings, stays = self.settings, ("user",) if self.settings.recaption else ("user", "input")
        if not settings.captioner:
            return {}
        asked = {
            "model": self.models["caption"].key if "caption" in self.models else self._served,
            "frames": settings.caption_frames,
            "tokens": settings.caption_tokens,
        }

        def made_by(clip: CuratedClip, file: File) -> dict[str, Any]:
            is_photo = not clip.range and not file.pictures
            return asked | {"instruction": instruction_for(settings, is_photo=is_photo)}

        return self._items(clips, lambda clip: clip.keep and clip.caption_by not in stays, "caption", made_by)

    def _items(
        self,
        clips: Sequence[CuratedClip],
        is_wanted: Callable[[CuratedClip], bool],
        kind: str,
        made_by: Callable[[CuratedClip, File], dict[str, Any]],
    ) -> dict[int, WorkItem]:
        """Also read those that are stored."""
        items = {
            at: WorkItem(
                file, Annotation(clip.digest, kind, made_by(clip, file) | {"range": clip.range, "crop": clip.crop})
            )
            for at, clip in enumerate(clips)
            if clip.shot is not None and is_wanted(clip) and (file := self._findings.file_of(clip))
        }
        unknown = [each.annotation for each in items.values() if each.annotation and each.key not in self._values]
        stored = zip(unknown, map_small_requests(partial(read_annotation, self._folder), unknown), strict=True)
        self._values |= {annotation.name: value for annotation, value in stored if value is not None}
        return items

    def _failure(self, key: str) -> str:
        return self._failures.get(key) or self._last_failure or "It was not reached."


def _batches(items: Iterable[WorkItem]) -> deque[list[WorkItem]]:
    batches, size = deque[list[WorkItem]](), 0
    for item in items:
        own = 0 if item.annotation else item.file.size
        if not batches or len(batches[-1]) == _ITEMS_IN_A_BATCH or size + own > _BYTES_IN_A_BATCH:
            batches.append([])
            size = 0
        batches[-1].append(item)
        size += own
    return batches
