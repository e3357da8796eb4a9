"""Builds the samples of `validation_parquet_dataset/`: the negative prompt, then the validation file's rows."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import TypeVar

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.rejections import Failure, Rejection
from fastvideo_core.inputs.entry import Entry
from fastvideo_core.inputs.prompts.prompt_file import ValidationRow
from fastvideo_core.inputs.samples.file_info import FileInfoCache
from fastvideo_core.inputs.samples.sample import Clip, InputSample
from fastvideo_core.inputs.samples.windows import Framing
from fastvideo_core.keys import key_of
from fastvideo_core.media.probe import Probe, Window
from fastvideo_core.models.geometry import Geometry

Value = TypeVar("Value")


def checked_size(row: ValidationRow, geometry: Geometry, default: tuple[int, int, int]) -> tuple[int, int, int]:
    """Return the row's frames, height and width, checked against the model. `default` fills in those it leaves out."""
    default_frames, default_height, default_width = default
    frames = row.num_frames or default_frames
    height = row.height or default_height
    width = row.width or default_width
    geometry.check_frames(f"{row.where}: num_frames", frames)
    geometry.check_side(f"{row.where}: height", height)
    geometry.check_side(f"{row.where}: width", width)
    return frames, height, width


def check_keyframes_are_taken(row: ValidationRow, geometry: Geometry) -> None:
    if row.keyframes and not geometry.conditions.takes_keyframes:
        raise RequestError(f"{row.where} has a keyframe, but this model takes none. Remove it, or use LTX-2.")


def usable_probe(row: ValidationRow, entry: Entry, file_info: FileInfoCache) -> Probe:
    """Probe one of a row's files, and raise an error that names the row if the file is unusable."""
    assert entry.file is not None
    (probe,) = file_info.probes([entry.file], on_file=lambda _: None)
    return _value_or_raise(probe, row, entry)


def frame_times_of(row: ValidationRow, entry: Entry, numbers: range, file_info: FileInfoCache) -> dict[int, Fraction]:
    """Return when each of these frames of one of a row's videos begins."""
    assert entry.file is not None
    if not numbers:
        return {}
    (times,) = file_info.frame_times({entry.file: numbers}, on_file=lambda _: None).values()
    return _value_or_raise(times, row, entry)


def _value_or_raise(outcome: Value | Rejection | Failure, row: ValidationRow, entry: Entry) -> Value:
    if isinstance(outcome, Rejection):
        raise RequestError(f"{row.where}: {entry.file_name} cannot be used. {outcome.detail}")
    if isinstance(outcome, Failure):
        raise WorkError(f"{row.where}: could not read {entry.file_name} ({outcome}). Try again.")
    return outcome


def validation_samples(
    rows: Sequence[ValidationRow],
    negative_prompt: str,
    framing: Framing,
    geometry: Geometry,
    file_info: FileInfoCache,
    *,
    i2v: bool,
) -> list[InputSample]:
    samples = [InputSample(id="negative_prompt", file_name="", caption=negative_prompt, columns={})]
    occurrences = Counter[tuple[str, str]]()
    for row in rows:
        check_keyframes_are_taken(row, geometry)
        frames, height, width = checked_size(row, geometry, (framing.frames, framing.height, framing.width))
        entry = row.image_path or row.video_path
        media_type = "video" if row.media == [row.video_path] else "image"  # training reads images from their files
        columns = {
            "media_type": media_type if row.media else "text",
            "num_frames": frames,
            "height": height,
            "width": width,
            "fps": row.fps or framing.fps,
            "duration_sec": frames / (row.fps or framing.fps),
            "num_inference_steps": row.options.num_inference_steps or 0,
            "control_image_path": "",
            "control_video_path": row.control_path.file_name if row.control_path else "",
        }
        options = replace(row.options, num_inference_steps=None).given()  # the steps have a column of their own
        if row.seed is not None:
            options["seed"] = row.seed
        if options:  # an empty column would change the row's hash, and rows stored without it would be rebuilt
            columns["sampling_options"] = json.dumps(options)
        name = entry.file_name if entry else ""
        id = key_of("validation", name, row.caption, occurrences[name, row.caption])
        occurrences[name, row.caption] += 1
        window = Window(start=0, frames=1, height=height, width=width, fps=framing.fps)
        clip = _first_frame(row, window, framing, file_info) if i2v else None
        samples.append(InputSample(id, name, row.caption, clip, columns))
    return samples


def _first_frame(row: ValidationRow, window: Window, framing: Framing, file_info: FileInfoCache) -> Clip:
    entry = row.image_path or row.video_path
    if entry is None or entry.file is None:
        raise RequestError(f"{row.where} has no first frame, which I2V needs. Give it an image_path or a video_path.")
    probe = usable_probe(row, entry, file_info)
    (digest,) = file_info.digests([entry.file], needed=[True], on_file=lambda _: None)
    window = replace(window, corrections=framing.corrections(probe))  # of colours, as --untagged-hd asks
    ((clip, problem),) = file_info.windows([Clip(entry.file, probe, window, _value_or_raise(digest, row, entry))])
    return _value_or_raise(problem or clip, row, entry)
