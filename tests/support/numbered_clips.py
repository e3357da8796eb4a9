"""Clips whose frames show their own index, so that a test can tell which frames a sample contains."""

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
    """Return the bytes of a video whose frames are numbered from `first`."""
    with tempfile.TemporaryDirectory() as folder:
        frames = numbered(first + count)[first:]
        return write_video(Path(folder, f"a.{suffix}"), frames, fps, options={"g": "24"}).read_bytes()


def frames_of(decoders, sample):
    with local_copy_of(sample.clip.file, Cache()) as file:
        return read_window(decoders, file, sample.clip.window, is_image=sample.clip.probe.is_image)


def shown(decoders, source, **options):
    """Return (name, caption, first frame's number) for each kept sample, then (name, reason) for each other one."""
    input = screened(source, "/nowhere", **options).screened
    kept = [(each.file_name, each.caption, numbers_in(frames_of(decoders, each))[0]) for each in input.samples]
    return sorted(kept) + sorted((each.file_name, each.reason) for each in input.left_out)


def warnings_of(source, **options):
    return "\n".join(screened(source, "/nowhere", **options).screened.warnings)
