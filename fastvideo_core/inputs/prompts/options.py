"""The options that a prompt may have, such as its size or seed, under the names that other trainers use.

An option is either a field of a row or part of a line, as in `a cat --w 640`.
"""

import re
from dataclasses import asdict, dataclass
from typing import Any

from fastvideo_core.errors import RequestError

# For each field of a prompt, what musubi-tuner, kohya's sd-scripts, ai-toolkit and FastVideo call it.
_ALIASES = {
    "caption": "text prompt cap captions prompt_en",
    "width": "w",
    "height": "h",
    "num_frames": "f frames frame_count frame_num frame_number video_length",
    "fps": "frame_rate",
    "seed": "d",
    "num_inference_steps": "s steps sample_steps infer_steps inference_steps",
    "guidance_scale": "g guidance",
    "cfg_scale": "l cfg scale",
    "guidance_scale_2": "",
    "flow_shift": "fs discrete_flow_shift shift sample_shift",
    "negative_prompt": "n neg negative",
    "image_path": "i image ctrl_img first_frame",
    "last_image_path": "ei end_image_path end_image last_image last_frame",
    "video_path": "video ref_video",
    "control_path": "cn ci control control_video control_video_path control_image control_image_path reference_video",
}
FIELD_BY_NAME = {name: field for field, aliases in _ALIASES.items() for name in (field, *aliases.split())}
_PATH_FIELDS = ("image_path", "video_path", "last_image_path", "control_path")
_KEYFRAME_FIELD = re.compile(r"keyframe_?(\d{1,9})(_path)?")

_ONE_STRENGTH = "a LoRA has one strength for all prompts. Remove it, and give --lora FILE:STRENGTH or --strengths"
_ONE_SOLVER = "all prompts have one solver. Remove it, and give --solver"
_SAME_LORAS = "all prompts have the same LoRAs. Remove it, and give --lora"
_WHY_UNSUPPORTED = {
    **dict.fromkeys(["cim", "control_image_mask_path"], "a control has no mask here. Remove it"),
    **dict.fromkeys(["m", "am", "network_multiplier"], _ONE_STRENGTH),
    **dict.fromkeys(["ss", "sampler", "sample_sampler", "solver", "sample_solver"], _ONE_SOLVER),
    **dict.fromkeys(["sampler_name", "sampler_index", "sampler_type", "solver_name", "solver_type"], _ONE_SOLVER),
    **dict.fromkeys(["scheduler", "scheduler_name", "scheduler_type"], _ONE_SOLVER),
    **dict.fromkeys(["lora", "lora_name", "lora_path"], _SAME_LORAS),
    **dict.fromkeys(["keyframe", "keyframes"], "a keyframe's name must end in its frame, as in keyframe_40. Rename it"),
    "sigmas": "all prompts have one list of noise levels. Remove it, and give --sigmas",
}
# Unsupported options that change nothing at these values. ai-toolkit writes them into its files.
_NEUTRAL_VALUES = {"m": 1, "network_multiplier": 1, "gr": 0, "guidance_rescale": 0, "ctrl_idx": 0}

# A field whose name ends in one of these words is descriptive: it does not affect sampling, and is ignored.
_DESCRIPTIVE_WORDS = """
    id ids uid uuid key index idx enum no number name filename title label labels tag tags category categories class
    type kind group topic subject theme dimension split note notes comment comments remark remarks description
    source author owner by license language lang date created version status score rating info meta metadata schema
"""
_DESCRIPTIVE = re.compile(rf"|_.*|unnamed.*|(notes?|comments?)_.*|(.*_)?({'|'.join(_DESCRIPTIVE_WORDS.split())})")
_OPTION = re.compile(r"(?:^|\s)--([A-Za-z]\w*(?:-\w+)*)(?:=|(?=\s|$))")


@dataclass(frozen=True)
class PromptOptions:
    """How one prompt is sampled. Where a field is None, the flag of the same name applies."""

    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    guidance_scale_2: float | None = None
    flow_shift: float | None = None
    negative_prompt: str | None = None
    sigmas: tuple[float, ...] | None = None  # never set by a file; `judge` uses it to override --sigmas

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def content_lines(text: str) -> list[tuple[int, str]]:
    """Return the lines that are neither blank nor comments, each with its number."""
    lines = enumerate((line.strip() for line in text.split("\n")), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def split_options(line: str) -> tuple[str, list[tuple[str, str]]]:
    """Split a line into its prompt and its options, such as ("--w", "640"). A value lasts until the next option."""
    prompt, *rest = _OPTION.split(line)
    options = [(f"--{name}", value.strip()) for name, value in zip(rest[::2], rest[1::2], strict=True)]
    return prompt.strip(), options


def has_options(line: str) -> bool:
    """Tell whether a line has an option of a known trainer."""
    names = {_normalize_name(name) for name, _ in split_options(line)[1]}
    is_known = not names.isdisjoint([*FIELD_BY_NAME, *_WHY_UNSUPPORTED, *_NEUTRAL_VALUES])
    return is_known or any(map(is_path_option, names))


def is_path_option(name: str) -> bool:
    return FIELD_BY_NAME.get(_normalize_name(name)) in _PATH_FIELDS or keyframe_of(name) is not None


def keyframe_of(name: str) -> int | None:
    """Return the frame that a field or an option such as `keyframe_40` gives a picture of. None for any other."""
    match = _KEYFRAME_FIELD.fullmatch(_normalize_name(name))
    return int(match[1]) if match else None


def is_descriptive(name: str) -> bool:
    return name not in _WHY_UNSUPPORTED and bool(_DESCRIPTIVE.fullmatch(name))


def field_for(name: str, value: Any, where: str) -> str | None:
    """Return the field that a column or an option sets, or None if it has no effect. Refuse an unsupported one."""
    normalized = _normalize_name(name)
    if normalized in FIELD_BY_NAME:
        return FIELD_BY_NAME[normalized]
    if keyframe_of(name) is not None:
        return f"keyframe_{keyframe_of(name)}"
    is_option = name.startswith("--")
    if _is_neutral(normalized, value) or (is_descriptive(name) and not is_option):
        return None
    if normalized in _WHY_UNSUPPORTED:
        raise RequestError(f"{where} has {name}, but {_WHY_UNSUPPORTED[normalized]}.")
    if is_option:
        raise RequestError(
            f"{where} has the unknown option {name}. Remove it, or put a space after its dashes if it is part of the "
            "prompt. The options are --w, --h, --f, --fps, --d, --s, --g, --l, --fs, --n, --i and --ei."
        )
    known = ", ".join(field for field in _ALIASES if field != "cfg_scale")
    raise RequestError(
        f"{where} has the unknown field '{name}'. Remove it, or rename it to 'note_{name}' if it only describes the "
        f"row. The fields are {known}, keyframe_N."
    )


def _normalize_name(name: str) -> str:
    return name.removeprefix("--").lower().replace("-", "_")


def _is_neutral(name: str, value: Any) -> bool:
    try:
        return name in _NEUTRAL_VALUES and float(value) == _NEUTRAL_VALUES[name]
    except (TypeError, ValueError):
        return False
