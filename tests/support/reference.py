"""Expected tensors, computed with PyAV, diffusers and transformers and none of our code."""

import shutil
from pathlib import Path

import av
import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan, FlowMatchEulerDiscreteScheduler, WanImageToVideoPipeline, WanPipeline
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, BatchFeature, CLIPImageProcessorPil, CLIPVisionModel, UMT5EncoderModel

WEIGHTS = Path(__file__).parents[2] / "fastvideo_core/models/tiny/weights"
T2V = WEIGHTS / "t2v"
I2V = WEIGHTS / "i2v"


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def frames(path, count, height=None, width=None):
    """The first frames of a 16 fps clip as uint8 [T, 3, H, W], resized if asked but never cropped."""
    with av.open(str(path)) as container:
        decoded = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)][:count])
    video = torch.from_numpy(decoded).permute(0, 3, 1, 2)
    return (
        F.interpolate(video, (height, width), mode="bilinear", antialias=True, align_corners=True) if height else video
    )


@torch.no_grad()
def posterior(video, model=T2V):
    """Return the VAE's latent distribution for uint8 frames [T, 3, H, W]."""
    return AutoencoderKLWan.from_pretrained(model / "vae").encode((video / 127.5 - 1).transpose(0, 1)[None]).latent_dist


def normalised(latents, model=T2V):
    config = AutoencoderKLWan.load_config(model / "vae")
    mean, std = (torch.tensor(config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    return (latents - mean) / std


def condition(video, model=I2V):
    """Return the normalised I2V condition: the latents of the first frame followed by grey frames."""
    grey = torch.full(video[1:].shape, 127.5)
    return normalised(posterior(torch.cat([video[:1].float(), grey]), model).mean[0], model)


@torch.no_grad()
def text(caption, model=T2V):
    """Return the caption's text embedding, without padding."""
    tokenizer = AutoTokenizer.from_pretrained(model / "tokenizer")
    tokens = tokenizer(caption, padding="max_length", max_length=512, truncation=True, return_tensors="pt")
    hidden = UMT5EncoderModel.from_pretrained(model / "text_encoder")(tokens.input_ids, tokens.attention_mask)
    return hidden.last_hidden_state[0, : int(tokens.attention_mask.sum())]


def picture(video):
    """Return the first frame as a PIL image."""
    return Image.fromarray(video[0].permute(1, 2, 0).numpy())


@torch.no_grad()
def clip_feature(video, model=I2V):
    inputs = CLIPImageProcessorPil.from_pretrained(model / "image_processor")(
        images=picture(video), return_tensors="pt"
    )
    return CLIPVisionModel.from_pretrained(model / "image_encoder")(**inputs, output_hidden_states=True).hidden_states[
        -2
    ][0]


def wans_clip_input(images, **_):
    """Preprocess images as `CLIPModel.visual` of Wan2.1 does. This replaces the tiny CLIP's image processor."""
    signed = (
        torch.from_numpy(np.stack(images if isinstance(images, list) else [images])).permute(0, 3, 1, 2) / 127.5 - 1
    )
    resized = F.interpolate(signed, (56, 56), mode="bicubic", align_corners=False)
    mean = torch.tensor([0.48145466, 0.4578275, 0.40821073]).view(3, 1, 1)
    deviation = torch.tensor([0.26862954, 0.26130258, 0.27577711]).view(3, 1, 1)
    return BatchFeature({"pixel_values": (resized / 2 + 0.5 - mean) / deviation})


@torch.no_grad()
def wans_clip_feature(image):
    encoder = CLIPVisionModel.from_pretrained(I2V / "image_encoder")
    return encoder(**wans_clip_input(image), output_hidden_states=True).hidden_states[-2][0]


def resize_like_wan(pipeline):
    """Make the pipeline of a published FLF2V model prepare CLIP's pictures as Wan's code does."""
    if pipeline.transformer.config.pos_embed_seq_len:
        pipeline.image_processor.preprocess = wans_clip_input


class _EvenEuler(FlowMatchEulerDiscreteScheduler):
    """Euler's method with evenly spaced noise levels before the shift."""

    def set_timesteps(self, steps, device=None):
        super().set_timesteps(sigmas=list(np.linspace(1, 0, steps + 1)[:-1]), device=device)


def trajectory(caption, negative, seed, *, steps, guidance=6.0, shift=5.0, model=T2V, first_frames=None, **options):
    """Run diffusers' pipeline on a 32x32x9 video, and return all latent states and their timesteps."""
    pipeline_class, image = (
        (WanPipeline, {}) if first_frames is None else (WanImageToVideoPipeline, {"image": picture(first_frames)})
    )
    pipeline = pipeline_class.from_pretrained(model)
    pipeline.scheduler = _EvenEuler(shift=shift)
    pipeline.set_progress_bar_config(disable=True)
    states = [torch.randn(1, 16, 3, 4, 4, generator=torch.Generator().manual_seed(seed))]
    prompt, negative_embedding = (
        F.pad(each, (0, 0, 0, 512 - len(each)))[None] for each in (text(caption), text(negative))
    )
    pipeline(
        **image,
        **options,
        prompt_embeds=prompt,
        negative_prompt_embeds=negative_embedding,
        height=32,
        width=32,
        num_frames=9,
        num_inference_steps=steps,
        guidance_scale=guidance,
        latents=states[0],
        output_type="latent",
        callback_on_step_end=lambda _pipeline, _step, _timestep, values: states.append(values["latents"]) or {},
    )
    return torch.cat(states), pipeline.scheduler.sigmas * 1000


def altered(model, target, component, change=lambda weight: weight * 1.05):
    """Copy the model to `target`, with changed weights in one component."""
    shutil.copytree(model, target, dirs_exist_ok=True)
    (path,) = (target / component).glob("*.safetensors")
    save_file({name: change(weight) for name, weight in load_file(path).items()}, path, metadata={"format": "pt"})
    return target
