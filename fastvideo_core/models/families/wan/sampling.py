"""How Wan's authors sample their models: in `generate.py`, `wan/configs` and the README of Wan2.1 and Wan2.2.

That includes the cleaning that their tokenizer gives every text: ftfy's repairs, HTML entities and whitespace.
"""

import html
import re
from functools import lru_cache

from fastvideo_core.models.defaults import ENGLISH_NEGATIVE_PROMPT, shifted
from fastvideo_core.models.families.wan import configs
from fastvideo_core.models.model import Model

# Published with the models by the Wan team of Alibaba, under the Apache License 2.0.
NEGATIVE_PROMPT = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，"
    "JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，形态畸形的肢体，"
    "手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"
)
_CAMERA_SHAKE = "镜头晃动，"
_CAMERA_CUT = "镜头切换，"

_HIGHEST_OF_UNIPC = 0.9990000128746033  # 0.999 in float32
_PIXELS_BETWEEN_480P_AND_720P = 600_000

# Printable ASCII but "&", with single dashes or accented letters between it. Garbled encodings have runs of those.
_ALWAYS_KEPT = re.compile("[ -%'-~]*(?:[\u2013\u2014\u2026à-ÿ](?:[ -%'-~]+|\\Z))*")
# Curly quotes, full-width ASCII and line breaks, which never survive. They are the usual reasons for a change.
_ALWAYS_REPLACED = re.compile("[\u2018-\u201f\uff01-\uff5e\r\n\t]")


def negative_prompt(model: Model) -> str:
    """Wan2.1's models that are given pictures have additions. Wan2.2's have none."""
    name = configs.published_as(model)
    if name is None:  # the tiny models' tokenizer has no Chinese
        return ENGLISH_NEGATIVE_PROMPT
    if name == "2.1 FLF2V":
        return _CAMERA_CUT + _CAMERA_SHAKE + NEGATIVE_PROMPT
    if name == "2.1 I2V 14B":
        return _CAMERA_SHAKE + NEGATIVE_PROMPT
    return NEGATIVE_PROMPT


def flow_shift(model: Model, height: int, width: int) -> float:
    name = configs.published_as(model)
    if name is None:
        return configs.shift_of_scheduler_file(model)
    if name == "2.1 T2V 1.3B":
        return 8.0
    if name == "2.1 I2V 14B":
        return 3.0 if height * width < _PIXELS_BETWEEN_480P_AND_720P else 5.0
    return model.defaults.sampling_shift


def noise_levels(model: Model, steps: int, flow_shift: float, solver: str) -> list[float]:
    """Space the levels evenly, and shift them. Only Wan's UniPC starts below 1."""
    highest = _HIGHEST_OF_UNIPC if solver == "unipc" else 1.0
    return [shifted(highest * (1 - step / steps), flow_shift) for step in range(steps)]


def cleaned(text: str) -> str:
    import ftfy  # its import is slow, and most commands never need it

    repaired = html.unescape(html.unescape(ftfy.fix_text(text)))
    return " ".join(repaired.split())


def needs_cleaning(text: str) -> bool:
    """Tell whether `cleaned` changes the text. ftfy is too slow for a million captions, so it is asked last."""
    if "  " in text or text != text.strip():
        return True
    if _ALWAYS_KEPT.fullmatch(text):
        return False
    return bool(_ALWAYS_REPLACED.search(text)) or _is_changed(text)


@lru_cache(maxsize=2**20)  # a plan asks about each caption several times
def _is_changed(text: str) -> bool:
    return cleaned(text) != text
