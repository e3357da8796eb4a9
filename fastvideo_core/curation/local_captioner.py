"""Replies from a vision-language model of transformers', which runs in this process."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from PIL.Image import Image

from fastvideo_core.curation.vision_model import VisionModel
from fastvideo_core.inputs.replies import REASONING_END, REASONING_START, Reply


class LocalCaptioner:
    """Any model of transformers' that takes images and a chat template. Frames go in as images."""

    def __init__(self, model: VisionModel) -> None:
        self._model = model

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        from transformers import AutoModelForImageTextToText

        return self._model.load(_processor_of_images, AutoModelForImageTextToText)

    def reply(self, frames: Sequence[Image], instruction: str, model: str, tokens: int) -> Reply:
        import torch

        processor, network = self._loaded
        content = [*({"type": "image"} for _ in frames), {"type": "text", "text": instruction}]
        prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        whole = {"do_image_splitting": False} if hasattr(processor.image_processor, "do_image_splitting") else {}
        given = processor(text=[prompt], images=[list(frames)], return_tensors="pt", **whole)
        with torch.inference_mode():
            given = given.to(network.device, network.dtype)
            generated = network.generate(**given, max_new_tokens=tokens, do_sample=False)
        new = generated[0, given["input_ids"].shape[1] :].tolist()
        ends = network.generation_config.eos_token_id
        has_ended = new[-1] in (ends if isinstance(ends, list) else [ends])
        text = _opening_tag_of(prompt) + _decoded(processor.tokenizer, new)
        return Reply(text, is_cut=len(new) >= tokens and not has_ended, marks_reasoning=True)


def _opening_tag_of(prompt: str) -> str:
    """Return the tag with which a chat template has begun the model's reasoning, if it has."""
    last_line = prompt.rstrip().rpartition("\n")[2]
    return next((tag[0] for tag in REASONING_START.finditer(last_line) if tag.end() == len(last_line)), "")


def _decoded(tokenizer: Any, tokens: list[int]) -> str:
    """Leave out the special tokens, unless they mark reasoning."""
    marked: str = tokenizer.decode(tokens, skip_special_tokens=False)
    if not REASONING_START.search(marked) and not REASONING_END.search(marked):
        return str(tokenizer.decode(tokens, skip_special_tokens=True))
    return marked.removesuffix(tokenizer.eos_token or "")


def _processor_of_images(folder: str) -> Any:
    """Leave out a processor's half for videos, which needs torchvision."""
    import transformers
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    kind = transformers.AutoConfig.from_pretrained(folder).model_type
    name = "Idefics3Processor" if kind == "smolvlm" else PROCESSOR_MAPPING_NAMES.get(kind, "AutoProcessor")
    whole = getattr(transformers, name)
    if "video_processor" not in getattr(whole, "get_attributes", list)():
        return whole.from_pretrained(folder)
    attributes = [each for each in whole.get_attributes() if each != "video_processor"]
    of_images: Any = type(name, (whole,), {"get_attributes": classmethod(lambda _: attributes)})
    return of_images.from_pretrained(folder)
