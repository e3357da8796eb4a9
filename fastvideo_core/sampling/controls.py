"""Plans the control of each video of an in-context LoRA, and refuses a control that is missing or would be ignored."""

from dataclasses import dataclass, replace

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import content_digest
from fastvideo_core.files.file import File
from fastvideo_core.files.listing import Folder, stat
from fastvideo_core.files.locations import is_http, name_of, redact_url
from fastvideo_core.files.rejections import RejectedError
from fastvideo_core.inputs.entry import Entry
from fastvideo_core.inputs.file_lookup import video_from_frames
from fastvideo_core.inputs.prompts.prompt_file import ValidationRow
from fastvideo_core.inputs.samples.file_info import FileInfoCache
from fastvideo_core.inputs.samples.paired import PairedKind, frames_to_time, paired_window
from fastvideo_core.inputs.samples.sample import Clip, InputSample, PairedClip
from fastvideo_core.inputs.samples.validation_set import frame_times_of, usable_probe
from fastvideo_core.inputs.samples.windows import Framing, with_frame_folder_rate
from fastvideo_core.keys import key_of
from fastvideo_core.media.control_parts import CONTROL_PARTS
from fastvideo_core.media.probe import Probe, Window, exact_rate, retimed_count
from fastvideo_core.models.control import ControlFormat, common_format
from fastvideo_core.models.model import Model

NOT_COMPUTED = "none"  # the value of --compute-control for a file that is the control itself


@dataclass(frozen=True, slots=True)
class ControlClip(PairedClip):
    """The part of a file that a video's control is made from, and how."""

    format: ControlFormat

    def key(self, cache: Cache) -> str:
        hashed = replace(self, clip=replace(self.clip, digest=content_digest(self.clip.file, cache)))
        return key_of(hashed.pixels_key, self.format.key)


def recorded_control(model: Model, *, at_any_strength: bool = False) -> ControlFormat | None:
    """Return the format of the control that the model or its LoRAs were trained with, if they record one."""
    sources = model.all_metadata(at_any_strength=at_any_strength)
    formats = [metadata.control for metadata in sources if metadata.control]
    factors = sorted({recorded.downscale for recorded in formats})
    if len(factors) > 1:
        raise RequestError(
            f"The LoRAs take their controls at 1/{factors[0]} and at 1/{factors[1]} of the video's size, and a video "
            "has one control. Leave one of them out."
        )
    return common_format(formats)


def with_control_of(model: Model, other: Model) -> Model:
    """Make a model's cases be planned with the control that another one takes."""
    control = recorded_control(other)
    return replace(model, metadata=model.metadata.replace(control=control)) if control else model


def control_entry(location: str) -> Entry:
    """Find the video, the picture or the folder of numbered frames that --control names."""
    file = stat(location) or (None if is_http(location) else video_from_frames(Folder(location).children("")))
    if not isinstance(file, File):
        raise RequestError(f"The control {redact_url(location)} is no file, and no series of frames. Check --control.")
    return Entry(name_of(location), (), file)


