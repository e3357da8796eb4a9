"""The conformance suite on each family, with diffusers' pipelines for its oracles."""

from dataclasses import replace
from types import SimpleNamespace

import diffusers
import pytest
import torch
from PIL import Image

from fastvideo_core import Conformance
from fastvideo_core.families.ltx2 import Ltx2
from fastvideo_core.families.ltx2.encoders import Ltx2Vae
from tests.support.ltx2 import write_ltx2
from tests.support.published import write_published


def signed(frames):
    """[1, 3, T, H, W] in [-1, 1]."""
    return (frames / 127.5 - 1).transpose(0, 1)[None]


def pictures(frames):
    return [Image.fromarray(frames[at].permute(1, 2, 0).numpy()) for at in (0, -1)]


class WanConformance(Conformance):
    layout, given = "2.1-t2v", 0  # how many pictures

    @pytest.fixture(autouse=True)
    def without_ftfy(self, monkeypatch):
        module = diffusers.WanImageToVideoPipeline.__module__
        monkeypatch.setattr(f"{module}.ftfy", SimpleNamespace(fix_text=str), raising=False)

    def write_model(self, folder):
        write_published(folder, self.layout)

    def load_pipeline(self, folder):
        pipeline = (diffusers.WanImageToVideoPipeline if self.given else diffusers.WanPipeline).from_pretrained(
            folder, dtype=torch.float32
        )
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def encoded(self, pipeline, frames, caption):
        config, text = pipeline.vae.config, pipeline.encode_prompt(caption, do_classifier_free_guidance=False)[0][0]
        mean, deviation = torch.tensor([config.latents_mean, config.latents_std])[..., None, None, None]
        latents = (pipeline.vae.encode(signed(frames)).latent_dist.mean[0] - mean) / deviation
        found = {"vae_latent": latents, "text_embedding": text[text.any(dim=1)]}
        if pipeline.transformer.config.image_dim:
            ends = [signed(frames)[:, :, at] for at in (0, -1)]
            last = ends[1] if self.given == 2 else None
            _, condition = pipeline.prepare_latents(
                ends[0], 1, 16, 64, 64, len(frames), torch.float32, "cpu", last_image=last
            )
            features = pipeline.encode_image(pictures(frames)[: self.given]).squeeze(0)
            found |= {"first_frame_latent": condition[0, 4:], "clip_feature": features}
        return found

    def sampled(self, pipeline, frames, noise, fps, **options):
        given = dict(zip(("image", "last_image"), pictures(frames)[: self.given], strict=False))
        return pipeline(latents=noise[None], output_type="latent", **given, **options).frames[0]


@pytest.mark.slow
class TestWanT2v(WanConformance):
    pass


@pytest.mark.slow
class TestWanI2v(WanConformance):
    layout, given = "2.1-i2v", 1


class TestWanFlf2v(WanConformance):
    layout, given = "2.1-flf2v", 2


@pytest.mark.slow
class TestWanTi2vFromText(WanConformance):
    layout = "2.2-ti2v"


class TestWanTi2vFromAPicture(WanConformance):
    layout, given, train_settings = "2.2-ti2v", 1, {"first_frame_rate": 1}


class TestLtx2(Conformance):
    version = "2"

    def write_model(self, folder):
        write_ltx2(folder, self.version)

    def load_pipeline(self, folder):
        pipeline = diffusers.LTX2Pipeline.from_pretrained(folder)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def encoded(self, pipeline, frames, caption):
        vae, (hidden, mask, *_) = pipeline.vae, pipeline.encode_prompt(caption, do_classifier_free_guidance=False)
        latents = pipeline._normalize_latents(
            vae.encode(signed(frames)).latent_dist.mean, vae.latents_mean, vae.latents_std
        )
        return {"vae_latent": latents[0], "text_embedding": pipeline.connectors(hidden, mask)[0][0]}

    def sampled(self, pipeline, frames, noise, fps, **options):
        """The pipeline always makes audio too. The video is isolated from that, and has only plain guidance."""
        isolated = pipeline.transformer.register_forward_pre_hook(
            lambda _, given, named: (given, named | {"isolate_modalities": True}), with_kwargs=True
        )
        plain = {"stg_scale": 0, "modality_scale": 1, "guidance_rescale": 0}
        plain |= {f"audio_{name}": value for name, value in plain.items()}
        with isolated:
            start = pipeline._pack_latents(noise[None])
            raw = pipeline(latents=start, frame_rate=fps, output_type="latent", **plain, **options).frames
        return pipeline._normalize_latents(raw, pipeline.vae.latents_mean, pipeline.vae.latents_std)[0]


@pytest.mark.slow
class TestLtx23(TestLtx2):
    version = "2.3"


@pytest.mark.parametrize(
    ("test", "member", "fault"),
    [
        (
            "test_stored_tensors_are_the_pipelines",
            "encode",
            lambda own: lambda *given: [2 * each for each in own(*given)],
        ),
        (
            "test_sampling_from_a_training_row_is_the_pipelines",
            "condition",
            lambda own: lambda *given: replace(own(*given), fps=24),
        ),
    ],
)
def test_the_suite_catches_a_fault(tmp_path_factory, monkeypatch, test, member, fault):
    owner = Ltx2Vae if member == "encode" else Ltx2
    monkeypatch.setattr(owner, member, fault(getattr(owner, member)))
    with pytest.raises(AssertionError, match="not close"):
        getattr(type("Faulty", (TestLtx2,), {})(), test)(tmp_path_factory)
