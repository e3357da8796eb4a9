"""Wan's published names, and its files and nodes in ComfyUI. They follow ComfyUI's own workflow templates."""

from functools import cached_property
from typing import NamedTuple

from fastvideo_core.media.probe import Window
from fastvideo_core.models.comfyui import ComfyFile, FamilyNodes, Output, PublishedModel, SamplerInputs
from fastvideo_core.models.families.wan import configs
from fastvideo_core.models.model import Model

_FILES_OF_2_1 = "Comfy-Org/Wan_2.1_ComfyUI_repackaged"
_FILES_OF_2_2 = "Comfy-Org/Wan_2.2_ComfyUI_Repackaged"
_SHIFT_OF_480P = 3.0  # in the scheduler file of Wan2.1 I2V at 480p
_LORA_OF_14B = "wan-2_1-text2video-14b/lora"  # SwarmUI has one id for the LoRAs of every 14B model


class _Names(NamedTuple):
    title: str  # the authors' repository is Wan-AI/TITLE-Diffusers
    architecture: str
    file: str  # ComfyUI's. {} stands for the expert


_NAMES: dict[configs.Published, _Names] = {
    "2.1 T2V 1.3B": _Names("Wan2.1-T2V-1.3B", "wan-2_1-text2video-1_3b", "wan2.1_t2v_1.3B_fp16"),
    "2.1 T2V 14B": _Names("Wan2.1-T2V-14B", "wan-2_1-text2video-14b", "wan2.1_t2v_14B_fp8_scaled"),
    "2.1 I2V 14B": _Names("Wan2.1-I2V-14B-480P", "wan-2_1-image2video-14b", "wan2.1_i2v_480p_14B_fp16"),
    "2.1 FLF2V": _Names("Wan2.1-FLF2V-14B-720P", "wan-2_1-flf2v-14b", "wan2.1_flf2v_720p_14B_fp16"),
    "2.2 T2V A14B": _Names("Wan2.2-T2V-A14B", "wan-2_1-text2video-14b", "wan2.2_t2v_{}_noise_14B_fp8_scaled"),
    "2.2 I2V A14B": _Names("Wan2.2-I2V-A14B", "wan-2_2-image2video-14b", "wan2.2_i2v_{}_noise_14B_fp8_scaled"),
    "2.2 TI2V 5B": _Names("Wan2.2-TI2V-5B", "wan-2_2-ti2v-5b", "wan2.2_ti2v_5B_fp16"),
}
_I2V_AT_720P = _Names("Wan2.1-I2V-14B-720P", "wan-2_1-image2video-14b", "wan2.1_i2v_720p_14B_fp16")


def published_model(model: Model) -> PublishedModel:
    def split_file(repository: str, folder: str, stem: str) -> ComfyFile:
        return ComfyFile.on_hub(repository, f"split_files/{folder}/{stem}.safetensors", folder)

    name = configs.published_as(model)
    files = {
        "text_encoder": split_file(_FILES_OF_2_1, "text_encoders", "umt5_xxl_fp8_e4m3fn_scaled"),
        "vae": split_file(_FILES_OF_2_1, "vae", "wan_2.1_vae"),
    }
    if name == "2.2 TI2V 5B":
        files["vae"] = split_file(_FILES_OF_2_2, "vae", "wan2.2_vae")
    if model.geometry.image_tokens:
        files["image_encoder"] = split_file(_FILES_OF_2_1, "clip_vision", "clip_vision_h")
    if name is None:
        return PublishedModel("Wan", "wan2.1", "wan2.1/lora", "https://github.com/Wan-Video/Wan2.1", files=files)

    names = _NAMES[name]
    if name == "2.1 I2V 14B" and model.defaults.sampling_shift != _SHIFT_OF_480P:
        names = _I2V_AT_720P
    version = name.split()[0]
    repository = _FILES_OF_2_1 if version == "2.1" else _FILES_OF_2_2
    for component, expert in zip(model.transformers, ("high", "low"), strict=False):
        files[component] = split_file(repository, "diffusion_models", names.file.format(expert))
    return PublishedModel(
        title=names.title,
        architecture=names.architecture,
        lora_architecture=_LORA_OF_14B if "14B" in names.title else f"{names.architecture}/lora",
        implementation=f"https://github.com/Wan-Video/Wan{version}",
        hub_id=f"Wan-AI/{names.title}-Diffusers",
        files=files,
    )


class WanNodes(FamilyNodes):
    def transformer(self, component: str) -> Output:
        return self.graph.load_transformer(self.files[component])

    def text_encoder(self) -> Output:
        file = self.files["text_encoder"]
        if file.name.endswith(".gguf"):
            return self.graph.add("CLIPLoaderGGUF", "CLIP", file, "wan")
        return self.graph.add("CLIPLoader", "CLIP", file, "wan", "default")

    def with_shift(self, transformer: Output, shift: float) -> Output:
        return self.graph.add("ModelSamplingSD3", "MODEL", shift, model=transformer)

    def sigmas(self, transformer: Output, steps: int, shift: float) -> Output:
        return self.graph.add("BasicScheduler", "SIGMAS", "simple", steps, 1, model=transformer)

    def sampler_inputs(self, positive: Output, negative: Output, size: Window, images: int) -> SamplerInputs:
        graph = self.graph
        widgets = (size.width, size.height, size.frames, 1)  # the last is the batch size
        frames = {}
        for name, title in [("start_image", "First frame"), ("end_image", "Last frame")][:images]:
            frames[name] = graph.load_image(title)

        if self.geometry.conditions.optional:  # TI2V
            latent = graph.add("Wan22ImageToVideoLatent", "LATENT", *widgets, title="Size", vae=self._vae, **frames)
            return SamplerInputs(positive, negative, latent)
        if not frames:
            latent = graph.add("EmptyHunyuanLatentVideo", "LATENT", *widgets, title="Size")
            return SamplerInputs(positive, negative, latent)

        inputs = {"positive": positive, "negative": negative, "vae": self._vae}
        if "image_encoder" in self.files:
            encoder = graph.add("CLIPVisionLoader", "CLIP_VISION", self.files["image_encoder"])
            for name, image in frames.items():
                features = graph.add("CLIPVisionEncode", "CLIP_VISION_OUTPUT", "none", clip_vision=encoder, image=image)
                inputs["clip_vision_output" if images == 1 else f"clip_vision_{name}"] = features
        kind = "WanImageToVideo" if images == 1 else "WanFirstLastFrameToVideo"
        outputs = ["CONDITIONING", "CONDITIONING", "LATENT"]
        return SamplerInputs(*graph.add_with_outputs(kind, outputs, *widgets, title="Size", **inputs, **frames))

    def video(self, latent: Output, fps: float) -> Output:
        images = self.graph.add("VAEDecode", "IMAGE", samples=latent, vae=self._vae)
        return self.graph.add("CreateVideo", "VIDEO", fps, images=images)

    @cached_property
    def _vae(self) -> Output:
        return self.graph.add("VAELoader", "VAE", self.files["vae"])
