"""A video with what is to be said about it, for the report and for Prefect's UI alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import av

from fastvideo_core.downsample import shortened, spaced
from fastvideo_core.files.locations import join, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.encoding import PreviewVideo
from fastvideo_core.summary import Block, Heading, InlineImages, Panel

_VIDEOS_SHOWN = 4


@dataclass(frozen=True)
class Preview:
    """One card of a gallery."""

    caption: str
    film: PreviewVideo | None = None
    labels: tuple[str, ...] = ()  # of the film's panes, from the left
    file_name: str = ""
    ssim: float | None = None
    base_ssim: float | None = None
    ssim_by_frame: Sequence[float] = ()  # without a first or last frame that the model was given
    strip: Sequence[tuple[float, str]] = ()  # a trajectory's timesteps, each with the first frame of its state
    note: str = ""

    def blocks(self) -> Iterator[Block]:
        """Yield the card for a run's page."""
        title = " beside ".join(self.labels).capitalize() or "Video"
        score = "" if self.ssim is None else f", SSIM {self.ssim:.3f}"
        yield Heading(f"{title}{score}: {self.file_name}")
        if self.film:
            yield InlineImages([("preview", self.film.animation())])
        if self.strip:
            yield InlineImages([(f"timestep {timestep:.0f}", image) for timestep, image in self.strip])
        yield shortened(self.caption)
        if self.note:
            yield self.note


def generated(video: dict[str, Any], folder: str) -> Preview:
    """Preview one of the `videos` of a validation's summary, whose `folder` may have been moved since."""
    recorded = video.get("beside_reference") or video["video"]
    about = {"caption": video["caption"], "file_name": name_of(video["video"]), "ssim": video.get("ssim_mean")}
    about["base_ssim"] = video.get("base_ssim_mean")
    parts = recorded.split("/")
    for location in (join(folder, *parts[-2:]), join(folder, parts[-1]), recorded):
        try:
            film = PreviewVideo.from_mp4(Storage(parent(location)).read(name_of(location)))
        except (OSError, av.FFmpegError):
            continue
        labels = ("generated", "reference") if video.get("beside_reference") else ("generated",)
        return Preview(**about, film=film, labels=labels, ssim_by_frame=video.get("ssim_by_frame", ()))
    return Preview(**about, note="The video is gone, or cannot be read.")


def videos_panel(videos: Sequence[dict[str, Any]], folder: str) -> Panel:
    """Show some of a summary's videos on a run's page."""
    previews = [generated(video, folder) for video in spaced(videos, _VIDEOS_SHOWN)]
    blocks = [block for preview in previews for block in preview.blocks()]
    return Panel("videos", f"{len(previews)} of {len(videos):,} generated videos.", blocks)
