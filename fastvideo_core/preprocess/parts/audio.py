"""The parts of a row with sound. They are apart from the picture's, so a dataset gains them without losing those."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from fastvideo_core.inputs.samples.sample import InputSample
from fastvideo_core.models.geometry import AUDIO_LATENT, AUDIO_TEXT
from fastvideo_core.preprocess.parts.recipe import SOUND, Part, PartInput, PartModels, Recipe

if TYPE_CHECKING:
    from torch import Tensor

    from fastvideo_core.models.encoders import AudioTextEncoder

_SILENCE = 1e-4  # -80 dB. A muted track decodes to zeros, or to the dither of its last bit


class AudioLatent(Part):
    """The normalised latents of a window's sound, [tokens, C]. Zeros stand for a track that is silent throughout."""

    name = AUDIO_LATENT
    needs = (SOUND,)
    encoder = "audio"
    cost = 2

    def applies_to(self, sample: InputSample) -> bool:
        return sample.has_sound

    def sample_key(self, recipe: Recipe, sample: InputSample, keys: Mapping[str, str]) -> list[Any]:
        """The picture's size and crop are left out, so that rows of several sizes share their sound."""
        assert sample.clip
        window = sample.clip.window
        return [sample.clip.digest, window.start_seconds, window.frames / window.fps, self._shape(recipe, sample)]

    def elements(self, recipe: Recipe, sample: InputSample) -> int:
        tokens, channels = self._shape(recipe, sample) if sample.has_sound else (0, 0)
        return tokens * channels

    def compute(self, batch: Sequence[PartInput], models: PartModels) -> Iterable[Tensor]:
        for item in batch:
            shape = self._shape(item.recipe, item.sample)
            samples = item[SOUND]
            is_silent = samples.abs().max() < _SILENCE
            yield samples.new_zeros(shape) if is_silent else models.audio_codec.encode(samples)[: shape[0]]

    def _shape(self, recipe: Recipe, sample: InputSample) -> tuple[int, int]:
        audio = recipe.geometry.audio
        assert audio
        size = recipe.size_of(sample)
        return audio.tokens(size.frames, size.fps), audio.channels


class AudioText(Part):
    """The caption's embedding for the audio branch, [L, D]."""

    name = AUDIO_TEXT
    needs = ("caption",)
    encoder = "text"
    cost = 3

    def applies_to(self, sample: InputSample) -> bool:
        return sample.has_sound

    def sample_key(self, recipe: Recipe, sample: InputSample, keys: Mapping[str, str]) -> list[Any]:
        return [recipe.text_in_key(sample.caption)]

    def elements(self, recipe: Recipe, sample: InputSample) -> int:
        geometry = recipe.geometry
        return geometry.text_length * geometry.audio.text_dim if geometry.audio and sample.has_sound else 0

    def compute(self, batch: Sequence[PartInput], models: PartModels) -> Iterable[Tensor]:
        encoder = cast("AudioTextEncoder", models.text_encoder)
        return encoder.encode_for_audio([item.recipe.cleaned(item["caption"]) for item in batch])
