"""Inputs whose frames show their own numbers, and what the samples of an input then show."""

import functools
import tempfile
from pathlib import Path

from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import local_copy_of
from fastvideo_core.media.pixels import read_window
from tests.support.datasets import screened
from tests.support.media import numbered, numbers_in, write_video


@functools.cache
def clip(count=12, fps=16, first=0, suffix="mp4"):
    """The bytes of a video of the frames from `first` on."""
    with tempfile.TemporaryDirectory() as folder:
        frames = numbered(first + count)[first:]
        return write_video(Path(folder, f"a.{suffix}"), frames, fps, options={"g": "24"}).read_bytes()


def frames_of(decoders, sample):
    with local_copy_of(sample.clip.file, Cache()) as file:
        return read_window(decoders, file, sample.clip.window, is_image=sample.clip.probe.is_image)


def shown(decoders, source, **options):
    """Each sample's name, caption and first frame; or for one that is rejected, its reason."""
    input = screened(source, "/nowhere", **options).screened
    kept = [(each.file_name, each.caption, numbers_in(frames_of(decoders, each))[0]) for each in input.samples]
    return sorted(kept) + sorted((each.file_name, each.reason) for each in input.left_out)


def warnings_of(source, **options):
    return "\n".join(screened(source, "/nowhere", **options).screened.warnings)
