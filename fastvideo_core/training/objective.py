"""The base class of training objectives, which turn a dataset row into a noisy example and compute its loss."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from fastvideo_core.dataset.schemas import LOSS_MASK, Row
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.keys import key_of
from fastvideo_core.models.conditions import FIRST_FRAME, FIRST_FRAME_LATENTS
from fastvideo_core.models.defaults import resolve_precision
from fastvideo_core.models.denoiser import Conditions, DenoiserInput, row_conditions
from fastvideo_core.models.devices import release_memory, without_tf32
from fastvideo_core.models.geometry import Shape
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.training.settings import TrainSettings


@dataclass(frozen=True)
class Example:
    """One sample prepared for training: the denoiser's noisy input, and the target for its prediction."""

    name: str  # for messages
    video: DenoiserInput
    target: Tensor  # [C, t, h, w]
    given_frames: int = field(default=0, kw_only=True)  # leading frames that are given clean, and have no loss
    loss_mask: Tensor | None = field(default=None, kw_only=True)  # the row's weights for the loss, [t or 1, h, w]
    audio_target: Tensor | None = field(default=None, kw_only=True)  # [tokens, C], if the input has audio

    @classmethod
    def of(
        cls, row: Row, model: Model, noisy: Tensor, timesteps: Tensor, target: Tensor, conditions: Conditions
    ) -> Self:
        video = model.family.condition(model, noisy, timesteps, conditions)
        name = str(row.get("file_name") or row["id"])
        return cls(name, video, target, given_frames=conditions.masked_frames, loss_mask=row.get(LOSS_MASK))

    @property
    def sequence_shape(self) -> Shape:
        """The shape of latents that have as many tokens as the transformer is given, for counting its work."""
        appended = sum(clean.latents[0].numel() for clean in self.video.appended)
        return (len(self.target), 1, 1, self.target[0].numel() + appended) if appended else tuple(self.target.shape)


class Objective(ABC):
    """The part of a method that needs no weights. Rank 0 creates the objective, and pickles it for the other ranks."""

    cleans_text = True  # whether `prepared` applies the family's text clean-up. Off if the resumed run had it off
    uses_masks = False  # whether `loss` is weighted by an example's `loss_mask`
    _empty_caption: Tensor | None = None  # the embedding of "", for models that cannot take zeros for a dropped caption
    student: Student | None = None  # how the result is sampled, if not with the model's own scheduler

    def __init__(self, settings: TrainSettings, model: Model, recipe: Mapping[str, Any] | None = None) -> None:
        """`recipe` holds the preprocessing settings that the first dataset records."""
        self.settings = settings
        self.model = model

    def shape_for(self, stored: Shape | None) -> Shape:
        """Return the [C, t, h, w] at which a row is trained. `stored` is its latents' shape, or None if it has none."""
        assert stored
        return stored

    def prepared(self, device: torch.device) -> Self:
        """Precompute the text embeddings, and return the objective. Rank 0 calls this before the networks load."""
        if self.model.geometry.fills_text and self.settings.caption_dropout(self.model):
            self._empty_caption = encode_text("", self.model, device, self.settings.cache)
        return self

    @property
    def export_fields(self) -> dict[str, Any]:
        """The fields of an export's metadata that say how it was trained."""
        return {}

    def check(self, row: Row, shapes: Sequence[Sequence[int]]) -> None:
        """Raise an error if a dataset is unsuitable, given its first row and the [C, t, h, w] shapes in it."""
        conditions = self.model.geometry.conditions
        for condition in conditions.required:
            column = condition.column_in(row)
            if row.get(column) is None:
                raise RequestError(f"The rows have no {column}, which this model needs. Preprocess with it.")
        follows_first_frame = row.get(FIRST_FRAME_LATENTS.column_in(row)) is not None
        if follows_first_frame and not conditions.accepts(FIRST_FRAME, is_student=bool(self.student)):
            raise RequestError(
                "The trajectories follow a first frame, which this model cannot take. Train an I2V model."
            )

    def check_all(self) -> None:  # noqa: B027 - most objectives need no such check
        """Raise an error if the datasets are unsuitable together. This is called after `check` has seen each one."""

    @abstractmethod
    def example(self, row: Row, random: torch.Generator, *, held_out: bool = False) -> Example:
        """Make a row's example on the CPU, in a loader's thread. It may draw only from `random`."""

    @abstractmethod
    def loss(self, velocity: Tensor, example: Example) -> Tensor:
        """Return the float32 scalar loss of the model's [C, t, h, w] prediction for one example."""

    def conditioned(self, row: Row, noisy: Tensor, timesteps: Tensor, target: Tensor, *, captioned: bool) -> Example:
        """Build an example from noisy [C, t, h, w] latents and the row's conditions. Only `captioned` keeps text."""
        conditions = self.conditions(row, noisy.shape[1], captioned=captioned)
        return Example.of(row, self.model, noisy, timesteps, target, conditions)

    def conditions(self, row: Row, frames: int, *, captioned: bool) -> Conditions:
        """Return the row's conditions for this many latent frames."""
        conditions = row_conditions(row, self.model.geometry, frames)
        if captioned:
            return conditions
        return replace(conditions, text=conditions.text[:0] if self._empty_caption is None else self._empty_caption)


def encode_text(text: str, model: Model, device: torch.device, cache: Cache) -> Tensor:
    """Return the embedding of the text exactly as it is given, without cleaning it."""

    def encode(path: Path) -> None:
        precision = resolve_precision("auto", on_cuda=device.type == "cuda")
        with without_tf32():
            embedding = model.family.text_encoder(model, precision, device).encode([text])[0]
        release_memory()
        path.write_bytes(save({"text": embedding}))

    audio = ["with audio"] if model.uses_audio else []
    key = key_of(text, model.identity(*model.family.encoder_components["text"]), device.type, *audio)
    return load_file(cache.get_or_create(f"texts/{key}.safetensors", encode))["text"]
