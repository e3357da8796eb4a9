"""Plans the videos to generate. A case describes one video: its prompt, size, steps, given frames and reference.

Cases come from a validation file, or from the clips that a model was trained on.
"""

import logging
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.manifest import Manifest, read_manifest, read_version
from fastvideo_core.dataset.metadata_files import DamagedMetadataError, Index, IndexRow, read_input_metadata
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache, InputMetadata
from fastvideo_core.files.fetch import map_small_requests
from fastvideo_core.files.file import File
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.entry import Entry
from fastvideo_core.inputs.prompts.options import PromptOptions
from fastvideo_core.inputs.prompts.prompt_file import ValidationRow, read_validation_file
from fastvideo_core.inputs.samples.file_info import FileInfoCache
from fastvideo_core.inputs.samples.sample import Clip, InputSample
from fastvideo_core.inputs.samples.screening import screen
from fastvideo_core.inputs.samples.settings import ScreeningSettings, WindowSettings
from fastvideo_core.inputs.samples.validation_set import checked_size, usable_probe
from fastvideo_core.inputs.samples.windows import Framing, with_frame_folder_rate
from fastvideo_core.media.decoder import DEFAULT_TIMEOUT
from fastvideo_core.media.probe import Window, retimed_count
from fastvideo_core.models.conditions import FIRST_FRAME, LAST_FRAME, ConditionSource, keyframe_source
from fastvideo_core.models.control import CONTROL_LATENT, ControlFormat
from fastvideo_core.models.exports import ExportMetadata
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.model import Model
from fastvideo_core.sampling import row_checks
from fastvideo_core.sampling.controls import ControlClip, ControlPlanner, recorded_control, with_control_of
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.video_settings import SamplingSettings, ValidationSettings

log = logging.getLogger(__name__)

_DEFAULT_CLIPS = 4


class DatasetRow(NamedTuple):
    """The address of one row in a dataset."""

    dataset: str
    version: int | None
    position: int
    key: str  # a hash of the dataset's content and the row's id


@dataclass(frozen=True)
class Case:
    number: int
    caption: str
    steps: int
    window: Window  # the size, length and rate of the video
    reference: Clip | None = None  # the real clip that the video is scored against
    # The frames that the model is given, in their order. Each image is the final frame of its `Clip`.
    sources: Mapping[ConditionSource, Clip] = field(default_factory=dict, hash=False)
    rollout: tuple[str, int] | None = None  # a teacher's trajectory (dataset, row), for the noise and the reference
    first_row: DatasetRow | None = None  # a dataset row that supplies the given frames, instead of `sources`
    row_frames: tuple[ConditionSource, ...] = ()  # which those are. Default: the first
    seed: int | None = None  # seeds torch's generator directly, as in diffusers. Default: derived from the caption
    origin: str = "a row of the validation file"  # for the summary: where the prompt came from
    size_origin: str = "the validation parquet's"  # for the summary: where the size came from
    options: PromptOptions = field(default_factory=PromptOptions)  # the prompt's own, which outrank the settings
    control: ControlClip | None = None  # what an in-context LoRA follows
    control_row: DatasetRow | None = None  # a dataset row that supplies the control's latents instead

    @property
    def first_frame(self) -> Clip | None:
        return self.sources.get(FIRST_FRAME)

    @property
    def clips(self) -> list[Clip]:
        """The clips that are read to generate or to score the video."""
        control = self.control.clip if self.control else None
        return [clip for clip in (self.reference, control, *self.sources.values()) if clip]

    @property
    def has_control(self) -> bool:
        return bool(self.control or self.control_row)

    def tokens(self, geometry: Geometry) -> int:
        """Count the tokens of the video and its keyframes, and at most those of its control."""
        shape = self.latent_shape(geometry)
        own = geometry.tokens(shape)
        keyframes = [source for source in self.given_frames if source.frame and geometry.conditions.takes_keyframes]
        control_format = self.control.format if self.control else ControlFormat()
        return own + len(keyframes) * own // shape[1] + (control_format.tokens(own) if self.has_control else 0)

    def latent_shape(self, geometry: Geometry) -> tuple[int, int, int, int]:
        return geometry.latent_shape(self.window.frames, self.window.height, self.window.width)

    @property
    def given_frames(self) -> tuple[ConditionSource, ...]:
        return tuple(self.sources) or self.row_frames or ((FIRST_FRAME,) if self.first_row else ())

    @property
    def has_pictures(self) -> bool:
        return bool(self.sources or self.first_row)


