"""A video with what is to be said about it, for the report and for Prefect's UI alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import av
from pydantic import BaseModel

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


class ScoredVideo(BaseModel):
    """What a preview shows of a generated video."""

    caption: str
    video: str
    beside_reference: str | None = None
    ssim_mean: float | None = None
    ssim_by_frame: list[float] | None = None
    base_ssim_mean: float | None = None  # of the model that this one was trained from

    def preview(self, folder: str) -> Preview:
        """`folder` is where the videos are now, which may have been moved since they were recorded."""
        card = Preview(self.caption, file_name=name_of(self.video), ssim=self.ssim_mean, base_ssim=self.base_ssim_mean)
        recorded = self.beside_reference or self.video
        parts = recorded.split("/")
        for location in (join(folder, *parts[-2:]), join(folder, parts[-1]), recorded):
            try:
                film = PreviewVideo.from_mp4(Storage(parent(location)).read(name_of(location)))
            except (OSError, av.FFmpegError):
                continue
            labels = ("generated", "reference") if self.beside_reference else ("generated",)
            return replace(card, film=film, labels=labels, ssim_by_frame=self.ssim_by_frame or ())
        return replace(card, note="The video is gone, or cannot be read.")


def videos_panel(videos: Sequence[ScoredVideo], folder: str) -> Panel:
    """Show some of a summary's videos on a run's page."""
    previews = [video.preview(folder) for video in spaced(videos, _VIDEOS_SHOWN)]
    blocks = [block for preview in previews for block in preview.blocks()]
    return Panel("videos", f"{len(previews)} of {len(videos):,} generated videos.", blocks)
