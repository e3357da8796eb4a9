"""The expert that a run does not train, as its validation videos need it: with whatever it has learned already."""

from dataclasses import dataclass

from fastvideo_core.models.denoiser import Denoiser
from fastvideo_core.models.exports import AWAITS_RESTART
from fastvideo_core.models.families import open_model
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.models.lora.files import DIFFUSERS_FILE, open_loras
from fastvideo_core.models.model import Model
from fastvideo_core.training.experts import other_expert_folder
from fastvideo_core.training.memory.step import MemoryPlan
from fastvideo_core.training.network import sharding
from fastvideo_core.training.network.lora import LoraStart
from fastvideo_core.training.parallel import World
from fastvideo_core.training.run_folder import EXPORT, SETTINGS, RunFolder
from fastvideo_core.training.settings import TrainSettings


@dataclass(frozen=True)
class OtherExpert:
    """Where the other expert's weights are, and its LoRA if it has one."""

    settings: TrainSettings
    model: Model
    component: str
    lora: LoraStart | None = None

    def load(self, world: World, plan: MemoryPlan) -> Denoiser:
        if self.lora:  # only a network that could be trained is built with LoRA layers
            return sharding.load(self.lora.settings, self.model, self.component, world, plan, start=self.lora)
        return sharding.load(self.settings, self.model, self.component, world, plan, role="frozen")


def other_expert(settings: TrainSettings, model: Model) -> OtherExpert | None:
    """Take it from the export of the pair's other run, or else from the model and any --init-lora that is for it."""
    if len(model.transformers) < 2:
        return None
    index = 1 if settings.expert == EXPERTS[0] else 0
    component = model.transformers[index]
    loras = settings.init_lora
    folder = _run_beside(settings, EXPERTS[index])
    if folder and folder.export_metadata(EXPORT):
        if not folder.storage.size(f"{EXPORT}/{DIFFUSERS_FILE}"):
            return OtherExpert(settings, open_model(folder.location(EXPORT), settings.cache), component)
        loras = (f"{folder.location(f'{EXPORT}/{DIFFUSERS_FILE}')}:{EXPERTS[index]}",)
    if not any(component in each.components(model.transformers) for each in open_loras(loras, settings.cache)):
        return OtherExpert(settings, model, component)
    as_in_the_files = {"lora_rank": 0, "lora_alpha": None, "lora_layers": ()}
    with_loras = settings.model_copy(update={"lora_training": True, "init_lora": loras} | as_in_the_files)
    return OtherExpert(settings, model, component, LoraStart.of(with_loras, model, component))


def _run_beside(settings: TrainSettings, expert: str) -> RunFolder | None:
    """Find the other run of a pair, such as OUT/high for OUT/low, if it trained that expert of the same model."""
    folder = other_expert_folder(settings)
    if folder is None or folder.storage.size(AWAITS_RESTART) is not None:
        return None
    stored = folder.read_json(SETTINGS) or {}
    is_of_the_pair = stored.get("expert") == expert and stored.get("model_path") == settings.model_path
    return folder if is_of_the_pair else None