def plan_cases(settings: ValidationSettings, model: Model, student: Student | None = None) -> list[Case]:
    """List the videos to generate. Pass `student` during distillation, when the model has no such metadata yet."""
    student = student or row_checks.whole_student_of(model)
    if student:
        student = settings.adjusted(student)
    settings.guidance_for(model)  # refuses guidance scales that do not suit the model
    planner = CasePlanner(settings, model, settings.data_path)
    cases = planner.cases(settings.validation_dataset_file, settings.max_samples, student)
    cases = [adapt_to_student(case, model, student) for case in cases]
    if settings.min_ssim is not None and not any(case.reference or case.rollout for case in cases):
        raise RequestError("--min-ssim needs references to compare with. Give validation rows a video_path.")
    return cases


def planned_like(model: Model, trained: Model, trigger_word: str | None) -> Model:
    """Lend a model what decides a trained model's cases, so that the two compare fairly. This serves only to plan.

    It gets the control unless it has its own. If it takes the same sizes and frames, it gets those and the dataset too.
    """
    fields = {"trigger_word": trigger_word}
    inputs_of = attrgetter("spatial", "temporal", "patch", "conditions")
    if trained.metadata and inputs_of(model.geometry) == inputs_of(trained.geometry):
        names = {"data_path", "data_version", "data_key", "held_out", "size"}
        if not model.metadata.student:  # a student takes only the frames that it has learned with
            names |= {"first_frame_rate", "has_keyframes"}
        fields |= trained.metadata.model_dump(include=names)
    model = replace(model, metadata=model.metadata.replace(**fields))
    return model if recorded_control(model) else with_control_of(model, trained)


def adapt_to_student(case: Case, model: Model, student: Student | None) -> Case:
    """Set the case's steps to the student's. Without a student, drop the rollout, which only a student is scored on."""
    if not student:
        return replace(case, rollout=None)
    check_blocks(case.window, model.geometry, student)
    if not model.accepts(FIRST_FRAME, is_student=True):  # the student has learned from text alone
        case = replace(case, sources={}, first_row=None, row_frames=())
    return replace(case, steps=len(student.timesteps))


def check_blocks(window: Window, geometry: Geometry, student: Student | None) -> None:
    """Refuse a length that a causal student cannot generate in whole blocks."""
    frames = geometry.latent_shape(window.frames, window.height, window.width)[1]
    if student and student.block_frames and frames % student.block_frames:
        valid_frames = (frames - frames % student.block_frames + student.block_frames - 1) * geometry.temporal + 1
        raise RequestError(
            f"{window.frames} frames are no whole number of the student's blocks. Give --num-frames {valid_frames}."
        )


def _check_keyframe(row: ValidationRow, frame: int, window: Window) -> None:
    last = window.frames - 1
    if frame == 0:
        raise RequestError(f"{row.where} has a keyframe at frame 0. Give it as --image, or as a row's image_path.")
    if frame > last:
        raise RequestError(
            f"{row.where} has a keyframe at frame {frame}, but the video's last frame is {last}. Give an earlier "
            "frame, or raise --num-frames."
        )
    if frame == last and row.last_image_path:
        raise RequestError(f"{row.where} has both a last image and a keyframe at the last frame, {last}. Keep one.")


def with_control_of_row(case: Case, row: DatasetRow, model: Model) -> Case:
    """Give the case of a dataset's row that row's stored control, if the model follows one."""
    if not recorded_control(model):
        return case
    from fastvideo_core.dataset.reader import open_dataset  # which imports torch

    remedy = "Give --prompt and --control"
    with closing(open_dataset(row.dataset, version=row.version)) as dataset:
        if CONTROL_LATENT not in dataset.schema.names:
            raise RequestError(f"An in-context LoRA needs a control, and the run's rows have none. {remedy}.")
        shape, fps = (dataset.cell(row.position, name) for name in ("vae_latent_shape", "fps"))
    window = case.window
    if (tuple(shape), fps) != (model.geometry.latent_shape(window.frames, window.height, window.width), window.fps):
        raise RequestError(
            f"A row's control has that row's size and rate. {remedy}, or leave out --height, --width, --num-frames and "
            "--fps."
        )
    return replace(case, control_row=row)


