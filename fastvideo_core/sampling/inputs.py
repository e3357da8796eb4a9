"""Loads what a video is generated from and compared with: its encoded prompt and images, its noise, its reference."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache, partial

import torch
from torch import Tensor

from fastvideo_core.dataset.reader import open_dataset
from fastvideo_core.dataset.schemas import Row
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import local_copy_of
from fastvideo_core.files.file import File
from fastvideo_core.files.locations import redact_url
from fastvideo_core.files.rejections import RejectedError
from fastvideo_core.inputs.samples.paired import with_one_picture_per_frame
from fastvideo_core.inputs.samples.sample import Clip
from fastvideo_core.keys import seed_of
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.encoding import as_video_frame
from fastvideo_core.media.pixels import as_pixels, crop_and_resize, read_window, resize_frames
from fastvideo_core.models.checked_vae import load_vae
from fastvideo_core.models.conditions import FIRST_FRAME, Condition, ConditionSource
from fastvideo_core.models.control import CONTROL_LATENT
from fastvideo_core.models.defaults import Precision, resolve_precision
from fastvideo_core.models.denoiser import CleanLatents, Conditions, row_control
from fastvideo_core.models.devices import release_memory
from fastvideo_core.models.encoders import ImageEncoder, Vae, encode_clean, encode_images, normalized_latents
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.model import Model
from fastvideo_core.models.racing import Racer
from fastvideo_core.sampling.cases import Case, DatasetRow
from fastvideo_core.sampling.controls import ControlClip

ControlReader = Callable[[ControlClip], Tensor]


def student_random_for(case: Case, model: Model, seed: int) -> torch.Generator:
    """Return the generator of the noise between a student's steps, which must differ from its starting noise."""
    base_seed = seed if case.seed is None else case.seed
    caption = model.family.cleaned(case.caption)  # cleaned as in `key_of_video`, so equal keys mean equal noise
    return torch.Generator().manual_seed(seed_of(base_seed, caption, "causal noise"))


def noise_for(case: Case, geometry: Geometry, seed: int) -> Tensor:
    """Return the case's starting noise [C, t, h, w], taken from the teacher's rollout if the case has one."""
    if case.rollout:
        return read_trajectory(*case.rollout)[0]
    shape = case.latent_shape(geometry)
    noise_seed = seed_of(seed, case.caption, "validation noise") if case.seed is None else case.seed
    return torch.randn(shape, generator=torch.Generator().manual_seed(noise_seed % 2**64))


def with_audio_noise(conditions: Conditions, case: Case, model: Model, seed: int) -> Conditions:
    """Add the starting noise of the case's audio, if the model uses audio. A still has no sound."""
    audio = model.geometry.audio
    window = case.window
    if not (model.uses_audio and audio) or window.frames == 1:
        return conditions
    noise_seed = seed_of(seed, case.caption, "audio noise") if case.seed is None else seed_of(case.seed, "", "audio")
    shape = audio.tokens(window.frames, window.fps), audio.channels
    return replace(conditions, audio=torch.randn(shape, generator=torch.Generator().manual_seed(noise_seed)))


def read_trajectory(location: str, row: int) -> Tensor:
    """Read the stored states [S, C, t, h, w] of one row of a rollout dataset."""
    states: Tensor = open_dataset(location)[row]["trajectory_latents"][0]
    return states.float()


@contextmanager
def _opened(clip: Clip, role: str, cache: Cache) -> Iterator[tuple[Decoders, File]]:
    """Yield decoders and the clip's local file. `role` names the clip if it cannot be decoded."""
    try:
        with Decoders() as decoders, local_copy_of(clip.file, cache) as file:
            yield decoders, file
    except RejectedError as error:
        raise RequestError(f"Cannot use the {role} {redact_url(clip.file.url)}. {error.rejection.detail}") from None


def read_clip(clip: Clip, cache: Cache) -> Tensor:
    """Decode a reference or a first frame to uint8 [T, 3, H, W]."""
    with _opened(clip, "reference", cache) as (decoders, file):
        return read_window(decoders, file, clip.window, is_image=clip.probe.is_image)


def read_control(control: ControlClip, cache: Cache) -> Tensor:
    """Decode a control, and compute it if its file is footage, to uint8 [T or 1, 3, H, W] of the control's size."""
    with _opened(control.clip, "control", cache) as (decoders, local):
        file, window = with_one_picture_per_frame(local, control.clip.window)
        frames = read_window(decoders, file, window, is_image=control.from_top)
    return control.format.pixels(frames)


def control_reader(cache: Cache) -> ControlReader:
    """Return a `read_control` that keeps its last result, since a control is sampled with and then shown."""
    return lru_cache(maxsize=1)(partial(read_control, cache=cache))


