"""Plans the videos to generate, from a validation file or from the clips that a model was trained on."""

from dataclasses import replace
from operator import attrgetter

from fastvideo_core.errors import RequestError
from fastvideo_core.files.file import File
from fastvideo_core.inputs.entry import Entry
from fastvideo_core.inputs.prompts.prompt_file import ValidationRow, read_validation_file
from fastvideo_core.inputs.samples.file_info import FileInfoCache
from fastvideo_core.inputs.samples.sample import Clip, InputSample
from fastvideo_core.inputs.samples.settings import WindowSettings
from fastvideo_core.inputs.samples.validation_set import checked_size, usable_probe
from fastvideo_core.inputs.samples.windows import Framing, with_frame_folder_rate
from fastvideo_core.media.probe import Window, retimed_count
from fastvideo_core.models.conditions import FIRST_FRAME, LAST_FRAME, ConditionSource, keyframe_source
from fastvideo_core.models.model import Model
from fastvideo_core.sampling import row_checks
from fastvideo_core.sampling.cases import Case, adapt_to_student
from fastvideo_core.sampling.controls import ControlPlanner, recorded_control, with_control_of
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.source_dataset import SourceDataset
from fastvideo_core.sampling.video_settings import SamplingSettings, ValidationSettings

DEFAULT_CLIPS = 4
_TINY_SIZE = WindowSettings(max_height=64, max_width=64, num_frames=21)  # at which the tiny models were trained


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
        names = {"base_model", "data_path", "data_version", "data_key", "held_out", "size"}
        if not model.metadata.student:  # a student takes only the frames that it has learned with
            names |= {"first_frame_rate", "has_keyframes"}
        fields |= trained.metadata.model_dump(include=names)
    model = replace(model, metadata=model.metadata.replace(**fields))
    return model if recorded_control(model) else with_control_of(model, trained)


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
            is_tiny = (model.metadata.base_model or model.name) in model.family.tiny_models
            self._framing = Framing(_TINY_SIZE if is_tiny else WindowSettings(), model.geometry, settings.seed)
        self._file_info = FileInfoCache(settings.cache)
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
        for number, sample in enumerate(_at_one_size(samples)[: max_samples or DEFAULT_CLIPS]):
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
