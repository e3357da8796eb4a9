"""LTX-2's published names, and its files and nodes in ComfyUI. They follow ComfyUI's own workflow templates."""

import math
from functools import cached_property

from fastvideo_core.media.probe import Window
from fastvideo_core.models.comfyui import ComfyFile, FamilyNodes, Output, PublishedModel, SamplerInputs
from fastvideo_core.models.families.ltx2 import configs
from fastvideo_core.models.model import Model

_ARCHITECTURE = "lightricks-ltx-video-2"
_CHECKPOINTS = "checkpoints"  # ComfyUI's folder for a file that holds the transformer, the VAEs and the connectors
_GEMMA = ComfyFile.on_hub(
    "Comfy-Org/ltx-2", "split_files/text_encoders/gemma_3_12B_it_fp4_mixed.safetensors", "text_encoders"
)
_SAMPLER_INPUTS = ["CONDITIONING", "CONDITIONING", "LATENT"]
_FULL_STRENGTH = 1.0  # of a picture, which then gets no noise
_TILES = (512, 64, 4096, 8)  # the side of a tile and its overlap, in pixels and then in frames


def published_model(model: Model) -> PublishedModel:
    title = "LTX-2"
    checkpoint = ComfyFile.on_hub("Lightricks/LTX-2", "ltx-2-19b-dev-fp8.safetensors", _CHECKPOINTS)
    if configs.is_2_3(model):
        title = "LTX-2.3"
        checkpoint = ComfyFile.on_hub("Lightricks/LTX-2.3-fp8", "ltx-2.3-22b-dev-fp8.safetensors", _CHECKPOINTS)
    files = {"transformer": checkpoint, "vae": checkpoint, "checkpoint": checkpoint, "text_encoder": _GEMMA}
    if configs.is_2_5(model):  # it has no checkpoint with all its parts, which the nodes below load
        title = "LTX-2.5"
        files = {}
    return PublishedModel(
        title=title,
        architecture=_ARCHITECTURE,
        lora_architecture=f"{_ARCHITECTURE}/lora",
        implementation="https://github.com/Lightricks/LTX-2",
        hub_id=f"Lightricks/{title}",
        files=files,
    )


class Ltx2Nodes(FamilyNodes):
    """The video is sampled together with its sound, as in ComfyUI's templates."""

    loads_fine_tunes = False  # it also needs Lightricks' config in the header, and the connectors
    remark = "The workflow has plain guidance, so its videos differ from fvflow's."
    _with_keyframes: SamplerInputs | None = None  # the outputs of the last keyframe's node

    def transformer(self, component: str) -> Output:
        if self.files[component].name == self._checkpoint_file.name:
            transformer, _, _ = self._checkpoint
            return transformer
        return self.graph.load_transformer(self.files[component]._replace(folder="diffusion_models"))

    def text_encoder(self) -> Output:
        gemma = self.files["text_encoder"]
        if gemma.name.endswith(".gguf"):  # which this node cannot load
            gemma = _GEMMA
        return self.graph.add("LTXAVTextEncoderLoader", "CLIP", gemma, self._checkpoint_file, "default")

    def sigmas(self, transformer: Output, steps: int, shift: float) -> Output:
        if steps == 1:  # the node below would divide by zero
            return self.graph.add("ManualSigmas", "SIGMAS", "1, 0")
        # Without latents as an input, this node shifts by the exponential of its max_shift, at any size.
        return self.graph.add("LTXVScheduler", "SIGMAS", steps, round(math.log(shift), 4), 0.95, True, 0.1)

    def sampler_inputs(self, positive: Output, negative: Output, size: Window, images: int) -> SamplerInputs:
        graph = self.graph
        positive, negative = graph.add_with_outputs(
            "LTXVConditioning", ["CONDITIONING", "CONDITIONING"], size.fps, positive=positive, negative=negative
        )
        positive, negative, video = self._video_inputs(positive, negative, size, has_first_frame=bool(images))
        audio = graph.add("LTXVEmptyLatentAudio", "LATENT", size.frames, round(size.fps), 1, audio_vae=self._audio_vae)
        latent = graph.add("LTXVConcatAVLatent", "LATENT", video_latent=video, audio_latent=audio)
        return SamplerInputs(positive, negative, latent)

    def video(self, latent: Output, fps: float) -> Output:
        graph = self.graph
        _, _, vae = self._checkpoint
        video, audio = graph.add_with_outputs("LTXVSeparateAVLatent", ["LATENT", "LATENT"], av_latent=latent)
        if self._with_keyframes:  # their latents follow the video's own
            positive, negative, _ = self._with_keyframes
            _, _, video = graph.add_with_outputs(
                "LTXVCropGuides", _SAMPLER_INPUTS, positive=positive, negative=negative, latent=video
            )
        images = graph.add("VAEDecodeTiled", "IMAGE", *_TILES, samples=video, vae=vae)
        sound = graph.add("LTXVAudioVAEDecode", "AUDIO", samples=audio, audio_vae=self._audio_vae)
        return graph.add("CreateVideo", "VIDEO", fps, images=images, audio=sound)

    def _video_inputs(
        self, positive: Output, negative: Output, size: Window, *, has_first_frame: bool
    ) -> SamplerInputs:
        """Add the video's latents, with any first frame and keyframes."""
        graph = self.graph
        _, _, vae = self._checkpoint
        widgets = (size.width, size.height, size.frames, 1)  # the last is the batch size
        if has_first_frame:
            inputs = {"positive": positive, "negative": negative, "vae": vae, "image": self._picture("First frame")}
            positive, negative, video = graph.add_with_outputs(
                "LTXVImgToVideo", _SAMPLER_INPUTS, *widgets, _FULL_STRENGTH, title="Size", **inputs
            )
        else:
            video = graph.add("EmptyLTXVLatentVideo", "LATENT", *widgets, title="Size")
        for frame in self.keyframes:
            image = self._picture("Last frame" if frame == -1 else f"Frame {frame}")
            inputs = {"positive": positive, "negative": negative, "vae": vae, "latent": video, "image": image}
            positive, negative, video = graph.add_with_outputs(
                "LTXVAddGuide", _SAMPLER_INPUTS, frame, _FULL_STRENGTH, title="Keyframe", **inputs
            )
            self._with_keyframes = SamplerInputs(positive, negative, video)
        return SamplerInputs(positive, negative, video)

    def _picture(self, title: str) -> Output:
        return self.graph.add("LTXVPreprocess", "IMAGE", self.geometry.picture_crf, image=self.graph.load_image(title))

    @property
    def _checkpoint_file(self) -> ComfyFile:
        """The user's file if it holds the VAE too. Otherwise the published one gives all but the transformer."""
        transformer = self.files["transformer"]
        return transformer if transformer.name == self.files["vae"].name else self.files["checkpoint"]

    @cached_property
    def _checkpoint(self) -> list[Output]:
        return self.graph.add_with_outputs("CheckpointLoaderSimple", ["MODEL", "CLIP", "VAE"], self._checkpoint_file)

    @cached_property
    def _audio_vae(self) -> Output:
        return self.graph.add("LTXVAudioVAELoader", "VAE", self._checkpoint_file)
