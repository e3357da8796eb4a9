"""The declaration of flow matching, the default method, which fine-tunes a model on the latents of clips."""

from fastvideo_core.training.common_settings import CommonSettings
from fastvideo_core.training.method import Method

METHOD = Method[CommonSettings](f"{__name__}.objective:FlowMatching", trains_audio=True)
