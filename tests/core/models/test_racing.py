"""The race between variants, mostly on the VAE, where a CPU has several."""

import shutil
import subprocess
import sys

import pytest
import torch
from diffusers import AutoencoderKLWan

from fastvideo_core.errors import RequestError
from fastvideo_core.families.wan.vae import Vae
from fastvideo_core.families.wan.winograd import Winograd
from fastvideo_core.files.cache import Cache
from fastvideo_core.models import attention, racing
from fastvideo_core.models.model import open_model
from fastvideo_core.models.racing import Field, Racer
from fastvideo_core.models.settings import ModelSettings
from fastvideo_core.models.variants import PATHS
from fastvideo_core.rollout.schedule import Schedule
from fastvideo_core.rollout.settings import Guidance, RolloutSettings
from fastvideo_core.rollout.teacher import Conditions, Teacher
from tests.gpu.test_one_device import validated
from tests.support import reference
from tests.support.datasets import build
from tests.support.media import sidecar_folder, write_sample

CPU, LONG, SHORT = torch.device("cpu"), 1e20, 1e9
CLIP = torch.randint(256, (1, 5, 3, 16, 16), generator=torch.Generator().manual_seed(1), dtype=torch.uint8)


@pytest.fixture
def field(monkeypatch):
    """Variants that take so many seconds of a clock of their own."""
    now = [0.0]
    monkeypatch.setattr(racing, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))

    def trial(seconds, value):
        now[0] += seconds
        return [torch.tensor([value])]

    def make(**variants):
        given = {"stock": (10, 1.0)} | variants
        return lambda: Field({name: lambda each=each: trial(*each) for name, each in given.items()}, rounding=1e-3)

    return make


def chosen(folder, field, *wishes, flops=LONG, shape=(1,)):
    return Racer(wishes, Cache(str(folder)), CPU).choose("training", "a model", shape, flops, field)


def test_the_fastest_within_stocks_own_rounding_wins_and_a_tie_goes_to_the_simpler(tmp_path, field):
    racer = Racer((), Cache(str(tmp_path)), CPU)
    entries = field(close=(5, 1.002), tied=(4.95, 1.0), wrong=(1, 1.01), infinite=(1, float("nan")))
    assert racer.choose("training", "a model", [1], LONG, entries) == "close"
    results = {each.variant: each for each in racer.races[0].variants}
    assert (results["close"].speed, results["close"].error) == pytest.approx((2, 0.002), rel=1e-3)
    assert [name for name, each in results.items() if each.dropped] == ["wrong", "infinite"]


def test_a_winner_is_remembered_for_its_shape_until_a_race_is_asked_for(tmp_path, field):
    first, second = field(compiled=(5, 1.0)), field(compiled=(20, 1.0))
    assert chosen(tmp_path, first) == chosen(tmp_path, second) == "compiled"
    assert chosen(tmp_path, second, shape=(2,)) == "stock"
    assert chosen(tmp_path, second, "race") == chosen(tmp_path, first) == "stock"


def test_a_short_job_and_a_pin_try_nothing(tmp_path):
    def never():
        raise AssertionError

    assert chosen(tmp_path, never, flops=SHORT) == chosen(tmp_path, never, "stock") == "stock"
    assert chosen(tmp_path, never, "stock", "training=compiled") == "compiled"


def test_a_race_that_runs_out_of_memory_itself_leaves_stock_and_is_not_remembered(tmp_path, field, caplog):
    assert chosen(tmp_path, lambda: torch.empty(1 << 60, dtype=torch.uint8)) == "stock"
    assert "The race of training could not be held" in caplog.text
    assert chosen(tmp_path, field(compiled=(5, 1.0))) == "compiled"


@pytest.mark.parametrize("trains", [True, False])
def test_an_attention_kernel_that_the_device_lacks_is_dropped(tmp_path, monkeypatch, trains):
    monkeypatch.setattr(attention, "present_kernels", lambda _: ["cudnn", "flash"])  # a CPU has only the second
    racer = Racer(["race"], Cache(str(tmp_path)), CPU)
    with torch.inference_mode(not trains):
        attention.choose_attention(racer, (64, 2, 16), torch.bfloat16, LONG, trains=trains)
    (race,) = racer.races
    assert [each.variant for each in race.variants if each.speed] == ["stock", "flash"]
    assert 1e-3 < race.rounding < 1e-2


def test_a_pin_that_cannot_run_here_gets_a_notice(tmp_path, caplog):
    assert validated(tmp_path, "tiny", variants="attention=cudnn")["variants"]["attention"] == "stock"
    assert "attention=cudnn cannot run here" in caplog.text


@pytest.mark.parametrize(("wish", "told"), [("fast", "not stock, race or PATH=VARIANT"), ("vae=flash", "winograd-16")])
def test_an_unknown_variant_is_refused_with_the_known_ones(wish, told):
    with pytest.raises(RequestError, match=told):
        ModelSettings.parse({"model_path": "tiny", "variants": wish})


def test_a_planted_wrong_variant_and_a_planted_crashing_one_are_dropped(tmp_path, monkeypatch, caplog):
    convolve = Winograd.__call__

    def planted(self, padded):
        if self._tiles_at_once == 16:
            raise RuntimeError("a planted crash")
        return convolve(self, padded) * (1.001 if self._tiles_at_once == 32 else 1)

    monkeypatch.setattr(Winograd, "__call__", planted)
    racer = Racer(["race"], Cache(str(tmp_path)), CPU)
    mean, _ = Vae(open_model("tiny", Cache()), "fp32", CPU, "auto", racer).encode(CLIP)
    assert [each.variant for each in racer.races[0].variants if each.dropped] == ["winograd-16", "winograd-32"]
    assert "winograd-16 variant of vae is not used: RuntimeError: a planted crash" in caplog.text
    assert "winograd-32 variant of vae is not used: it is off by" in caplog.text
    torch.testing.assert_close(mean, reference.posterior(CLIP[0]).mean, atol=1e-4, rtol=0)


