"""A clip's embedding, by which reframed and mirrored copies are found."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from PIL.Image import Image

from fastvideo_core.curation.vision_model import VisionModel

FRAMES = 3


class Embedder:
    """An image model with a pooled output, such as DINOv2, or the image half of CLIP or SigLIP."""

    def __init__(self, model: VisionModel) -> None:
        self._model = model

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        from transformers import AutoImageProcessor, AutoModel

        processor, network = self._model.load(AutoImageProcessor.from_pretrained, AutoModel)
        return processor, getattr(network, "vision_model", network)

    def embed(self, frames: Sequence[Image]) -> Any:
        """Return the mean direction of the frames', as float16 of length 1."""
        import torch
        import torch.nn.functional as F

        processor, network = self._loaded
        pixels = processor(images=list(frames), return_tensors="pt")["pixel_values"].to(network.device, network.dtype)
        with torch.inference_mode():
            pooled = network(pixel_values=pixels).pooler_output.flatten(1).float()
        return F.normalize(F.normalize(pooled).mean(dim=0), dim=0).half().cpu().numpy()
