"""What to generate, and what to compare each video with."""

import logging
from dataclasses import dataclass, replace

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.settings import ValidationSettings
from fastvideo_core.files.facts import Facts
from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.decoder import DEFAULT_TIMEOUT
from fastvideo_core.media.probe import Window
from fastvideo_core.media.timing import retimed_count
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.model import Model
from fastvideo_core.rollout.schedule import Student
from fastvideo_core.samples.excerpts import at_rate
from fastvideo_core.samples.file_info import FileInfoCache
from fastvideo_core.samples.sample import Clip
from fastvideo_core.samples.screening import screen
from fastvideo_core.samples.settings import ScreeningSettings, WindowSettings
from fastvideo_core.samples.validation_set import checked_size, usable_probe
from fastvideo_core.samples.windows import Framing
from fastvideo_core.sources.detect import read_entries
from fastvideo_core.sources.entry import Entry
from fastvideo_core.sources.validation_file import ValidationRow, read_validation_file
from fastvideo_core.store import layout
from fastvideo_core.store.fact_notes import stored_facts
from fastvideo_core.store.manifest import Manifest, read_manifest
from fastvideo_core.store.notes import Index

log = logging.getLogger(__name__)

DEFAULT_STEPS = 50
_DEFAULT_CLIPS = 4


@dataclass(frozen=True)
class Case:
    """One video to generate."""

    number: int
    caption: str
    steps: int
    window: Window  # the size, length and rate of the video
    reference: Clip | None = None
    first_frame: Clip | None = None
    rollout: tuple[str, int] | None = None  # the dataset and row whose noise is used, and whose end is the reference


def plan_cases(settings: ValidationSettings, model: Model, student: Student | None = None) -> list[Case]:
    """List the videos to generate. `student` is for a model that is still being made into one."""
    student = student or Student.of(model)
    settings.guidance_for(model)  # refuses what does not suit the model
    planner = _Planner(settings, model, *_dataset(settings, model))
    cases = [planner.case(number, row, clip) for number, (row, clip) in enumerate(planner.rows())]
    if student:
        for case in cases:
            check_blocks(case.window, model.geometry, student)
        rollouts = planner.rollouts()
        cases = [replace(case, steps=len(student.timesteps), rollout=rollouts.get(case.number)) for case in cases]
    if settings.min_ssim is not None and not any(case.reference or case.rollout for case in cases):
        raise RequestError("--min-ssim needs references to compare with. Give validation rows a video_path.")
    return cases


def check_blocks(window: Window, geometry: Geometry, student: Student | None) -> None:
    """Refuse a length that a causal student cannot generate in whole blocks."""
    frames = geometry.latent_shape(window.frames, window.height, window.width)[1]
    if student and frames % student.block_frames:
        fitting = (frames - frames % student.block_frames + student.block_frames - 1) * geometry.temporal + 1
        raise RequestError(
            f"{window.frames} frames are no whole number of the student's blocks. Give --num-frames {fitting}."
        )


def _dataset(settings: ValidationSettings, model: Model) -> tuple[ScreeningSettings | None, Manifest, str]:
    if (location := settings.data_path or model.note.get("data_path")) is None:
        return None, Manifest(), ""
    root = parent(location) if name_of(location) == layout.TRAINING else location
    manifest = read_manifest(Storage(root))
    if manifest.request is None:
        if settings.data_path:
            raise RequestError(f"{location} is not an fvflow dataset. Give --height, --width and --num-frames instead.")
        log.warning("The model was trained on %s, which is no fvflow dataset now, so its sizes do not apply.", location)
        return None, manifest, root
    return ScreeningSettings.stored(manifest.request.settings), manifest, root


