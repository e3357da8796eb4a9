"""The declaration of a training method, which the checks, the forecast and the memory plan read without torch."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from fastvideo_core.config.extensions import Extensions
from fastvideo_core.errors import RequestError
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.training.hyperparameters import Hyperparameters

if TYPE_CHECKING:
    from fastvideo_core.training.objective import Objective
    from fastvideo_core.training.trainer import Trainer

EXPORTED = ""  # the name of the network that is validated and exported

Role = Literal["exported", "trained", "frozen"]  # of a network. The exported one is trained too


def _own_tasks(geometry: Geometry) -> tuple[str, ...]:
    return geometry.tasks


@dataclass(frozen=True)
class Method:
    """A way to train, which `--objective` selects. A class given as "module:Class" is imported only by the ranks."""

    objective: "type[Objective] | str"
    """Makes examples of rows, and scores the answers."""
    trainer: "type[Trainer] | str" = "fastvideo_core.training.trainer:Trainer"
    """Holds the networks and their optimisers, and takes a step."""
    networks: Mapping[str, Literal["trained", "frozen"]] = field(default_factory=dict)
    """Those besides the exported one, by name. Each starts as the base model, and attends to the whole video."""
    schemas: Callable[[Geometry], tuple[str, ...]] = _own_tasks
    """The kinds of row that it takes for a model. Messages recommend the first."""
    latents_column: str = "vae_latent"
    """The column whose last four dimensions are a sample's size."""
    causal: bool = False
    """Whether a token of the exported network sees only its own and earlier blocks of `--block-frames` frames."""
    distils: bool = False
    """Whether its networks are a `critic` and a `teacher`, which start as the flags of distillation say."""
    takes_model_shift: bool = True
    """Whether `--flow-shift` defaults to the shift that the model was trained with."""
    hyperparameters: Hyperparameters = field(default_factory=Hyperparameters)
    """The learning rate, guidance and so on that a run gets if it has no flag for them."""

    @property
    def objective_class(self) -> "type[Objective]":
        found: type[Objective] = _imported(self.objective)
        return found

    @property
    def trainer_class(self) -> "type[Trainer]":
        found: type[Trainer] = _imported(self.trainer)
        return found

    def named(self, role: Role) -> list[str]:
        """Return the names of the further networks that have this role."""
        return sorted(name for name, own in self.networks.items() if own == role)


METHODS = Extensions("method", Method, "fastvideo_core.training.methods")


def _imported(target: type | str) -> Any:
    try:
        return pkgutil.resolve_name(target) if isinstance(target, str) else target
    except (ImportError, AttributeError, ValueError) as error:
        raise RequestError(
            f"The method's class {target} cannot be imported ({error}). Name it as module:Class, and install its "
            "package on every machine."
        ) from error
