"""The declaration of a training method. It needs no torch, so checks and memory planning can read it cheaply."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from fastvideo_core.config.extensions import Extensions
from fastvideo_core.config.settings import Settings
from fastvideo_core.errors import RequestError
from fastvideo_core.models.families import open_model
from fastvideo_core.models.geometry import Geometry, Shape
from fastvideo_core.models.model import Model
from fastvideo_core.training.common_settings import CommonSettings, Hyperparameters
from fastvideo_core.training.memory.step import StepCounter, StepMemory

EXPORTED = ""  # the name of the network that is validated and exported
HIGH_STUDENT = "high-noise student"  # the finished network whose steps come before those of a low-noise student

Role = Literal["exported", "trained", "frozen"]  # a network's role. The exported network is trained too
RunSettings = TypeVar("RunSettings", bound=CommonSettings)  # the common settings, plus the method's own


class SharedBase(NamedTuple):
    """One copy of a transformer's weights, and the networks that compute with it."""

    model: Model
    networks: list[str]


@dataclass(frozen=True)
class Method(Generic[RunSettings]):
    """A way to train, which `--objective` selects. A class given as "module:Class" is imported only by the ranks.

    The hooks below implement plain fine-tuning. A subclass overrides them to change defaults, checks or estimates.
    """

    objective: type | str
    """The `Objective` that turns rows into training examples, and computes their loss."""
    trainer: type | str = "fastvideo_core.training.trainer:Trainer"
    """The `Trainer` that holds the networks and their optimisers, and takes a step."""
    networks: Mapping[str, Literal["trained", "frozen"]] = field(default_factory=dict)
    """The role of each additional network, by name. Each starts as the base model, and attends to the whole video."""
    schemas: Callable[[Geometry], tuple[str, ...]] = lambda geometry: geometry.tasks
    """The row schemas that the method accepts for a model. Error messages recommend the first."""
    latents_column: str = "vae_latent"
    """The column whose last four dimensions are a sample's size."""
    causal: bool = False
    """Whether a token of the exported network sees only its own and earlier blocks of `--block-frames` frames."""
    few_step: bool = False
    """Whether the exported network is a few-step student, as a causal one is. The objective must then set `student`."""
    takes_model_shift: bool = True
    """Whether `--flow-shift` defaults to the shift that the model was trained with."""
    hyperparameters: Hyperparameters = field(default_factory=Hyperparameters)
    """The learning rate, weight decay and so on that a run gets if it has no flag for them."""
    settings: type[Settings] = Settings
    """The method's own settings. Each is a flag, a config key and an attribute of the run's settings.

    None may have the name of a built-in setting. Checkpoints and exports record the values, and resuming with another
    value needs `--on-change`. A checkpoint from before a setting was added counts as having its default.
    """
    trains_audio: bool = False
    """Whether the objective's examples and loss include a row's sound, under `--with-audio`."""

    locations: ClassVar[tuple[str, ...]] = ()
    """The method's settings that hold a path. They may change on resuming, and exports do not record them."""
    kept_defaults: ClassVar[tuple[str, ...]] = ()
    """The settings that `model_defaults` fills in, and for which a resumed run keeps the defaults it started with."""
    follow_learning_rate: ClassVar[tuple[str, ...]] = ()
    """The method's settings whose defaults are derived from `--learning-rate`."""
    drops_captions: ClassVar[bool] = True
    """Whether the method takes a dataset's default for `--training-cfg-rate`."""
    shares_base: ClassVar[bool] = False
    """Whether LoRAs on one starting model share its weights. `--init-lora` then goes only to the exported network."""
    masks_attention: ClassVar[bool] = True
    """Whether a causal network is trained through an attention mask, and not through its key-value cache."""

    @property
    def objective_class(self) -> Any:
        return _import_class(self.objective)

    @property
    def trainer_class(self) -> Any:
        return _import_class(self.trainer)

    @property
    def makes_student(self) -> bool:
        return self.few_step or self.causal

    def named(self, role: Role) -> list[str]:
        """Return the names of the additional networks that have this role."""
        return sorted(name for name, network_role in self.networks.items() if network_role == role)

    def check(self, settings: RunSettings) -> None:
        """Raise a `ValueError` if the run's settings do not suit the method."""

    def defaults(self, settings: RunSettings) -> dict[str, Any]:
        """Return values for the settings that are None unless the user gives them."""
        published = self.hyperparameters
        return {
            "learning_rate": published.lora_learning_rate if settings.lora_training else published.learning_rate,
            "betas": published.betas,
            "weight_decay": published.weight_decay,
            "max_grad_norm": published.max_grad_norm,
        }

    def model_defaults(self, settings: RunSettings, model: Model, *, warns: bool) -> dict[str, Any]:
        """Return the settings that follow from the model, or refuse the model. `warns` is off for repeated checks."""
        return {}

    def starting_paths(self, settings: RunSettings) -> dict[str, str]:
        """Return the path of each additional network's starting model, by network, if a setting gives one."""
        return {}

    def generated_shape(self, settings: RunSettings, geometry: Geometry, default: Shape) -> Shape | None:
        """Return the [C, t, h, w] of the videos that the method generates to learn from, if it generates any."""
        return None

    def needs_text_encoder(self, settings: RunSettings, model: Model) -> bool:
        """Whether the objective encodes a text of its own before training."""
        return model.geometry.fills_text and settings.caption_dropout(model) > 0

    def update_interval(self, settings: RunSettings) -> int:
        """Return the number of steps from one update of the exported network to the next."""
        return 1

    def step_memory(self, settings: RunSettings, counter: StepCounter) -> StepMemory:
        """Count what a step holds besides weights and optimisers: all gradients, and one network's activations."""
        activations, on_host = max(map(counter.training_bytes, counter.trained_bytes))
        return StepMemory(sum(counter.trained_bytes.values()), activations, on_host)

    def step_flops(self, settings: RunSettings, training: float, forward: float) -> float:
        """Return a step's FLOPs for one sample, given those of one `training` pass and of one `forward`-only pass."""
        return training

    def starting_models(self, settings: RunSettings, model: Model) -> dict[str, Model]:
        """Return the model that each network starts as. The settings must have their `model_defaults`."""
        starts = dict.fromkeys((EXPORTED, *self.networks), model)
        for network, path in self.starting_paths(settings).items():
            if path != model.name:
                starts[network] = open_model(path, settings.cache)
        return starts

    def shared_bases(self, settings: RunSettings, starts: Mapping[str, Model]) -> list[SharedBase]:
        """Group the networks that share one copy of the base weights. The exported network comes first."""
        groups: dict[str, SharedBase] = {}
        for name, model in starts.items():
            key = model.name if self.shares_base and settings.lora_training else name
            groups.setdefault(key, SharedBase(model, [])).networks.append(name)
        return list(groups.values())


METHODS = Extensions[Method[Any]]("method", Method, "fastvideo_core.training.methods")


def _import_class(target: type | str) -> Any:
    try:
        return pkgutil.resolve_name(target) if isinstance(target, str) else target
    except (ImportError, AttributeError, ValueError) as error:
        raise RequestError(
            f"The method's class {target} cannot be imported ({error}). Name it as module:Class, and install its "
            "package on every machine."
        ) from error
