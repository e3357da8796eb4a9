"""Decoding the stored states of trajectories to mp4."""

from contextlib import closing

from fastvideo_core.building.makers import Makers
from fastvideo_core.files.objects import Objects
from fastvideo_core.media.pixels import as_pixels
from fastvideo_core.media.writer import encode_mp4
from fastvideo_core.planning.recipe import Recipe
from fastvideo_core.records.parquet import ParquetRows
from fastvideo_core.store import layout


class TrajectoryDecoder:
    def __init__(self, recipe: Recipe) -> None:
        self._objects, self._makers, self._fps = Objects(recipe.settings.output_dir), Makers(recipe), recipe.framing.fps

    def decode(self, file: str, videos: dict[int, list[str]]) -> None:
        """`videos` has, for rows of the data file by position, a name for each stored state."""
        with closing(ParquetRows(layout.open_data(self._objects, file), file)) as rows:
            for position, names in videos.items():
                for name, state in zip(names, rows[position]["trajectory_latents"][0], strict=True):
                    frames = as_pixels(self._makers.vae.decode(state))
                    self._objects.write(name, encode_mp4(frames, self._fps))
