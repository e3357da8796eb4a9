"""Decoding the stored states of trajectories to mp4."""

from contextlib import closing

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.parquet import ParquetRows
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.encoding import encode_mp4
from fastvideo_core.media.pixels import as_pixels
from fastvideo_core.preprocess.parts.loaded_models import LoadedModels
from fastvideo_core.preprocess.parts.recipe import Recipe


class TrajectoryDecoder:
    """The worker behind --save-trajectory-videos."""

    def __init__(self, output_dir: str, recipe: Recipe) -> None:
        self._storage, self._models, self._fps = Storage(output_dir), LoadedModels(recipe), recipe.framing.fps

    def decode(self, file: str, videos: dict[int, list[str]]) -> None:
        """`videos` has, for rows of the data file by position, a name for each stored state."""
        with closing(ParquetRows(paths.open_data(self._storage, file), file)) as rows:
            for position, names in videos.items():
                for name, state in zip(names, rows[position]["trajectory_latents"][0], strict=True):
                    if self._storage.size(name) is not None:
                        continue
                    frames = as_pixels(self._models.vae.decode(state))
                    self._storage.write(name, encode_mp4(frames, self._fps))
