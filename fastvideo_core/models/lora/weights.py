"""Reads a LoRA's tensors, matches them to a model's layers whichever trainer named them, and applies them.

diffusers' converters are not used: they drop keys that they do not know, ignore some alphas, and need every layer.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from fastvideo_core.errors import RequestError
from fastvideo_core.models.loading import add_gates, empty_transformer
from fastvideo_core.models.lora import formats
from fastvideo_core.models.lora.changes import (
    LOKR,
    LORA,
    OFT,
    ChangedLinear,
    Factorisation,
    Factors,
    WeightChange,
    factorisation_of,
    oft_rotations,
)
from fastvideo_core.models.lora.files import LoraFile, check_experts
from fastvideo_core.models.model import Model
from fastvideo_core.models.vsa.sparsity import check_can_be_sparse

warnings.filterwarnings("ignore", "Already found a `peft_config`")  # peft warns of a second LoRA, which is intended

# For these roles, the last part of the changed parameter's name. For all others, it is the layer's weight.
_PARAMETER_OF_ROLE = {"diff_b": "bias", "diff_m": "modulation"}
_WHOLE_ROLES = ("diff", "diff_b", "diff_m", "set_weight")  # these tensors have the shape of the parameter


class LoraMatrices(NamedTuple):
    """A layer's weight changes by `scale * up @ down`."""

    down: Tensor
    up: Tensor
    scale: float


class TensorChange(NamedTuple):
    """A whole tensor that is added to a parameter or that replaces it, as in LoRAs extracted from a fine-tune."""

    value: Tensor
    strength: float
    replaces: bool = False

    def __call__(self, parameter: Tensor) -> Tensor:
        value = self.value.to(parameter.device, torch.float32).reshape(parameter.shape)
        return self.strength * (value - parameter if self.replaces else value)


@dataclass(frozen=True)
class LoraWeights:
    """What a LoRA changes in one component at its strength, by diffusers' names."""

    pairs: dict[str, LoraMatrices] = field(default_factory=dict)  # by linear layer
    differences: dict[str, list[TensorChange | WeightChange]] = field(default_factory=dict)  # all else, by parameter


class _Target(NamedTuple):
    """A parameter that a LoRA may change."""

    component: str
    name: str
    shape: tuple[int, ...]
    is_linear_weight: bool


def read_lora(lora: LoraFile, model: Model, component: str) -> LoraWeights:
    """Read a LoRA to train from. It may change nothing but this transformer."""
    by_component = _LoraReader(lora, model, component).read()
    others = sorted(by_component.keys() - {component})
    if others:
        raise RequestError(
            f"{lora.name} changes the {others[0]}, which are not trained. Such a LoRA serves only "
            "`fvflow generate --lora`."
        )
    return by_component.get(component, LoraWeights())


def read_loras(model: Model) -> dict[str, list[LoraWeights]]:
    """Read the LoRAs that a model is sampled with, by component. A LoRA at strength 0 is checked, and left out."""
    check_experts(model.loras, model.transformers)
    by_component = {component: list[LoraWeights]() for component in (*model.transformers, *_text_connectors(model))}
    for lora in model.loras:
        changed: dict[str, LoraWeights] = {}
        for transformer in lora.components(model.transformers):
            changed |= _LoraReader(lora, model, transformer).read()
        if lora.strength:
            for component, weights in changed.items():
                by_component[component].append(weights)
    return by_component


def _text_connectors(model: Model) -> list[str]:
    """Name diffusers' networks between the text encoder and the transformer, which a LoRA may change too."""
    components = model.family.encoder_components["text"]
    return [name for name in components if name in model.configs and model.index[name][0] != "transformers"]