@dataclass(frozen=True)
class ControlPlanner:
    """Decides for each prompt which part of which file its video follows."""

    model: Model
    requested_part: str | None  # --compute-control
    framing: Framing
    file_info: FileInfoCache

    @property
    def _recorded(self) -> ControlFormat | None:
        """A LoRA of strength 0 needs no control, but one that is given is prepared as at any other strength."""
        return recorded_control(self.model) or recorded_control(self.model, at_any_strength=True)

    @property
    def downscale(self) -> int:
        return (self._recorded or ControlFormat()).downscale

    def entry_of(self, sample: InputSample) -> Entry | None:
        """Return the file that a dataset names as a sample's control, if the model follows one."""
        if not (sample.control and recorded_control(self.model)):
            return None
        return Entry(f"the control of {sample.file_name}", (), sample.control.clip.file)

    def default_length(self, row: ValidationRow, frames: int, fps: float) -> int:
        """Shorten a video's default length to that of its control."""
        if not row.control_path or row.video_path:
            return frames
        probe = self._probe(row, row.control_path, fps)
        if probe.is_image:
            return frames
        return min(frames, self.model.geometry.max_valid_frames(retimed_count(probe.duration, fps)))

    def plan(
        self, row: ValidationRow, window: Window, dataset_format: ControlFormat | None = None
    ) -> ControlClip | None:
        """Plan the control of a row's video. Give `dataset_format` if the row is a clip of a dataset."""
        control_format = self._format(row, dataset_format)
        if control_format is None:
            return None
        source = row.control_path or (row.video_path if control_format.computed else None)
        if source is None:
            raise RequestError(
                f"{row.where} has no control, and this in-context LoRA was trained to follow one. Give --control, or a "
                "control_path in each prompt."
            )
        assert source.file
        probe = usable_probe(row, source, self.file_info)
        if row.video_path:
            clip_probe = self._probe(row, row.video_path, window.fps)
            matching = self._window_beside(row, window, clip_probe, probe)
            from_top = clip_probe.is_image
        else:
            matching = self._window_from_start(row, source, window, probe)
            is_photo = probe.is_image and window.frames == 1
            from_top = self._probe(row, row.image_path, window.fps).is_image if row.image_path else is_photo
        matching = replace(matching, corrections=self.framing.corrections(probe))
        clip = Clip(source.file, probe, control_format.window_to_read(matching))
        return ControlClip(PairedKind.CONTROL, clip, from_top, control_format)

    def _format(self, row: ValidationRow, dataset_format: ControlFormat | None) -> ControlFormat | None:
        """Return how the row's control is prepared, or None if the video has none."""
        if not (recorded_control(self.model) or row.control_path or self.requested_part):
            return None
        recorded = self._recorded
        self._check_can_follow(row, is_recorded=bool(recorded))
        computed = recorded.computed if recorded else None
        if dataset_format and (dataset_format.computed or row.control_path):
            computed = dataset_format.computed
        if self.requested_part:
            computed = None if self.requested_part == NOT_COMPUTED else self.requested_part
        if computed:
            try:
                CONTROL_PARTS.load(computed)
            except RequestError as error:
                remedy = f"For a control that is computed already, give --compute-control {NOT_COMPUTED}."
                raise RequestError(f"{error} {remedy}") from None
        return ControlFormat(downscale=self.downscale, computed=computed)

    def _check_can_follow(self, row: ValidationRow, *, is_recorded: bool) -> None:
        model = self.model
        problem = f"{row.where} has a control" if row.control_path else "A control is asked for"
        if not model.geometry.takes_control:
            raise RequestError(f"{problem}, but {model.family.name} cannot follow one. Leave it out, or use LTX-2.")
        # Lightricks' first in-context LoRAs record nothing, so any other trainer's LoRA may be one.
        if not is_recorded and all(lora.metadata for lora in model.loras):
            raise RequestError(
                f"{problem}, but neither {model.name} nor a LoRA on it was trained to follow one. Add an in-context "
                "LoRA, or leave the control out."
            )

    def _probe(self, row: ValidationRow, source: Entry, fps: float) -> Probe:
        assert source.file
        return with_frame_folder_rate(usable_probe(row, source, self.file_info), source.file, fps)

    def _window_beside(self, row: ValidationRow, window: Window, clip: Probe, control: Probe) -> Window:
        """Cut the control as the row's reference video is cut."""
        assert row.video_path
        times = frame_times_of(row, row.video_path, frames_to_time(clip, control), self.file_info)
        try:
            return paired_window(PairedKind.CONTROL, window, clip, control, times)
        except RejectedError as error:
            raise RequestError(f"{row.where}: its video does not match its control. {error.rejection.detail}") from None

    def _window_from_start(self, row: ValidationRow, source: Entry, window: Window, probe: Probe) -> Window:
        if probe.is_image:
            return replace(window, frames=1)
        timed = self._probe(row, source, window.fps)
        available = retimed_count(timed.duration, window.fps)
        if available < window.frames:
            raise RequestError(
                f"{row.where}: the control {source.file_name} gives {available} frames at {window.fps:g} fps, and "
                f"{window.frames} are to be generated. Use a longer control, or a smaller --num-frames."
            )
        # A folder of frames is probed as one picture a second, and gives one picture to each frame.
        return replace(window, fps=float(exact_rate(window.fps) * exact_rate(probe.fps) / exact_rate(timed.fps)))
