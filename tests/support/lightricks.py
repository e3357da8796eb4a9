"""Lightricks' own LTX-2 classes, with the weights of a small model in diffusers' layout.

Names are translated by diffusers' converter or here, and never by our own tables. Importing this needs the peers.
"""

import json
import re
from dataclasses import replace

import torch
from diffusers.loaders.single_file_utils import convert_ltx2_transformer_to_diffusers
from ltx_core.components.diffusion_steps import EulerDiffusionStep
from ltx_core.components.guiders import MultiModalGuider, MultiModalGuiderParams
from ltx_core.components.patchifiers import VideoLatentPatchifier
from ltx_core.components.schedulers import LTX2Scheduler
from ltx_core.conditioning import VideoConditionByReferenceLatent
from ltx_core.loader import LTXV_LORA_COMFY_RENAMING_MAP, SingleGPUModelBuilder
from ltx_core.model.transformer import LTXV_MODEL_COMFY_RENAMING_MAP, LTXModelConfigurator, X0Model
from ltx_core.model.transformer.rope import LTXRopeType
from ltx_core.model.video_vae import VideoDecoderConfigurator, VideoEncoderConfigurator, decode_video
from ltx_core.text_encoders.gemma import EmbeddingsProcessor, GemmaTextEncoder
from ltx_core.text_encoders.gemma.embeddings_connector import Embeddings1DConnector
from ltx_core.text_encoders.gemma.feature_extractor import FeatureExtractorV1, FeatureExtractorV2
from ltx_core.text_encoders.gemma.tokenizer import LTXVGemmaTokenizer
from ltx_core.tools import VideoLatentTools
from ltx_core.types import VideoLatentShape, VideoPixelShape
from ltx_core.utils import to_velocity
from ltx_pipelines.ic_lora import _read_lora_reference_downscale_factor
from ltx_pipelines.utils import denoise_audio_video, euler_denoising_loop, multi_modal_guider_denoising_func
from ltx_pipelines.utils.args import ImageConditioningInput
from ltx_pipelines.utils.constants import DEFAULT_NEGATIVE_PROMPT, detect_params
from ltx_pipelines.utils.helpers import combined_image_conditionings, modality_from_latent_state
from ltx_pipelines.utils.media_io import normalize_latent
from ltx_pipelines.utils.types import PipelineComponents
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import Gemma3ForConditionalGeneration

CPU = torch.device("cpu")
WEIGHTS = "diffusion_pytorch_model.safetensors"

_SIZES = (
    "num_layers",
    "num_attention_heads",
    "attention_head_dim",
    "cross_attention_dim",
    "in_channels",
    "out_channels",
    "caption_channels",
    "audio_num_attention_heads",
    "audio_attention_head_dim",
    "audio_cross_attention_dim",
    "audio_in_channels",
    "audio_out_channels",
)
_TRANSFORMER = {  # their configurator demands most of these
    "dropout": 0.0,
    "attention_bias": True,
    "num_vector_embeds": None,
    "activation_fn": "gelu-approximate",
    "num_embeds_ada_norm": 1000,
    "use_linear_projection": False,
    "only_cross_attention": False,
    "cross_attention_norm": True,
    "double_self_attention": False,
    "upcast_attention": False,
    "standardization_norm": "rms_norm",
    "norm_elementwise_affine": False,
    "qk_norm": "rms_norm",
    "positional_embedding_type": "rope",
    "use_audio_video_cross_attention": True,
    "share_ff": False,
    "av_cross_ada_norm": True,
    "use_middle_indices_grid": True,
    "av_ca_timestep_scale_multiplier": 1000,
    "rope_type": "split",
    "frequencies_precision": "float64",
}
_ONLY_2_3 = {"apply_gated_attention": True, "cross_attention_adaln": True, "caption_proj_before_connector": True}
_RESNETS = ("res_x", {"num_layers": 1})