class _LoraReader:
    """Reads one LoRA for one transformer, and refuses it unless every key fits. The model's weights are not needed."""

    def __init__(self, lora: LoraFile, model: Model, transformer: str) -> None:
        self._lora = lora
        self._model = model
        self._transformer = transformer
        self._targets = self._targets_in(transformer, prefix="")
        for component in _text_connectors(model):
            self._targets |= self._targets_in(component, prefix=f"{component}.")
        self._spellings = defaultdict[_Target, set[str]](set)  # the file's names for each target's layer

    def read(self) -> dict[str, LoraWeights]:
        """Return what changes, by component."""
        by_component = defaultdict[str, LoraWeights](LoraWeights)
        for target, tensors in self._tensors_by_target().items():
            self._add_changes(by_component[target.component], target, tensors)
        return dict(by_component)

    def _targets_in(self, component: str, prefix: str) -> dict[str, _Target]:
        """List a component's parameters, under diffusers' names and under the authors'."""
        network = empty_transformer(self._model, component)
        if self._lora.has_gates and component == self._transformer:
            check_can_be_sparse(self._model, f"Leave out the LoRA {self._lora.name}, which was trained with VSA.")
            add_gates(network, self._model, sparsity=0)
        linear = {f"{name}.weight" for name, module in network.named_modules() if isinstance(module, nn.Linear)}
        targets = {}
        for name, parameter in network.named_parameters():
            target = _Target(component, name, tuple(parameter.shape), name in linear)
            for spelling in (prefix + name, self._model.family.original_name(prefix + name)):
                targets[formats.lookup_name(spelling)] = target
        return targets

    def _tensors_by_target(self) -> dict[_Target, dict[str, Tensor]]:
        """Group the file's tensors by the parameter that they change, and then by their role."""
        lora = self._lora
        model = self._model
        grouped = defaultdict[_Target, dict[str, Tensor]](dict)
        unknown = []
        image_keys = []
        for key, tensor in self._load_tensors().items():
            parsed = formats.parse_key(key)
            target = parsed and self._find_target(*parsed)
            if parsed and target:
                layer, role = parsed
                self._check_values(key, tensor, role, is_repeated=role in grouped[target])
                grouped[target][role] = tensor.float()
                self._spellings[target].add(layer)
            elif parsed and not model.geometry.image_tokens and any(part in key for part in model.family.image_layers):
                image_keys.append(key)
            else:
                unknown.append(key)
        if unknown or not grouped:
            unknown = unknown or image_keys
            raise RequestError(
                f"{len(unknown):,} keys of the LoRA {lora.name} match nothing in {model.name}, such as "
                f"{min(unknown, default='none')}. Use the model that it was trained on. Whole models, quantised "
                "LoRAs and changes to the text encoder cannot be applied."
            )
        if image_keys:
            lora.warn_once(
                f"{len(image_keys):,} keys of the LoRA {lora.name} are for image layers, which this model does "
                "not have. The rest is applied."
            )
        return grouped

    def _load_tensors(self) -> dict[str, Tensor]:
        """Load the file's tensors. If it holds both experts' tensors, leave out those of the other expert."""
        tensors = load_file(self._lora.path())
        second_expert_keys = {key for key in tensors if key.startswith(formats.SECOND_TRANSFORMER)}
        if len(second_expert_keys) in (0, len(tensors)) or len(self._model.transformers) == 1:
            return tensors
        is_second = self._transformer == self._model.transformers[1]
        return {key: tensor for key, tensor in tensors.items() if (key in second_expert_keys) == is_second}

    def _find_target(self, layer: str, role: str) -> _Target | None:
        target = self._targets.get(formats.lookup_name(f"{layer}.{_PARAMETER_OF_ROLE.get(role, 'weight')}"))
        if target or role in _PARAMETER_OF_ROLE:
            return target
        return self._targets.get(formats.lookup_name(layer))  # it may itself be a parameter, such as scale_shift_table

    def _check_values(self, key: str, tensor: Tensor, role: str, *, is_repeated: bool) -> None:
        name = self._lora.name
        if is_repeated:
            raise RequestError(
                f"The LoRA {name} holds {key} twice, under different names. Save each adapter in a file of its own."
            )
        if role != "alpha" and not tensor.is_floating_point():
            raise RequestError(f"The LoRA {name} is quantised: {key} is {tensor.dtype}. Use its unquantised file.")
        if not tensor.float().isfinite().all():
            raise RequestError(
                f"The LoRA {name} has NaN or infinite values, in {key}. Its training diverged or the file is "
                "damaged: use an earlier snapshot, or download it again."
            )

    def _add_changes(self, weights: LoraWeights, target: _Target, tensors: dict[str, Tensor]) -> None:
        """Add to `weights` the changes that one parameter's tensors describe. `tensors` is by role, and is modified."""
        strength = self._lora.strength
        whole = {role: tensors.pop(role) for role in _WHOLE_ROLES if role in tensors}
        for role, value in whole.items():
            self._check_shape(target, value.shape)
            weights.differences.setdefault(target.name, []).append(TensorChange(value, strength, role == "set_weight"))
        alpha, magnitude, bias = (tensors.pop(role, None) for role in ("alpha", "magnitude", "up_bias"))
        if whole and not tensors and magnitude is None and bias is None:
            return
        if alpha is not None and alpha.numel() != 1:
            raise self._incomplete_error(target)
        factorisation = self._checked_factorisation(target, tensors)
        if factorisation is OFT:
            tensors["oft_blocks"] = oft_rotations(tensors["oft_blocks"], 0 if alpha is None else float(alpha))
        if magnitude is None and formats.component_config(self._lora.config, target.component).get("use_dora"):
            raise RequestError(
                f"The LoRA {self._lora.name} was made with use_dora, but lacks the magnitude of {target.name}. "
                "Save it again with its lora_magnitude_vector tensors."
            )
        scale = self._scale(target, factorisation, tensors, alpha)
        layer = target.name.removesuffix(".weight")
        if factorisation is LORA and magnitude is None and target.is_linear_weight:
            weights.pairs[layer] = LoraMatrices(tensors["down"].flatten(1), tensors["up"].flatten(1), strength * scale)
        else:
            change = WeightChange(factorisation, tensors, scale, strength, self._checked_magnitude(target, magnitude))
            weights.differences.setdefault(target.name, []).append(change)
        if bias is not None:
            bias_target = self._find_target(min(self._spellings[target]), "diff_b")
            if not bias_target:
                raise self._size_error(target)
            self._check_shape(bias_target, bias.shape)
            weights.differences.setdefault(bias_target.name, []).append(TensorChange(bias, strength * scale))

    def _checked_factorisation(self, target: _Target, factors: Factors) -> Factorisation:
        """Find the factorisation of these factors, and check their shapes by running its formula on the meta device."""
        factorisations = set(map(factorisation_of, factors))
        if len(factorisations) != 1:
            raise self._incomplete_error(target)
        factorisation = factorisations.pop()
        weight = torch.empty(target.shape[0], math.prod(target.shape[1:]), device="meta")
        try:
            change = factorisation.formula({role: tensor.to("meta") for role, tensor in factors.items()}, weight)
        except KeyError:
            raise self._incomplete_error(target) from None
        except (RuntimeError, IndexError):
            raise self._size_error(target) from None
        self._check_shape(target, change.shape)
        return factorisation

    def _checked_magnitude(self, target: _Target, magnitude: Tensor | None) -> Tensor | None:
        """Return DoRA's norms as [out, 1] or as [1, in]."""
        if magnitude is None:
            return None
        shaped = magnitude.reshape(len(torch.atleast_1d(magnitude)), -1)
        if shaped.shape not in ((target.shape[0], 1), (1, math.prod(target.shape[1:]))):
            raise self._size_error(target)
        return shaped

    def _scale(self, target: _Target, factorisation: Factorisation, factors: Factors, alpha: Tensor | None) -> float:
        """Return the factor by which a layer's change is scaled. The layer's own alpha wins over the header's."""
        layer = target.name.removesuffix(".weight")
        names = [layer, f"{target.component}.{layer}", self._model.family.original_name(layer)]
        names += sorted(self._spellings[target])
        config = formats.component_config(self._lora.config, target.component)
        rank = factorisation.rank(factors)
        if factorisation is LOKR and config.get("peft_type") == "LOKR":  # unlike LyCORIS, PEFT scales whole factors too
            rank = formats.lookup_by_pattern(self._lora.name, config, "rank_pattern", names, config.get("r"))
        if not rank:
            return 1.0
        if alpha is not None:
            return (float(alpha) or rank) / rank  # in kohya's trainers, an alpha of 0 means alpha = rank
        return formats.configured_scale(self._lora.name, config, names, rank)

    def _check_shape(self, target: _Target, shape: Sequence[int]) -> None:
        """Refuse a tensor that does not fit its parameter. Tables and convolutions may be stored flattened."""
        fits = tuple(shape) == target.shape if target.is_linear_weight else math.prod(shape) == math.prod(target.shape)
        if not fits:
            raise self._size_error(target)

    def _size_error(self, target: _Target) -> RequestError:
        return RequestError(
            f"The LoRA {self._lora.name} is for a model of another size than {self._model.name}: {target.name} does "
            "not fit. Use the model that it was trained on."
        )

    def _incomplete_error(self, target: _Target) -> RequestError:
        return RequestError(f"The LoRA {self._lora.name} has only a part of {target.name}. Download it again.")


