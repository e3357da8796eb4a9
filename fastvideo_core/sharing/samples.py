"""Finds the videos that `compare` or training made with the shared step, and keeps the dataset out of them."""

import io
import json
import logging
import posixpath
import re
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import product
from operator import attrgetter
from typing import NamedTuple

import av
from av.bitstream import BitStreamFilterContext
from pydantic import BaseModel, ValidationError

from fastvideo_core.dataset.reader import open_dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.comparison_summary import ComparisonSummary
from fastvideo_core.evaluation.output_folders import COMPARISON_FILE, COMPARISON_STORE, SOME_STEPS
from fastvideo_core.files.locations import join, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.samples.settings import WindowSettings
from fastvideo_core.inputs.samples.windows import Framing
from fastvideo_core.media.probe import Window
from fastvideo_core.models.exports import read_json_object
from fastvideo_core.models.places import relocate_with_run, shared_name
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.record import SamplingRecord, snapshot_keys
from fastvideo_core.sampling.results import GateResult
from fastvideo_core.sampling.source_dataset import SourceDataset
from fastvideo_core.sampling.video_settings import SamplingSettings
from fastvideo_core.sharing.folder import SharedFolder
from fastvideo_core.sharing.selection import Selection
from fastvideo_core.training.data.data_path import stored_locations
from fastvideo_core.training.run_folder import VALIDATION

log = logging.getLogger(__name__)

_MAX_SAMPLES = 6
_WITHOUT_ENCODER_SETTINGS = "filter_units=remove_types=6"  # x264 writes them, with its number of threads, as SEI


@dataclass(frozen=True)
class SharedSample:
    file: str  # its name among the shared files
    mp4: bytes
    record: SamplingRecord  # its prompt is empty if it may be a caption of the dataset
    original: str  # the video that it is a copy of, relative to the folder of the run or of its pipeline
    is_kept: bool = False  # whether an earlier export wrote it, and it stays as it is

    @property
    def is_of_comparison(self) -> bool:
        return name_of(posixpath.dirname(self.original)) == COMPARISON_STORE


class _SampleList(BaseModel):
    """What a shared folder remembers of its samples, since their originals may be deleted. It holds nothing private."""

    weights: tuple[str, ...]  # as `snapshot_keys` gives them
    samples: dict[str, tuple[SamplingRecord, str]]  # each file's record and original


class _StoredVideo(NamedTuple):
    locations: tuple[str, ...]  # where it may be, since the run may have moved
    record: SamplingRecord
    may_be_shared: bool  # whether it is of the shared weights, and copies no training clip
    shows_copying: bool = False  # whether it copies a training clip, at the shared step or an earlier one


def sample_files(selection: Selection) -> list[str]:
    """List every name that a sample of these weights may have."""
    return [f"samples/{selection.stem}_{number + 1}.mp4" for number in range(_MAX_SAMPLES)]


def find_samples(selection: Selection, folder: SharedFolder) -> tuple[list[SharedSample], SamplingRecord]:
    """Return some videos of exactly the shared weights, and the settings for the card and the workflow.

    The videos of `compare` are preferred to those of training. A sample that `folder` already has gives way to them
    only while its original exists. The settings are the first sample's, or else those of a video that cannot be
    shared, or else the model's own.
    """
    compared = _videos_of_comparison(selection)
    validated = _videos_of_training(selection)
    copies = {name_of(video.locations[0]) for video in compared if video.shows_copying}
    # Training's videos are not checked for copies. They are often the very videos that `compare` found to be some.
    earlier = [sample for sample in _earlier_samples(selection, folder) if sample.is_of_comparison or not copies]
    earlier = [sample for sample in earlier if name_of(sample.original) not in copies]
    top = _run_folders(selection)[-1]
    only_copies = [sample for sample in earlier if not _read_video([join(top, sample.original)])]

    samples = _shareable(selection, compared, only_copies)
    if not samples and not copies and not any(sample.is_of_comparison for sample in earlier):
        samples = _shareable(selection, validated, only_copies)
    samples = sorted([*samples, *only_copies], key=attrgetter("file")) if samples else earlier
    if samples:
        samples = _without_captions(selection, samples)
        return samples, samples[0].record
    others = compared or validated
    return [], _without_prompt(others[0].record) if others else _default_record(selection)