class Lightricks:
    """The components of Lightricks' pipeline for the model in `folder`.

    The transformer's weights must be exactly representable in bfloat16.
    """

    negative_prompt = DEFAULT_NEGATIVE_PROMPT

    def __init__(self, folder, version):
        self._folder = folder
        self._is_2_3 = version == "2.3"
        self._checkpoint = f"{folder}.safetensors"
        self._write_checkpoint(version)
        self.defaults = detect_params(self._checkpoint)

    def transformer(self, lora=None, strength=1.0):
        builder = SingleGPUModelBuilder(
            model_class_configurator=LTXModelConfigurator,
            model_path=self._checkpoint,
            model_sd_ops=LTXV_MODEL_COMFY_RENAMING_MAP,
        )
        if lora:
            builder = builder.lora(str(lora), strength, LTXV_LORA_COMFY_RENAMING_MAP)
        return builder.build(CPU, torch.float32).float().eval()

    @torch.no_grad()
    def velocity(self, transformer, video):
        """Run one pass on our `DenoiserInput`."""
        latents = video.latents[None]
        tools = VideoLatentTools(VideoLatentPatchifier(1), VideoLatentShape.from_torch_shape(latents.shape), video.fps)
        state = tools.create_initial_state(CPU, torch.float32, latents)
        modality = modality_from_latent_state(state, video.text[None], video.timesteps / 1000)
        velocity, _ = transformer(modality, None, None)
        return tools.unpatchify(replace(state, latent=velocity)).latent[0]

    def target(self, video, clean):
        """Return the velocity that their sampler would take from our `DenoiserInput` to the clean latents."""
        return to_velocity(video.latents, float(video.timesteps) / 1000, clean)

    def levels(self, steps=None):
        return LTX2Scheduler().execute(steps=steps or self.defaults.num_inference_steps)

    @torch.no_grad()
    def sampled(self, prompt, noise, steps, fps, pictures=None, control=None, lora=None):
        """Take the steps of their one-stage pipeline at its defaults, with the audio withheld from the transformer.

        `pictures` are the files of given frames, by frame. `control` is uint8 [T, 3, H, W], for an in-context `lora`.
        """
        x0_model = X0Model(self.transformer(lora))
        text = self.embedding(prompt)[None]
        guider = MultiModalGuider(self.defaults.video_guider_params, self.embedding(self.negative_prompt)[None])
        components = PipelineComponents(torch.float32, CPU)
        components.video_latent_channels = len(noise)
        tokens = components.video_patchifier.patchify(noise[None])

        def without_audio(video, audio, perturbations):
            return x0_model(video, None, perturbations)[0], audio.latent

        def noiser(state, noise_scale):
            if state.positions.shape[1] != 3:  # the audio
                return state
            count = tokens.shape[1]
            padded = torch.cat([tokens, state.latent[:, count:]], dim=1)
            # Their later releases give a keyframe the duration of one frame, as diffusers does, and not of eight.
            positions = state.positions.clone()
            if control is None:
                positions[:, 0, count:, 1] = positions[:, 0, count:, 0] + 1 / fps
            return replace(state, latent=state.latent.lerp(padded, state.denoise_mask), positions=positions)

        no_guider = MultiModalGuider(MultiModalGuiderParams())
        denoise = multi_modal_guider_denoising_func(guider, no_guider, text, text, without_audio)
        _, frames, height, width = noise.shape
        images = [ImageConditioningInput(str(file), frame, 1.0) for frame, file in (pictures or {}).items()]
        given = combined_image_conditionings(images, 32 * height, 32 * width, self._encoder(), torch.float32, CPU)
        if control is not None:
            factor = _read_lora_reference_downscale_factor(str(lora))
            given.append(VideoConditionByReferenceLatent(self.latents(control)[None], downscale_factor=factor))
        video, _ = denoise_audio_video(
            output_shape=VideoPixelShape(1, 8 * frames - 7, 32 * height, 32 * width, fps),
            conditionings=given,
            noiser=noiser,
            sigmas=self.levels(steps),
            stepper=EulerDiffusionStep(),
            denoising_loop_fn=lambda *given: euler_denoising_loop(*given, denoise),
            components=components,
            dtype=torch.float32,
            device=CPU,
        )
        return video.latent[0]

    @torch.no_grad()
    def embedding(self, prompt):
        gemma = Gemma3ForConditionalGeneration.from_pretrained(self._folder / "text_encoder")
        encoder = GemmaTextEncoder(gemma, LTXVGemmaTokenizer(str(self._folder / "tokenizer"), 1024))
        return self._embeddings_processor().process_hidden_states(*encoder.encode(prompt)).video_encoding[0]

    @torch.no_grad()
    def latents(self, frames):
        """Encode uint8 [T, 3, H, W]."""
        return self._encoder()(normalize_latent(frames.transpose(0, 1)[None].float(), CPU, torch.float32))[0]

    def _encoder(self):
        blocks = []
        for kind, factor in (("space", 2), ("time", 2), ("all", 2), ("all", 1 if self._is_2_3 else 2)):
            blocks += [_RESNETS, (f"compress_{kind}_res", {"multiplier": factor})]
        config = {"latent_channels": 8, "encoder_blocks": [*blocks, _RESNETS]}
        return self._filled(VideoEncoderConfigurator.from_config({"vae": config}), "vae", _encoder_weight_name)

    @torch.no_grad()
    def frames(self, latents):
        """Decode to uint8 [T, 3, H, W]."""
        config = {"latent_channels": 8, "decoder_base_channels": 8, "timestep_conditioning": False}
        if self._is_2_3:
            upsamplers = [("space", 2), ("time", 2), ("all", 1), ("all", 2)]
            config |= {"spatial_padding_mode": "zeros"}
        else:
            upsamplers = [("all", 2)] * 3
            config |= {"causal_decoder": True}
        blocks = [_RESNETS]
        for kind, factor in upsamplers:
            blocks += [(f"compress_{kind}", {"multiplier": factor, "residual": not self._is_2_3}), _RESNETS]
        decoder = VideoDecoderConfigurator.from_config({"vae": config | {"decoder_blocks": blocks}})
        (frames,) = decode_video(latents[None], self._filled(decoder, "vae", _decoder_weight_name))
        return frames.permute(0, 3, 1, 2)

    def _write_checkpoint(self, version):
        ours = json.loads((self._folder / "transformer/config.json").read_text())
        config = {"transformer": _TRANSFORMER | {name: ours[name] for name in _SIZES}}
        if self._is_2_3:
            config["transformer"] |= _ONLY_2_3
        with torch.device("meta"):
            names = [f"model.diffusion_model.{name}" for name in LTXModelConfigurator.from_config(config).state_dict()]
        weights = load_file(self._folder / "transformer" / WEIGHTS)
        tensors = {
            theirs: weights.pop(name.replace("prompt_adaln_single", "prompt_adaln")).bfloat16()
            for name, theirs in convert_ltx2_transformer_to_diffusers({name: name for name in names}).items()
        }
        assert not weights
        save_file(tensors, self._checkpoint, {"config": json.dumps(config), "model_version": version})

    def _embeddings_processor(self):
        """Build the text connector by hand, since their configurator would build it at full size."""
        if self._is_2_3:
            extractor = FeatureExtractorV2(nn.Linear(48, 24), embedding_dim=16)
        else:
            extractor = FeatureExtractorV1(nn.Linear(48, 16, bias=False))
        connector = Embeddings1DConnector(
            num_attention_heads=2,
            attention_head_dim=12 if self._is_2_3 else 8,
            num_layers=1,
            num_learnable_registers=4,
            positional_embedding_max_pos=[4096],
            rope_type=LTXRopeType.SPLIT,
            double_precision_rope=True,
            apply_gated_attention=self._is_2_3,
        )
        processor = EmbeddingsProcessor(feature_extractor=extractor, video_connector=connector)
        return self._filled(processor, "connectors", _connector_weight_name)

    def _filled(self, module, component, diffusers_name):
        """Load a component's diffusers weights into their module.

        `diffusers_name` maps their weight names to diffusers'.
        """
        weights = load_file(self._folder / component / WEIGHTS)
        module.float().load_state_dict({name: weights[diffusers_name(name)] for name in module.state_dict()})
        return module.eval()


def _connector_weight_name(name):
    name = name.removeprefix("feature_extractor.").replace("aggregate_embed", "text_proj_in").replace("_1d_", "_")
    return re.sub(r"\b([qk])_norm", r"norm_\1", name)


def _encoder_weight_name(name):
    def block(number):
        if number == 8:
            return "mid_block"
        return f"down_blocks.{number // 2}" + (".downsamplers.0" if number % 2 else "")

    return _vae_weight_name("encoder", name, block)


def _decoder_weight_name(name):
    def block(number):
        if number == 0:
            return "mid_block"
        return f"up_blocks.{(number - 1) // 2}" + (".upsamplers.0" if number % 2 else "")

    return _vae_weight_name("decoder", name, block)


def _vae_weight_name(half, name, block):
    if statistic := re.fullmatch(r"per_channel_statistics\.(mean|std)-of-means", name):
        return f"latents_{statistic[1]}"
    name = re.sub(r"^(?:up|down)_blocks\.(\d+)", lambda match: block(int(match[1])), name)
    return f"{half}.{name.replace('res_blocks', 'resnets')}"
