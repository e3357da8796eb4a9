"""Reads an input as a set of videos, each identified by its content. Nothing is decoded here but headers."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.evaluation.output_folders import BASE_FOLDER, GENERATED_NAME
from fastvideo_core.evaluation.scoring.settings import EvaluationSettings
from fastvideo_core.files.file import File
from fastvideo_core.files.locations import name_of
from fastvideo_core.files.rejections import Failure, RejectedError, Rejection
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.entry import Entry, Unused, UnusedFiles, count_with_examples
from fastvideo_core.inputs.samples.file_info import FileInfoCache
from fastvideo_core.inputs.samples.sample import Clip
from fastvideo_core.inputs.samples.windows import ClipRegion, clip_region, numbered_frames, with_frame_folder_rate
from fastvideo_core.inputs.settings import ReadingSettings, SourceSettings
from fastvideo_core.media.probe import Probe, Window

_FRAME_FOLDER_FPS = 16  # for a folder of frames, which has no rate of its own
_SCENE = re.compile(r"(.+)-Scene-\d+\.\w+")  # how PySceneDetect names the clips that it cuts from one video
# The names of what `validate`, `generate` and training write beside a model's videos.
_SIDE_BY_SIDE = re.compile(r".*(video_\d+(_draft)?_beside_(reference|control)|-beside-control)\.mp4")
_OF_BASE_MODEL = re.compile(rf"(.*/)?{BASE_FOLDER}/(video_\d+\.mp4)")


@dataclass(frozen=True)
class Video:
    """One video to measure: a whole file, or a range or crop of one."""

    name: str
    caption: str  # may be empty
    clip: Clip  # with its digest. Its window has the video's own size and frame rate
    source: str | None = None  # identifies the longer video that it was cut from, if that is known
    shared_prompt: str = ""  # of a sampled video: the first model's caption, which may have another trigger word

    @property
    def key(self) -> str:
        """The content key under which its features are stored."""
        return self.clip.pixels_key

    @property
    def is_whole_file(self) -> bool:
        return not (self.clip.is_excerpt or self.clip.window.crop or self.clip.file.pictures)

    @property
    def subject(self) -> str:
        """What pairs it with a video of another set: its prompt, or else its name."""
        return self.shared_prompt or self.caption or self.name


@dataclass(frozen=True)
class VideoSet:
    """The videos of one input or one model."""

    name: str
    videos: list[Video]
    left_out: dict[str, str]  # by a file's name, why it cannot be measured
    warnings: Sequence[str] = ()

    def without(self, rejections: dict[str, str]) -> "VideoSet":
        """Leave out the videos with these content keys, each for the given reason. An empty set is an error."""
        usable = [video for video in self.videos if video.key not in rejections]
        left_out = self.left_out | {
            video.name: rejections[video.key] for video in self.videos if video.key in rejections
        }
        if not usable:
            example = "".join(f" {name}: {reason}" for name, reason in list(left_out.items())[:1])
            remedy = example or " Give videos, or a model with its prompts as --prompt-file."
            raise RequestError(f"{self.name} has no video that can be read.{remedy}")
        return replace(self, videos=usable, left_out=left_out)


class _Input(SourceSettings):
    @property
    def reads_controls(self) -> bool:
        """The table of an in-context LoRA's dataset may be the reference. Only its clips are measured."""
        return True

    @property
    def needs_captions(self) -> bool:
        return False


def read_input_set(name: str, locations: Sequence[str], settings: EvaluationSettings) -> VideoSet:
    """Read the videos of an input, of every split unless --splits says otherwise."""
    reading = dict(ReadingSettings.extract_from(settings)) | {"splits": settings.splits or ("all",)}
    entries = read_entries(_Input(input=list(locations), **reading), settings.cache)
    own_files = f"{settings.output_dir}/"
    if not any(location.startswith(own_files) for location in locations):  # the output may lie within the input
        entries = [entry for entry in entries if not (entry.file and entry.file.url.startswith(own_files))]
    worth_a_warning = (
        entry for entry in entries if isinstance(entry.problem, Unused) and entry.problem.kind in ("unlisted", "notice")
    )
    listed = [entry for entry in entries if not entry.is_unused and not entry.is_prompt]
    extras = _extra_videos({entry.file_name for entry in listed})
    listed = [entry for entry in listed if entry.file_name not in extras]
    found = set_of_entries(name, sorted(listed, key=lambda entry: entry.file_name), settings)
    warnings = list(UnusedFiles.of(worth_a_warning).warnings)
    if extras:
        warnings.append(
            f"Left out of {name}: side-by-side videos, drafts of full videos, and the base model's videos "
            f"({count_with_examples(sorted(extras))}). To measure such videos, give them as a set of their own."
        )
    return replace(found, warnings=warnings)