def remember_samples(selection: Selection, folder: SharedFolder, samples: list[SharedSample]) -> None:
    listed = {}
    for sample in samples:
        loras = tuple(lora.model_copy(update={"name": shared_name(lora.name)}) for lora in sample.record.extra_loras)
        listed[sample.file] = sample.record.model_copy(update={"extra_loras": loras}), sample.original
    content = _SampleList(weights=_shared_weights(selection), samples=listed).model_dump(mode="json")
    folder.write_bytes(_list_file(selection), json.dumps(content).encode())


def _list_file(selection: Selection) -> str:
    return f".fvflow-samples-{selection.stem}.json"


def _shared_weights(selection: Selection) -> tuple[str, ...]:
    return snapshot_keys(snapshot.metadata for snapshot in selection.snapshots)


def _run_folders(selection: Selection) -> list[str]:
    """Return the run's folder, and then that of its pipeline, if it has one."""
    return [selection.run, parent(selection.run)] if name_of(selection.run) == "train" else [selection.run]


def _earlier_samples(selection: Selection, folder: SharedFolder) -> list[SharedSample]:
    """Read the samples that an export of the same weights left in the folder."""
    storage = folder.storage
    try:
        listed = _SampleList.model_validate(read_json_object(storage.root, _list_file(selection)))
    except ValidationError:
        return []
    samples = []
    for file in sample_files(selection) if listed.weights == _shared_weights(selection) else ():
        if file in listed.samples and storage.size(file):
            mp4 = storage.read(file)
            with suppress(av.FFmpegError, IndexError):
                _without_metadata(mp4)  # only a check: raises if the file is no video any more
                samples.append(SharedSample(file, mp4, *listed.samples[file], is_kept=True))
    return samples


def _default_record(selection: Selection) -> SamplingRecord:
    """Describe a video with the model's published settings, at the size of the training."""
    model = selection.model
    metadata = selection.metadata
    dataset = SourceDataset.find(None, metadata, None)
    framing = Framing(dataset.settings if dataset else WindowSettings(), model.geometry, seed=0)
    size = metadata.size or framing
    case = Case(0, "", model.defaults.steps, Window(0, size.frames, size.height, size.width, framing.fps))
    case = replace(case, row_frames=replace(model, metadata=metadata).frames_of_clips)
    settings = SamplingSettings(model_path=model.name)
    return SamplingRecord.of(settings, model, case, selection.student)


def _videos_of_comparison(selection: Selection) -> list[_StoredVideo]:
    """Read the comparison in the run's folder, and that in the folder of its pipeline."""
    shared = _shared_weights(selection)
    videos = []
    folders = [join(run, "comparison") for run in _run_folders(selection)]
    for folder, name in product(folders, (f"{SOME_STEPS}/{COMPARISON_FILE}", COMPARISON_FILE)):
        with suppress(ValidationError):
            for cell in ComparisonSummary.model_validate(read_json_object(folder, name)).cells:
                if cell.sampling:
                    in_own_store = join(folder, COMPARISON_STORE, name_of(cell.video))
                    may_be_shared = cell.sampling.snapshots == shared and cell.strength == 1 and not cell.is_copy
                    shared_step = selection.steps.low if cell.expert == "low" else selection.steps.high
                    shows_copying = cell.is_copy and cell.step <= shared_step
                    videos.append(_StoredVideo((in_own_store, cell.video), cell.sampling, may_be_shared, shows_copying))
    return list(dict.fromkeys(videos))  # the grids of a pair's experts have a column in common


def _videos_of_training(selection: Selection) -> list[_StoredVideo]:
    """Read the step's validation. A pair's may be shared only if the other expert had the weights that are shared."""
    videos = []
    for snapshot in selection.snapshots:
        others = snapshot_keys(other.metadata for other in selection.snapshots if other is not snapshot)
        folder = snapshot.run.location(VALIDATION)
        with suppress(ValidationError):
            for video in GateResult.model_validate(read_json_object(folder, f"step_{snapshot.step}.json")).videos:
                if video.sampling:
                    location = join(folder, name_of(video.video))
                    videos.append(_StoredVideo((location,), video.sampling, video.sampling.snapshots == others))
    return videos


