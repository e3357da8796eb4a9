"""Runs the conformance suite on each model family, with diffusers' pipelines as the reference."""

from dataclasses import replace
from types import SimpleNamespace

import diffusers
import pytest
import torch
from PIL import Image

from benchmarks.published import write_configs
from fastvideo_core import Conformance
from fastvideo_core.models.families.ltx2 import Ltx2
from fastvideo_core.models.families.ltx2.encoders import Ltx2Vae
from fastvideo_core.models.families.wan import Wan
from tests.support import reference
from tests.support.ltx2 import write_ltx2
from tests.support.published import write_published

# From wan/configs/shared_config.py of Wan2.1 and Wan2.2.
WAN_NEGATIVE_PROMPT = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，"
    "JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，形态畸形的肢体，"
    "手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"
)
# Published with LTX-2 by Lightricks, as in ltx-pipelines 1.0.0.
LIGHTRICKS_NEGATIVE_PROMPT = (
    "blurry, out of focus, overexposed, underexposed, low contrast, washed out colors, excessive noise, grainy "
    "texture, poor lighting, flickering, motion blur, distorted proportions, unnatural skin tones, deformed facial "
    "features, asymmetrical face, missing facial features, extra limbs, disfigured hands, wrong hand count, artifacts"
    " around text, inconsistent perspective, camera shake, incorrect depth of field, background too sharp, background"
    " clutter, distracting reflections, harsh shadows, inconsistent lighting direction, color banding, cartoonish "
    "rendering, 3D CGI look, unrealistic materials, uncanny valley effect, incorrect ethnicity, wrong gender, "
    "exaggerated expressions, wrong gaze direction, mismatched lip sync, silent or muted audio, distorted voice, "
    "robotic voice, echo, background noise, off-sync audio, incorrect dialogue, added dialogue, repetitive speech, "
    "jittery movement, awkward pauses, incorrect timing, unnatural transitions, inconsistent framing, tilted camera, "
    "flat lighting, inconsistent tone, cinematic oversaturation, stylized filters, or AI artifacts."
)


def wan_sampling_defaults(steps, guidance, sigmas, addition=""):
    """Return Wan's published defaults. `sigmas` maps step indices to noise levels."""
    return {
        "num_inference_steps": steps,
        "guidance_scale": guidance,
        "solver": "unipc",
        "negative_prompt": addition + WAN_NEGATIVE_PROMPT,
        "sigmas": sigmas,
    }


def to_vae_input(frames):
    """Convert uint8 frames [T, 3, H, W] to a batch [1, 3, T, H, W] in [-1, 1]."""
    return (frames / 127.5 - 1).transpose(0, 1)[None]


def first_and_last_images(frames):
    return [Image.fromarray(frames[at].permute(1, 2, 0).numpy()) for at in (0, -1)]


class WanConformance(Conformance):
    layout = "2.1-t2v"
    given = 0  # the number of conditioning images

    @pytest.fixture(autouse=True)
    def without_ftfy(self, monkeypatch):
        module = diffusers.WanImageToVideoPipeline.__module__
        monkeypatch.setattr(f"{module}.ftfy", SimpleNamespace(fix_text=str), raising=False)

    def write_model(self, folder):
        write_published(folder, self.layout)

    def write_published_configs(self, folder):
        write_configs(self.published, folder)

    def makers_lora(self):
        """Wan's code loads no LoRA for these models. These are ComfyUI's keys."""
        name = "diffusion_model.blocks.1.cross_attn.o"
        keys = {"down": f"{name}.lora_down.weight", "up": f"{name}.lora_up.weight", "alpha": f"{name}.alpha"}
        return {"file": "comfyui_lora.safetensors", "layer": "blocks.1.attn2.to_out.0", **keys}

    def load_pipeline(self, folder):
        pipeline = (diffusers.WanImageToVideoPipeline if self.given else diffusers.WanPipeline).from_pretrained(
            folder, dtype=torch.float32
        )
        pipeline.set_progress_bar_config(disable=True)
        reference.resize_like_wan(pipeline)
        return pipeline

    def encoded(self, pipeline, frames, caption):
        config = pipeline.vae.config
        text = pipeline.encode_prompt(caption, do_classifier_free_guidance=False)[0][0]
        mean, deviation = torch.tensor([config.latents_mean, config.latents_std])[..., None, None, None]
        latents = (pipeline.vae.encode(to_vae_input(frames)).latent_dist.mean[0] - mean) / deviation
        tensors = {"vae_latent": latents, "text_embedding": text[text.any(dim=1)]}
        if pipeline.transformer.config.image_dim:
            ends = [to_vae_input(frames)[:, :, at] for at in (0, -1)]
            last = ends[1] if self.given == 2 else None
            _, condition = pipeline.prepare_latents(
                ends[0], 1, 16, 64, 64, len(frames), torch.float32, "cpu", last_image=last
            )
            features = pipeline.encode_image(first_and_last_images(frames)[: self.given]).squeeze(0)
            tensors |= {"first_frame_latent": condition[0, 4:], "clip_feature": features}
        return tensors

    def sampled(self, pipeline, frames, noise, fps, **options):
        given = dict(zip(("image", "last_image"), first_and_last_images(frames)[: self.given], strict=False))
        return pipeline(latents=noise[None], output_type="latent", **given, **options).frames[0]


@pytest.mark.slow
class TestWanT2v(WanConformance):
    published = "Wan2.1-T2V-1.3B"

    def makers_sampling(self):
        return wan_sampling_defaults(50, 6, {0: 0.999875, 25: 0.888691, 49: 0.140228})


