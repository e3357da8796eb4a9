"""Parses the tensor names and the settings of LoRA files, which each trainer spells differently. It needs no torch."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.models.stored_files import is_switched_on

_PREFIXES = re.compile(
    r"^((base_model|model|module|diffusion_model|transformer|unet|pipe|dit)\.|(lora_unet|lora_transformer|lycoris)_+)*"
)
# Left in a name by torch.compile, by activation checkpointing and by diffusers' attention processors.
_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|processor)[._]")

_ADAPTER = r"(\.(?!weight$|bias$)[^.]+)?"  # the adapter's name that PEFT inserts, such as default
_WEIGHT = rf"{_ADAPTER}(\.weight)?"
_FACTORS = (
    *(f"hada_w{number}_{side}" for number in "12" for side in "ab"),  # LoHa
    *(f"lokr_w{number}{side}" for number in "12" for side in ("", "_a", "_b")),  # LoKr
    *("a1", "a2", "b1", "b2"),  # GLoRA
    *("oft_blocks", "rescale"),  # OFT and BOFT
)
_ROLES = {
    "down": rf"(\.lora_A|\.lora_down|[._]lora\.down|\.lora_linear_layer\.down){_WEIGHT}",
    "up": rf"(\.lora_B|\.lora_up|[._]lora\.up|\.lora_linear_layer\.up){_WEIGHT}",
    "up_bias": rf"\.(lora_B|lora_up){_ADAPTER}\.bias",
    "alpha": r"\.(lora_|network_)?alpha",
    "magnitude": rf"\.(dora_scale|magnitude|lora_magnitude_vector{_WEIGHT})",  # DoRA
    "diff": r"\.(diff|w_norm)",
    "diff_b": r"\.(diff_b|b_norm)",
    "diff_m": r"\.diff_m",
    "set_weight": r"\.set_weight",
    **{factor: rf"\.{factor}{_WEIGHT}" for factor in _FACTORS},
}
_KEY = re.compile(rf"(?P<layer>.+?)(?:{'|'.join(f'(?P<{role}>{form})' for role, form in _ROLES.items())})")

SECOND_TRANSFORMER = "transformer_2."  # diffusers' prefix for the low-noise expert's keys

_ALPHA_NAMES = ("lora_alpha", "alpha", "network_alpha", "ss_network_alpha")
_RSLORA_NAMES = ("use_rslora", "rslora", "rs_lora")
# Entries of a header that hold a trainer's settings as JSON.
_NESTED_NAMES = ("lora_config", "peft_config", "adapter_config", "ss_network_args")

# The fields of PEFT's configs that we apply, or that the file's tensors already reflect.
_SUPPORTED_FIELDS = re.compile(
    r"r|(lora_)?alpha|(rank|alpha)_pattern|use_rslora|use_dora|lora_bias|bias|modules_to_save|(target|exclude)_modules"
    r"|layers_(to_transform|pattern)|use_effective_conv2d|decompose_(both|factor)|fan_in_fan_out|ensure_weight_tying"
    # These matter only in training, or only if the config also sets another field, which is then refused.
    r"|\w+_dropout(_scale)?|init_weights|(eva|runtime|velora)_config|megatron_core|qalora_group_size"
    r"|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode|\w+_version|_\w+"
)
_SUPPORTED_VALUES = {
    "peft_type": ("LORA", "LOHA", "LOKR"),
    # The other initialisations, such as PiSSA, change the base model's weights too.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


def parse_key(key: str) -> tuple[str, str] | None:
    """Return the layer that a tensor changes, without any trainer's prefix, and its role. None for an unknown role."""
    match = _KEY.fullmatch(_PREFIXES.sub("", _WRAPPERS.sub("", key.removeprefix(SECOND_TRANSFORMER))))
    return (match["layer"], match.lastgroup) if match and match.lastgroup else None


def lookup_name(name: str) -> str:
    """Return the form in which names are compared. kohya has underscores for dots, and some leave out to_out's .0."""
    return name.replace(".", "_").replace("to_out_0", "to_out")