def control_to_show(case: Case, vae: Vae, read: ControlReader, *, tiled: bool) -> Tensor | None:
    """Return any control as the model is given it, stretched to the frames [T, 3, H, W] of its video."""
    if case.control:
        frames = read(case.control)
    elif case.control_row:
        frames = vae.decode(_read_row(case.control_row)[CONTROL_LATENT].float(), tiled=tiled)
    else:
        return None
    window = case.window
    return resize_frames(frames, window.height, window.width).expand(window.frames, -1, -1, -1)


def _read_row(row: DatasetRow) -> Row:
    stored: Row = open_dataset(row.dataset, version=row.version)[row.position]
    return stored


class ConditionEncoder:
    """Encodes the prompts and images of cases. The VAE and the image encoder stay loaded between cases."""

    def __init__(self, model: Model, device: torch.device, cache: Cache) -> None:
        self._model = model
        self._device = device
        self._cache = cache
        self.read_control = control_reader(cache)

    @cached_property
    def vae(self) -> Vae:
        """The VAE for conditions. It is exact, since they decide a video's latents, which are stored and reused."""
        return self._model.family.vae(self._model, "fp32", self._device)

    def load_decoder(self, variants: Sequence[str], videos: int) -> Vae:
        """Return the VAE that decodes about this many videos."""
        if self._device.type != "cuda":
            return self.vae
        racer = Racer(variants, self._cache, self._device)
        return load_vae(self._model, "auto", self._device, self._cache, racer, videos)

    @cached_property
    def image_encoder(self) -> ImageEncoder:
        return self._model.family.image_encoder(self._model, "fp32", self._device)

    def unload_image_encoder(self) -> None:
        vars(self).pop("image_encoder", None)  # clears the cached property

    def texts(self, texts: Iterable[str], precision: Precision) -> dict[str, Tensor]:
        """Return each text's embedding. Pass all texts at once, since each call loads the text encoder anew."""
        precision = resolve_precision(precision, on_cuda=self._device.type == "cuda")
        encoder = self._model.family.text_encoder(self._model, precision, self._device)
        embeddings = {text: encoder.encode([self._model.family.cleaned(text)])[0] for text in set(texts)}
        del encoder
        release_memory()
        return embeddings

    def pictures(self, case: Case) -> Tensor:
        """Return the case's `given_frames`, as uint8 [N, 3, H, W]. Dataset rows are VAE-decoded."""
        if case.sources:
            return torch.cat([self._picture(clip) for clip in case.sources.values()])
        assert case.first_row
        latents = normalized_latents(_read_row(case.first_row), self._model.geometry)
        indices = [source.frame for source in case.given_frames]
        frames = self.vae.decode(latents if any(indices) else latents[:, :1])[indices]
        window = case.window
        return torch.stack([crop_and_resize(frame, window.height, window.width, from_top=False) for frame in frames])

    def _picture(self, clip: Clip) -> Tensor:
        """Read a clip's last frame, as uint8 [1, 3, H, W]. An image is first compressed, if the model expects that."""
        crf = self._model.geometry.picture_crf
        if not (crf and clip.probe.is_image):
            return read_clip(clip, self._cache)[-1:]
        window = clip.window
        whole = replace(window, height=clip.probe.height, width=clip.probe.width)
        (pixels,) = as_pixels(read_clip(replace(clip, window=whole), self._cache))
        compressed = torch.from_numpy(as_video_frame(pixels, crf)).permute(2, 0, 1)
        return crop_and_resize(compressed, window.height, window.width, from_top=True)[None]

    def conditions(
        self,
        case: Case,
        text: Tensor,
        negative: Tensor | None,
        pictures: Tensor | None = None,
        features: Tensor | None = None,
    ) -> Conditions:
        """Combine the text embeddings with the encodings of any given frames and any control.

        `pictures` (those frames) and `features` (their image-encoder output) are computed from the case unless given.
        """
        geometry = self._model.geometry
        if pictures is None and case.has_pictures:
            pictures = self.pictures(case)
        given = {} if pictures is None else dict(zip(case.given_frames or [FIRST_FRAME], pictures, strict=True))
        frames = case.window.frames

        def encode(condition: Condition, sources: Sequence[ConditionSource]) -> Tensor:
            images = torch.stack([given[source] for source in sources])
            return encode_images(condition, images[None], frames, self, geometry)[0]

        tensors = {}
        keyframes = list[CleanLatents]()
        for condition in geometry.conditions.declared:
            if condition.role == "appended":
                later = [source for source in given if source.frame]
                keyframes += [CleanLatents(encode(condition, [source]), source.frame % frames) for source in later]
            elif condition.role == "features" and features is not None:
                tensors[condition] = features
            elif given.keys() >= set(condition.sources):
                tensors[condition] = encode(condition, condition.sources)
        return Conditions(text, negative, tensors, case.window.fps).with_appended(*keyframes, *self._control(case))

    def _control(self, case: Case) -> tuple[CleanLatents, ...]:
        if not case.control:
            return row_control(_read_row(case.control_row)) if case.control_row else ()
        (latents,) = encode_clean(self.read_control(case.control)[None], self.vae, self._model.geometry)
        return (CleanLatents(latents, scale=case.control.format.downscale),)
