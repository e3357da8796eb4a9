"""Fine-tuning on the latents of clips."""

from fastvideo_core.training.method import Method

METHOD = Method(f"{__name__}.objective:FlowMatching")
