"""Decoding stored latents back to video, for previews beside their source clips and for --save-trajectory-videos."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.parquet import ParquetRows
from fastvideo_core.dataset.schemas import Row
from fastvideo_core.downsample import evenly_spaced
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.samples.sample import InputSample
from fastvideo_core.media.encoding import PreviewVideo, encode_mp4, still_data_uri
from fastvideo_core.media.pixels import as_pixels
from fastvideo_core.models.encoders import AudioCodec, Vae, normalize
from fastvideo_core.models.geometry import AUDIO_LATENT, Geometry
from fastvideo_core.preprocess.parts.recipe import Recipe
from fastvideo_core.preprocess.worker.clips import ClipReader
from fastvideo_core.preprocess.worker.missing_parts import LoadedModels
from fastvideo_core.sampling.results import Preview
from fastvideo_core.sampling.ssim import mean_ssim

_STRIP_STATES = 9  # a preview's `strip` is a row of stills along a trajectory, and its `film` is its video


@dataclass(frozen=True)
class Previewer:
    """Decodes stored rows, and scores them against their sources."""

    vae: Vae
    geometry: Geometry
    clips: ClipReader
    recipe: dict[str, Any]  # the dataset's `Recipe.as_stored`, not the `Recipe` itself
    audio_codec: AudioCodec | None = None

    def preview(self, row: Row, sample: InputSample | None, input_key: str, max_frames: int) -> Preview:
        """Decode the start of a row, beside the clip of `sample` if that still has the row's stored `input_key`."""
        length = self.geometry.latent_shape(max_frames, 0, 0)[1]  # latent frames; a causal VAE needs no later ones
        stills = self._trajectory_stills(row)
        fields = {"file_name": row.get("file_name", ""), "caption": row["caption"], "strip": stills}
        latent = row.get("vae_latent")
        if latent is None:
            final_state = row["trajectory_latents"][0, -1]  # [1, states, C, t, h, w] to [C, t, h, w]
            frames = self.vae.decode(final_state[:, :length])
            return Preview(**fields, film=self._to_video(frames, row), labels=("end of the rollout",))
        if not self.recipe["latents_normalized"]:
            latent = normalize(latent.float(), self.geometry)
        frames = self.vae.decode(latent[:, :length])
        source = self._read_source(sample, input_key)
        if source is None or source[: len(frames)].shape != frames.shape:
            note = "Its source has changed, or cannot be read from here."
            return Preview(**fields, film=self._to_video(frames, row), labels=("decoded",), note=note)
        source = source[: len(frames)]
        film = self._to_video(torch.cat([source, frames], dim=3), row)
        return Preview(**fields, film=film, labels=("source", "decoded"), ssim=mean_ssim(frames, source))

    def _read_source(self, sample: InputSample | None, input_key: str) -> Tensor | None:
        if sample is None or sample.clip is None:
            return None
        (decoded,) = self.clips.read([replace(sample, mask=None, control=None)])
        return decoded.frames if decoded.sample.input_key == input_key else None

    def _trajectory_stills(self, row: Row) -> list[tuple[float, str]]:
        if "trajectory_latents" not in row:
            return []
        states = list(zip(row["trajectory_timesteps"].tolist(), row["trajectory_latents"][0], strict=True))
        stills = [
            (timestep, still_data_uri(as_pixels(self.vae.decode(state[:, :1]))[0]))
            for timestep, state in reversed(evenly_spaced(states, _STRIP_STATES))  # clean first, for the fp16 check
        ]
        return stills[::-1]

    def _to_video(self, frames: Tensor, row: Row) -> PreviewVideo:
        """Make the film, with the row's decoded sound if it has any."""
        audio = row.get(AUDIO_LATENT)
        sound = None
        if self.audio_codec and audio is not None and audio.any():
            sound = self.audio_codec.decode(audio.float())
        return PreviewVideo.from_frames(as_pixels(frames), self.recipe["fps"], sound)


class TrajectoryDecoder:
    """The worker behind --save-trajectory-videos."""

    def __init__(self, output_dir: str, recipe: Recipe) -> None:
        self._storage = Storage(output_dir)
        self._models = LoadedModels(recipe)
        self._fps = recipe.framing.fps

    def decode(self, file: str, videos: dict[int, list[str]]) -> None:
        """Write a video of each stored state. `videos` maps a row's position in `file` to its videos' names."""
        with closing(ParquetRows(paths.open_data(self._storage, file), file)) as rows:
            for position, names in videos.items():
                states = list(zip(names, rows[position]["trajectory_latents"][0], strict=True))
                for name, state in reversed(states):  # clean first, so that fp16 is not checked on noise
                    if self._storage.size(name) is None:  # the video does not exist yet
                        frames = as_pixels(self._models.decoder.decode(state))
                        self._storage.write(name, encode_mp4(frames, self._fps))
