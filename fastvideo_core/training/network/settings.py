"""The settings that say which weights are trained, and in which precision."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
)

from fastvideo_core.config.settings import CommaSeparated, Settings
from fastvideo_core.models.lora.files import LoraNames
from fastvideo_core.models.model import Model

# Prefect's form sends every default that it shows, and a setting that was sent counts as given.
BLANK_IN_FORMS: dict[str, Any] = {"json_schema_extra": lambda schema: schema.pop("default")}


class NetworkSettings(Settings):
    heading = "LoRA and precision"

    expert: Literal["high", "low"] | None = None
    """Train only this one of a model's two experts, on its side of the boundary. Default: a LoRA for each."""
    lora_training: bool = Field(False, **BLANK_IN_FORMS)
    """Train a LoRA on the attention and feed-forward layers, instead of all weights. Giving its rank implies this."""
    lora_rank: NonNegativeInt = Field(32, **BLANK_IN_FORMS)
    """The LoRA's rank. With --init-lora, the default is that file's rank and alpha."""
    lora_alpha: PositiveFloat | None = None
    """The LoRA is scaled by alpha / rank. Default: the rank."""
    lora_layers: Annotated[tuple[str, ...], CommaSeparated] = ()
    """Adapt only these: self_attention, cross_attention, feed_forward, or parts of names such as to_q, blocks.2?."""
    init_lora: LoraNames = ()
    """Carry on from this LoRA, of any trainer, as FILE[:STRENGTH] or on the Hub. Give it twice for two experts."""
    mixed_precision: Literal["auto", "bf16", "no"] = "auto"
    """The precision of computation and of frozen weights. auto is bf16 on CUDA."""
    base_precision: Literal["fp8"] | None = None
    """For a LoRA, keep the frozen blocks in 8 bits. Each weight changes by about 3%. Default: --mixed-precision's."""

    def transformer_of(self, model: Model) -> str:
        """Return the component that is trained."""
        return model.transformers[-1 if self.expert == "low" else 0]