def _extra_videos(names: set[str]) -> set[str]:
    """Find the videos that fvflow's commands write beside a main one. They would count as videos of the model."""
    extras = set(filter(_SIDE_BY_SIDE.fullmatch, names))
    for match in filter(None, map(_OF_BASE_MODEL.fullmatch, names)):
        if match.expand(r"\1\2") in names:
            extras.add(match[0])
    generated = list(filter(None, map(GENERATED_NAME.fullmatch, names)))
    in_full = {match["prompt_and_seed"] for match in generated if not match["draft"]}
    extras |= {match[0] for match in generated if match["draft"] and match["prompt_and_seed"] in in_full}
    return set() if extras == names else extras


def set_of_entries(name: str, entries: Sequence[Entry], settings: EvaluationSettings) -> VideoSet:
    """Probe and hash the entries' files, unless the cache knows them."""
    file_info = FileInfoCache(settings.cache)
    files = list(dict.fromkeys(entry.file for entry in entries if entry.file and not entry.problem))
    probes = dict(zip(files, file_info.probes(files, lambda _: None), strict=True))
    is_readable = [isinstance(probe, Probe) for probe in probes.values()]
    digests = dict(zip(files, file_info.digests(files, is_readable, lambda _: None), strict=True))
    frame_numbers = defaultdict[File, set[int]](set)
    for entry in entries:
        probe = probes.get(entry.file) if entry.file else None
        if entry.file and isinstance(probe, Probe) and (numbers := numbered_frames(entry.details.span, probe)):
            frame_numbers[entry.file].update(numbers)
    frame_times = file_info.frame_times(frame_numbers, lambda _: None)

    def video_of(entry: Entry) -> Video:
        _raise_if_problem(entry, entry.problem)
        assert entry.file
        probe = probes[entry.file]
        digest = digests[entry.file]
        times = frame_times.get(entry.file, {})
        for outcome in (probe, digest, times):
            _raise_if_problem(entry, outcome)
        assert isinstance(probe, Probe)
        assert isinstance(times, dict)
        probe = with_frame_folder_rate(probe, entry.file, settings.fps or _FRAME_FOLDER_FPS)
        return _video(entry, entry.file, str(digest), clip_region(probe, entry.details, times))

    videos = []
    left_out = {}
    for entry in entries:
        try:
            videos.append(video_of(entry))
        except RejectedError as error:
            left_out[entry.file_name] = error.rejection.detail
    return VideoSet(name, videos, left_out).without({})


def _raise_if_problem(entry: Entry, outcome: object) -> None:
    """A faulty file is left out. A failure that may pass stops the run, or the scores would depend on luck."""
    if isinstance(outcome, Rejection):
        raise RejectedError(outcome.reason, outcome.detail)
    if isinstance(outcome, Failure):
        raise WorkError(f"{entry.file_name} could not be read ({outcome}). Run again, or remove the file.")


def _video(entry: Entry, file: File, digest: str, region: ClipRegion) -> Video:
    probe = region.probe
    window = Window(0, max(1, probe.frames), probe.height, probe.width, probe.fps or 1, region.origin, region.crop)
    clip = Clip(file, probe, window, digest, is_excerpt=bool(region.span))
    name = f"{entry.file_name}, {region.span}" if region.span else entry.file_name
    scene = _SCENE.fullmatch(name_of(entry.file_name))
    source = scene[1] if scene else None
    if region.span or region.crop:
        source = source or digest
    return Video(name, entry.captions[0] if entry.captions else "", clip, source)