@pytest.mark.slow
class TestWanI2v(WanConformance):
    layout = "2.1-i2v"
    given = 1
    published = "Wan2.1-I2V-14B-480P"

    def makers_sampling(self):
        return wan_sampling_defaults(40, 5, {0: 0.999666, 20: 0.749625, 39: 0.071361}, "镜头晃动，")


class TestWanFlf2v(WanConformance):
    layout = "2.1-flf2v"
    given = 2
    published = "Wan2.1-FLF2V-14B-720P"

    def makers_sampling(self):
        return wan_sampling_defaults(50, 5, {0: 0.999937, 25: 0.941066, 49: 0.245964}, "镜头切换，镜头晃动，")


class WanTi2vConformance(WanConformance):
    layout = "2.2-ti2v"
    published = "Wan2.2-TI2V-5B"

    def makers_sampling(self):
        return wan_sampling_defaults(50, 5, {0: 0.9998, 25: 0.833055, 49: 0.092507})


@pytest.mark.slow
class TestWanTi2vFromText(WanTi2vConformance):
    pass


class TestWanTi2vFromAPicture(WanTi2vConformance):
    given = 1
    train_settings = {"first_frame_rate": 1}


class TestLtx2(Conformance):
    version = "2"
    negative_prompt = LIGHTRICKS_NEGATIVE_PROMPT
    steps = 40
    sigmas = {0: 1.0, 1: 0.996449, 20: 0.876908, 39: 0.1}

    def makers_sampling(self):
        """The levels are those of ltx-core's scheduler, and the rest is from the constants of ltx-pipelines."""
        return {
            "num_inference_steps": self.steps,
            "guidance_scale": 3,
            "solver": "euler",
            "negative_prompt": self.negative_prompt,
            "sigmas": self.sigmas,
        }

    def makers_lora(self):
        layer = "transformer_blocks.1.attn2.to_out.0"
        keys = {"down": f"diffusion_model.{layer}.lora_A.weight", "up": f"diffusion_model.{layer}.lora_B.weight"}
        return {"file": "comfyui_lora.safetensors", "layer": layer, "alpha": None, **keys}

    def write_model(self, folder):
        write_ltx2(folder, self.version)

    def load_pipeline(self, folder):
        pipeline = diffusers.LTX2Pipeline.from_pretrained(folder)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def encoded(self, pipeline, frames, caption):
        vae = pipeline.vae
        (hidden, mask, *_) = pipeline.encode_prompt(caption, do_classifier_free_guidance=False)
        latents = pipeline._normalize_latents(
            vae.encode(to_vae_input(frames)).latent_dist.mean, vae.latents_mean, vae.latents_std
        )
        return {"vae_latent": latents[0], "text_embedding": pipeline.connectors(hidden, mask)[0][0]}

    def sampled(self, pipeline, frames, noise, fps, **options):
        """The pipeline always makes audio too. The video is isolated from that, and has no block to perturb."""
        isolated = pipeline.transformer.register_forward_pre_hook(
            lambda _, given, named: (given, named | {"isolate_modalities": True}), with_kwargs=True
        )
        plain = {"stg_scale": 0, "modality_scale": 1, "guidance_rescale": 0.7}
        plain |= {f"audio_{name}": value for name, value in plain.items()}
        with isolated:
            start = pipeline._pack_latents(noise[None])
            raw = pipeline(latents=start, frame_rate=fps, output_type="latent", **plain, **options).frames
        return pipeline._normalize_latents(raw, pipeline.vae.latents_mean, pipeline.vae.latents_std)[0]


@pytest.mark.slow
class TestLtx23(TestLtx2):
    version = "2.3"
    steps = 30
    sigmas = {0: 1.0, 1: 0.994957, 15: 0.869858, 29: 0.1}


@pytest.mark.slow
class TestLtx25(TestLtx23):
    version = "2.5"
    negative_prompt = (  # as in ltx-pipelines 1.2.0
        "has_subtitles, has_blurbox, transition from black, transition to black, speech_ending_short, "
        + LIGHTRICKS_NEGATIVE_PROMPT
    )


@pytest.mark.parametrize(
    ("test", "member", "fault"),
    [
        (
            "test_stored_tensors_are_the_pipelines",
            "encode",
            lambda original: lambda *given: [2 * each for each in original(*given)],
        ),
        (
            "test_sampling_from_a_training_row_is_the_pipelines",
            "condition",
            lambda original: lambda *given: replace(original(*given), fps=24),
        ),
    ],
)
def test_conformance_suite_catches_wrong_latents_or_conditioning(tmp_path_factory, monkeypatch, test, member, fault):
    owner = Ltx2Vae if member == "encode" else Ltx2
    monkeypatch.setattr(owner, member, fault(getattr(owner, member)))
    with pytest.raises(AssertionError, match="not close"):
        getattr(type("Faulty", (TestLtx2,), {})(), test)(tmp_path_factory)


def test_conformance_suite_catches_a_wrong_flow_shift(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(Wan, "flow_shift", lambda *_: 3.0)
    with pytest.raises(AssertionError, match="not close"):
        TestWanT2v().test_the_defaults_are_the_makers(tmp_path_factory)


@pytest.mark.slow
def test_conformance_suite_catches_wrong_lora_key_names(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(Wan, "original_name", staticmethod(str))
    with pytest.raises(AssertionError, match="The makers' loader looks for"):
        type("Faulty", (TestWanT2v,), {})().test_the_makers_loader_reads_what_a_lora_has_learned(tmp_path_factory)