def _at_one_size(samples: list[InputSample]) -> list[InputSample]:
    """Of the samples that show a clip from the same moment with the same caption, keep the first."""
    first: dict[object, InputSample] = {}
    for sample in samples:
        clip = sample.clip
        subject = (clip.file, clip.window.start_seconds, clip.window.crop) if clip else sample.id
        first.setdefault((subject, sample.caption), sample)
    return list(first.values())


class CasePlanner:
    """Builds cases from validation rows. Sizes come from the flags, the dataset, the row or the model."""

    def __init__(self, settings: SamplingSettings, model: Model, data_path: str | None = None) -> None:
        self._settings = settings
        self._model = model
        self._dataset = SourceDataset.find(data_path, model.metadata, row_checks.trigger_word_of(model))
        if self._dataset:
            self._framing = Framing(self._dataset.settings, model.geometry, self._dataset.settings.seed)
        else:
            self._framing = Framing(WindowSettings(), model.geometry, settings.seed)
        self._file_info = FileInfoCache(settings.cache, InputMetadata(), decode_timeout=DEFAULT_TIMEOUT, retries=2)
        self._controls = ControlPlanner(model, settings.compute_control, self._framing, self._file_info)
        self.geometry = model.geometry.with_control_downscale(self._controls.downscale)

    def cases(self, file: str | None, max_samples: int | None, student: Student | None) -> list[Case]:
        """Build one case for each row of the validation file, or else for the dataset's first clips."""
        settings = self._settings
        dataset = self._dataset
        file = file or (dataset.settings.validation_dataset_file if dataset else None)
        if file:
            return self._cases_of_file(file, max_samples, student)
        if dataset is None:
            raise RequestError("There is nothing to generate. Give --validation-dataset-file or --data-path.")
        samples, origin = dataset.trained_samples(self._framing, settings.cache)
        if not samples:
            raise RequestError("The dataset's input has no usable samples any more. Give --validation-dataset-file.")
        is_resized = settings.height or settings.width or settings.num_frames
        has_rollouts = dataset.settings.preprocess_task == "ode_trajectory" and not is_resized
        rollouts = {row.id: (dataset.root, index) for index, row in enumerate(dataset.rows())} if has_rollouts else {}
        cases = []
        for number, sample in enumerate(_at_one_size(samples)[: max_samples or _DEFAULT_CLIPS]):
            video = Entry(sample.file_name, (), sample.clip.file) if sample.clip else None
            control = self._controls.entry_of(sample)
            row = ValidationRow(sample.file_name, sample.caption, video_path=video, control_path=control)
            case = self.case(number, row, sample.clip)
            cases.append(replace(case, origin=origin, rollout=rollouts.get(sample.id)))
        return cases

    def _cases_of_file(self, file: str, max_samples: int | None, student: Student | None) -> list[Case]:
        settings = self._settings
        charset = settings.charset or (self._dataset.settings.charset if self._dataset else None)
        rows = read_validation_file(file, settings.cache, charset)[:max_samples]
        row_checks.check_video_count(len(rows))
        trained_clips = self._first_windows()
        cases = []
        for number, row in enumerate(rows):
            row_checks.check_row(row, self._model, is_student=bool(student))
            if student:
                row_checks.check_unguided(row)
            trained = trained_clips.get(row.video_path.file) if row.video_path and row.video_path.file else None
            row = row_checks.fill_trigger_word(row, self._model, settings.negative_prompt)
            cases.append(self.case(number, row, trained))
        return cases

    def _first_windows(self) -> dict[File, Clip]:
        """Return the first window of each file, if windows are random or differ between the dataset's folders."""
        if not self._dataset or not (self._dataset.settings.do_temporal_sample or self._dataset.settings.folders):
            return {}
        clips = [sample.clip for sample in self._dataset.samples(self._framing, self._settings.cache)]
        return {clip.file: clip for clip in reversed(clips) if clip and not clip.is_excerpt}

    def case(self, number: int, row: ValidationRow, trained: Clip | None = None) -> Case:
        """Build the case of one row. `trained` is the part of the row's reference video that the dataset holds."""
        settings = self._settings
        framing = self._framing
        geometry = self.geometry
        default = Window(0, framing.frames, framing.height, framing.width, framing.fps)
        if distilled_size := self._model.metadata.size:  # a student's size may differ from its dataset's
            default = replace(default, **distilled_size.model_dump())
        source = row.video_path or row.image_path
        probe = trained.probe if trained else None
        if source and not trained:
            probe = usable_probe(row, source, self._file_info)
            if source.file:
                probe = with_frame_folder_rate(probe, source.file, settings.fps or row.fps or framing.fps)
        if self._dataset and row.video_path and probe:
            # The score compares with what was trained on, so here the dataset's size outranks the row's.
            lengths = [length for length in framing.lengths if length <= retimed_count(probe.duration, framing.fps)]
            longest = max(lengths, default=framing.frames)
            default = trained.window if trained else Window(0, longest, *framing.size(probe), framing.fps)
            row = replace(row, num_frames=None, height=None, width=None)
        flag_sizes = settings.model_dump(include={"num_frames", "height", "width"}, exclude_none=True)
        fps = settings.fps or row.fps or default.fps
        default_frames = self._controls.default_length(row, default.frames, fps)
        size = checked_size(replace(row, **flag_sizes), geometry, (default_frames, default.height, default.width))
        start = round(default.start * fps / default.fps)
        window = Window(start, *size, fps, origin=default.origin, crop=default.crop)
        if probe:
            window = replace(window, corrections=trained.window.corrections if trained else framing.corrections(probe))
        clip = Clip(source.file, probe, window) if source and source.file and probe else None
        row_checks.check_video_size(row.where, window, geometry)
        row_checks.check_unshifted(row, settings)
        options = replace(row.options, num_inference_steps=None) if settings.given_steps else row.options
        settings.with_options(options).guidance_for(self._model)  # refuses scales that do not go together
        steps = options.num_inference_steps or settings.steps_for(self._model)
        sources = self._sources(row, window, clip)
        reference = clip if row.video_path else None
        if row.video_path and clip:
            available = 1 if clip.probe.is_image else retimed_count(clip.probe.duration, fps) - window.start
            if available < window.frames:
                raise RequestError(
                    f"{row.where}: {row.video_path.file_name} gives {available} frames at {fps:g} fps, and "
                    f"{window.frames} are to be generated. Use a longer reference, or a smaller --num-frames."
                )
        case = Case(number, row.caption, steps, window, reference, sources, seed=row.seed, options=options)
        dataset_format = self._dataset.settings.control_format if self._dataset and trained else None
        control = self._controls.plan(row, window, dataset_format)
        return replace(case, size_origin=self._size_origin(row), control=control)

    def _sources(self, row: ValidationRow, window: Window, clip: Clip | None) -> dict[ConditionSource, Clip]:
        """Pick the frames that the model is given. `clip` is the row's own video or image."""
        conditions = self._model.geometry.conditions
        is_required = conditions.requires(FIRST_FRAME)
        if row.image_path and window.frames == 1 and not is_required:
            raise RequestError(f"{row.where}: a video of one frame would only be its image. Raise its num_frames.")
        if is_required and not clip:
            raise RequestError(f"{row.where} has no first frame, which I2V needs. Give it an image_path or video_path.")
        is_requested = window.frames > 1 and (row.image_path or self._model.starts_from_image)
        sources = {}
        if clip and (is_required or (is_requested and conditions.accepts(FIRST_FRAME))):
            sources[FIRST_FRAME] = replace(clip, window=replace(window, frames=1))
        for frame, image in sorted(row.keyframes.items()):
            _check_keyframe(row, frame, window)
            sources[keyframe_source(frame)] = self._later_frame(row, image, frame, window)
        is_last_required = conditions.requires(LAST_FRAME)
        is_last_free = window.frames > 1 and window.frames - 1 not in row.keyframes
        if row.last_image_path:
            if window.frames == 1:
                raise RequestError(f"{row.where}: a last frame needs a video of more than one. Raise --num-frames.")
            sources[LAST_FRAME] = self._later_frame(row, row.last_image_path, window.frames - 1, window)
        elif row.video_path and clip and (is_last_required or (is_last_free and self._model.metadata.has_keyframes)):
            sources[LAST_FRAME] = clip
        elif is_last_required:
            raise RequestError(
                f"{row.where} has no last frame, which FLF2V needs. Give --last-image, or a row's last_image_path."
            )
        return sources

    def _later_frame(self, row: ValidationRow, source: Entry, frame: int, window: Window) -> Clip:
        """Return a clip that ends with the picture for a frame. Of a video, that is its frame of the same number."""
        assert source.file
        probe = usable_probe(row, source, self._file_info)
        frames = 1 if probe.is_image else frame + 1
        if not probe.is_image and retimed_count(probe.duration, window.fps) < frames:
            raise RequestError(
                f"{row.where}: {source.file_name} ends before frame {frame} at {window.fps:g} fps. Give an image, or a "
                "longer video."
            )
        own_window = Window(0, frames, window.height, window.width, window.fps)
        return Clip(source.file, probe, replace(own_window, corrections=self._framing.corrections(probe)))

    def _size_origin(self, row: ValidationRow) -> str:
        """Say where the case's size came from, to complete the sentence "The size is ..."."""
        default = "the dataset's" if self._dataset else "the model's own; for a dataset's, give --data-path"
        if self._model.metadata.size:
            default = "the one that it was distilled at"
        origins = set()
        for name in ("width", "height", "num_frames"):
            if getattr(self._settings, name):
                origins.add("the flags'")
            else:
                origins.add("the row's" if getattr(row, name) else default)
        return " and ".join(sorted(origins, key=lambda origin: (origin == default, origin)))