def test_a_variant_that_ends_the_process_is_dropped_by_the_next_attempt(tmp_path):
    program = """
import os, sys, torch
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.racing import Field, Racer
field = Field({"stock": lambda: [torch.ones(1)], "compiled": lambda: os._exit(9)}, 0)
print(Racer((), Cache(sys.argv[1]), torch.device("cpu")).choose("training", "", [1], 1e20, lambda: field))
"""
    first, second = (subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True) for _ in range(2))
    assert (first.returncode, second.stdout) == (9, b"stock\n")
    assert b"it ended the process that tried it" in second.stderr


def test_a_missing_compiler_only_drops_the_variants_that_need_it(tmp_path):
    racer, conditions = Racer(["race"], Cache(str(tmp_path)), CPU), Conditions(*map(reference.text, "ab"), None, None)
    expected, _ = reference.trajectory("a", "b", 0, steps=4, guidance=2)
    torch.compiler.reset()
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "g++"),), "force_disable_caches": True}):
        states = Teacher(open_model("tiny", Cache()), "fp32", racer).roll_out(
            expected[0], conditions, EULER, Guidance(2, 2)
        )
    dropped = {each.variant: each.dropped for each in racer.races[0].variants if each.dropped}
    assert list(dropped) == ["compiled", "compiled-paired"]
    assert "compiler" in dropped["compiled"]
    torch.testing.assert_close(states, expected, atol=1e-4, rtol=0)


def test_a_race_gives_no_image_to_a_transformer_that_takes_none(tmp_path, monkeypatch):
    folder = shutil.copytree(reference.I2V, tmp_path / "model", ignore=shutil.ignore_patterns("transformer"))
    shutil.copytree(reference.T2V / "transformer", folder / "transformer")
    monkeypatch.setitem(PATHS, "sampling", ("stock", "paired"))
    racer, conditions = Racer(["race"], Cache(str(tmp_path)), CPU), Conditions(*map(reference.text, "ab"), None, None)
    teacher = Teacher(open_model(str(folder), Cache()), "fp32", racer)
    teacher.roll_out(
        torch.zeros(open_model("tiny", Cache()).geometry.latent_shape(5, 32, 32)), conditions, EULER, Guidance(2, 2)
    )
    assert [(each.variant, each.dropped) for each in racer.races[0].variants] == [("stock", None), ("paired", None)]


EULER = Schedule.from_settings(RolloutSettings(num_inference_steps=4, keep_states="all"))


def in_full(*names):
    return [pytest.param(name, marks=pytest.mark.slow if "compiled" in name else ()) for name in names]


@pytest.mark.parametrize("variant", in_full(*PATHS["vae"]))
@torch.no_grad()
def test_every_variant_of_the_vae_gives_diffusers_latents(variant, tmp_path):
    folder = reference.altered(reference.T2V, tmp_path / "model", "vae")
    torch.manual_seed(0)
    stock = AutoencoderKLWan(base_dim=16, dim_mult=[1, 2, 2, 2], num_res_blocks=1).eval()
    stock.save_pretrained(folder / "vae")
    clip = torch.randint(256, (1, 13, 3, 16, 24), dtype=torch.uint8)
    vae = Vae(open_model(str(folder), Cache()), "fp32", CPU, "auto", Racer([f"vae={variant}"], Cache(), CPU))
    expected = stock.encode((clip / 127.5 - 1).transpose(1, 2)).latent_dist
    torch.testing.assert_close(vae.encode(clip), (expected.mean, expected.std), atol=2e-5, rtol=0)
    assert vae.variant == variant


@pytest.mark.parametrize("variant", in_full(*PATHS["sampling"][1:]))
def test_every_variant_of_sampling_gives_the_pipelines_rollout(variant, tmp_path):
    video = reference.frames(write_sample(tmp_path, "a.mp4", "a"), 9)
    expected, _ = reference.trajectory("a", "b", 0, steps=4, guidance=2, model=reference.I2V, first_frames=video)
    conditions = Conditions(*map(reference.text, "ab"), reference.condition(video), reference.clip_feature(video))
    teacher = Teacher(open_model("tiny-i2v", Cache()), "fp32", Racer([f"sampling={variant}"], Cache(), CPU))
    states = teacher.roll_out(expected[0], conditions, EULER, Guidance(2, 2))
    torch.testing.assert_close(states, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", ["tiny-i2v", "two experts"])
def test_validation_by_a_variant_scores_as_the_pipeline_does(model, two_experts, tmp_path):
    model = two_experts if model == "two experts" else model
    stock, paired = (validated(tmp_path, model, guidance_scale=3, variants=each) for each in ("", "sampling=paired"))
    assert (stock["variants"]["sampling"], paired["variants"]["sampling"]) == ("stock", "paired")
    assert paired["ssim_by_frame"] == pytest.approx(stock["ssim_by_frame"], abs=1e-3)


def test_a_variant_is_recorded_with_the_run_and_changes_no_key(tmp_path):
    clips = sidecar_folder(tmp_path / "in", 1)
    assert build(clips, tmp_path / "out", variants="vae=streamed-8")["variants"] == ["vae=streamed-8"]
    assert build(clips, tmp_path / "out", variants="stock")["reused"] == 1
