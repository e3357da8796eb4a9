"""The family of LTX-2, LTX-2.3 and LTX-2.5. Modules that need torch are imported on first use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fastvideo_core.models.families.ltx2 import audio_configs, comfyui, configs
from fastvideo_core.models.families.ltx2.single_files import Ltx2Files
from fastvideo_core.models.model import Family, Feature, Model, shifted_scheduler

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from fastvideo_core.models.defaults import Precision
    from fastvideo_core.models.denoiser import Conditions, Denoiser, DenoiserInput, Predict
    from fastvideo_core.models.encoders import AudioCodec, TextEncoder, Vae
    from fastvideo_core.models.geometry import Geometry, TransformerSize

_CLASSES = {
    "transformer": "LTX2VideoTransformer3DModel",
    "vae": "AutoencoderKLLTX2Video",
    "text_encoder": configs.GEMMA_3,
    "connectors": "LTX2TextConnectors",
}
_SHIFT_FIELDS = ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")  # `log_shift`'s arguments
_PROJECTIONS = ("to_q", "to_k", "to_v", "to_out.0")


class Ltx2(Family):
    """LTX-2, with or without sound. Without it, exports keep the audio branch as it was."""

    name = "LTX-2"
    supports: tuple[Feature, ...] = ("first frames", "sequence parallelism", "fp8")
    obstacles: dict[Feature, str] = {
        "rollouts": "its noise levels follow the video's size, and a rollout's do not",
        "students": "diffusers' forward pass has no key-value cache, and its exports would need other schedulers",
        "packing": "diffusers' forward pass takes one video's positions at a time",
        "VSA": "diffusers' forward pass has neither its tiles nor its gates",
    }
    successor_classes = {configs.GEMMA_4: configs.GEMMA_3}
    classes = _CLASSES
    encoder_components = {"text": ("tokenizer", "text_encoder", "connectors"), "vae": ("vae",), "audio": ("audio_vae",)}
    has_checkable_vae = True
    weighted = (*_CLASSES, *audio_configs.COMPONENTS)
    audio_components = audio_configs.COMPONENTS
    advice = configs.ADVICE
    negative_prompt = configs.NEGATIVE_PROMPT
    blocks_name = "transformer_blocks"
    lora_layers = {  # the layers that Lightricks' own LoRAs change
        "self_attention": tuple(f"attn1.{name}" for name in _PROJECTIONS),
        "cross_attention": tuple(f"attn2.{name}" for name in _PROJECTIONS),
    }
    audio_lora_layers = {
        "audio": tuple(f"audio_attn{number}.{name}" for number in (1, 2) for name in _PROJECTIONS),
        "audio_to_video": tuple(f"audio_to_video_attn.{name}" for name in _PROJECTIONS),
        "video_to_audio": tuple(f"video_to_audio_attn.{name}" for name in _PROJECTIONS),
    }
    has_original_lora_form = True
    single_files = Ltx2Files()
    sampling_version = 2
    guided_passes = 3
    comfyui_nodes = comfyui.Ltx2Nodes

    component_folders = staticmethod(configs.component_folders)
    defaults = staticmethod(configs.defaults)
    negative_prompt_of = staticmethod(configs.negative_prompt)
    check_trainable = staticmethod(configs.check_trainable)
    text_encoder_weights = staticmethod(configs.text_encoder_weights)
    original_name = staticmethod(configs.original_name)
    published_model = staticmethod(comfyui.published_model)
    published_student = staticmethod(configs.check_pipeline)  # always None: no pipeline class marks a student
    vae_flops = staticmethod(configs.vae_flops)
    noise_levels = staticmethod(configs.noise_levels)

    def geometry(self, model: Model) -> Geometry:
        return replace(configs.geometry(model), audio=audio_configs.audio_geometry(model))

    def transformer_size(self, model: Model, component: str = "transformer") -> TransformerSize:
        size = configs.transformer_size(model, component)
        return audio_configs.Ltx2AudioSize.of(size, model.configs[component]) if model.uses_audio else size

    def decoding_bytes(self, model: Model, tokens: int) -> int:
        return configs.decoding_bytes(model, tokens) + (audio_configs.DECODING_BYTES if model.uses_audio else 0)

    def text_encoder(self, model: Model, precision: Precision, device: torch.device) -> TextEncoder:
        from fastvideo_core.models.families.ltx2.encoders import GemmaEncoder

        return GemmaEncoder(model, precision, device)

    def vae(self, model: Model, precision: Precision, device: torch.device, *_: Any, **__: Any) -> Vae:
        from fastvideo_core.models.families.ltx2.encoders import Ltx2Vae

        return Ltx2Vae(model, precision, device)

    def audio_codec(self, model: Model, device: torch.device) -> AudioCodec:
        from fastvideo_core.models.families.ltx2.audio_codec import Ltx2AudioCodec

        return Ltx2AudioCodec(model, device)

    def decoder_class(self) -> type[nn.Module]:
        from diffusers.models.autoencoders.autoencoder_kl_ltx2 import LTX2VideoResnetBlock3d

        return LTX2VideoResnetBlock3d  # type: ignore[no-any-return]

    def condition(
        self, model: Model, noisy: Tensor, timesteps: Tensor, conditions: Conditions, first: int = 0
    ) -> DenoiserInput:
        from fastvideo_core.models.denoiser import DenoiserInput

        return DenoiserInput(
            conditions.put_in_place(noisy),
            conditions.frame_timesteps(timesteps, noisy.shape[1]),
            conditions.text.float(),
            fps=conditions.fps or model.geometry.native_fps,
            appended=conditions.appended,
        )

    def denoiser(self, transformer: Any, block_frames: int | None = None, group: Any = None) -> Denoiser:
        from fastvideo_core.models.families.ltx2.denoiser import Ltx2Denoiser

        return Ltx2Denoiser(transformer, group)

    def stock_velocities(self, transformer: Any, videos: Sequence[DenoiserInput]) -> list[Tensor]:
        from fastvideo_core.models.families.ltx2.denoiser import velocity

        return [velocity(transformer, transformer, video) for video in videos]

    def guided_velocity(self, model: Model, predict: Predict, videos: Sequence[DenoiserInput], scale: float) -> Tensor:
        """Without a negative prompt's branch there is no guidance of any kind, which is what distilled models need."""
        from fastvideo_core.models.families.ltx2.guidance import guided_velocity

        if len(videos) == 1:
            return predict(videos)[0]
        return guided_velocity(predict, videos, scale, perturbed_block=28 if configs.is_2_3(model) else 29)

    def training_sigma(self, tokens: int, random: torch.Generator) -> Tensor:
        from fastvideo_core.models.families.ltx2.denoiser import training_sigma

        return training_sigma(tokens, random)

    def scheduler(
        self, model: Model, steps: int, tokens: int, device: torch.device, flow_shift: float | None = None
    ) -> Any:
        """Set up the model's own scheduler as diffusers' pipeline does, with a shift that grows with the tokens."""
        import numpy as np

        scheduler = shifted_scheduler(model, flow_shift)
        shift = configs.log_shift(tokens, *(scheduler.config[name] for name in _SHIFT_FIELDS))
        if steps == 1:  # one level cannot be stretched to end elsewhere, and would become NaN
            scheduler.register_to_config(shift_terminal=None)
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=shift, device=device)
        scheduler.set_begin_index(0)
        return scheduler


FAMILY = Ltx2()