def read_lora_config(name: str, metadata: Mapping[str, str], peft_config: Mapping[str, Any]) -> dict[str, Any]:
    """Gather a LoRA's settings from PEFT's config, or else diffusers' header entry. `name` is for messages.

    If those give no alpha, the header's other entries fill in what they lack.
    """
    stored = peft_config or header_json(name, metadata, "lora_adapter_metadata")
    config = {key.removeprefix("transformer."): value for key, value in stored.items()}
    for key, value in config.items():
        field = key.rpartition(".")[2]  # diffusers puts the component's name before it
        is_supported = _SUPPORTED_FIELDS.fullmatch(field) or value in _SUPPORTED_VALUES.get(field, ())
        if is_switched_on(value) and not is_supported:
            raise RequestError(
                f"The LoRA {name} was made with {field} = {value}, which fvflow does not implement. Merge it into "
                "its base model with PEFT, and give that as --model-path."
            )
    return config if config.keys() & {"lora_alpha", "alpha"} else _plain_entries(metadata) | config


def header_json(name: str, metadata: Mapping[str, str], entry: str) -> dict[str, Any]:
    """Return the object that an entry of the header holds, or an empty one if there is no such entry."""
    value = _parse_value(metadata.get(entry, "{}"))
    if not isinstance(value, dict):
        raise RequestError(f"The {entry} in the header of the LoRA {name} is damaged. Download the file again.")
    return value


def component_config(config: Mapping[str, Any], component: str) -> dict[str, Any]:
    """Return the LoRA's settings for one component. diffusers may store different settings for each."""
    specific = {key.partition(".")[2]: value for key, value in config.items() if key.startswith(f"{component}.")}
    return specific or dict(config)


def configured_scale(name: str, config: Mapping[str, Any], layer_names: list[str], rank: int) -> float:
    """Return alpha / rank, or what the settings put in its place, for a layer that goes by any of these names."""
    default = config.get("lora_alpha", config.get("alpha"))
    alpha = lookup_by_pattern(name, config, "alpha_pattern", layer_names, default)
    if alpha is None:
        alpha = rank
    if not isinstance(alpha, int | float) or not math.isfinite(alpha):
        raise RequestError(
            f"The LoRA {name} gives its alpha as {alpha}, which is not one number. Correct its header or its "
            "adapter_config.json, or save it with an alpha for each layer."
        )
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def lookup_by_pattern(name: str, config: Mapping[str, Any], field: str, layer_names: list[str], default: Any) -> Any:
    """Look a layer up as PEFT does: the first pattern that matches the end of its name gives the value."""
    try:
        for pattern, value in dict(config.get(field) or {}).items():
            if any(re.match(rf"(.*\.)?({pattern})$", layer) for layer in layer_names):
                return value
    except (re.error, TypeError, ValueError) as error:
        raise RequestError(f"The {field} of the LoRA {name} is damaged ({error}). Download it again.") from None
    return default


def _plain_entries(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Read the settings that trainers put into a header under their own names. Other entries only describe the file."""
    entries = [(key, _parse_value(text)) for key, text in metadata.items()]
    for key, value in list(entries):
        if key in _NESTED_NAMES and isinstance(value, dict):
            entries += [(inner_key, _parse_value(inner_value)) for inner_key, inner_value in value.items()]
    config: dict[str, Any] = {}
    alphas = {key: value for key, value in entries if key in _ALPHA_NAMES and value}  # kohya's 0 is "same as rank"
    if alphas:
        first = next(iter(alphas.values()))
        agree = all(value == first for value in alphas.values())
        # Alphas that disagree are kept as text, which `configured_scale` refuses if a layer has no alpha of its own.
        config["lora_alpha"] = first if agree else ", ".join(f"{key} = {alphas[key]}" for key in sorted(alphas))
    for key, value in entries:
        if key in _RSLORA_NAMES and value:
            config["use_rslora"] = True
        elif key in ("alpha_pattern", "use_dora") and value:
            config[key] = value
    return config


def _parse_value(value: Any) -> Any:
    """Parse a header's value, which trainers write as JSON or with Python's `str`."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return value
