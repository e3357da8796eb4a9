"""The weights that a run's LoRA begins with: peft's own initialisation, or someone's file."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fastvideo_core.errors import RequestError
from fastvideo_core.keys import seed_of
from fastvideo_core.models.lora.adding import distinct_loras
from fastvideo_core.models.lora.files import LoraFile, lora_identity, open_loras
from fastvideo_core.models.lora.weights import LoraMatrices, read_lora
from fastvideo_core.models.model import Model
from fastvideo_core.training.checks import lora_layers
from fastvideo_core.training.network.lora import DOWN, UP, alpha_of
from fastvideo_core.training.settings import TrainSettings


@dataclass(frozen=True)
class LoraStart:
    """Several files stand side by side along the rank. What they leave free starts as a new LoRA does."""

    settings: TrainSettings  # with the rank and alpha of the files, if none were given
    pairs: dict[str, LoraMatrices] = field(default_factory=dict)
    choices: tuple[LoraFile, ...] = ()

    @classmethod
    def of(cls, settings: TrainSettings, model: Model, component: str) -> "LoraStart":
        if not settings.init_lora:
            return cls(settings)
        given = distinct_loras(model, open_loras(settings.init_lora, settings.cache), settings.cache)
        if not (choices := tuple(each for each in given if component in each.components(model.transformers))):
            raise RequestError(f"{given[0].name} is for the other expert. To use it anyway, add :{settings.expert}.")
        pairs, adapted = dict[str, LoraMatrices](), set(lora_layers(settings, model))
        for choice in choices:
            lora = read_lora(choice, model, component)
            if outside := sorted({*lora.differences, *lora.pairs.keys() - adapted}):
                could = not lora.differences and {*outside} <= {*lora_layers(settings, model, every=True)}
                remedy = "Leave out --lora-layers" if could else "Such a LoRA serves only `fvflow generate --lora`"
                raise RequestError(f"{choice.name} changes {outside[0]}, which this run would not train. {remedy}.")
            pairs |= {layer: _beside(pairs.get(layer), pair) for layer, pair in lora.pairs.items()}
        widest = max(pairs.values(), key=lambda pair: len(pair.down))
        if not settings.lora_rank:
            alpha = settings.lora_alpha or abs(widest.scale) * len(widest.down) or None
            settings = settings.model_copy(update={"lora_rank": len(widest.down), "lora_alpha": alpha})
        if settings.lora_rank < (rank := len(widest.down)):
            raise RequestError(f"--init-lora has rank {rank}. Leave out --lora-rank, or raise it to {rank}.")
        return cls(settings, pairs, choices)

    @property
    def identity(self) -> list[list[object]]:
        return list(map(lora_identity, self.choices))

    def value(self, name: str, shape: torch.Size) -> Tensor:
        """Return a weight, the same on every rank and for any sharding."""
        settings, pair = self.settings, self.pairs.get(name.removesuffix(UP).removesuffix(DOWN))
        if name.endswith(UP):
            up = torch.zeros(shape)
            if pair:
                up[:, : len(pair.down)] = pair.up * (pair.scale * settings.lora_rank / alpha_of(settings))
            return up
        generator = torch.Generator().manual_seed(seed_of(settings.seed, name, "lora"))
        down = nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5), generator=generator)
        if pair:
            down[: len(pair.down)] = pair.down
        return down


def _beside(first: LoraMatrices | None, second: LoraMatrices) -> LoraMatrices:
    if first is None:
        return second
    ups = [first.scale * first.up, second.scale * second.up]
    return LoraMatrices(torch.cat([first.down, second.down]), torch.cat(ups, dim=1), 1.0)