class _Planner:
    def __init__(
        self,
        settings: ValidationSettings,
        model: Model,
        dataset: ScreeningSettings | None,
        manifest: Manifest,
        root: str,
    ) -> None:
        self._settings, self._model, self._dataset, self._manifest = settings, model, dataset, manifest
        self._framing = Framing(dataset or WindowSettings(), model.geometry, dataset.seed if dataset else settings.seed)
        self._facts = FileInfoCache(settings.cache, Facts(), decode_timeout=DEFAULT_TIMEOUT, retries=2)
        self._root, self._sample_ids = root, list[str]()

    def rows(self) -> list[tuple[ValidationRow, Clip | None]]:
        """Return each row, with the dataset's own sample of its reference where that matters."""
        settings, dataset = self._settings, self._dataset
        if file := settings.validation_dataset_file or (dataset and dataset.validation_dataset_file):
            rows = read_validation_file(file, settings.cache, dataset.charset if dataset else None)[
                : settings.max_samples
            ]
            drawn = self._training_clips() if dataset and dataset.do_temporal_sample else []
            by_file = {clip.file: clip for _, clip in reversed(drawn) if clip and not clip.is_excerpt}
            return [
                (row, by_file.get(row.video_path.file) if row.video_path and row.video_path.file else None)
                for row in rows
            ]
        if dataset is None:
            raise RequestError("There is nothing to generate. Give --validation-dataset-file or --data-path.")
        if clips := self._training_clips()[: settings.max_samples or _DEFAULT_CLIPS]:
            return clips
        raise RequestError("The dataset's input has no usable samples any more. Give --validation-dataset-file.")

    def rollouts(self) -> dict[int, tuple[str, int]]:
        """Locate each case's stored trajectory, if the cases are the dataset's samples as they are."""
        settings, dataset = self._settings, self._dataset
        if not dataset or dataset.preprocess_task != "ode_trajectory" or dataset.validation_dataset_file:
            return {}
        if settings.validation_dataset_file or settings.height or settings.width or settings.num_frames:
            return {}
        storage = Storage(self._root)
        shards = [shard for shard in self._manifest.files.values() if not shard.is_validation]
        stored = (row.id for shard in shards for row in Index.read(storage, shard.index).rows)
        rows = {id: row for row, id in enumerate(stored)}
        return {case: (storage.root, rows[id]) for case, id in enumerate(self._sample_ids) if id in rows}

    def _training_clips(self) -> list[tuple[ValidationRow, Clip | None]]:
        assert self._dataset is not None
        known, _ = stored_facts(Storage(self._root), self._manifest)  # among them, what only decoding could reject
        entries = read_entries(self._dataset, self._settings.cache, known)
        facts = FileInfoCache(self._settings.cache, known, decode_timeout=DEFAULT_TIMEOUT, retries=2)
        samples = screen(entries, self._dataset, self._framing, facts).samples
        self._sample_ids = [each.id for each in samples]
        return [
            (
                ValidationRow(
                    each.file_name,
                    each.caption,
                    video_path=Entry(each.file_name, (), each.clip.file) if each.clip else None,
                ),
                each.clip,
            )
            for each in samples
        ]

    def case(self, number: int, row: ValidationRow, trained: Clip | None) -> Case:
        settings, framing, geometry = self._settings, self._framing, self._model.geometry
        default = Window(0, framing.frames, framing.height, framing.width, framing.fps)
        source = row.video_path or row.image_path
        probe = trained.probe if trained else source and usable_probe(row, source, self._facts)
        if probe and source and source.file and not trained:
            probe = at_rate(probe, source.file, settings.fps or framing.fps)
        if self._dataset and row.video_path and probe:
            # The score compares with what was trained on, so here the dataset's size outranks the row's.
            fitting = [length for length in framing.lengths if length <= retimed_count(probe.duration, framing.fps)]
            height, width = framing.size(probe)
            default = (
                trained.window
                if trained
                else Window(0, max(fitting, default=framing.frames), height, width, framing.fps)
            )
            row = replace(row, num_frames=None, height=None, width=None)
        chosen = {name: value for name in ("num_frames", "height", "width") if (value := getattr(settings, name))}
        size = checked_size(replace(row, **chosen), geometry, (default.frames, default.height, default.width))
        fps = settings.fps or default.fps
        corrections = trained.window.corrections if trained else framing.corrections(probe) if probe else ()
        window = Window(round(default.start * fps / default.fps), *size, fps, default.origin, default.crop, corrections)
        clip = Clip(source.file, probe, window) if source and source.file and probe else None
        case = Case(
            number, row.caption, settings.num_inference_steps or row.num_inference_steps or DEFAULT_STEPS, window
        )

        if geometry.takes_first_frame:
            if clip is None:
                raise RequestError(
                    f"{row.where} has no first frame, which I2V needs. Give it an image_path or video_path."
                )
            case = replace(case, first_frame=replace(clip, window=replace(window, frames=1)))
        if row.video_path and clip:
            available = 1 if clip.probe.is_image else retimed_count(clip.probe.duration, fps) - window.start
            if available < window.frames:
                raise RequestError(
                    f"{row.where}: {row.video_path.file_name} gives {available} frames at {fps:g} fps, and "
                    f"{window.frames} are to be generated. Use a longer reference, or a smaller --num-frames."
                )
            case = replace(case, reference=clip)
        return case
