"""What a key of a LoRA's file means: the ways in which trainers spell a layer, and each tensor's role in it."""

import re
from typing import NamedTuple

_PREFIXES = re.compile(
    r"^((base_model|model|module|diffusion_model|transformer|unet|pipe|dit)\.|(lora_unet|lora_transformer|lycoris)_+)*"
)
# Left in a name by torch.compile, by activation checkpointing and by diffusers' attention processors.
_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|processor)[._]")

_ADAPTER = r"(\.(?!weight$|bias$)[^.]+)?"  # PEFT's name for it, such as default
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


class LoraKey(NamedTuple):
    """A key, without what trainers put before a layer's name."""

    layer: str  # as the file spells it
    role: str


def parse_key(key: str) -> LoraKey | None:
    """Split a key, or return None if it has no role that we know."""
    match = _KEY.fullmatch(_PREFIXES.sub("", _WRAPPERS.sub("", key.removeprefix(SECOND_TRANSFORMER))))
    return LoraKey(match["layer"], match.lastgroup) if match and match.lastgroup else None


def lookup_name(name: str) -> str:
    """Return the form in which names are compared. kohya has underscores for dots, and some leave out to_out's .0."""
    return name.replace(".", "_").replace("to_out_0", "to_out")