@torch.no_grad()
def apply_loras(network: Any, loras: Sequence[LoraWeights]) -> Callable[[], None]:
    """Apply LoRAs to a diffusers network, and return a function that removes them again.

    They stay layers of their own: merged into weights of 16 bits, much of a small change would be rounded away.
    """
    undo = ExitStack()
    undo.callback(_apply_differences(network, loras))
    adapters = {f"lora_{number}": lora.pairs for number, lora in enumerate(loras) if lora.pairs}
    for adapter, pairs in adapters.items():
        tensors = {f"{layer}.lora_A.weight": pair.down for layer, pair in pairs.items()}
        tensors |= {f"{layer}.lora_B.weight": pair.scale * pair.up for layer, pair in pairs.items()}
        ranks = {f"^{layer}": len(pair.down) for layer, pair in pairs.items()}
        # Each alpha equals its rank, so that peft scales by 1: the scale is already in lora_B.
        config = {"target_modules": [*pairs], "rank_pattern": ranks, "alpha_pattern": ranks}
        network.load_lora_adapter(tensors, prefix=None, adapter_name=adapter, metadata=config)
    if adapters:
        network.set_adapter(list(adapters))
        network.requires_grad_(False)
        undo.callback(network.unload_lora)
    return undo.close


def _apply_differences(network: nn.Module, loras: Sequence[LoraWeights]) -> Callable[[], None]:
    """Wrap the linear layers that have a `WeightChange`, and add all other changes to their parameters."""
    by_parameter = defaultdict[str, list[TensorChange | WeightChange]](list)
    for lora in loras:
        for name, changes in lora.differences.items():
            by_parameter[name] += changes
    original_values: dict[str, Tensor] = {}
    original_layers: dict[str, nn.Linear] = {}
    for name, changes in by_parameter.items():
        parameter = network.get_parameter(name)
        layer_name = name.rpartition(".")[0]
        layer = network.get_submodule(layer_name)
        merged = changes
        if isinstance(layer, nn.Linear) and parameter is layer.weight:
            merged = [change for change in changes if isinstance(change, TensorChange)]
            if computed := [change for change in changes if isinstance(change, WeightChange)]:
                original_layers[layer_name] = layer
                network.set_submodule(layer_name, ChangedLinear(layer, computed))
        if merged:
            original_values[name] = parameter.to("cpu", copy=True)
            parameter.add_(torch.stack([change(parameter) for change in merged]).sum(0))

    @torch.no_grad()
    def undo() -> None:
        for layer_name, layer in original_layers.items():
            changed: Any = network.get_submodule(layer_name)
            layer.weight = changed.weight
            layer.bias = changed.bias
            network.set_submodule(layer_name, layer)
        for name, value in original_values.items():
            network.get_parameter(name).copy_(value)

    return undo