def _shareable(selection: Selection, videos: list[_StoredVideo], kept: list[SharedSample]) -> list[SharedSample]:
    """Fill the names that `kept` leaves free. Leave out the videos that follow a frame or a control of the dataset."""
    free_names = [name for name in sample_files(selection) if all(name != sample.file for sample in kept)]
    samples = []
    for video in videos:
        if free_names and video.may_be_shared and not video.record.shows_dataset:
            mp4 = _read_video(video.locations)
            original = posixpath.relpath(video.locations[0], _run_folders(selection)[-1])
            if mp4 and all(mp4 != sample.mp4 for sample in kept):
                samples.append(SharedSample(free_names.pop(0), mp4, video.record, original))
            elif not mp4 and all(original != sample.original for sample in kept):
                log.warning("The sample %s is gone or cannot be read, and is left out.", video.locations[-1])
    return samples


def _without_captions(selection: Selection, samples: list[SharedSample]) -> list[SharedSample]:
    """Withhold the prompts that may be captions of the dataset."""
    trigger_word = selection.metadata.trigger_word
    captions = _captions(selection)
    private_words = {_words(caption, trigger_word) for caption in captions}
    shown = []
    for sample in samples:
        record = sample.record
        words = _words(record.prompt, trigger_word)
        # `init` takes its prompts from the captions, so without the dataset any prompt may be one.
        if words and (record.prompt_source == "dataset" or words in private_words or not captions):
            record = _without_prompt(record)
        shown.append(replace(sample, record=record))
    return shown


def _without_prompt(record: SamplingRecord) -> SamplingRecord:
    return record.model_copy(update={"prompt": ""})


def _words(text: str, trigger_word: str | None) -> str:
    """Return the form in which a prompt is compared with a caption: without case, punctuation or the trigger word."""
    return " ".join(re.findall(r"\w+", text.casefold().replace((trigger_word or "").casefold(), "")))


def _captions(selection: Selection) -> list[str]:
    """Read the captions of those of the run's datasets that can still be found, and of the first one's input."""
    run = selection.snapshots[0].run
    settings = run.settings()
    locations = {selection.metadata.data_path}
    for location in stored_locations(settings):
        locations |= {location, relocate_with_run(location, settings.get("output_dir", ""), run.storage.root)}
    captions: list[str] = []
    for location in filter(None, locations):
        with suppress(RequestError, OSError), closing(open_dataset(location)) as dataset:
            captions += filter(None, dataset.column("caption"))
    with suppress(RequestError, OSError):  # `init` may have taken the caption of a clip that got no row
        source = SourceDataset.find(None, selection.metadata, None)
        for entry in read_entries(source.settings, selection.cache) if source else ():
            captions += entry.captions
    return captions


def _read_video(locations: Sequence[str]) -> bytes | None:
    for location in locations:
        with suppress(OSError, av.FFmpegError, IndexError):
            return _without_metadata(Storage(parent(location)).read(name_of(location)))
    return None


def _without_metadata(mp4: bytes) -> bytes:
    """Copy a video's frames and sound into a new file, without encoding them again."""
    output = io.BytesIO()
    with av.open(io.BytesIO(mp4), "r", format="mp4") as source, av.open(output, "w", format="mp4") as target:
        stream = source.streams.video[0]
        copy = target.add_stream_from_template(stream)
        strip = BitStreamFilterContext(_WITHOUT_ENCODER_SETTINGS, stream, copy)
        tracks = {track.index: target.add_stream_from_template(track) for track in source.streams.audio}
        for packet in source.demux(stream, *source.streams.audio):
            if packet.stream is stream:
                for stripped in strip.filter(packet if packet.size else None):
                    stripped.stream = copy
                    target.mux(stripped)
            elif packet.size:
                packet.stream = tracks[packet.stream.index]
                target.mux(packet)
    return output.getvalue()