@dataclass(frozen=True)
class SourceDataset:
    """The dataset that gives a validation its sizes and its default cases."""

    root: str
    manifest: Manifest  # of the dataset's newest version
    settings: ScreeningSettings
    trained_version: Manifest | None  # the version that the sampled model was trained on, if any
    held_out: frozenset[str]  # the ids of this dataset's rows that its training held out

    @classmethod
    def find(cls, data_path: str | None, metadata: ExportMetadata, trigger_word: str | None) -> "SourceDataset | None":
        """Open `data_path`, or else the model's training dataset. Captions get the model's `trigger_word`."""
        location = data_path or metadata.data_path
        if location is None:
            return None
        root = paths.root_of(location)
        manifest = read_manifest(Storage(root))
        if manifest.request is None:
            if data_path:
                raise RequestError(
                    f"{location} is not an fvflow dataset. Give --height, --width and --num-frames instead."
                )
            log.warning("The model was trained on %s, which is no fvflow dataset now, so its sizes do not apply.", root)
            return None
        was_trained_on = metadata.data_path is not None and paths.root_of(metadata.data_path) == root
        settings = ScreeningSettings.stored(manifest.request.settings)
        number = metadata.data_version if was_trained_on else None
        version = read_version(Storage(root), number) if number else None
        if version and version.request:  # a run on several datasets may have had a trigger word for each
            trigger_word = version.request.settings.get("trigger_word")
        if was_trained_on or trigger_word:
            settings = settings.model_copy(update={"trigger_word": trigger_word})
        return cls(root, manifest, settings, version, frozenset(metadata.held_out if was_trained_on else ()))

    def rows(self, manifest: Manifest | None = None) -> list[IndexRow]:
        shards = [shard for shard in (manifest or self.manifest).files.values() if not shard.is_validation]
        storage = Storage(self.root)
        indexes = map_small_requests(lambda shard: Index.read(storage, shard.index), shards)
        return [row for index in indexes for row in index.rows]

    def samples(self, framing: Framing, cache: Cache) -> list[InputSample]:
        stored, _ = read_input_metadata(Storage(self.root), self.manifest)  # also lists the files that failed to decode
        file_info = FileInfoCache(cache, stored, decode_timeout=DEFAULT_TIMEOUT, retries=2)
        return list(screen(read_entries(self.settings, cache, stored), self.settings, framing, file_info).samples)

    def trained_samples(self, framing: Framing, cache: Cache) -> tuple[list[InputSample], str]:
        """Return the input's samples that the model was trained on, and a description of them for `Case.origin`."""
        rows = None
        origin = "a row of the dataset"
        if self.trained_version:
            with suppress(DamagedMetadataError):  # `gc` has removed that version's indexes
                rows = self.rows(self.trained_version)
                origin = "a row that was trained on"
        with suppress(DamagedMetadataError):
            rows = rows or self.rows()
        samples = [sample for sample in self.samples(framing, cache) if not sample.is_reg]
        if rows is None:
            return [sample for sample in samples if sample.id not in self.held_out], "a clip of the dataset's input"
        # Match by content first, since clips may have been renamed or renumbered.
        trained = [row for row in rows if row.id not in self.held_out]
        contents = {row.input_key for row in trained}
        unseen = {(row.id, row.input_key) for row in rows if row.id in self.held_out}  # a clip's windows share a key
        matches = [sample for sample in samples if sample.input_key in contents]
        matches = [sample for sample in matches if (sample.id, sample.input_key) not in unseen]
        if matches:
            return matches, origin
        ids = {row.id for row in trained}
        return [sample for sample in samples if sample.id in ids], f"{origin}, whose clip or caption has changed since"
